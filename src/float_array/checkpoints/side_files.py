"""The side files that a save writes next to the weights: config, tokenizer, licence and so on.

`plan_side_files` decides which files to copy and what to call the weights file.
`correct_side_files` changes the configs so that they describe the weights that are saved.
`stage_side_files` and `remove_stale` carry out the plan.
"""

import errno
import json
import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from float_array._runtime.messages import format_list, printable, warn
from float_array.checkpoints import filenames
from float_array.checkpoints.destination import Destination, refuse_published
from float_array.checkpoints.filenames import ADAPTER_CONFIG, CONFIG, WEIGHTS_KEY, read_json
from float_array.checkpoints.load import load_from
from float_array.checkpoints.model_folder import (
    ModelFolder,
    SideFiles,
    keep_existing_docs,
    warn_not_copied,
)
from float_array.errors import DTypeError, FloatArrayError, FormatError
from float_array.hf import tokenizer
from float_array.hf.config import Config, differing_keys, with_changes, with_entries
from float_array.hf.consistency import (
    correct_quantization,
    corrected_config,
    describe_gaps,
    is_unquantized,
    stacks_with_gaps,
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
from float_array.storage.file import MemoryFile
from float_array.storage.local_store import LOCAL
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import Location, Store, Transaction, name_inside
from float_array.storage.writable import CopyWriter
from float_array.weights.weight_map import WeightMap


def plan_side_files(
    destination: Destination, source: str | os.PathLike[str] | None
) -> tuple[Destination, SideFiles]:
    """Choose the name of the weights file, and plan to copy the side files of the model `source`.

    In a model folder, the weights get the name that the model's library looks for. Returns the
    destination with that name, and the planned side files.
    """
    files: SideFiles = {}
    name = None
    if source is not None:
        files, name = side_files_of(source, destination)
        files = keep_existing_docs(files, destination.store)
        refuse_published(destination, files)
    if not destination.is_model_folder:
        return destination, files
    existing = ModelFolder.from_location(destination.folder_location)
    with suppress(FormatError, PermissionError):  # raised later if the config is needed
        name = name or (weights_name(existing) if existing else None)
    name = name or destination.name
    if existing and name != destination.name:  # `load` would prefer the old files to the new
        old = [x for x in existing.files if filenames.checkpoint_of(x) == destination.name]
        files |= dict.fromkeys(existing.paths(old))
    return destination._replace(name=name), files


def side_files_of(
    source: str | os.PathLike[str], destination: Destination
) -> tuple[SideFiles, str | None]:
    """Return the side files to copy from the model `source`, and the name for the weights file."""
    if not destination.folder:
        raise FormatError("Side files cannot go into a file object. Save to a folder.")
    files: SideFiles = {}
    # The options of one kind of store mean nothing to another.
    paths = os.fspath(source), destination.folder
    schemes = {path.partition("://")[0] for path in paths if "://" in path}
    model = ModelFolder.of(source, destination.options if len(schemes) == 1 else None)
    if model is None:
        code = errno.ENOTDIR if os.path.isfile(source) else errno.ENOENT
        raise OSError(code, "side_files_from must be a model folder", without_secrets(source))
    skipped = []
    for part in model.parts:
        wanted, others = part.classify_files(_entry_if_clear(part) if part is model else None)
        if part is not model and filenames.PIPELINE not in model.files:
            wanted, others = part.files, []  # a small module, such as a head, is copied whole
        files |= part.copies(wanted, destination.folder)
        skipped += [posixpath.join(part.subdir, name) for name in others]
    warn_not_copied(model, skipped)
    return files, weights_name(model)


def _entry_if_clear(folder: ModelFolder) -> str | None:
    with suppress(FormatError):  # the source's weights are not copied, so they may be incomplete
        return folder.entry
    return None


def weights_name(folder: ModelFolder) -> str | None:
    """Return the safetensors file name that the library of the model in `folder` looks for.

    Returns None if the folder's files do not show which library that is.
    """
    entry = _entry_if_clear(folder) or ""
    entry = "" if entry.endswith(".delta") else entry  # a delta's name identifies no library
    if entry.endswith(".safetensors") and filenames.named_entry(folder.json(CONFIG)):
        return os.path.basename(entry)
    if entry:
        return filenames.library_name(entry) or filenames.MODEL_FILE
    if filenames.ADAPTER_CONFIG in folder.files:
        return filenames.ADAPTER_FILE
    config = folder.json(CONFIG)
    diffusers = isinstance(config, dict) and "_diffusers_version" in config
    return filenames.DIFFUSERS_FILE if diffusers and "model_type" not in config else None


def stage_side_files(stack: ExitStack, store: Store, files: SideFiles) -> Callable[[], None]:
    """Write the side files where no reader sees them, and return a function that commits them."""
    staged: dict[str, tuple[Transaction, list[str]]] = {}
    for path, content in files.items():
        folder, name = os.path.split(path)
        if content is None:
            continue
        if folder not in staged:
            store.target(path)
            staged[folder] = stack.enter_context(store.transaction(folder)), []
        transaction, names = staged[folder]
        file = MemoryFile(content) if isinstance(content, bytes) else content.open()
        transaction.write(name, CopyWriter(file))
        names.append(name)

    def publish() -> None:
        for transaction, names in staged.values():
            transaction.publish(*names)

    return publish


def remove_stale(store: Store, files: SideFiles) -> None:
    """Delete the old files that a save makes obsolete: the paths that map to None in `files`."""
    # Remove an index before its shards, so that no reader finds an index with missing shards.
    for path in sorted(files, key=lambda path: not path.endswith(".json")):
        if files[path] is None:
            store.remove(path)


def checked_config_entries(entries: Mapping[str, Any] | None) -> Config:
    """Validate the `config=` argument of `save`, and return a deep copy of it."""
    if entries is None:
        return {}
    if not isinstance(entries, Mapping) or not all(isinstance(key, str) for key in entries):
        raise DTypeError(f"config is a dict of entries to set, not {type(entries).__name__}.")
    return dict(json.loads(_json_bytes(dict(entries))))


def _json_bytes(config: Config) -> bytes:
    try:
        return json.dumps(config, indent=2).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise DTypeError(f"The config cannot be saved as JSON: {error}.") from None


def correct_side_files(
    weights: WeightMap,
    destination: Destination,
    files: SideFiles,
    entries: Config,
    can_read: bool,
    entry: str | None = None,
) -> SideFiles:
    """Return a save's planned side `files`, with the configs corrected to match `weights`.

    `entries` are the config entries that the user wants set. If `can_read` is false, the
    corrections use only names, shapes and dtypes, and read no tensor values. `entry` is the name of
    the saved weights file or shard index, which updates a config's "transformers_weights".
    """
    folder = _PlannedFolder(destination, files)
    if destination.name == filenames.ADAPTER_FILE:
        own = weights.description.adapter_config
        if folder.is_model and isinstance(own, dict) and not folder.has(ADAPTER_CONFIG):
            folder.write(ADAPTER_CONFIG, own)
        if entries:
            folder.write(CONFIG, with_entries(folder.json(CONFIG) or {}, entries))
    elif folder.is_model or files or entries:
        _write_trained_files(folder, weights)
        _write_config(folder, weights, entries, can_read)
    if folder.is_model and entry is not None:
        with suppress(FormatError, PermissionError):
            config = folder.json(CONFIG, even_if_unlisted=True)
            if isinstance(config, dict) and config.get(WEIGHTS_KEY) not in (None, entry):
                folder.write(CONFIG, config | {WEIGHTS_KEY: entry})
    return folder.files


class _PlannedFolder:
    """A view of a folder as it will be after a save: its current files plus the planned changes."""

    def __init__(self, destination: Destination, files: SideFiles) -> None:
        self.files, self.is_model = dict(files), destination.is_model_folder
        self.location, self.name = destination.folder_location, destination.name
        listing = ModelFolder.from_location(self.location) if self.is_model else None
        self._existing = listing.files if listing else []

    def path(self, name: str) -> str:
        return self.location.child(name).path

    def _content(self, name: str) -> Location | bytes | None:
        return self.files.get(self.path(name), self.location.child(name))

    def is_planned(self, name: str) -> bool:
        """Return whether the save copies, writes or removes the file `name`."""
        return self.path(name) in self.files

    def source_of(self, name: str) -> str | None:
        """Return the folder that the file `name` is copied from, or is already in.

        Returns None if the save generates or removes the file.
        """
        file = self._content(name)
        return file.store.real(os.path.dirname(file.path)) if isinstance(file, Location) else None

    @property
    def had_model(self) -> bool:
        """Whether the folder held a config and weights before the save."""
        return CONFIG in self._existing and any(map(filenames.library_name, self._existing))

    def has(self, name: str) -> bool:
        return name in self.names()

    def names(self) -> list[str]:
        start = self.path("")
        new = [name_inside(start, path) for path in self.files if path.startswith(start)]
        names = {*new, *self._existing}
        return sorted(name for name in names if self.files.get(self.path(name), b"") is not None)

    def read(self, name: str) -> bytes | None:
        content = self._content(name) if self.has(name) else None
        return content.read() if isinstance(content, Location) else content

    def json(self, name: str, even_if_unlisted: bool = False) -> Any:
        """Return the parsed content that the JSON file `name` will have, or None if absent."""
        content = self._content(name)
        if content is None or not (even_if_unlisted or self.has(name)):
            return None
        return json.loads(content) if isinstance(content, bytes) else read_json(content)

    def write(self, name: str, content: Config) -> None:
        """Plan to write `content` as JSON, unless the file already has the same content."""
        with suppress(FormatError, PermissionError):
            if content == self.json(name):
                return
        self.files[self.path(name)] = _json_bytes(content)

    def remove(self, name: str) -> None:
        self.files.pop(self.path(name), None)
        if name in self._existing:
            self.files[self.path(name)] = None


def _write_trained_files(folder: _PlannedFolder, weights: WeightMap) -> None:
    """Plan to replace the base model's tokenizer by the one that a LoRA adapter was trained with.

    This does nothing unless `weights` has such an adapter merged in. The special tokens in the
    generation config and the model config are updated to match.
    """
    if not (trained := weights.description.trained_files):
        return
    # chat_template.json belongs to a processor, not to the tokenizer.
    old = [x for x in folder.names() if TOKENIZER_FILE.fullmatch(x) and x != "chat_template.json"]
    if not old or _is_tokenizer_replaced(folder, weights, old):
        for name in old if any(map(tokenizer.VOCABULARY_FILE.fullmatch, trained)) else ():
            if folder.is_planned(name) or folder.source_of(name) == weights._provenance.folder:
                folder.remove(name)
        folder.files |= {folder.path(name): content for name, content in trained.items()}
    tokens = tokenizer.special_tokens(folder.read)
    generation = folder.json(tokenizer.GENERATION_CONFIG)
    base = folder.json(CONFIG) or weights.description.loaded_config
    if generation is None and isinstance(base, dict):
        generation = tokenizer.generation_config_for(base, tokens)
    if isinstance(generation, dict):
        generation = tokenizer.with_special_tokens(generation, tokens, generation=True)
        folder.write(tokenizer.GENERATION_CONFIG, generation)
    # If the map has a config, applying the adapter has already updated its special tokens.
    if weights.description.config is None and isinstance(base, dict):
        folder.write(CONFIG, tokenizer.with_special_tokens(base, tokens, generation=False))


def _is_tokenizer_replaced(folder: _PlannedFolder, weights: WeightMap, names: list[str]) -> bool:
    """Return whether a merged LoRA adapter's tokenizer should replace the files `names`.

    The base model's tokenizer is replaced. So is a tokenizer that this save copies from another
    model, if it lacks the adapter's tokens. One that the user put at the destination never is.
    """
    copied, base = [name for name in names if folder.is_planned(name)], weights._provenance.folder
    if folder.source_of((copied or names)[0]) == base or (copied and base is None):
        return True
    if tokenizer.has_tokens_of(folder.read, weights.description.trained_files.get):
        return False
    if not copied:
        warn(
            f"The tokenizer in {printable(folder.location.path)} was kept, though its tokens are "
            "not those that the adapter was trained with. To replace it, pass the base as "
            "side_files_from=, or remove it."
        )
    return bool(copied)


def _write_config(
    folder: _PlannedFolder, weights: WeightMap, entries: Config, can_read: bool
) -> None:
    """Add config.json to a save's planned files, corrected to match the tensors in `weights`.

    The user's config `entries` are set last. No tensor values are read unless `can_read` is true.
    """
    own, loaded = weights.description.config, weights.description.loaded_config
    is_changed = isinstance(own, dict) and own != loaded
    is_requested = bool(folder.is_planned(CONFIG) or entries or is_changed)
    try:
        is_needed = bool(entries or (own and folder.is_model))
        found = folder.json(CONFIG, even_if_unlisted=is_needed)
    except (FormatError, PermissionError):
        if is_requested:
            raise
        return
    if isinstance(found, dict) and not (folder.is_model or folder.is_planned(CONFIG)):
        folder.write(CONFIG, with_entries(found, entries))  # it describes another weights file
        return
    config = _chosen_config(folder, weights, found, bool(entries))
    if config is not None:
        if loaded is None and _is_from_tensors_folder(folder, weights):
            weights = weights.copy()
            weights.description = weights.description._replace(loaded_config=found)
        config = correct_quantization(config, weights, entries)
        # An existing config.json without "model_type" may belong to another program.
        if is_requested or found is None or "model_type" in config:
            config = corrected_config(config, weights, entries, can_read)
        folder.write(CONFIG, config := with_entries(config, entries))
    if folder.is_model and not settings_in(config):
        _write_quantization_file(folder, weights)
    _correct_other_configs(folder, weights, config or {})


def _write_quantization_file(folder: _PlannedFolder, weights: WeightMap) -> None:
    """Plan to write the side file that has a model's quantization settings, unless it is copied."""
    name, content = weights.description.quantization_file or ("", None)
    # An existing params.json also describes the architecture, so it is never replaced.
    is_there = folder.has(name) if name == MISTRAL_CONFIG else folder.is_planned(name)
    if isinstance(content, dict) and not is_there and not is_unquantized({}, weights):
        folder.write(name, content)


def _chosen_config(
    folder: _PlannedFolder, weights: WeightMap, found: Any, has_entries: bool
) -> Config | None:
    """Choose the config.json to save: the weight map's own, or the one `found` in the folder.

    Returns None if no config should be written.
    """
    own, loaded = weights.description.config, weights.description.loaded_config
    if not isinstance(own, dict):
        return found if isinstance(found, dict) else {} if has_entries else None
    if isinstance(found, dict) and isinstance(loaded, dict):
        changed = with_changes(found, loaded, own)
        return own if _is_of_another_model(folder, weights, changed, own) else changed
    if isinstance(found, dict) and [*own] == ["quantization_config"]:
        return without_settings(found) | own  # the model had no config when it was quantized
    if isinstance(found, dict) or has_entries:  # the user has set the config, or asks for one
        return own
    if found is not None or not folder.is_model:
        return None
    if stacks := stacks_with_gaps(own, weights):
        if any(map(TOKEN_EMBEDDING.search, weights)):  # so it is probably meant to be a whole model
            warn(f"No config.json was saved. {describe_gaps(stacks[0])}")
        return None
    return own


def _is_of_another_model(
    folder: _PlannedFolder, weights: WeightMap, found: Config, own: Config
) -> bool:
    """Return whether the config `found` at a save's destination belongs to a different, old model.

    If so, the weight map's config `own` replaces it. If not, the user may have put it there for the
    new weights, so it is not overwritten.
    """
    keys = differing_keys(found, own)
    is_converted = "model_type" in keys and weights.description.former_names
    if folder.is_planned(CONFIG) or not keys or is_converted:
        return False
    try:
        old = load_from(folder.location, mmap=False)
    except (OSError, FloatArrayError):
        return False
    if {n: x.shape for n, x in old.items()} != {n: x.shape for n, x in weights.items()}:
        return True
    warn(
        f"{printable(folder.path(CONFIG))} was kept, though the config of these weights "
        f"differs in {format_list(keys, 5)}. To replace it, pass side_files_from= or config=."
    )
    return False


def _is_from_tensors_folder(folder: _PlannedFolder, weights: WeightMap) -> bool:
    """Return whether config.json is copied from a folder that the tensors were loaded from.

    This identifies the original config when the tensors are passed as a plain dict.
    """
    sources = (array._fa_source for array in weights.values())
    paths = {source.file.path for source in sources if isinstance(source, FileTensor)}
    folders = {LOCAL.real(os.path.dirname(path)) for path in paths}
    return folder.is_planned(CONFIG) and folder.source_of(CONFIG) in folders


def _correct_other_configs(folder: _PlannedFolder, weights: WeightMap, config: Config) -> None:
    """Correct Mistral's params.json, and drop quantization files that no longer fit the weights.

    That is so if the weights are unquantized, or if `quantize` has given them a new scheme. vLLM
    reads those quantization files when config.json has no quantization settings.
    """
    names = [name for name in folder.names() if QUANTIZATION_FILES.fullmatch(name)]
    names = [name for name in names if folder.is_planned(name) or folder.had_model]
    # An existing params.json describes consolidated.safetensors, which this save may not replace.
    has_params = folder.is_planned(MISTRAL_CONFIG) or folder.name.startswith("consolidated")
    if not (names or has_params):
        return
    drops_quantization = not settings_in(config) and is_unquantized({}, weights)
    if (own := settings_in(weights.description.config)).get("quant_method") == "compressed-tensors":
        loaded = settings_in(weights.description.loaded_config)
        drops_quantization |= own.get("config_groups") != loaded.get("config_groups")
    for name in names if drops_quantization else ():
        # A recipe.yaml is removed only if llm-compressor wrote it. Other programs use that name.
        if name.endswith(".json") or b"Modifier" in (folder.read(name) or b""):
            folder.remove(name)
    with suppress(FormatError):
        if has_params and isinstance(params := folder.json(MISTRAL_CONFIG), dict):
            if "n_layers" in params and not stacks_with_gaps(params, weights):
                params = corrected_config(params, weights, (), can_read=False)
            folder.write(MISTRAL_CONFIG, without_settings(params) if drops_quantization else params)
