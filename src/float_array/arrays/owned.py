"""Arrays in memory that we own."""

from typing import Any, Self

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.external import require_usable, reshaped
from float_array.arrays.resident import ArrayView
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import NDArray, as_dtype
from float_array.kernels.memory import allocate, copy_of


class FloatBuffer(ArrayView):
    """A copy of `values` that we own. Waits if they are pending.

    Python numbers become float32, and arrays keep their dtype, unless `dtype` says otherwise.
    """

    def __init__(self, values: Any, shape: Any = None, dtype: Any = None) -> None:
        from float_array.arrays.convert import asarray, from_python, is_python_value

        wanted = None if dtype is None else as_dtype(dtype)
        if is_python_value(values):
            copy = from_python(values, wanted, keep_integers=False)
        elif wanted is None:
            copy = copy_of(asarray(values).data())
        else:
            source = asarray(values).data()
            copy = allocate(source.shape, wanted)
            np.copyto(copy, source, casting="unsafe")
        self._raw = reshaped(copy, shape)

    @classmethod
    def adopt(cls, ndarray: NDArray, shape: Any = None) -> Self:
        """Take `ndarray` over with no copy. It becomes read-only; write through no view of it."""
        if not isinstance(ndarray, np.ndarray) or hasattr(ndarray, "mask"):
            raise DTypeError(
                f"adopt() takes an ndarray, not {type(ndarray).__name__}. "
                "FloatBuffer(values) copies anything else."
            )
        require_usable(ndarray)
        buffer = object.__new__(cls)
        buffer._raw = reshaped(ndarray.view(np.ndarray), shape)
        ndarray.flags.writeable = False
        return buffer

    def _alias(self) -> BaseFloatArray:
        alias = own(self._raw)
        alias._sealed = self._read()
        return alias

    def _owned(self) -> BaseFloatArray:
        # A worker's result or an adopted array may be a window on a file or a foreign buffer.
        base = self._raw
        while isinstance(base.base, np.ndarray):
            base = base.base
        return self._alias() if base.base is None else super()._owned()


class FloatScalar(FloatBuffer):
    """One number, with shape ()."""

    def __init__(self, value: Any = 0.0, dtype: Any = "float32") -> None:
        super().__init__(value, dtype=dtype)
        if self.size != 1:
            raise ShapeError(
                f"A FloatScalar is one value, not shape {self.shape}. Use FloatBuffer."
            )
        self._raw = self._raw.reshape(())


def own(values: NDArray) -> FloatBuffer:
    """A handle on a usable ndarray that nobody will write to again. Checks nothing."""
    buffer = object.__new__(FloatBuffer)
    buffer._raw = values
    return buffer
