"""The channel backend that stores each version as a numbered model folder in a store.

This module decides what to write and what to prune. Making each change atomic is left to the store,
through its `Committer`.
"""

import os
import random
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from types import EllipsisType
from typing import Any, Self

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.event_loops import sleep
from float_array._runtime.imports import stable_path
from float_array._runtime.messages import log, printable
from float_array.channel.backend import (
    DEFAULT_KEEP,
    Commit,
    missing_version_error,
    next_number,
    retained,
)
from float_array.channel.store.delta_policy import DeltaPolicy, StagedVersion
from float_array.channel.store.delta_reader import DeltaReader
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.distributed.save import Collective
from float_array.checkpoints.filenames import MODEL_FILE, USUAL_NAMES
from float_array.checkpoints.model_folder import SideFiles
from float_array.checkpoints.runs import Manifest, Run, VersionId
from float_array.checkpoints.save_plan import SaveOptions, SavePlan, explain_os_errors
from float_array.checkpoints.shard_index import INDEX_SUFFIX
from float_array.checkpoints.side_files import correct_side_files, side_files_of
from float_array.checkpoints.version_list import VERSION_LIST, VersionList
from float_array.errors import FormatError
from float_array.formats.delta import DELTA
from float_array.formats.flat_writer import FlatWriter
from float_array.storage.checksums import Checksummed
from float_array.storage.file import MemoryFile
from float_array.storage.local_store import LocalStore
from float_array.storage.registry import locate
from float_array.storage.store import (
    MANIFEST,
    Location,
    NewVersion,
    Removal,
    VersionFiles,
    name_inside,
    temp_name,
)
from float_array.storage.writable import CopyWriter, FileWriter
from float_array.weights.weight_map import WeightMap


class _Polling:
    """Waits between checks of a store for new channel versions, for longer each time."""

    def __init__(self, max_pause: float) -> None:
        self._max_pause, self._pause = max_pause, max_pause / 32

    def _next_pause(self, seconds: float) -> float:
        self._pause = min(2 * self._pause, self._max_pause)
        return min(seconds, self._pause)

    def wait(self, seconds: float) -> None:
        time.sleep(self._next_pause(seconds))

    async def wait_async(self, seconds: float) -> None:
        await sleep(self._next_pause(seconds))


# A version's side files by relative path, and the file name that the model's library loads.
Model = tuple[SideFiles, str]
# Returns what a publish must write. It is called once the earlier publishes are done.
_Prepare = Callable[[], StagedVersion]

_ROLLBACK_ATTEMPTS = 100  # every rank of a job may be rolling back at once
_TIDY_ATTEMPTS = 4


