"""Corrects a model's config so that it matches the tensors that it is saved with.

After layers are dropped, the vocabulary is resized or the weights are cast, transformers would
otherwise fail to load the model, or load it wrongly.
"""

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
    ties_head,
    with_config,
    with_text_setting,
)
from float_array.hf.embeddings import HAS_HEAD, HEAD, TOKEN_EMBEDDING, find_vocabulary
from float_array.hf.heads import TASK_HEAD, with_labels
from float_array.hf.precision import values_by_dtype, with_config_dtype
from float_array.hf.quantization import CONFIG_KEYS, quantization_of, settings_in, without_settings
from float_array.sources.scan import all_blocks
from float_array.weights.name_patterns import format_names, format_ranges
from float_array.weights.scales import holds_codes, schemes_by_codes
from float_array.weights.weight_map import WeightMap

# These schemes never store codes without scales.
_ALWAYS_SCALED = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_SCALES = re.compile(r"(weight|input|_proj\.[kv]|attn\.[kv])_scale")

# In these model types, `vocab_size` is not the number of rows of the embedding.
_UNUSUAL_VOCABULARY = re.compile(r"csm|kyutai|mllama|moshi")
# In these model types, the config's layer count is not the number of stored layers.
_UNUSUAL_DEPTH = re.compile(r"dory|efficientnet|hrm_text|longcat_flash|(mask2?|one)former|seamless")
# The rules in this module are known to hold for these model types. For any other type, a size that
# has not changed since loading is never corrected.
_COMMON_TYPES = re.compile(
    r"(llama|mistral|mixtral|qwen|gemma|phi|olmo|smollm|granite|gpt|gpt_neox|opt|(distil)?bert"
    r"|(xlm-)?roberta|bart|t|vit|deepseek_v)\d?(_moe|_text)?"
)


def is_unquantized(config: Config, weights: WeightMap) -> bool:
    """Return whether no tensor is quantized, and the config asks for no run-time quantization."""
    settings = settings_in(config)
    groups = settings.get("config_groups")
    on_load = settings.get("quantization_mode") == "online" or settings.get("transform_config")
    activations_only = isinstance(groups, dict) and not any(
        isinstance(group, dict) and group.get("weights") for group in groups.values()
    )
    if on_load or activations_only or any(map(_SCALES.search, weights)):
        return False
    # With a scheme in the config, codes are detected even if they have no scales.
    assumed = with_config(weights, {CONFIG_KEYS[0]: {"quant_method": "any"}})
    return quantization_of(assumed) is None


def correct_quantization(config: Config, weights: WeightMap, user_keys: Collection[str]) -> Config:
    """Return a copy of `config` that has a quantization config only if the model is quantized.

    Raises:
        DTypeError: The scheme needs scales, but the codes would be saved without any. If only some
            codes lack scales, this is a warning.
    """
    settings = settings_in(config)
    if settings and is_unquantized(config, weights):
        return without_settings(config)
    current = weights.description.config
    if not settings and settings_in(current) and not is_unquantized(current, weights):
        return config | {CONFIG_KEYS[0]: settings_in(current)}
    if settings.get("quant_method") in _ALWAYS_SCALED and not {*CONFIG_KEYS} & {*user_keys}:
        scaled = schemes_by_codes(weights)
        codes = [name for name in weights if name.endswith((".weight", ".weight_packed"))]
        unscaled = [name for name in codes if name not in scaled and holds_codes(weights[name])]
        problem = (
            f"The config says that the model is quantized ({quoted(settings['quant_method'])}), "
            f"but {format_names(unscaled, 3)} would be saved without scales. Keep the scales with "
            "their weights, or dequantize() first."
        )
        if unscaled and not scaled:
            raise DTypeError(problem)
        if unscaled:
            warn(problem)
    return config


def _correct_skipped_modules(config: Config, weights: WeightMap) -> Config:
    """Return `config` with newly dequantized modules added to its list of unquantized modules.

    That list is "modules_to_not_convert" or "ignore" in the `quantization_config`.
    """
    settings = config.get(CONFIG_KEYS[0])
    if not isinstance(settings, dict) or settings.get("quant_method") not in _ALWAYS_SCALED:
        return config

    def has_scales(name: str, among: Collection[str]) -> bool:
        return f"{name}_scale" in among or f"{name}_scale_inv" in among

    original, loaded = weights.description.former_names, weights._provenance.shapes
    dequantized = [
        name.removesuffix(".weight")
        for name, array in weights.items()
        if has_scales(original.get(name, name), loaded)
        and not (has_scales(name, weights) or holds_codes(array))
    ]
    key = "modules_to_not_convert" if "fp8" in settings["quant_method"] else "ignore"
    old = settings.get(key)
    if old is None:  # by default, transformers skips the head and compressed-tensors nothing
        old = [] if key == "ignore" else ["lm_head"]
    entries = {key: [*dict.fromkeys([*old, *dequantized])]} if dequantized else {}
    return config | {CONFIG_KEYS[0]: settings | entries}


