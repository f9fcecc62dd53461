"""Packs arrays into shared-memory segments, and finds those that another process can already map.

An array that is stored in a mapped file or a segment is sent to another process as a file
descriptor, an offset and strides. Any other frozen array is copied to a segment once, and later
calls send the location of that copy.
"""

import weakref
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from float_array.base.dtypes import NDArray, Shape
from float_array.kernels.memory import ALIGNMENT, address_of, memory_of
from float_array.sources.base import InMemory, Source
from float_array.sources.scan import scan_into
from float_array.sources.views import apply_views, unwrap_views
from float_array.sources.write import Placement, write_all
from float_array.storage.local_file import FileHandle
from float_array.storage.mmap import Backing, Descriptor, Mapped, ProcFd
from float_array.storage.shm.recycling import RecycledFd, RecycledSegment
from float_array.storage.shm.segment import (
    MIN_SHARED_BYTES,
    Segment,
    SegmentRef,
    explain_out_of_memory,
)
from float_array.system.shm import reserve_addresses

_MAX_OPEN_FILES = 32  # the number of files that one call may hold open

T = TypeVar("T")
Key = NDArray | Source  # see `key_of`


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def aligned_offsets(sizes: Iterable[int]) -> list[int]:
    """Return the offset of each array in a segment, followed by the total number of bytes."""
    return list(accumulate(map(round_up, sizes), initial=0))


def write_into(segment: Segment, placements: Iterable[Placement]) -> None:
    """Write each source in C order at its offset in a segment that is already large enough."""
    if (mapping := segment.writable_mapping) is None:
        with explain_out_of_memory(segment.size):
            write_all(segment.fd, placements)
    else:
        write_through(mapping, placements)


def write_through(mapping: Any, placements: Iterable[Placement]) -> None:
    """Write each source in C order at its offset in a writable memory map."""
    scan_into(
        (name, source, np.ndarray(source.shape, source.dtype, mapping, offset))
        for source, offset, name in placements
    )


def pack(segment: Segment, sources: Sequence[Source]) -> list[int]:
    """Fill an empty segment with the values of the sources, and return their offsets."""
    *offsets, size = aligned_offsets(source.nbytes for source in sources)
    segment.allocate(max(size, 1))
    write_into(segment, map(Placement, sources, offsets))
    return offsets


class IdentityMap(Generic[T]):
    """A weak-key dictionary that compares keys by identity, so an ndarray can be a key."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def set(self, key: object, value: T) -> T:
        entries, number = self._entries, id(key)
        entries[number] = weakref.ref(key, lambda _: entries.pop(number, None)), value
        return value


class SharedRegion(NamedTuple):
    """Where an array's values are stored in a file or segment that another process can map."""

    origin: Backing
    offset: int
    strides: Shape | None  # None for C order


# The arrays that have been sent. An entry keeps the segment of a copy alive, so an array is copied
# only once, and its copy is freed when the array is.
_regions = IdentityMap[SharedRegion]()


def key_of(source: Source) -> Key:
    """Return the object under which to remember that a source was already sent to workers.

    It is the source or its ndarray, whichever lives exactly as long as the values do.
    """
    source = source.resolve_nowait()
    values = source.peek()
    if values is not None and (_regions.get(values) or isinstance(memory_of(values), Mapped)):
        return values
    return source if values is None or source.hints.is_stored else values


def _root(key: Key) -> Key | None:
    """Return the contiguous ndarray or the source that `key` is a view of, if there is one."""
    if isinstance(key, Source):
        root, views = unwrap_views(key)
        return root if views else None
    base = key.base
    return base if type(base) is np.ndarray and base.flags.forc else None


def _offset_and_strides(view: Key, root: Key) -> tuple[int, Shape] | None:
    """Return the byte offset and strides of `view` within `root`, the array that it is a view of.

    Return None if strides cannot express the view.
    """
    if not isinstance(view, Source):
        assert not isinstance(root, Source)
        return address_of(view) - address_of(root), view.strides
    # Let NumPy compute them, on address space that is never read and so takes no memory.
    start = np.ndarray(root.shape, root.dtype, reserve_addresses(root.nbytes))
    values = apply_views(unwrap_views(view)[1], start)
    return None if values is None else _offset_and_strides(values, start)


def _mapped_region(values: NDArray) -> SharedRegion | None:
    """Return where an ndarray is stored, if it is a view of a mapped file or segment."""
    memory = memory_of(values)
    if not isinstance(memory, Mapped) or memory.origin is None:
        return None
    return SharedRegion(memory.origin, address_of(values) - memory.address, values.strides)


