"""Lazy sources for the scales and the codes of one quantized matrix: weight = code * scale.

The two sources share no state, so each can be read in any order, or on another machine. Saving
both therefore reads the matrix twice.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, mark_non_differentiable, wrap
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype, float_info
from float_array.base.regions import Region, full_region, grid_of, region_shape, relative_to
from float_array.errors import RangeError
from float_array.kernels.casts import cast_block, checked_cast, widen
from float_array.kernels.quantize import FLOAT8, FLOAT8_MAX, group_maxima, pack_words, round_scaled
from float_array.sources.base import BLOCK_SIZE, ReadGenerator, Source

_FLOAT32 = np.dtype(np.float32)

# A block of up to this many rows is read at once. A taller block has its scale computed first.
_MAX_BLOCK_ROWS = 256


class Encoding(NamedTuple):
    """How the codes and scales of a quantized matrix are stored."""

    bits: int  # of a signed integer code, or FLOAT8
    block: Shape  # the rows and columns that share one scale
    scale_dtype: DType
    packed: bool = False  # whether integer codes are packed into int32s
    powers_of_two: bool = False  # whether each scale must be a power of two

    @property
    def codes_per_element(self) -> int:
        return 32 // self.bits if self.packed else 1

    @property
    def full_scale(self) -> float:
        """The code that a block's largest magnitude is mapped to, as in compressed-tensors."""
        return FLOAT8_MAX if self.bits == FLOAT8 else ((1 << self.bits) - 1) / 2

    @property
    def limits(self) -> tuple[float, float]:
        """The magnitudes up to which negative and positive codes are rounded, and not clipped."""
        return (464, 464) if self.bits == FLOAT8 else (self.full_scale + 1, self.full_scale)


def encode(
    name: str, weight: BaseFloatArray, encoding: Encoding, old_scales: BaseFloatArray | None = None
) -> tuple[BaseFloatArray, BaseFloatArray]:
    """Return the lazy codes and scales of the frozen matrix `weight`, whose tensor name is `name`.

    Each of `old_scales` is reused if its block still fits it. Values that have not changed since
    they were dequantized with those scales then get their old codes back.
    """
    old = None if old_scales is None else old_scales._fa_source
    scales = Scales(name, weight._fa_source, encoding, old)
    codes = wrap(Codes(scales))
    return (
        mark_non_differentiable(codes, "quantize", [weight]),
        mark_non_differentiable(wrap(scales), "quantize", [weight]),
    )


