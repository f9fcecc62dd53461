"""The arithmetic of merges, a block at a time. A delta is a model less its base."""

import threading
from collections.abc import Callable, Sequence
from math import acos, sin
from typing import Any, TypeAlias

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, contiguous_runs, region_shape
from float_array.kernels.checked_cast import checked_cast, out_of_range, widen
from float_array.kernels.native import bindings
from float_array.kernels.sums import working_dtype

# Makes one pass: calls its argument, on several threads, with the inputs' values in each block.
Scan: TypeAlias = Callable[[Callable[..., object]], None]

# Nearer to a line than this, two tensors have no angle to divide by. It is the customary figure.
_STRAIGHT = 0.9995

_DIGIT_BITS = 16


def delta(model: NDArray, base: NDArray, kind: DType) -> NDArray:
    """In new memory. An infinity that both have, as masks do, has not moved."""
    model, base = widen(model), widen(base)
    try:
        with np.errstate(invalid="raise"):
            gap: NDArray = np.subtract(model, base, dtype=kind)
    except FloatingPointError:
        with np.errstate(invalid="ignore"):
            gap = np.where(model == base, 0, np.subtract(model, base, dtype=kind))
    return gap


def cosine(scan: Scan, kind: DType) -> float:
    """Of the angle between two tensors. NaN if either is zero, or is not finite."""
    wide = np.promote_types(kind, "f8" if kind.char in "fF" else "g")  # which holds any square
    sums = []

    def multiply(*blocks: NDArray) -> None:
        a, b = (widen(block).astype(wide, order="C").reshape(-1) for block in blocks)
        a, b = a.view(a.real.dtype), b.view(b.real.dtype)
        with np.errstate(all="ignore"):  # not a dot product: BLAS would start threads of its own
            sums.append([np.einsum("i,i", x, y) for x, y in ((a, b), (a, a), (b, b))])

    scan(multiply)
    with np.errstate(all="ignore"):
        ab, aa, bb = np.sort(sums, axis=0).sum(axis=0)  # whichever thread came first
        return float(ab / np.sqrt(aa) / np.sqrt(bb))


def arc_factors(cos: float, t: float) -> tuple[float, float]:
    """What to multiply two tensors by, to go the share `t` of the angle between them."""
    if not abs(cos) <= _STRAIGHT:
        return 1 - t, t
    angle = acos(cos)
    return sin((1 - t) * angle) / sin(angle), sin(t * angle) / sin(angle)


def nth_largest_delta(scan: Scan, n: int, kind: DType) -> Any:
    """Its magnitude, exactly. Magnitudes sort as their bits do, and each pass finds 16 of those."""
    unsigned = np.dtype(f"u{kind.itemsize}")
    found = 0
    for shift in reversed(range(0, 8 * kind.itemsize, _DIGIT_BITS)):
        at_least = np.cumsum(_digit_counts(scan, kind, found, shift)[::-1])
        place = int(np.searchsorted(at_least, n))
        n -= int(at_least[place - 1]) if place else 0
        found = found << _DIGIT_BITS | len(at_least) - 1 - place
    return np.array(found, unsigned).view(kind)


def _digit_counts(scan: Scan, kind: DType, above: int, shift: int) -> NDArray:
    """How many magnitudes have each digit at `shift`, of those whose higher bits are `above`."""
    counts, lock = np.zeros(1 << _DIGIT_BITS, np.int64), threading.Lock()

    def count(model: NDArray, base: NDArray) -> None:
        found = bindings.count_digits(model, base, above, shift) if kind.char == "f" else None
        if found is None:
            found = _count_in_numpy(model, base, kind, above, shift)
        with lock:
            counts[: len(found)] += found

    scan(count)
    return counts


def _count_in_numpy(model: NDArray, base: NDArray, kind: DType, above: int, shift: int) -> NDArray:
    with np.errstate(over="ignore"):
        sizes = delta(model, base, kind).ravel("K")
    bits = np.abs(sizes, out=sizes).view(f"u{kind.itemsize}")
    if shift + _DIGIT_BITS < 8 * kind.itemsize:
        bits ^= above << shift + _DIGIT_BITS
        bits = bits[bits < 1 << shift + _DIGIT_BITS]
    bits >>= shift
    return np.bincount(bits.astype(np.intp))


def draws(region: Region, shape: Shape, key: int, chance: float) -> NDArray:
    """True by that chance, which is under 1. Element i takes number i of the stream of `key`."""
    out = np.empty(region_shape(region), bool)
    starts, run = contiguous_runs(region, shape)
    stream, at, limit = np.random.PCG64(key), 0, np.uint64(chance * 2**64)
    for row, start in zip(out.reshape(-1, run), starts, strict=True):
        stream.advance(start - at)
        np.less(stream.random_raw(run), limit, out=row)
        at = start + run
    return out


def add_deltas(
    models: Sequence[bindings.TaskVector],
    base: NDArray,
    *,
    elects: bool,
    scale: float,
    dtype: DType,
    name: str,
    out: NDArray | None = None,
) -> NDArray:
    """`base`, and `scale` times the sum of the deltas, or the mean of those that win an election.

    It is taken in at least float32, and rounded once. Raises RangeError for what `dtype` lacks.
    """
    if (result := bindings.add_deltas(models, base, elects, scale, dtype, out)) is not None:
        return result
    kind = working_dtype([dtype, base.dtype, *[x.values.dtype for x in models]])
    base = widen(base)
    try:
        with np.errstate(all="ignore", over="raise"):
            terms = [_weighted_delta(x, base, kind) for x in models]
            weights = [x.weight for x in models]
            total = _elected_mean(terms, weights) if elects else sum(terms[1:], terms[0])
            if scale != 1:
                total *= scale
            total += base
    except FloatingPointError:
        raise out_of_range(name, "has a delta or a sum", kind) from None
    return checked_cast(total, dtype, name, out)


def _weighted_delta(model: bindings.TaskVector, base: NDArray, kind: DType) -> NDArray:
    term = delta(model.values, base, kind)
    if model.drawn is not None:
        term *= model.drawn
        term /= model.density
    elif model.least:
        term *= np.abs(term) >= model.least
    if model.weight != 1:
        term *= model.weight
    return term


def _elected_mean(terms: Sequence[NDArray], weights: Sequence[float]) -> NDArray:
    """Of weighted deltas, which it uses up, the mean of those that have the sign of their sum."""
    plus = sum(terms[1:], terms[0]) >= 0
    mean, share = terms[0], np.zeros_like(terms[0])
    for term, weight in zip(terms, weights, strict=True):
        agrees = ((term > 0) == plus) & (term != 0)
        term *= agrees  # a product, and not a choice, so that a NaN stays in sight
        if term is not mean:
            mean += term
        share += agrees if weight == 1 else agrees * term.dtype.type(weight)
    mean /= np.maximum(share, np.finfo(share.dtype).tiny, out=share)  # where none agrees, 0
    return mean
