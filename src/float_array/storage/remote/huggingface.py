"""`hf://[datasets/]owner/name[@revision][/file]`, through huggingface_hub and its cache."""

import errno
import hashlib
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from float_array._runtime.imports import require_extra
from float_array._runtime.messages import printable
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_store import LOCAL
from float_array.storage.remote.base import RemoteStore, not_served
from float_array.storage.remote.obstore_client import Client, client_for
from float_array.storage.remote.options import Options, with_headers
from float_array.storage.store import Location, Store, Transaction

_TYPES = "model|dataset|space|kernel"
_URL = re.compile(
    rf"(?:({_TYPES})s/)?+([^/@]+/[^/@]+)"
    r"(?:@(refs/pr/\d+|refs/convert/[\w.-]+|[^/]*))?(?:/(.+))?"
)


def on_hub(url: str) -> Location:
    return Location(HubStore(url), url.rstrip("/"))


class HubStore(Store):
    """One repository. After its first download, it keeps to that commit.

    To ask for a file is to download it. That works offline from the cache, as a listing does not.
    """

    def __init__(self, url: str) -> None:
        text = url.removeprefix("hf://").rstrip("/")
        match = _URL.fullmatch(text)
        if not match or {"", ".", ".."} & set(text.split("/")):
            raise FormatError(f"{printable(url)} names no model. Write hf://owner/name[/file].")
        if text.startswith("buckets/"):
            raise FormatError(f"{printable(url)} is in a bucket. Download it first.")
        self.url, self._repo = url, match[2]
        self._root = "hf://" + text.removesuffix(match[4] or "").rstrip("/")
        self._cached: dict[str, str | None] = {}
        self._at = {"repo_type": match[1] or "model", "revision": unquote(match[3] or "") or None}

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        if (cached := self._get(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "The hub has no file", path)
        return LOCAL.open(cached, mmap)

    def version(self, path: str) -> Hashable:
        return None if (cached := self._get(path)) is None else LOCAL.version(cached)

    def names(self, folder: str) -> list[str] | None:
        start = os.path.join(self.inside(folder), "")
        below = [name[len(start) :] for name in self._files if name.startswith(start)]
        return sorted({"".join(name.partition("/")[:2]) for name in below}) or None

    def using(self, options: Options, download: bool | None) -> Store:
        return HubRanges(self).using(options, False) if download is False else self

    def transaction(self, folder: str, like: Iterable[str] = ()) -> Transaction:
        raise FormatError(
            f"{printable(self.url)} can only be read. Save to a local folder, and send that "
            "with `hf upload`."
        )

    def seems_folder(self, path: str) -> bool:
        return super().seems_folder(self.inside(path))

    def guess(self, paths: Iterable[str]) -> str | None:
        return next(filter(self._get, paths), None)

    def pin(self) -> list[str]:
        """Keep to the commit of now, and return its files. It needs the network."""
        try:
            with self._found():
                at = self._at | {"revision": self._at["revision"] or "main"}
                info = _hub().repo_info(self._repo, **at)
        except (FileNotFoundError, ModuleNotFoundError):
            raise
        except Exception as error:  # the classes are those of whichever HTTP library it uses
            status = getattr(getattr(error, "response", None), "status_code", None)
            raise ConnectionError(
                f"{printable(self.url)} could not be listed "
                f"({f'the hub answered {status}' if status else type(error).__name__}). "
                "Check your access and try again, or leave out download=False to use the cache."
            ) from error
        self._at["revision"] = info.sha
        self._files = [file.rfilename for file in info.siblings]
        return self._files

    def address(self) -> str:
        """Where its files are on the web."""
        return str(_hub().hf_hub_url(self._repo, "_", **self._at)).removesuffix("/_")

    def discard_damaged(self) -> bool:
        damaged = [x for x, cached in self._cached.items() if cached and fails_its_hash(cached)]
        for path in damaged:
            self._cached[path] = self._download(self.inside(path), force_download=True)
        return bool(damaged)

    def inside(self, path: str) -> str:
        return path.removeprefix(self._root).strip("/")

    def _get(self, path: str) -> str | None:
        if path not in self._cached:
            within = path.startswith(f"{self._root}/")
            self._cached[path] = self._download(self.inside(path)) if within else None
        return self._cached[path]

    def _download(self, name: str, **options: Any) -> str | None:
        """The local path of a file of the repository, downloaded if need be.

        None if the hub says that there is none, or in offline mode, if the cache lacks it.
        """
        hub = _hub()
        try:
            with self._found():
                path = str(hub.hf_hub_download(self._repo, name, **self._at, **options))
        except hub.errors.LocalEntryNotFoundError as error:
            # The client says this of any failure to ask, once the cache has not helped either.
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            remembered = hub.try_to_load_from_cache(self._repo, name, **self._at) is not None
            if status == 404 or remembered or isinstance(cause, hub.errors.OfflineModeIsEnabled):
                return None
            raise ConnectionError(
                f"{printable(name)} of {printable(self.url)} could not be fetched "
                f"({f'the hub answered {status}' if status else printable(str(cause))}). "
                "Check your access and try again, or set HF_HUB_OFFLINE=1 to use only the cache."
            ) from error
        except hub.errors.EntryNotFoundError:
            return None
        self._at["revision"] = os.path.basename(path.removesuffix(name).rstrip(os.sep))
        return path

    @cached_property
    def _files(self) -> list[str]:
        """All the files of the repository. It needs the network."""
        with self._found():
            return list(_hub().list_repo_files(self._repo, **self._at))

    @contextmanager
    def _found(self) -> Iterator[None]:
        errors = _hub().errors
        try:
            yield
        except errors.GatedRepoError:
            raise  # it says how to get access
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise FileNotFoundError(
                f"There is no such model or revision as {printable(self.url)}. "
                "Check the name, and log in if it is private."
            ) from error


class HubRanges(RemoteStore):
    """The same repository, at one commit, with nothing downloaded."""

    is_immutable = True

    def __init__(self, hub: HubStore) -> None:
        self._hub = hub
        self._names: list[str] | None = None

    def _pinned(self) -> list[str]:
        if self._names is None:
            self._names = self._hub.pin()
        return self._names

    def route(self, path: str) -> tuple[Client, str]:
        if (name := self._hub.inside(path)) not in self._pinned():
            raise not_served(path)
        # The token is that of the process which reads, so it is in no pickle.
        token = _hub().get_token()
        options = with_headers(self.options, {"authorization": f"Bearer {token}"} if token else {})
        return client_for(self._hub.address(), options), name

    def version(self, path: str) -> Hashable:
        return self._hub.address() if self._hub.inside(path) in self._pinned() else None

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        file = super().open(path, mmap)
        file.version = self.version(path)
        return file

    def names(self, folder: str) -> list[str] | None:
        self._pinned()
        return self._hub.names(folder)

    def seems_folder(self, path: str) -> bool:
        return self._hub.seems_folder(path)

    def cached_listing(self, path: str, soon: str = "") -> Store:
        self._pinned()
        return self


def fails_its_hash(path: str) -> bool:
    """Whether a large file in the hub's cache differs from the SHA-256 that is its real name."""
    name = os.path.basename(os.readlink(path)) if os.path.islink(path) else ""
    if not re.fullmatch("[0-9a-f]{64}", name):
        return False
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() != name


def _hub() -> Any:
    require_extra("huggingface_hub.errors", "hub", "Reading from hf://")
    return require_extra("huggingface_hub", "hub", "Reading from hf://")
