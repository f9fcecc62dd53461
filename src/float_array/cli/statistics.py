"""The range and mean of each tensor, from one pass over its values."""

import threading
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from float_array.arrays.base import source_of
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.packed import is_packed
from float_array.checkpoints.progress import progress_bar
from float_array.kernels.dtypes import NDArray
from float_array.kernels.regions import Region, extent, split, whole
from float_array.kernels.rounding import widened
from float_array.sources.source import BLOCK, Source, fetch
from float_array.sources.streaming import stream

FIELDS = ("min", "max", "mean", "nan", "inf")


class _Summary(NamedTuple):
    finite: int = 0  # the number of values that the next three are about
    least: float = inf
    most: float = -inf
    mean: float = 0.0
    nans: int = 0
    infinities: int = 0

    def merged(self, other: "_Summary") -> "_Summary":
        finite = self.finite + other.finite
        share = other.finite / max(1, finite)
        return _Summary(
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


def statistics(weights: WeightMap, progress: bool) -> dict[str, dict[str, float | None]]:
    """The FIELDS of each tensor. The first three are of its finite values, if it has any."""
    readable = {name: x for name, x in weights.items() if not is_packed(x)}
    summaries = dict.fromkeys(readable, _Summary())
    lock = threading.Lock()

    def measure(job: tuple[str, Source], box: Region) -> None:
        name, source = job
        values = np.atleast_1d(fetch(source, box))
        for block in split(whole(values.shape), BLOCK):
            found = _summarized(values[block])
            with lock:
                summaries[name] = summaries[name].merged(found)
        if advance is not None:
            advance(prod(extent(box)) * values.itemsize)

    sources = ((name, source_of(array)) for name, array in readable.items())
    with progress_bar(progress, sum(x.nbytes for x in readable.values()), "reading") as advance:
        stream(measure, ((job, job[1]) for job in sources))
    return {
        name: dict(zip(FIELDS, summaries[name].figures(), strict=True))
        if name in readable
        else dict.fromkeys(FIELDS)
        for name in weights
    }


def _summarized(values: NDArray) -> _Summary:
    with np.errstate(all="ignore"):
        values = np.abs(values) if values.dtype.kind == "c" else widened(values)
        number: Any = float if values.dtype.kind == "f" else int
        least, most = number(values.min()), number(values.max())
        if not -inf < least <= most < inf:
            finite, nans = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
            rest = _summarized(finite) if finite.size else _Summary()
            return rest._replace(nans=nans, infinities=values.size - finite.size - nans)
        mean = float(values.mean(dtype=np.float64))
        if not -inf < mean < inf:  # the sum overflowed
            mean = float((values / values.size).sum())
        return _Summary(values.size, least, most, mean)
