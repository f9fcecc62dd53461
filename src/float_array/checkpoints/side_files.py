"""The files that go with a model's weights: its config, tokenizer, licence and the like."""

import errno
import filecmp
import os
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from float_array._runtime.caller import warn
from float_array._runtime.text import listed, printable
from float_array.checkpoints import folders, hub
from float_array.checkpoints.destination import local_path
from float_array.checkpoints.formats.table import suffixes

# What a save does beside the weights, by absolute path: copy a file, write bytes, or remove (None).
SideFiles = dict[str, str | bytes | None]

_SIDE_FILE = re.compile(
    r".*\.(json|txt|ya?ml|toml|cfg|py|jinja2?|model(\.\w+)?|tiktoken|spm|codes|bpe|vocab|dic)"
)
# What is written for people.
_PAPER = re.compile(
    r".*\.(md|rst|bib|cff)|(\w+[-_.])?(licen[cs]e|notice|copying|copyright|readme|use_policy"
    r"|authors|citation)s?([-_.].*)?(?<!\.py)(?<!\.json)",
    re.IGNORECASE,
)
_DEEPEST_PART = 3


def is_weights(name: str) -> bool:
    return name.endswith((*suffixes(), ".h5", ".onnx"))


def is_side_file(name: str) -> bool:
    plain = folders.single_name(name) == name and not is_weights(name)
    return plain and bool(_SIDE_FILE.fullmatch(name) or _PAPER.fullmatch(name))


class Folder:
    """A model folder, here or on the hub. It downloads only the files that are asked for."""

    def __init__(
        self, label: str, path: str, repo: hub.HubPath | None = None, at: str = ""
    ) -> None:
        self.label, self.path, self._repo = label, path, repo
        self.at = at  # where it is in the model that it is a part of
        if repo is None:
            with os.scandir(path) as entries:
                names = [entry.name + "/" * entry.is_dir() for entry in entries]
        else:
            start = os.path.join(path, "")
            below = [name[len(start) :] for name in repo.files if name.startswith(start)]
            names = ["".join(name.partition("/")[:2]) for name in below]
        names = sorted({name for name in names if not name.startswith((".", "__pycache__/"))})
        self.files = [name for name in names if not name.endswith("/")]
        self.folders = [name[:-1] for name in names if name.endswith("/")]

    @classmethod
    def of(cls, source: str | os.PathLike[str]) -> "Folder | None":
        """None if `source` is no folder."""
        if not hub.is_hub(source):
            path = os.path.abspath(local_path(source))
            return cls(os.fspath(source), path) if os.path.isdir(path) else None
        repo = hub.HubPath(str(source))
        if is_weights(folders.single_name(repo.inside)):  # known with no network
            return None
        folder = cls(repo.url, repo.inside, repo)
        return folder if folder.files or folder.folders else None

    def get(self, name: str) -> str:
        """The local path of one of its files."""
        path = os.path.join(self.path, name)
        found = path if self._repo is None else self._repo.get(path)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, f"No {printable(name)} in", self.label)
        return found

    def checkpoint(self) -> str:
        """The local path of `entry`, with any shards and the config beside it."""
        assert self.entry is not None
        path = os.path.join(self.path, self.entry)
        return (self._repo and self._repo.download(path)) or self.get(self.entry)

    def json(self, name: str) -> Any:
        return folders.read_json(self.get(name)) if name in self.files else None

    def is_same(self, other: "Folder") -> bool:
        return not (self._repo or other._repo) and os.path.samefile(self.path, other.path)

    def child(self, name: str) -> "Folder":
        label, path, at = (os.path.join(base, name) for base in (self.label, self.path, self.at))
        return Folder(label, path, self._repo, at)

    @cached_property
    def entry(self) -> str | None:
        """The file that `load` opens. A pipeline has none of its own."""
        named = folders.named_entry(self.json(folders.CONFIG))
        if named and named.split("/")[0] in [*map(folders.single_name, self.files), *self.folders]:
            return named
        if folders.PIPELINE in self.files:
            return None
        return folders.choose_entry(self.files, self.label)

    @cached_property
    def parts(self) -> list["Folder"]:
        """This folder, and those of its parts: of a pipeline, or of a sentence transformer."""
        modules, router = self.json(folders.MODULES), self.json("router_config.json")
        named = [*_items(self.json(folders.PIPELINE), dict)]
        named += [str(_items(module, dict).get("path")) for module in _items(modules, list)]
        named += _items(_items(router, dict).get("types"), dict)
        tops = {os.path.normpath(name).split("/")[0] for name in named}
        inner = [name for name in self.folders if self.at or name in tops]
        if self.at.count("/") >= _DEEPEST_PART:
            inner = []
        return [self, *[part for name in inner for part in self.child(name).parts]]

    def survey(self, entry: str | None) -> tuple[list[str], list[str]]:
        """The names that go with the checkpoint `entry`, and those that do not. Parts are neither.

        The same weights in another format are neither, too.
        """
        wanted = [name for name in self.files if is_side_file(name)]
        same = entry and (folders.library_name(entry, variant=True) or folders.checkpoint_of(entry))
        kinds = {
            name: folders.library_name(name, variant=True) or folders.checkpoint_of(name)
            for name in self.files
        }
        if folders.ADAPTER_FILE in kinds.values() and same not in (None, folders.ADAPTER_FILE):
            # Without its weights, it would stop transformers from loading the model.
            wanted = [name for name in wanted if name != folders.ADAPTER_CONFIG]
        left = [name for name, kind in kinds.items() if name not in wanted and kind != same]
        parts = {part.path for part in self.parts}
        for name in self.folders:
            if os.path.join(self.path, name) in parts:
                continue
            try:
                child = self.child(name)
                plain = not child.folders and all(map(is_side_file, child.files))
            except PermissionError:
                plain = False
            if plain:
                wanted += [f"{name}/{file}" for file in child.files]
            else:
                left.append(f"{name}/")
        return wanted, left

    def copies(self, names: Iterable[str], root: str) -> SideFiles:
        """Those of its files, for the model at `root`. What is in its place already is left."""
        pairs = [(os.path.join(root, self.at, name), self.get(name)) for name in names]
        return {
            target: path
            for target, path in pairs
            if target
            != os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        }


def _items(content: Any, kind: type) -> Any:
    return content if isinstance(content, kind) else kind()


def sparing_papers(files: SideFiles) -> SideFiles:
    """`files`, less the readmes and licences that the destination has its own of."""
    there = {
        path: new
        for path, new in files.items()
        if isinstance(new, str)
        and _PAPER.fullmatch(os.path.basename(path))
        and os.path.isfile(path)
    }
    if own := [path for path, new in there.items() if not filecmp.cmp(path, new, shallow=False)]:
        warn(f"These were kept, though the source has others of their names: {listed(own)}.")
    return {path: new for path, new in files.items() if path not in there}


def warn_left_out(folder: Folder, names: list[str]) -> None:
    if names:
        warn(
            f"Left out of {printable(folder.label)}, as neither its checkpoint nor a file that "
            f"goes with it: {listed(names, 50)}. Copy or convert what you need of them."
        )
