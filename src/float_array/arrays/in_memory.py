"""Arrays whose values are in memory: owned, borrowed from another object, or a view."""

import operator
import weakref
from collections.abc import Callable
from math import prod
from typing import Any, Self

import numpy as np

from float_array.arrays.base import (
    BaseFloatArray,
    SourceArray,
    asarray,
    mark_non_differentiable,
    source_of,
)
from float_array.base.dtypes import NDArray, as_dtype
from float_array.base.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import Memory, address_of, allocate, copy_of
from float_array.sources.base import InMemory, owned
from float_array.sources.foreign.buffers import (
    address_and_dtype,
    borrow,
    require_aligned_native,
    reshaped,
)
from float_array.sources.foreign.convert import from_python, is_python_value
from float_array.sources.foreign.reachability import is_immutable, is_only_view


class FloatBuffer(SourceArray, form="owned"):
    """A frozen array that owns its memory.

    The constructor copies `values`, and blocks if they are pending. To take over an ndarray without
    a copy, use `FloatBuffer.adopt`.

    Args:
        values: An array, a buffer, or Python numbers in nested lists.
        shape: A shape to reshape the values to, or None to keep their shape.
        dtype: The dtype to convert to. By default, Python numbers become float32, and an array
            keeps its dtype.

    Raises:
        ShapeError: `shape` does not match the number of values.
        DTypeError: The values are not numbers, or the dtype is unsupported.
    """

    def __init__(self, values: Any, shape: Any = None, dtype: Any = None) -> None:
        target_dtype = None if dtype is None else as_dtype(dtype)
        if is_python_value(values):
            copy = from_python(values, target_dtype, keep_integers=False)
        elif target_dtype is None:
            copy = copy_of(asarray(values).data())
        else:
            source = asarray(values).data()
            copy = allocate(source.shape, target_dtype)
            np.copyto(copy, source, casting="unsafe")
        self._fa_source = owned(reshaped(copy, shape))
        mark_non_differentiable(self, "FloatBuffer", [values])

    @classmethod
    def adopt(cls, ndarray: NDArray, shape: Any = None) -> Self:
        """Take ownership of an ndarray, zero-copy, and make it read-only. Never blocks.

        Views of the ndarray that already exist stay writable, and you must not write through them.
        If the ndarray is itself a view of memory that something else can reach, such as a slot of a
        ring buffer, it is copied instead.

        Args:
            ndarray: The NumPy array to take over.
            shape: A shape to view the values in, or None to keep their shape.

        Returns:
            A frozen array.

        Raises:
            DTypeError: `ndarray` is not an ndarray, or is masked, misaligned or byte-swapped.
            ShapeError: `shape` does not fit the values.
        """
        if not isinstance(ndarray, np.ndarray) or hasattr(ndarray, "mask"):
            raise DTypeError(
                f"adopt() takes an ndarray, not {type(ndarray).__name__}. "
                "FloatBuffer(values) copies anything else."
            )
        require_aligned_native(ndarray)
        buffer = object.__new__(cls)
        if ndarray.flags.owndata or is_immutable(ndarray) or is_only_view(ndarray):
            buffer._fa_source = owned(reshaped(ndarray.view(np.ndarray), shape))
            ndarray.flags.writeable = False
        else:
            buffer._fa_source = owned(reshaped(copy_of(ndarray), shape))
        return buffer


class FloatScalar(FloatBuffer):
    """A frozen array of shape `()` that holds one number.

    The constructor copies `value`, and blocks if it is pending.

    Args:
        value: A number, or an array with exactly one element.
        dtype: The dtype to convert the number to.

    Raises:
        ShapeError: `value` does not have exactly one element.
    """

    def __init__(self, value: Any = 0.0, dtype: Any = "float32") -> None:
        super().__init__(value, dtype=dtype)
        if self.size != 1:
            raise ShapeError(f"FloatScalar is one value, not shape {self.shape}. Use FloatBuffer.")
        self._fa_source = owned(self.data().reshape(()).copy())


