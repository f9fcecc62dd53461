"""Writes one object of a bucket, with a conditional request or as a multipart upload.

A condition makes a request harmless if it is delayed until another writer has changed the object.
"""

import errno
import io
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from float_array.storage.remote.errors import NoCredentials, Refused, Transient
from float_array.storage.remote.obstore_client import Client, Purpose
from float_array.storage.store import conflict_message
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.system import hostname

_PART_BYTES = 8 << 20
_MAX_PARTS = 9000  # S3 allows 10,000, and a file may be a little larger than its estimated size
_SENDING_BYTES = 32 << 20  # the total size of the parts that one upload sends at the same time
_CHECK_SECONDS = 1.0  # how often a worker checks that the save of its shard is still running

# obstore's description of one version of an object: its "e_tag", and on GCS its "version".
# It is None for an object that does not exist.
Meta = Any

_UNKNOWN: Meta = {"e_tag": None, "version": None}


class Conflict(OSError):
    """A conditional request failed, because another writer has changed the object."""


class RemoteObject:
    """One object of a bucket, and the client that sends the requests for it."""

    def __init__(self, path: str, client: Client, key: str) -> None:
        self.path, self.client, self.key = path, client, key

    def meta(self) -> Meta:
        try:
            try:
                return self.client.call(self.path, "get", self.key, options={"range": (0, 2)}).meta
            except Refused:  # an empty object has no such range
                return self.read()[0]
        except FileNotFoundError:
            return None

    def meta_or_unknown(self) -> Meta:
        """Return the object's metadata, such as its ETag, or None if the object does not exist.

        If the credentials may not read the object, return metadata whose ETag is None.
        """
        try:
            return self.meta()
        except NoCredentials:
            raise
        except PermissionError:  # S3 also says this of a missing key, if listing is not allowed
            return _UNKNOWN

    def read(self) -> tuple[Meta, bytes | None]:
        """Return the object's metadata and its content. Both are None if it does not exist."""

        def attempt() -> tuple[Meta, bytes]:
            reply = self.client.call_once(self.path, "get", self.key)
            return reply.meta, b"".join(map(bytes, self.client.chunks(self.path, reply)))

        try:
            return self.client.retry(attempt)
        except FileNotFoundError:
            return None, None

    def put(self, content: bytes) -> Meta:
        return self.client.call(self.path, "put", self.key, content, use_multipart=False)

    def put_if(self, content: bytes, old: Meta) -> Meta:
        """Write the object if it still has the ETag in the metadata `old`, or else raise Conflict.

        If `old` is None, the condition is that the object does not exist. Return the new metadata.
        """
        mode = {key: old[key] for key in ("e_tag", "version") if old[key]} if old else "create"
        uncertain = False

        def attempt() -> Meta:
            nonlocal uncertain
            try:
                return self.client.call_once(self.path, "put", self.key, content, mode=mode)
            except Transient:
                uncertain = True
                raise

        try:
            return self.client.retry(attempt)
        except (Refused, FileNotFoundError) as error:
            if not (error.status in (304, 409, 412) if isinstance(error, Refused) else old):
                raise
        with suppress(PermissionError):
            meta, found = self.read() if uncertain else (None, None)
            if found == content:  # an attempt succeeded, and only its reply was lost
                return meta
        raise Conflict(conflict_message(self.path))

    def replace(self, content: bytes, old: Meta) -> Meta:
        """Overwrite the object, and raise Conflict if it changed since its metadata `old` was read.

        The write is unconditional if `old` has no ETag, or if the server refuses conditional
        writes.
        """
        if old is None or old["e_tag"]:
            with suppress(Refused):  # if the condition was not the cause, the next request raises
                return self.put_if(content, old)
        return self.put(content)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self.client.call(self.path, "delete", self.key)

    def delete_if(self, old: Meta) -> None:
        """Delete the object if it still has the ETag in the metadata `old`, or else raise Conflict.

        On a server that has no conditional delete, the object is deleted in any case.
        """
        headers = {"if-match": old["e_tag"]}
        if self.path.startswith("gs://"):
            headers = {"x-goog-if-generation-match": old["version"]}
        if not all(headers.values()):
            return self.delete()
        try:
            RemoteObject(self.path, self.client.with_headers(headers), self.key).delete()
        except Refused as refusal:
            if refusal.status in (409, 412):
                raise Conflict(conflict_message(self.path)) from None
            self.delete()


