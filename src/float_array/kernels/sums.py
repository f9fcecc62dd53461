"""Weighted sums and means of blocks."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from float_array.base.dtypes import DType, NDArray
from float_array.kernels.casts import checked_cast, out_of_range, widen
from float_array.kernels.copy import write_out
from float_array.kernels.native import bindings

_HEADROOM = 2.0**64  # a power of two, so that scaling by it is exact


def working_dtype(dtypes: Iterable[DType]) -> DType:
    """Return the dtype in which to add values of the given dtypes. It is at least float32."""
    return np.result_type(np.float32, *[dtype for dtype in dtypes if dtype.itemsize > 4])


def wider_dtype(dtype: DType) -> DType:
    """Return float64 for float32, and long double for float64. A complex dtype widens likewise.

    On Windows and on Apple's processors, long double is no wider than float64.
    """
    return np.promote_types(dtype, "f8" if dtype.char in "fF" else "g")


def weighted_sum(
    *blocks: NDArray,
    coefficients: Sequence[float] | None,
    dtype: DType,
    name: str,
    out: NDArray | None = None,
) -> NDArray:
    """Return the sum of `blocks` times `coefficients`, or their mean if `coefficients` is None.

    The sum is computed in at least float32, and rounded once to `dtype`. If `dtype` cannot
    represent a value, RangeError names the tensor `name`. If `out` is given, the result is written
    there. It must have the blocks' shape, and must not overlap them.
    """
    count = len(blocks)
    factors, divisor = ([1.0] * count, count) if coefficients is None else (coefficients, 1)
    if (result := bindings.weighted_sum(blocks, factors, divisor, dtype, out)) is not None:
        return result
    narrowest = working_dtype([dtype, *[block.dtype for block in blocks]])
    # Retry in a wider dtype: a sum can overflow though the mean fits, as with attention masks.
    for work_dtype in (narrowest, wider_dtype(narrowest)):
        with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return checked_cast(_sum(blocks, coefficients, work_dtype), dtype, name, out)
    # Where float64 has no wider dtype, the sums that overflow are computed at a smaller scale.
    with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
        small = [np.multiply(widen(block), 1 / _HEADROOM, dtype=narrowest) for block in blocks]
        rescaled = _sum(small, coefficients, narrowest) * _HEADROOM
        with np.errstate(over="ignore"):
            total = _sum(blocks, coefficients, narrowest)
        return checked_cast(np.where(np.isfinite(total), total, rescaled), dtype, name, out)
    raise out_of_range(name, "has a sum", dtype)


def _sum(
    blocks: Sequence[NDArray], coefficients: Sequence[float] | None, work_dtype: DType
) -> NDArray:
    terms = map(widen, blocks)
    total: NDArray
    if coefficients is None:
        if len(blocks) == 1:
            return next(terms)
        total = np.add(next(terms), next(terms), dtype=work_dtype)
        for term in terms:
            total += term
        total /= len(blocks)
        return total
    total = np.multiply(next(terms), coefficients[0], dtype=work_dtype)
    for term, coefficient in zip(terms, coefficients[1:], strict=True):
        total += np.multiply(term, coefficient, dtype=work_dtype)
    return total


class Linear(bindings.OutKernel):
    """A kernel that computes `p * a + q * b + ...` in one pass over memory.

    The result has the same bits as NumPy's evaluation from left to right. The blocks must have the
    same shape, and be all float32 or all float64.
    """

    @classmethod
    def of(cls, *factors: float) -> "Linear":
        return cls(_linear, factors)

    @property
    def factors(self) -> tuple[float, ...]:
        return tuple(self.args[0])


def _linear(factors: Sequence[float], *blocks: NDArray, out: NDArray | None = None) -> NDArray:
    dtype = blocks[0].dtype
    if (result := bindings.weighted_sum(blocks, factors, 1, dtype, out)) is not None:
        return result
    with np.errstate(all="ignore"):
        terms = (x if p == 1 else x * p for x, p in zip(blocks, factors, strict=True))
        return write_out(reduce(np.add, terms), out)
