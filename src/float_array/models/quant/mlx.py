"""The quantized layers of MLX: linear layers, embeddings, and experts stacked along a first axis.

`weight` has the codes in 32-bit words, packed along the last axis. In the "affine" mode, weight =
code * scale + bias. In the other modes the codes are small floats, and each scale is one byte.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype
from float_array.errors import ShapeError
from float_array.hf.config import Config
from float_array.kernels.casts import checked_cast, widen
from float_array.kernels.integers import unpack
from float_array.models.quant.affine import Expanded
from float_array.models.quant.four_bit import E2M1, decode_four_bit
from float_array.models.quant.integers import IntegerLayer, UnpackedCodes, of_kind, word_count
from float_array.models.quant.layer import (
    Layer,
    configured_module,
    configured_sizes,
    required,
    section,
    unsupported,
)
from float_array.weights.weight_map import WeightMap

# The bits of a code and the size of a group in each mode. Only "affine" allows others.
_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_NVFP4_RANGE = 6 * 448  # the largest code times the largest scale
_FLOATS = "floating-point numbers"


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the layers of an MLX model. The config has an entry for each layer that differs."""
    for codes in code_names:
        if codes.rpartition(".")[2] == "weight" and weights[codes].dtype == np.uint32:
            # As in MLX, what a layer's own entry omits is not taken from the model's settings.
            own = section(settings, configured_module(weights, codes)) or settings
            yield _layer(weights, codes, *_checked_settings(own))


def _checked_settings(settings: Config) -> tuple[str, int, int]:
    """Return a layer's mode, the bits of its codes, and the size of its groups."""
    if (mode := str(settings.get("mode") or "affine")) not in _MODES:
        raise unsupported("mlx", f"the mode is {quoted(mode)}")
    usual = _MODES[mode]
    sizes = [settings.get("bits") or usual[0], settings.get("group_size") or usual[1]]
    bits, size = configured_sizes(sizes)
    if bits not in _AFFINE_BITS or (mode != "affine" and (bits, size) != usual):
        raise unsupported("mlx", f"the mode is {mode} with {bits} bits in groups of {size}")
    return mode, bits, size


def _layer(weights: WeightMap, codes: str, mode: str, bits: int, size: int) -> Layer:
    words, stored = weights[codes], [codes]
    columns = words.shape[-1] * 32 // bits if words.ndim > 1 else 0
    if not columns or columns % size or word_count(columns, bits) != words.shape[-1]:
        raise ShapeError(
            f"{quoted(codes)} has shape {words.shape}, which does not fit {bits}-bit codes in "
            f"groups of {size}. Check that the config and the tensors belong to the same model."
        )
    shape, grid = (*words.shape[:-1], columns), (*words.shape[:-1], columns // size)

    def part(suffix: str, kind: str, *shapes: Shape) -> BaseFloatArray:
        stored.append(name := codes.removesuffix("weight") + suffix)
        return of_kind(required(weights, name, codes, *shapes), name, kind)

    if mode == "affine":
        scales, biases = part("scales", _FLOATS, grid), part("biases", _FLOATS, grid)
        layer = IntegerLayer(codes, shape, bits, size, words, scales, biases, adds=True)
        return Layer(codes, stored, "MLX", shape, layer.decode, f"int{bits}")
    arrays = [part("scales", "uint8", grid)]
    if mode == "nvfp4" and codes.removesuffix("weight") + "global_scale" in weights:
        largest = part("global_scale", _FLOATS, shape[:-2])  # one for each expert
        arrays.append(largest.reshape((*shape[:-2], 1, 1)))
    kind = as_dtype("float8_e4m3fn" if mode == "nvfp4" else "float8_e8m0fnu")
    scales = blockwise(partial(_scale_values, kind), *arrays, dtype=np.float32)
    if mode == "mxfp8":
        decode = partial(_decode_mxfp8, codes, words, shape, size, scales)
    else:
        four_bit = partial(decode_four_bit, codes, words, shape)
        decode = partial(four_bit, table=E2M1, group_size=size, scales=scales)
    return Layer(codes, stored, "MLX", shape, decode, mode)


def _scale_values(kind: DType, scales: NDArray, largest: NDArray | None = None) -> NDArray:
    """Return one-byte scales as float32. `largest` is the largest magnitude in an NVFP4 matrix."""
    values = widen(scales.view(kind))
    with np.errstate(all="ignore"):
        return values if largest is None else values * (widen(largest) / _NVFP4_RANGE)


def _decode_mxfp8(
    name: str, words: BaseFloatArray, shape: Shape, size: int, scales: BaseFloatArray, dtype: DType
) -> BaseFloatArray:
    codes = wrap(UnpackedCodes(words, 8, shape[-1], partial(unpack, bits=8)))
    block = (*[1] * (len(shape) - 1), size)
    expanded = wrap(Expanded(scales._fa_source, block, shape, None))
    return blockwise(partial(_scale_float8, name, dtype), codes, expanded, dtype=dtype)


def _scale_float8(name: str, dtype: DType, codes: NDArray, scales: NDArray) -> NDArray:
    with np.errstate(all="ignore"):
        values = widen(codes.view(as_dtype("float8_e4m3fn"))) * scales
    return checked_cast(values, dtype, name)
