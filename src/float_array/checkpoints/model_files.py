"""The config and the other files that a save writes, so that they agree with its weights."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from float_array._runtime.messages import format_list, printable, warn
from float_array.checkpoints import hf_filenames
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.load import load_from
from float_array.checkpoints.model_dir import Folder, SideFiles
from float_array.errors import DTypeError, FloatArrayError, FormatError
from float_array.hf import tokenizer
from float_array.hf.config import Config, differing_keys, with_changes, with_entries
from float_array.hf.consistency import (
    corrected,
    gaps_described,
    is_plain,
    stacks_with_gaps,
    with_true_quantization,
)
from float_array.hf.embeddings import TOKEN_EMBEDDING
from float_array.hf.quantization import (
    MISTRAL_CONFIG,
    QUANTIZATION_FILES,
    settings_in,
    without_settings,
)
from float_array.hf.tokenizer import TOKENIZER_FILE
from float_array.sources.file import FileTensor
from float_array.storage.store import Location
from float_array.weights.weight_map import WeightMap


def checked_entries(entries: Mapping[str, Any] | None) -> Config:
    """A copy of what a user passed as `config=`."""
    if entries is None:
        return {}
    if not isinstance(entries, Mapping) or not all(isinstance(key, str) for key in entries):
        raise DTypeError(f"config is a dict of entries to set, not {type(entries).__name__}.")
    return dict(json.loads(_json_bytes(dict(entries))))


def _json_bytes(config: Config) -> bytes:
    try:
        return hf_filenames.json_bytes(config)
    except (TypeError, ValueError) as error:
        raise DTypeError(f"The config cannot be saved as JSON: {error}.") from None


def agreeing_files(
    weights: WeightMap,
    destination: Destination,
    files: SideFiles,
    entries: Config,
    can_read: bool = True,
) -> SideFiles:
    """`files`, changed to agree with the weights. `entries` are the user's for the config."""
    folder = _PlannedFolder(destination, files)
    if destination.name == hf_filenames.ADAPTER_FILE:
        own = weights.description.adapter_config
        if (
            folder.is_model
            and isinstance(own, dict)
            and not folder.has(hf_filenames.ADAPTER_CONFIG)
        ):
            folder.write(hf_filenames.ADAPTER_CONFIG, own)
        if entries:
            folder.write(
                hf_filenames.CONFIG, with_entries(folder.json(hf_filenames.CONFIG) or {}, entries)
            )
    elif folder.is_model or files or entries:
        _write_trained_files(folder, weights)
        _write_config(folder, weights, entries, can_read)
    return folder.files


class _PlannedFolder:
    """A folder as it will be after the save."""

    def __init__(self, destination: Destination, files: SideFiles) -> None:
        self.files, self.is_model = dict(files), destination.is_model_folder
        self.place, self.name = Location(destination.store, destination.folder), destination.name
        self._there = Folder.at_place(self.place) if self.is_model else None

    def path(self, name: str) -> str:
        return self.place.child(name).path

    def brings(self, name: str) -> bool:
        return self.path(name) in self.files

    def source_of(self, name: str) -> str | None:
        """The folder that a file is copied from, or is in already."""
        place = self.files.get(self.path(name), self.place.child(name))
        return (
            place.store.real(os.path.dirname(place.path)) if isinstance(place, Location) else None
        )

    @property
    def had_model(self) -> bool:
        there = self._there.files if self._there else []
        return hf_filenames.CONFIG in there and any(map(hf_filenames.library_name, there))

    def has(self, name: str) -> bool:
        return name in self.names()

    def names(self) -> list[str]:
        start = self.path("")
        new = [path.removeprefix(start) for path in self.files if path.startswith(start)]
        names = {*new, *(self._there.files if self._there else ())}
        return sorted(name for name in names if self.files.get(self.path(name), b"") is not None)

    def read(self, name: str) -> bytes | None:
        content = (
            self.files.get(self.path(name), self.place.child(name)) if self.has(name) else None
        )
        return content.read() if isinstance(content, Location) else content

    def json(self, name: str, anywhere: bool = False) -> Any:
        """With `anywhere`, also a file that no listing has shown."""
        content = self.files.get(self.path(name), self.place.child(name))
        if content is None or not (anywhere or self.has(name)):
            return None
        return (
            json.loads(content) if isinstance(content, bytes) else hf_filenames.read_json(content)
        )

    def write(self, name: str, content: Config) -> None:
        """A file that needs no change keeps its bytes."""
        with suppress(FormatError, PermissionError):
            if content == self.json(name):
                return
        self.files[self.path(name)] = _json_bytes(content)

    def remove(self, name: str) -> None:
        self.files.pop(self.path(name), None)
        if self._there and name in self._there.files:
            self.files[self.path(name)] = None


