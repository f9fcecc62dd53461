"""Copies the versions of one channel to another, for the command `float-array mirror`.

Each version is written in full, with the number, ID, pins and side files that it has in the source.
The mirror keeps no state of its own: it compares the IDs in the two channels' manifests, so it can
continue after a kill. It also holds no version in memory, because it applies the source's deltas
to its own last copy, block by block.
"""

import errno
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import EllipsisType

from float_array._runtime.cancel_scope import check_cancelled, run_shielded
from float_array._runtime.messages import format_list, log, printable
from float_array.channel.backend import ChannelBackend, require_channel_format
from float_array.channel.store.backend import Model, StoreBackend
from float_array.checkpoints import filenames
from float_array.checkpoints.distributed.rank_state import RANKS_KEY
from float_array.checkpoints.load import load_from, with_configs
from float_array.checkpoints.model_folder import ModelFolder, SideFiles
from float_array.checkpoints.runs import (
    CheckedStore,
    Manifest,
    Run,
    VersionId,
    open_delta,
    read_manifest,
)
from float_array.checkpoints.side_files import weights_name
from float_array.errors import FormatError
from float_array.formats.delta import MAX_CHAIN, Delta, base_tensors_of, weights_of
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_commit import may_replace_latest
from float_array.storage.local_store import LOCAL
from float_array.storage.store import LATEST, MANIFEST, Location, StoreWrapper
from float_array.system import long_path
from float_array.weights.weight_map import WeightMap

# A source that is being deleted looks like a rollback for a moment, so a mirror waits this long
# before it removes anything.
_ROLLBACK_WAIT_SECONDS = 1.0
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.01, 2.0
_WAIT_SECONDS = 10.0
_ATTEMPTS = 2  # for a version that seems corrupt, since the fault may be in the transfer


class OnlyChannelFormats(StoreWrapper):
    """Refuses weights in formats that no channel writes, so that no source's pickle is parsed."""

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        require_channel_format(file := self.inner.open(path, mmap))
        return file


