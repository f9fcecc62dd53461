"""The store for buckets, which have URLs that start with `s3://`, `gs://` or `az://`."""

import posixpath
import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

from float_array._runtime import process_hooks
from float_array._runtime.cancel_scope import check_cancelled
from float_array.errors import FormatError
from float_array.storage.manifest_commit import ManifestCommitter
from float_array.storage.remote.base import PartialListing, RemoteStore, file_not_found
from float_array.storage.remote.errors import InvalidKey
from float_array.storage.remote.file import version_from_metadata
from float_array.storage.remote.lock import LOCK_FILE, Lease, held_lease, leased
from float_array.storage.remote.object_writes import RemoteObject, Upload, upload_from_worker
from float_array.storage.remote.obstore_client import Client, Purpose, client_for
from float_array.storage.store import Committer, IndexBuilder, Location, RunReader, Transaction
from float_array.storage.writable import FileWriter, ProgressCallback

_MAX_CONDITIONAL_BYTES = 64 << 20  # a larger side file is uploaded in parts, with no condition


def locate_in_bucket(url: str) -> Location:
    """Return the location of a bucket URL, or raise FormatError if it names no bucket."""
    match = re.match(r"\w+://[\w.-]+(?=/|$)", url)
    if not match:  # the URL may contain a password, so the message does not quote it
        scheme = url.partition(":")[0]
        raise FormatError(
            f"This {scheme}:// address names no bucket. Write {scheme}://bucket/name, and give "
            "credentials in the environment or in storage_options."
        )
    return Location(BucketStore(match[0]), url)


class BucketStore(RemoteStore):
    """One bucket of S3, Google Cloud Storage or Azure, reached through obstore."""

    holds_runs = True

    def __init__(self, root: str) -> None:
        self._root = root

    def _key(self, path: str) -> str:
        return path.removeprefix(self._root).strip("/")

    def client_and_key(self, path: str, purpose: Purpose = "read") -> tuple[Client, str]:
        if not path.startswith(f"{self._root}/") or path.endswith("/"):
            raise file_not_found(path)
        return client_for(self._root, self.options, purpose), self._key(path)

    def object(self, path: str, purpose: Purpose = "write") -> RemoteObject:
        return RemoteObject(path, *self.client_and_key(path, purpose))

    def listing(self, folder: str) -> dict[str, Hashable]:
        client, key = client_for(self._root, self.options), self._key(folder)
        try:
            found = client.call(folder, "list_with_delimiter", key or None)
        except InvalidKey:
            return self._listing_without_dots(client, folder, key)
        # Some tools mark a folder with an empty object of its own name.
        files = {posixpath.basename(x["path"]): x for x in found["objects"] if x["path"] != key}
        listed = {name: version_from_metadata(x) for name, x in files.items() if name != LOCK_FILE}
        return {**listed, **{f"{posixpath.basename(x)}/": None for x in found["common_prefixes"]}}

    def _listing_without_dots(self, client: Client, folder: str, key: str) -> dict[str, Hashable]:
        """List a folder that has a key such as "model//log", on which obstore fails.

        The listing starts after all such keys, so it also omits the names that start with a dot.
        """
        start = posixpath.join(key, "")

        def attempt() -> Any:
            stream = client.call_once(folder, "list", key or None, offset=f"{start}0")
            return client.run(folder, stream.collect)

        listed = PartialListing()
        for meta in client.retry(attempt):
            name, slash, _ = meta["path"].removeprefix(start).partition("/")
            listed[name + slash] = None if slash else version_from_metadata(meta)
        return listed

    def seems_folder(self, path: str) -> bool:
        return not self._key(path) or super().seems_folder(path)

    def transaction(self, folder: str, like: Iterable[str] = ()) -> Transaction:
        return BucketTransaction(self, folder)

    def remove_unique(self, *paths: str) -> None:
        self.map_concurrent(RemoteObject.delete, map(self.object, paths))

    def remove(self, *paths: str) -> None:
        for path in paths:
            lease, target = held_lease(posixpath.dirname(path)), self.object(path)
            if (old := self.object(path, "read").meta_or_unknown()) is not None:
                if lease is not None:
                    lease.renew()
                try:
                    target.delete_if(old)
                except PermissionError:
                    if old["e_tag"]:  # with no ETag, the object may not exist at all
                        raise

    def locked(self, folder: str) -> AbstractContextManager[Lease]:
        return leased(self.object(posixpath.join(folder, LOCK_FILE), "lock"))

    def committer(self, root: str, run: RunReader) -> Committer:
        return BucketCommitter(Location(self, root), run)


