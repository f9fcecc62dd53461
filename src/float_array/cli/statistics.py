"""The range and mean of each tensor, from one pass over its values."""

import threading

import numpy as np

from float_array.arrays.base import source_of
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, full_region, split_by_size
from float_array.checkpoints.progress import progress_bar
from float_array.formats.packed import is_packed
from float_array.kernels.stats import Summary, summarize
from float_array.sources.base import BLOCK_SIZE
from float_array.sources.scan import ScanItem, scan
from float_array.weights.weight_map import WeightMap

FIELDS = ("min", "max", "mean", "nan", "inf")


def statistics(weights: WeightMap, progress: bool) -> dict[str, dict[str, float | None]]:
    """The FIELDS of each tensor. The first three are of its finite values, if it has any."""
    readable = {name: x for name, x in weights.items() if not is_packed(x)}
    summaries = dict.fromkeys(readable, Summary())
    lock = threading.Lock()

    def measure(name: str, _: Region, values: NDArray) -> None:
        values = np.atleast_1d(values)
        for block in split_by_size(full_region(values.shape), BLOCK_SIZE):
            found = summarize(values[block])
            with lock:
                summaries[name] = summaries[name].merged(found)

    total = sum(x.nbytes for x in readable.values())
    with progress_bar(progress, total, "reading") as advance:
        scan((ScanItem(n, [source_of(x)], n) for n, x in readable.items()), measure, advance)
    return {
        name: dict(zip(FIELDS, summaries[name].figures(), strict=True))
        if name in readable
        else dict.fromkeys(FIELDS)
        for name in weights
    }
