"""Which layouts another library can be given as they are.

Writable copies of mapped arrays that cost nothing until they are written to.
"""

from collections.abc import Sequence
from float_array.base.dtypes import DType, NDArray
from float_array.kernels.memory import Memory, address_of
from float_array.storage.mmap import is_write_protected
import os
from typing import NamedTuple
import numpy as np
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import address_of, memory_of
from float_array.storage.mmap import Backing, Mapped, map_bytes


def _axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The stride and size of each axis whose stride is ever used, fastest first."""
    return sorted((step, size) for step, size in zip(strides, shape, strict=True) if size > 1)


def span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """From the first element to the end of the last, in the unit of strides, none negative."""
    return itemsize + sum(step * (size - 1) for step, size in _axes(shape, strides))


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """False if each axis steps over all that the faster ones cover."""
    covered = itemsize
    for step, size in _axes(shape, strides):
        if step < covered:
            return True
        covered += step * (size - 1)
    return False


def is_dense(values: NDArray) -> bool:
    """Whether the values are a transpose of a block in C order."""
    layout = values.shape, values.strides, values.itemsize
    return not may_overlap_itself(*layout) and span(*layout) == values.nbytes


def obstacle_to_sharing(values: NDArray) -> str | None:
    """Why these values, which are not empty, could crash a library that took them as they lie."""
    steps = [] if values.flags.c_contiguous else [s for s, _ in _axes(values.shape, values.strides)]
    if steps and steps[0] < 0:
        return "it has a negative stride"
    # NumPy aligns a complex number as it does one of its halves; C++ libraries, as the whole.
    if any(place % values.itemsize for place in (address_of(values), *steps)):
        return f"its values are not aligned to {values.itemsize} bytes"
    if is_write_protected(values):
        return "its memory is mapped read-only, and a write would end the process"
    return None


def relabelled(values: NDArray, dtype: DType, *, writable: bool) -> NDArray:
    """The same memory as another dtype of that size, with no odd stride on an axis of size 1."""
    strides = None
    if not values.flags.c_contiguous:
        axes = zip(values.strides, values.shape, strict=True)
        strides = tuple(step if size > 1 else values.itemsize for step, size in axes)
    memory = Memory(address_of(values), values, False)
    return memory.array(values.shape, dtype, strides, writable=writable)


# Views that overlap need a mapping each, and a process may have only so many.
_MOST_MAPPINGS = 16


class _Stretch(NamedTuple):
    start: int
    stop: int
    number: int
    values: NDArray


def remap(arrays: Sequence[NDArray | None]) -> dict[int, NDArray]:
    """By position, those that lie in a file or in shared memory, mapped afresh and copy-on-write.

    A write to one reaches neither its origin, nor the array that it was made from, nor another.
    """
    stretches: dict[Backing, list[_Stretch]] = {}
    for number, values in enumerate(arrays):
        if values is None or not values.size:
            continue
        memory = memory_of(values)
        if not isinstance(memory, Mapped) or memory.origin is None or obstacle_to_sharing(values):
            continue
        length = values.nbytes
        if not values.flags.c_contiguous:
            if may_overlap_itself(values.shape, values.strides, values.itemsize):
                continue
            length = span(values.shape, values.strides, values.itemsize)
        start = address_of(values) - memory.address
        stretch = _Stretch(start, start + length, number, values)
        stretches.setdefault(memory.origin, []).append(stretch)
    copies = {}
    for origin, found in stretches.items():
        descriptor = origin.descriptor()
        if descriptor is None:
            continue
        size = os.fstat(descriptor.fd).st_size
        # What a file has lost since it was loaded is left to a plain read, which says so.
        for layer in _disjoint([stretch for stretch in found if stretch.stop <= size]):
            mapped = map_bytes(descriptor.fd, layer[-1].stop, None, writable=True)
            for start, _, number, like in layer:
                copies[number] = np.ndarray(like.shape, like.dtype, mapped, start, like.strides)
    return copies


def _disjoint(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    """The stretches, in order, in a few lists within which none overlap. Some may be left out."""
    layers: list[list[_Stretch]] = []
    for stretch in sorted(stretches):
        layer = next((layer for layer in layers if layer[-1].stop <= stretch.start), None)
        if layer is not None:
            layer.append(stretch)
        elif len(layers) < _MOST_MAPPINGS:
            layers.append([stretch])
    return layers
