"""A weight map in one segment: the length of an index, the index, then each tensor."""

import mmap
import os
import pickle

import numpy as np

from float_array.arrays.base import BaseFloatArray, own
from float_array.base.dtypes import NDArray, as_dtype
from float_array.formats.packed import PackedArray, is_packed, stored_source
from float_array.kernels.memory import ALIGNMENT
from float_array.sources.scan import scan_into
from float_array.sources.write import Placement, write_all
from float_array.storage.mmap import Descriptor
from float_array.storage.shm.segment import needing_shared_memory, new_descriptor
from float_array.system.files import write_at
from float_array.system.memory import PAGE_BYTES, map_for_writing
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap

_LENGTH_BYTES = 8


def _aligned(size: int, step: int = ALIGNMENT) -> int:
    return -(-size // step) * step


class Packing:
    """Where each tensor of a map goes. Tied ones go once."""

    def __init__(self, weights: WeightMap) -> None:
        self._weights, tensors, end = weights, [], 0
        firsts = map_distinct(lambda name, _: name, weights)
        self._offsets = {}
        for name in dict.fromkeys(firsts.values()):
            array, self._offsets[name] = weights[name], end
            packed = array.nbytes if is_packed(array) else None
            tensors.append((name, array.dtype.name, array.shape, end, packed))
            end += _aligned(array.nbytes)
        # Only this user's own processes can write here, and they could run code anyway.
        index = pickle.dumps((tensors, firsts, dict(weights.metadata)))
        self.head = len(index).to_bytes(_LENGTH_BYTES, "little") + index
        self.size = _aligned(len(self.head)) + end

    def placements(self, frozen: bool) -> list[Placement]:
        """Of the tensors that are frozen, or of those that are not."""
        start = _aligned(len(self.head))
        return [
            Placement(stored_source(self._weights[name]), start + offset, name)
            for name, offset in self._offsets.items()
            if self._weights[name].frozen == frozen
        ]


def unpacked(segment: NDArray) -> WeightMap:
    """Views of the sealed bytes of a filled berth."""
    end = _LENGTH_BYTES + int.from_bytes(segment[:_LENGTH_BYTES].tobytes(), "little")
    tensors, firsts, metadata = pickle.loads(segment[_LENGTH_BYTES:end].tobytes())
    arrays: dict[str, BaseFloatArray] = {}
    for name, dtype, shape, offset, packed in tensors:
        start = _aligned(end) + offset
        if packed is None:
            arrays[name] = own(np.ndarray(shape, as_dtype(dtype), segment, start))
        else:
            stored = own(segment[start : start + packed])
            arrays[name] = PackedArray(stored, shape, as_dtype(dtype), name)
    return WeightMap({name: arrays[first] for name, first in firsts.items()}, metadata)


class ShmSlot:
    """A segment, as its owner fills it. Its size never changes, or readers would get SIGBUS."""

    def __init__(self, size: int) -> None:
        # With room for metadata to grow. Pages that are never written take no memory.
        self.size = _aligned(size + (64 << 10), PAGE_BYTES)
        self.descriptor: Descriptor = new_descriptor()
        with needing_shared_memory(self.size):
            os.ftruncate(self.descriptor.fd, self.size)
        self._mapped: mmap.mmap | None = None

    def suits(self, size: int) -> bool:
        return size <= self.size <= 2 * size + (128 << 10)

    def reuse(self) -> None:
        """New pages are filled fastest by writes, and old ones through a mapping that is kept."""
        if self._mapped is None:
            with needing_shared_memory(self.size):
                self._mapped = map_for_writing(self.descriptor.fd, self.size)

    def fill(self, placements: list[Placement], head: bytes = b"") -> None:
        with needing_shared_memory(self.size):
            write_at(self.descriptor.fd, memoryview(head), 0)
            if self._mapped is None:
                write_all(self.descriptor.fd, placements)
                return
        scan_into(
            (name, source, np.ndarray(source.shape, source.dtype, self._mapped, offset))
            for source, offset, name in placements
        )
