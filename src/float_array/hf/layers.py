"""A model's stacks of numbered layers, and the entries of its config that count them."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from float_array.hf.config import Config, Path, section_at, text_paths, updated
from float_array.weights.weight_map import WeightMap

_LAYER = re.compile(
    r"((?:[^.\d][^.]*\.)*?(?:layers?|h|blocks?|resblocks|transformer_blocks))\.(0|[1-9]\d{0,8})\."
)
# A layer that predicts further tokens follows the last one, and the config does not count it.
_OF_DRAFT_LAYER = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head)\.")
_DRAFT_STACK = re.compile(r"(^|\.)mtp")

_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_COUNTS_BY_SIDE = {
    "decoder": ("decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers"),
    "encoder": ("encoder_layers", "num_encoder_layers"),
}
_PARTS = {"vision_config": re.compile("vision|visual"), "audio_config": re.compile("audio")}

# The modules that may lie between a model, or one of its parts, and the stack that is counted.
_PLAIN_MODULES = re.compile(
    r"(\w+\.)?((model|language_model|text_model|transformer|backbone|encoder|decoder"
    r"|(vision|audio)_(model|tower)|visual)\.)*\w+"
)

# Entries with an item for each layer; with the numbers of some layers; and with how many of the
# first layers are of another kind.
_FOR_EACH_LAYER = re.compile(
    r"\w*(layer_types|_per_layer|_limit_list)|indexer_types|layer_rope_theta|no_rope_layers"
    r"|layers_block_type|intermediate_size|activation_sparsity_pattern|attention_layers"
    r"|attention_window|attn_layers|sliding_windows|hybrid_(override|layer)_pattern|moe_layer_freq"
)
_LAYER_NUMBERS = re.compile(
    r"mlp_only_layers|cross_attention_layers|full_attn_idxs|moe_layers|hybrid_layer_ids"
    r"|attn_layer_(idx|indices)|fullatt_block_indexes|global_attn_indexes|index_layers"
)
# Entries that make every nth layer of another kind.
_PERIOD = re.compile(
    r"\w*(window_pattern|_period|_interval|sparse_step|every_n_layers|_freq(uency)?)"
)
_FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers")


class Stack(NamedTuple):
    name: str  # such as "model.layers"
    numbers: list[int]
    path: Path  # of the section that counts it
    key: str

    @property
    def has_gaps(self) -> bool:
        return self.numbers[-1] >= len(self.numbers)


def layer_of(name: str) -> tuple[str, int] | None:
    """The stack and the number of the layer that a tensor is in."""
    match = _LAYER.match(name)
    return (match[1], int(match[2])) if match else None


def renumbered(names: Collection[str], stacks: Collection[str]) -> dict[str, str]:
    """New names that close the gaps in those stacks."""
    layers = {name: at for name in names if (at := layer_of(name)) and at[0] in stacks}
    new: dict[tuple[str, int], str] = {}
    for stack in stacks:
        numbers = sorted({number for other, number in layers.values() if other == stack})
        new |= {(stack, number): f"{stack}.{i}" for i, number in enumerate(numbers)}
    return {name: new[at] + name[len(f"{at[0]}.{at[1]}") :] for name, at in layers.items()}


def counted_stacks(names: Iterable[str], config: Config) -> list[Stack]:
    """The stacks of which it is clear which entry counts them."""
    numbers: dict[str, set[int]] = {}
    drafts: set[tuple[str, int]] = set()
    for name in names:
        if at := layer_of(name):
            numbers.setdefault(at[0], set()).add(at[1])
            drafts.update([at] if _OF_DRAFT_LAYER.search(name) else ())
    for stack, number in drafts:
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


def _entry_for(stack: str, config: Config, is_alone: bool) -> tuple[Path, str] | None:
    if _DRAFT_STACK.search(stack) or not _PLAIN_MODULES.fullmatch(stack):
        return None
    words = stack.split(".")
    parts = [part for part, pattern in _PARTS.items() if pattern.search(stack)]
    named = [*parts, *(f"{word}{end}" for word in words[:-1] for end in ("", "_config"))]
    own = [key for key in named if isinstance(config.get(key), dict)]
    if parts and not own and not is_alone:
        return None
    path = (own[0],) if own else text_paths(config)[0]
    section = section_at(config, path)
    side = next((word for word in reversed(words) if word in _COUNTS_BY_SIDE), "")
    keys = [key for key in (*_COUNTS_BY_SIDE.get(side, ()), *_COUNTS) if _is_count(section, key)]
    if keys == ["num_layers"] and side == "decoder" and words[-1] == "block":
        return path, "num_decoder_layers"  # which T5 takes from the other, if it is absent
    return (path, keys[0]) if keys else None


def _is_count(section: Config, key: str) -> bool:
    return type(section.get(key)) is int


def configured_count(config: Config, stack: Stack) -> int:
    """The number of layers that it describes. A user may have set the count, and not the list."""
    section = section_at(config, stack.path)
    if stack.key in _COUNTS and isinstance(kinds := section.get("layer_types"), list) and kinds:
        is_draft_listed = len(kinds) == section[stack.key] + (
            section.get("num_nextn_predict_layers") or 0
        )
        return int(section[stack.key]) if is_draft_listed else len(kinds)
    return int(section.get(stack.key) or section.get("num_layers") or 0)


def entries_by_layer(config: Config, stack: Stack) -> list[Any]:
    """All that it says of single layers."""
    section = (
        section_at(config, stack.path) if stack.path[:1] in ((), *((x,) for x in config)) else {}
    )
    keys = [k for k in section if _FOR_EACH_LAYER.fullmatch(k) or _LAYER_NUMBERS.fullmatch(k)]
    others = [*map(section.get, (*_FIRST_LAYERS, "per_layer_config"))]
    return [*map(section.get, sorted(keys)), *others, config.get("quantization_config")]


def former_numbers(weights: WeightMap, stack: Stack) -> list[int] | None:
    """The number that each layer had in the file that it was loaded from, if all are known."""
    found: dict[int, int] = {}
    for name, array in weights.items():
        if (at := layer_of(name)) and at[0] == stack.name and at[1] not in found:
            stored = getattr(array._fa_source, "name", "")  # which outlasts a plain dict
            if was := layer_of(stored or weights.description.former_names.get(name, "")):
                found[at[1]] = was[1]
    known = all(number in found for number in stack.numbers)
    return [found[number] for number in stack.numbers] if known else None


def periodic_keys(config: Config, stack: Stack) -> list[str]:
    """The entries that give layers their kinds by a rule, which a list of kinds would overrule."""
    section = section_at(config, stack.path)
    keys = [k for k in section if _PERIOD.fullmatch(k) and _is_count(section, k) and section[k] > 1]
    keys += ["model_type"] * (section.get("model_type") in ("gemma2", "recurrent_gemma"))
    return [] if section.get("layer_types") else keys


def recounted(config: Config, stack: Stack, former: list[int]) -> Config:
    """The config of a stack that now has the layers whose numbers were `former`."""
    section, old = section_at(config, stack.path), configured_count(config, stack)
    is_decoder = stack.key in _COUNTS_BY_SIDE["decoder"]
    entries: dict[str, Any] = {stack.key: len(former)}
    for key, value in () if is_decoder else section.items():
        if key in _COUNTS and value == old and stack.key not in _COUNTS:
            entries[key] = len(former)  # a second name, as in BART's published configs
        elif key in _FIRST_LAYERS and _is_count(section, key):
            entries[key] = sum(number < value for number in former)
        elif isinstance(value, list) and _LAYER_NUMBERS.fullmatch(key):
            entries[key] = [i for i, number in enumerate(former) if number in value]
        elif isinstance(value, list | str) and len(value) == old and _FOR_EACH_LAYER.fullmatch(key):
            items = [value[number % old] for number in former]
            entries[key] = "".join(items) if isinstance(value, str) else items
    if isinstance(own := section.get("per_layer_config"), dict) and not is_decoder:
        by_number = {int(key): x for key, x in own.items() if key.isdecimal()}
        pairs = enumerate(former)
        entries["per_layer_config"] = {str(i): by_number[n] for i, n in pairs if n in by_number}
    if "attention_layers" in entries and "attention_types" in section:  # GPT-Neo has it twice
        entries["attention_types"] = [[entries["attention_layers"], 1]]
    config = updated(config, stack.path, entries)
    if isinstance(settings := config.get("quantization_config"), dict):
        return config | {"quantization_config": _with_moved_modules(settings, stack, former)}
    return config


def _with_moved_modules(node: Any, stack: Stack, former: list[int]) -> Any:
    """A quantization config, whose lists of modules follow their layers."""
    if isinstance(node, dict):
        return {key: _with_moved_modules(x, stack, former) for key, x in node.items()}
    if not isinstance(node, list):
        return node
    items = []
    for item in node:
        at = layer_of(f"{item}.") if isinstance(item, str) else None
        if at is None or not (stack.name.endswith(at[0]) or at[0].endswith(stack.name)):
            items.append(item)
            continue
        rest = item[len(f"{at[0]}.{at[1]}") :]
        items += [f"{at[0]}.{i}{rest}" for i, number in enumerate(former) if number == at[1]]
    return items
