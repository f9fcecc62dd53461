"""Which a publish writes: a full version, a delta, or both."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from float_array.channel.store.delta_encoder import DeltaEncoder, DeltaMaker
from float_array.checkpoints.distributed.save import Collective
from float_array.checkpoints.runs import Run, VersionId
from float_array.formats.delta.file import DeltaFile
from float_array.storage.store import Location
from float_array.weights.ties import pending_of
from float_array.weights.weight_map import WeightMap

# After this many deltas, or once they add up to the weights, a late follower is better served by
# a full version. That one has its delta too, for those who keep up.
_MOST_IN_A_ROW = 50


class _Lineage:
    """Of one version. It lasts until the next, so it holds nothing large."""

    def __init__(self) -> None:
        self.chain: list[int] = []  # from a full version up to this one, once it has landed
        self.spent = 0  # by the deltas among them
        self.committed: VersionId | None = None


class StagedVersion(NamedTuple):
    nbytes: int
    full: WeightMap | None
    delta: DeltaFile | None = None
    base: VersionId | None = None
    landed: Callable[[VersionId], object] = id  # hears what it was committed as
    ranks: Collective | None = None  # that hold the parts of `full`


class _Step(NamedTuple):
    """One move of the mirror."""

    base: _Lineage
    own: _Lineage
    changes: DeltaMaker | None
    nbytes: int


class DeltaPolicy:
    """Has one copy of the weights, which a publish brings up to date in place if it can.

    While an earlier publish needs that copy, a later one takes a snapshot instead of waiting.
    """

    def __init__(self, place: Location) -> None:
        self._run, self._mirror = Run(place), DeltaEncoder()
        self._last: _Lineage | None = None  # of what the mirror holds
        # The publishes in flight that may still read or change the mirror.
        self._borrowers: weakref.WeakSet[Callable[[], StagedVersion]] = weakref.WeakSet()

    def stage(self, weights: WeightMap) -> Callable[[], StagedVersion]:
        """Secure the values of now. Call the result in its turn, and keep it until that ends."""
        frozen = all(array.frozen for array in weights.values())
        if frozen or self._borrowers or pending_of(weights) is not None:
            edit = partial(self._in_turn, weights.snapshot())
        else:
            step = self._advance(weights)
            if (edition := self._edit(step)).full is None:
                return lambda: edition
            edit = partial(self._edit, step)  # by then, its base may have landed
        self._borrowers.add(edit)
        return edit

    def _in_turn(self, weights: WeightMap) -> StagedVersion:
        return self._edit(self._advance(weights))

    def _advance(self, weights: WeightMap) -> _Step:
        base, self._last = self._last, None  # after an error, the mirror holds no version
        changes = self._mirror.advance(weights, compare=base is not None)
        self._last = _Lineage()
        return _Step(base or _Lineage(), self._last, changes, weights.nbytes)

    def _edit(self, step: _Step) -> StagedVersion:
        chain, delta = step.base.chain, None
        if chain and step.changes and self._run.newest() == step.base.committed:
            delta = step.changes(chain)
        spent = step.base.spent + (delta.size if delta else 0)
        alone = (
            delta is not None
            and len(chain) <= _MOST_IN_A_ROW
            and spent < step.nbytes
            and set(chain) <= set(self._run.numbered())
        )
        return StagedVersion(
            step.nbytes,
            None if alone else self._mirror.weights(),
            delta,
            step.base.committed if delta else None,
            partial(_landed, step.own, chain if alone else [], spent if alone else 0),
        )


def _landed(own: _Lineage, beneath: list[int], spent: int, version: VersionId) -> None:
    own.spent, own.committed, own.chain = spent, version, [*beneath, version.number]