class Mirror:
    """Keeps a channel in a folder or a bucket up to date with the versions of another channel.

    Args:
        source: The run to copy. The path of its location must contain no secret.
        target: The channel to write. It must be empty, or a mirror of the same source.
        keep: How many of the newest versions to keep in addition to the pinned ones, or None for
            all. By default it is the larger of the values that the two channels have stored.
        side_files_from: A model whose side files replace those of the source.
        report: A function that is called with the number and the pin of each copied version.
    """

    def __init__(
        self,
        source: Run,
        target: StoreBackend,
        keep: int | EllipsisType | None = ...,
        side_files_from: str | None = None,
        report: Callable[[int, str | None], object] = lambda *_: None,
    ) -> None:
        self._source, self._target, self._keep = source, target, keep
        self._side_files_from, self._report = side_files_from, report
        self._name = source.location.store.real(source.location.path)
        self._copies: dict[int, Manifest] = {}  # the target's versions, without their checksums
        self._failures = Counter[VersionId]()
        self._is_clean = False  # True once the leftovers of a killed mirror have been removed
        self._is_behind = False  # True if the source pruned a version before it was copied
        self._check_target()

    def copy_once(self) -> None:
        """Copy the versions that the source has now, and block until that is done.

        Raises:
            FileNotFoundError: The source has no version.
            FileExistsError: The target holds another run.
            FormatError: A version is corrupt. The other versions have been copied.
        """
        while True:
            if (newest := self._source.newest()) is None:
                text = "There is no version to mirror. Name the folder or URL of a channel, not"
                raise FileNotFoundError(errno.ENOENT, text, self._name)
            if run_shielded(self._update, newest, False):
                break
        if failed := [str(x.number) for x in sorted(self._failures, key=lambda x: x.number)]:
            raise FormatError(
                f"These versions of {printable(self._name)} are damaged, and were not copied: "
                f"{format_list(failed)}. Restore their files from a copy, and mirror again."
            )

    def follow(self, channel: ChannelBackend) -> None:
        """Copy each new version, until the source is a channel in memory that has been closed.

        `channel` is the source's backend, which says when there is a new version. A source or a
        target that cannot be reached is tried again without limit.
        """
        done: VersionId | None = None  # the source's newest version at the last complete update
        pause, is_empty, watch = 0.0, False, channel.watch()
        while True:
            has_ended = False
            try:
                has_ended, newest = channel.has_ended(), channel.newest()
                if newest is None and not (is_empty or has_ended):
                    log.warning("%s has no version. Waiting for one.", printable(self._name))
                is_empty = newest is None
                if newest is not None and newest != done:
                    if run_shielded(self._update, newest, True):
                        done = newest
                    else:
                        time.sleep(_MIN_RETRY_SECONDS)
                    watch = channel.watch()  # a new watch polls quickly at first
                elif has_ended:
                    return
                else:
                    watch.wait(_WAIT_SECONDS)
                pause = 0.0
            except (ConnectionError, TimeoutError, FormatError) as error:
                # A version list that is not valid from the start means that the URL is wrong.
                if has_ended or (isinstance(error, FormatError) and done is None):
                    raise
                if not pause:
                    log.warning("%s The mirror keeps trying.", error)
                time.sleep(pause := min(2 * pause or _MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS))

    def _check_target(self) -> None:
        """Raise FileExistsError if the target holds anything that a mirror must not replace."""
        store, path = self._target.location
        if checkpoints := [x for x in store.names(path) or () if x in filenames.USUAL_NAMES]:
            raise self._taken_error(f"holds the checkpoint {checkpoints[0]}")
        if self._target.has_links and not may_replace_latest(LOCAL, long_path(path)):
            raise self._taken_error(f'has an entry "{LATEST}" or ".{LATEST}" that no mirror made')
        self._read_copies()

    def _taken_error(self, cause: str) -> FileExistsError:
        return FileExistsError(
            f"{self._target} {cause}, so it cannot be a mirror of {printable(self._name)}. "
            "Nothing was deleted. Choose another destination, or move this one away."
        )

    def _read_copies(self) -> None:
        """Update `_copies` to the target's versions. Raise unless a mirror wrote them all."""
        last = max(self._copies, default=None)
        if last is not None and self._target.identify(last) != (last, self._copies[last].id):
            self._copies = {}
        numbers = self._target.numbered()
        copies = {number: self._copies[number] for number in numbers if number in self._copies}
        for number, found in self._target.read([n for n in numbers if n not in copies]).items():
            if isinstance(found, Exception):
                raise found
            if found.mirror_of is None:
                raise self._taken_error(f"holds version {number}, which no mirror wrote")
            copies[number] = found._replace(checksums={})
        self._copies = copies

    def _update(self, newest: VersionId, is_live: bool) -> bool:
        """Make the target match the source, whose newest version is `newest`.

        Return False if this must be repeated, because the source changed or a transfer failed. Few
        requests may precede the copy of `newest`, since a fast publisher soon prunes that version.
        """
        manifest = self._read(newest.number)
        if manifest is None or getattr(manifest, "id", None) != newest.token:
            return False
        self._read_copies()
        numbers = [number for number in self._source.numbered() if number <= newest.number]
        keep = self._effective_keep(getattr(manifest, "keep", None))
        if not self._remove_dropped(newest, numbers, keep, is_live):
            return False
        pins = getattr(manifest, "pins", None)
        pins = self._source.pins(skip_damaged=True) if pins is None else pins
        urgent = {newest.number, *pins.values()}
        wanted = sorted(urgent.union(numbers[-(keep or 0) :]) - self._copies.keys())
        # A slow mirror that always started with the oldest version would lose each one to pruning.
        # Pinned versions normally come first, so that the newest version's pins can be loaded.
        is_hurried = self._is_behind or (is_live and keep is not None)
        if is_hurried:
            first = urgent - {newest.number} if not self._is_behind else {newest.number}
            wanted.sort(key=lambda number: (number not in first, number not in urgent, -number))
        is_done, self._is_behind = True, False
        for number in wanted:
            check_cancelled()
            if is_hurried and is_live and number not in urgent and self._source.newest() != newest:
                break
            found = manifest if number == newest.number else self._read(number)
            if found is not None and not self._copy(number, found, keep):
                is_done &= number not in urgent and self._is_behind
        last = max(self._copies, default=None)
        if last is not None and self._copies[last].keep != keep:
            self._target.record_keep(keep)
            self._copies[last] = self._copies[last]._replace(keep=keep)
        return is_done

    def _read(self, number: int) -> Manifest | Exception | None:
        return self._source.read([number]).get(number)

    def _effective_keep(self, of_source: int | None) -> int | None:
        """Return how many of the newest versions the target keeps, or None if it keeps all."""
        if not isinstance(self._keep, EllipsisType):
            return self._keep
        own = self._copies[max(self._copies)].keep if self._copies else 1
        return max(own, of_source) if own and of_source else None

    def _remove_dropped(
        self, newest: VersionId, numbers: list[int], keep: int | None, is_live: bool
    ) -> bool:
        """Remove the copies of the versions that a rollback or a restart took from the source.

        `numbers` are the source's versions. Return False if the source changed in the meantime.
        """
        first_dropped, is_related = newest.number + 1, False
        for number in sorted(self._copies.keys() & numbers, reverse=True):
            if isinstance(found := self._read(number), Manifest):
                if is_related := found.id == self._copies[number].id:
                    break
                first_dropped = number
        dropped = {n: x.id for n, x in self._copies.items() if n >= first_dropped}
        origin = self._copies[max(self._copies)].mirror_of if self._copies else self._name
        # A run may move to a new address, but an old backup of it must not undo newer versions.
        if origin != self._name and (dropped or not is_related):
            raise self._taken_error(f"is a mirror of {printable(str(origin))}")
        if dropped:
            time.sleep(_ROLLBACK_WAIT_SECONDS)
            check_cancelled()
            if not self._is_unchanged(newest):
                return False
        valuable = [] if is_related else self._valuable(sorted(dropped), keep, is_live)
        is_current = newest.number in self._copies.keys() - dropped.keys()
        store, path = self._target.location
        if dropped or (not self._is_clean and store.names(path)):
            self._target.discard(dropped, valuable, relink=is_current)
        # A mirror may have failed or been killed between a commit and its pruning.
        if is_current or (self._copies and not (dropped or self._is_clean)):
            self._target.tidy(keep)
        self._is_clean = True
        self._read_copies()
        return True

    def _is_unchanged(self, newest: VersionId) -> bool:
        """Return whether the source's newest version is still `newest`, or a later version."""
        now = self._source.newest()
        return now == newest or (now is not None and now.number > newest.number)

    def _valuable(self, dropped: list[int], keep: int | None, is_live: bool) -> list[int]:
        """Return those of the `dropped` versions that must survive a restart of the source.

        The target may be the only backup of the old run. So unless the user has limited the number
        of versions, a mirror deletes only the versions that it was about to prune anyway.
        """
        if isinstance(self._keep, int):
            return []
        pinned = (self._copies[max(dropped)].pins or {}).values() if dropped else ()
        valuable = [n for n in dropped if keep is None or not is_live or n in pinned]
        if valuable and not self._target.has_links:
            raise FileExistsError(
                f"{printable(self._name)} was started again, and {self._target} has versions of "
                f"the earlier run: {format_list([*map(str, valuable)])}. Nothing was deleted. "
                "Choose another destination, or pass --keep with a number to replace them."
            )
        return valuable

    def _copy(self, number: int, found: Manifest | Exception, keep: int | None) -> bool:
        """Copy one version, given its manifest. Return False if that should be tried again."""
        version = VersionId(number, getattr(found, "id", None))
        if self._failures[version] >= _ATTEMPTS:
            return True
        try:
            if isinstance(found, Exception):
                raise found
            self._write(number, found, keep)
        except (FormatError, OSError) as error:
            if self._source.identify(number) != version:
                self._is_behind = True
                self._failures.pop(version, None)
            elif isinstance(error, FormatError):
                self._failures[version] += 1
                if self._failures[version] == _ATTEMPTS:
                    log.warning("Version %d is skipped: %s", number, error)
            elif not (isinstance(error, FileExistsError) and self._target.identify(number)):
                raise  # unless another mirror has just copied the version
            return False
        del self._failures[version]
        self._read_copies()
        self._report(number, found.pin)
        return True

    def _write(self, number: int, manifest: Manifest, keep: int | None) -> None:
        """Commit the source's version `number` to the target, reading it block by block."""
        # Reading through this manifest's checksums means that a version which replaces this one
        # during the copy cannot be stored under this one's ID.
        store, path = self._source.folder(number)
        folder = Location(CheckedStore(store, path, manifest), path)
        fields = manifest._replace(
            base=None, deltas=False, keep=keep, mirror_of=self._name, linked=self._target.has_links
        )

        def commit(weights: WeightMap) -> None:
            weights = with_configs(weights, folder, manifest.files)
            files, name = self._side_files(weights, folder, manifest)
            if (ranks := weights._provenance.rank_state) in manifest.files:
                files[ranks], weights.metadata[RANKS_KEY] = folder.child(ranks), ranks
            self._target.commit_copy(number, weights, (files, name), fields)

        # If a delta fails, a full read either avoids it or names the file that is at fault.
        with suppress(FormatError, FileNotFoundError):
            if (weights := self._from_last_copy(folder, manifest)) is not None:
                return commit(weights)
        strict = Location(CheckedStore(OnlyChannelFormats(store), path, manifest), path)
        commit(load_from(strict.child(manifest.entry or manifest.delta or ""), mmap=False))

    def _from_last_copy(self, folder: Location, manifest: Manifest) -> WeightMap | None:
        """Return a version's weights as the source's deltas, applied lazily to an earlier copy.

        Return None if no chain of deltas leads to a copy, or if a full read is cheaper.
        """
        route, budget, step = [folder], manifest.nbytes, manifest
        while self._target.has_links and step.base is not None and len(route) <= MAX_CHAIN:
            if (budget := budget - step.files.get(step.delta or "", budget)) <= 0:
                break
            if step.base in self._copies:
                tensors = base_tensors_of(load_from(self._target.folder(step.base), mmap=False))
                for each in reversed(route):
                    tensors = (delta := Delta(open_delta(each))).applied_to(tensors)
                return weights_of(tensors, delta.metadata)
            route.append(self._source.folder(step.base))
            if not self._copies or (earlier := read_manifest(route[-1])) is None:
                break
            step = earlier
        return None

    def _side_files(self, weights: WeightMap, folder: Location, manifest: Manifest) -> Model:
        """Return the side files for a version's copy, and the name for its weights file."""
        if self._side_files_from is not None:
            return self._target.side_files(weights, self._side_files_from, can_read=True)
        name = manifest.entry and filenames.checkpoint_of(manifest.entry)
        files: SideFiles = {
            path: folder.child(path)
            for path in manifest.files
            if path not in (MANIFEST, manifest.delta) and filenames.checkpoint_of(path) != name
        }
        if name is None:  # a delta's name does not say which library loads the model
            model = ModelFolder(folder.path, folder, [*files])
            name = filenames.named_entry(weights.description.config) or weights_name(model)
        if not name or not name.endswith(".safetensors") or os.path.dirname(name):
            name = filenames.MODEL_FILE
        return files, name
