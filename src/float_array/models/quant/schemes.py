"""The table of the quantization schemes that `dequantize` supports. `layer.py` has the contract."""

from typing import NamedTuple

from float_array._runtime.messages import format_list
from float_array.hf.quantization import quantization_of, settings_of
from float_array.models.quant import (
    awq,
    bitsandbytes,
    comfyui,
    compressed_tensors,
    deepseek,
    fp8,
    gpt_oss,
    gptq,
    mlx,
    modelopt,
)
from float_array.models.quant.layer import Layer, LayerFinder, unsupported
from float_array.weights.weight_map import WeightMap


class Decoder(NamedTuple):
    """A row of `DECODERS`: which models may use a scheme, and how to find the scheme's layers."""

    name: str
    methods: tuple[str | None, ...]  # values of `quant_method`; None is a model without a config
    find: LayerFinder


# Every row that lists a model's `quant_method` is tried in this order, so a model may mix schemes.
DECODERS = [
    # ComfyUI comes first, because it uses other schemes' names for different layouts.
    Decoder("ComfyUI", (None, "fp8", "mxfp8", "modelopt"), comfyui.find),
    Decoder("fp8", (None, "fp8", "fbgemm_fp8", "mxfp8"), fp8.find),
    Decoder("DeepSeek", ("fp8",), deepseek.find),
    Decoder("gpt-oss", (None, "mxfp4"), gpt_oss.find),
    Decoder("compressed-tensors", ("compressed-tensors",), compressed_tensors.find),
    Decoder("ModelOpt", (None, "modelopt"), modelopt.find),
    Decoder("GPTQ", (None, "gptq"), gptq.find),
    Decoder("AWQ", ("awq",), awq.find),
    Decoder("bitsandbytes", (None, "bitsandbytes"), bitsandbytes.find),
    Decoder("MLX", ("mlx",), mlx.find),
]


def find_layers(weights: WeightMap) -> list[Layer]:
    """Return the quantized layers of a model that can be dequantized, without reading weights.

    Codes that no scheme recognizes are skipped.

    Raises:
        DTypeError: The config names a method or a variant that is not supported.
        ShapeError: The tensors of a layer are incomplete, or their shapes do not fit together.
        FormatError: The config is malformed.
    """
    settings = settings_of(weights)
    method = settings.get("quant_method")
    if not (decoders := [x for x in DECODERS if method in x.methods]):
        known = dict.fromkeys(name for x in DECODERS for name in x.methods if name)
        raise unsupported(method, f"the supported methods are {format_list([*known], len(known))}")
    _, code_names = quantization_of(weights) or ("", [])
    layers: dict[str, Layer] = {}
    for decoder in decoders:
        layers |= {layer.name: layer for layer in decoder.find(weights, code_names, settings)}
        taken = {name for layer in layers.values() for name in layer.stored}
        code_names = [name for name in code_names if name not in taken]
    return list(layers.values())
