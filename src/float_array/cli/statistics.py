"""The range and mean of each tensor, from one pass over its values."""

import threading
from math import prod

import numpy as np

from float_array.arrays.base import source_of
from float_array.base.regions import Region, full_region, region_shape, split_by_size
from float_array.checkpoints.progress import progress_bar
from float_array.formats.packed import is_packed
from float_array.kernels.stats import Summary, summarize
from float_array.sources.base import BLOCK_SIZE, Source, read_region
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
        values = np.atleast_1d(read_region(source, box))
        for block in split_by_size(full_region(values.shape), BLOCK_SIZE):
            found = summarize(values[block])
            with lock:
                summaries[name] = summaries[name].merged(found)
        if advance is not None:
            advance(prod(region_shape(box)) * values.itemsize)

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
