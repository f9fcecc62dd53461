"""Statistics of one tensor, and of the difference between two, accumulated block by block."""

from dataclasses import dataclass
from math import hypot, inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.imports import stable_path
from float_array.base.dtypes import DType, NDArray
from float_array.kernels.casts import widen
from float_array.kernels.native import bindings


class Summary(NamedTuple):
    """The minimum, maximum and mean of a tensor's finite values, and counts of the other values."""

    finite: int = 0  # the number of finite values
    minimum: float = inf
    maximum: float = -inf
    mean: float = 0.0
    nans: int = 0
    infinities: int = 0

    def merged(self, other: "Summary") -> "Summary":
        finite = self.finite + other.finite
        fraction = other.finite / max(1, finite)
        return Summary(
            finite,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.mean * (1 - fraction) + other.mean * fraction,
            self.nans + other.nans,
            self.infinities + other.infinities,
        )

    def figures(self) -> tuple[float | None, ...]:
        """Return the minimum, maximum and mean, and the numbers of NaNs and of infinities.

        The first three are None if no value is finite.
        """
        mean = float(min(max(self.mean, self.minimum), self.maximum))  # undo rounding errors
        extremes = (self.minimum, self.maximum, mean) if self.finite else (None, None, None)
        return (*extremes, self.nans, self.infinities)


def summarize(values: NDArray) -> Summary:
    """Return the Summary of a non-empty block. Complex values count by their magnitude."""
    if (figures := bindings.summarize(values)) is not None:
        return Summary(values.size, *figures)
    with np.errstate(all="ignore"):
        values = np.abs(values) if values.dtype.kind == "c" else widen(values)
        number: Any = float if values.dtype.kind == "f" else int
        minimum, maximum = number(values.min()), number(values.max())
        if not -inf < minimum <= maximum < inf:
            finite, nans = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
            rest = summarize(finite) if finite.size else Summary()
            return rest._replace(nans=nans, infinities=values.size - finite.size - nans)
        mean = float(values.mean(dtype=np.float64))
        if not -inf < mean < inf:  # the sum overflowed
            mean = float((values / values.size).sum())
        return Summary(values.size, minimum, maximum, mean)


_BLOCK = 1 << 17  # elements compared at a time: half a usual block, since the work is in float64


@stable_path
@dataclass(frozen=True, slots=True)
class Difference:
    """How a tensor `a` differs from the tensor `b` of the same name, as reported by `compare`.

    If only one of two elements is NaN or infinite, their difference counts as infinite.

    Attributes:
        count: The number of elements that are outside the tolerance.
        absolute: The largest `|a - b|`.
        relative: The largest `|a - b| / |b|`.
        drift: `norm(a - b) / norm(b)`.
        mismatch: Why the values could not be compared, such as different shapes, or else None.
    """

    count: int
    absolute: float
    relative: float
    drift: float
    mismatch: str | None = None


class DiffStats(NamedTuple):
    """The running statistics of the difference between tensors `a` and `b`, over some blocks."""

    outside: int = 0  # the number of elements that are outside the tolerance
    absolute: float = 0.0
    relative: float = 0.0
    diff_norm: float = 0.0  # of a - b
    norm: float = 0.0  # of b
    nonfinite_a: bool = False  # whether `a` contains NaN or infinity
    nonfinite_b: bool = False

    def merged(self, other: "DiffStats") -> "DiffStats":
        return DiffStats(
            self.outside + other.outside,
            max(self.absolute, other.absolute),
            max(self.relative, other.relative),
            hypot(self.diff_norm, other.diff_norm),
            hypot(self.norm, other.norm),
            self.nonfinite_a or other.nonfinite_a,
            self.nonfinite_b or other.nonfinite_b,
        )

    def difference(self) -> Difference:
        drift = self.diff_norm / self.norm if 0 < self.norm < inf else inf
        return Difference(self.outside, self.absolute, self.relative, self.diff_norm and drift)


