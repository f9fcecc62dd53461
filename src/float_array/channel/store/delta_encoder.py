"""The publisher's one copy of its latest weights, against which it finds what changed."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.base.regions import Region
from float_array.formats.delta.blocks import BLOCK_VALUES, ROW, blocks_of, checksum, encoded
from float_array.formats.delta.file import (
    BaseTensor,
    BaseTensors,
    Changed,
    DeltaFile,
    TensorInfo,
    flattened,
    weights_of,
)
from float_array.kernels.xor_delta import apply_changes, find_changes
from float_array.sources.base import Source, owned
from float_array.sources.scan import ScanItem, scan
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap

# A delta is worth having if it takes at most this share of the weights. One that is plainly going
# to take more is given up early, once it is this many bytes past that share of what has been seen.
_WORTHWHILE = 0.5
_SLACK_BYTES = 16 << 20

# Given the versions beneath it, the delta, if it is worth having.
DeltaMaker = Callable[[list[int]], DeltaFile | None]


class _Copy(NamedTuple):
    kind: TensorInfo
    values: NDArray  # flat
    checksums: NDArray


class _Block(NamedTuple):
    name: str
    number: int
    where: slice
    source: Source
    copy: _Copy
    changed: Changed


class _Account:
    """What a delta has cost so far. Threads may lose a count, which only moves an estimate."""

    def __init__(self, total: int, is_open: bool) -> None:
        self.most, self.is_open = _WORTHWHILE * total, is_open
        self._seen = self._spent = 0

    def note(self, seen: int, spent: int) -> None:
        self._seen += seen
        self._spent += spent
        if self._spent > min(self.most, _WORTHWHILE * self._seen + _SLACK_BYTES):
            self.is_open = False


class DeltaEncoder:
    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        self._firsts: dict[str, str] = {}  # for each name, the first of those tied to it
        self._metadata: dict[str, str] = {}

    def weights(self) -> WeightMap:
        """Valid until the next `advance`."""
        strata: BaseTensors = {
            n: BaseTensor(x.kind, owned(x.values)) for n, x in self._copies.items()
        }
        return weights_of({n: strata[first] for n, first in self._firsts.items()}, self._metadata)

    def advance(self, weights: WeightMap, compare: bool) -> DeltaMaker | None:
        """Take on the values of `weights`. If it is to `compare`, and few changed, say which."""
        firsts = map_distinct(lambda name, _: name, weights)
        kinds = {
            name: TensorInfo.of(name, weights[name]) for name in dict.fromkeys(firsts.values())
        }
        self._copies = {n: x for n, x in self._copies.items() if x.kind == kinds.get(n)}
        self._firsts, self._metadata = firsts, dict(weights.metadata)
        tensors, blocks = {}, []
        for name, kind in kinds.items():
            size, dtype = kind.flat
            spans, source = blocks_of(size), flattened(weights[name])
            changed = Changed(
                kind, name not in self._copies, np.zeros(len(spans), ROW), [b""] * len(spans)
            )
            if changed.is_new:
                zeros = np.zeros(size * dtype.itemsize, np.uint8).view(dtype)
                self._copies[name] = _Copy(kind, zeros, np.zeros(len(spans), np.uint32))
            tensors[name], copy = changed, self._copies[name]
            blocks += [_Block(name, i, at, source, copy, changed) for i, at in enumerate(spans)]
        account = _Account(sum(x.values.nbytes for x in self._copies.values()), compare)
        if compare:  # so that the first blocks are a fair sample of all
            random.Random(0).shuffle(blocks)
        items = (ScanItem(x.name, [x.source], x, (x.where,), (BLOCK_VALUES,)) for x in blocks)
        scan(items, partial(_advance, account))
        if not account.is_open:
            return None
        entries: dict[str, Changed | str] = {n: tensors.get(n, to) for n, to in firsts.items()}
        return partial(_delta, entries, self._metadata, account.most)


def _delta(
    entries: dict[str, Changed | str], metadata: dict[str, str], most: float, chain: list[int]
) -> DeltaFile | None:
    try:
        delta = DeltaFile(chain, entries, metadata)
    except UnicodeEncodeError:  # saving it whole says where
        return None
    return delta if delta.size <= most and delta.is_within_limits else None


def _advance(account: _Account, block: _Block, region: Region, new: NDArray) -> None:
    number, copy, changed = block.number, block.copy, block.changed
    old = copy.values[region]
    if not account.is_open:
        old[...] = new
        copy.checksums[number] = checksum(old)
        return
    before = checksum(old) if changed.is_new else copy.checksums[number]
    changes = find_changes(old, new)
    apply_changes(old, changes)
    copy.checksums[number] = after = checksum(old) if changes.places.size else before
    frame = changed.frames[number] = encoded(changes)
    changed.rows[number] = changes.places.size, len(frame), before, after
    account.note(old.nbytes, len(frame))
