"""Inspecting a model folder: its checkpoint, its side files and its parts.

Side files are the config, tokenizer, licence and so on that accompany the weights. Parts are the
subfolders that hold the components of a diffusers pipeline or a sentence-transformers model.
"""

import errno
import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from float_array._runtime.messages import format_list, printable, warn
from float_array.checkpoints import filenames
from float_array.checkpoints.filenames import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG, unsharded_name
from float_array.checkpoints.runs import entry_of, version_in_run, with_checksums
from float_array.errors import FormatError
from float_array.formats.registry import suffixes
from float_array.storage.registry import locate
from float_array.storage.remote.obstore_client import Options, without_secrets
from float_array.storage.store import Location, Store, join_path

# What a save does with each side file, by absolute path: copy it from a location, write the given
# bytes, or remove it (None).
SideFiles = dict[str, Location | bytes | None]

_SIDE_FILE = re.compile(
    r".*\.(json|txt|ya?ml|toml|cfg|py|jinja2?|model(\.\w+)?|tiktoken|spm|codes|bpe|vocab|dic)"
)
# Documentation and licences.
_DOCUMENT = re.compile(
    r".*\.(md|rst|bib|cff)|(\w+[-_.])?(licen[cs]e|notice|copying|copyright|readme|use_policy"
    r"|authors|citation)s?([-_.].*)?(?<!\.py)(?<!\.json)",
    re.IGNORECASE,
)
# Files and folders that a training run writes, which are not part of the model.
_TRAINING_OUTPUT = re.compile(
    r"(trainer_state|training_args|(all|train|eval|test|predict)_results|ds_config)\.(json|ya?ml)"
    r"|zero_to_fp32\.py|checkpoint-\d+|global_step\d+|runs|logs|wandb"
)
_MAX_PART_DEPTH = 3

