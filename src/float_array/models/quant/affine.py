"""The arithmetic of affine quantization: weight = (code - zero point) * scale.

The weight is divided into blocks that each have one scale, so the scales form a grid.
"""

from collections.abc import Mapping
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype, is_floating
from float_array.base.regions import Region, grid_of, input_region
from float_array.errors import FormatError, ShapeError
from float_array.kernels.casts import checked_cast, widen
from float_array.models.quant.four_bit import decode_four_bit
from float_array.models.quant.layer import Layer, unsupported
from float_array.sources.base import ReadGenerator, Source


class Scaling(NamedTuple):
    """A layer's quantization settings: bits per value, values per scale, and zero points."""

    bits: int = 8
    block: Shape = ()  # the size, along the last axes, of the block that shares one scale
    symmetric: bool = True  # if False, the layer needs zero points
    exponents: bool = False  # the scales may be stored as bytes, which `powers_of_two` decodes


class TensorNames(NamedTuple):
    """The names of the tensors that store one quantized layer."""

    codes: str
    scales: str
    zeros: str | None = None
    shape: str | None = None  # only if the codes are packed into int32s
    groups: str | None = None


def viewed(array: BaseFloatArray, dtype: str) -> BaseFloatArray:
    """Return a lazy array that reads the bytes of `array` as another dtype of the same size."""
    return blockwise(methodcaller("view", as_dtype(dtype)), array, dtype=dtype)


def powers_of_two(exponents: BaseFloatArray) -> BaseFloatArray:
    """Return scales in the E8M0 format as a lazy float32 array. A byte b means 2 ** (b - 127)."""
    return blockwise(_powers_of_two, exponents, dtype=np.float32)


def is_float8(array: BaseFloatArray) -> bool:
    return array.dtype.name.startswith("float8")


def affine_layer(
    weights: Mapping[str, BaseFloatArray],
    name: str,
    stored: TensorNames,
    scalings: list[Scaling],
    maker: str = "",
) -> Layer:
    """Return a layer whose weight is (code - zero point) * scale.

    `stored` names the layer's tensors in `weights`. `scalings` lists the layouts that the
    quantization config allows, and exactly one must fit the shapes of those tensors. `maker` is the
    program whose conventions the names follow.
    """
    codes, scales = weights[stored.codes], weights[stored.scales]
    shape = codes.shape
    if stored.shape:  # a read for each layer would make `inspect` slow on a remote model
        shape = _implied_shape(codes, scales, scalings) or _stored_shape(weights, stored)
    bits, block, _, exponents = _layout(weights, stored, shape, scalings)
    kind, stored_type = f"INT{bits}", f"int{bits}"
    if is_floating(codes.dtype):
        is_mx = (exponents or scales.dtype.name == "float8_e8m0fnu") and block[-2:] == (1, 32)
        kind, stored_type = ("MXFP8", "mxfp8") if is_mx else ("FP8", codes.dtype.name)
    decode = partial(_decode, weights, name, stored, scalings)
    scheme = f"{kind} ({maker})" if maker else kind
    return Layer(name, [*filter(None, stored)], scheme, shape, decode, stored_type)


def _layout(
    weights: Mapping[str, BaseFloatArray],
    stored: TensorNames,
    shape: Shape,
    scalings: list[Scaling],
) -> Scaling:
    """Return the one of `scalings` that fits a layer's tensors, with a block size for each axis."""
    codes, scales = weights[stored.codes], weights[stored.scales]
    grid = (*scales.shape, *[1] * (len(shape) - scales.ndim))
    exponents = scales.dtype == np.uint8 and any(x.exponents for x in scalings)
    if not (exponents or is_floating(scales.dtype)):
        raise unsupported("scaled", f"{quoted(stored.scales)} holds {scales.dtype}")
    fits = {
        Scaling(scaling.bits if stored.shape else 8, block, scaling.symmetric, exponents)
        for scaling in scalings
        if (block := _scale_block(shape, grid, scaling.block)) is not None
        if not stored.shape or _packed_shape(shape, scaling.bits, -1) == codes.shape
    }
    if len(fits) != 1:
        raise ShapeError(
            f"{quoted(stored.codes)} has shape {codes.shape}, and its scales have {scales.shape}. "
            + (
                f"{'Several layouts' if fits else 'No layout'} in the quantization_config would "
                "give those shapes. Check that the config and the names belong to this model."
                if fits or any(x.block for x in scalings)
                else "These do not determine the size of a block: load the model's folder, or pass "
                "its quantization_config as config=."
            )
        )
    return fits.pop()


