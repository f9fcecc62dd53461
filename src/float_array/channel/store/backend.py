"""A channel's versions as numbered model folders."""

import os
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import EllipsisType
from typing import Any

from float_array._runtime.event_loops import sleep
from float_array._runtime.failure import log
from float_array._runtime.imports import stable_path
from float_array._runtime.messages import printable
from float_array.channel.backend import (
    DEFAULT_KEEP,
    Commit,
    next_number,
    no_version,
    retained,
)
from float_array.channel.store.bucket_commit import BucketCommitter
from float_array.channel.store.commit import Committer, NewVersion, VersionFiles
from float_array.channel.store.delta_policy import DeltaPolicy, StagedVersion
from float_array.channel.store.delta_reader import DeltaReader
from float_array.channel.store.folder_commit import FolderCommitter
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.distributed.save import Collective
from float_array.checkpoints.hf_filenames import MODEL_FILE, USUAL_NAMES
from float_array.checkpoints.model_dir import SideFiles
from float_array.checkpoints.model_dir_write import side_files_of
from float_array.checkpoints.model_files import agreeing_files
from float_array.checkpoints.runs import MANIFEST, Manifest, Run, VersionId
from float_array.checkpoints.save_plan import SaveOptions, SavePlan
from float_array.checkpoints.shard_index import INDEX_SUFFIX
from float_array.errors import FormatError
from float_array.formats.delta.file import DELTA
from float_array.storage.checksums import Checksummed
from float_array.storage.file import MemoryFile
from float_array.storage.local_store import LocalStore
from float_array.storage.registry import locate
from float_array.storage.remote.object_store import BucketStore
from float_array.storage.store import Location, Store, temp_name
from float_array.storage.writable import CopyWriter, FileWriter
from float_array.weights.weight_map import WeightMap


class _Polling:
    def __init__(self, most: float) -> None:
        self._most, self._pause = most, most / 32

    def _next(self, seconds: float) -> float:
        self._pause = min(2 * self._pause, self._most)
        return min(seconds, self._pause)

    def wait(self, seconds: float) -> None:
        time.sleep(self._next(seconds))

    async def wait_async(self, seconds: float) -> None:
        await sleep(self._next(seconds))


_COMMITTERS: dict[type[Store], Callable[[Location], Committer]] = {
    LocalStore: FolderCommitter,
    BucketStore: BucketCommitter,
}

# The side files of a version by relative name, and the name that their library wants for weights.
_Model = tuple[SideFiles, str]


_ROLLBACK_ATTEMPTS = 100


