"""Where another process can find an array's values: in a file, or in shared memory."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.dtypes import NDArray, Shape
from float_array.arrays.mapping import Descriptor, Mapped, Origin
from float_array.arrays.memory import address_of, memory_of
from float_array.chunks.array import source_of
from float_array.chunks.source import InMemory, Source
from float_array.workers.segments import LARGE, Segment, new_descriptor, write_sources


class Place(NamedTuple):
    origin: Origin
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


def _root(values: NDArray) -> NDArray | None:
    """The sealed block of which `values` is a view, if it has no gaps."""
    base = values.base
    return base if type(base) is np.ndarray and base.flags.forc else None


def _inside(values: NDArray, root: NDArray, place: Place) -> Place:
    return Place(place.origin, place.offset + address_of(values) - address_of(root), values.strides)


def mapped_place(values: NDArray) -> Place | None:
    """The place of values that are themselves in a mapped file or segment."""
    memory = memory_of(values)
    if not isinstance(memory, Mapped) or memory.origin is None:
        return None
    return Place(memory.origin, address_of(values) - memory.address, values.strides)


class Placer:
    """Finds or makes the places of frozen, ready arrays, and holds their descriptors open."""

    def __init__(self) -> None:
        self.descriptors: dict[Origin, Descriptor] = {}

    def place(self, arrays: Sequence[BaseFloatArray]) -> list[Place | None]:
        """Copies those that have no place to one new segment, unless all of them are small."""
        keys = [self._key(array) for array in arrays]
        places = [self._find(key) for key in keys]
        missing = [i for i, place in enumerate(places) if place is None and arrays[i].size]
        if sum(arrays[i].nbytes for i in missing) >= LARGE:
            self._copy([keys[i] for i in missing])
            for i in missing:
                places[i] = self._find(keys[i])
        return places

    @staticmethod
    def _key(array: BaseFloatArray) -> NDArray | Source:
        values = array._resident()
        if values is not None and _recall(values) is not None:
            return values
        source = source_of(array)
        # A misaligned tensor that has been read since it was copied is still the same tensor.
        return source if values is None or _recall(source) is not None else values

    def _usable(self, place: Place | None) -> bool:
        if place is None:
            return False
        if place.origin not in self.descriptors:
            descriptor = place.origin.descriptor()
            if descriptor is None:
                return False
            self.descriptors[place.origin] = descriptor
        return True

    def _find(self, key: NDArray | Source) -> Place | None:
        if self._usable(place := _recall(key)):
            return place
        if isinstance(key, Source) or not key.size:
            return None
        if (place := mapped_place(key)) and self._usable(place):
            return _remember(key, place)
        root = _root(key)
        if root is not None and (place := _recall(root)) and self._usable(place):
            return _remember(key, _inside(key, root, place))
        return None

    def _copy(self, keys: list[NDArray | Source]) -> None:
        copies: dict[int, tuple[object, Source]] = {}
        for key in keys:
            if isinstance(key, Source):
                copies[id(key)] = (key, key)
            elif (root := _root(key)) is not None and 2 * key.nbytes >= root.nbytes:
                # The whole block, in memory order, serves every other view of it too.
                copies[id(root)] = (root, InMemory(root.ravel("K")))
            else:
                copies[id(key)] = (key, InMemory(key))
        descriptor = new_descriptor()
        offsets = write_sources(descriptor.fd, [source for _, source in copies.values()])
        segment = Segment(descriptor)
        self.descriptors[segment] = descriptor
        for (copied, _), offset in zip(copies.values(), offsets, strict=True):
            _remember(copied, Place(segment, offset, None))
