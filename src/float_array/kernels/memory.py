"""The memory of ndarrays: aligned allocation, and read-only views that know if they are frozen.

NumPy lets any caller set `writeable` back to True if an array's base is writable. The base of our
read-only views is a `Memory`, which exposes no buffer, so NumPy refuses that.
"""

import ctypes
from contextvars import Context
from ctypes import PYFUNCTYPE, py_object
from functools import cache
from math import prod
from typing import Any

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape
from float_array.kernels.native.c_api import new_capsule, numpy_function
from float_array.kernels.native.loader import compiled
from float_array.system import on_fork

ALIGNMENT = 64  # a cache line, and the alignment that JAX needs for zero-copy sharing
_MIN_CACHED_BYTES = 4 << 20  # malloc recycles smaller ones well enough


class Memory:
    """The base object of a read-only ndarray and its views, which keeps their memory alive.

    Attributes:
        address: The address of the first element.
        owner: The object that owns the memory.
        frozen: Whether the values are guaranteed never to change.
    """

    __slots__ = ("__array_interface__", "__weakref__", "address", "frozen", "owner")

    def __init__(self, address: int, owner: object, frozen: bool) -> None:
        self.address = address
        self.owner = owner
        self.frozen = frozen

    def array(
        self, shape: Shape, dtype: DType, strides: Shape | None = None, *, writable: bool = False
    ) -> NDArray:
        """Return an ndarray that starts at this memory's address.

        The Memory must not store the result, because that would be a reference cycle.
        """
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, not writable),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{dtype.itemsize}",  # the interface has no name for bfloat16 or float8
        }
        return np.asarray(self).view(dtype)


def address_of(array: NDArray) -> int:
    """Return the address of an ndarray's first element, like `array.ctypes.data`.

    The data pointer is the first field after the object header. NumPy's `PyArray_DATA` macro reads
    it there, so the offset is part of NumPy's ABI, and a test checks it. The supported ways are
    four times slower, or reject read-only and strided arrays, and the fast paths of small arrays
    call this function. Pass only an ndarray.
    """
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def memory_of(array: NDArray) -> Memory | None:
    """Return the `Memory` object that is an ndarray's base, or None if it has another base."""
    base: Any = array.base
    while type(base) is np.ndarray:
        base = base.base
    return base if isinstance(base, Memory) else None


def is_frozen(array: NDArray) -> bool:
    memory = memory_of(array)
    return memory is not None and memory.frozen


def as_readonly(array: NDArray, frozen: bool) -> NDArray:
    """Return a zero-copy view of `array` that cannot be made writable.

    `frozen` promises that no other reference will ever change the values.
    """
    memory = memory_of(array)
    if memory is not None and (memory.frozen or not frozen) and not array.flags.writeable:
        return array.view()
    return Memory(address_of(array), array, frozen).array(array.shape, array.dtype, array.strides)


def allocate(shape: Shape, dtype: DType) -> NDArray:
    """Return an uninitialized, writable array in C order, aligned to a cache line.

    Large arrays reuse freed buffers (see native/allocator.c). So the caller must overwrite every
    element, or the values of an earlier array may show.
    """
    nbytes = prod(shape) * dtype.itemsize
    # Long doubles get no reused buffer: writing one leaves the old bytes in its padding.
    if nbytes >= _MIN_CACHED_BYTES and dtype.char not in "gG" and (library := compiled()):
        context = _allocator_context(library).copy()  # only one call at a time can enter a context
        return np.ndarray(shape, dtype, context.run(np.empty, nbytes, np.uint8))
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


@cache
def _allocator_context(library: ctypes.CDLL) -> Context:
    """Return a context in which NumPy uses our caching allocator. Other contexts are unaffected.

    NumPy can set an allocator (NEP 49) only through its C API. The alternative, a Python finalizer
    that recycles buffers, could be interrupted by a signal.
    """
    set_handler = PYFUNCTYPE(py_object, py_object)(numpy_function("PyDataMem_SetHandler"))
    context = Context()
    context.run(set_handler, new_capsule(library.allocator, library.capsule_name, None))
    # Otherwise parent and child would share the cached pages, and copy each one on its next write.
    on_fork(before=library.forget_buffers)
    return context


def copy_of(array: NDArray) -> NDArray:
    """Return a writable, aligned, native-endian copy of `array` in C order."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if array.nbytes < 4096:  # aligning would cost more than the copy
        return array.astype(dtype, order="C")
    copy = allocate(array.shape, dtype)
    copy[...] = array
    return copy


def is_aligned_native(array: NDArray) -> bool:
    """Return whether an ndarray is aligned for its dtype and has this machine's byte order."""
    return array.flags.aligned and array.dtype.isnative


def bytes_of(array: NDArray) -> NDArray:
    """Return an array's bytes as a flat uint8 array: a view if it is C-contiguous, else a copy."""
    return (array if array.flags.c_contiguous else array.copy()).reshape(-1).view(np.uint8)
