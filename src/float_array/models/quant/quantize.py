"""`quantize`, which stores a model's linear layers as fp8 or integers, for compressed-tensors."""

import re
from collections.abc import Collection, Iterable, Mapping
from math import gcd
from operator import index
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.messages import format_list, quoted, warn
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import as_dtype, is_floating
from float_array.errors import DTypeError, ShapeError
from float_array.hf import linear_layers as layers
from float_array.hf.config import Config, with_config
from float_array.hf.families import family_of
from float_array.hf.quantization import settings_in, without_settings
from float_array.kernels.quantize import FLOAT8
from float_array.models.align_experts import as_separate
from float_array.models.quant.dequantize import dequantize_if_needed
from float_array.models.quant.encode import Encoding, encode
from float_array.sources.base import owned
from float_array.weights.name_patterns import compile_globs, format_names
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap, as_weights

DEFAULT_GROUP_SIZE = 128
_BLOCK = 128
_QUANTIZED_PARTS = ("weights", "input_activations")  # of a group in the config
_MIN_SUGGESTED_SIZE = 16  # smaller groups spend too many bits on their scales


class _Scheme(NamedTuple):
    """A way to quantize a matrix, in the terms of a compressed-tensors config."""

    bits: int  # of an integer code, or FLOAT8
    strategy: str  # which values share a scale: "channel", "block" or "group"
    activations: Config | None = None  # how the inputs of a layer are quantized at run time


SCHEMES = {
    "fp8": _Scheme(FLOAT8, "channel", {"strategy": "token"}),
    "fp8-block": _Scheme(FLOAT8, "block", {"strategy": "group", "group_size": _BLOCK}),
    "int8": _Scheme(8, "channel"),
    "int4": _Scheme(4, "group"),
}

# vLLM joins each of these sets of layers into one matrix.
_JOINED_IN_VLLM = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


def quantize(
    weights: Any,
    scheme: str,
    *,
    group_size: int = DEFAULT_GROUP_SIZE,
    ignore: str | Iterable[str] | None = None,
) -> WeightMap:
    """Return a lazy weight map whose linear layers are quantized, in the compressed-tensors layout.

    Each value is rounded to the nearest code, so no calibration data is needed. Embeddings, heads,
    norms, routers, image and audio encoders, and all tensors that are not the matrix of a linear
    layer are unchanged. Fused experts are separated if transformers can load them that way. A model
    that already has `scheme` is returned as it is, unless `ignore` is given. Any other quantized
    model is dequantized first.

    The call takes a snapshot of any tensor that is not frozen, which copies that tensor. It blocks
    only as `dequantize` does, for a quantized model. Codes and scales are computed each time they
    are read. Reading raises `OverflowError` if a matrix contains NaN or infinity.

    Args:
        weights: A weight map, or a nested tree of arrays.
        scheme: "fp8" or "int8", which have a scale for each output channel; "fp8-block", which has
            one for each block of 128 by 128 values; or "int4", which has one for each group.
        group_size: For "int4", the number of consecutive values in a row that share a scale.
        ignore: Globs of more layers to leave unchanged. A glob may match the name of a tensor, of
            its module, or of a module that contains it.

    Returns:
        A new `WeightMap`. Its config has the `quantization_config`, which `save` writes.

    Raises:
        ValueError: The scheme is unknown, `group_size` is not positive, or a glob matches nothing.
        ShapeError: `group_size` does not divide the number of columns of a layer.
        DTypeError: The model has no layer to quantize, or its library could not load the result.
    """
    check_options(scheme, group_size)
    source, group_size = as_weights(weights).snapshot(), index(group_size)
    globs = [ignore] if isinstance(ignore, str) else [*(ignore or ())]
    if not globs and has_scheme(source, scheme, group_size):
        return source  # new scales would round every value a second time
    model = dequantize_if_needed(source)
    config = model.description.read_config()
    config = without_settings(config) if isinstance(config, dict) else {}
    model, ignored = _separate_experts(model, config, _ignored(model, globs))
    rules = layers.default_rules(model, config)
    linear = layers.linear_layers(model, config, rules)
    names = _choose_layers(model, linear, ignored)
    _check_fused_experts(source, model, ignored)
    _check_loadable(config, SCHEMES[scheme], ignores_layers=len(names) < len(linear))
    schemes = _assign_schemes(model, names, SCHEMES[scheme], group_size)

    def encode_layer(name: str, weight: BaseFloatArray) -> dict[str, BaseFloatArray]:
        own = schemes["experts" if "experts" in schemes and _is_expert(name) else "dense"]
        return _stored_tensors(name, weight, own, group_size)

    stored = map_distinct(encode_layer, {name: model[name] for name in names})
    items = [
        (name + suffix, tensor)
        for name, array in model.items()
        for suffix, tensor in stored.get(name, {"": array}).items()
    ]
    if taken := [name + x for name in names for x in stored[name] if x and name + x in model]:
        raise DTypeError(f"The model already has {format_names(taken, 3)}. Remove or rename them.")
    settings = _settings(schemes, group_size, layers.ignore_list(model, names, rules))
    return with_config(model._derive(items), config | {"quantization_config": settings})