class Upload:
    """The upload of one file to a bucket, which no reader sees until `finish` is called.

    A small file is held in `buffered`, so the caller can write it with a condition instead. A large
    file is sent in parts, and obstore cannot put a condition on completing such an upload.
    """

    def __init__(
        self,
        connect: Callable[[Purpose], RemoteObject],
        content: FileWriter,
        advance: ProgressCallback,
    ) -> None:
        self._connect, self._content, self._advance = connect, content, advance
        self._reported = 0
        self._writer: Any = None
        self.buffered: bytes | None = None

    def start(self, max_in_memory: int = _PART_BYTES) -> None:
        """Begin the upload: buffer a small file in memory, or send the parts of a large file."""
        if self._content.size <= max_in_memory:
            self._content.write(stream := io.BytesIO(), self._advance)
            self.buffered = stream.getvalue()
            return
        client = self._connect("multipart").client
        if not client.has_connected:  # obstore would retry a wrong address for minutes
            self._connect("read").meta_or_unknown()
        client.retry(self._send)

    def _send(self) -> None:
        self.abort()
        target = self._connect("multipart")
        part_size, sent = max(_PART_BYTES, self._content.size // _MAX_PARTS), 0
        sizes = {"buffer_size": part_size, "max_concurrency": max(2, _SENDING_BYTES // part_size)}
        writer = target.client.call_once(target.path, "open_writer", target.key, **sizes)
        self._writer = writer

        def advance(count: int) -> None:  # a retry must not report the same bytes again
            nonlocal sent
            sent += count
            new, self._reported = max(0, sent - self._reported), max(sent, self._reported)
            self._advance(new)

        def write(data: Any) -> int:
            view = memoryview(data)
            view = view.cast("B") if view.nbytes else memoryview(b"")
            for at in range(0, len(view), _PART_BYTES):
                # obstore keeps the buffer and sends it later, when the caller may have refilled it.
                target.client.run(target.path, writer.write, bytes(view[at : at + _PART_BYTES]))
            return len(view)

        stream: Any = SimpleNamespace(write=write, flush=lambda: None)
        self._content.write(stream, advance)

    def finish(self, check: Callable[[], object]) -> None:
        """Complete the upload, so that the file appears in the bucket and replaces any old one.

        `check` is called just before each attempt, and can raise to stop the upload.
        """
        if self.buffered is not None:
            check()
            self._connect("write").put(self.buffered)
            return
        target = self._connect("multipart")

        def attempt() -> None:
            if self._writer is None:
                self._send()
            try:
                target.client.run(target.path, self._writer.flush)
                check()
                target.client.run(target.path, self._writer.close)
                self._writer = None
            finally:
                self.abort()

        target.client.retry(attempt)

    def abort(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with suppress(Exception):  # then the bucket's lifecycle rules must remove the parts
                writer.__exit__(InterruptedError, InterruptedError(), None)


def upload_from_worker(bucket: Any, path: str, content: FileWriter) -> None:
    """Upload one shard to a `BucketStore`, and stop if the saving process has given up.

    The saving process creates an empty object at `path` first, and deletes it when it gives up.
    """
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
                f"The save was cancelled or failed, or the worker on {hostname()} is connected to "
                "another store, since it does not find this object",
                path,
            )

    upload = Upload(partial(bucket.object, path), content, check_if_due)
    try:
        check()
        upload.start()
        upload.finish(check)
    finally:
        upload.abort()
