"""`hf://[datasets/]owner/name[@revision][/file]`, through huggingface_hub and its cache."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from float_array._runtime.caller import warn
from float_array._runtime.extras import require
from float_array._runtime.text import printable
from float_array.checkpoints import folders
from float_array.checkpoints.commit import shard_names
from float_array.checkpoints.index import read_index
from float_array.errors import FormatError
from float_array.storage.files import OpenFile

SCHEME = "hf://"

_TYPES = "model|dataset|space|kernel"
_URL = re.compile(
    rf"(?:({_TYPES})s/)?+([^/@]+/[^/@]+)"
    r"(?:@(refs/pr/\d+|refs/convert/[\w.-]+|[^/]*))?(?:/(.+))?"
)
# A repository's own folder, or the blobs that several share.
_CACHE = re.compile(
    rf"/({_TYPES})s--[^/]+/(blobs|snapshots)/|/blobs/([0-9a-f]{{2}})/\3[0-9a-f]{{62}}$"
)


def is_hub(path: object) -> bool:
    return isinstance(path, str) and path.startswith(SCHEME)


def in_cache(path: str) -> bool:
    return _CACHE.search(path) is not None


def refuse_cache(path: str) -> None:
    if in_cache(path):
        raise FormatError(
            f"{printable(path)} is in the hub's cache, whose files other programs share and "
            "trust. Save to a folder of your own."
        )


class HubPath:
    """A file or a folder of a repository. After its first download, it keeps to that commit."""

    def __init__(self, url: str) -> None:
        text = url.removeprefix(SCHEME).rstrip("/")
        match = _URL.fullmatch(text)
        if not match or {"", ".", ".."} & set(text.split("/")):
            raise FormatError(f"{printable(url)} names no model. Write hf://owner/name[/file].")
        if text.startswith("buckets/"):
            raise FormatError(f"{printable(url)} is in a bucket. Download it first.")
        self.url, self.inside, self._repo = url, match[4] or "", match[2]
        self._at = {"repo_type": match[1] or "model", "revision": unquote(match[3] or "") or None}

    def get(self, name: str) -> str | None:
        """The local path of a file of the repository, downloaded if need be.

        None if the hub says that there is none, or in offline mode, if the cache lacks it.
        """
        hub = _hub()
        try:
            with self._found():
                path = str(hub.hf_hub_download(self._repo, name, **self._at))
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
    def files(self) -> list[str]:
        """All the files of the repository. Unlike `get`, it needs the network."""
        with self._found():
            return list(_hub().list_repo_files(self._repo, **self._at))

    def download(self, name: str) -> str | None:
        """The path of the checkpoint `name`, or of its index, with all the shards beside it."""
        for found in (name, *folders.index_names(name)):
            if path := self.get(found):
                for shard in _shards(path):  # load reports one that is missing
                    self.get(os.path.join(os.path.dirname(name), shard))
                return path
        return None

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


def _shards(path: str) -> Iterable[str]:
    """The other files that the one at `path` needs: an index's shards, or a split GGUF's parts."""
    if path.endswith(".json"):
        return dict.fromkeys(read_index(OpenFile.open(path)).values())
    split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", os.path.basename(path))
    return shard_names(f"{split[1]}.gguf", int(split[2])) if split else []


def _hub() -> Any:
    require("huggingface_hub.errors", "hub", "Reading from hf://")
    return require("huggingface_hub", "hub", "Reading from hf://")


def download(url: str) -> tuple[str, str | None]:
    """Fetch a checkpoint and its config. Returns its file or index, and any folder `url` names."""
    hub = HubPath(url)
    inside = hub.inside
    # Asked for by name first, which works offline from the cache, as a listing does not.
    if "." in os.path.basename(inside) and (path := hub.download(inside)):
        if folders.library_name(os.path.basename(inside)):
            _notes(hub, os.path.join(os.path.dirname(inside), folders.CONFIG))
        return path, None
    named = folders.named_entry(_notes(hub, os.path.join(inside, folders.CONFIG)))

    def guesses() -> Iterator[str | None]:
        yield from [named, *folders.USUAL_NAMES[::2]]
        names = [os.path.basename(name) for name in hub.files if os.path.dirname(name) == inside]
        yield folders.choose_entry(names, url)

    for name in filter(None, guesses()):
        if path := hub.download(os.path.join(inside, name)):
            _notes(hub, os.path.join(inside, folders.MODULES))
            return path, path.rsplit(os.sep, name.count("/") + 1)[0]
    if inside in hub.files and (path := hub.download(inside)):  # a file with no suffix
        return path, None
    raise folders.no_checkpoint(url, hub.get(os.path.join(inside, folders.PIPELINE)))


def _notes(hub: HubPath, name: str) -> Any:
    try:
        return folders.read_json(hub.get(name))
    except ConnectionError as error:  # the weights may be in the cache all the same
        warn(f"{error} The weights are opened without it.")
        return None