def _decode(
    weights: Mapping[str, BaseFloatArray],
    name: str,
    stored: TensorNames,
    scalings: list[Scaling],
    dtype: DType,
) -> BaseFloatArray:
    codes, scales = weights[stored.codes], weights[stored.scales]
    shape = _stored_shape(weights, stored) if stored.shape else codes.shape
    bits, block, symmetric, exponents = _layout(weights, stored, shape, scalings)
    grid = grid_of(shape, block)
    grids = [(powers_of_two(scales) if exponents else scales).reshape(grid)]
    if stored.zeros is not None:
        grids.append(_zero_points(weights[stored.zeros], stored.zeros, grid, bits))
    elif not symmetric:
        raise ShapeError(f"{quoted(name)} is asymmetric, but has no zero points. Do not drop them.")
    groups = weights[stored.groups] if stored.groups else None
    if groups is not None and (groups.shape != shape[-1:] or groups.dtype.kind != "i"):
        raise ShapeError(f"{quoted(stored.groups)} does not give a group for each of the columns.")
    in_float32 = max(dtype.itemsize, scales.dtype.itemsize) <= 4
    if bits == 4 and in_float32 and groups is None and grid[:-1] == shape[:-1]:
        zeros = grids[1] if stored.zeros else None
        return decode_four_bit(
            name,
            codes,
            shape,
            dtype,
            table=range(-8, 8),
            group_size=block[-1],
            scales=grids[0],
            zeros=zeros,
        )
    if stored.shape:
        codes = wrap(Unpacked(codes._fa_source, bits, shape, -1))
    if any(1 < n < size for n, size in zip(grid, shape, strict=True)) or groups is not None:
        order = None if groups is None else groups._fa_source
        wide = [blockwise(widen, x, dtype=_widened(x.dtype)) for x in grids]
        grids = [wrap(Expanded(x._fa_source, block, shape, order)) for x in wide]
    return blockwise(partial(_dequantize_block, name, dtype), codes, *grids, dtype=dtype)


def _implied_shape(
    codes: BaseFloatArray, scales: BaseFloatArray, scalings: list[Scaling]
) -> Shape | None:
    """Return the shape of a packed weight whose rows are whole groups, or None if it is unclear."""
    if not scales.ndim == codes.ndim > 1 or scales.shape[-1] == 1:
        return None
    shapes = {
        shape
        for x in scalings
        if len(x.block) == 1
        if _packed_shape(shape := (*codes.shape[:-1], scales.shape[-1] * x.block[0]), x.bits, -1)
        == codes.shape
    }
    return shapes.pop() if len(shapes) == 1 else None


def _stored_shape(weights: Mapping[str, BaseFloatArray], stored: TensorNames) -> Shape:
    """Return the true shape of a weight that is packed into int32s, from its `weight_shape`."""
    shape, rank = weights.get(stored.shape or ""), weights[stored.codes].ndim
    if shape is None or shape.shape != (rank,) or shape.dtype.kind != "i" or rank < 2:
        raise ShapeError(f"{quoted(stored.codes)} needs its weight_shape, of {rank} integers.")
    return tuple(shape.data().tolist())


