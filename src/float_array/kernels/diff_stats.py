"""How far one tensor is from another, gathered a block at a time."""

from dataclasses import dataclass
from math import hypot, inf, sqrt
from typing import NamedTuple

import numpy as np

from float_array._runtime.imports import stable_path
from float_array.base.dtypes import NDArray, is_floating
from float_array.kernels.checked_cast import widen
from float_array.kernels.native import bindings

_BLOCK = 1 << 17  # smaller than usual, since the work is in float64


@stable_path
@dataclass(frozen=True, slots=True)
class Difference:
    """Between a tensor `a` and its namesake `b`. NaN or infinity against anything else is inf."""

    count: int  # of the elements that are outside the tolerance
    absolute: float  # the largest |a - b|
    relative: float  # the largest |a - b| / |b|
    drift: float  # norm(a - b) / norm(b)
    mismatch: str | None = None  # why the values could not be set against each other


class DiffStats(NamedTuple):
    """What is known of a difference so far."""

    outside: int = 0
    absolute: float = 0.0
    relative: float = 0.0
    gap_norm: float = 0.0
    norm: float = 0.0
    odd_a: bool = False  # it holds NaN or infinity
    odd_b: bool = False

    def merged(self, other: "DiffStats") -> "DiffStats":
        return DiffStats(
            self.outside + other.outside,
            max(self.absolute, other.absolute),
            max(self.relative, other.relative),
            hypot(self.gap_norm, other.gap_norm),
            hypot(self.norm, other.norm),
            self.odd_a or other.odd_a,
            self.odd_b or other.odd_b,
        )

    def difference(self) -> Difference:
        drift = self.gap_norm / self.norm if 0 < self.norm < inf else inf
        return Difference(self.outside, self.absolute, self.relative, self.gap_norm and drift)


def compute_diff_stats(a: NDArray, b: NDArray, rtol: float, atol: float) -> DiffStats:
    """Of two arrays of one shape, with at least one axis. It copies at most a block of them."""
    if a.size <= _BLOCK or (a.flags.c_contiguous and b.flags.c_contiguous):
        figures = bindings.diff_stats(a, b, rtol, atol)
        if figures is not None:
            return DiffStats(*figures)
    if a.size <= _BLOCK:
        return _tally_in_numpy(a, b, rtol, atol)
    a, b = a.squeeze(), b.squeeze()
    half = len(a) // 2
    return compute_diff_stats(a[:half], b[:half], rtol, atol).merged(
        compute_diff_stats(a[half:], b[half:], rtol, atol)
    )


def _tally_in_numpy(a: NDArray, b: NDArray, rtol: float, atol: float) -> DiffStats:
    with np.errstate(all="ignore"):
        bits = f"u{min(a.itemsize, 8)}"
        if a.dtype == b.dtype and a.itemsize <= 8 and np.array_equal(a.view(bits), b.view(bits)):
            odd = not np.isfinite(b := widen(b)).all()
            return DiffStats(norm=_norm(b), odd_a=odd, odd_b=odd)
        a, b = widen(a), widen(b)
        kind = np.result_type(_exact_kind(a), _exact_kind(b))
        gap, size = a.astype(kind), b.astype(kind)
        gap -= size
        gap, size = _magnitude(gap), _magnitude(size)
        if a.dtype.kind in "iu" and b.dtype.kind in "iu":  # where no float has 64 bits of precision
            np.maximum(gap, a != b, out=gap)
        odd_a = odd_b = False
        if not (largest := gap.max()) < inf:
            odd_a, odd_b = (not np.isfinite(values).all() for values in (a, b))
            gap[np.isnan(gap)] = inf
            gap[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
            size[~np.isfinite(size)] = 0
            largest = gap.max()
        outside = np.count_nonzero(gap > (size * rtol + atol if rtol else atol))
        gap_norm, norm = _norm(gap) if largest < inf else inf, _norm(size)
        gap /= size
        relative = np.fmax.reduce(gap, None, initial=0)  # skips the NaN of 0 / 0
        return DiffStats(
            int(outside), float(largest), float(relative), gap_norm, norm, odd_a, odd_b
        )


def _exact_kind(values: NDArray) -> np.dtype[np.inexact]:
    if values.dtype.kind == "c" or is_floating(values.dtype):
        return np.promote_types(values.dtype, np.float64)
    return np.dtype(np.longdouble if values.itemsize == 8 else np.float64)


def _magnitude(values: NDArray) -> NDArray:
    size: NDArray = np.abs(values, out=None if values.dtype.kind == "c" else values)
    return size


def _norm(values: NDArray) -> float:
    """Of the finite values."""
    if values.dtype.kind != "f":
        values = np.abs(values.astype(_exact_kind(values)))
    flat = values.reshape(-1)
    # Not a dot product: BLAS would start threads of its own beneath each of ours.
    squares = float(np.einsum("i,i", flat, flat))
    if 1e-25 < squares < inf:
        return sqrt(squares)
    if not flat.any():
        return 0.0
    flat = np.abs(flat[np.isfinite(flat)], dtype=np.promote_types(flat.dtype, np.float64))
    scale = flat.max(initial=0)  # the squares of huge and tiny values do not fit a float
    return float(scale and scale * np.sqrt(np.square(flat / scale).sum()))
