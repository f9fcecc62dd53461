"""Decides whether a publish writes a full version, a delta, or both."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from float_array.channel.store.delta_encoder import DeltaEncoder, DeltaMaker
from float_array.checkpoints.distributed.save import Collective
from float_array.checkpoints.filenames import checkpoint_of
from float_array.checkpoints.runs import Run, VersionId, read_manifest
from float_array.errors import FormatError
from float_array.formats.delta import DeltaFile
from float_array.storage.store import MANIFEST, Location
from float_array.weights.ties import join_pending
from float_array.weights.weight_map import WeightMap

# After this many deltas in a row, or once they add up to the size of the weights, a full version is
# written for followers that join late. It also has a delta, for followers that are up to date.
_MAX_CHAIN_LENGTH = 50


class _Chain:
    """The history of one version: the last full version before it, and the deltas since then.

    It outlives the publish, so it holds only version numbers, sizes and paths.
    """

    def __init__(self) -> None:
        self.numbers: list[int] = []  # the numbers from a full version to this one, once committed
        self.delta_bytes = 0  # the total size of the deltas in the chain
        self.committed: VersionId | None = None
        # The store's version, such as an ETag, of each file that rebuilding this version needs.
        self.files: dict[str, Hashable] | None = None


class StagedVersion(NamedTuple):
    """What one publish is about to write: the full weights, a delta, or both."""

    nbytes: int
    full: WeightMap | None
    delta: DeltaFile | None = None
    base: VersionId | None = None
    on_commit: Callable[[VersionId], object] = id  # is called with the committed version's ID
    ranks: Collective | None = None  # the ranks that hold the shards of `full`


class _Update(NamedTuple):
    """The result of comparing new weights with the last published weights.

    `base` and `new` are the histories of the two versions. `changes` builds the delta between them,
    and is None if no delta is worth writing.
    """

    base: _Chain
    new: _Chain
    changes: DeltaMaker | None
    nbytes: int


class DeltaPolicy:
    """Decides for each publish to a channel whether to write the full weights, a delta, or both.

    It holds a copy of the last published weights to compare with, and each publish updates that
    copy in place. If an earlier publish still needs the copy, the later publish takes a snapshot
    instead of waiting.
    """

    def __init__(self, location: Location) -> None:
        self._run, self._encoder = Run(location), DeltaEncoder()
        self._last: _Chain | None = None  # the version that the encoder's copy holds
        # The publishes in flight that may still read or change the encoder's copy.
        self._in_flight: weakref.WeakSet[Callable[[], StagedVersion]] = weakref.WeakSet()

    def stage(self, weights: WeightMap) -> Callable[[], StagedVersion]:
        """Capture the values of `weights`, and return a function that prepares them for writing.

        The function returns the full weights, a delta, or both. Call it after all earlier publishes
        have ended, and hold a reference to it until this publish ends.
        """
        frozen = all(array.frozen for array in weights.values())
        if frozen or self._in_flight or join_pending(weights) is not None:
            prepare = partial(self._advance_and_choose, weights.snapshot())
        else:
            update = self._advance(weights)
            if (staged := self._choose(update)).full is None:
                return lambda: staged
            prepare = partial(self._choose, update)  # its base may have been committed by then
        self._in_flight.add(prepare)
        return prepare

    def _advance_and_choose(self, weights: WeightMap) -> StagedVersion:
        return self._choose(self._advance(weights))

    def _advance(self, weights: WeightMap) -> _Update:
        base, self._last = self._last, None  # after an error, the copy holds no version
        changes = self._encoder.advance(weights, compare=base is not None)
        self._last = _Chain()
        return _Update(base or _Chain(), self._last, changes, weights.nbytes)

    def _choose(self, update: _Update) -> StagedVersion:
        numbers, delta = update.base.numbers, None
        if numbers and update.changes and self._run.newest() == update.base.committed:
            delta = update.changes(numbers)
        delta_bytes = update.base.delta_bytes + (delta.size if delta else 0)
        delta_only = (
            delta is not None
            and len(numbers) <= _MAX_CHAIN_LENGTH
            and delta_bytes < update.nbytes
            and self._is_intact(update.base)
        )
        full = None if delta_only else self._encoder.weights()
        chain, base = update.new, update.base.committed if delta else None

        def on_commit(version: VersionId) -> None:
            chain.committed, chain.delta_bytes = version, delta_bytes if delta_only else 0
            chain.numbers = [*numbers, version.number] if delta_only else [version.number]
            earlier = update.base.files if delta_only else {}
            with suppress(OSError, FormatError):  # the next version is then written in full
                chain.files = (earlier or {}) | self._file_versions(
                    self._weights_of(version.number)
                )

        return StagedVersion(update.nbytes, full, delta, base, on_commit)

    def _weights_of(self, number: int) -> list[str]:
        """Return the paths of a version's manifest, and of its full weights or else its delta."""
        if (manifest := read_manifest(folder := self._run.folder(number))) is None:
            raise FileNotFoundError(folder.path)
        own = checkpoint_of(manifest.entry or manifest.delta or "")
        names = [name for name in manifest.files if checkpoint_of(name) == own]
        return [folder.child(name).path for name in (MANIFEST, *names)]

    def _file_versions(self, paths: list[str]) -> dict[str, Hashable]:
        store = self._run.location.store
        return dict(zip(paths, store.map_concurrent(store.version, paths), strict=True))

    def _is_intact(self, chain: _Chain) -> bool:
        """Return whether no file that a version is rebuilt from has been deleted or changed.

        If one has, the next version is written in full, so that followers recover at once.
        """
        files = chain.files
        with suppress(PermissionError):
            if files is not None and None not in files.values():
                return self._file_versions(list(files)) == files
        return False