def corrected_config(
    config: Config, weights: WeightMap, user_keys: Collection[str], can_read: bool
) -> Config:
    """Return a copy of `config` whose layer counts, vocabulary, ties, labels and dtype are right.

    Args:
        config: The config to correct.
        weights: The tensors that the config must describe.
        user_keys: The config keys that the user has set explicitly. They never cause an error.
        can_read: Whether the output head may be read, to check that it equals the embedding. No
            other values are ever read.
    """
    config = _correct_layers(config, weights, user_keys)
    config = _correct_skipped_modules(config, weights)
    config = _correct_vocabulary(config, weights, user_keys)
    config = _correct_tie(config, weights, user_keys, can_read)
    config = with_labels(config, weights)
    counts = values_by_dtype(weights, config)
    if counts and is_unquantized(config, weights):
        return with_config_dtype(config, counts.most_common(1)[0][0], present=counts)
    return config


def stacks_with_gaps(config: Config, weights: WeightMap) -> list[layers.Stack]:
    """Return the model's sequences of numbered layers that skip a number, such as 0, 1 and 3."""
    return [stack for stack in _stacks(config, weights) if stack.has_gaps]


def _stacks(config: Config, weights: WeightMap) -> list[layers.Stack]:
    is_known = not _UNUSUAL_DEPTH.match(str(config.get("model_type")))
    return layers.counted_stacks(weights, config) if is_known else []


def _as_loaded(config: Config, weights: WeightMap) -> tuple[Config, Mapping[str, Shape]]:
    """Return the config and the tensor shapes that a model had when it was loaded.

    They show whether a size was edited, in an architecture whose config we may misinterpret. Both
    results are empty for a well-known `model_type`, whose config can be checked directly.
    """
    loaded = weights.description.loaded_config
    if _COMMON_TYPES.fullmatch(str(config.get("model_type"))) or not isinstance(loaded, dict):
        return {}, {}
    return loaded, weights._provenance.shapes


def _is_stack_as_loaded(config: Config, weights: WeightMap, stack: layers.Stack) -> bool:
    """Return whether the layers in `stack` and their count in `config` are unchanged since loading.

    This is always false for a well-known `model_type`, whose layer count is always corrected.
    """
    loaded, shapes = _as_loaded(config, weights)
    if stack not in layers.counted_stacks(shapes, loaded):
        return False
    return layers.configured_count(loaded, stack) == layers.configured_count(config, stack)


def _correct_layers(config: Config, weights: WeightMap, user_keys: Collection[str]) -> Config:
    # T5's decoder defaults to the encoder's layer count, so the encoder is corrected first.
    for stack in sorted(_stacks(config, weights), key=lambda stack: "decoder" in stack.key):
        count, old = len(stack.numbers), layers.configured_count(config, stack)
        if stack.has_gaps:
            if ".".join((*stack.path, stack.key)) not in user_keys:
                if any(map(TOKEN_EMBEDDING.search, weights)):  # so this is a whole model
                    raise ShapeError(describe_gaps(stack))
                warn(describe_gaps(stack))
        elif count != old and not _is_stack_as_loaded(config, weights, stack):
            config = _correct_stack(config, weights, stack)
        elif count == old and isinstance(loaded := weights.description.loaded_config, dict):
            original = layers.original_indices(weights, stack)
            is_reordered = original and sorted(original) == stack.numbers != original
            entries = layers.entries_by_layer
            if is_reordered and entries(config, stack) == entries(loaded, stack):
                config = _correct_stack(config, weights, stack)
    return config


def _correct_stack(config: Config, weights: WeightMap, stack: layers.Stack) -> Config:
    """Return a copy of `config` that matches `stack`, after layers were dropped or reordered.

    The layer count and the per-layer entries are updated. Warns if a layer's type may be wrong.
    """
    indices, old = stack.numbers, layers.configured_count(config, stack)
    original = layers.original_indices(weights, stack)
    if original is not None and max(original) < old:
        if original != indices and (keys := layers.periodic_keys(config, stack)):
            warn(
                f"The layers of {quoted(stack.name)} have moved, and the config's "
                f"{format_list(keys)} sets each layer's type by its position. Check that the "
                "layers still have the right types, or set layer_types."
            )
        return layers.with_new_layers(config, stack, original)
    guess = layers.with_new_layers(config, stack, indices)
    shifted = [n + max(1, old - len(indices)) for n in indices]
    if guess != layers.with_new_layers(config, stack, shifted):
        warn(
            f"{quoted(stack.name)} has {len(indices)} layers and its config had {old}, of several "
            "types. The remaining layers are taken to be the first ones. If they are not, set the "
            "per-layer entries, such as layer_types, with config=."
        )
    return guess


