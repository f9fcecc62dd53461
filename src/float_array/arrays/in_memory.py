"""Arrays in memory: our own, someone else's, and a view of either."""

import operator
import weakref
from collections.abc import Callable
from math import prod
from typing import Any, Self

import numpy as np

from float_array.arrays.base import (
    BaseFloatArray,
    Handle,
    asarray,
    mark_non_differentiable,
    source_of,
)
from float_array.base.dtypes import NDArray, as_dtype
from float_array.base.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import Memory, allocate, copy_of
from float_array.sources.base import InMemory, owned
from float_array.sources.foreign.buffers import address_and_dtype, borrow, require_usable, reshaped
from float_array.sources.foreign.python_values import from_python, is_python_value
from float_array.sources.foreign.reachability import is_immutable, is_only_view


class FloatBuffer(Handle, form="owned"):
    """A copy of `values` that we own. Waits if they are pending.

    Python numbers become float32, and arrays keep their dtype, unless `dtype` says otherwise.
    """

    def __init__(self, values: Any, shape: Any = None, dtype: Any = None) -> None:
        wanted = None if dtype is None else as_dtype(dtype)
        if is_python_value(values):
            copy = from_python(values, wanted, keep_integers=False)
        elif wanted is None:
            copy = copy_of(asarray(values).data())
        else:
            source = asarray(values).data()
            copy = allocate(source.shape, wanted)
            np.copyto(copy, source, casting="unsafe")
        self._fa_source = owned(reshaped(copy, shape))
        mark_non_differentiable(self, "FloatBuffer", [values])

    @classmethod
    def adopt(cls, ndarray: NDArray, shape: Any = None) -> Self:
        """Take `ndarray` over with no copy. It becomes read-only, unlike views that it already has.

        A view of memory that something else can reach, such as a slot of a ring, is copied.
        """
        if not isinstance(ndarray, np.ndarray) or hasattr(ndarray, "mask"):
            raise DTypeError(
                f"adopt() takes an ndarray, not {type(ndarray).__name__}. "
                "FloatBuffer(values) copies anything else."
            )
        require_usable(ndarray)
        buffer = object.__new__(cls)
        if ndarray.flags.owndata or is_immutable(ndarray) or is_only_view(ndarray):
            buffer._fa_source = owned(reshaped(ndarray.view(np.ndarray), shape))
            ndarray.flags.writeable = False
        else:
            buffer._fa_source = owned(reshaped(copy_of(ndarray), shape))
        return buffer


class FloatScalar(FloatBuffer):
    """One number, with shape ()."""

    def __init__(self, value: Any = 0.0, dtype: Any = "float32") -> None:
        super().__init__(value, dtype=dtype)
        if self.size != 1:
            raise ShapeError(
                f"A FloatScalar is one value, not shape {self.shape}. Use FloatBuffer."
            )
        self._fa_source = owned(self.data().reshape(()).copy())


class ExternalFloatArray(Handle, form="borrowed"):
    """Borrows an ndarray or any buffer, and keeps it alive. Never copies.

    `dtype` says how to read raw bytes (float32 if not given), and converts nothing. `frozen`
    is the owner's promise not to change the memory. Raises DTypeError for memory that is
    misaligned or byte-swapped, and ShapeError for a `shape` that does not fit.
    """

    def __init__(
        self, source: Any, *, shape: Any = None, dtype: Any = None, frozen: bool = False
    ) -> None:
        values, immutable = borrow(source, shape, None if dtype is None else as_dtype(dtype))
        require_usable(values)
        self._fa_source = InMemory(reshaped(values, shape), bool(frozen) or immutable)

    @classmethod
    def from_address(
        cls,
        address: Any,
        shape: Any,
        dtype: Any = None,
        *,
        strides: Any = None,
        owner: object = None,
        release: Callable[[], object] | None = None,
        frozen: bool = False,
    ) -> Self:
        """Borrow the memory at `address`, with `strides` in bytes.

        `address` is an integer, or a pointer of ctypes or cffi. Without a `dtype`, that is the type
        that it points to, or else float32.

        `owner` is kept, and `release()` put off, until the last view or export is gone; then it
        runs once. If this call raises, `release` does not run: the memory is still the caller's.
        """
        pointer, (address, pointed_to) = address, address_and_dtype(address)
        shape, dtype = as_shape(shape), as_dtype(pointed_to if dtype is None else dtype)
        owner = (owner, pointer)  # a pointer may keep its memory alive
        if address < 0 or (address == 0 and prod(shape)):
            raise ShapeError(f"Address {address} cannot hold an array of shape {shape}.")
        if strides is not None:
            strides = tuple(map(operator.index, strides))
            if len(strides) != len(shape):
                raise ShapeError(f"Strides {strides} do not match shape {shape}: give one an axis.")
        if release is not None and not callable(release):
            raise DTypeError(f"release must be a function of no arguments, not {release!r}.")
        # NumPy would take a null address as a request for memory, and drop our base.
        memory = Memory(address or 64, owner, bool(frozen))
        wrapped = cls(memory.array(shape, dtype, strides), frozen=frozen)
        if release is not None:
            # Not at exit, when other threads and exit hooks may still read the memory.
            weakref.finalize(memory, _release, release, owner).atexit = False
        return wrapped


def _release(release: Callable[[], object], owner: object) -> None:
    """Takes `owner` only to keep it alive during the call."""
    release()


class SharedFloatArray(Handle, form="view"):
    """An O(1) view of any array; of the scalar 0 by default. Never waits or copies."""

    def __init__(self, array: Any = None) -> None:
        array = FloatScalar() if array is None else asarray(array)
        source_of(array)  # refuses one that was given up
        self._fa_source, self._fa_node = array._fa_source, array._fa_node

    @classmethod
    def copy_of(cls, values: Any, shape: Any = None) -> Self:
        """A view of a new copy of `values`."""
        return cls(FloatBuffer(values, shape))

    @classmethod
    def wrap(cls, values: Any, shape: Any = None) -> Self:
        """A view of `values` themselves. Raises where that would need a copy."""
        if isinstance(values, BaseFloatArray):
            return cls(values if shape is None else values.reshape(shape))
        return cls(ExternalFloatArray(values, shape=shape))
