"""Float8 values with a scale for each tensor, channel or block, as in DeepSeek V3 and Mistral."""

import re
from collections.abc import Iterator

from float_array.hf.config import Config
from float_array.models.quant.affine import Scaling, TensorNames, affine_layer, is_float8
from float_array.models.quant.layer import Layer, configured_sizes
from float_array.weights.weight_map import WeightMap

_OTHER_SCALE_NAMES = ("scale", "qscale_weight", "scale_weight")  # DeepSeek, Mistral and ComfyUI


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the layers that are stored as float8 values with scales."""
    is_mx = settings.get("quant_method") == "mxfp8"
    block = configured_sizes(settings.get("weight_block_size") or ((1, 32) if is_mx else ()))
    scaling = Scaling(block=block, exponents=is_mx or settings.get("scale_fmt") == "ue8m0")
    for codes in code_names:
        if is_float8(weights[codes]) and (scales := scales_of(weights, codes)):
            zeros = f"{codes}_zero_point" if f"{codes}_zero_point" in weights else None
            yield affine_layer(weights, codes, TensorNames(codes, scales, zeros), [scaling])


def scales_of(weights: WeightMap, name: str) -> str | None:
    """Return the name of the scales of the weight `name`, in any usual spelling, or None."""
    others = (re.sub(r"\bweight$", suffix, name) for suffix in _OTHER_SCALE_NAMES)
    names = f"{name}_scale_inv", f"{name}_scale", *others  # "scale_inv" is multiplied too
    return next((x for x in names if x in weights and x != name), None)
