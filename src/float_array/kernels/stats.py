"""The minimum, maximum and mean of a tensor, accumulated block by block."""

from math import inf
from typing import Any, NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.kernels.checked_cast import widen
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
        """Return the minimum, maximum and mean (None if no value is finite), and the two counts."""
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
