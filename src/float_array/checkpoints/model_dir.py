"""The files that go with a model's weights: its config, tokenizer, licence and the like."""

import errno
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from float_array._runtime.messages import format_list, printable, warn
from float_array.checkpoints import hf_filenames
from float_array.checkpoints.runs import entry_of, version_in_run, with_checksums
from float_array.errors import FormatError
from float_array.formats.registry import suffixes
from float_array.storage.registry import locate
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.remote.options import Options
from float_array.storage.store import Location, Store

# What a save does beside the weights, by absolute path: copy a file, write bytes, or remove (None).
SideFiles = dict[str, Location | bytes | None]

_SIDE_FILE = re.compile(
    r".*\.(json|txt|ya?ml|toml|cfg|py|jinja2?|model(\.\w+)?|tiktoken|spm|codes|bpe|vocab|dic)"
)
# What is written for people.
_PAPER = re.compile(
    r".*\.(md|rst|bib|cff)|(\w+[-_.])?(licen[cs]e|notice|copying|copyright|readme|use_policy"
    r"|authors|citation)s?([-_.].*)?(?<!\.py)(?<!\.json)",
    re.IGNORECASE,
)
# What a training run leaves in its folder, and the model has no use for.
_LEFTOVER = re.compile(
    r"(trainer_state|training_args|(all|train|eval|test|predict)_results|ds_config)\.(json|ya?ml)"
    r"|zero_to_fp32\.py|checkpoint-\d+|global_step\d+|runs|logs|wandb"
)
_DEEPEST_PART = 3

