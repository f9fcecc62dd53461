"""Float8 values with scales, and the integers of compressed-tensors."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from float_array._runtime.messages import quoted
from float_array.errors import FormatError
from float_array.formats.packed import is_packed
from float_array.hf.config import Config
from float_array.models.quant.affine import Scaling, TensorNames, affine_layer
from float_array.models.quant.layer import Layer, configured_sizes, section, unsupported
from float_array.weights.weight_map import WeightMap

_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_STRATEGIES = ("tensor", "channel", "group", "block", None)
_OTHER_SCALE_NAMES = ("scale", "qscale_weight", "scale_weight")  # DeepSeek, Mistral and ComfyUI


def fp8_layers(
    weights: WeightMap, code_names: list[str], settings: Config, integers: bool = False
) -> Iterator[Layer]:
    """Yield the layers that are stored as float8 values with scales, ready to be dequantized.

    With `integers`, layers of int8 values, or of values packed into int32s, are yielded too.
    """

    def first_present(*names: str) -> str | None:
        return next((name for name in names if name in weights), None)

    if settings.get("expert_dtype") not in (None, "fp8"):
        raise unsupported("fp8", f"the experts are {quoted(settings['expert_dtype'])}")
    scalings_of = _scalings_by_module(settings)
    for codes in code_names:
        name, dtype = codes.removesuffix("_packed"), weights[codes].dtype
        is_float8 = dtype.name.startswith("float8") and not is_packed(weights[codes])
        is_integer = integers and dtype == (np.int8 if name == codes else np.int32)
        is_supported = is_integer or (is_float8 and name == codes)
        other_names = (re.sub(r"\bweight$", suffix, name) for suffix in _OTHER_SCALE_NAMES)
        scales = first_present(f"{name}_scale_inv", f"{name}_scale", *other_names)
        if is_supported and scales and scales != codes and f"{name}_global_scale" not in weights:
            optional = (first_present(f"{name}_{x}") for x in ("zero_point", "shape", "g_idx"))
            stored = TensorNames(codes, scales, *optional)
            scalings = scalings_of(name.removesuffix(".weight"))
            yield affine_layer(
                weights, name, stored, settings, scalings, "compressed-tensors" * integers
            )


def compressed_tensors_layers(
    weights: WeightMap, code_names: list[str], settings: Config
) -> Iterator[Layer]:
    """Return the quantized layers of a model in the compressed-tensors format.

    Raises DTypeError unless each weight is simply (quantized value - zero point) * scale.
    """
    refuse = partial(unsupported, settings["quant_method"])
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            raise refuse(f"the config has a {key}")
    if (sparse := section(settings, "sparsity_config").get("format")) not in (None, "dense"):
        raise refuse(f"the format is {quoted(sparse)}")
    for group in _groups(settings) or [{}]:
        layer = section(group, "weights")
        if (storage := group.get("format") or settings.get("format")) not in _FORMATS:
            raise refuse(f"the format is {quoted(storage)}")
        if layer.get("strategy") not in _STRATEGIES:
            raise refuse(f"the strategy is {quoted(layer['strategy'])}")
        if storage == "pack-quantized" and layer.get("num_bits", 8) not in (4, 8):
            raise refuse(f"the codes have {quoted(layer['num_bits'])} bits")
    return fp8_layers(weights, code_names, settings, integers=True)


def _scalings_by_module(settings: Config) -> Callable[[str], list[Scaling]]:
    """Return a function from a module's name to the quantization settings that it may have.

    There can be several, because a quantization config may select modules by class, and a
    checkpoint does not record the class of a module.
    """
    groups = _groups(settings)
    targets = {str(target): group for group in groups for target in group.get("targets") or ()}
    classes = [group for target, group in targets.items() if re.match(r"[A-Z]\w*$", target)]
    patterns = [(_compiled(key), targets[key]) for key in sorted(targets) if key.startswith("re:")]

    def scalings(module: str) -> list[Scaling]:
        if not groups:
            return [Scaling(block=configured_sizes(settings.get("weight_block_size") or ()))]
        # As in compressed-tensors, an exact name takes precedence over a pattern.
        named = targets.get(module) or next((x for p, x in patterns if p.match(module)), None)
        return [_scaling(group["weights"]) for group in ([named] if named else classes or groups)]

    return scalings


def _scaling(layer: Config) -> Scaling:
    size, block = layer.get("group_size"), layer.get("block_structure") or ()
    if isinstance(block, str):  # older versions wrote "128x128"
        block = [int(n) for n in re.findall(r"\d+", block)]
    block = configured_sizes(block or ([size] if size not in (None, -1) else ()))
    (bits,) = configured_sizes([layer.get("num_bits", 8)])
    return Scaling(bits, block, bool(layer.get("symmetric", True)))


def _compiled(target: str) -> re.Pattern[str]:
    try:
        return re.compile(target.removeprefix("re:"))
    except re.error as error:
        raise FormatError(f"The quantization_config has {quoted(target)}: {error}.") from None


def _groups(settings: Config) -> list[Config]:
    """Return the entries of a compressed-tensors "config_groups" that quantize weights."""
    return [x for x in section(settings, "config_groups").values() if section(x, "weights")]
