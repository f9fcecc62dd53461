"""The range and mean of each tensor, from one pass over its values."""

import threading
from math import prod

import numpy as np

from float_array.arrays.base import source_of
from float_array.base.regions import Region, extent, split, whole
from float_array.checkpoints.progress import progress_bar
from float_array.formats.packed import is_packed
from float_array.kernels.stats import Summary, summarized
from float_array.sources.base import BLOCK, Source, fetch
from float_array.sources.scan import stream
from float_array.weights.weight_map import WeightMap

FIELDS = ("min", "max", "mean", "nan", "inf")


def statistics(weights: WeightMap, progress: bool) -> dict[str, dict[str, float | None]]:
    """The FIELDS of each tensor. The first three are of its finite values, if it has any."""
    readable = {name: x for name, x in weights.items() if not is_packed(x)}
    summaries = dict.fromkeys(readable, Summary())
    lock = threading.Lock()

    def measure(job: tuple[str, Source], box: Region) -> None:
        name, source = job
        values = np.atleast_1d(fetch(source, box))
        for block in split(whole(values.shape), BLOCK):
            found = summarized(values[block])
            with lock:
                summaries[name] = summaries[name].merged(found)
        if advance is not None:
            advance(prod(extent(box)) * values.itemsize)

    sources = [(name, source_of(array)) for name, array in readable.items()]
    total = sum(x.nbytes for x in readable.values())
    with progress_bar(progress, total, "reading") as advance:
        stream(measure, ((job, job[1]) for job in sources))
    return {
        name: dict(zip(FIELDS, summaries[name].figures(), strict=True))
        if name in readable
        else dict.fromkeys(FIELDS)
        for name in weights
    }
