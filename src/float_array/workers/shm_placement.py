"""Where another process can find an array's values: in a file, or in shared memory."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray, Shape
from float_array.kernels.memory import address_of, memory_of
from float_array.sources.base import InMemory, Source
from float_array.sources.views import apply_views, unwrap_views
from float_array.sources.write import write_sources
from float_array.storage.local_file import FileHandle
from float_array.storage.mmap import Backing, Descriptor, Mapped
from float_array.storage.shm.proc_fd import ProcFd
from float_array.storage.shm.segment import LARGE, Segment, new_descriptor
from float_array.system.memory import reserve_addresses

_MOST_FILES = 32  # whose descriptors one call holds open


class Place(NamedTuple):
    origin: Backing
    offset: int
    strides: Shape | None  # None for C order


# By the id of a sealed ndarray or of a source, for as long as that lives. This is what keeps a
# copy's segment, so the copy is made once and goes when the original does.
_places: dict[int, tuple[weakref.ref[Any], Place]] = {}


def _remember(key: object, place: Place, _places: dict[int, Any] = _places) -> Place:
    number = id(key)
    _places[number] = (weakref.ref(key, lambda _: _places.pop(number, None)), place)
    return place


def _recall(key: object) -> Place | None:
    entry = _places.get(id(key))
    return None if entry is None else entry[1]


Key = NDArray | Source


def key_of(source: Source) -> Key:
    """What stays the same object for as long as the source's values live."""
    source = source.resolve_nowait()
    values = source.peek()
    if values is not None and (id(values) in _places or isinstance(memory_of(values), Mapped)):
        return values
    return source if values is None or source.hints.is_stored else values


def _root(key: Key) -> Key | None:
    """The block without gaps, or the source, of which `key` is a view."""
    if isinstance(key, Source):
        root, views = unwrap_views(key)
        return root if views else None
    base = key.base
    return base if type(base) is np.ndarray and base.flags.forc else None


def _strided(key: Key, root: Key) -> tuple[int, Shape] | None:
    """A view's offset and strides within its root, if strides can express it."""
    if not isinstance(key, Source):
        assert not isinstance(root, Source)
        return address_of(key) - address_of(root), key.strides
    # Address space that is never touched, on which NumPy can work them out.
    space = reserve_addresses(root.nbytes)
    start = np.ndarray(root.shape, root.dtype, space)
    values = apply_views(unwrap_views(key)[1], start)
    return None if values is None else _strided(values, start)


def mapped_place(values: NDArray) -> Place | None:
    """The place of values that are themselves in a mapped file or segment."""
    memory = memory_of(values)
    if not isinstance(memory, Mapped) or memory.origin is None:
        return None
    return Place(memory.origin, address_of(values) - memory.address, values.strides)


class Placer:
    """Finds or makes the places of frozen, ready sources, and holds their descriptors open."""

    def __init__(self) -> None:
        self.descriptors: dict[Backing, Descriptor | ProcFd] = {}

    def place(self, sources: Sequence[Source]) -> list[Place | None]:
        """Copies those that have no place to one new segment, unless all of them are small."""
        keys = [key_of(source) for source in sources]
        places = [self._find(key) for key in keys]
        missing = [i for i, place in enumerate(places) if place is None and sources[i].nbytes]
        if sum(sources[i].nbytes for i in missing) >= LARGE:
            self._copy([keys[i] for i in missing])
            for i in missing:
                places[i] = self._find(keys[i])
        return places

    def _usable(self, place: Place | None) -> bool:
        if place is None:
            return False
        if place.origin not in self.descriptors:
            origin = place.origin
            # Past the limit on descriptors, a worker opens a file by its own path.
            by_path = isinstance(origin, FileHandle) and len(self.descriptors) >= _MOST_FILES
            descriptor = origin.address() if by_path else origin.descriptor()  # type: ignore[attr-defined]
            if descriptor is None:
                return False
            self.descriptors[place.origin] = descriptor
        return True

    def _find(self, key: Key) -> Place | None:
        if self._usable(place := _recall(key)):
            return place
        if 0 in key.shape:
            return None
        place = None if isinstance(key, Source) else mapped_place(key)
        if not self._usable(place):
            root = _root(key)
            place = _recall(root)
            if root is None or place is None or not self._usable(place):
                return None
            inside = _strided(key, root)
            place = (
                None if inside is None else Place(place.origin, place.offset + inside[0], inside[1])
            )
        return place and _remember(key, place)

    def _copy(self, keys: list[Key]) -> None:
        copies: dict[int, tuple[Key, Source]] = {}
        for key in keys:
            root = _root(key)
            # A copy of the whole, in memory order, serves every other view of it too.
            if root is not None and 2 * key.nbytes >= root.nbytes and _strided(key, root):
                whole = root if isinstance(root, Source) else InMemory(root.ravel("K"))
                copies[id(root)] = (root, whole)
            else:
                copies[id(key)] = (key, key if isinstance(key, Source) else InMemory(key))
        descriptor = new_descriptor()
        offsets = write_sources(descriptor.fd, [source for _, source in copies.values()])
        segment = Segment(descriptor)
        self.descriptors[segment] = descriptor
        for (copied, _), offset in zip(copies.values(), offsets, strict=True):
            _remember(copied, Place(segment, offset, None))


def shared_place(source: Source) -> tuple[Place, Descriptor] | None:
    """The place of a ready source that lies in shared memory, and that segment's descriptor."""
    values = source.peek()
    place = None if values is None else mapped_place(values)
    descriptor = place.origin.descriptor() if place and isinstance(place.origin, Segment) else None
    return (place, descriptor) if place and descriptor else None
