"""`hf://owner/name[@revision][/file]`, through huggingface_hub and its cache."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from float_array._runtime.extras import require
from float_array._runtime.text import printable
from float_array.checkpoints.folders import USUAL_NAMES, choose_entry
from float_array.checkpoints.index import INDEX_SUFFIX, read_index
from float_array.chunks.files import OpenFile
from float_array.errors import FormatError

SCHEME = "hf://"


def is_hub(path: object) -> bool:
    return isinstance(path, str) and path.startswith(SCHEME)


class HubPath(NamedTuple):
    url: str
    repo: str
    revision: str | None
    inside: str  # a file, a folder, or nothing

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        parts = url.removeprefix(SCHEME).rstrip("/").split("/")
        if len(parts) < 2 or any(part in ("", ".", "..") for part in parts):
            raise FormatError(f"{printable(url)} names no model. Write hf://owner/name[/file].")
        name, _, revision = parts[1].partition("@")
        return cls(url, f"{parts[0]}/{name}", unquote(revision) or None, "/".join(parts[2:]))

    def get(self, name: str) -> str | None:
        """The local path of one of its files, downloaded if need be; None if there is none."""
        hub = _hub()
        try:
            return str(hub.hf_hub_download(self.repo, name, revision=self.revision))
        except hub.errors.EntryNotFoundError:
            return None
        except hub.errors.GatedRepoError:
            raise  # it says how to get access
        except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError) as error:
            raise FileNotFoundError(
                f"There is no such model or revision as {printable(self.url)}. "
                "Check the name, and log in if it is private."
            ) from error

    def names(self, folder: str) -> list[str]:
        """The files directly in a folder of the repository."""
        files: Iterable[str] = _hub().list_repo_files(self.repo, revision=self.revision)
        return [os.path.basename(name) for name in files if os.path.dirname(name) == folder]


def _hub() -> Any:
    require("huggingface_hub.errors", "hub", "Reading from hf://")
    return require("huggingface_hub", "hub", "Reading from hf://")


def download(url: str) -> str:
    """Fetch the checkpoint, and nothing else, and return the path of its file or index."""
    hub = HubPath.parse(url)
    name, path = _entry(hub)
    if name.endswith(INDEX_SUFFIX):
        # From the index's own commit, whose hash names the cache folder, even if the branch moves.
        hub = hub._replace(revision=os.path.basename(path.removesuffix(name).rstrip(os.sep)))
        for shard in dict.fromkeys(read_index(OpenFile.open(path)).values()):
            hub.get(os.path.join(os.path.dirname(name), shard))  # load reports one that is missing
    return path


def _entry(hub: HubPath) -> tuple[str, str]:
    # Asked for by name first, which works offline from the cache, as a listing does not.
    guesses = [os.path.join(hub.inside, name) for name in USUAL_NAMES]
    if "." in os.path.basename(hub.inside):
        guesses = [hub.inside, hub.inside + INDEX_SUFFIX, *guesses]
    for name in guesses:
        if path := hub.get(name):
            return name, path
    if (found := choose_entry(hub.names(hub.inside), hub.url)) and (
        path := hub.get(name := os.path.join(hub.inside, found))
    ):
        return name, path
    raise FileNotFoundError(f"There is no checkpoint at {printable(hub.url)}. Check the name.")
