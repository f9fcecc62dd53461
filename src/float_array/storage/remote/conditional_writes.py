"""Writes to one object of a bucket, and the conditions that make them harmless if they are late."""

from contextlib import suppress
from typing import Any

from float_array._runtime.messages import printable
from float_array.storage.remote.errors import Refused, Transient
from float_array.storage.remote.obstore_client import Client

# What obstore says of one version of an object: "e_tag", and on GCS "version". None if absent.
Meta = Any


class Conflict(OSError):
    """Another writer has changed the object."""


class RemoteObject:
    def __init__(self, path: str, client: Client, key: str) -> None:
        self.path, self._client, self._key = path, client, key

    def meta(self) -> Meta:
        try:
            try:
                return self._client.call(
                    self.path, "get", self._key, options={"range": (0, 2)}
                ).meta
            except Refused:  # it is empty
                return self.read()[0]
        except FileNotFoundError:
            return None

    def read(self) -> tuple[Meta, bytes | None]:
        def attempt() -> tuple[Meta, bytes]:
            reply = self._client.call_once(self.path, "get", self._key)
            return reply.meta, b"".join(map(bytes, self._client.chunks(self.path, reply)))

        try:
            return self._client.retry(attempt)
        except FileNotFoundError:
            return None, None

    def put(self, content: bytes) -> Meta:
        return self._client.call(self.path, "put", self._key, content, use_multipart=False)

    def put_if(self, content: bytes, old: Meta) -> Meta:
        """Write it if it is still the version `old`, or absent. Raises Conflict."""
        mode = {key: old[key] for key in ("e_tag", "version") if old[key]} if old else "create"
        uncertain = False

        def attempt() -> Meta:
            nonlocal uncertain
            try:
                return self._client.call_once(self.path, "put", self._key, content, mode=mode)
            except Transient:
                uncertain = True
                raise

        try:
            return self._client.retry(attempt)
        except (Refused, FileNotFoundError) as error:
            if not (error.status in (304, 409, 412) if isinstance(error, Refused) else old):
                raise
        with suppress(PermissionError):
            meta, found = self.read() if uncertain else (None, None)
            if found == content:  # an attempt succeeded, and only its reply was lost
                return meta
        raise self._conflict()

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self._client.call(self.path, "delete", self._key)

    def delete_if(self, old: Meta) -> None:
        """Delete it if it is still the version `old`, on a server that has such a condition."""
        headers = {"if-match": old["e_tag"]}
        if self.path.startswith("gs://"):
            headers = {"x-goog-if-generation-match": old["version"]}
        if not all(headers.values()):
            return self.delete()
        try:
            RemoteObject(self.path, self._client.with_headers(headers), self._key).delete()
        except Refused as refusal:
            if refusal.status in (409, 412):
                raise self._conflict() from None
            self.delete()

    def _conflict(self) -> Conflict:
        return Conflict(
            f"Another writer changed {printable(self.path)} during this call. Retry, and keep to "
            "one writer at a time."
        )