class BucketTransaction(Transaction):
    """Stages files in a bucket as unfinished uploads, and publishes them by finishing the uploads.

    Shards are the exception, because each unfinished upload holds its last part in memory. A shard
    is finished at once, under a name that the current index does not list, so readers find it only
    through the new index. The folder is locked from the moment that this name is chosen.
    """

    store: BucketStore

    def __init__(self, store: BucketStore, folder: str) -> None:
        super().__init__(store, folder)
        self._process = process_hooks.process
        self._uploads: dict[str, Upload] = {}
        self._stack = ExitStack()
        self._lease: Lease | None = None
        self._is_empty: bool | None = None
        self._shards: set[str] = set()
        self._unindexed: list[str] = []  # uploaded shards that no index lists yet

    def __exit__(self, *error: Any) -> None:
        if self._process is not process_hooks.process:
            return
        try:
            while self._uploads:
                self._uploads.popitem()[1].abort()
            # No other writer uses these names, so no lock is needed. The next save retries this.
            for name in self._unindexed:
                with suppress(OSError):
                    self.store.object(self.final(name)).delete()
        finally:
            self._stack.__exit__(*error)

    def _lock(self) -> Lease:
        if self._lease is None:
            self._lease = self._stack.enter_context(self.store.locked(self.folder))
        return self._lease

    def unused_name(self, name: str, delegated: bool = False) -> str:
        """Return a name to upload a shard under, so that it replaces no other save's shard.

        This is `name` itself only if the folder has no such shards yet, no earlier writer can still
        be running, and no worker uploads the shard (`delegated`). Otherwise a random tag is added.
        """
        if self._is_empty is None:
            self._is_empty = False
            if self._lock().is_first:
                listed = self.store.cached_listing(self.folder + "/")
                names = listed.names(self.folder) or ()
                stem = name.rsplit("-", 3)[0]
                self._is_empty = listed.can_list and not any(x.startswith(stem) for x in names)
        # A worker may outlive this save, and must not then replace the shard of a later save.
        self._shards.add(name := name if self._is_empty and not delegated else self.temp_name(name))
        return name

    def write(
        self, name: str, content: FileWriter, advance: ProgressCallback = lambda _: None
    ) -> None:
        upload = Upload(partial(self.store.object, self.final(name)), content, advance)
        self._uploads[name] = upload
        upload.start()
        if name in self._shards:
            self._unindexed.append(name)
            upload.finish(self._lock().check)
            del self._uploads[name]

    def delegate(self, name: str) -> Callable[[FileWriter], None] | None:
        if name not in self._shards:
            return None  # completing the upload of a single file would commit the checkpoint
        self._unindexed.append(name)
        self.store.object(self.final(name)).put(b"")  # shows the worker that the save is running
        return partial(upload_from_worker, self.store, self.final(name))

    def publish(self, *names: str) -> None:
        lease, uploads = self._lock(), {n: self._uploads[n] for n in names if n not in self._shards}
        if not uploads:
            return
        small = [name for name, upload in uploads.items() if upload.buffered is not None]
        old = self.store.map_concurrent(
            lambda n: self.store.object(self.final(n), "read").meta_or_unknown(), small
        )
        lease.renew()
        for name, upload in uploads.items():
            if upload.buffered is None:
                upload.finish(lease.renew)
            else:
                lease.check()
                self.store.object(self.final(name)).replace(upload.buffered, old[small.index(name)])
            del self._uploads[name]

    def commit(
        self, shards: list[str], index: str, build_index: IndexBuilder, superseded: list[str]
    ) -> set[str]:
        self._lock().check()
        # The index may be written even if its request raises, and then its shards must remain.
        unindexed, self._unindexed = self._unindexed, []
        try:
            self.publish(index)
        except (TimeoutError, PermissionError):  # the index was certainly not written
            self._unindexed = unindexed
            raise
        self.store.remove(*superseded)
        return set(shards)


class BucketCommitter(ManifestCommitter):
    """Commits a channel's versions in a bucket, with conditional writes as its lock can expire."""

    _store: BucketStore

    def _object(self, name: str, purpose: Purpose = "write") -> RemoteObject:
        return self._store.object(self._root.child(name).path, purpose)

    def _upload(self, name: str, content: FileWriter) -> None:
        upload = Upload(partial(self._object, name), content, lambda _: check_cancelled())
        try:
            is_unique = self._run.is_unique_name(name)
            upload.start() if is_unique else upload.start(_MAX_CONDITIONAL_BYTES)
            if is_unique or upload.buffered is None:
                upload.finish(self._lease().check)
                return
            old = (target := self._object(name)).meta_or_unknown()
            self._check_lock()
            target.replace(upload.buffered, old)
        finally:
            upload.abort()

    def _renew_lock(self) -> None:
        self._lease().renew()

    def _check_lock(self) -> None:
        self._lease().check()

    def _lease(self) -> Lease:
        lease = held_lease(self._root.path)
        assert lease is not None
        return lease