def _write_trained_files(folder: _PlannedFolder, weights: WeightMap) -> None:
    """An adapter's tokenizer, in place of its base's, and a generation config to match."""
    if not (trained := weights.description.trained_files):
        return
    # A processor's template is no part of a tokenizer.
    old = [x for x in folder.names() if TOKENIZER_FILE.fullmatch(x) and x != "chat_template.json"]
    if not old or _is_tokenizer_replaced(folder, weights, old):
        for name in old if any(map(tokenizer.VOCABULARY_FILE.fullmatch, trained)) else ():
            if folder.brings(name) or folder.source_of(name) == weights._provenance.folder:
                folder.remove(name)
        folder.files |= {folder.path(name): content for name, content in trained.items()}
    tokens = tokenizer.special_tokens(folder.read)
    generation = folder.json(tokenizer.GENERATION_CONFIG)
    base = folder.json(hf_filenames.CONFIG) or weights.description.loaded_config
    if generation is None and isinstance(base, dict):
        generation = tokenizer.generation_config_for(base, tokens)
    if isinstance(generation, dict):
        generation = tokenizer.with_special_tokens(generation, tokens, generation=True)
        folder.write(tokenizer.GENERATION_CONFIG, generation)
    if weights.description.config is None and isinstance(base, dict):  # or the fold has done this
        folder.write(
            hf_filenames.CONFIG, tokenizer.with_special_tokens(base, tokens, generation=False)
        )


def _is_tokenizer_replaced(folder: _PlannedFolder, weights: WeightMap, names: list[str]) -> bool:
    """The base's own is. So is a copy that lacks trained tokens, but never a user's own files."""
    copied, base = [name for name in names if folder.brings(name)], weights._provenance.folder
    if folder.source_of((copied or names)[0]) == base or (copied and base is None):
        return True
    if tokenizer.has_tokens_of(folder.read, weights.description.trained_files.get):
        return False
    if not copied:
        warn(
            f"The tokenizer in {printable(folder.place.path)} was kept, though its tokens are not "
            "those that the adapter was trained with. To replace it, pass the base as "
            "side_files_from=, or remove it."
        )
    return bool(copied)


def _write_config(
    folder: _PlannedFolder, weights: WeightMap, entries: Config, can_read: bool
) -> None:
    known = weights.description
    is_changed = isinstance(known.config, dict) and known.config != known.loaded_config
    is_asked_for = bool(folder.brings(hf_filenames.CONFIG) or entries or is_changed)
    try:
        is_needed = bool(entries or (known.config and folder.is_model))
        found = folder.json(hf_filenames.CONFIG, anywhere=is_needed)
    except (FormatError, PermissionError):
        if is_asked_for:
            raise
        return
    if isinstance(found, dict) and not (folder.is_model or folder.brings(hf_filenames.CONFIG)):
        folder.write(hf_filenames.CONFIG, with_entries(found, entries))  # it describes another file
        return
    config = _chosen_config(folder, weights, found, bool(entries))
    if config is not None:
        if known.loaded_config is None and _comes_with_tensors(folder, weights):
            weights = weights.copy()
            weights.description = known._replace(loaded_config=found)
        config = with_true_quantization(config, weights, entries)
        if is_asked_for or found is None or "model_type" in config:  # or it is another program's
            config = corrected(config, weights, entries, can_read)
        folder.write(hf_filenames.CONFIG, config := with_entries(config, entries))
    _correct_other_configs(folder, weights, config or {})