# What to ask a server for that lists nothing.
_USUAL_FILES = (
    *hf_filenames.USUAL_NAMES,
    *(
        hf_filenames.CONFIG,
        hf_filenames.ADAPTER_CONFIG,
        "generation_config.json",
        "hf_quant_config.json",
    ),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json", "normalizer.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("README.md", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
)


def _is_file_name(place: Location) -> bool:
    return is_weights(hf_filenames.single_name(place.path)) and not place.store.seems_folder(
        place.path
    )


def _may_be_folder(place: Location) -> bool:
    """A web server answers for a folder with nothing, or with a page."""
    return not place.exists() or place.open().head(256).lstrip().lower().startswith((b"<!", b"<h"))


def _is_entry(name: str) -> bool:
    with suppress(FormatError):
        return name == hf_filenames.PIPELINE or hf_filenames.choose_entry([name], "") is not None
    return True


def is_weights(name: str) -> bool:
    return name.endswith((*suffixes(), ".h5", ".onnx"))


def is_side_file(name: str) -> bool:
    plain = hf_filenames.single_name(name) == name and not is_weights(name)
    plain = plain and not _LEFTOVER.fullmatch(name)
    return plain and bool(_SIDE_FILE.fullmatch(name) or _PAPER.fullmatch(name))


class Folder:
    """A model folder, in any store. It downloads only the files that are asked for."""

    def __init__(self, label: str, place: Location, names: list[str], at: str = "") -> None:
        self.label, self.place, self.path = label, place, place.path
        self.at = at  # where it is in the model that it is a part of
        hidden = {name for name in names if name.startswith((".", "__pycache__/"))}
        names = sorted({*names} - hidden.difference(hf_filenames.DISTRIBUTED))
        self.files = [name for name in names if not name.endswith("/")]
        self.folders = [name[:-1] for name in names if name.endswith("/")]

    @classmethod
    def of(
        cls,
        source: str | os.PathLike[str],
        options: Options | None = None,
        download: bool | None = None,
    ) -> "Folder | None":
        """None if `source` is no folder. A run stands for the version that `load` would open."""
        store, path = locate(source, options, download)
        place, label = Location(store, store.absolute(path)), without_secrets(source)
        folder = cls.at_place(with_checksums(place), label, probe=True)
        has_weights = folder is not None and any(map(_is_entry, folder.files))
        if not has_weights and not _is_file_name(place) and (version := version_in_run(place)):
            label += "" if folder is None else f"@{os.path.basename(version.path)}"
            return cls.at_place(with_checksums(version), label)
        return folder

    @classmethod
    def at_place(cls, place: Location, label: str = "", probe: bool = False) -> "Folder | None":
        """With `probe`, a folder that cannot be listed is asked for the usual names."""
        store, path = place
        if _is_file_name(place):
            return None  # known with no network
        names = (store := store.cached_listing(path)).names(path)
        if names is None and probe and not store.can_list and _may_be_folder(Location(store, path)):
            paths = [os.path.join(path, name) for name in _USUAL_FILES]
            versions = store.map_concurrent(store.version, paths)
            names = [name for name, x in zip(_USUAL_FILES, versions, strict=True) if x] or None
        return None if names is None else cls(label or path, Location(store, path), names)

    def get(self, name: str) -> Location:
        """One of its files, which is at hand by now."""
        if not (place := self.place.child(name)).exists():
            raise FileNotFoundError(errno.ENOENT, f"No {printable(name)} in", self.label)
        return place

    def paths(self, names: Iterable[str]) -> list[str]:
        return [os.path.join(self.path, name) for name in names]

    def json(self, name: str) -> Any:
        return hf_filenames.read_json(self.place.child(name)) if name in self.files else None

    def read(self, name: str) -> bytes | None:
        return self.get(name).read() if name in self.files else None

    def is_same(self, other: "Folder") -> bool:
        ours, theirs = self.place.store, other.place.store
        if ours.real(self.path) == theirs.real(other.path):
            return True
        version = ours.version(self.path) if ours is theirs else None  # it may be mounted twice
        return version is not None and version == theirs.version(other.path)

    def child(self, name: str) -> "Folder":
        label, at, place = (
            os.path.join(self.label, name),
            os.path.join(self.at, name),
            self.place.child(name),
        )
        return Folder(label, place, place.store.names(place.path) or [], at)

    @cached_property
    def entry(self) -> str | None:
        """The file that `load` opens. A pipeline has none of its own."""
        if published := entry_of(self.place):
            return published
        named = hf_filenames.named_entry(self.json(hf_filenames.CONFIG))
        if named and named.split("/")[0] in [
            *map(hf_filenames.single_name, self.files),
            *self.folders,
        ]:
            return named
        if hf_filenames.PIPELINE in self.files:
            return None
        return hf_filenames.choose_entry(self.files, self.label)

    @cached_property
    def parts(self) -> list["Folder"]:
        """This folder, and those of its parts: of a pipeline, or of a sentence transformer."""
        modules, router = self.json(hf_filenames.MODULES), self.json("router_config.json")
        named = [*_items(self.json(hf_filenames.PIPELINE), dict)]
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
        same = entry and (
            hf_filenames.library_name(entry, variant=True) or hf_filenames.checkpoint_of(entry)
        )
        kinds = {
            name: hf_filenames.library_name(name, variant=True) or hf_filenames.checkpoint_of(name)
            for name in self.files
        }
        if hf_filenames.ADAPTER_FILE in kinds.values() and same not in (
            None,
            hf_filenames.ADAPTER_FILE,
        ):
            # Without its weights, it would stop transformers from loading the model.
            wanted = [name for name in wanted if name != hf_filenames.ADAPTER_CONFIG]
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
            if plain and not _LEFTOVER.fullmatch(name):
                wanted += [f"{name}/{file}" for file in child.files]
            else:
                left.append(f"{name}/")
        return wanted, left

    def copies(self, names: Iterable[str], root: str) -> SideFiles:
        """Those of its files, for the model at `root`. What is in its place already is left."""
        if os.path.join(root, self.at, "") == os.path.join(self.place.store.real(self.path), ""):
            return {}
        return {os.path.join(root, self.at, name): self.get(name) for name in names}


def _items(content: Any, kind: type) -> Any:
    return content if isinstance(content, kind) else kind()


def same_content(one: Location, other: Location) -> bool:
    a, b, step = one.open(), other.open(), 1 << 20
    parts = ((at, min(step, a.size - at)) for at in range(0, a.size, step))
    return a.size == b.size and all(a.read(*part) == b.read(*part) for part in parts)


def keep_existing_docs(files: SideFiles, store: Store) -> SideFiles:
    """`files`, less the readmes and licences that the destination has its own of."""
    there = {
        path: new
        for path, new in files.items()
        if isinstance(new, Location)
        and _PAPER.fullmatch(os.path.basename(path))
        and Location(store, path).exists()
    }
    if own := [path for path, new in there.items() if not same_content(Location(store, path), new)]:
        warn(f"These were kept, though the source has others of their names: {format_list(own)}.")
    return {path: new for path, new in files.items() if path not in there}


def warn_left_out(folder: Folder, names: list[str]) -> None:
    if names:
        warn(
            f"Left out of {printable(folder.label)}, as neither its checkpoint nor a file that "
            f"goes with it: {format_list(names, 50)}. Copy or convert what you need of them."
        )
