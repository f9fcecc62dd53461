"""MXFP4 and NVFP4, the two formats of 4-bit floats, apart from how each maker names the tensors.

Both store two E2M1 values in a byte, with the first in the low four bits. MXFP4 has a power of two
as the scale of every 32 values. NVFP4 has a float8 scale for every 16 values, and a float32 factor
for the whole tensor.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray, Shape, is_floating
from float_array.base.regions import Region, region_shape, relative_to, split_by_size
from float_array.errors import ShapeError
from float_array.kernels.casts import widen
from float_array.kernels.copy import copy_into
from float_array.models.quant.affine import powers_of_two
from float_array.models.quant.four_bit import E2M1, decode_four_bit
from float_array.models.quant.layer import Layer, required, unsupported
from float_array.sources.base import BLOCK_SIZE, ReadGenerator, Source, run_reader

MX_GROUP_SIZE, NV_GROUP_SIZE = 32, 16


def mxfp4_layer(
    tensors: Mapping[str, BaseFloatArray], name: str, codes: str, scales: str, maker: str
) -> Layer:
    """Return the MXFP4 weight `name`, which is stored in the tensors `codes` and `scales`."""
    scheme, packed = f"MXFP4 ({maker})", tensors[codes]
    shape, grid = _shape_and_scales(tensors, codes, scales, MX_GROUP_SIZE)
    if not (grid.dtype == np.uint8 or is_floating(grid.dtype)):
        raise unsupported(scheme, f"{quoted(scales)} holds {grid.dtype}")

    def decode(dtype: DType) -> BaseFloatArray:
        factors = powers_of_two(grid) if grid.dtype == np.uint8 else grid
        return decode_four_bit(
            name, packed, shape, dtype, table=E2M1, group_size=MX_GROUP_SIZE, scales=factors
        )

    return Layer(name, [codes, scales], scheme, shape, decode, "mxfp4")


def nvfp4_layer(
    tensors: Mapping[str, BaseFloatArray],
    name: str,
    stored: list[str],
    maker: str,
    apply_factor: Callable[[NDArray, NDArray], NDArray],
    group_size: int = NV_GROUP_SIZE,
) -> Layer:
    """Return the NVFP4 weight `name`. `stored` names its codes, its scales and its factor.

    `apply_factor(scales, factor)` gives the true scales: some makers multiply, and others divide.
    Stacked experts may have one factor each.
    """
    codes, scales, factor = stored
    scheme, packed = f"NVFP4 ({maker})", tensors[codes]
    shape, grid = _shape_and_scales(tensors, codes, scales, group_size)
    experts = shape[:-2]
    factors = required(tensors, factor, codes, (), (1,), experts, (*experts, 1), (*experts, 1, 1))
    for part in (scales, factor):
        if not is_floating(tensors[part].dtype):
            raise unsupported(scheme, f"{quoted(part)} holds {tensors[part].dtype}")

    def decode(dtype: DType) -> BaseFloatArray:
        outer = factors.reshape(() if factors.size == 1 else (*experts, 1, 1))
        true = blockwise(partial(_true_scales, apply_factor), grid, outer, dtype=np.float32)
        return decode_four_bit(
            name, packed, shape, dtype, table=E2M1, group_size=group_size, scales=true
        )

    return Layer(name, stored, scheme, shape, decode, "nvfp4")


def transposed(layer: Layer) -> Layer:
    """Return `layer` with the last two axes of its weight exchanged."""

    def decode(dtype: DType) -> BaseFloatArray:
        return wrap(Transposed(layer.decode(dtype)._fa_source))

    return layer._replace(shape=_swapped(layer.shape), decode=decode)


class Transposed(Source):
    """A lazy source that exchanges the last two axes of a weight while the weight is decoded.

    A transposed view would hold each large block twice. This source decodes a cache-sized block at
    a time, and transposes it into the result.
    """

    def __init__(self, weight: Source) -> None:
        # Each read goes through all the codes of an expert, so remote codes get larger reads.
        size = (64 if weight.hints.is_remote else 16) * BLOCK_SIZE
        super().__init__(_swapped(weight.shape), weight.dtype, [weight], preferred_size=size)
        self._weight = weight

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return ((x, _swapped(region)) for x in self.hints.remote_inputs)

    def read_into(self, region: Region, out: NDArray) -> None:
        run_reader(self.read(region, out))

    def read(self, region: Region, out: NDArray | None = None) -> ReadGenerator:
        out = np.empty(region_shape(region), self.dtype) if out is None else out
        for block in split_by_size(_swapped(region), BLOCK_SIZE):
            values = yield self._weight, block
            copy_into(out[relative_to(_swapped(block), region)], values.swapaxes(-1, -2))
        return out


def _swapped(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


def _true_scales(
    apply_factor: Callable[[NDArray, NDArray], NDArray], scales: NDArray, factor: NDArray
) -> NDArray:
    with np.errstate(all="ignore"):
        return apply_factor(widen(scales), widen(factor))


def _shape_and_scales(
    tensors: Mapping[str, BaseFloatArray], codes: str, scales: str, group_size: int
) -> tuple[Shape, BaseFloatArray]:
    """Return the shape of a weight whose codes are bytes, and its scales, which must fit it."""
    if tensors[codes].ndim < 2:
        raise ShapeError(
            f"{quoted(codes)} has shape {tensors[codes].shape}, but 4-bit codes need a row of "
            "bytes for each row of the weight. Download the model again."
        )
    *rows, width = tensors[codes].shape
    grid = (*rows, -(-2 * width // group_size))
    return (*rows, 2 * width), required(tensors, scales, codes, grid)