def find_segment(source: Source) -> tuple[Segment, SharedRegion] | None:
    """Return the open segment that holds a ready source's values and their location, or None."""
    values = source.peek()
    region = None if values is None else _mapped_region(values)
    if region and isinstance(region.origin, SegmentRef) and (segment := region.origin.descriptor()):
        return segment, region
    return None


class ArrayExporter:
    """Makes the frozen, ready arrays of one call mappable by a worker process.

    Attributes:
        descriptors: The files and segments that hold the arrays. The caller must keep them open
            until the worker has replied.
    """

    def __init__(self) -> None:
        self.descriptors: dict[Backing, Descriptor | ProcFd] = {}
        self._recycled: dict[Backing, RecycledFd] = {}

    def handles(self) -> list[ProcFd | RecycledFd]:
        """Return the references with which a worker opens the `descriptors`, in the same order."""
        return [
            self._recycled.get(origin) or (x if isinstance(x, ProcFd) else ProcFd.of(x))
            for origin, x in self.descriptors.items()
        ]

    def export(self, sources: Sequence[Source]) -> list[SharedRegion | None]:
        """Return where each source can be mapped, or None if it should be pickled by value.

        The sources that are not yet mappable are copied to one new segment, unless they are too
        small in total for the copy to be worthwhile.
        """
        if len(sources) == 1 and (values := sources[0].peek()) is not None and values.size:
            region = _mapped_region(values)
            if region and isinstance(region.origin, RecycledSegment) and self._hold_open(region):
                return [region]  # a fast path for a stream of frames, which need no cache
        keys = [key_of(source) for source in sources]
        regions = [self._find(key) for key in keys]
        missing = [i for i, region in enumerate(regions) if region is None and sources[i].nbytes]
        if sum(sources[i].nbytes for i in missing) >= MIN_SHARED_BYTES:
            self._copy([keys[i] for i in missing])
            for i in missing:
                regions[i] = self._find(keys[i])
        return regions

    def _hold_open(self, region: SharedRegion | None) -> bool:
        """Keep an array's file or segment open for a worker. Return False if that is impossible."""
        if region is None:
            return False
        if (origin := region.origin) in self.descriptors:
            return True
        if isinstance(origin, RecycledSegment) and (found := origin.export()):
            self.descriptors[origin], self._recycled[origin] = found
        else:
            # Beyond the limit on open files, the worker opens a file by its ordinary path.
            by_path = isinstance(origin, FileHandle) and len(self.descriptors) >= _MAX_OPEN_FILES
            descriptor = origin.address() if by_path else origin.descriptor()  # type: ignore[attr-defined]
            if descriptor is None:
                return False
            self.descriptors[origin] = descriptor
        return True

    def _find(self, key: Key) -> SharedRegion | None:
        """Return the file or segment that already holds an array, and the offset, or None."""
        if self._hold_open(region := _regions.get(key)):
            return region
        if 0 in key.shape:
            return None
        region = None if isinstance(key, Source) else _mapped_region(key)
        if region and self._hold_open(region):
            return _regions.set(key, region)
        root = _root(key)
        whole = _regions.get(root)
        if root is None or whole is None or not self._hold_open(whole):
            return None
        if (inside := _offset_and_strides(key, root)) is None:
            return None
        return _regions.set(key, SharedRegion(whole.origin, whole.offset + inside[0], inside[1]))

    def _copy(self, keys: list[Key]) -> None:
        """Copy arrays to one new segment, and remember where each one is."""
        copies: dict[int, tuple[Key, Source]] = {}
        for key in keys:
            root = _root(key)
            # For a large view, copy its whole root in memory order, which serves other views too.
            is_large = root is not None and 2 * key.nbytes >= root.nbytes
            if root is not None and is_large and _offset_and_strides(key, root):
                whole = root if isinstance(root, Source) else InMemory(root.ravel("K"))
                copies[id(root)] = (root, whole)
            else:
                copies[id(key)] = (key, key if isinstance(key, Source) else InMemory(key))
        segment = Segment.create()
        offsets = pack(segment, [source for _, source in copies.values()])
        origin = SegmentRef(segment)
        self.descriptors[origin] = segment
        for (copied, _), offset in zip(copies.values(), offsets, strict=True):
            _regions.set(copied, SharedRegion(origin, offset, None))
