"""The MXFP4 experts of DeepSeek V4, whose config has `expert_dtype: fp4`. Other layers are FP8."""

from collections.abc import Iterator

from float_array._runtime.messages import quoted
from float_array.arrays.base import wrap
from float_array.formats.packed import is_packed, stored_source
from float_array.hf.config import Config
from float_array.models.quant.float4 import mxfp4_layer
from float_array.models.quant.fp8 import scales_of
from float_array.models.quant.layer import Layer, unsupported
from float_array.weights.weight_map import WeightMap


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the experts whose codes are int8 bytes, or torch's packed float4 dtype."""
    if (kind := settings.get("expert_dtype")) not in (None, "fp8", "fp4"):
        raise unsupported("fp8", f"the experts are {quoted(kind)}")
    for codes in code_names if kind == "fp4" else ():
        packed = weights[codes]
        if is_packed(packed) and packed.dtype == "float4_e2m1fn" and packed.shape[-1] % 2 == 0:
            packed = wrap(stored_source(packed)).reshape(*packed.shape[:-1], packed.shape[-1] // 2)
        if packed.dtype.name in ("int8", "uint8") and (scales := scales_of(weights, codes)):
            tensors = {codes: packed, scales: weights[scales]}
            yield mxfp4_layer(tensors, codes, codes, scales, "DeepSeek")
