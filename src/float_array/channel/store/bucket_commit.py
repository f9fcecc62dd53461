"""Versions in a bucket, which come and go by one conditional write of the manifest each.

While a version's files are written or deleted, a placeholder stands in for its manifest, and an
empty marker beside its folder tells the next writer where to look. That writer replaces the
placeholder, so that a paused writer's commit fails. Weights have their usual names only when a
number is first used, so a late upload or deletion never reaches a later version's files.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.failure import log
from float_array.channel.store.commit import NewVersion, Removal, in_the_way
from float_array.checkpoints.hf_filenames import MODEL_FILE, RANKS_MARK, checkpoint_of
from float_array.checkpoints.runs import MANIFEST, PLACEHOLDER, Run, is_relative
from float_array.checkpoints.shard_index import INDEX_SUFFIX
from float_array.formats.delta.file import DELTA
from float_array.storage.remote.conditional_writes import Conflict, RemoteObject
from float_array.storage.remote.lock import Lease, LockLost
from float_array.storage.remote.multipart import Upload, meta_of, replace
from float_array.storage.store import Location

# "used" stays for the highest number that was given up, until the run has passed it.
# They start with "_", which a listing that must skip a key such as "run//log" still finds.
_MARKER = re.compile(r"[._]float-array-([0-9]+)-[0-9a-f]{8}\.(coming|going|used)")
_WEIGHTS = re.compile(rf".*(\.safetensors|\.delta|{RANKS_MARK})")
_LARGEST_SIDE_FILE = 64 << 20  # that is written with a condition


class BucketCommitter:
    poll_seconds = 1.0  # each request is paid for

    def __init__(self, place: Location) -> None:
        self._place, self._run = place, Run(place)
        self._store: Any = place.store
        self._handled: set[str] = set()  # markers that are still there if we may not delete

    def loses_open_files(self) -> bool:
        return True

    def _object(self, name: str) -> RemoteObject:
        found: RemoteObject = self._store.object(self._place.child(name).path)
        return found

    def _mark(self, number: int, kind: str) -> str:
        self._object(name := f"_float-array-{number}-{os.urandom(4).hex()}.{kind}").put(b"")
        return name

    def add(self, version: NewVersion) -> None:
        number = version.number
        with self._store.locked(self._place.path) as lease:
            markers = self._clean_up(lease)
            version.check()
            is_reused = number <= max(markers.values(), default=-1)
            folder = self._run.folder(number).path
            files = version.files(os.urandom(4).hex() if is_reused else None)
            # A user's notes may have stayed behind a rollback, and are no obstacle.
            there = {*(self._store.names(folder) or ())} - {MANIFEST}
            tops = {"".join(name.partition("/")[:2]) for name in files.contents}
            if any(not is_reused or name in tops or _is_ours(name) for name in there):
                raise in_the_way(number, folder)
            markers[self._mark(number, "coming")] = number
            manifest, own_names = self._object(f"{number}/{MANIFEST}"), []
            try:
                old, content = manifest.read()
                lease.renew()
                if content is not None and not content.startswith(PLACEHOLDER):
                    raise in_the_way(number, folder)
                placeholder = replace(manifest, _placeholder(files.contents), old)
                own_names = [*files.contents]
                for name, file in files.contents.items():
                    self._upload(f"{number}/{name}", file, lease)
                lease.renew()
                check_cancelled()
                replace(manifest, files.final_manifest(), placeholder)
            except BaseException as error:
                with suppress(OSError):
                    self._give_up(lease, number, files.manifest.id, own_names)
                if isinstance(error, Conflict | LockLost):
                    version.check()  # if another publisher has won, that is the cause
                raise
            with suppress(OSError):  # the version is there, and the next writer does this again
                self._drop_markers(lease, markers, number)

    def _upload(self, name: str, content: Any, lease: Lease) -> None:
        upload = Upload(
            self._store, self._place.child(name).path, content, lambda _: check_cancelled()
        )
        try:
            is_unique = _WEIGHTS.fullmatch(name)
            upload.start() if is_unique else upload.start(_LARGEST_SIDE_FILE)
            if is_unique or upload.small is None:
                upload.finish(lease.check)
                return
            old = meta_of(target := self._object(name))
            lease.check()
            replace(target, upload.small, old)
        finally:
            upload.abort()

    def _give_up(self, lease: Lease, number: int, version_id: str, names: list[str]) -> None:
        try:
            lease.renew()
        except LockLost:  # the next writer has cleaned up, but an upload may have landed since
            if version_id.encode() not in (self._object(f"{number}/{MANIFEST}").read()[1] or b""):
                for name in names:
                    if _WEIGHTS.fullmatch(name):
                        self._object(f"{number}/{name}").delete()
                    elif name.endswith(INDEX_SUFFIX):  # which names shards that are ours alone
                        meta, index = (target := self._object(f"{number}/{name}")).read()
                        if index and any(f'"{x}"'.encode() in index for x in names):
                            target.delete_if(meta)
            return
        self._settle(lease, self._clean_up(lease))

    @contextmanager
    def removing(self, is_rollback: bool) -> Iterator[Removal]:
        with self._store.locked(self._place.path) as lease:
            markers = self._clean_up(lease)
            yield Removal(partial(self._remove, lease, markers), partial(self._rewrite, lease))
            with suppress(OSError):
                self._settle(lease, markers)

    def _rewrite(self, lease: Lease, number: int, content: bytes) -> None:
        old = (manifest := self._object(f"{number}/{MANIFEST}")).meta()
        lease.renew()
        replace(manifest, content, old)

    def _remove(self, lease: Lease, markers: dict[str, int], number: int) -> None:
        old, content = (manifest := self._object(f"{number}/{MANIFEST}")).read()
        if content is None:
            lease.renew()
            return
        marker = self._mark(number, "going")
        lease.renew()
        try:
            replace(manifest, _placeholder(_files_in(content)), old)
        except Conflict:
            raise LockLost(self._place.path) from None
        if self._discard(lease, number, "going"):
            markers[marker] = number

    def _clean_up(self, lease: Lease) -> dict[str, int]:
        """Undo what earlier writers left half done. Returns the markers, with their numbers."""
        markers: dict[str, int] = {}
        for match in filter(
            None, map(_MARKER.fullmatch, self._store.names(self._place.path) or ())
        ):
            number = int(match[1])
            is_new = match[2] != "used" and match[0] not in self._handled
            if match[2] == "used" or (is_new and self._discard(lease, number, match[2])):
                markers[match[0]] = number
            else:  # its marker must stay, but its number still counts as used
                markers[""] = max(number, markers.get("", 0))
            self._handled |= {match[0]}
        return markers

    def _discard(self, lease: Lease, number: int, kind: str) -> bool:
        """Delete a marked folder's files, unless it is a version. False if some may not go."""
        manifest, folder = self._object(f"{number}/{MANIFEST}"), self._run.folder(number)
        old, content = manifest.read()
        try:
            if content is not None and not content.startswith(PLACEHOLDER):
                if kind == "going":  # a new ETag makes a paused writer's removal fail
                    replace(manifest, content + b" ", old)
                return True
            # With no placeholder, they are of a late upload, or of float-array 0.2.0.
            there = () if content else self._store.names(folder.path) or ()
            names = {*_files_in(content), *filter(_is_ours, there)}
            shared = {
                n: meta_of(self._object(f"{number}/{n}"))
                for n in names
                if not _WEIGHTS.fullmatch(n)
            }
            lease.renew()
            own = old and replace(manifest, _placeholder(names), old)
        except Conflict:  # a paused writer's request has just landed
            return self._discard(lease, number, kind)
        try:
            for name in names:
                if name not in shared:
                    self._object(f"{number}/{name}").delete()
                elif shared[name] is not None:
                    self._object(f"{number}/{name}").delete_if(shared[name])
            if own:
                lease.check()
                manifest.delete_if(own)
        except Conflict:  # another writer has taken over
            return False
        except PermissionError as error:
            log.warning("Version %d was not deleted: %s", number, error)
            return False
        return True

    def _settle(self, lease: Lease, markers: dict[str, int]) -> None:
        newest = self._run.newest()
        self._drop_markers(lease, markers, newest.number if newest else -1)

    def _drop_markers(self, lease: Lease, markers: dict[str, int], newest: int) -> None:
        highest = max(markers.values(), default=-1)
        kept = None
        if highest > newest:
            used = (x for x, number in markers.items() if number == highest and x.endswith("used"))
            kept = next(used, None) or self._mark(highest, "used")
        for name in markers.keys() - {kept, ""}:
            lease.check()
            self._object(name).delete()


def _is_ours(name: str) -> bool:
    """Whether a publisher writes weights under that name."""
    return checkpoint_of(name) in (MODEL_FILE, DELTA)


def _placeholder(names: Any) -> bytes:
    return json.dumps({"pending": os.urandom(8).hex(), "files": sorted(names)}).encode()


def _files_in(content: bytes | None) -> list[str]:
    """Of a manifest or a placeholder. None are known if it is damaged."""
    try:
        return [name for name in json.loads(content or b"")["files"] if is_relative(name)]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
