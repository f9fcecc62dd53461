"""`dequantize`, which replaces a model's quantized layers with ordinary floating-point weights.

This module does what all schemes share. `schemes.py` has the table of the schemes.
"""

import re
from typing import Any

from float_array._runtime.messages import quoted
from float_array.base.dtypes import DType
from float_array.errors import DTypeError
from float_array.hf.config import model_dtype, with_config
from float_array.hf.quantization import (
    METADATA_KEY,
    quantization_of,
    settings_in,
    settings_of,
    without_settings,
)
from float_array.kernels.casts import floating_dtype
from float_array.models.quant.layer import unsupported
from float_array.models.quant.schemes import find_layers
from float_array.weights.weight_map import WeightMap, as_weights

# The scales of a layer's activations, which only a quantized model needs.
_ACTIVATION_SUFFIXES = (
    *(".input_scale", ".input_scale_ub", ".input_zero_point", ".scale_input"),
    *(".output_scale", ".output_zero_point", ".activation_scale", "_activation_scale"),
    *(".qscale_act", ".fake_quantizer.qscale_act", ".input_global_scale", "_input_scale"),
)
# Tensors that change what a layer computes, so its decoder must either use them or be refused.
_PARAMETER_SUFFIXES = (
    *(".pre_quant_scale", ".svdquant_lora_a", ".weight_zero_point", ".weight_g_idx"),
    *(".weight_global_scale", ".weight_scale_2"),
)
_COMFYUI_MARKER = re.compile(r"(^|\.)(scaled_fp8|comfy_quant)$")  # marks a model as quantized
_KV_CACHE_SCALE = re.compile(
    r"(attn|attention|_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$"
    r"|\b(q|k|v|kv)_fake_quantizer\.qscale_act$|\b(k_proj\.k|v_proj\.v)_bias$"
)


def dequantize(weights: Any, dtype: Any = "bfloat16", *, config: Any = None) -> WeightMap:
    """Return a lazy weight map in which each quantized layer is an ordinary weight of `dtype`.

    The supported schemes are FP8, MXFP8, MXFP4, NVFP4, the integers of compressed-tensors, GPTQ,
    AWQ, bitsandbytes and MLX. A model may mix schemes. Scales and zero points are dropped from the
    result, and so is the config's `quantization_config`. Other tensors are unchanged.

    The call takes a snapshot of any tensor that is not frozen, which copies that tensor. It blocks
    only to read the small tensors that hold a layer's shape or settings. The weights are computed
    each time they are read.

    Args:
        weights: A weight map, or a nested tree of arrays.
        dtype: The floating-point dtype of the dequantized weights, of at least 16 bits.
        config: The model's `quantization_config`, as a dict. A weight map that was loaded from a
            model folder already has it.

    Returns:
        A new `WeightMap`.

    Raises:
        DTypeError: The scheme is not supported, some codes have no scales, or `dtype` is
            unsuitable.
        ShapeError: The shapes of a layer's codes, scales or zero points do not fit together.
        FormatError: The model's config or quantization config is malformed.
    """
    target = floating_dtype(dtype, "dequantize()")
    if target.itemsize < 2:
        raise DTypeError(
            f"{target} is too narrow to hold the weights without their scales. "
            'Choose a wider type, such as "bfloat16".'
        )
    if not isinstance(config, dict | None):
        raise DTypeError(f"config must be a quantization_config dict, not {type(config).__name__}.")
    model = as_weights(weights).snapshot()
    model_config = model.description.config
    if config is not None:
        # A decoder may need the rest of the model's config, such as its "model_type".
        rest = without_settings(model_config) if isinstance(model_config, dict) else {}
        given = config if settings_in(config) else {"quantization_config": config}
        model = with_config(model, rest | given)
        model.description = model.description._replace(quantization_file=None)
    settings = settings_of(model)
    scheme, code_names = quantization_of(model) or ("", [])
    layers = {layer.stored[0]: layer for layer in find_layers(model)}
    dropped = {name for name in model if layers and _COMFYUI_MARKER.search(name)}
    for layer in layers.values():
        module = layer.name.removesuffix(".weight")
        dropped.update(layer.stored, (module + suffix for suffix in _ACTIVATION_SUFFIXES))
        for name in (module + suffix for suffix in _PARAMETER_SUFFIXES):
            if name in model and name not in layer.stored:
                raise unsupported(layer.scheme, f"the layer also depends on {quoted(name)}")
    for name in code_names:
        # A model may have integer lookup tables, which are not codes.
        is_table = settings and model[name].dtype.itemsize > 1 and "weight" not in name
        if not (name in dropped or is_table or _KV_CACHE_SCALE.search(name)):
            raise unsupported(scheme, f"{quoted(name)} has no scales of a kind that is known")
    items, decoded = [], {}
    for name, array in model.items():
        if name in layers:
            layer = layers[name]
            identity = tuple([model[part]._fa_source.identity() for part in layer.stored])
            if identity not in decoded:  # tied layers share one result
                decoded[identity] = layer.decode(target)
            items.append((layer.name, decoded[identity]))
        elif name not in dropped and not ((settings or layers) and _KV_CACHE_SCALE.search(name)):
            items.append((name, array))
    result = model._derive(items)
    result.description = result.description._replace(quantization_file=None)
    if layers:
        result.metadata.pop(METADATA_KEY, None)
    is_readable = isinstance(model_config, dict)
    return with_config(result, without_settings(model_config) if is_readable else model_config)


def activation_scales(weights: WeightMap) -> list[str]:
    """Return the names of the scales for activations and the KV cache, which `dequantize` drops."""
    return [x for x in weights if x.endswith(_ACTIVATION_SUFFIXES) or _KV_CACHE_SCALE.search(x)]


def dequantize_if_needed(weights: WeightMap, dtype: DType | None = None) -> WeightMap:
    """Dequantize a model to `dtype`, or by default to the dtype that its config names.

    A model that is not quantized is returned unchanged.
    """
    if quantization_of(weights) is None:
        return weights
    return dequantize(weights, model_dtype(weights) if dtype is None else dtype)
