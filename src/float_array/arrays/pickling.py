"""Pickling by value.

Stored pickles name `restore` and pass it these arguments, so neither may change.
"""

from pickle import PickleBuffer
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.owned import FloatBuffer, own
from float_array.kernels.dtypes import Shape, as_dtype
from float_array.kernels.memory import bytes_of, copy_of


def by_value(array: BaseFloatArray, protocol: int) -> tuple[Any, ...]:
    """Waits. From protocol 5 on, frozen and contiguous values are offered with no copy."""
    if protocol < 5:
        payload: Any = array.data().tobytes()
    else:  # a buffer sent out of band is read later, when it must still hold the values of now
        payload = PickleBuffer(bytes_of(array.snapshot().data()).data.toreadonly())
    return restore, (payload, tuple(array.shape), as_dtype(array.dtype).name)


def restore(payload: Any, shape: Shape, dtype: str) -> FloatBuffer:
    values = np.frombuffer(payload, np.uint8).view(as_dtype(dtype)).reshape(shape)
    return own(values if values.flags.aligned else copy_of(values))
