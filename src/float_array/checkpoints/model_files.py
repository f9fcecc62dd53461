"""The config and the other files that a save writes, so that they agree with its weights."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from float_array._runtime.caller import warn
from float_array._runtime.text import listed, printable
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints import folders
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.load import load_from
from float_array.checkpoints.side_files import Folder, SideFiles
from float_array.errors import DTypeError, FloatArrayError, FormatError
from float_array.hf import tokenizer
from float_array.hf.agreement import corrected, is_plain, stacks_with_gaps, with_true_quantization
from float_array.hf.config import Config, differing_keys, with_changes, with_entries
from float_array.hf.quantization import (
    MISTRAL_CONFIG,
    QUANTIZATION_FILES,
    settings_in,
    without_settings,
)
from float_array.storage.store import Location


def checked_entries(entries: Mapping[str, Any] | None) -> Config:
    """A copy of what a user passed as `config=`."""
    if entries is None:
        return {}
    if not isinstance(entries, Mapping) or not all(isinstance(key, str) for key in entries):
        raise DTypeError(f"config is a dict of entries to set, not {type(entries).__name__}.")
    return dict(json.loads(_json_bytes(dict(entries))))


def _json_bytes(config: Config) -> bytes:
    try:
        return folders.json_bytes(config)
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
    plan = _Plan(destination, files)
    if destination.name == folders.ADAPTER_FILE:
        own = weights.description.adapter_config
        if plan.is_model and isinstance(own, dict) and not plan.has(folders.ADAPTER_CONFIG):
            plan.write(folders.ADAPTER_CONFIG, own)
        if entries:
            plan.write(folders.CONFIG, with_entries(plan.json(folders.CONFIG) or {}, entries))
    elif plan.is_model or files or entries:
        _write_trained_files(plan, weights)
        _write_config(plan, weights, entries, can_read)
    return plan.files


class _Plan:
    """A folder as it will be after the save."""

    def __init__(self, destination: Destination, files: SideFiles) -> None:
        self.files, self.is_model = dict(files), destination.is_model_folder
        self.place, self.name = Location(destination.store, destination.folder), destination.name
        self._there = Folder.at_place(self.place) if self.is_model else None

    def path(self, name: str) -> str:
        return self.place.child(name).path

    def brings(self, name: str) -> bool:
        return self.path(name) in self.files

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
        return json.loads(content) if isinstance(content, bytes) else folders.read_json(content)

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


def _write_trained_files(plan: _Plan, weights: WeightMap) -> None:
    """An adapter's tokenizer, in place of its base's, and a generation config to match."""
    if not (trained := weights.description.trained_files):
        return
    has_vocabulary = any(map(tokenizer.VOCABULARY_FILE.fullmatch, trained))
    for name in plan.names() if has_vocabulary else ():
        # A processor's template is no part of a tokenizer.
        if tokenizer.TOKENIZER_FILE.fullmatch(name) and name != "chat_template.json":
            plan.remove(name)
    plan.files |= {plan.path(name): content for name, content in trained.items()}
    tokens = tokenizer.special_tokens(plan.read)
    old = plan.json(tokenizer.GENERATION_CONFIG)
    base = plan.json(folders.CONFIG) or weights.description.loaded_config
    if old is None and isinstance(base, dict) and "eos_token_id" in tokens:
        implied = tokenizer.implied_generation_config(base)
        stop = {"eos_token_id": tokens["eos_token_id"]}
        changes = tokenizer.with_special_tokens(implied, stop, generation=True) != implied
        old = implied if changes and "eos_token_id" in implied else None
    if isinstance(old, dict):
        new = tokenizer.with_special_tokens(old, tokens, generation=True)
        plan.write(tokenizer.GENERATION_CONFIG, new)
    if weights.description.config is None and isinstance(base, dict):
        plan.write(folders.CONFIG, tokenizer.with_special_tokens(base, tokens, generation=False))


def _write_config(plan: _Plan, weights: WeightMap, entries: Config, can_read: bool) -> None:
    known = weights.description
    own, loaded = (x if isinstance(x, dict) else None for x in (known.config, known.loaded_config))
    is_asked_for = bool(plan.brings(folders.CONFIG) or entries or (own and own != loaded))
    try:
        found = plan.json(folders.CONFIG, anywhere=bool(entries or (own and plan.is_model)))
    except (FormatError, PermissionError):
        if is_asked_for:
            raise
        return
    if found is None:
        # No config describes a part of a model.
        is_whole = own is not None and plan.is_model and not stacks_with_gaps(own, weights)
        config = (own or {}) if entries or is_whole else None
    elif not isinstance(found, dict):  # it is some other program's
        config = {} if entries else None
    elif own is None:
        config = found
    elif loaded is None or _is_of_another_model(plan, weights, found, own, loaded):
        config = own
    else:
        config = with_changes(found, loaded, own)
    if config is not None:
        config = with_true_quantization(config, weights, entries)
        if is_asked_for or found is None or "model_type" in config:
            config = corrected(config, weights, entries, can_read)
        plan.write(folders.CONFIG, config := with_entries(config, entries))
    _remove_quantization_notes(plan, weights, config or {})


def _remove_quantization_notes(plan: _Plan, weights: WeightMap, config: Config) -> None:
    """From a folder whose weights are plain. vLLM reads these where the config says nothing."""
    notes = [name for name in plan.names() if QUANTIZATION_FILES.fullmatch(name)]
    if not (notes or plan.has(MISTRAL_CONFIG)) or settings_in(config) or not is_plain({}, weights):
        return
    for name in notes:
        # Other programs have recipes too.
        if name.endswith(".json") or b"Modifier" in (plan.read(name) or b""):
            plan.remove(name)
    # One that is there already describes consolidated.safetensors, which may be staying.
    is_ours = plan.brings(MISTRAL_CONFIG) or plan.name.startswith("consolidated")
    with suppress(FormatError):
        if is_ours and isinstance(params := plan.json(MISTRAL_CONFIG), dict):
            plan.write(MISTRAL_CONFIG, without_settings(params))


def _is_of_another_model(
    plan: _Plan, weights: WeightMap, found: Config, own: Config, loaded: Config
) -> bool:
    """Whether the config in the folder describes weights of other shapes, which are being replaced.

    Otherwise the user has put it there for these, and it stays.
    """
    keys = differing_keys(with_changes(found, loaded, own), own)
    if plan.brings(folders.CONFIG) or not keys:
        return False
    try:
        old = load_from(plan.place, mmap=False)
    except (OSError, FloatArrayError):
        return False
    alike = sum(name in old and old[name].shape == x.shape for name, x in weights.items())
    if 2 * alike < len(weights) and not weights.description.former_names:
        return True
    warn(
        f"{printable(os.path.join(plan.place.path, folders.CONFIG))} was kept, though the config "
        f"of these weights differs in {listed(keys, 5)}. To replace it, pass side_files_from=."
    )
    return False
