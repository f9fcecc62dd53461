"""The checkpoints that NVIDIA's ModelOpt exports: NVFP4, MXFP4, MXFP8, FP8, INT8, or a mixture."""

from collections.abc import Iterator

import numpy as np

from float_array._runtime.messages import quoted
from float_array.hf.config import Config
from float_array.models.quant.affine import Scaling, TensorNames, affine_layer, is_float8
from float_array.models.quant.float4 import (
    MX_GROUP_SIZE,
    NV_GROUP_SIZE,
    mxfp4_layer,
    nvfp4_layer,
    transposed,
)
from float_array.models.quant.layer import Layer, configured_sizes, required, section, unsupported
from float_array.weights.weight_map import WeightMap

_MAKER = "ModelOpt"

# The supported values of `quant_algo`, by the format of their weights.
_ALGORITHMS = {
    "NVFP4": ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"),
    "MXFP4": ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
    "MXFP8": ("MXFP8",),
    "FP8 blocks": ("FP8_PB_WO",),
    "FP8": ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"),
    "INT8": ("W8A16",),
}


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the quantized layers of a model.

    A config for mixed precision may name modules that the file stores under other names. So the
    config says which formats occur, and a layer's tensors say which of those the layer has.
    """
    sizes = _group_sizes(settings)
    for codes in code_names:
        is_fused = not codes.endswith("weight")  # stacked experts, such as "gate_up_proj"
        scales = f"{codes}_weight_scale" if is_fused else f"{codes}_scale"
        if scales not in weights:
            continue
        factor, dtype = f"{scales}_2", weights[codes].dtype
        if dtype != np.uint8:
            if is_float8(weights[codes]) or (dtype == np.int8 and "INT8" in sizes):
                yield _eight_bit_layer(weights, TensorNames(codes, scales), sizes)
        elif factor in weights and not settings:
            reason = "programs pack it differently, so pass the model's quantization config"
            raise unsupported("NVFP4", f"{quoted(codes)} has no config, and {reason} as config=")
        elif "MXFP4" in sizes and weights[scales].dtype == np.uint8 and factor not in weights:
            yield mxfp4_layer(weights, codes, codes, scales, _MAKER)
        elif "NVFP4" in sizes:
            yield _nvfp4_layer(weights, [codes, scales, factor], sizes["NVFP4"])


def _group_sizes(settings: Config) -> dict[str, set[int]]:
    """Return the group sizes that a config states for each format that it uses."""
    entries = [settings] if settings.get("quant_algo") else []
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = section(settings, "quantized_layers")
        entries = [section(layers, name) for name in layers]
    elif entries:  # config.json may have the size only in a group
        groups = section(settings, "config_groups")
        entries += [settings | section(x, "weights") for x in groups.values()]
    sizes: dict[str, set[int]] = {}
    for entry in entries:
        name, size = str(entry.get("quant_algo")).upper(), entry.get("group_size")
        kind = next((kind for kind, names in _ALGORITHMS.items() if name in names), None)
        if kind is None:
            raise unsupported(_MAKER, f"the algorithm is {quoted(name)}")
        sizes.setdefault(kind, set()).update(configured_sizes([size] if size else []))
    return sizes


def _nvfp4_layer(weights: WeightMap, stored: list[str], sizes: set[int]) -> Layer:
    codes, scales, _ = stored
    tensors = {name: required(weights, name, codes) for name in stored}
    # The stacked experts of Llama 4 and gpt-oss are packed along their second axis.
    packed, grid = tensors[codes].shape, tensors[scales].shape
    is_transposed = len(packed) == len(grid) == 3 and packed[2] == grid[2]
    if is_transposed:
        tensors |= {name: tensors[name].transpose(0, 2, 1) for name in (codes, scales)}
    width, groups = ((0, *tensors[name].shape)[-1] for name in (codes, scales))
    size = next((n for n in sizes if n * groups == 2 * width), min(sizes, default=NV_GROUP_SIZE))
    layer = nvfp4_layer(tensors, codes, stored, _MAKER, np.multiply, size)
    return transposed(layer) if is_transposed else layer


def _eight_bit_layer(weights: WeightMap, stored: TensorNames, sizes: dict[str, set[int]]) -> Layer:
    codes, scales, scalings = weights[stored.codes], weights[stored.scales], [Scaling()]
    if scales.dtype == np.uint8 and "MXFP8" in sizes:
        scalings = [Scaling(block=(MX_GROUP_SIZE,), exponents=True)]
    elif "FP8 blocks" in sizes:
        scalings = [Scaling(block=(n, n)) for n in sizes["FP8 blocks"] or [128]]
    if (codes.ndim, scales.ndim) == (2, 4) and scales.shape[1::2] == (1, 1):
        scales = scales.reshape(scales.shape[::2])
    elif codes.ndim == 3 and scales.shape == codes.shape[::2] != codes.shape[:2]:
        scales = scales[:, None]  # stacked experts that have their outputs on the last axis
    tensors = {stored.codes: codes, stored.scales: scales}
    return affine_layer(tensors, stored.codes, stored, scalings, _MAKER)
