"""New files for a bucket. Each appears whole or not at all, and a large one goes up in parts."""

import errno
import io
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

from float_array._runtime import process_hooks
from float_array.storage.remote.conditional_writes import Meta, RemoteObject
from float_array.storage.remote.errors import NoCredentials, Refused
from float_array.storage.remote.lock import Lease
from float_array.storage.remote.obstore_client import Client, Purpose
from float_array.storage.store import Store, Transaction
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.system.process import hostname

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000, and a content may be a little larger than it says
_SENDING_BYTES = 32 << 20
_CHECK_SECONDS = 1.0  # between a worker's looks at whether its shard is still wanted


class Bucket(Protocol):
    def route(self, path: str, purpose: Purpose = "read") -> tuple[Client, str]: ...

    def object(self, path: str, purpose: Purpose = "write") -> RemoteObject: ...

    def version(self, path: str) -> Any: ...


class Upload:
    """One file, which no reader sees until `finish`.

    A small one waits in memory, and can be written with a condition. The end of a multipart upload
    has none in obstore.
    """

    def __init__(
        self, bucket: Bucket, path: str, content: FileWriter, advance: ProgressCallback
    ) -> None:
        self._bucket, self._path, self._content, self._advance = bucket, path, content, advance
        self._reported = 0
        self._writer: Any = None
        self.small: bytes | None = None

    def start(self, most_in_memory: int = _PART_BYTES) -> None:
        if self._content.size <= most_in_memory:
            self._content.write(stream := io.BytesIO(), self._advance)
            self.small = stream.getvalue()
            return
        client, _ = self._bucket.route(self._path, "multipart")
        if not client.has_connected:  # obstore would retry a wrong address for minutes
            meta_of(self._bucket.object(self._path, "read"))
        client.retry(self._send)

    def _send(self) -> None:
        self.abort()
        client, key = self._bucket.route(self._path, "multipart")
        part, sent = max(_PART_BYTES, self._content.size // _MOST_PARTS), 0
        concurrency = max(2, _SENDING_BYTES // part)
        self._writer = writer = client.call_once(
            self._path, "open_writer", key, buffer_size=part, max_concurrency=concurrency
        )

        def advance(count: int) -> None:  # a second attempt reports only what is new
            nonlocal sent
            sent += count
            new, self._reported = max(0, sent - self._reported), max(sent, self._reported)
            self._advance(new)

        def write(data: Any) -> int:
            view = memoryview(data)
            view = view.cast("B") if view.nbytes else memoryview(b"")
            for at in range(0, len(view), _PART_BYTES):
                # obstore keeps the buffer and sends it later, when the caller may have refilled it.
                client.run(self._path, writer.write, bytes(view[at : at + _PART_BYTES]))
            return len(view)

        stream: Any = SimpleNamespace(write=write, flush=lambda: None)
        self._content.write(stream, advance)

    def finish(self, check: Callable[[], object]) -> None:
        """Make it visible, with no condition. `check` is called just before each attempt."""
        if self.small is not None:
            check()
            self._bucket.object(self._path).put(self.small)
            return
        client, _ = self._bucket.route(self._path, "multipart")

        def attempt() -> None:
            if self._writer is None:
                self._send()
            try:
                client.run(self._path, self._writer.flush)
                check()
                client.run(self._path, self._writer.close)
                self._writer = None
            finally:
                self.abort()

        client.retry(attempt)

    def abort(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with suppress(Exception):  # the bucket's lifecycle rules must see to it then
                writer.__exit__(InterruptedError, InterruptedError(), None)


_UNKNOWN: Meta = {"e_tag": None, "version": None}


def meta_of(target: RemoteObject) -> Meta:
    """The version of an object, which has no tag if this role may not read it."""
    try:
        return target.meta()
    except NoCredentials:
        raise
    except PermissionError:  # also what S3 says of a missing key, to those who may not list
        return _UNKNOWN


def replace(target: RemoteObject, content: bytes, old: Meta) -> Meta:
    """Write over the version `old`: with that condition, if the store and our rights allow."""
    if old is None or old["e_tag"]:
        with suppress(Refused):  # if the cause is another, the next request tells it
            return target.put_if(content, old)
    return target.put(content)


class BucketTransaction(Transaction):
    """Files wait as unfinished uploads, and publishing finishes them.

    But an unfinished one holds its last part in memory. So a shard, which has an unused name that
    no reader looks for, is finished at once. The folder is locked from the choice of that name on.
    """

    store: Any

    def __init__(self, store: Store, folder: str) -> None:
        super().__init__(store, folder)
        self._process = process_hooks.process
        self._uploads: dict[str, Upload] = {}
        self._stack = ExitStack()
        self._lease: Lease | None = None
        self._is_empty: bool | None = None
        self._shards: set[str] = set()
        self._unindexed: list[str] = []  # shards that no index may name yet

    def __exit__(self, *error: Any) -> None:
        if self._process is not process_hooks.process:
            return
        try:
            while self._uploads:
                self._uploads.popitem()[1].abort()
            # The names are ours alone, so this needs no lock. If it fails, the next save does it.
            for name in self._unindexed:
                with suppress(OSError):
                    self.store.object(self.final(name)).delete()
        finally:
            self._stack.__exit__(*error)

    def lock(self) -> Lease:
        if self._lease is None:
            self._lease = self._stack.enter_context(self.store.locked(self.folder))
        assert self._lease is not None
        return self._lease

    def unused_name(self, name: str, delegated: bool = False) -> str:
        """The usual name only in a folder's first checkpoint, which no late write can reach."""
        if self._is_empty is None:
            self._is_empty = False
            if self.lock().is_first:
                listed = self.store.cached_listing(self.folder + "/")
                names = listed.names(self.folder) or ()
                stem = name.rsplit("-", 3)[0]
                self._is_empty = listed.can_list and not any(x.startswith(stem) for x in names)
        # A worker may outlive its save, and must not then replace a later one's shard.
        self._shards.add(name := name if self._is_empty and not delegated else self.temp_name(name))
        return name

    def write(
        self, name: str, content: FileWriter, advance: ProgressCallback = lambda _: None
    ) -> None:
        upload = self._uploads[name] = Upload(self.store, self.final(name), content, advance)
        upload.start()
        if name in self._shards:
            self._unindexed.append(name)
            upload.finish(self.lock().check)
            del self._uploads[name]

    def delegate(self, name: str) -> Callable[[FileWriter], None] | None:
        if name not in self._shards:
            return None  # the end of its upload is the commit
        self._unindexed.append(name)
        self.store.object(self.final(name)).put(b"")  # tells the worker that it is still wanted
        return partial(_upload_in_place, self.store, self.final(name))

    def publish(self, *names: str) -> None:
        lease, uploads = self.lock(), {n: self._uploads[n] for n in names if n not in self._shards}
        if not uploads:
            return
        small = [name for name, upload in uploads.items() if upload.small is not None]
        old = self.store.map_concurrent(
            lambda n: meta_of(self.store.object(self.final(n), "read")), small
        )
        lease.renew()
        for name, upload in uploads.items():
            if upload.small is None:
                upload.finish(lease.renew)
            else:
                lease.check()
                replace(self.store.object(self.final(name)), upload.small, old[small.index(name)])
            del self._uploads[name]

    def commit(self, parts: list[str], index: str, listing: Any, rivals: list[str]) -> set[str]:
        self.lock().check()
        unindexed, self._unindexed = self._unindexed, []  # the index may land, whatever we hear
        try:
            self.publish(index)
        except (TimeoutError, PermissionError):  # it was not written
            self._unindexed = unindexed
            raise
        self.store.remove(*rivals)
        return set(parts)


def _upload_in_place(bucket: Bucket, path: str, content: FileWriter) -> None:
    due = 0.0

    def check_if_due(_: int) -> None:
        if time.monotonic() >= due:
            check()

    def check() -> None:
        nonlocal due
        due = time.monotonic() + _CHECK_SECONDS
        if bucket.version(path) is None:
            raise FileNotFoundError(
                errno.ENOENT,
                f"The save was given up, or the worker on {hostname()} reaches another "
                "store, since it does not find",
                path,
            )

    upload = Upload(bucket, path, content, check_if_due)
    try:
        check()
        upload.start()
        upload.finish(check)
    finally:
        upload.abort()
