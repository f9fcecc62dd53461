"""Writable copies of mapped arrays that cost nothing until they are written to."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.kernels.memory import address_of, memory_of
from float_array.sources.foreign.strides import may_overlap_itself, obstacle_to_sharing, span
from float_array.storage.mmap import Backing, Mapped, map_bytes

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