class Scales(Source):
    """A lazy source of the scale of each block of a matrix."""

    def __init__(self, name: str, weight: Source, encoding: Encoding, old: Source | None) -> None:
        self.name, self.weight, self.encoding, self.old = name, weight, encoding, old
        height, columns = encoding.block[0], weight.shape[1]
        self.is_tall = height > _MAX_BLOCK_ROWS
        height = 1 if self.is_tall else height
        size = max(2 * BLOCK_SIZE, weight.hints.block_size)
        self.rows_per_read = max(1, size // columns // height) * height
        self._tall_scales: NDArray | None = None
        grid = grid_of(weight.shape, encoding.block)
        super().__init__(grid, encoding.scale_dtype, filter(None, [weight, old]), preferred_size=0)

    def covered_by(self, region: Region) -> Region:
        """Return the region of the matrix that a region of the scales applies to."""
        axes = zip(region, self.encoding.block, self.weight.shape, strict=True)
        return tuple([slice(r.start * n, min(r.stop * n, size)) for r, n, size in axes])

    def covering(self, region: Region) -> Region:
        """Return the region of the scales that applies to a region of the matrix."""
        axes = zip(region, self.encoding.block, strict=True)
        return tuple([slice(r.start // n, -(-r.stop // n)) for r, n in axes])

    def parts(self, region: Region) -> Iterator[Region]:
        """Split a region of the matrix into ranges of rows that are small enough to be read."""
        rows, columns = region
        for start in range(rows.start, rows.stop, self.rows_per_read):
            check_cancelled()
            yield slice(start, min(start + self.rows_per_read, rows.stop)), columns

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        for source in self.hints.remote_inputs:
            yield source, self.covered_by(region) if source is self.weight else region

    def read(self, region: Region) -> ReadGenerator:
        if not self.is_tall:
            return (yield from self._compute(region))
        if self._tall_scales is None:  # cached, or each part of the codes would read the matrix
            self._tall_scales = yield from self._compute(full_region(self.shape))
        return self._tall_scales[region]

    def _compute(self, region: Region) -> ReadGenerator:
        maxima = np.zeros((2, *region_shape(region)), np.float32)
        for part in self.parts(self.covered_by(region)):
            values = self.in_kernel_dtype((yield self.weight, part))
            target = maxima[:, *relative_to(self.covering(part), region)]
            np.maximum(target, self.maxima(values, part[0].start), out=target)
        return (yield from self.choose(maxima, region))

    def in_kernel_dtype(self, values: NDArray) -> NDArray:
        is_ready = values.dtype == _FLOAT32 or values.dtype == as_dtype("bfloat16")
        return values if is_ready else checked_cast(values, _FLOAT32, self.name)

    def maxima(self, values: NDArray, first_row: int) -> NDArray:
        """Return the largest magnitude in each block of some rows of the matrix, as a 3-d array.

        If there are old scales, a second plane has the same maxima with negative values discounted,
        since integer codes reach further below zero than above it.
        """
        (height, width), (below, above) = self.encoding.block, self.encoding.limits
        found = group_maxima(values, width)[None]
        if not np.isfinite(found).all():
            raise RangeError(
                f"{quoted(self.name)} contains NaN or infinity, which cannot be quantized. Check "
                "the source model and any adapter, or ignore this layer."
            )
        if self.old is not None and below != above:
            wide = widen(values)
            discounted = np.maximum(wide, wide * np.float32(-above / below))
            found = np.stack([found[0], group_maxima(discounted, width)])
        if height > 1:
            starts = np.arange(-(first_row % height), len(values), height).clip(0)
            found = np.maximum.reduceat(found, starts, axis=1)
        return found

    def choose(self, maxima: NDArray, region: Region) -> ReadGenerator:
        """Return a region of the scales, given the `maxima` of its blocks."""
        scales = _fitting_scales(maxima[0], self.encoding)
        if self.old is None:
            return scales
        old = yield self.old, region
        with np.errstate(all="ignore"):
            used = maxima[-1] / widen(old) / np.float32(self.encoding.limits[1])
        # If a block has shrunk to a small part of its old range, a new scale is more precise.
        return np.where((widen(old) > 0) & (used <= 1) & ((used > 0.25) | (used == 0)), old, scales)


def _fitting_scales(maxima: NDArray, encoding: Encoding) -> NDArray:
    """Return the positive scales that map the largest magnitudes `maxima` to the highest code."""
    dtype, full_scale = encoding.scale_dtype, np.float32(encoding.full_scale)
    smallest_normal, largest = _scale_range(dtype, encoding.bits)
    with np.errstate(under="ignore"):
        exact = maxima / full_scale
        if encoding.powers_of_two:
            fractions, exponents = np.frexp(exact)
            exact = np.ldexp(np.float32(1), exponents - (fractions == 0.5))
        scales = cast_block(np.minimum(exact, largest), dtype)
        if exact.min() < smallest_normal:
            # A subnormal scale has so few digits that rounding it down would clip values.
            too_small = (exact < smallest_normal) & (widen(scales) * full_scale < maxima)
            scales.view(f"u{dtype.itemsize}")[too_small] += 1
            scales[maxima == 0] = 1
    return scales


@cache
def _scale_range(dtype: DType, bits: int) -> tuple[np.float32, np.float32]:
    """Return the smallest normal scale, and a largest one whose product with any code is finite."""
    info = float_info(dtype)
    code = FLOAT8_MAX if bits == FLOAT8 else 1 << bits - 1
    return np.float32(info.tiny), np.float32(float(info.max) / code * (1 - float(info.eps)))


class Codes(Source):
    """A lazy source of a matrix's codes: each value divided by its scale, and rounded."""

    def __init__(self, scales: Scales) -> None:
        self._scales, encoding, (rows, columns) = scales, scales.encoding, scales.weight.shape
        columns = -(-columns // encoding.codes_per_element)
        unpacked = "float8_e4m3fn" if encoding.bits == FLOAT8 else "int8"
        dtype = as_dtype("int32" if encoding.packed else unpacked)
        size = scales.rows_per_read * columns
        super().__init__((rows, columns), dtype, [scales], preferred_size=size)

    def _in_matrix(self, region: Region) -> Region:
        """Return the region of the matrix whose codes are stored in `region`."""
        (rows, stored), count = region, self._scales.encoding.codes_per_element
        return rows, slice(
            stored.start * count, min(stored.stop * count, self._scales.weight.shape[1])
        )

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return self._scales.dependencies(self._scales.covering(self._in_matrix(region)))

    def read(self, region: Region) -> ReadGenerator:
        source, encoding = self._scales, self._scales.encoding
        (height, width), wanted = encoding.block, self._in_matrix(region)
        rows, columns = source.covered_by(source.covering(wanted))
        needed = (wanted[0] if source.is_tall else rows), columns
        offset, results = (1 << encoding.bits - 1 if encoding.packed else 0), []
        for part in source.parts(needed):
            values, grid = (
                source.in_kernel_dtype((yield source.weight, part)),
                source.covering(part),
            )
            if source.is_tall:
                scales = yield source, grid
            else:
                scales = yield from source.choose(source.maxima(values, part[0].start), grid)
            scales = widen(scales)
            if height > 1:
                scales = scales[np.arange(part[0].start, part[0].stop) // height - grid[0].start]
            codes = round_scaled(values, width, scales, encoding.bits, offset)
            codes = codes[:, wanted[1].start - columns.start : wanted[1].stop - columns.start]
            if encoding.packed:
                codes = pack_words(np.ascontiguousarray(codes), encoding.bits)
            results.append(codes.view(self.dtype))
        result = results[0] if len(results) == 1 else np.concatenate(results)
        return result[wanted[0].start - needed[0].start : wanted[0].stop - needed[0].start]
