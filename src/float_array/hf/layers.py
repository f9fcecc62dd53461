"""Finds a model's stacks of numbered layers, and updates its config when layers are moved."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from float_array.hf.config import Config, Path, section_at, text_paths, with_section_entries
from float_array.weights.weight_map import WeightMap

_LAYER = re.compile(
    r"((?:[^.\d][^.]*\.)*?(?:layers?|h|blocks?|resblocks|transformer_blocks))\.(0|[1-9]\d{0,8})\."
)
_PATTERN_START = re.compile(r"^re:(\(\.\*\\\.\)\?|\.\*(\\?\.)?)?")
# A multi-token prediction (MTP) layer follows the last layer, and the config does not count it.
_MTP_TENSOR = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head)\.")
_MTP_STACK = re.compile(r"(^|\.)mtp")

_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_SIDE_COUNT_KEYS = {
    "decoder": ("decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers"),
    "encoder": ("encoder_layers", "num_encoder_layers"),
}
_PARTS = {"vision_config": re.compile("vision|visual"), "audio_config": re.compile("audio")}

# The module paths at which the main stack of a model, or of one of its parts, can be found.
_MAIN_STACK = re.compile(
    r"(\w+\.)?((model|language_model|text_model|transformer|backbone|encoder|decoder"
    r"|(vision|audio)_(model|tower)|visual)\.)*\w+"
)

# Config entries that have one item for each layer.
_PER_LAYER_KEY = re.compile(
    r"\w*(layer_types|_per_layer|_limit_list)|indexer_types|layer_rope_theta|no_rope_layers"
    r"|layers_block_type|intermediate_size|activation_sparsity_pattern|attention_layers"
    r"|attention_window|attn_layers|sliding_windows|hybrid_(override|layer)_pattern|moe_layer_freq"
)
# Config entries that list the indices of some layers.
_INDICES_KEY = re.compile(
    r"mlp_only_layers|cross_attention_layers|full_attn_idxs|moe_layers|hybrid_layer_ids"
    r"|attn_layer_(idx|indices)|fullatt_block_indexes|global_attn_indexes|index_layers"
)
# Config entries that give every nth layer a different type.
_PERIOD_KEY = re.compile(
    r"\w*(window_pattern|_period|_interval|sparse_step|every_n_layers|_freq(uency)?)"
)
# Config entries that say how many of the first layers are dense.
_DENSE_COUNT_KEYS = ("first_k_dense_replace", "num_dense_layers")


class Stack(NamedTuple):
    """A sequence of numbered layers, such as "model.layers.0" to "model.layers.31"."""

    name: str  # the prefix of the layers' names, such as "model.layers"
    numbers: list[int]
    path: Path  # the config section that has the number of layers
    key: str  # the entry of that section that has the number

    @property
    def has_gaps(self) -> bool:
        return self.numbers[-1] >= len(self.numbers)


def layer_of(name: str) -> tuple[str, int] | None:
    """Return ("model.layers", 3) for a tensor name such as "model.layers.3.mlp.weight".

    Returns None if the tensor is not in a numbered layer.
    """
    match = _LAYER.match(name)
    return (match[1], int(match[2])) if match else None


def renumbered(names: Collection[str], stacks: Collection[str]) -> dict[str, str]:
    """Map old tensor names to new ones, so that layers are numbered from 0 with no gaps.

    Only the layers under the prefixes in `stacks`, such as "model.layers", are renumbered.
    """
    layers = {name: layer for name in names if (layer := layer_of(name)) and layer[0] in stacks}
    new: dict[tuple[str, int], str] = {}
    for stack in stacks:
        numbers = sorted({number for other, number in layers.values() if other == stack})
        new |= {(stack, number): f"{stack}.{i}" for i, number in enumerate(numbers)}
    return {name: new[x] + name.removeprefix(f"{x[0]}.{x[1]}") for name, x in layers.items()}


def counted_stacks(names: Iterable[str], config: Config) -> list[Stack]:
    """Find the sequences of numbered layers, such as "model.layers", among tensor `names`.

    A sequence is returned only if one config entry, such as "num_hidden_layers", clearly counts it.
    """
    numbers: dict[str, set[int]] = {}
    mtp_layers: set[tuple[str, int]] = set()
    for name in names:
        if layer := layer_of(name):
            numbers.setdefault(layer[0], set()).add(layer[1])
            mtp_layers.update([layer] if _MTP_TENSOR.search(name) else ())
    for stack, number in mtp_layers:
        numbers[stack].discard(number)
    by_entry: dict[tuple[Path, str], list[str]] = {}
    for stack in numbers:
        if numbers[stack] and (entry := _entry_for(stack, config, len(numbers) == 1)):
            by_entry.setdefault(entry, []).append(stack)
    return [
        Stack(stacks[0], sorted(numbers[stacks[0]]), *entry)
        for entry, stacks in by_entry.items()
        if all(numbers[other] == numbers[stacks[0]] for other in stacks)
    ]


def _entry_for(stack: str, config: Config, is_only_stack: bool) -> tuple[Path, str] | None:
    """Find the config entry that counts the layers under a prefix such as "model.layers".

    Returns the keys that lead to the entry's section and the entry's own key, or None.
    """
    if _MTP_STACK.search(stack) or not _MAIN_STACK.fullmatch(stack):
        return None
    words = stack.split(".")
    parts = [part for part, pattern in _PARTS.items() if pattern.search(stack)]
    named = [*parts, *(f"{word}{end}" for word in words[:-1] for end in ("", "_config"))]
    present = [key for key in named if isinstance(config.get(key), dict)]
    if parts and not present and not is_only_stack:
        return None
    path = (present[0],) if present else text_paths(config)[0]
    section = section_at(config, path)
    side = next((word for word in reversed(words) if word in _SIDE_COUNT_KEYS), "")
    keys = [k for k in _SIDE_COUNT_KEYS.get(side, ()) + _COUNT_KEYS if _is_count(section, k)]
    if keys == ["num_layers"] and side == "decoder" and words[-1] == "block":
        return path, "num_decoder_layers"  # if it is absent, T5 uses num_layers
    return (path, keys[0]) if keys else None


def _is_count(section: Config, key: str) -> bool:
    return type(section.get(key)) is int


def configured_count(config: Config, stack: Stack) -> int:
    """Return the number of layers that `config` declares for the layer sequence `stack`.

    The length of "layer_types" takes precedence, because a user may have changed the count without
    changing that list.
    """
    section = section_at(config, stack.path)
    if stack.key in _COUNT_KEYS and isinstance(types := section.get("layer_types"), list) and types:
        with_mtp = section[stack.key] + (section.get("num_nextn_predict_layers") or 0)
        return int(section[stack.key]) if len(types) == with_mtp else len(types)
    return int(section.get(stack.key) or section.get("num_layers") or 0)


def entries_by_layer(config: Config, stack: Stack) -> list[Any]:
    """Return the values of the per-layer config entries for `stack`, such as "layer_types"."""
    section = section_at(config, stack.path) if not stack.path or stack.path[0] in config else {}
    keys = [k for k in section if _PER_LAYER_KEY.fullmatch(k) or _INDICES_KEY.fullmatch(k)]
    others = [*map(section.get, (*_DENSE_COUNT_KEYS, "per_layer_config"))]
    return [*map(section.get, sorted(keys)), *others, config.get("quantization_config")]


def original_indices(weights: WeightMap, stack: Stack) -> list[int] | None:
    """Return the number that each layer of `stack` had in its checkpoint, before any renaming.

    Returns None if that is unknown for any layer.
    """
    found: dict[int, int] = {}
    for name, array in weights.items():
        if (layer := layer_of(name)) and layer[0] == stack.name and layer[1] not in found:
            stored = getattr(array._fa_source, "name", "")  # survives conversion to a dict
            if loaded := layer_of(stored or weights.description.former_names.get(name, "")):
                found[layer[1]] = loaded[1]
    known = all(number in found for number in stack.numbers)
    return [found[number] for number in stack.numbers] if known else None


def periodic_keys(config: Config, stack: Stack) -> list[str]:
    """Return the config keys that give layers a type by position, such as every fourth layer.

    The result is empty if the config has "layer_types", which overrides such rules.
    """
    section = section_at(config, stack.path)
    keys = [k for k, x in section.items() if _PERIOD_KEY.fullmatch(k) and type(x) is int and x > 1]
    keys += ["model_type"] * (section.get("model_type") in ("gemma2", "recurrent_gemma"))
    return [] if section.get("layer_types") else keys


def with_new_layers(config: Config, stack: Stack, original: list[int]) -> Config:
    """Return a copy of `config` for a model whose layers were dropped, repeated or reordered.

    Layer `i` of `stack` is now the layer that had the number `original[i]`.
    """
    section, old = section_at(config, stack.path), configured_count(config, stack)
    is_decoder = stack.key in _SIDE_COUNT_KEYS["decoder"]
    entries: dict[str, Any] = {stack.key: len(original)}
    for key, value in () if is_decoder else section.items():
        if key in _COUNT_KEYS and value == old and stack.key not in _COUNT_KEYS:
            entries[key] = len(original)  # an alias, as in BART's published configs
        elif key in _DENSE_COUNT_KEYS and _is_count(section, key):
            entries[key] = sum(number < value for number in original)
        elif isinstance(value, list) and _INDICES_KEY.fullmatch(key):
            entries[key] = [i for i, number in enumerate(original) if number in value]
        elif isinstance(value, list | str) and len(value) == old and _PER_LAYER_KEY.fullmatch(key):
            items = [value[number % old] for number in original]
            entries[key] = "".join(items) if isinstance(value, str) else items
    if isinstance(overrides := section.get("per_layer_config"), dict) and not is_decoder:
        by_number = {int(key): x for key, x in overrides.items() if key.isdecimal()}
        pairs = enumerate(original)
        entries["per_layer_config"] = {str(i): by_number[n] for i, n in pairs if n in by_number}
    if "attention_layers" in entries and "attention_types" in section:  # GPT-Neo stores both
        entries["attention_types"] = [[entries["attention_layers"], 1]]
    config = with_section_entries(config, stack.path, entries)
    if isinstance(settings := config.get("quantization_config"), dict):
        return config | {"quantization_config": _with_moved_modules(settings, stack, original)}
    return config


def _with_moved_modules(node: Any, stack: Stack, original: list[int]) -> Any:
    """Return a copy of a quantization config with the layer numbers in its module names updated.

    Layer `i` of `stack` is now the layer that had the number `original[i]`.
    """
    if isinstance(node, dict):
        return {key: _with_moved_modules(x, stack, original) for key, x in node.items()}
    if not isinstance(node, list):
        return node
    items = []
    for item in node:
        # An item may be a regular expression, such as r"re:.*layers\.3\.mlp".
        name = _PATTERN_START.sub("", item).replace(r"\.", ".") if isinstance(item, str) else ""
        layer = layer_of(f"{name}.")
        if layer is None or not (stack.name.endswith(layer[0]) or layer[0].endswith(stack.name)):
            items.append(item)
            continue
        start, _, rest = item.partition(f".{layer[1]}")
        items += [f"{start}.{i}{rest}" for i, old in enumerate(original) if old == layer[1]]
    return items
