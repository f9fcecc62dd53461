"""Computing deltas, by comparing new weights with a copy of the last published weights."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.base.regions import Region
from float_array.formats.delta import (
    BLOCK_VALUES,
    ROW,
    BaseTensor,
    DeltaFile,
    TensorChanges,
    TensorInfo,
    blocks_of,
    checksum,
    encoded,
    flattened,
    weights_of,
)
from float_array.kernels.xor_delta import apply_changes, find_changes
from float_array.sources.base import owned
from float_array.sources.scan import ScanItem, scan
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap

# A delta is written only if it is at most this fraction of the size of the weights. Encoding stops
# early once the delta is `_SLACK_BYTES` larger than that fraction of the bytes compared so far.
_MAX_FRACTION = 0.5
_SLACK_BYTES = 16 << 20

# Takes the numbers of the versions that a delta builds on. Returns the delta, or None if too large.
DeltaMaker = Callable[[list[int]], DeltaFile | None]
# For each tensor, its changes, or the name of the tensor that it is tied to.
_Entries = dict[str, TensorChanges | str]


class _Copy(NamedTuple):
    """A tensor's last published values and their checksums, which deltas are computed from."""

    info: TensorInfo
    values: NDArray  # flat
    checksums: NDArray


class _Block(NamedTuple):
    """One block of a tensor to compare with its last published values, when computing a delta.

    `number` is the block's index in the tensor, `copy` holds the tensor's last published values,
    and `changed` collects the differences.
    """

    number: int
    copy: _Copy
    changed: TensorChanges


class _Budget:
    """Tracks the size of a delta during encoding, in order to abandon one that is too large.

    Threads update it without a lock. A lost update only makes the estimate less exact.
    """

    def __init__(self, total: int, is_worthwhile: bool) -> None:
        self.limit, self.is_worthwhile = _MAX_FRACTION * total, is_worthwhile
        self._seen = self._spent = 0

    def add(self, seen: int, spent: int) -> None:
        self._seen += seen
        self._spent += spent
        if self._spent > min(self.limit, _MAX_FRACTION * self._seen + _SLACK_BYTES):
            self.is_worthwhile = False


class DeltaEncoder:
    """Holds one copy of the last published weights, and finds what a new version changes."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        self._tie_leaders: dict[str, str] = {}  # for each name, the first of those tied to it
        self._metadata: dict[str, str] = {}

    def weights(self) -> WeightMap:
        """Return the last published weights, zero-copy. The next `advance` overwrites them."""
        tensors = {n: BaseTensor(x.info, owned(x.values)) for n, x in self._copies.items()}
        tied = {name: tensors[first] for name, first in self._tie_leaders.items()}
        return weights_of(tied, self._metadata)

    def advance(self, weights: WeightMap, compare: bool) -> DeltaMaker | None:
        """Overwrite the stored copy of the last published weights with `weights`. This blocks.

        With `compare`, return a function that builds the delta between the old and the new values.
        Return None without `compare`, or if so much has changed that a delta is not worth writing.
        """
        leaders = map_distinct(lambda name, _: name, weights)
        infos = {n: TensorInfo.of(n, weights[n]) for n in dict.fromkeys(leaders.values())}
        self._copies = {n: x for n, x in self._copies.items() if x.info == infos.get(n)}
        self._tie_leaders, self._metadata = leaders, dict(weights.metadata)
        tensors, items = {}, []
        for name, info in infos.items():
            size, dtype = info.flat
            slices, source = blocks_of(size), flattened(weights[name])
            is_new = name not in self._copies
            changed = TensorChanges(info, is_new, np.zeros(len(slices), ROW), [b""] * len(slices))
            if is_new:
                zeros = np.zeros(size * dtype.itemsize, np.uint8).view(dtype)
                self._copies[name] = _Copy(info, zeros, np.zeros(len(slices), np.uint32))
            tensors[name], copy = changed, self._copies[name]
            for number, at in enumerate(slices):
                block = _Block(number, copy, changed)
                items.append(ScanItem(name, [source], block, (at,), (BLOCK_VALUES,)))
        budget = _Budget(sum(x.values.nbytes for x in self._copies.values()), compare)
        if compare:  # so that the first blocks are a fair sample of all
            random.Random(0).shuffle(items)
        scan(items, partial(_update_block, budget))
        if not budget.is_worthwhile:
            return None
        entries: _Entries = {name: tensors.get(name, first) for name, first in leaders.items()}
        return partial(_delta, entries, self._metadata, budget.limit)


def _delta(
    entries: _Entries, metadata: dict[str, str], limit: float, chain: list[int]
) -> DeltaFile | None:
    try:
        delta = DeltaFile(chain, entries, metadata)
    except UnicodeEncodeError:  # the full save that follows raises a better error
        return None
    return delta if delta.size <= limit and delta.is_within_limits else None


def _update_block(budget: _Budget, block: _Block, region: Region, new: NDArray) -> None:
    """Overwrite one block of the last published weights with `new`, and record what changed.

    The changes go into the next delta. They are not recorded once `budget` says that the delta is
    not worth writing, for example because it has grown too large.
    """
    number, copy, changed = block
    old = copy.values[region]
    if not budget.is_worthwhile:
        old[...] = new
        copy.checksums[number] = checksum(old)
        return
    before = checksum(old) if changed.is_new else copy.checksums[number]
    changes = find_changes(old, new)
    apply_changes(old, changes)
    copy.checksums[number] = after = checksum(old) if changes.indices.size else before
    frame = changed.frames[number] = encoded(changes)
    changed.rows[number] = changes.indices.size, len(frame), before, after
    budget.add(old.nbytes, len(frame))