def _chosen_config(
    folder: _PlannedFolder, weights: WeightMap, found: Any, has_entries: bool
) -> Config | None:
    """The config to correct and write: the one that is `found` in the folder, or the map's own."""
    known = weights.description
    own, loaded = (x if isinstance(x, dict) else None for x in (known.config, known.loaded_config))
    if isinstance(found, dict) and own is not None:
        if loaded is None:  # the user has set it
            return own
        changed = with_changes(found, loaded, own)
        return own if _is_of_another_model(folder, weights, changed, own) else changed
    if isinstance(found, dict):
        return found
    if has_entries:
        return own or {}
    if own is None or found is not None or not folder.is_model:
        return None
    if stacks := stacks_with_gaps(own, weights):
        if any(map(TOKEN_EMBEDDING.search, weights)):  # so it seems to be meant as a whole model
            warn(f"No config.json was saved. {gaps_described(stacks[0])}")
        return None
    return own


def _is_of_another_model(
    folder: _PlannedFolder, weights: WeightMap, found: Config, own: Config
) -> bool:
    """Whether the config at the destination describes other tensors, which this save replaces.

    Otherwise the user may have put it there for these, so it stays.
    """
    keys = differing_keys(found, own)
    is_port = "model_type" in keys and weights.description.former_names
    if folder.brings(hf_filenames.CONFIG) or not keys or is_port:
        return False
    try:
        old = load_from(folder.place, mmap=False)
    except (OSError, FloatArrayError):
        return False
    if {n: x.shape for n, x in old.items()} != {n: x.shape for n, x in weights.items()}:
        return True
    warn(
        f"{printable(folder.path(hf_filenames.CONFIG))} was kept, though the "
        "config of these weights "
        f"differs in {format_list(keys, 5)}. To replace it, pass side_files_from= or config=."
    )
    return False


def _comes_with_tensors(folder: _PlannedFolder, weights: WeightMap) -> bool:
    """Whether the config is copied from the folder that the tensors of a plain dict lie in."""
    sources = (array._fa_source for array in weights.values())
    paths = {source.file.path for source in sources if isinstance(source, FileTensor)}
    homes = {os.path.realpath(os.path.dirname(path)) for path in paths}
    return folder.brings(hf_filenames.CONFIG) and folder.source_of(hf_filenames.CONFIG) in homes


def _correct_other_configs(folder: _PlannedFolder, weights: WeightMap, config: Config) -> None:
    """Mistral's own, and the files of quantization that vLLM reads if config.json has none."""
    names = [name for name in folder.names() if QUANTIZATION_FILES.fullmatch(name)]
    names = [name for name in names if folder.brings(name) or folder.had_model]
    # One that is there already describes consolidated.safetensors, which may be staying.
    has_params = folder.brings(MISTRAL_CONFIG) or folder.name.startswith("consolidated")
    if not (names or has_params):
        return
    is_unquantized = not settings_in(config) and is_plain({}, weights)
    for name in names if is_unquantized else ():
        # Other programs have recipes too.
        if name.endswith(".json") or b"Modifier" in (folder.read(name) or b""):
            folder.remove(name)
    with suppress(FormatError):
        if has_params and isinstance(params := folder.json(MISTRAL_CONFIG), dict):
            if "n_layers" in params and not stacks_with_gaps(params, weights):
                params = corrected(params, weights, (), can_read=False)
            folder.write(MISTRAL_CONFIG, without_settings(params) if is_unquantized else params)
