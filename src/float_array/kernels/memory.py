"""Read-only ndarrays that keep their memory alive and know whether it can change.

NumPy lets anyone switch `writeable` back on when an array's base is writable. The base of a
*sealed* array is a `Memory`, which offers no buffer, so the switch is refused.
"""

from math import prod
from typing import Any

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape
from float_array.kernels.allocator import MIN_CACHED_BYTES, allocate_cached
from float_array.kernels.native.loader import pointer

ALIGNMENT = 64  # a cache line, and what JAX needs in order to share memory


class Memory:
    """The base of a sealed array and of all its views. It holds `owner` for as long as they do."""

    __slots__ = ("__array_interface__", "__weakref__", "address", "frozen", "owner")

    def __init__(self, address: int, owner: object, frozen: bool) -> None:
        self.address = address
        self.owner = owner
        self.frozen = frozen

    def array(
        self, shape: Shape, dtype: DType, strides: Shape | None = None, *, writable: bool = False
    ) -> NDArray:
        """An ndarray that starts at the address. Keep no reference to it here: that is a cycle."""
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, not writable),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{dtype.itemsize}",  # the interface has no name for bfloat16 or float8
        }
        return np.asarray(self).view(dtype)


def address_of(array: NDArray) -> int:
    return pointer(array) or 0


def memory_of(array: NDArray) -> Memory | None:
    """The Memory beneath a sealed array, or beneath any view of one."""
    base: Any = array.base
    while type(base) is np.ndarray:
        base = base.base
    return base if isinstance(base, Memory) else None


def is_frozen(array: NDArray) -> bool:
    memory = memory_of(array)
    return memory is not None and memory.frozen


def as_readonly(array: NDArray, frozen: bool) -> NDArray:
    """A view of `array` that cannot be made writable."""
    memory = memory_of(array)
    if memory is not None and (memory.frozen or not frozen) and not array.flags.writeable:
        return array.view()
    return Memory(address_of(array), array, frozen).array(array.shape, array.dtype, array.strides)


def allocate(shape: Shape, dtype: DType) -> NDArray:
    """Memory in C order, aligned to a cache line. Write all of it: it may hold former values."""
    nbytes = prod(shape) * dtype.itemsize
    # Writing a long double leaves its padding as it was.
    if (
        nbytes >= MIN_CACHED_BYTES
        and dtype.char not in "gG"
        and (block := allocate_cached(nbytes)) is not None
    ):
        return np.ndarray(shape, dtype, block)
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def copy_of(array: NDArray) -> NDArray:
    """A writable, aligned, native-endian copy in C order."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if array.nbytes < 4096:  # aligning would cost more than the copy
        return array.astype(dtype, order="C")
    copy = allocate(array.shape, dtype)
    copy[...] = array
    return copy


def is_usable(array: NDArray) -> bool:
    """Whether the array is aligned and native-endian, as `data()` must be."""
    return array.flags.aligned and array.dtype.isnative


def bytes_of(array: NDArray) -> NDArray:
    """The values as flat bytes in C order: a view if they lie that way, else a copy."""
    return (array if array.flags.c_contiguous else array.copy()).reshape(-1).view(np.uint8)
