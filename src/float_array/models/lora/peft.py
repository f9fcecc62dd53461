"""Opens a PEFT adapter, checks its config, and sorts its tensors by their role."""

import os
import re
from math import isfinite, sqrt
from typing import Any

from float_array._runtime.messages import format_list, printable, quoted, warn
from float_array.arrays.base import BaseFloatArray
from float_array.checkpoints.filenames import ADAPTER_CONFIG, ADAPTER_FILE, library_name
from float_array.checkpoints.load import load, load_from, verified
from float_array.checkpoints.model_folder import ModelFolder
from float_array.errors import DTypeError, FormatError
from float_array.hf import tokenizer
from float_array.hf.tokenizer import PROCESSOR_FILE, TOKENIZER_CONFIG, TOKENIZER_FILE
from float_array.storage.remote.obstore_client import without_secrets
from float_array.weights.description import format_skipped
from float_array.weights.weight_map import WeightMap, as_weights

# The options that this package handles, and those that do not affect a trained model.
_KNOWN_OPTIONS = re.compile(
    r"r|lora_(alpha|bias|dropout)|use_(rslora|dora)|(rank|alpha|layers)_pattern|fan_in_fan_out"
    r"|modules_to_save|ensure_weight_tying|init_lora_weights|bias|(target|exclude)_modules"
    r"|target_parameters"
    r"|(target_)?modules_to_tie|layers_to_transform|peft_(type|version)|task_type|auto_mapping"
    r"|base_model_name_or_path|revision|inference_mode|merge_weights|megatron_core"
    r"|trainable_token_indices|qalora_group_size|(velora|runtime|loftq|eva|corda|astra|lora_ga)_config"
)
# Options with which an adapter cannot be merged, and the reason for each.
_UNSUPPORTED_OPTIONS = {
    "alora_invocation_tokens": "it acts only after certain tokens, which no weights can express",
    "layer_replication": "it repeats layers of its base",
    "use_qalora": "it pools its inputs by the groups of a quantized base",
    "use_bdlora": "its factors are block-diagonal",
    "arrow_config": "it routes among several adapters",
    "kasa_config": "it was trained on a base that PEFT had truncated",
    "monteclora_config": "it samples its factors",
    "megatron_config": "its layers are split among Megatron's ranks",
}
# The values of `init_lora_weights` with which PEFT does not modify the base model.
_BASE_PRESERVING_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")

