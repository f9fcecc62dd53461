"""The calls into floats.c. Each returns None to leave the block to its NumPy twin.

That happens with no compiled library, for a dtype that it does not know, and at a value that is not
finite or is out of range. An `out` may then be partly written.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, partial
from math import inf, isfinite, sqrt
from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import DType, NDArray, is_extended, is_floating
from float_array.kernels.copy import in_c_order, write_out
from float_array.kernels.native.loader import compiled, pointer

_TERM = struct.Struct("PPd")
_TUNED = struct.Struct("PPdPdd")
_FIGURES = ctypes.c_double * 5

_TINY = 1e-280  # a smaller sum of squares may have lost terms to underflow


class OutKernel(partial[NDArray]):
    """An elementwise function that also takes `out=`, which saves its caller a copy."""


class TaskVector(NamedTuple):
    """A block of a fine-tuned model, and what becomes of its delta."""

    values: NDArray
    weight: float
    least: float = 0.0  # of the magnitudes that are kept
    drawn: NDArray | None = None  # or which values are kept, and divided by the density
    density: float = 1.0


class _Encoding(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_int32) for name in ("size", "mantissa", "bias", "signed_zero")],
        ("most", ctypes.c_float),
    )


_formats: list[_Encoding] = []  # C is given their addresses


@cache
def _format(dtype: DType) -> int | None:
    if not (is_floating(dtype) and dtype.isnative) or dtype.char == "g":
        return None
    if is_extended(dtype):
        import ml_dtypes

        info = ml_dtypes.finfo(dtype)
    else:
        info = np.finfo(dtype)
    if 1 + info.nexp + info.nmant != 8 * dtype.itemsize:  # it has no sign, or fills no byte
        return None
    signed_zero = not dtype.name.endswith("uz")
    found = _Encoding(dtype.itemsize, info.nmant, 1 - info.minexp, signed_zero, float(info.max))
    _formats.append(found)
    return ctypes.addressof(found)


def _room(like: NDArray, dtype: DType, out: NDArray | None) -> NDArray:
    """Where a loop may write its result: in `out`, if that lies as C expects."""
    if out is not None and (out.shape, out.dtype) == (like.shape, dtype) and out.flags.carray:
        return out
    return np.empty(like.shape, dtype)


def cast(values: NDArray, dtype: DType, out: NDArray | None) -> NDArray | None:
    source, target = _format(values.dtype), _format(dtype)
    if not (source and target and source != target and (library := compiled())):
        return None
    values, room = in_c_order(values), _room(values, dtype, out)
    if not library.cast(source, pointer(values), target, pointer(room), room.size):
        return None
    return room if room is out else write_out(room, out)


def weighted_sum(
    blocks: Sequence[NDArray],
    factors: Sequence[float],
    divisor: int,
    dtype: DType,
    out: NDArray | None,
) -> NDArray | None:
    formats, target = [_format(block.dtype) for block in blocks], _format(dtype)
    alike = len({block.shape for block in blocks}) == 1
    if not (alike and all(formats) and target and (library := compiled())):
        return None
    blocks, room = list(map(in_c_order, blocks)), _room(blocks[0], dtype, out)
    terms = b"".join(
        _TERM.pack(source, pointer(block), factor)
        for source, block, factor in zip(formats, blocks, factors, strict=True)
    )
    if not library.weighted_sum(terms, len(blocks), divisor, target, pointer(room), room.size):
        return None
    return room if room is out else write_out(room, out)


def diff_stats(
    a: NDArray, b: NDArray, rtol: float, atol: float
) -> tuple[int, float, float, float, float] | None:
    """The fields of a `Tally`."""
    of_a, of_b = _format(a.dtype), _format(b.dtype)
    if not (of_a and of_b and a.shape == b.shape and (library := compiled())):
        return None
    a, b, figures = in_c_order(a), in_c_order(b), _FIGURES()
    library.tally(of_a, pointer(a), of_b, pointer(b), a.size, rtol, atol, figures)
    outside, absolute, relative, gaps, sizes = figures
    if (_TINY < gaps < inf or gaps == absolute == 0) and (
        _TINY < sizes < inf or (sizes == 0 and b.itemsize < 8)
    ):
        return int(outside), absolute, relative, sqrt(gaps), sqrt(sizes)
    return None


def summarize(values: NDArray) -> tuple[float, float, float] | None:
    """The least, the greatest and the mean."""
    if not ((source := _format(values.dtype)) and (library := compiled())):
        return None
    values, figures = in_c_order(values), _FIGURES()
    library.summarize(source, pointer(values), values.size, figures)
    least, most, total, *_ = figures
    return (least, most, total / values.size) if isfinite(total) else None


def _narrow_formats(blocks: Sequence[NDArray], *more: DType) -> list[int | None] | None:
    """Those of blocks of one shape, and of `more`, if all can be worked on as float32."""
    dtypes = [*[block.dtype for block in blocks], *more]
    formats = [_format(dtype) if dtype.itemsize <= 4 else None for dtype in dtypes]
    return formats if all(formats) and len({block.shape for block in blocks}) == 1 else None


def count_digits(model: NDArray, base: NDArray, above: int, shift: int) -> NDArray | None:
    """For a block of under 2^32 values."""
    if not ((formats := _narrow_formats([model, base])) and (library := compiled())):
        return None
    model, base, counts = in_c_order(model), in_c_order(base), np.zeros(1 << 16, np.uint32)
    inputs = formats[0], pointer(model), formats[1], pointer(base)
    finite = library.count_digits(*inputs, base.size, above, shift, pointer(counts))
    return counts if finite else None


def add_deltas(
    models: Sequence[TaskVector],
    base: NDArray,
    elects: bool,
    scale: float,
    dtype: DType,
    out: NDArray | None,
) -> NDArray | None:
    formats = _narrow_formats([*[x.values for x in models], base], dtype)
    if not (formats and (library := compiled())):
        return None
    base, room = in_c_order(base), _room(base, dtype, out)
    held = []

    def address(block: NDArray | None) -> int | None:
        if block is None:
            return 0
        held.append(in_c_order(block))
        return pointer(held[-1])

    terms = b"".join(
        _TUNED.pack(source, address(x.values), x.weight, address(x.drawn), x.density, x.least)
        for source, x in zip(formats, models, strict=False)
    )
    given = terms, len(models), formats[-2], pointer(base), elects, scale
    if not library.add_deltas(*given, formats[-1], pointer(room), room.size):
        return None
    return room if room is out else write_out(room, out)
