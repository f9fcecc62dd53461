"""The arithmetic of model merges, block by block. A delta is a model's values minus the base's."""

import threading
from collections.abc import Callable, Sequence
from math import acos, sin
from typing import Any, TypeAlias

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, contiguous_runs, region_shape
from float_array.kernels.casts import checked_cast, out_of_range, widen
from float_array.kernels.native import bindings
from float_array.kernels.sums import wider_dtype, working_dtype

# One pass over the inputs, which calls its argument on each block's values, on several threads.
Scan: TypeAlias = Callable[[Callable[..., object]], None]

# The customary limit above which SLERP interpolates linearly, to avoid dividing by nearly zero.
_MAX_COSINE = 0.9995

_DIGIT_BITS = 16


def _delta(model: NDArray, base: NDArray, dtype: DType) -> NDArray:
    """Return `model - base` as a new array.

    Where both have the same infinity, as attention masks do, the delta is 0 and not NaN.
    """
    model, base = widen(model), widen(base)
    try:
        with np.errstate(invalid="raise"):
            difference: NDArray = np.subtract(model, base, dtype=dtype)
    except FloatingPointError:
        with np.errstate(invalid="ignore"):
            difference = np.where(model == base, 0, np.subtract(model, base, dtype=dtype))
    return difference


def cosine(scan: Scan, dtype: DType) -> float:
    """Return the cosine of the angle between two tensors, or NaN if one is zero or not finite.

    `scan(visit)` must call `visit(a, b)` on each pair of matching blocks of the two tensors. The
    sums are computed in a dtype that is wider than `dtype`, so that no square overflows. Where
    there is no such dtype, each block is scaled by a power of two instead.
    """
    wide = wider_dtype(dtype)
    sums = []

    def scaled(block: NDArray) -> tuple[NDArray, int]:
        values = widen(block).astype(wide, order="C").reshape(-1)
        values = values.view(values.real.dtype)
        if wide.itemsize > dtype.itemsize:
            return values, 0
        exponent = int(np.frexp(np.abs(values).max(initial=np.finfo(wide).smallest_normal))[1])
        return np.ldexp(values, -exponent), exponent

    def multiply(*blocks: NDArray) -> None:
        with np.errstate(all="ignore"):  # not a dot product, or BLAS would start its own threads
            (a, i), (b, j) = map(scaled, blocks)
            sums.append(([np.einsum("i,i", x, y) for x, y in ((a, b), (a, a), (b, b))], (i, j)))

    scan(multiply)
    products, exponents = zip(*sums, strict=True)
    i, j = (exponents - np.max(exponents, axis=0)).astype(np.int32).T
    with np.errstate(all="ignore"):
        terms = np.ldexp(products, np.stack([i + j, 2 * i, 2 * j], axis=1))
        ab, aa, bb = np.sort(terms, axis=0).sum(axis=0)  # sorted, so thread timing has no effect
        return float(ab / np.sqrt(aa) / np.sqrt(bb))


def slerp_coefficients(cos: float, t: float) -> tuple[float, float]:
    """Return the two SLERP coefficients for the fraction `t` of the angle whose cosine is `cos`."""
    if not abs(cos) <= _MAX_COSINE:
        return 1 - t, t
    angle = acos(cos)
    return sin((1 - t) * angle) / sin(angle), sin(t * angle) / sin(angle)


def nth_largest_delta(scan: Scan, n: int, dtype: DType) -> Any:
    """Return the exact `n`-th largest `|model - base|` of a tensor, computed in `dtype`.

    A TIES merge drops the differences below this threshold. `scan(visit)` must call
    `visit(model, base)` on each pair of matching blocks. This is a radix selection: non-negative
    floats sort like their bit patterns, and each pass of `scan` finds the next 16 bits of the
    answer.
    """
    unsigned = np.dtype(f"u{dtype.itemsize}")
    found = 0
    for shift in reversed(range(0, 8 * dtype.itemsize, _DIGIT_BITS)):
        at_least = np.cumsum(_digit_counts(scan, dtype, found, shift)[::-1])
        position = int(np.searchsorted(at_least, n))
        n -= int(at_least[position - 1]) if position else 0
        found = found << _DIGIT_BITS | len(at_least) - 1 - position
    return np.array(found, unsigned).view(dtype)