class StoreBackend(Run):
    """The `ChannelBackend` for a channel in a local folder, a bucket or any other store."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        keep: int | EllipsisType | None,
        deltas: bool,
        max_shard_size: int | str | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        store, path = locate(location, storage_options)
        if not path:
            raise FileNotFoundError("The channel's path is empty. Name a folder, or give None.")
        super().__init__(Location(store, store.absolute(path)))
        # The committer gets a separate Run: a reference cycle would keep the delta copy alive.
        self._committer = store.committer(self.location.path, Run(self.location))
        self._keep, self._options = keep, storage_options
        self._shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        self.has_deltas, self.has_links = bool(deltas), isinstance(store, LocalStore)
        self._delta_policy = DeltaPolicy(self.location) if deltas else None
        # The manifests that pruning has read. They are valid while our last version is the newest.
        self._manifests: dict[int, Manifest] = {}
        self._last: tuple[VersionId, int | None] | None = None  # our last version, and its `keep`

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._keep, self.has_deltas, self._shard_size, self._options
        return _restore_store_backend, (self.location.path, *settings)

    def __str__(self) -> str:
        return printable(self.location.path)

    def has_ended(self) -> bool:
        return False

    def for_follower(self) -> Self:
        return self

    def opener(self) -> DeltaReader:
        return DeltaReader(self.location, self._committer)

    def watch(self) -> _Polling:
        return _Polling(self._committer.poll_seconds)

    def stage(self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None) -> Commit:
        model = self.side_files(weights, side_files_from, weights.done())
        weights.metadata.setdefault("format", "pt")  # as `save` does for a model folder
        if self._delta_policy is not None:
            return partial(self._commit, self._delta_policy.stage(weights), model)
        prepare = partial(StagedVersion, weights.nbytes, weights.snapshot())
        return partial(self._commit, prepare, model)

    def stage_collective(
        self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None, ranks: Collective
    ) -> Commit:
        """Stage this rank's part of a version that all ranks of a group publish together.

        The first rank chooses the version's number, commits it, and prunes old versions.
        """
        frozen = weights.snapshot()

        def lead(requested: int | None, pin: str | None, whole: WeightMap) -> int:
            prepare = partial(StagedVersion, whole.nbytes, whole, ranks=ranks)
            model = self.side_files(whole, side_files_from, can_read=False)
            return self._commit(prepare, model, requested, pin)

        return lambda requested, pin: ranks.run(frozen, partial(lead, requested, pin))

    def side_files(
        self, weights: WeightMap, source: str | os.PathLike[str] | None, can_read: bool
    ) -> Model:
        """Collect the config and tokenizer files of the model at `source`, for a new version.

        They are updated to agree with `weights`. Also return the name that the weights file needs.
        """
        if source is None:
            return {}, MODEL_FILE
        root = self.location.child("new")  # stands in for the folder, which has no number yet
        target = Destination(root.path, MODEL_FILE, store=root.store, options=self._options)
        files, name = side_files_of(source, target)
        target = target._replace(name=name or MODEL_FILE)
        files = correct_side_files(weights, target, files, {}, can_read)
        return {name_inside(root.path, x): files[x] for x in files}, target.name

    def _commit(
        self, prepare: _Prepare, model: Model, requested: int | None, pin: str | None
    ) -> int:
        """Write a new version of the channel, prune old versions, and return the new number."""
        number = next_number(requested, previous := self.newest())
        if self._last is None or self._last[0] != previous:
            self._manifests = {}
        while requested is None and self._is_foreign(number):
            number += 1
        staged, keep, version_id = prepare(), self._effective_keep(previous), os.urandom(8).hex()
        base = staged.base.number if staged.base else None
        pins = self.pins(skip_damaged=True) | ({} if pin is None else {pin: number})
        fields = Manifest(
            {}, staged.nbytes, pin, base, self.has_deltas, version_id, keep, None, None, {}, pins
        )
        if previous is not None and self.linked() is not None:  # a mirror may have made the link
            manifest = self.read([previous.number]).get(previous.number)
            fields = fields._replace(linked=isinstance(manifest, Manifest) and manifest.linked)

        def check() -> None:
            next_number(number, newest := self.newest())
            if staged.full is None and newest != staged.base:
                raise ValueError(
                    f"Version {number} is a delta of version {base}, which is no longer "
                    f"the newest in {self}. Publish it again, and use one publisher at a time."
                )

        files = partial(self._files, number, staged, model, fields)
        required_base = base if staged.full is None else None
        self._committer.commit(NewVersion(number, version_id, required_base, files, check))
        staged.on_commit(committed := VersionId(number, version_id))
        self._last = committed, keep
        try:
            self.tidy(keep)
        except OSError as error:  # the version is committed, and the next publish retries this
            log.warning("Old versions in %s could not be removed: %s", self, error)
        return number

    def commit_copy(self, number: int, weights: WeightMap, model: Model, fields: Manifest) -> None:
        """Write another channel's version in full, with the ID, pins and `keep` in `fields`.

        Unlike a publish, this may add a version that is older than the newest. The call blocks, and
        reads `weights` block by block. It raises FileExistsError if the number is taken.
        """
        previous = self.newest()
        if self._last is None or self._last[0] != previous:
            self._manifests = {}
        newer = previous if previous is not None and previous.number > number else None

        def files(tag: str | None) -> VersionFiles:
            if newer and not self.has_links:
                tag = os.urandom(4).hex()  # an older number may have been in use before
            return self._files(number, StagedVersion(weights.nbytes, weights), model, fields, tag)

        self._committer.commit(NewVersion(number, fields.id, None, files, lambda: None))
        self._last = newer or VersionId(number, fields.id), fields.keep
        self.tidy(fields.keep)

    def _effective_keep(self, newest: VersionId | None) -> int | None:
        """Return how many of the newest versions to keep when pruning, or None to keep all.

        This is the `keep` given to `Channel`, or else the one stored with the `newest` version.
        """
        if not isinstance(self._keep, EllipsisType):
            return self._keep
        if newest is None:
            return DEFAULT_KEEP
        manifest = self.read([newest.number]).get(newest.number)
        if isinstance(manifest, Manifest):
            return manifest.keep
        if self._last is not None and self._last[0].number == newest.number:
            return self._last[1]
        log.warning("%s keeps all its versions until keep= is given, since: %s", self, manifest)
        return None

    def _is_foreign(self, number: int) -> bool:
        """Return whether a version's path is taken by a file or folder that no channel wrote."""
        store, path = folder = self.folder(number)
        names = store.names(path)
        return folder.exists() if names is None else bool(names) and MANIFEST not in names

    def _files(
        self, number: int, staged: StagedVersion, model: Model, fields: Manifest, tag: str | None
    ) -> VersionFiles:
        """Return the files to write for a new version: weights, delta, side files and manifest.

        A `tag` is a random string that is put in the names of the weight and delta files, so that
        they differ from those of an earlier version with the same number.
        """
        (side_files, name), entry, delta = model, None, None
        contents: dict[str, FileWriter] = {
            path: CopyWriter(MemoryFile(x) if isinstance(x, bytes) else x.open())
            for path, x in side_files.items()
            if x is not None
        }
        if staged.full is not None:
            index = f"{name}{INDEX_SUFFIX}" if tag and staged.full else None
            target = Destination(self.location.path, name, True, index, self.location.store)
            options = SaveOptions(max_shard_size=self._shard_size, side_files={})
            plan = SavePlan(staged.full, target, options, staged.ranks)
            entry, weights = plan.contents(tag)
            contents |= weights
        if staged.delta is not None:
            contents[delta := temp_name(DELTA, tag) if tag else DELTA] = staged.delta
        sizes = {path: content.size for path, content in contents.items()}
        checked = {path: Checksummed(content) for path, content in contents.items()}
        fields, ranks = fields._replace(files=sizes, entry=entry, delta=delta), staged.ranks

        def manifest() -> bytes:
            checksums = {path: content.checksums.to_json() for path, content in checked.items()}
            return fields._replace(checksums=checksums).encoded()

        def write_delegated(paths: dict[str, str]) -> None:
            if ranks is not None:
                ranks.write({paths[x]: contents[x] for x in paths}, lambda _: check_cancelled())
                ranks.compute_checksums({paths[x]: checked[x].checksums for x in paths})

        delegated = [
            x for x in contents if ranks is not None and isinstance(contents[x], FlatWriter)
        ]
        explain_errors = partial(explain_os_errors, self.folder(number).path, sum(sizes.values()))
        return VersionFiles(checked, manifest, delegated, write_delegated, explain_errors)

    def tidy(self, keep: int | None) -> None:
        """Update the symlink `latest` and the version list, and prune old versions."""
        self._exclusively(partial(self._tidy, keep), _TIDY_ATTEMPTS, is_rollback=False)

    def _exclusively(
        self, change: Callable[[Removal], None], attempts: int, is_rollback: bool
    ) -> None:
        """Call `change` while other writers are excluded, and again if one of them interrupts."""
        for remaining in reversed(range(attempts)):
            try:
                with self._committer.removing(is_rollback) as removal:
                    return change(removal)
            except TimeoutError:
                if not remaining:
                    raise
            time.sleep(random.Random().uniform(0, 0.05))

    def _tidy(self, keep: int | None, removal: Removal) -> None:
        self._update_link(removal, ())
        if keep is None:
            return self._update_list(removal, ())
        if self._last is None or self._last[0] != self.newest():  # another writer has published
            self._manifests = {}
        undeletable, known = set[int](), set(self._manifests)
        if cached := known.intersection(prunable := self._prunable(keep, undeletable)):
            # Read the manifests again before their versions are removed.
            self._manifests = {n: x for n, x in self._manifests.items() if n not in cached}
            prunable = self._prunable(keep, undeletable)
        self._update_list(removal, prunable)
        while prunable:
            try:
                removal.remove(number := prunable.pop(0))
            except (TimeoutError, ConnectionError):
                raise
            except OSError as error:
                log.warning("Version %d in %s could not be removed: %s", number, self, error)
                undeletable.add(number)
                prunable = self._prunable(keep, undeletable)
                self._update_list(removal, prunable)

    def _update_link(self, removal: Removal, removed: Collection[int]) -> None:
        """Point `latest` to the newest version that is stored in full, in a run that has the link.

        The versions `removed` do not count, because they are about to be removed.
        """
        if removal.links is None:
            return
        for number, manifest in self.manifests():
            if number in removed:
                continue
            if not (isinstance(manifest, Manifest) and manifest.linked):
                return
            if manifest.entry is not None:
                return removal.links.point_latest_to(number)

    def _update_list(self, removal: Removal, removed: Collection[int]) -> None:
        """Write the version list, which lets a static web server serve the run.

        The list omits the versions `removed`, because they are about to be removed.
        """

        def updated(old: bytes | None) -> bytes:
            # A numbered folder need not be a version, but the old list saves reading each manifest.
            numbers, listed = set(self.numbered()).difference(removed), set[int]()
            with suppress(FormatError):
                listed = numbers.intersection(VersionList.parse(old or b"", "").versions)
            found = self.read(sorted(numbers - listed))
            versions = sorted(listed | found.keys())
            while versions and versions[-1] not in found:
                found |= self.read(versions[-1:])
                if versions[-1] not in found:
                    versions.pop()
            newest = found[versions[-1]] if versions else None
            pins = getattr(newest, "pins", None)
            pins = self.pins(skip_damaged=True) if pins is None else pins
            pins = {pin: number for pin, number in pins.items() if number in versions}
            return VersionList(versions, getattr(newest, "id", None), pins).encoded()

        try:
            removal.update_file(VERSION_LIST, updated)
        except (TimeoutError, ConnectionError):
            raise
        except OSError as error:
            log.warning("%s in %s could not be written: %s", VERSION_LIST, self, error)

    def _prunable(self, keep: int, undeletable: set[int]) -> list[int]:
        """Return the numbers of the old versions that can be deleted, newest first.

        A version that a remaining delta builds on, or that `latest` points to, is kept. A version
        whose manifest cannot be read is also kept, and does not count towards `keep`.
        """
        numbers = self.numbered()[::-1]
        read = self._manifests | self.read([n for n in numbers if n not in self._manifests])
        found = {number: read[number] for number in numbers if number in read}
        known = {n: x._replace(checksums={}) for n, x in found.items() if isinstance(x, Manifest)}
        self._manifests = known
        needed = retained({n: x.pin for n, x in known.items()}, keep) | undeletable
        if (linked := self.linked()) is not None:
            needed.add(linked)
        for number, older in zip_longest(found, [*found][1:]):
            if number not in known:
                needed.add(number)
                if not self._has_full_weights(number) and older is not None:
                    needed.add(older)  # the unreadable version may be a delta of this one
            elif number in needed and known[number].entry is None:
                needed.add(known[number].base or 0)
        return [number for number in found if number not in needed]

    def _has_full_weights(self, number: int) -> bool:
        with suppress(PermissionError):
            return any(self.folder(number).child(name).exists() for name in USUAL_NAMES)
        return False

    def rollback(self, number: int) -> None:
        seen = {n: getattr(x, "id", None) for n, x in self.manifests()}
        if number not in seen:
            raise missing_version_error(number, sorted(seen))
        change = partial(self._roll_back, number, seen)
        self._exclusively(change, _ROLLBACK_ATTEMPTS, is_rollback=True)

    def _roll_back(self, number: int, seen: dict[int, str | None], removal: Removal) -> None:
        found = dict(self.manifests())
        if not {(n, getattr(x, "id", None)) for n, x in found.items()} <= seen.items():
            raise ValueError(f"Another writer published to {self} during this rollback. Retry.")
        if number not in found:
            raise missing_version_error(number, sorted(found))
        # A run's `keep` is read from its newest manifest, so carry it over to the target.
        target, keep = found[number], getattr(found[max(found)], "keep", None)
        if isinstance(target, Exception):
            raise target
        if target.keep != keep:
            removal.replace_manifest(number, target._replace(keep=keep).encoded())
        self._update_link(removal, newer := [n for n in found if n > number])
        self._remove_all(removal, newer)

    def _remove_all(self, removal: Removal, numbers: list[int]) -> None:
        self._update_list(removal, numbers)
        try:
            for number in sorted(numbers, reverse=True):
                removal.remove(number)
        except PermissionError:
            self._update_list(removal, ())
            raise

    def discard(self, ids: Mapping[int, str], set_aside: Collection[int], relink: bool) -> None:
        """Remove the versions that a mirror's source has dropped, and what killed writers left.

        `ids` has the ID of each version to remove, by number. The versions `set_aside` are first
        copied to other names. With `relink`, `latest` moves to the newest version that remains.
        Otherwise `latest` keeps its content, in a hidden folder, until the next commit.
        """

        def change(removal: Removal) -> None:
            numbers = [n for n in ids if self.identify(n) == (n, ids[n])]
            if relink:
                self._update_link(removal, numbers)
            if removal.links is not None:
                for number in filter(set_aside.__contains__, numbers):
                    name = removal.links.set_aside(number)
                    log.warning("The former version %d of %s is now in %s.", number, self, name)
                if (linked := self.linked()) is not None and linked in numbers:
                    removal.links.detach_latest(linked)
            self._remove_all(removal, numbers)

        self._manifests = {}
        self._exclusively(change, _ROLLBACK_ATTEMPTS, is_rollback=True)

    def record_keep(self, keep: int | None) -> None:
        """Store `keep` in the newest manifest, where the run's next writer looks for it."""

        def change(removal: Removal) -> None:
            number, manifest = next(self.manifests(), (0, None))
            if isinstance(manifest, Manifest) and manifest.keep != keep:
                removal.replace_manifest(number, manifest._replace(keep=keep).encoded())

        self._exclusively(change, _TIDY_ATTEMPTS, is_rollback=False)

    def close(self) -> None:
        if self._delta_policy is not None:
            self._delta_policy = DeltaPolicy(self.location)  # frees the copy of the weights


@stable_path
def _restore_store_backend(*arguments: Any) -> StoreBackend:
    return StoreBackend(*arguments)