def check_options(scheme: str, group_size: int) -> None:
    """Raise if `scheme` and `group_size` are not valid arguments of `quantize`."""
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"The scheme {quoted(scheme)} is unknown. Use {format_list(SCHEMES)}.")
    if isinstance(group_size, bool) or not hasattr(group_size, "__index__") or group_size < 1:
        raise ValueError(f"The group size must be a positive integer, not {group_size!r}.")


def has_scheme(model: WeightMap, scheme: str, group_size: int) -> bool:
    """Return whether a model is quantized as `quantize` would do it with `scheme`."""
    settings = settings_in(model.description.read_config())
    wanted = _settings({"dense": SCHEMES[scheme]}, group_size, [])

    def layouts(settings: Config) -> set[str]:
        keys = "num_bits", "type", "symmetric", "strategy", "group_size", "block_structure"
        return {
            str([(group.get(part) or {}).get(key) for part in _QUANTIZED_PARTS for key in keys])
            for group in (settings.get("config_groups") or {}).values()
        }

    parts = {name.rpartition(".")[2] for name in model}
    return (
        all(settings.get(key) == wanted[key] for key in ("quant_method", "format"))
        and parts & {"weight_scale", "weight_g_idx"} == {"weight_scale"}
        and layouts(settings) == layouts(wanted)
    )


def _separate_experts(
    model: WeightMap, config: Config, ignored: set[str]
) -> tuple[WeightMap, set[str]]:
    """Replace fused experts with one matrix for each expert and projection, if that can be loaded.

    Returns the new model, and the names in it of the tensors that were in `ignored`.
    """
    family = family_of(config)
    # A family with renames would also need its stored names back, for vLLM.
    if family is None or family.axes != "out, in" or family.renames:
        return model, ignored
    if ignored.issuperset(layers.fused_experts(model)):
        return model, ignored
    tensors, new_ignored = dict[str, BaseFloatArray](), set[str]()
    for name, array in model.items():
        group = as_separate(name, array.shape, family)
        parts = group.unfuse(array) if group else {name: array}
        tensors |= parts
        new_ignored.update(parts if name in ignored else ())
    return model._derive(tensors.items()), new_ignored


def _check_fused_experts(source: WeightMap, model: WeightMap, ignored: set[str]) -> None:
    """Warn that fused experts stay unquantized, or raise if they are quantized in `source`."""
    if not (fused := [name for name in layers.fused_experts(model) if name not in ignored]):
        return
    share = sum(model[name].size for name in fused) / sum(x.size for x in model.values())
    problem = (
        f"compressed-tensors has no layout for the fused experts {format_names(fused, 2)}, which "
        f"are {share:.0%} of the model's values."
    )
    if any(name not in source or source[name].dtype != model[name].dtype for name in fused):
        raise DTypeError(
            f"{problem} They are quantized now and would not be afterwards, so the model would "
            'grow. Keep the model as it is, or ignore "*.experts" to accept that.'
        )
    warn(f"{problem} They stay unquantized.")


def _check_loadable(config: Config, scheme: _Scheme, ignores_layers: bool) -> None:
    """Raise DTypeError if the model's library would not load the quantized model correctly."""
    if "_diffusers_version" in config:
        raise DTypeError(
            "This is a diffusers model, and diffusers cannot load the compressed-tensors layout. "
            "Cast the model instead, or let diffusers quantize it as it loads."
        )
    own_types = layers.model_types(config)
    if types := sorted(own_types & layers.UNLOADABLE_TYPES):
        raise DTypeError(
            f"transformers rearranges the layers of a {quoted(types[0])} model as it loads them, "
            "and would not load them correctly if they were quantized here. Quantize this model "
            "with llmcompressor, which loads it first."
        )
    if scheme.bits != FLOAT8 and (types := sorted(own_types & layers.UNPACKABLE_TYPES)):
        raise DTypeError(
            f"transformers cannot load a {quoted(types[0])} model whose layers are packed into "
            'integers. Use "fp8" instead.'
        )
    if ignores_layers and (types := sorted(own_types & layers.RENAMED_TYPES)):
        raise DTypeError(
            f"transformers renames the layers of a {quoted(types[0])} model as it loads them, so "
            "it would not recognize the ignored ones. Quantize this model without ignoring any."
        )


def _is_expert(name: str) -> bool:
    return bool(re.match(layers.EXPERT, name))


def _choose_layers(model: WeightMap, linear: list[str], ignored: set[str]) -> list[str]:
    """Return the tensors among `linear` that are to be quantized."""
    tied = {model[name]._fa_source.identity() for name in ignored}
    names = [
        name
        for name in linear
        if is_floating((x := model[name]).dtype) and x.dtype.itemsize > 1 and x.size
        if x._fa_source.identity() not in tied
    ]
    if linear and not names:
        raise DTypeError(
            f"There is no layer to quantize, since each of {format_names(linear, 3)} is ignored, "
            "empty, or not of a floating-point dtype with at least 16 bits."
        )
    if not names:
        raise DTypeError(
            f"There is no layer to quantize among {format_names(model, 3)}. Only the matrices of "
            'linear layers are quantized, whose names end in ".weight". The Conv1D layers of '
            "GPT-2 are not, since transformers could not load them. Cast such a model instead."
        )
    chosen = {*names}
    for group in _JOINED_IN_VLLM:
        for name in (x for x in linear if x.endswith(f".{group[0]}.weight")):
            parts = [f"{name.rsplit('.', 2)[0]}.{part}.weight" for part in group]
            if len({part in chosen for part in parts if part in model}) > 1:
                warn(
                    f"vLLM will not load this model, since only some of {format_list(parts)} are "
                    "quantized. For vLLM, ignore all of them or none."
                )
                break
    return names


