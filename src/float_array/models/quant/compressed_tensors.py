"""The formats of compressed-tensors, which llm-compressor writes: integers, FP8, MX and NVFP4."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.errors import FormatError
from float_array.hf.config import Config
from float_array.models.quant.affine import Scaling, TensorNames, affine_layer, is_float8
from float_array.models.quant.float4 import mxfp4_layer, nvfp4_layer
from float_array.models.quant.fp8 import scales_of
from float_array.models.quant.layer import (
    Layer,
    configured_module,
    configured_sizes,
    required,
    section,
    unsupported,
)
from float_array.weights.weight_map import WeightMap

_MAKER = "compressed-tensors"
_MXFP4, _NVFP4 = "mxfp4-pack-quantized", "nvfp4-pack-quantized"
_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp8-quantized"),
    *(_MXFP4, _NVFP4),
)
_STRATEGIES = ("tensor", "channel", "group", "block", None)


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the quantized layers of a model. Each group of the config may have another format."""
    formats, scalings_of = _checked_formats(settings), _scalings_by_module(settings)
    for codes in code_names:
        name, dtype = codes.removesuffix("_packed"), weights[codes].dtype
        scales, factor = f"{name}_scale", f"{name}_global_scale"
        if name != codes and dtype == np.uint8:
            has_exponents = scales in weights and weights[scales].dtype == np.uint8
            if _MXFP4 in formats and (has_exponents or _NVFP4 not in formats):
                yield mxfp4_layer(weights, name, codes, scales, _MAKER)
            elif _NVFP4 in formats:
                yield nvfp4_layer(weights, name, [codes, scales, factor], _MAKER, np.divide)
            continue
        is_plain = dtype == np.int8 or is_float8(weights[codes])
        if (is_plain if name == codes else dtype == np.int32) and (
            found := scales_of(weights, name)
        ):
            zeros, groups = (
                x if x in weights else None for x in (f"{name}_zero_point", f"{name}_g_idx")
            )
            shape = f"{name}_shape"
            if name != codes:
                required(weights, shape, codes)
            stored = TensorNames(codes, found, zeros, None if name == codes else shape, groups)
            scalings = scalings_of(configured_module(weights, codes))
            layer = affine_layer(weights, name, stored, scalings, _MAKER)
            if shape in weights and not stored.shape:
                layer.stored.append(shape)
            yield layer


def _format(group: Config, settings: Config) -> Any:
    return group.get("format") or settings.get("format")


def _checked_formats(settings: Config) -> list[str]:
    """Return the formats that a config uses, and raise DTypeError for any that is unsupported."""
    refuse = partial(unsupported, _MAKER)
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            raise refuse(f"the config has a {key}")
    if (sparse := section(settings, "sparsity_config").get("format")) not in (None, "dense"):
        raise refuse(f"the format is {quoted(sparse)}")
    formats = []
    for group in _groups(settings) or [{}]:
        layer, storage = section(group, "weights"), _format(group, settings)
        strategies = (*_STRATEGIES, "tensor_group") if storage == _NVFP4 else _STRATEGIES
        if storage not in _FORMATS:
            raise refuse(f"the format is {quoted(storage)}")
        if layer.get("strategy") not in strategies:
            raise refuse(f"the strategy is {quoted(layer['strategy'])}")
        if storage == "pack-quantized" and layer.get("num_bits", 8) not in (4, 8):
            raise refuse(f"the codes have {quoted(layer['num_bits'])} bits")
        if storage in (_MXFP4, _NVFP4) and not layer.get("symmetric", True):
            raise refuse(f"the format {quoted(storage)} has zero points")
        formats.append(storage)
    return formats


def _scalings_by_module(settings: Config) -> Callable[[str], list[Scaling]]:
    """Return a function from a module's name to the quantization settings that it may have.

    There can be several, because a quantization config may select modules by class, and a
    checkpoint does not record the class of a module.
    """
    groups = _groups(settings)
    targets = {str(target): group for group in groups for target in _targets(group)}
    classes = [group for target, group in targets.items() if re.match(r"[A-Z]\w*$", target)]
    patterns = [(_compiled(key), targets[key]) for key in sorted(targets) if key.startswith("re:")]

    def scalings(module: str) -> list[Scaling]:
        if not groups:
            return [Scaling()]
        # As in compressed-tensors, an exact name takes precedence over a pattern.
        named = targets.get(module) or next((x for p, x in patterns if p.match(module)), None)
        return [_scaling(group, settings) for group in ([named] if named else classes or groups)]

    return scalings


def _targets(group: Config) -> list[Any]:
    if not isinstance(targets := group.get("targets") or [], list | tuple):
        raise FormatError(f"The quantization_config has {quoted(targets)} where a list belongs.")
    return list(targets)


def _scaling(group: Config, settings: Config) -> Scaling:
    layer, exponents = group["weights"], _format(group, settings) == "mxfp8-quantized"
    size, block = layer.get("group_size"), layer.get("block_structure") or ()
    if isinstance(block, str):  # older versions wrote "128x128"
        block = [int(n) for n in re.findall(r"\d+", block)]
    block = configured_sizes(block or ([size] if size not in (None, -1) else ()))
    (bits,) = configured_sizes([layer.get("num_bits", 8)])
    return Scaling(bits, block, bool(layer.get("symmetric", True)), exponents)


def _compiled(target: str) -> re.Pattern[str]:
    try:
        return re.compile(target.removeprefix("re:"))
    except re.error as error:
        raise FormatError(f"The quantization_config has {quoted(target)}: {error}.") from None


def _groups(settings: Config) -> list[Config]:
    """Return the entries of a compressed-tensors "config_groups" that quantize weights."""
    return [x for x in section(settings, "config_groups").values() if section(x, "weights")]