def describe_gaps(stack: layers.Stack) -> str:
    """Return the error message for a model whose layer numbers have gaps, such as 0, 1 and 3."""
    return (
        f"{quoted(stack.name)} has the layers {format_ranges(stack.numbers)}, and no config "
        f"describes a model with gaps between its layers. Renumber them from 0, or set {stack.key} "
        "yourself to save a part of a model."
    )


def _embeddings_and_heads(weights: WeightMap) -> tuple[list[str], list[str]]:
    """Return the names of a model's token embeddings, and the names of its output heads."""
    matrices = [name for name, array in weights.items() if array.ndim == 2]
    return [*filter(TOKEN_EMBEDDING.search, matrices)], [*filter(HEAD.search, matrices)]


def _correct_vocabulary(config: Config, weights: WeightMap, user_keys: Collection[str]) -> Config:
    (embeddings, heads), old = _embeddings_and_heads(weights), text_setting(config, "vocab_size")
    sizes = {name: weights[name].shape[0] for name in embeddings + heads}
    is_unusual = _UNUSUAL_VOCABULARY.match(str(config.get("model_type")))
    if not embeddings or type(old) is not int or is_unusual:
        return config
    if len({*sizes.values()}) == 1:
        size = sizes[embeddings[0]]
        loaded, shapes = _as_loaded(config, weights)
        is_same = all(shapes.get(name) == weights[name].shape for name in sizes)
        if size == old or (is_same and text_setting(loaded, "vocab_size") == old):
            return config
        if type(pad := text_setting(config, "pad_token_id")) is int and pad >= size:
            config = with_text_setting(config, "pad_token_id", None)  # or the model fails to build
        return with_text_setting(config, "vocab_size", size)
    embedding, head = embeddings[0], heads[0] if heads else ""
    if len(embeddings) == len(heads) == 1 and "lm_head" in head and "vocab_size" not in user_keys:
        warn(
            f"{quoted(embedding)} has {sizes[embedding]:,} tokens and {quoted(head)} has "
            f"{sizes[head]:,}, so transformers will not load the model. Resize both."
        )
    return config


def _correct_tie(
    config: Config, weights: WeightMap, user_keys: Collection[str], can_read: bool
) -> Config:
    (embeddings, heads), tied = _embeddings_and_heads(weights), ties_head(config)
    if TIED in user_keys or len(embeddings) != 1 or len(heads) > 1:
        return config
    if not find_vocabulary(with_config(weights, config), (), ()).separable:
        return config
    embedding = weights[embeddings[0]]
    if heads and (tied or (tied is None and "model_type" in config)):
        head = weights[heads[0]]
        if head.shape == embedding.shape and can_read and not has_same_values(head, embedding):
            return with_text_setting(config, TIED, False, everywhere=True)
    if tied is False and _lacks_head(config, weights, embeddings[0]):
        warn(f"The model has no head, so its config now ties the head to {quoted(embeddings[0])}.")
        return with_text_setting(config, TIED, True, everywhere=True)
    return config


def _lacks_head(config: Config, weights: WeightMap, embedding: str) -> bool:
    """Return whether the weights are a whole language model except for the output head."""
    size, classes = weights[embedding].shape[0], config.get("architectures")
    if embedding.count(".") < 2 or any("lm_head" in x or TASK_HEAD.match(x) for x in weights):
        return False  # a base model, or a model that has a head
    others = [name for name, x in weights.items() if x.ndim == 2 and x.shape[0] == size]
    expects_head = classes is None or HAS_HEAD.search(str(classes))
    heads = [name for name in others if name != embedding and not layers.layer_of(name)]
    return bool(expects_head and not heads and any(map(layers.layer_of, weights)))


def has_same_values(a: BaseFloatArray, b: BaseFloatArray) -> bool:
    """Return whether two tensors are equal, reading them only up to their first difference.

    Quantized tensors are not read, and count as equal if their shapes are equal.
    """
    if a._fa_source.identity() == b._fa_source.identity():
        return True
    if a.shape != b.shape or holds_codes(a) or holds_codes(b):
        return a.shape == b.shape
    return all_blocks([x._fa_source.resolve_nowait() for x in (a, b)], _are_equal)


def _are_equal(x: NDArray, y: NDArray) -> bool:
    if x.dtype != y.dtype:
        x, y = x.astype(np.float64), y.astype(np.float64)
    return x.tobytes() == y.tobytes()