class StoreBackend:
    def __init__(
        self,
        place: str | os.PathLike[str],
        keep: int | EllipsisType | None,
        deltas: bool,
        max_shard_size: int | str | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        store, path = locate(place, storage_options)
        if not path:
            raise FileNotFoundError("The channel's place is empty. Name a folder, or give None.")
        if type(store) not in _COMMITTERS:
            raise FormatError(f"{printable(path)} cannot hold a channel. Use a folder or a bucket.")
        self._place = Location(store, store.absolute(path))
        self._run, self._committer = Run(self._place), _COMMITTERS[type(store)](self._place)
        self._keep, self._options = keep, storage_options
        self._shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        self._editor = DeltaPolicy(self._place) if deltas else None
        # What pruning has read. It is valid while our last version is the run's newest.
        self._known: dict[int, Manifest] = {}
        self._last: tuple[VersionId, int | None] | None = None  # and the `keep` of that version

    def __reduce__(self) -> tuple[Any, ...]:
        deltas = self._editor is not None
        return _restore_store_backend, (
            self._place.path,
            self._keep,
            deltas,
            self._shard_size,
            self._options,
        )

    def __str__(self) -> str:
        return printable(self._place.path)

    def numbers(self) -> list[int]:
        return self._run.numbers()

    def newest(self) -> VersionId | None:
        return self._run.newest()

    def identify(self, number: int) -> VersionId | None:
        return self._run.identify(number)

    def pinned(self, pin: str) -> int:
        return self._run.pinned(pin)

    def has_ended(self) -> bool:
        return False

    def opener(self) -> DeltaReader:
        return DeltaReader(self._place, self._committer)

    def watch(self) -> _Polling:
        return _Polling(self._committer.poll_seconds)

    def stage(self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None) -> Commit:
        model = self._model(weights, side_files_from, weights.done())
        weights.metadata.setdefault("format", "pt")  # as a model folder has it
        if self._editor is not None:
            return partial(self._land, self._editor.stage(weights), model)
        return partial(
            self._land, partial(StagedVersion, weights.nbytes, weights.snapshot()), model
        )

    @property
    def place(self) -> Location:
        return self._place

    @property
    def has_deltas(self) -> bool:
        return self._editor is not None

    def take_together(
        self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None, ranks: Collective
    ) -> Commit:
        """The same on each rank of a group. The first numbers the version, and prunes."""
        frozen = weights.snapshot()

        def lead(asked: int | None, pin: str | None, whole: WeightMap) -> int:
            edit = partial(StagedVersion, whole.nbytes, whole, ranks=ranks)
            return self._land(edit, self._model(whole, side_files_from, False), asked, pin)

        return lambda asked, pin: ranks.run(frozen, partial(lead, asked, pin))

    def _model(
        self, weights: WeightMap, source: str | os.PathLike[str] | None, can_read: bool
    ) -> _Model:
        if source is None:
            return {}, MODEL_FILE
        root = self._place.child("new")  # which stands for the version's folder
        target = Destination(root.path, MODEL_FILE, store=root.store, options=self._options)
        files, name = side_files_of(source, target)
        target = target._replace(name=name or MODEL_FILE)
        files = agreeing_files(weights, target, files, {}, can_read)
        return {x.removeprefix(f"{root.path}/"): files[x] for x in files}, target.name

    def _land(
        self, edit: Callable[[], StagedVersion], model: _Model, asked: int | None, pin: str | None
    ) -> int:
        number = next_number(asked, previous := self.newest())
        if self._last is None or self._last[0] != previous:
            self._known = {}
        while asked is None and self._is_foreign(number):
            number += 1
        edition, keep, token = edit(), self._kept_count(previous), os.urandom(8).hex()
        base = edition.base.number if edition.base else None
        pins = self._run.pins(skip_damaged=True) | ({} if pin is None else {pin: number})
        fields = Manifest(
            {}, edition.nbytes, pin, base, self.has_deltas, token, keep, None, None, {}, pins
        )

        def check() -> None:
            next_number(number, newest := self.newest())
            if edition.full is None and newest != edition.base:
                raise ValueError(
                    f"Version {number} is a delta of version {base}, which is no longer "
                    f"the newest in {self}. Publish it again, and keep to one publisher at a time."
                )

        files, needs = (
            partial(self._files, edition, model, fields),
            base if edition.full is None else None,
        )
        self._committer.add(NewVersion(number, needs, files, check, edition.ranks))
        edition.landed(committed := VersionId(number, token))
        self._last = committed, keep
        try:
            if keep is not None and self._surplus(keep, set()):
                self._prune(keep)
        except OSError as error:  # the version is there, and the next publish tries again
            log.warning("Old versions in %s could not be removed: %s", self, error)
        return number

    def _kept_count(self, newest: VersionId | None) -> int | None:
        """The caller's `keep`, or else the run's. If that is not known, nothing is deleted."""
        if not isinstance(self._keep, EllipsisType):
            return self._keep
        if newest is None:
            return DEFAULT_KEEP
        manifest = self._run.read([newest.number]).get(newest.number)
        if isinstance(manifest, Manifest):
            return manifest.keep
        if self._last is not None and self._last[0].number == newest.number:
            return self._last[1]
        log.warning("%s keeps all its versions until keep= is given, since: %s", self, manifest)
        return None

    def _is_foreign(self, number: int) -> bool:
        store, path = folder = self._run.folder(number)
        names = store.names(path)
        return folder.exists() if names is None else bool(names) and MANIFEST not in names

    def _files(
        self, edition: StagedVersion, model: _Model, fields: Manifest, tag: str | None
    ) -> VersionFiles:
        (side_files, name), entry, delta = model, None, None
        contents: dict[str, FileWriter] = {
            at: CopyWriter(MemoryFile(x) if isinstance(x, bytes) else x.open())
            for at, x in side_files.items()
            if x is not None
        }
        if edition.full is not None:
            index = f"{name}{INDEX_SUFFIX}" if tag and edition.full else None
            target = Destination(self._place.path, name, True, index, self._place.store)
            options = SaveOptions(max_shard_size=self._shard_size, side_files={})
            saving = SavePlan(edition.full, target, options, edition.ranks)
            entry, weights = saving.contents(tag)
            contents |= weights
        if edition.delta is not None:
            contents[delta := temp_name(DELTA, tag) if tag else DELTA] = edition.delta
        sizes = {at: content.size for at, content in contents.items()}
        checked = {at: Checksummed(content) for at, content in contents.items()}
        return VersionFiles(checked, fields._replace(files=sizes, entry=entry, delta=delta))

    def _prune(self, keep: int) -> None:
        stuck: set[int] = set()
        with self._committer.removing(is_rollback=False) as removal:
            # Decide again, from fresh manifests of what is to go, or of all after another writer.
            doomed = self._surplus(keep, stuck)
            is_ours = self._last is not None and self._last[0] == self.newest()
            self._known = {n: x for n, x in self._known.items() if is_ours and n not in doomed}
            surplus = self._surplus(keep, stuck)
            while surplus:
                try:
                    removal.remove(number := surplus.pop(0))
                except (TimeoutError, ConnectionError):
                    raise
                except OSError as error:
                    log.warning("Version %d in %s could not be removed: %s", number, self, error)
                    stuck.add(number)
                    surplus = self._surplus(keep, stuck)

    def _surplus(self, keep: int, stuck: set[int]) -> list[int]:
        """The versions to prune, newest first, so that no delta is ever without its base.

        A version whose manifest cannot be read stays, and does not count towards `keep`.
        """
        numbers = self._run.numbered()[::-1]
        read = self._known | self._run.read([n for n in numbers if n not in self._known])
        found = {number: read[number] for number in numbers if number in read}
        known = {n: x._replace(checksums={}) for n, x in found.items() if isinstance(x, Manifest)}
        self._known = known
        kept = retained({n: x.pin for n, x in known.items()}, keep) | stuck | ({*found} - {*known})
        for number, older in pairwise([*found, None]):
            if number in kept and number not in known and not self._has_full_weights(number):
                kept |= {older} if older is not None else set()
            elif number in kept and number in known and known[number].entry is None:
                kept.add(known[number].base or 0)
        return [number for number in found if number not in kept]

    def _has_full_weights(self, number: int) -> bool:
        with suppress(PermissionError):
            return any(self._run.folder(number).child(name).exists() for name in USUAL_NAMES)
        return False

    def rollback(self, number: int) -> None:
        seen = {n: getattr(x, "id", None) for n, x in self._run.manifests()}
        if number not in seen:
            raise no_version(number, sorted(seen))
        for _ in range(_ROLLBACK_ATTEMPTS):
            with suppress(TimeoutError):  # every rank may be doing the same
                return self._roll_back(number, seen)
            time.sleep(random.Random().uniform(0, 0.05))
        return self._roll_back(number, seen)

    def _roll_back(self, number: int, seen: dict[int, str | None]) -> None:
        with self._committer.removing(is_rollback=True) as removal:
            found = dict(self._run.manifests())
            if not {(n, getattr(x, "id", None)) for n, x in found.items()} <= seen.items():
                raise ValueError(f"Another writer published to {self} during this rollback. Retry.")
            if number not in found:
                raise no_version(number, sorted(found))
            # The newest manifest has the run's `keep`, and a smaller, older one must not return.
            target, keep = found[number], getattr(found[max(found)], "keep", None)
            if isinstance(target, Exception):
                raise target
            if target.keep != keep:
                removal.replace_manifest(number, target._replace(keep=keep).encoded())
            for newer in filter(number.__lt__, found):
                removal.remove(newer)

    def close(self) -> None:
        if self._editor is not None:
            self._editor = DeltaPolicy(self._place)  # without the copy of the weights


@stable_path
def _restore_store_backend(*arguments: Any) -> StoreBackend:
    return StoreBackend(*arguments)
