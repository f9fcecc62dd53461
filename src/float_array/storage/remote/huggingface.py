"""Read-only stores for the Hugging Face Hub: `hf://[datasets/]owner/name[@revision][/file]`."""

import errno
import hashlib
import os
import posixpath
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from float_array._runtime.imports import require_extra
from float_array._runtime.messages import printable
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_store import LOCAL
from float_array.storage.remote.base import RemoteStore, file_not_found
from float_array.storage.remote.obstore_client import Client, Options, client_for, with_headers
from float_array.storage.store import Location, Store, Transaction, is_relative

_TYPES = "model|dataset|space|kernel"
_URL = re.compile(
    rf"(?:({_TYPES})s/)?+([^/@]+/[^/@]+)"
    r"(?:@(refs/pr/\d+|refs/convert/[\w.-]+|[^/]*))?(?:/(.+))?"
)


def locate_on_hub(url: str) -> Location:
    return Location(HubStore(url), url.rstrip("/"))


class HubStore(Store):
    """One repository on the Hub, whose files are downloaded into huggingface_hub's cache.

    After the first download, all files come from the same commit. Even checking that a file exists
    downloads the file. That check works offline from the cache, which listing a folder does not.
    """

    def __init__(self, url: str) -> None:
        text = url.removeprefix("hf://").rstrip("/")
        match = _URL.fullmatch(text)
        if not match or {"", ".", ".."} & set(text.split("/")):
            raise FormatError(
                f"{printable(url)} does not name a repository. Write hf://owner/name[/file]."
            )
        if text.startswith("buckets/"):
            raise FormatError(f"{printable(url)} is in a Hub bucket. Download it first.")
        self.url, self._repo = url, match[2]
        self._root = "hf://" + text.removesuffix(match[4] or "").rstrip("/")
        self._local_paths: dict[str, str | None] = {}
        revision = unquote(match[3] or "") or None
        self._target = {"repo_type": match[1] or "model", "revision": revision}

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        if (cached := self._local_path(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "The hub has no file", path)
        return LOCAL.open(cached, mmap)

    def version(self, path: str) -> Hashable:
        return None if (cached := self._local_path(path)) is None else LOCAL.version(cached)

    def names(self, folder: str) -> list[str] | None:
        start = posixpath.join(self.relative(folder), "")
        below = [name[len(start) :] for name in self._files if name.startswith(start)]
        return sorted({"".join(name.partition("/")[:2]) for name in below}) or None

    def using(self, options: Options, download: bool | None) -> Store:
        return HubRangeStore(self).using(options, False) if download is False else self

    def transaction(self, folder: str, like: Iterable[str] = ()) -> Transaction:
        raise FormatError(
            f"{printable(self.url)} can only be read. Save to a local folder, and upload it "
            "with `hf upload`."
        )

    def seems_folder(self, path: str) -> bool:
        return super().seems_folder(self.relative(path))

    def guess(self, paths: Iterable[str]) -> str | None:
        return next(filter(self._local_path, paths), None)

    def pin(self) -> list[str]:
        """Make all later reads use the revision's current commit, and return its file names."""
        try:
            with self._translate_not_found():
                target = self._target | {"revision": self._target["revision"] or "main"}
                info = _hub().repo_info(self._repo, **target)
        except (FileNotFoundError, ModuleNotFoundError):
            raise
        except Exception as error:  # its class depends on the HTTP library of huggingface_hub
            status = _status_of(error)
            raise ConnectionError(
                f"{printable(self.url)} could not be listed "
                f"({f'the hub answered {status}' if status else type(error).__name__}). "
                "Check your access and try again, or omit download=False to use the cache."
            ) from error
        self._target["revision"] = info.sha
        self._files = [file.rfilename for file in info.siblings]
        return self._files

    def base_url(self) -> str:
        """Return the HTTP URL of the folder that holds the repository's files."""
        return str(_hub().hf_hub_url(self._repo, "_", **self._target)).removesuffix("/_")

    def discard_damaged(self) -> bool:
        damaged = [p for p, x in self._local_paths.items() if x and self._is_corrupt(p, x)]
        for path in damaged:
            if not os.path.islink(cached := self._local_paths[path] or ""):
                LOCAL.remove(cached)  # on Windows, huggingface_hub cannot replace an open file
            self._local_paths[path] = self._download(self.relative(path), force_download=True)
        return bool(damaged)

    def _is_corrupt(self, path: str, cached: str) -> bool:
        """Compare a cached file with its hash. Ask the Hub for it if the cache has no symlinks."""
        if os.path.islink(cached):
            return is_corrupt_in_hub_cache(cached)
        try:
            url = _hub().hf_hub_url(self._repo, self.relative(path), **self._target)
            expected = _hub().get_hf_file_metadata(url).etag or ""
        except Exception:  # its class depends on the HTTP library of huggingface_hub
            return False
        return _fails_sha256(cached, expected)

    def relative(self, path: str) -> str:
        """Return `path` relative to the root of the repository."""
        return path.removeprefix(self._root).strip("/")

    def _local_path(self, path: str) -> str | None:
        if path not in self._local_paths:
            within = path.startswith(f"{self._root}/")
            self._local_paths[path] = self._download(self.relative(path)) if within else None
        return self._local_paths[path]

    def _download(self, name: str, **options: Any) -> str | None:
        """Download a file of the repository unless it is cached, and return its local path.

        Return None if the file does not exist, or if it is not cached and offline mode is on.
        """
        if not is_relative(name):  # the cache could not hold it, or would write it elsewhere
            return None
        hub = _hub()
        try:
            with self._translate_not_found():
                path = str(hub.hf_hub_download(self._repo, name, **self._target, **options))
        except hub.errors.LocalEntryNotFoundError as error:
            # huggingface_hub raises this for any failed request, if the file is not cached.
            cause = error.__cause__ or error
            status = _status_of(cause)
            is_offline = isinstance(cause, hub.errors.OfflineModeIsEnabled)
            cached = hub.try_to_load_from_cache(self._repo, name, **self._target)
            if status == 404 or is_offline or cached is not None:  # the cache also records absence
                return None
            raise ConnectionError(
                f"{printable(name)} of {printable(self.url)} could not be fetched "
                f"({f'the hub answered {status}' if status else printable(str(cause))}). "
                "Check your access and try again, or set HF_HUB_OFFLINE=1 to use only the cache."
            ) from error
        except hub.errors.EntryNotFoundError:
            return None
        self._target["revision"] = Path(path).parents[name.count("/")].name
        return path

    @cached_property
    def _files(self) -> list[str]:
        """The names of all the files in the repository. Listing them needs the network."""
        with self._translate_not_found():
            return list(_hub().list_repo_files(self._repo, **self._target))

    @contextmanager
    def _translate_not_found(self) -> Iterator[None]:
        errors = _hub().errors
        try:
            yield
        except errors.GatedRepoError:
            raise  # its message explains how to get access
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise FileNotFoundError(
                f"The repository or revision {printable(self.url)} does not exist. "
                "Check the name, and log in if it is private."
            ) from error


class HubRangeStore(RemoteStore):
    """One commit of a Hub repository, read with range requests and never stored on the disk."""

    is_immutable = True

    def __init__(self, hub: HubStore) -> None:
        self._hub = hub
        self._names: list[str] | None = None

    def _pinned_names(self) -> list[str]:
        """Return the Hub repository's file names. The first call fixes which commit is read."""
        if self._names is None:
            self._names = self._hub.pin()
        return self._names

    def client_and_key(self, path: str) -> tuple[Client, str]:
        if (name := self._hub.relative(path)) not in self._pinned_names():
            raise file_not_found(path)
        # Each process looks up its own token, so that no pickle contains the token.
        token = _hub().get_token()
        options = with_headers(self.options, {"authorization": f"Bearer {token}"} if token else {})
        return client_for(self._hub.base_url(), options), name

    def version(self, path: str) -> Hashable:
        return self._hub.base_url() if self._hub.relative(path) in self._pinned_names() else None

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        file = super().open(path, mmap)
        file.version = self.version(path)
        return file

    def names(self, folder: str) -> list[str] | None:
        self._pinned_names()
        return self._hub.names(folder)

    def seems_folder(self, path: str) -> bool:
        return self._hub.seems_folder(path)

    def cached_listing(self, path: str, soon: str = "") -> Store:
        self._pinned_names()
        return self


def is_corrupt_in_hub_cache(path: str) -> bool:
    """Return whether a file in the Hub's cache is corrupt.

    The cache stores a large file under its SHA-256, and `path` is a symbolic link to that file.
    For any other file, there is no hash to compare with, and the result is False.
    """
    return os.path.islink(path) and _fails_sha256(path, os.path.basename(os.readlink(path)))


def _fails_sha256(path: str, expected: str) -> bool:
    if not re.fullmatch("[0-9a-f]{64}", expected):
        return False
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() != expected


def _status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _hub() -> Any:
    require_extra("huggingface_hub.errors", "hub", "Reading from hf://")
    return require_extra("huggingface_hub", "hub", "Reading from hf://")