def _packed_shape(shape: Shape, bits: int, axis: int) -> Shape | None:
    """Return the shape of a `bits`-bit tensor after packing it into int32s along `axis`.

    Returns None unless `bits` is 4 or 8 and no size is negative.
    """
    sizes = list(shape)
    sizes[axis] = -(-sizes[axis] * bits // 32)
    return tuple(sizes) if bits in (4, 8) and min(shape) >= 0 else None


def _scale_block(shape: Shape, grid: Shape, configured: Shape) -> Shape | None:
    """Return the shape of each group of weights that shares one quantization scale.

    `shape` is the weight's shape and `grid` that of its scales. Along an axis with just one scale,
    or one scale per element, they determine the size. Along other axes, `configured` gives it.
    Returns None if the sizes are inconsistent.
    """
    if len(grid) != len(shape):
        return None
    sizes = zip(shape, grid, (*[1] * len(shape), *configured)[len(configured) :], strict=True)
    block = tuple([1 if n == size else size if n == 1 else step for size, n, step in sizes])
    return block if grid_of(shape, block) == grid else None


def _zero_points(zeros: BaseFloatArray, name: str, grid: Shape, bits: int) -> BaseFloatArray:
    """Return a quantized layer's zero points, unpacked if needed, in the scales' shape `grid`."""
    if zeros.dtype == np.int32 and len(grid) > 1 and zeros.shape == _packed_shape(grid, bits, -2):
        return wrap(Unpacked(zeros._fa_source, bits, grid, -2))
    if zeros.dtype.itemsize > 1 or zeros.shape != grid[: zeros.ndim] or zeros.size != np.prod(grid):
        raise ShapeError(
            f"{quoted(name)} is {zeros.dtype} of shape {zeros.shape}, which is not a zero point "
            f"for each of {grid} scales. Download the model again."
        )
    return zeros.reshape(grid)


def _widened(dtype: DType) -> DType:
    """Return float32 in place of a narrower floating-point dtype, and any other dtype as it is."""
    return as_dtype("float32") if is_floating(dtype) and dtype.itemsize < 4 else dtype


def _powers_of_two(exponents: NDArray) -> NDArray:
    return widen(exponents.view(as_dtype("float8_e8m0fnu")))


def _dequantize_block(
    name: str, dtype: DType, codes: NDArray, scales: NDArray, *zeros: NDArray
) -> NDArray:
    work_dtype = np.result_type(_widened(dtype), _widened(scales.dtype))
    values = widen(codes).astype(work_dtype, copy=codes.dtype == work_dtype)
    with np.errstate(all="ignore"):
        for zero in zeros:
            values -= widen(zero)
        values *= widen(scales)
    return checked_cast(values, dtype, name)


class Unpacked(Source):
    """A lazy source that unpacks signed 4-bit or 8-bit codes from 32-bit words, along `axis`.

    The first code of a word is in its lowest bits. Each code is stored as an unsigned number, with
    half of its range added.
    """

    def __init__(self, words: Source, bits: int, shape: Shape, axis: int) -> None:
        super().__init__(shape, np.dtype(np.int8), [words])
        self._words, self._bits, self._axis = words, bits, axis

    def read(self, region: Region) -> ReadGenerator:
        axis, count = self._axis, 32 // self._bits
        wanted, stored_region = region[axis], list(region)
        stored_region[axis] = slice(wanted.start // count, -(-wanted.stop // count))
        words = np.moveaxis((yield self._words, tuple(stored_region)), axis, -1)
        codes = np.ascontiguousarray(words, "<i4").view(np.uint8)
        if self._bits == 4:  # move each 4-bit half of a byte into a separate byte
            pairs = codes.astype("<u2")
            pairs |= pairs << 4
            pairs &= 0x0F0F
            codes = pairs.astype("<u2", copy=False).view(np.uint8)
        skip = wanted.start % count
        codes = codes[..., skip : skip + wanted.stop - wanted.start]
        signed: NDArray = (codes - np.uint8(1 << self._bits - 1)).view(np.int8)
        return np.moveaxis(signed, -1, axis)


class Expanded(Source):
    """A lazy source that expands a grid of scales or zero points to the shape of the weight.

    Each value is repeated over its block, and the last block along an axis may be smaller.
    `groups`, if given, maps each column of the weight to a column of the grid. There, -1 means the
    grid column that the position implies.
    """

    def __init__(self, grid: Source, block: Shape, shape: Shape, groups: Source | None) -> None:
        super().__init__(shape, grid.dtype, filter(None, [grid, groups]))
        self._grid, self._block, self._groups = grid, block, groups

    def read(self, region: Region) -> ReadGenerator:
        indices = [
            np.arange(r.start, r.stop) // n for r, n in zip(region, self._block, strict=True)
        ]
        if self._groups is not None:
            groups = yield self._groups, input_region(region, self._groups.shape)
            indices[-1] = np.where(groups == -1, indices[-1], groups)
            if indices[-1].min() < 0 or indices[-1].max() >= self._grid.shape[-1]:
                raise FormatError("The layer's weight_g_idx names a group that has no scale.")
        stored_region = tuple([slice(int(index.min()), int(index.max()) + 1) for index in indices])
        values: NDArray = yield self._grid, stored_region
        # Expanding the last axis is slowest, so do that first, while there is the least data.
        for axis in reversed(range(len(stored_region))):
            index = indices[axis] - stored_region[axis].start
            if self._groups is not None:
                values = values.take(index, axis)
            elif self._block[axis] > 1:
                values = values.repeat(np.bincount(index), axis)
        return values
