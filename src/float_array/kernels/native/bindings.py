"""Python wrappers for the C loops in floats.c.

A wrapper returns None when the caller must use the NumPy fallback: if no compiled library is
loaded, if C does not support a dtype, or if a value is not finite or is out of range. `out` may
then have been partly written.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, partial
from math import inf, isfinite, prod, sqrt
from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape, float_info, is_floating
from float_array.kernels.copy import in_c_order, write_out
from float_array.kernels.memory import address_of
from float_array.kernels.native.loader import compiled

_TERM = struct.Struct("PPd")
_TASK_VECTOR = struct.Struct("PPdPdd")
_RESULTS = ctypes.c_double * 5

_TINY = 1e-280  # a sum of squares below this may have lost terms to underflow


class OutKernel(partial[NDArray]):
    """An elementwise function that accepts `out=`, so that its caller can avoid a copy."""


class TaskVector(NamedTuple):
    """A block of a fine-tuned model, and how a merge scales and drops its changes from the base."""

    values: NDArray
    weight: float
    threshold: float = 0.0  # deltas of a smaller magnitude are dropped (TIES)
    mask: NDArray | None = None  # or a mask of the deltas to keep and divide by `density` (DARE)
    density: float = 1.0


class _Format(ctypes.Structure):
    """The bit layout of a floating-point dtype. It matches the `Format` struct in floats.c."""

    _fields_ = (
        *[(name, ctypes.c_int32) for name in ("size", "mantissa", "bias", "signed_zero")],
        ("max_value", ctypes.c_float),
    )


_formats: list[_Format] = []  # keeps the structs alive, because C holds their addresses


@cache
def _format(dtype: DType) -> int | None:
    """Return the address of the struct that describes `dtype` to C, or None if C cannot use it."""
    if not (is_floating(dtype) and dtype.isnative) or dtype.char == "g":
        return None
    info = float_info(dtype)
    if 1 + info.nexp + info.nmant != 8 * dtype.itemsize:  # no sign bit, or less than a byte
        return None
    signed_zero = not dtype.name.endswith("uz")
    found = _Format(dtype.itemsize, info.nmant, 1 - info.minexp, signed_zero, float(info.max))
    _formats.append(found)
    return ctypes.addressof(found)


def _output_buffer(shape: Shape, dtype: DType, out: NDArray | None) -> NDArray:
    """Return `out` if C can write the result straight into it, or else a new array."""
    if out is not None and (out.shape, out.dtype) == (shape, dtype) and out.flags.carray:
        return out
    return np.empty(shape, dtype)


def cast(values: NDArray, dtype: DType, out: NDArray | None) -> NDArray | None:
    source, target = _format(values.dtype), _format(dtype)
    if not (source and target and source != target and (library := compiled())):
        return None
    values, result = in_c_order(values), _output_buffer(values.shape, dtype, out)
    if not library.cast(source, address_of(values), target, address_of(result), result.size):
        return None
    return result if result is out else write_out(result, out)


def weighted_sum(
    blocks: Sequence[NDArray],
    factors: Sequence[float],
    divisor: int,
    dtype: DType,
    out: NDArray | None,
) -> NDArray | None:
    formats, target = [_format(block.dtype) for block in blocks], _format(dtype)
    same_shape = len({block.shape for block in blocks}) == 1
    if not (same_shape and all(formats) and target and (library := compiled())):
        return None
    blocks, result = list(map(in_c_order, blocks)), _output_buffer(blocks[0].shape, dtype, out)
    terms = b"".join(
        _TERM.pack(source, address_of(block), factor)
        for source, block, factor in zip(formats, blocks, factors, strict=True)
    )
    arguments = terms, len(blocks), divisor
    if not library.weighted_sum(*arguments, target, address_of(result), result.size):
        return None
    return result if result is out else write_out(result, out)


def diff_stats(
    a: NDArray, b: NDArray, rtol: float, atol: float
) -> tuple[int, float, float, float, float] | None:
    """Compare two blocks in C, or return None if the caller must fall back to NumPy.

    Returns the number of elements outside the tolerance, the largest absolute difference, the
    largest relative difference, the L2 norm of `a - b`, and the L2 norm of `b`.
    """
    format_a, format_b = _format(a.dtype), _format(b.dtype)
    if not (format_a and format_b and a.shape == b.shape and (library := compiled())):
        return None
    a, b, results = in_c_order(a), in_c_order(b), _RESULTS()
    inputs = format_a, address_of(a), format_b, address_of(b)
    library.diff_stats(*inputs, a.size, rtol, atol, results)
    outside, absolute, relative, diff_squares, b_squares = results
    if (_TINY < diff_squares < inf or diff_squares == absolute == 0) and (
        _TINY < b_squares < inf or (b_squares == 0 and b.itemsize < 8)
    ):
        return int(outside), absolute, relative, sqrt(diff_squares), sqrt(b_squares)
    return None


def summarize(values: NDArray) -> tuple[float, float, float] | None:
    """Return the minimum, maximum and mean of a block, or None to fall back to NumPy."""
    if not ((source := _format(values.dtype)) and (library := compiled())):
        return None
    values, results = in_c_order(values), _RESULTS()
    library.summarize(source, address_of(values), values.size, results)
    minimum, maximum, total, *_ = results
    return (minimum, maximum, total / values.size) if isfinite(total) else None


def _narrow_formats(blocks: Sequence[NDArray], *more: DType) -> list[int | None] | None:
    """Return the C kernels' codes for the dtypes of the ndarrays `blocks`, and for `more`.

    Returns None unless the blocks have the same shape, and every dtype is float32 or narrower.
    """
    dtypes = [*[block.dtype for block in blocks], *more]
    formats = [_format(dtype) if dtype.itemsize <= 4 else None for dtype in dtypes]
    return formats if all(formats) and len({block.shape for block in blocks}) == 1 else None


def count_digits(model: NDArray, base: NDArray, prefix: int, shift: int) -> NDArray | None:
    """Return a histogram of the 16 bits at `shift` of each `|model - base|`, computed in C.

    This is one step of a radix selection, so only the values whose higher bits equal `prefix` are
    counted. Returns None if the caller must fall back to NumPy. The block must have fewer than
    2**32 elements.
    """
    if not ((formats := _narrow_formats([model, base])) and (library := compiled())):
        return None
    model, base, counts = in_c_order(model), in_c_order(base), np.zeros(1 << 16, np.uint32)
    inputs = formats[0], address_of(model), formats[1], address_of(base)
    finite = library.count_digits(*inputs, base.size, prefix, shift, address_of(counts))
    return counts if finite else None


def add_deltas(
    models: Sequence[TaskVector],
    base: NDArray,
    elect_sign: bool,
    scale: float,
    dtype: DType,
    out: NDArray | None,
) -> NDArray | None:
    formats = _narrow_formats([*[x.values for x in models], base], dtype)
    if not (formats and (library := compiled())):
        return None
    base, result = in_c_order(base), _output_buffer(base.shape, dtype, out)
    keep_alive = []

    def address(block: NDArray | None) -> int | None:
        if block is None:
            return 0
        keep_alive.append(in_c_order(block))
        return address_of(keep_alive[-1])

    terms = b"".join(
        _TASK_VECTOR.pack(
            source, address(x.values), x.weight, address(x.mask), x.density, x.threshold
        )
        for source, x in zip(formats, models, strict=False)
    )
    arguments = terms, len(models), formats[-2], address_of(base), elect_sign, scale
    if not library.add_deltas(*arguments, formats[-1], address_of(result), result.size):
        return None
    return result if result is out else write_out(result, out)


class Nibbles(NamedTuple):
    """A block of 4-bit codes, which stand for `(table[code] - zero) * scale + bias`.

    `scales`, `zeros` and `biases` are float32, with one value for each group of each row.
    """

    packed: NDArray  # uint8, with `ceil(columns / 2)` bytes along the last axis
    columns: int
    table: NDArray  # 16 float32 values
    group_size: int
    scales: NDArray
    zeros: NDArray | None = None
    biases: NDArray | None = None
    high_first: bool = False  # the first code of a byte is in its high four bits
    skip: int = 0  # how many codes of each row's first group come before this block


def decode_nibbles(block: Nibbles, dtype: DType, out: NDArray | None) -> NDArray | None:
    if not (dtype.itemsize <= 4 and (target := _format(dtype)) and (library := compiled())):
        return None
    *rows, groups = block.scales.shape
    result = _output_buffer((*rows, block.columns), dtype, out)
    inputs = block.packed, block.table, block.scales, block.zeros, block.biases
    keep_alive = [None if x is None else in_c_order(x) for x in inputs]
    packed, *tables = [None if x is None else address_of(x) for x in keep_alive]
    arguments = packed, prod(rows), block.columns, block.high_first, *tables
    grouping = groups, block.group_size, block.skip
    if not library.decode_nibbles(*arguments, *grouping, target, address_of(result)):
        return None
    return result if result is out else write_out(result, out)
