"""`s3://`, `gs://` and `az://`."""

import os
import re
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from float_array.errors import FormatError
from float_array.storage.remote.base import PartialListing, RemoteStore, not_served
from float_array.storage.remote.conditional_writes import RemoteObject
from float_array.storage.remote.errors import InvalidKey
from float_array.storage.remote.file import version_in
from float_array.storage.remote.lock import LEASE, Lease, held_lease, leased
from float_array.storage.remote.multipart import BucketTransaction, meta_of
from float_array.storage.remote.obstore_client import Client, Purpose, client_for
from float_array.storage.store import Location, Transaction


def in_bucket(url: str) -> Location:
    match = re.match(r"\w+://[\w.-]+(?=/|$)", url)
    if not match:  # what stands there may be a password
        scheme = url.partition(":")[0]
        raise FormatError(
            f"This {scheme}:// address names no bucket. Write {scheme}://bucket/name, and give "
            "credentials in the environment or in storage_options."
        )
    return Location(BucketStore(match[0]), url)


class BucketStore(RemoteStore):
    holds_runs = True

    def __init__(self, root: str) -> None:
        self._root = root

    def _key(self, path: str) -> str:
        return path.removeprefix(self._root).strip("/")

    def route(self, path: str, purpose: Purpose = "read") -> tuple[Client, str]:
        if not path.startswith(f"{self._root}/") or path.endswith("/"):
            raise not_served(path)
        return client_for(self._root, self.options, purpose), self._key(path)

    def object(self, path: str, purpose: Purpose = "write") -> RemoteObject:
        return RemoteObject(path, *self.route(path, purpose))

    def listing(self, folder: str) -> dict[str, Hashable]:
        client, key = client_for(self._root, self.options), self._key(folder)
        try:
            found = client.call(folder, "list_with_delimiter", key or None)
        except InvalidKey:
            return self._listing_without_dots(client, folder, key)
        # Some tools mark a folder with an empty object of its own name.
        files = {os.path.basename(x["path"]): x for x in found["objects"] if x["path"] != key}
        listed: dict[str, Hashable] = {n: version_in(x) for n, x in files.items() if n != LEASE}
        return listed | {f"{os.path.basename(inner)}/": None for inner in found["common_prefixes"]}

    def _listing_without_dots(self, client: Client, folder: str, key: str) -> dict[str, Hashable]:
        """obstore fails on a key such as "model//log", and can only start after all such keys."""
        start = os.path.join(key, "")

        def attempt() -> Any:
            stream = client.call_once(folder, "list", key or None, offset=f"{start}0")
            return client.run(folder, stream.collect)

        listed = PartialListing()
        for meta in client.retry(attempt):
            name, slash, _ = meta["path"].removeprefix(start).partition("/")
            listed[name + slash] = None if slash else version_in(meta)
        return listed

    def seems_folder(self, path: str) -> bool:
        return not self._key(path) or super().seems_folder(path)

    def transaction(self, folder: str, like: Iterable[str] = ()) -> Transaction:
        return BucketTransaction(self, folder)

    def remove_unique(self, *paths: str) -> None:
        self.map_concurrent(RemoteObject.delete, map(self.object, paths))

    def remove(self, *paths: str) -> None:
        for path in paths:
            lease, target = held_lease(os.path.dirname(path)), self.object(path)
            if (old := meta_of(self.object(path, "read"))) is not None:
                if lease is not None:
                    lease.renew()
                try:
                    target.delete_if(old)
                except PermissionError:
                    if old["e_tag"]:  # otherwise it may well not exist
                        raise

    def locked(self, folder: str) -> AbstractContextManager[Lease]:
        return leased(self.object(os.path.join(folder, LEASE), "lock"))