def _digit_counts(scan: Scan, dtype: DType, prefix: int, shift: int) -> NDArray:
    """Return a histogram of the 16 bits at `shift` of each `|model - base|` of a tensor.

    This is one pass of a radix selection, so only the values whose higher bits equal `prefix` are
    counted. `scan(visit)` must call `visit(model, base)` on each pair of matching blocks.
    """
    counts, lock = np.zeros(1 << _DIGIT_BITS, np.int64), threading.Lock()

    def count(model: NDArray, base: NDArray) -> None:
        found = bindings.count_digits(model, base, prefix, shift) if dtype.char == "f" else None
        if found is None:
            found = _count_numpy(model, base, dtype, prefix, shift)
        with lock:
            counts[: len(found)] += found

    scan(count)
    return counts


def _count_numpy(model: NDArray, base: NDArray, dtype: DType, prefix: int, shift: int) -> NDArray:
    with np.errstate(over="ignore"):
        deltas = _delta(model, base, dtype).ravel("K")
    bits = np.abs(deltas, out=deltas).view(f"u{dtype.itemsize}")
    if shift + _DIGIT_BITS < 8 * dtype.itemsize:
        bits ^= prefix << shift + _DIGIT_BITS
        bits = bits[bits < 1 << shift + _DIGIT_BITS]
    bits >>= shift
    return np.bincount(bits.astype(np.intp))


def random_mask(region: Region, shape: Shape, key: int, probability: float) -> NDArray:
    """Return `region` of a random boolean mask whose elements are True with the given probability.

    Element `i` of the tensor uses the `i`-th number of the random stream seeded by `key`, so the
    mask does not depend on how the tensor is split. `probability` must be less than 1.
    """
    out = np.empty(region_shape(region), bool)
    starts, run = contiguous_runs(region, shape)
    stream, offset, limit = np.random.PCG64(key), 0, np.uint64(probability * 2**64)
    for row, start in zip(out.reshape(-1, run), starts, strict=True):
        stream.advance(start - offset)
        np.less(stream.random_raw(run), limit, out=row)
        offset = start + run
    return out


def add_deltas(
    models: Sequence[bindings.TaskVector],
    base: NDArray,
    *,
    elect_sign: bool,
    scale: float,
    dtype: DType,
    name: str,
    out: NDArray | None = None,
) -> NDArray:
    """Merge one block: return `base` plus `scale` times the weighted sum of each `model - base`.

    With `elect_sign`, as in TIES, the sum is replaced by the weighted mean of the differences that
    have the sign of the sum. The result is computed in at least float32, and rounded once to
    `dtype`. If `dtype` cannot represent a value, RangeError names the tensor `name`.
    """
    if (result := bindings.add_deltas(models, base, elect_sign, scale, dtype, out)) is not None:
        return result
    work_dtype = working_dtype([dtype, base.dtype, *[x.values.dtype for x in models]])
    base = widen(base)
    try:
        with np.errstate(all="ignore", over="raise"):
            terms = [_weighted_delta(x, base, work_dtype) for x in models]
            weights = [x.weight for x in models]
            total = _elected_mean(terms, weights) if elect_sign else sum(terms[1:], terms[0])
            if scale != 1:
                total *= scale
            total += base
    except FloatingPointError:
        raise out_of_range(name, "has a delta or a sum", work_dtype) from None
    return checked_cast(total, dtype, name, out)


def _weighted_delta(model: bindings.TaskVector, base: NDArray, dtype: DType) -> NDArray:
    term = _delta(model.values, base, dtype)
    if model.mask is not None:
        term *= model.mask
        term /= model.density
    elif model.threshold:
        term *= np.abs(term) >= model.threshold
    if model.weight != 1:
        term *= model.weight
    return term


def _elected_mean(terms: Sequence[NDArray], weights: Sequence[float]) -> NDArray:
    """Return the TIES mean: for each element, the mean of the terms that have the sum's sign.

    Each term is one model's difference from the base model, already multiplied by its entry in
    `weights`. Where no term has that sign, the result is 0. `terms` is overwritten.
    """
    positive = sum(terms[1:], terms[0]) >= 0
    mean, total_weight = terms[0], np.zeros_like(terms[0])
    for term, weight in zip(terms, weights, strict=True):
        agrees = ((term > 0) == positive) & (term != 0)
        term *= agrees  # multiply instead of selecting, so that a NaN propagates
        if term is not mean:
            mean += term
        total_weight += agrees if weight == 1 else agrees * term.dtype.type(weight)
    mean /= np.maximum(total_weight, np.finfo(total_weight.dtype).tiny, out=total_weight)
    return mean
