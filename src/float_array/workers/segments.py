"""Shared memory with no name, which the kernel frees when its last user is gone.

A segment is written once and then only read. Its descriptor is needed only to show it to another
process, so the least recently used ones are closed to stay within the process's limit. A segment
without one is still mapped; to be passed on, it is copied again.
"""

import os
import resource
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from math import prod

from float_array.arrays.mapping import Descriptor, map_bytes
from float_array.chunks.files import OpenFile
from float_array.chunks.source import Source
from float_array.chunks.streaming import Placement, write_all
from float_array.kernels.dtypes import NDArray
from float_array.kernels.memory import ALIGNMENT

# Below this many bytes, the pipe is as fast.
LARGE = 256 << 10

_numbers = count()
_open: OrderedDict[int, Descriptor] = OrderedDict()


def new_descriptor() -> Descriptor:
    """Of an empty file with no name."""
    if hasattr(os, "memfd_create"):
        return Descriptor(os.memfd_create("float-array")).close_in_children()
    empty = OpenFile.temporary(None)  # not its own descriptor, which has noted its size as 0
    return Descriptor(os.dup(empty.descriptor.fd)).close_in_children()


def write_sources(fd: int, sources: Sequence[Source]) -> list[int]:
    """Write the sources one after another, each aligned, and return their offsets."""
    offsets, end = [], 0
    for source in sources:
        offsets.append(end)
        end += -(-prod(source.shape) * source.dtype.itemsize // ALIGNMENT) * ALIGNMENT
    os.ftruncate(fd, max(end, 1))
    write_all(fd, map(Placement, sources, offsets))
    return offsets


class Segment:
    """Shared memory that has been filled."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._number = next(_numbers)
        self._descriptor = weakref.ref(descriptor)
        _open[self._number] = descriptor
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        budget = 1024 if soft_limit < 0 else min(1024, soft_limit // 4)
        with suppress(KeyError):
            while len(_open) > budget:
                _open.popitem(last=False)

    def descriptor(self) -> Descriptor | None:
        """Its descriptor, which stays open while the caller holds it; None if it is closed."""
        with suppress(KeyError):
            _open.move_to_end(self._number)
        descriptor = self._descriptor()
        return descriptor and descriptor.descriptor()

    def __del__(self, _open: OrderedDict[int, Descriptor] = _open) -> None:  # also during exit
        _open.pop(self._number, None)


def map_segment(descriptor: Descriptor) -> NDArray:
    """Filled shared memory as sealed bytes, whose views can be shown to other processes."""
    # A forked child inherits the mapping, so closing its descriptor there would free nothing.
    descriptor.close_in_children(False)
    return map_bytes(descriptor.fd, descriptor.status.st_size, Segment(descriptor))
