"""The NF4, FP4 and int8 layers of bitsandbytes.

A 4-bit weight is flattened, and each block of values has one scale, called its `absmax`. With
nested quantization, the scales are 8-bit codes too. An int8 weight has one scale for each row.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import isfinite, prod
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region
from float_array.errors import FormatError, ShapeError
from float_array.hf.config import Config
from float_array.kernels.casts import checked_cast, widen
from float_array.models.quant.four_bit import decode_four_bit
from float_array.models.quant.integers import of_kind
from float_array.models.quant.layer import Layer, is_size, required, unsupported
from float_array.models.quant.linear import in_model_layout
from float_array.sources.base import BLOCK_SIZE, ReadGenerator, Source
from float_array.sources.cached import cache_if_remote
from float_array.weights.weight_map import WeightMap

# NF4's values are quantiles of a normal distribution. The FP4 of bitsandbytes is not the E2M1
# format of MXFP4: its codes are in another order, and its smallest value differs.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / 12
TABLES = {
    "nf4": np.array([
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ], np.float32),
    "fp4": np.concatenate([_FP4, -_FP4]),
}  # fmt: skip
_STATE = ".quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 4096
_FLOATS = "floating-point numbers"


def find(weights: WeightMap, code_names: list[str], _: Config) -> Iterator[Layer]:
    """Yield the bitsandbytes layers of a model. Each layer records its own settings."""
    states = {name.partition(_STATE)[0]: name for name in weights if _STATE in name}
    for codes in code_names:
        if codes in states:
            yield in_model_layout(weights, _four_bit_layer(weights, codes, states[codes]))
        elif codes.endswith("weight") and codes.removesuffix("weight") + "SCB" in weights:
            yield in_model_layout(weights, _int8_layer(weights, codes))


def _four_bit_layer(weights: WeightMap, codes: str, state_name: str) -> Layer:
    if (kind := state_name.partition(_STATE)[2]) not in TABLES:
        raise unsupported("bitsandbytes", f"the type of {quoted(codes)} is {quoted(kind)}")
    is_nested = f"{codes}.nested_absmax" in weights or f"{codes}.nested_quant_map" in weights
    state = _read_state(weights[state_name], state_name, is_nested)
    shape, size, packed = tuple(state["shape"]), state["blocksize"], weights[codes]
    if packed.size != -(-prod(shape) // (2 * packed.dtype.itemsize)):
        raise ShapeError(
            f"{quoted(codes)} has {packed.nbytes:,} bytes, which is not 4 bits for each value of "
            f"its shape {shape}. It may be one rank's part of the weight, or may have been cast."
        )
    count, stored = -(-prod(shape) // size), [codes, state_name]

    def part(suffix: str, length: int, holds: str = _FLOATS) -> BaseFloatArray:
        stored.append(name := f"{codes}.{suffix}")
        return of_kind(required(weights, name, codes, (length,)), name, holds)

    scales: BaseFloatArray
    if "nested_offset" in state:
        step = state["nested_blocksize"]
        arrays = part("absmax", count, "uint8"), part("nested_quant_map", 256)
        outer = part("nested_absmax", -(-count // step))
        scales = wrap(_NestedScales(*arrays, outer, step, state["nested_offset"]))
    else:
        scales = part("absmax", count)
    # Like bitsandbytes, decode with the type's own table, and not with this stored copy of it.
    stored += [name for name in [f"{codes}.quant_map"] if name in weights]
    decode = partial(_decode_four_bit, codes, packed, scales, shape, size, TABLES[kind])
    return Layer(codes, stored, "bitsandbytes", shape, decode, kind)


def _read_state(array: BaseFloatArray, name: str, is_nested: bool) -> Config:
    """Return a 4-bit layer's shape and block sizes, which are stored as JSON in a uint8 tensor."""
    state: Any = None
    if array.dtype == np.uint8 and array.size <= _MAX_STATE_BYTES:
        content = array.data().tobytes()
        with suppress(ValueError, RecursionError):
            state = json.loads(content)
    if isinstance(state, dict) and isinstance(shape := state.get("shape"), list) and shape:
        sizes, offset = [*shape, state.get("blocksize")], state.get("nested_offset", 0.0)
        if is_nested or "nested_offset" in state:
            sizes, offset = [*sizes, state.get("nested_blocksize")], state.get("nested_offset")
        are_sizes = all(map(is_size, sizes)) and len(shape) <= 8
        if are_sizes and type(offset) is float and isfinite(offset):
            return state
    raise FormatError(
        f"{quoted(name)} is not the JSON that describes a bitsandbytes layer. "
        "Download the model again."
    )