def _ignored(model: WeightMap, globs: list[str]) -> set[str]:
    """Return the names of the tensors that match one of `globs`, or are in a module that does."""
    found = set[str]()
    for glob in globs:
        matches = compile_globs([glob, f"{glob}.*"], model)
        names = [*filter(matches, model)]
        if not names and not matches("lm_head.weight"):  # a tied head is not stored
            raise ValueError(f"The glob {quoted(glob)} matches none of {format_list(model, 3)}.")
        found.update(names)
    return found


def _assign_schemes(
    model: WeightMap, names: Collection[str], scheme: _Scheme, group_size: int
) -> dict[str, _Scheme]:
    """Check that the layers `names` fit `scheme`, and return the scheme for each kind of layer.

    The result has the key "dense", and also "experts" if those need a different scheme.
    """
    columns = {name: model[name].shape[1] for name in names}
    if scheme.strategy == "group" and (unfit := [x for x in names if columns[x] % group_size]):
        common = gcd(*columns.values())
        size = min(common & -common, DEFAULT_GROUP_SIZE)
        size = size if size >= _MIN_SUGGESTED_SIZE else common
        advice = f"Use a group size of {size}, which fits every layer"
        if size < _MIN_SUGGESTED_SIZE:
            advice = f'No size above {size} fits every layer. Use "int8", which has no groups'
        others = f" Nor does it fit {format_names(unfit[1:], 4)}." if unfit[1:] else ""
        raise ShapeError(
            f"{quoted(unfit[0])} has {columns[unfit[0]]} columns, which is not a multiple of the "
            f"group size, {group_size}.{others} {advice}, or ignore those layers."
        )
    experts = [name for name in layers.matrices_of(model) if _is_expert(name)]
    if scheme.bits != FLOAT8 and (skipped := [name for name in experts if name not in columns]):
        raise DTypeError(
            f"{format_names(skipped, 3)} would stay unquantized, and transformers cannot load such "
            'experts in a model of integer layers. Do not ignore them, or use "fp8".'
        )
    if scheme.strategy != "block":
        return {"dense": scheme}
    if any(size % _BLOCK for size in columns.values()):
        scheme = scheme._replace(activations=None)  # activations have no ragged groups
    if not any(name in columns for name in experts):
        return {"dense": scheme}
    warn(
        'The experts get a scale for each output channel, as with the scheme "fp8", since '
        "transformers cannot load experts that have a scale for each block."
    )
    return {"dense": scheme, "experts": SCHEMES["fp8"]}


def _stored_tensors(
    name: str, weight: BaseFloatArray, scheme: _Scheme, group_size: int
) -> dict[str, BaseFloatArray]:
    """Return the tensors that store a quantized matrix, by the suffix that is added to its name."""
    blocks = {"channel": (1, weight.shape[1]), "block": (_BLOCK, _BLOCK), "group": (1, group_size)}
    # transformers casts scales to the model's dtype, so a wider scale would only be rounded later.
    scale_dtype = weight.dtype if weight.dtype.itemsize <= 4 else as_dtype("float32")
    encoding = Encoding(scheme.bits, blocks[scheme.strategy], scale_dtype, scheme.bits != FLOAT8)
    codes, scales = encode(name, weight, encoding)
    if not encoding.packed:
        return {"": codes, "_scale": scales}
    shape = wrap(owned(np.array(weight.shape, np.int64)))
    return {"_packed": codes, "_scale": scales, "_shape": shape}


def _settings(schemes: Mapping[str, _Scheme], group_size: int, ignore: list[str]) -> Config:
    """Return the `quantization_config` for the result of `_assign_schemes`."""
    targets = {"dense": "Linear", "experts": f"re:{layers.EXPERT}"}
    sizes: dict[str, Config] = {
        "block": {"block_structure": [_BLOCK, _BLOCK]},
        "group": {"group_size": group_size},
    }
    storage = "float-quantized" if schemes["dense"].bits == FLOAT8 else "pack-quantized"
    groups: Config = {}
    for kind, (bits, strategy, activations) in schemes.items():
        codes = {"num_bits": bits or 8, "type": "int" if bits else "float", "symmetric": True}
        groups[f"group_{len(groups)}"] = {
            "targets": [targets[kind]],
            "format": storage,
            "weights": {**codes, "dynamic": False, "strategy": strategy, **sizes.get(strategy, {})},
            "input_activations": activations and {**codes, "dynamic": True, **activations},
        }
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
    }
