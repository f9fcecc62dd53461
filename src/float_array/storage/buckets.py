"""`s3://`, `gs://` and `az://`."""

import os
import re
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial

from float_array.errors import FormatError
from float_array.storage.client import Client, client_for
from float_array.storage.leases import LEASE, leased
from float_array.storage.ranges import version_in
from float_array.storage.served import Served, not_served
from float_array.storage.store import Draft, Location
from float_array.storage.uploads import Uploads


def in_bucket(url: str) -> Location:
    match = re.match(r"\w+://[\w.-]+(?=/|$)", url)
    if not match:  # what stands there may be a password
        scheme = url.partition(":")[0]
        raise FormatError(
            f"This {scheme}:// address names no bucket. Write {scheme}://bucket/name, and give "
            "credentials in the environment or in storage_options."
        )
    return Location(BucketStore(match[0]), url)


class BucketStore(Served):
    def __init__(self, root: str) -> None:
        self._root = root

    def _key(self, path: str) -> str:
        return path.removeprefix(self._root).strip("/")

    def route(self, path: str, writing: bool = False) -> tuple[Client, str]:
        if not path.startswith(f"{self._root}/") or path.endswith("/"):
            raise not_served(path)
        return client_for(self._root, self.options, writing), self._key(path)

    def listing(self, folder: str) -> dict[str, Hashable]:
        key = self._key(folder)
        found = client_for(self._root, self.options).call(
            folder, "list_with_delimiter", key or None
        )
        # Some tools mark a folder with an empty object of its own name.
        files = {os.path.basename(x["path"]): x for x in found["objects"] if x["path"] != key}
        listed: dict[str, Hashable] = {n: version_in(x) for n, x in files.items() if n != LEASE}
        return listed | {f"{os.path.basename(inner)}/": None for inner in found["common_prefixes"]}

    def seems_folder(self, path: str) -> bool:
        return not self._key(path) or super().seems_folder(path)

    def draft(self, folder: str, like: Iterable[str] = ()) -> Draft:
        return Uploads(self, folder, partial(self.route, writing=True))

    def remove(self, *paths: str) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                client, key = self.route(path)
                client.call(path, "delete", key)

    def locked(self, folder: str) -> AbstractContextManager[object]:
        path = os.path.join(folder, LEASE)
        return leased(path, *self.route(path))
