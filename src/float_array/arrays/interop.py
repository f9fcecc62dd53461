"""What other libraries look for on an array that is not theirs."""

import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from float_array.kernels.memory import Memory, address_of, is_frozen


class InteropMixin:
    """Each of these waits for the values."""

    @property
    def __array_interface__(self: Any) -> dict[str, Any]:
        """For Pillow, and so only on images: many ask whether an array has it, which would wait."""
        if len(self.shape) not in (2, 3) or np.dtype(self.dtype).char not in "?BH" or not self.size:
            raise AttributeError("Only an image has the array interface. Use x.data().")
        span = values = self.data()
        if not values.flags.c_contiguous:  # `data` must be one block, which NumPy then holds on to
            low, high = byte_bounds(values)
            span = Memory(low, values, is_frozen(values)).array((high - low,), np.dtype(np.uint8))
        place = {"data": span, "offset": address_of(values) - address_of(span)}
        return {**values.__array_interface__, **place, "strides": values.strides}

    def __arrow_array__(self, type: Any = None) -> Any:
        return sys.modules["pyarrow"].array(np.asarray(self), type)

    def __getitems__(self: Any, positions: list[int]) -> list[Any]:
        """A batch for torch's DataLoader, in one gather."""
        return list(sys.modules["torch"].from_dlpack(self[positions], copy=True))
