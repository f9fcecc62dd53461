"""A config, checked against the tensors that it will be saved with."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from float_array._runtime.messages import format_list, quoted, warn
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import NDArray, Shape
from float_array.errors import DTypeError, ShapeError
from float_array.hf import layers
from float_array.hf.config import (
    TIED,
    Config,
    text_setting,
    tie_in,
    with_config,
    with_text_setting,
)
from float_array.hf.embeddings import HAS_HEAD, HEAD, TOKEN_EMBEDDING, vocabulary_of
from float_array.hf.heads import TASK_HEAD, with_labels
from float_array.hf.precision import retyped, values_by_dtype
from float_array.hf.quantization import CONFIG_KEYS, quantized, settings_in, without_settings
from float_array.sources.scan import all_blocks
from float_array.weights.name_patterns import as_ranges, listed_folded
from float_array.weights.scales import holds_codes, schemes_by_codes
from float_array.weights.weight_map import WeightMap

# These schemes never store codes without scales.
_ALWAYS_SCALED = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_SCALES = re.compile(r"(weight|input|_proj\.[kv]|attn\.[kv])_scale")

# The embedding of these has rows that `vocab_size` does not count, or is not of that vocabulary.
_OTHER_VOCABULARY = re.compile(r"csm|kyutai|mllama|moshi")
# The configs of these count something else than the layers in the file.
_OTHER_LAYERS = re.compile(r"dory|efficientnet|hrm_text|longcat_flash|(mask2?|one)former|seamless")
# So might that of any family but these. There, a size that is as it was loaded is left alone.
_COMMON_FAMILIES = re.compile(
    r"(llama|mistral|mixtral|qwen|gemma|phi|olmo|smollm|granite|gpt|gpt_neox|opt|(distil)?bert"
    r"|(xlm-)?roberta|bart|t|vit|deepseek_v)\d?(_moe|_text)?"
)


def is_plain(config: Config, weights: WeightMap) -> bool:
    """Whether nothing in the tensors is quantized, nor is to be as they are loaded."""
    settings = settings_in(config)
    groups = settings.get("config_groups")
    on_load = settings.get("quantization_mode") == "online" or settings.get("transform_config")
    on_load = on_load or (
        isinstance(groups, dict)
        and not any(isinstance(group, dict) and group.get("weights") for group in groups.values())
    )
    if on_load or any(map(_SCALES.search, weights)):
        return False
    return quantized(with_config(weights, {CONFIG_KEYS[0]: {"quant_method": "any"}})) is None


def with_true_quantization(config: Config, weights: WeightMap, given: Collection[str]) -> Config:
    settings = settings_in(config)
    if settings and is_plain(config, weights):
        return without_settings(config)
    own = weights.description.config
    if not settings and settings_in(own) and not is_plain(own, weights):
        return config | {CONFIG_KEYS[0]: settings_in(own)}
    if settings.get("quant_method") in _ALWAYS_SCALED and not {*CONFIG_KEYS} & {*given}:
        scaled = schemes_by_codes(weights)
        codes = [name for name in weights if name.endswith((".weight", ".weight_packed"))]
        bare = [name for name in codes if name not in scaled and holds_codes(weights[name])]
        problem = (
            f"The config says that the model is quantized ({quoted(settings['quant_method'])}), "
            f"but {listed_folded(bare, 3)} would be saved without scales. Keep the scales with "
            "their weights, or dequantize() first."
        )
        if bare and not scaled:
            raise DTypeError(problem)
        if bare:
            warn(problem)
    return config


def _with_plain_modules(config: Config, weights: WeightMap) -> Config:
    """The modules that were loaded with scales, and are plain now, are listed as not quantized."""
    settings = config.get(CONFIG_KEYS[0])
    if not isinstance(settings, dict) or settings.get("quant_method") not in _ALWAYS_SCALED:
        return config

    def has_scales(name: str, among: Collection[str]) -> bool:
        return f"{name}_scale" in among or f"{name}_scale_inv" in among

    former, loaded = weights.description.former_names, weights._provenance.shapes
    plain = [
        name.removesuffix(".weight")
        for name, array in weights.items()
        if has_scales(former.get(name, name), loaded)
        and not (has_scales(name, weights) or holds_codes(array))
    ]
    key = "modules_to_not_convert" if "fp8" in settings["quant_method"] else "ignore"
    old = settings.get(key)
    if old is None:  # then transformers leaves out the head, and compressed-tensors nothing
        old = [] if key == "ignore" else ["lm_head"]
    entries = {key: [*dict.fromkeys([*old, *plain])]} if plain else {}
    return config | {CONFIG_KEYS[0]: settings | entries}


def corrected(config: Config, weights: WeightMap, given: Collection[str], can_read: bool) -> Config:
    """`config`, with what the tensors decide: their sizes, their ties and their dtype.

    `given` are the keys that the user has set, and which so are no cause for an error. Only with
    `can_read` are values read: those of a head, to see whether it is the embedding.
    """
    config = _with_true_layers(config, weights, given)
    config = _with_plain_modules(config, weights)
    config = _with_true_vocabulary(config, weights, given)
    config = _with_true_tie(config, weights, given, can_read)
    config = with_labels(config, weights)
    counts = values_by_dtype(weights, config)
    if counts and is_plain(config, weights):
        return retyped(config, counts.most_common(1)[0][0], present=counts)
    return config


def stacks_with_gaps(config: Config, weights: WeightMap) -> list[layers.Stack]:
    return [stack for stack in _stacks(config, weights) if stack.has_gaps]


def _stacks(config: Config, weights: WeightMap) -> list[layers.Stack]:
    is_known = not _OTHER_LAYERS.match(str(config.get("model_type")))
    return layers.counted_stacks(weights, config) if is_known else []


def _as_loaded(config: Config, weights: WeightMap) -> tuple[Config, Mapping[str, Shape]]:
    """The config and shapes that the map came with, if they are to be trusted over our rules."""
    loaded = weights.description.loaded_config
    if _COMMON_FAMILIES.fullmatch(str(config.get("model_type"))) or not isinstance(loaded, dict):
        return {}, {}
    return loaded, weights._provenance.shapes


def _is_stack_as_loaded(config: Config, weights: WeightMap, stack: layers.Stack) -> bool:
    loaded, shapes = _as_loaded(config, weights)
    count = layers.configured_count
    return stack in layers.counted_stacks(shapes, loaded) and count(loaded, stack) == count(
        config, stack
    )


def _with_true_layers(config: Config, weights: WeightMap, given: Collection[str]) -> Config:
    # T5's decoder takes its count from the encoder's, so that one comes first.
    for stack in sorted(_stacks(config, weights), key=lambda stack: "decoder" in stack.key):
        count, old = len(stack.numbers), layers.configured_count(config, stack)
        if stack.has_gaps:
            if ".".join((*stack.path, stack.key)) not in given:
                if any(map(TOKEN_EMBEDDING.search, weights)):  # so it is meant as a whole model
                    raise ShapeError(gaps_described(stack))
                warn(gaps_described(stack))
        elif count != old and not _is_stack_as_loaded(config, weights, stack):
            config = _recounted(config, weights, stack)
        elif count == old and isinstance(loaded := weights.description.loaded_config, dict):
            former = layers.former_numbers(weights, stack)
            is_reordered = former and sorted(former) == stack.numbers != former
            entries = layers.entries_by_layer
            if is_reordered and entries(config, stack) == entries(loaded, stack):
                config = _recounted(config, weights, stack)
    return config


def _recounted(config: Config, weights: WeightMap, stack: layers.Stack) -> Config:
    first, old = stack.numbers, layers.configured_count(config, stack)
    former = layers.former_numbers(weights, stack)
    if former is not None and max(former) < old:
        if former != first and (keys := layers.periodic_keys(config, stack)):
            warn(
                f"The layers of {quoted(stack.name)} have moved, and the config's "
                f"{format_list(keys)} "
                "gives each its kind by its position. Check that they still have the right kinds, "
                "or set layer_types."
            )
        return layers.recounted(config, stack, former)
    guess = layers.recounted(config, stack, first)
    if guess != layers.recounted(config, stack, [n + max(1, old - len(first)) for n in first]):
        warn(
            f"{quoted(stack.name)} has {len(first)} layers and its config had {old}, of several "
            "kinds. They are taken to be the first ones. If they are not, set the entries for each "
            "layer, such as layer_types, with config=."
        )
    return guess


def gaps_described(stack: layers.Stack) -> str:
    return (
        f"{quoted(stack.name)} has the layers {as_ranges(stack.numbers)}, and no config describes "
        f"a model with gaps between its layers. Renumber them from 0, or set {stack.key} yourself "
        "to save a part of a model."
    )


def _ends(weights: WeightMap) -> tuple[list[str], list[str]]:
    """The token embeddings, and the heads that give a logit for each token."""
    matrices = [name for name, array in weights.items() if array.ndim == 2]
    return [*filter(TOKEN_EMBEDDING.search, matrices)], [*filter(HEAD.search, matrices)]


def _with_true_vocabulary(config: Config, weights: WeightMap, given: Collection[str]) -> Config:
    (tables, heads), old = _ends(weights), text_setting(config, "vocab_size")
    sizes = {name: weights[name].shape[0] for name in tables + heads}
    if not tables or type(old) is not int or _OTHER_VOCABULARY.match(str(config.get("model_type"))):
        return config
    if len({*sizes.values()}) == 1:
        size = sizes[tables[0]]
        loaded, shapes = _as_loaded(config, weights)
        is_same = all(shapes.get(name) == weights[name].shape for name in sizes)
        if size == old or (is_same and text_setting(loaded, "vocab_size") == old):
            return config
        if type(pad := text_setting(config, "pad_token_id")) is int and pad >= size:
            config = with_text_setting(config, "pad_token_id", None)  # or the model cannot be built
        return with_text_setting(config, "vocab_size", size)
    if len(tables) == len(heads) == 1 and "lm_head" in heads[0] and "vocab_size" not in given:
        warn(
            f"{quoted(tables[0])} has {sizes[tables[0]]:,} tokens and {quoted(heads[0])} has "
            f"{sizes[heads[0]]:,}, so transformers will not load the model. Resize both."
        )
    return config


def _with_true_tie(
    config: Config, weights: WeightMap, given: Collection[str], can_read: bool
) -> Config:
    (tables, heads), tied = _ends(weights), tie_in(config)
    if TIED in given or len(tables) != 1 or len(heads) > 1:
        return config
    if not vocabulary_of(with_config(weights, config), (), ()).separable:
        return config
    table = weights[tables[0]]
    if heads and (tied or (tied is None and "model_type" in config)):
        head = weights[heads[0]]
        if head.shape == table.shape and can_read and not has_same_values(head, table):
            return with_text_setting(config, TIED, False, everywhere=True)
    if tied is False and _lacks_head(config, weights, tables[0]):
        warn(f"The model has no head, so its config now ties the head to {quoted(tables[0])}.")
        return with_text_setting(config, TIED, True, everywhere=True)
    return config


def _lacks_head(config: Config, weights: WeightMap, table: str) -> bool:
    """Whether it is a whole language model, but for that."""
    size, classes = weights[table].shape[0], config.get("architectures")
    others = [name for name, x in weights.items() if x.ndim == 2 and x.shape[0] == size]
    is_bare = table.count(".") < 2 or any("lm_head" in x or TASK_HEAD.match(x) for x in weights)
    wants_one = classes is None or HAS_HEAD.search(str(classes))
    heads = [name for name in others if name != table and not layers.layer_of(name)]
    return bool(wants_one and not is_bare and not heads and any(map(layers.layer_of, weights)))


def has_same_values(a: BaseFloatArray, b: BaseFloatArray) -> bool:
    """Reads them up to their first difference, unless they are one tensor or are quantized."""
    if a._fa_source.identity() == b._fa_source.identity():
        return True
    if a.shape != b.shape or holds_codes(a) or holds_codes(b):
        return a.shape == b.shape
    return all_blocks([x._fa_source.resolve_nowait() for x in (a, b)], _are_equal)


def _are_equal(x: NDArray, y: NDArray) -> bool:
    if x.dtype != y.dtype:
        x, y = x.astype(np.float64), y.astype(np.float64)
    return x.tobytes() == y.tobytes()
