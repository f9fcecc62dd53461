"""Helpers for giving an ndarray's memory to another library without copying it.

They check that a memory layout is safe to share, and make copy-on-write mappings for libraries that
may write to what they are given.
"""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import DType, NDArray
from float_array.kernels.memory import Memory, address_of, memory_of
from float_array.storage.mmap import Backing, Mapped, is_write_protected
from float_array.system.shm import MAPS_READ_ONLY, MAX_MAPPED_GAP


def _long_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Return the stride and size of each axis that is longer than 1, smallest stride first."""
    return sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1)


def memory_extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """Return the distance from the start of an array's first element to the end of its last.

    The result has the same unit as `strides` and `itemsize`. No stride may be negative.
    """
    return itemsize + sum(stride * (size - 1) for stride, size in _long_axes(shape, strides))


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Return whether two elements might share memory, as they do after broadcasting."""
    covered = itemsize
    for stride, size in _long_axes(shape, strides):
        if stride < covered:
            return True
        covered += stride * (size - 1)
    return False


def is_dense(values: NDArray) -> bool:
    """Return whether an ndarray is C-contiguous after some permutation of its axes."""
    layout = values.shape, values.strides, values.itemsize
    return not may_overlap_itself(*layout) and memory_extent(*layout) == values.nbytes


def why_unsafe_to_share(values: NDArray) -> str | None:
    """Return why sharing a non-empty ndarray could crash another library, or None if it is safe."""
    if (obstacle := _why_layout_is_unsafe(values)) is None and is_write_protected(values):
        return "its memory is mapped read-only, and a write would crash the process"
    return obstacle


def _why_layout_is_unsafe(values: NDArray) -> str | None:
    axes = [] if values.flags.c_contiguous else _long_axes(values.shape, values.strides)
    strides = [stride for stride, _ in axes]
    if strides and strides[0] < 0:
        return "it has a negative stride"
    # NumPy aligns a complex number to half its size, but C++ libraries to its full size.
    if any(offset % values.itemsize for offset in (address_of(values), *strides)):
        return f"its values are not aligned to {values.itemsize} bytes"
    return None


def view_as_dtype(values: NDArray, dtype: DType, *, writable: bool) -> NDArray:
    """Return a view of an ndarray's memory with another dtype of the same size.

    Axes of size 1 get a normal stride, because other libraries may reject an unusual one.
    """
    strides = None
    if not values.flags.c_contiguous:
        axes = zip(values.strides, values.shape, strict=True)
        strides = tuple(stride if size > 1 else values.itemsize for stride, size in axes)
    memory = Memory(address_of(values), values, False)
    return memory.array(values.shape, dtype, strides, writable=writable)


# Overlapping views each need a separate mapping, and a process may have only so many mappings.
_MAX_MAPPINGS = 16


class _MappedRange(NamedTuple):
    """A memory-mapped ndarray, and the byte range of the file that holds its values.

    `number` is the ndarray's index in the list that was passed to `remap_copy_on_write`.
    """

    start: int
    stop: int
    number: int
    values: NDArray


def remap_copy_on_write(arrays: Sequence[NDArray | None]) -> dict[int, NDArray]:
    """Return copy-on-write copies of the arrays that are mapped from a file or shared memory.

    The result maps positions in `arrays` to writable ndarrays, and omits arrays that cannot be
    mapped again. A copy takes no memory until it is written to. A write changes neither the file,
    nor the original array, nor any other copy.
    """
    ranges: dict[Backing, list[_MappedRange]] = {}
    for number, values in enumerate(arrays):
        if values is None or not values.size:
            continue
        memory = memory_of(values)
        if not isinstance(memory, Mapped) or memory.origin is None or _why_layout_is_unsafe(values):
            continue
        length = values.nbytes
        if not values.flags.c_contiguous:
            if may_overlap_itself(values.shape, values.strides, values.itemsize):
                continue
            length = memory_extent(values.shape, values.strides, values.itemsize)
        start = address_of(values) - memory.address
        entry = _MappedRange(start, start + length, number, values)
        ranges.setdefault(memory.origin, []).append(entry)
    copies = {}
    for origin, found in ranges.items():
        descriptor = origin.descriptor()
        if descriptor is None:
            continue
        size = os.fstat(descriptor.fd).st_size
        # Skip ranges past the end of a truncated file. An ordinary read then reports the error.
        for group in _disjoint_groups([entry for entry in found if entry.stop <= size]):
            for run in _runs(group):
                first = run[0].start
                mapped = descriptor.map_range(first, run[-1].stop)
                for start, _, number, x in run:
                    copies[number] = np.ndarray(x.shape, x.dtype, mapped, start - first, x.strides)
    return copies


def without_write_protection(values: NDArray) -> NDArray:
    """Return `values`, or a copy-on-write mapping of them if they are in a read-only file mapping.

    Only Windows maps files read-only. Both arrays read the same pages, so nothing is copied.
    """
    if MAPS_READ_ONLY and values.size and is_write_protected(values):
        return remap_copy_on_write([values]).get(0, values)
    return values


def _runs(group: list[_MappedRange]) -> Iterator[list[_MappedRange]]:
    """Split sorted byte ranges at each gap that is too large to include in a mapping."""
    first = 0
    for at, entry in enumerate(group[1:], 1):
        if entry.start - group[at - 1].stop > MAX_MAPPED_GAP:
            yield group[first:at]
            first = at
    yield group[first:]


def _disjoint_groups(ranges: list[_MappedRange]) -> list[list[_MappedRange]]:
    """Divide byte ranges of one file into groups in which no two ranges overlap.

    Each group can then share one copy-on-write mapping. The number of groups is limited, and a
    range that fits in none of them is omitted.
    """
    groups: list[list[_MappedRange]] = []
    for entry in sorted(ranges):
        group = next((group for group in groups if group[-1].stop <= entry.start), None)
        if group is not None:
            group.append(entry)
        elif len(groups) < _MAX_MAPPINGS:
            groups.append([entry])
    return groups
