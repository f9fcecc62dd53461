"""Weighted sums of blocks."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from float_array.base.dtypes import DType, NDArray
from float_array.kernels.checked_cast import checked_cast, out_of_range, widen
from float_array.kernels.copy import write_out
from float_array.kernels.native import bindings


def working_dtype(dtypes: Iterable[DType]) -> DType:
    return np.result_type(np.float32, *[dtype for dtype in dtypes if dtype.itemsize > 4])


def weighted_sum(
    *blocks: NDArray,
    coefficients: Sequence[float] | None,
    dtype: DType,
    name: str,
    out: NDArray | None = None,
) -> NDArray:
    """The sum of `blocks` of the tensor `name` times `coefficients`, or without those their mean.

    It is taken in at least float32, and rounded once. The result is `out`, if that is given. It has
    the same shape, and overlaps no block. Raises RangeError for what `dtype` lacks.
    """
    count = len(blocks)
    factors, divisor = ([1.0] * count, count) if coefficients is None else (coefficients, 1)
    if (result := bindings.weighted_sum(blocks, factors, divisor, dtype, out)) is not None:
        return result
    usual = working_dtype([dtype, *[block.dtype for block in blocks]])
    # A sum can overflow on the way to a result that does not, as the mean of three masks does.
    for kind in (usual, np.promote_types(usual, "f8" if usual.char in "fF" else "g")):
        with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return checked_cast(_sum(blocks, coefficients, kind), dtype, name, out)
    raise out_of_range(name, "has a sum", dtype)


def _sum(blocks: Sequence[NDArray], coefficients: Sequence[float] | None, kind: DType) -> NDArray:
    terms = map(widen, blocks)
    total: NDArray
    if coefficients is None:
        if len(blocks) == 1:
            return next(terms)
        total = np.add(next(terms), next(terms), dtype=kind)
        for term in terms:
            total += term
        total /= len(blocks)
        return total
    total = np.multiply(next(terms), coefficients[0], dtype=kind)
    for term, coefficient in zip(terms, coefficients[1:], strict=True):
        total += np.multiply(term, coefficient, dtype=kind)
    return total


class Linear(bindings.OutKernel):
    """`p * a + q * b + ...` in one pass, with the bits that NumPy gives from left to right.

    The blocks are all float32 or all float64, and have one shape.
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