_LORA_TENSOR = re.compile(
    r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)"
)
_WRAPPER = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|token_adapter)\.")
_NESTED = re.compile(r"(\.base_layer)+(?=\.lora_[AB]\.weight$)")
_VERSION = re.compile(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(.*)")
_TOKENS_SUFFIX = ".trainable_tokens_delta"
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")


class Adapter:
    """A PEFT LoRA adapter, checked as far as is possible without its base model.

    Tensor and module names are those of the trained model, without PEFT's wrappers.

    Attributes:
        label: How error messages refer to the adapter.
        folder: The adapter's folder, if it was opened from one.
        config: The content of adapter_config.json.
        layers: The LoRA tensors of each module, by keys such as "A.weight". PEFT wraps a module
            once for each of its `target_parameters`, and the name of each inner wrapper has one
            more ".base_layer" at its end.
        tensors: Whole tensors that replace those of the base model.
        tokens: For each embedding module, the trained rows that replace some of its rows.
    """

    def __init__(self, source: Any, config: Any = None) -> None:
        self.label = "The adapter"
        self.folder: ModelFolder | None = None
        if isinstance(source, str | os.PathLike):
            self.label += f" {printable(without_secrets(source))}"
            self.folder = ModelFolder.of(source)
            source = _load_adapter(source, self.folder)
        weights = as_weights(source).snapshot()
        self.config = weights.description.adapter_config if config is None else config
        self._check_config()
        if skipped := weights.description.skipped:
            raise FormatError(f"{self.label} is incomplete: it lacks {format_skipped(skipped)}.")
        self._ranks, self._alphas = map(self._patterns, ("rank_pattern", "alpha_pattern"))
        self._copied = {*map(str, self.config.get("modules_to_save") or ())}
        self._parameters = self._target_parameters()
        self.layers: dict[str, dict[str, BaseFloatArray]] = {}
        self.tensors: dict[str, BaseFloatArray] = {}
        self.tokens: dict[str, BaseFloatArray] = {}
        for key, array in weights.items():
            name = _WRAPPER.sub("", key)
            if name.endswith(_TOKENS_SUFFIX):
                self.tokens[name.removesuffix(_TOKENS_SUFFIX)] = array
            elif found := _LORA_TENSOR.fullmatch(name):
                nested = _NESTED.search(key) if self._parameters else None
                layer = found[1] + (nested[0] if nested else "")
                self.layers.setdefault(layer, {})[found[2]] = array
            elif not (_COPY.search(key) and _COPY.sub(".", key) in weights):
                self.tensors[name] = array
        if not self.layers:
            raise FormatError(
                f"{self.label} has no factors named as PEFT names them (lora_A.weight and "
                f"lora_B.weight) among {format_list(weights, 3) or 'no tensors'}. "
                "Save it with PEFT's save_pretrained()."
            )

    def scaling(self, module: str, rank: int) -> float:
        """Return a module's LoRA scaling: alpha / rank, or alpha / sqrt(rank) for rsLoRA."""
        wanted = self._ranks.get(module, self.config.get("r", 8))
        alpha = self._alphas.get(module, self.config.get("lora_alpha", 8))
        if wanted != rank or not rank or type(alpha) not in (int, float) or not isfinite(alpha):
            raise FormatError(
                f"{self.label} has factors of rank {rank} for {quoted(module)}, but its config "
                f"gives rank {quoted(wanted)} and alpha {quoted(alpha)}. Use the config that was "
                "saved with it."
            )
        return float(alpha / (sqrt(rank) if self.config.get("use_rslora") else rank))

    def possible_parameters(self, layer: str) -> list[str]:
        """Return the full names that `target_parameters` would match in the module of `layer`.

        A target may be a bare name such as "down_proj", so the parameters need not exist.
        """
        module = layer.replace(".base_layer", "")
        endings = ["", *(f"{module[start:]}." for start in _part_starts(module))]
        found = (name for ending in endings for name in self._parameters.get(ending, ()))
        return [f"{module}.{name}" for name in dict.fromkeys(found)]

    def peft_version(self) -> tuple[int, ...] | None:
        """Return the release of PEFT that made the adapter, or None if that is not certain.

        Releases before 0.18 do not record their version. Neither does a config that a user wrote,
        which lacks the `peft_type` that PEFT always saves. A development build from before 0.19.2
        may or may not have the changes of the next release.
        """
        if (text := self.config.get("peft_version")) is None:
            return (0, 17, 0) if "peft_type" in self.config else None
        if not (found := _VERSION.fullmatch(str(text))):
            return None
        version = tuple(map(int, found.groups()[:3]))
        return None if found[4] and (0, 18, 0) <= version <= (0, 19, 1) else version

    def doubles_attention_output(self) -> bool:
        """Return whether PEFT added the update of a `MultiheadAttention`'s `out_proj` twice.

        Releases before 0.22 did. Development builds since 0.21.1 do not.
        """
        if not (found := _VERSION.fullmatch(str(self.config.get("peft_version")))):
            return self.peft_version() is not None
        fixed_in = (0, 21, 1) if "dev" in found[4] else (0, 22, 0)
        return tuple(map(int, found.groups()[:3])) < fixed_in

    def trains_a_copy(self, name: str) -> bool:
        """Return whether a tensor is in `modules_to_save`, so that PEFT trained an untied copy."""
        modules = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        return any(x[offset:] in self._copied for x in modules for offset in range(len(x) + 1))

    def token_indices(self, module: str) -> list[int]:
        """Return the token id of each embedding row that the adapter trained for `module`."""
        given = self.config.get("trainable_token_indices")
        if isinstance(given, dict):  # a tied module that is not listed uses another's rows
            named = [rows for key, rows in given.items() if module.endswith(key)]
            given = (named or [*given.values()] or [None])[0]
        fits = isinstance(given, list) and len(given) == self.tokens[module].shape[0]
        if not fits or not all(type(index) is int for index in given):
            raise FormatError(
                f"{self.label} has trained tokens for {quoted(module)}, but its config's "
                "trainable_token_indices do not list them. Use the config that was saved with it."
            )
        return list(given)

    def trained_files(self) -> dict[str, bytes]:
        """Return the contents of the adapter's tokenizer, processor and generation config files."""
        if self.folder is None:
            return {}
        names = self.folder.classify_files(None)[0]
        patterns = [PROCESSOR_FILE, *[TOKENIZER_FILE] * (TOKENIZER_CONFIG in names)]
        return {
            name: self.folder.get(name).read()
            for name in names
            if name == tokenizer.GENERATION_CONFIG or any(p.fullmatch(name) for p in patterns)
        }

    def warn_of_unknown_options(self) -> None:
        """Warn about options in adapter_config.json that float-array does not know, and ignores.

        Call this only after every tensor has been matched to the base model. That shows that the
        adapter is ordinary LoRA, so the options are safe to ignore.
        """
        given = [key for key, value in self.config.items() if value]
        if keys := [key for key in given if not _KNOWN_OPTIONS.fullmatch(str(key))]:
            warn(
                f"{self.label} sets {format_list(keys)}, which is not a known option of PEFT's "
                "LoRA. It is ignored, as PEFT would ignore it."
            )

    def _check_config(self) -> None:
        config = self.config
        if isinstance(config, FormatError):
            raise FormatError(*config.args)
        if config is None:
            raise FormatError(
                f"{self.label} has no {ADAPTER_CONFIG} that can be read, so its alpha is not "
                "known. Name a folder that PEFT saved, or pass that file's content as config=."
            )
        if not isinstance(config, dict):
            raise DTypeError(f"An adapter's config must be a dict, not {type(config).__name__}.")
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise self.refusal(f"it is of the type {quoted(kind)}, not LoRA")
        if str(init := config.get("init_lora_weights")).lower() not in _BASE_PRESERVING_INITS:
            raise self.refusal(
                f"init_lora_weights is {quoted(init)}, so it was trained on a base that PEFT had "
                "rewritten. Convert it to plain LoRA with path_initial_model_for_weight_conversion"
                ", or set that entry to true if this base is the rewritten one"
            )
        for key, reason in _UNSUPPORTED_OPTIONS.items():
            if config.get(key):
                raise self.refusal(f"{quoted(key)} is set, and {reason}")

    def refusal(self, reason: str) -> FormatError:
        """Return the error for an adapter that PEFT can run but that cannot be merged."""
        return FormatError(f"{self.label} cannot be merged: {reason}. Load it with PEFT instead.")

    def _target_parameters(self) -> dict[str, list[str]]:
        """Return the parameter names in `target_parameters`, by the text that comes before them."""
        targets = self.config.get("target_parameters") or ()
        if not isinstance(targets, list | tuple | set):
            raise FormatError(f"{self.label} has target_parameters that are not a list of names.")
        by_module: dict[str, list[str]] = {}
        for target in sorted(map(str, targets)):
            module, dot, name = target.rpartition(".")
            by_module.setdefault(module + dot, []).append(name)
        return by_module

    def _patterns(self, key: str) -> "_ModulePatterns":
        try:
            return _ModulePatterns(dict(self.config.get(key) or {}))
        except (re.error, TypeError, ValueError) as error:
            raise FormatError(
                f"{self.label} has a {key} that does not map patterns to numbers: {error}."
            ) from None


class _ModulePatterns:
    """Looks up a module in PEFT's `rank_pattern` or `alpha_pattern`, which map regexes to values.

    The first pattern wins that matches the module's whole name, or the rest of it after a dot. A
    config may have thousands of patterns, so those that are ordinary names are looked up in a dict.
    A dot in such a name still matches any character, as in a regex.
    """

    def __init__(self, patterns: dict[str, Any]) -> None:
        self._values = list(patterns.values())
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        self._names: dict[tuple[bool, str], int] = {}  # keyed by (anchored at the start, name)
        self._wildcards: dict[int, set[tuple[int, ...]]] = {}  # wildcard positions, by name length
        for order, text in enumerate(map(str, patterns)):
            if found := re.fullmatch(r"(\^?)((?:[\w.-]|\\[.-])+)\$?", text):
                name = re.sub(r"(?<!\\)\.", "*", found[2]).replace("\\", "")
                self._names.setdefault((bool(found[1]), name), order)
                positions = tuple(offset.start() for offset in re.finditer(r"\*", name))
                self._wildcards.setdefault(len(name), set()).add(positions)
            else:
                self._expressions.append((order, re.compile(rf"(.*\.)?({text})")))

    def get(self, module: str, default: Any) -> Any:
        first = none = len(self._values)
        for start in _part_starts(module):
            for positions in self._wildcards.get(len(module) - start, ()):
                name = "".join("*" if i in positions else c for i, c in enumerate(module[start:]))
                first = min(first, *(self._names.get((x, name), none) for x in (False, not start)))
        matches = (order for order, x in self._expressions if order < first and x.fullmatch(module))
        first = next(matches, first)
        return default if first == none else self._values[first]


def _part_starts(module: str) -> list[int]:
    """Return the position at which each dot-separated part of a module's name starts."""
    return [0, *(dot.end() for dot in re.finditer(r"\.", module))]


def _load_adapter(path: str | os.PathLike[str], folder: ModelFolder | None) -> WeightMap:
    """Load an adapter's weights, even if its folder also contains a whole model."""
    names = [name for name in folder.files if library_name(name) == ADAPTER_FILE] if folder else []
    if folder is None or not names:
        return verified(load(path, mmap=False))
    entry = folder.get(ADAPTER_FILE if ADAPTER_FILE in names else min(names))
    return verified(load_from(entry, mmap=False))
