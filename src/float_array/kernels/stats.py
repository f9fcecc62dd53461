"""The range and mean of a tensor, gathered a block at a time."""

from math import inf
from typing import Any, NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.kernels.checked_cast import widen
from float_array.kernels.native import bindings


class Summary(NamedTuple):
    finite: int = 0  # the number of values that the next three are about
    least: float = inf
    most: float = -inf
    mean: float = 0.0
    nans: int = 0
    infinities: int = 0

    def merged(self, other: "Summary") -> "Summary":
        finite = self.finite + other.finite
        share = other.finite / max(1, finite)
        return Summary(
            finite,
            min(self.least, other.least),
            max(self.most, other.most),
            self.mean * (1 - share) + other.mean * share,
            self.nans + other.nans,
            self.infinities + other.infinities,
        )

    def figures(self) -> tuple[float | None, ...]:
        mean = float(min(max(self.mean, self.least), self.most))  # rounding may have left the range
        extremes = (self.least, self.most, mean) if self.finite else (None, None, None)
        return (*extremes, self.nans, self.infinities)


def summarize(values: NDArray) -> Summary:
    """Of a block that is not empty. Complex values count by their magnitude."""
    if (figures := bindings.summarize(values)) is not None:
        return Summary(values.size, *figures)
    with np.errstate(all="ignore"):
        values = np.abs(values) if values.dtype.kind == "c" else widen(values)
        number: Any = float if values.dtype.kind == "f" else int
        least, most = number(values.min()), number(values.max())
        if not -inf < least <= most < inf:
            finite, nans = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
            rest = summarize(finite) if finite.size else Summary()
            return rest._replace(nans=nans, infinities=values.size - finite.size - nans)
        mean = float(values.mean(dtype=np.float64))
        if not -inf < mean < inf:  # the sum overflowed
            mean = float((values / values.size).sum())
        return Summary(values.size, least, most, mean)