class ExternalFloatArray(SourceArray, form="borrowed"):
    """An array that borrows the memory of an ndarray or any other buffer, and keeps it alive.

    The constructor never copies and never blocks. The array sees the owner's later writes.

    Args:
        source: An ndarray, or an object that supports the buffer protocol.
        shape: A shape to view the memory in, or None to keep the shape of `source`.
        dtype: How to interpret raw bytes. The default is float32. Values are never converted.
        release: A function without arguments that gives the memory back. It is called once, when
            the last view or export of the array is gone. If the constructor raises, it is not
            called.
        frozen: True promises that the memory will never change, so that snapshots need no copy.

    Raises:
        DTypeError: The memory is misaligned or byte-swapped, or `release` is not callable.
        ShapeError: `shape` does not fit the memory.
    """

    def __init__(
        self,
        source: Any,
        *,
        shape: Any = None,
        dtype: Any = None,
        release: Callable[[], object] | None = None,
        frozen: bool = False,
    ) -> None:
        if release is not None and not callable(release):
            raise DTypeError(f"release must be a function of no arguments, not {release!r}.")
        values, immutable = borrow(source, shape, None if dtype is None else as_dtype(dtype))
        require_aligned_native(values)
        values, frozen = reshaped(values, shape), bool(frozen) or immutable
        if release is not None:
            # Only this array's views and exports refer to the new base, unlike the one of `source`.
            holder = [values, source]
            memory = Memory(address_of(values), holder, frozen)
            values = memory.array(values.shape, values.dtype, values.strides)
            # Do not release at exit, when other threads and exit hooks may still read the memory.
            weakref.finalize(memory, _release, release, holder).atexit = False
        self._fa_source = InMemory(values, frozen)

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
        """Borrow the memory at a raw address, zero-copy. Never blocks.

        Args:
            address: An integer, or a ctypes or cffi pointer.
            shape: The shape of the array.
            dtype: The dtype of the values. The default is the type that the pointer points to, or
                float32 if there is none.
            strides: The step in bytes along each axis, or None for contiguous values in C order.
            owner: An object to keep alive until the last view or export of the array is gone.
            release: A function without arguments that frees the memory. It is called once, when the
                last view or export of the array is gone. If `from_address` raises, it is not
                called, and the memory is still yours to free.
            frozen: True promises that the memory will never change.

        Returns:
            An array that reads the memory directly.

        Raises:
            ShapeError: The address is negative, or null for a non-empty shape, or `strides` has the
                wrong length.
            DTypeError: `release` is not callable, or the memory is misaligned.
        """
        pointer, (address, pointer_dtype) = address, address_and_dtype(address)
        shape, dtype = as_shape(shape), as_dtype(pointer_dtype if dtype is None else dtype)
        owner = (owner, pointer)  # a pointer may keep its memory alive
        if address < 0 or (address == 0 and prod(shape)):
            raise ShapeError(f"Address {address} cannot hold an array of shape {shape}.")
        if strides is not None:
            strides = tuple(map(operator.index, strides))
            if len(strides) != len(shape):
                raise ShapeError(f"Strides {strides} must have one entry per axis of {shape}.")
        # Given a null address, NumPy would allocate memory itself, and not keep `owner` alive.
        memory = Memory(address or 64, owner, bool(frozen))
        return cls(memory.array(shape, dtype, strides), release=release, frozen=frozen)


def _release(release: Callable[[], object], holder: list[Any]) -> None:
    """Call `release`. `holder` has our ndarray on the memory, and then the memory's owner."""
    del holder[0]  # a buffer that is still exported could not be closed or resized
    release()


class SharedFloatArray(SourceArray, form="view"):
    """A view that shares the values of any other array.

    Creating the view takes constant time, never blocks, and does not copy the viewed array. It has
    nothing to do with memory that is shared between processes: for that, see `to_shared_memory`.

    Args:
        array: The array to view, or anything that `asarray` accepts. The default is the scalar 0.

    Raises:
        DonatedError: `array` was donated to an op with `allow_inplace`.
    """

    def __init__(self, array: Any = None) -> None:
        array = FloatScalar() if array is None else asarray(array)
        source_of(array)  # raises DonatedError if the array was donated
        self._fa_source, self._fa_node = array._fa_source, array._fa_node

    @classmethod
    def copy_of(cls, values: Any, shape: Any = None) -> Self:
        """Return a view of a new copy of `values`. Blocks if `values` is pending.

        Args:
            values: Anything that `FloatBuffer` accepts.
            shape: A shape to reshape the copy to, or None to keep the shape.

        Raises:
            ShapeError: `shape` does not match the number of values.
        """
        return cls(FloatBuffer(values, shape))

    @classmethod
    def wrap(cls, values: Any, shape: Any = None) -> Self:
        """Return a zero-copy view of `values`. Never blocks.

        Args:
            values: A float-array array, an ndarray or a buffer.
            shape: A shape to view the values in, or None to keep their shape.

        Raises:
            DTypeError: `values` cannot be borrowed without a copy.
            ShapeError: `shape` does not fit the values.
        """
        if isinstance(values, BaseFloatArray):
            return cls(values if shape is None else values.reshape(shape))
        return cls(ExternalFloatArray(values, shape=shape))