def compute_diff_stats(a: NDArray, b: NDArray, rtol: float, atol: float) -> DiffStats:
    """Return the statistics of the difference between two arrays that have the same shape.

    The arrays must have at least one axis. At most one block of them is copied at a time.
    """
    if a.size <= _BLOCK or (a.flags.c_contiguous and b.flags.c_contiguous):
        fields = bindings.diff_stats(a, b, rtol, atol)
        if fields is not None:
            return DiffStats(*fields)
    if a.size <= _BLOCK:
        return _diff_stats_numpy(a, b, rtol, atol)
    a, b = a.squeeze(), b.squeeze()
    half = len(a) // 2
    first = compute_diff_stats(a[:half], b[:half], rtol, atol)
    return first.merged(compute_diff_stats(a[half:], b[half:], rtol, atol))


def _diff_stats_numpy(a: NDArray, b: NDArray, rtol: float, atol: float) -> DiffStats:
    with np.errstate(all="ignore"):
        bits = f"u{min(a.itemsize, 8)}"
        if a.dtype == b.dtype and a.itemsize <= 8 and np.array_equal(a.view(bits), b.view(bits)):
            nonfinite = not np.isfinite(b := widen(b)).all()
            return DiffStats(norm=_norm(b), nonfinite_a=nonfinite, nonfinite_b=nonfinite)
        a, b = widen(a), widen(b)
        dtype = np.result_type(_working_dtype(a), _working_dtype(b))
        diff, size = a.astype(dtype), b.astype(dtype)
        diff -= size
        if any(map(_is_wide_integer, (a, b))):
            diff += _rounding_error(a, dtype) - _rounding_error(b, dtype)
        diff, size = _magnitude(diff), _magnitude(size)
        nonfinite_a = nonfinite_b = False
        if not (largest := diff.max()) < inf:
            nonfinite_a, nonfinite_b = (not np.isfinite(values).all() for values in (a, b))
            diff[np.isnan(diff)] = inf
            diff[((a == b) & np.isinf(a)) | (np.isnan(a) & np.isnan(b))] = 0
            size[~np.isfinite(size)] = 0
            largest = diff.max()
        outside = np.count_nonzero(diff > (size * rtol + atol if rtol else atol))
        diff_norm, norm = _norm(diff) if largest < inf else inf, _norm(size)
        diff /= size
        relative = np.fmax.reduce(diff, None, initial=0)  # skips the NaN of 0 / 0
        return DiffStats(
            int(outside), float(largest), float(relative), diff_norm, norm, nonfinite_a, nonfinite_b
        )


def _working_dtype(values: NDArray) -> np.dtype[np.inexact]:
    return np.promote_types(values.dtype, np.float64)


def _is_wide_integer(values: NDArray) -> bool:
    return values.dtype.kind in "iu" and values.itemsize == 8


def _rounding_error(values: NDArray, dtype: DType) -> NDArray | int:
    """Return exactly what a cast of `values` to the floating-point `dtype` loses.

    Only 64-bit integers lose anything. A long double would hold them on Linux, but it is no wider
    than float64 on Windows and on Apple's processors.
    """
    if not _is_wide_integer(values):
        return 0
    high, low = (values >> 32 << 32).astype(dtype), (values & 0xFFFFFFFF).astype(dtype)
    error: NDArray = high - values.astype(dtype) + low
    return error


def _magnitude(values: NDArray) -> NDArray:
    size: NDArray = np.abs(values, out=None if values.dtype.kind == "c" else values)
    return size


def _norm(values: NDArray) -> float:
    """Return the L2 norm of the finite elements of `values`."""
    if values.dtype.kind != "f":
        values = np.abs(values.astype(_working_dtype(values)))
    flat = values.reshape(-1)
    # Not a dot product, because BLAS would start its own threads inside each of our threads.
    squares = float(np.einsum("i,i", flat, flat))
    if 1e-25 < squares < inf:
        return sqrt(squares)
    if not flat.any():
        return 0.0
    flat = np.abs(flat[np.isfinite(flat)], dtype=np.promote_types(flat.dtype, np.float64))
    scale = flat.max(initial=0)  # squares of huge or tiny values overflow or underflow
    return float(scale and scale * np.sqrt(np.square(flat / scale).sum()))