# The names to request one by one from a server that cannot list a folder.
_USUAL_FILES = (
    *filenames.USUAL_NAMES,
    *(CONFIG, ADAPTER_CONFIG, "generation_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json", "normalizer.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("README.md", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
)


def _is_file_name(location: Location) -> bool:
    """Return whether the path names a weights file or an index rather than a folder."""
    store, path = location
    return is_weights(unsharded_name(path)) and not store.seems_folder(path)


def _may_be_folder(location: Location) -> bool:
    """Return whether a URL may be a folder: a web server answers with "not found" or with HTML."""
    start = location.open().head(256).lstrip().lower() if location.exists() else None
    return start is None or start.startswith((b"<!", b"<h"))


def _is_entry(name: str) -> bool:
    """Return whether a file with this name shows that its folder holds a model.

    That is true of a weights file, a shard index, and a diffusers pipeline's model_index.json.
    """
    with suppress(FormatError):
        return name == filenames.PIPELINE or filenames.choose_entry([name], "") is not None
    return True


def _checkpoint_key(name: str) -> str:
    """Return a name that is equal for all shards and all formats of one checkpoint."""
    return filenames.library_name(name, variant=True) or filenames.checkpoint_of(name)


def is_weights(name: str) -> bool:
    """Return whether the file name has the suffix of a weights format."""
    return name.endswith((*suffixes(), ".h5", ".onnx"))


def is_side_file(name: str) -> bool:
    """Return whether the file is a config, tokenizer, document or the like, judging by its name."""
    if unsharded_name(name) != name or is_weights(name) or _TRAINING_OUTPUT.fullmatch(name):
        return False
    return bool(_SIDE_FILE.fullmatch(name) or _DOCUMENT.fullmatch(name))


class ModelFolder:
    """The listing of a model folder in any store. Files are downloaded only when they are read."""

    def __init__(self, label: str, location: Location, names: list[str], subdir: str = "") -> None:
        self.label, self.location, self.path = label, location, location.path
        self.subdir = subdir  # its path inside the enclosing model, or "" for the top folder
        hidden = {name for name in names if name.startswith((".", "__pycache__/"))}
        names = sorted({*names} - hidden.difference(filenames.DCP_METADATA))
        self.files = [name for name in names if not name.endswith("/")]
        self.folders = [name[:-1] for name in names if name.endswith("/")]

    @classmethod
    def of(
        cls,
        source: str | os.PathLike[str],
        options: Options | None = None,
        download: bool | None = None,
    ) -> "ModelFolder | None":
        """List the folder at a path or URL, or return None if `source` is not a folder.

        For a channel's folder, the result is the folder of the version that `load` would open.
        """
        store, path = locate(source, options, download)
        location, label = Location(store, store.absolute(path)), without_secrets(source)
        folder = cls.from_location(with_checksums(location), label, probe=True)
        if folder is not None and any(map(_is_entry, folder.files)):
            return folder
        if not _is_file_name(location) and (version := version_in_run(location)):
            label += "" if folder is None else f"@{os.path.basename(version.path)}"
            return cls.from_location(with_checksums(version), label)
        return folder

    @classmethod
    def from_location(
        cls, location: Location, label: str = "", probe: bool = False
    ) -> "ModelFolder | None":
        """List the folder at `location`, or return None if it is not a folder.

        With `probe`, a store that cannot list folders is asked for each of the usual file names.
        """
        store, path = location
        if _is_file_name(location):
            return None  # decided without a network request
        names = (store := store.cached_listing(path)).names(path)
        if names is None and probe and not store.can_list and _may_be_folder(Location(store, path)):
            paths = [join_path(path, name) for name in _USUAL_FILES]
            versions = store.map_concurrent(store.version, paths)
            names = [name for name, x in zip(_USUAL_FILES, versions, strict=True) if x] or None
        return None if names is None else cls(label or path, Location(store, path), names)

    def get(self, name: str) -> Location:
        """Return the location of a file in this folder. Raise FileNotFoundError if it is absent."""
        if not (location := self.location.child(name)).exists():
            problem = f"The model folder has no {printable(name)}"
            raise FileNotFoundError(errno.ENOENT, problem, self.label)
        return location

    def paths(self, names: Iterable[str]) -> list[str]:
        return [join_path(self.path, name) for name in names]

    def json(self, name: str) -> Any:
        return filenames.read_json(self.location.child(name)) if name in self.files else None

    def read(self, name: str) -> bytes | None:
        return self.get(name).read() if name in self.files else None

    def is_same(self, other: "ModelFolder") -> bool:
        """Return whether `other` is the same folder, possibly reached by another path."""
        ours, theirs = self.location.store, other.location.store
        if ours.real(self.path) == theirs.real(other.path):
            return True
        version = ours.version(self.path) if ours is theirs else None  # for a second mount point
        return version is not None and version == theirs.version(other.path)

    def child(self, name: str) -> "ModelFolder":
        """List the subfolder `name`."""
        label, subdir = join_path(self.label, name), posixpath.join(self.subdir, name)
        location = self.location.child(name)
        return ModelFolder(label, location, location.store.names(location.path) or [], subdir)

    @cached_property
    def entry(self) -> str | None:
        """The name of the weights file or shard index that `load` opens in this folder, or None.

        It is None for the top folder of a diffusers pipeline, whose weights are in subfolders.
        """
        if published := entry_of(self.location):
            return published
        named = filenames.named_entry(self.json(CONFIG))
        if named and named.split("/")[0] in [*map(unsharded_name, self.files), *self.folders]:
            return named
        if filenames.PIPELINE in self.files:
            return None
        return filenames.choose_entry(self.files, self.label)

    @cached_property
    def parts(self) -> list["ModelFolder"]:
        """This folder, followed by each subfolder that holds a component of the same model.

        Diffusers pipelines and sentence-transformers models have such components, such as "unet".
        """
        modules, router = self.json(filenames.MODULES), self.json("router_config.json")
        named = [*_typed_or_empty(self.json(filenames.PIPELINE), dict)]
        named += [str(_typed_or_empty(x, dict).get("path")) for x in _typed_or_empty(modules, list)]
        named += _typed_or_empty(_typed_or_empty(router, dict).get("types"), dict)
        tops = {posixpath.normpath(name).split("/")[0] for name in named}
        inner = [name for name in self.folders if self.subdir or name in tops]
        if self.subdir.count("/") >= _MAX_PART_DEPTH:
            inner = []
        return [self, *[part for name in inner for part in self.child(name).parts]]

    def classify_files(self, entry: str | None) -> tuple[list[str], list[str]]:
        """Return two lists of names in this folder: the side files, and the unrelated files.

        `entry` names the checkpoint's weights file or shard index. Neither list has that
        checkpoint's own files, the same weights in another format, or the subfolders of the model's
        components.
        """
        wanted = [name for name in self.files if is_side_file(name)]
        chosen = entry and _checkpoint_key(entry)
        keys = {name: _checkpoint_key(name) for name in self.files}
        if ADAPTER_FILE in keys.values() and chosen not in (None, ADAPTER_FILE):
            # An adapter config without its weights would stop transformers from loading the model.
            wanted = [name for name in wanted if name != ADAPTER_CONFIG]
        skipped = [name for name, key in keys.items() if name not in wanted and key != chosen]
        parts = {part.path for part in self.parts}
        for name in self.folders:
            if join_path(self.path, name) in parts:
                continue
            try:
                child = self.child(name)
                only_side_files = not child.folders and all(map(is_side_file, child.files))
            except PermissionError:
                only_side_files = False
            if only_side_files and not _TRAINING_OUTPUT.fullmatch(name):
                wanted += [f"{name}/{file}" for file in child.files]
            else:
                skipped.append(f"{name}/")
        return wanted, skipped

    def copies(self, names: Iterable[str], root: str) -> SideFiles:
        """Return a plan to copy the files `names` from this folder to the model folder `root`.

        The plan maps each new path to the file to copy. It is empty if the two folders are the
        same.
        """
        target = join_path(root, self.subdir, "")
        if target == join_path(self.location.store.real(self.path), ""):
            return {}
        return {join_path(target, name): self.get(name) for name in names}


def _typed_or_empty(content: Any, kind: type) -> Any:
    return content if isinstance(content, kind) else kind()


def same_content(one: Location, other: Location) -> bool:
    """Return whether two files have the same bytes."""
    a, b, step = one.open(), other.open(), 1 << 20
    ranges = ((at, min(step, a.size - at)) for at in range(0, a.size, step))
    return a.size == b.size and all(a.read(*each) == b.read(*each) for each in ranges)


def keep_existing_docs(files: SideFiles, store: Store) -> SideFiles:
    """Return a save's planned side `files`, minus READMEs and licences that it would overwrite.

    Warns if an existing file differs from the one that would have been copied over it.
    """
    copied = {path: x for path, x in files.items() if isinstance(x, Location)}
    documents = [path for path in copied if _DOCUMENT.fullmatch(os.path.basename(path))]
    existing = [path for path in documents if Location(store, path).exists()]
    if differing := [x for x in existing if not same_content(Location(store, x), copied[x])]:
        warn(f"These were kept, though the source's versions differ: {format_list(differing)}.")
    return {path: new for path, new in files.items() if path not in existing}


def warn_not_copied(folder: ModelFolder, names: list[str]) -> None:
    """Warn that the files `names` in `folder` were not copied to the saved model."""
    if names:
        warn(
            f"Not copied from {printable(folder.label)}, being neither its checkpoint nor its "
            f"side files: {format_list(names, 50)}. Copy or convert what you need of them."
        )