def _decode_four_bit(
    name: str,
    packed: BaseFloatArray,
    scales: BaseFloatArray,
    shape: Shape,
    size: int,
    table: NDArray,
    dtype: DType,
) -> BaseFloatArray:
    # Blocks and bytes may continue from one row into the next. Such a weight is decoded flat.
    has_whole_rows = shape[-1] % size == shape[-1] % (2 * packed.dtype.itemsize) == 0
    decoded = shape if has_whole_rows else (prod(shape),)
    packed, scales = (x.reshape((*decoded[:-1], -1)) for x in (packed, scales))
    weight = decode_four_bit(
        name, packed, decoded, dtype, table=table, group_size=size, scales=scales, high_first=True
    )
    return weight if has_whole_rows else weight.reshape(shape)


class _NestedScales(Source):
    """A lazy source of quantized scales: table[code] * (the scale of its block) + offset."""

    def __init__(
        self,
        codes: BaseFloatArray,
        table: BaseFloatArray,
        scales: BaseFloatArray,
        block_size: int,
        offset: float,
    ) -> None:
        inputs = codes._fa_source, cache_if_remote(table._fa_source), scales._fa_source
        # The weight inherits this block size, which spreads the cost of three more small reads.
        super().__init__(codes.shape, np.dtype(np.float32), inputs, preferred_size=8 * BLOCK_SIZE)
        self._codes, self._table, self._scales = inputs
        self._block_size, self._offset = block_size, offset

    def read(self, region: Region) -> ReadGenerator:
        (wanted,), size = region, self._block_size
        first, last = wanted.start // size, -(-wanted.stop // size)
        table = widen((yield self._table, (slice(0, 256),))).astype(np.float32, copy=False)
        values: NDArray = table.take((yield self._codes, region))
        scales = widen((yield self._scales, (slice(first, last),)))
        edges = (np.arange(first, last + 1) * size).clip(wanted.start, wanted.stop)
        with np.errstate(all="ignore"):
            values *= scales.repeat(edges[1:] - edges[:-1])
            values += np.float32(self._offset)
        return values


def _int8_layer(weights: WeightMap, codes: str) -> Layer:
    values = of_kind(weights[codes], codes, "int8")
    stored = [codes, name := codes.removesuffix("weight") + "SCB"]
    scales = of_kind(required(weights, name, codes, values.shape[:-1]), name, _FLOATS)
    if (layout := f"{codes}_format") in weights:
        stored.append(layout)
        if weights[layout].size != 1 or weights[layout].data().any():  # 0 means row by row
            raise unsupported("bitsandbytes", f"{quoted(codes)} is in a GPU's tiled layout")

    def decode(dtype: DType) -> BaseFloatArray:
        return blockwise(partial(_scale_rows, codes, dtype), values, scales[..., None], dtype=dtype)

    return Layer(codes, stored, "bitsandbytes", values.shape, decode)


def _scale_rows(name: str, dtype: DType, codes: NDArray, scales: NDArray) -> NDArray:
    with np.errstate(all="ignore"):
        values = codes * widen(scales)
        values *= 1 / 127  # a second rounding, as in bitsandbytes
    return checked_cast(values, dtype, name)
