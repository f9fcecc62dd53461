"""Move arrays into shared memory."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, overload

import numpy as np

from float_array._runtime.cell import join, ready
from float_array._runtime.jobs import Job
from float_array.arrays.base import asarray, mark_non_differentiable
from float_array.arrays.deferred import deferred
from float_array.sources.base import Source, owned
from float_array.sources.materialize import snapshot
from float_array.sources.write import write_sources
from float_array.storage.shm.segment import map_segment, new_descriptor
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap
from float_array.workers.shm_placement import shared_place


@overload
def to_shared_memory(array_or_map: Mapping[str, Any]) -> WeightMap: ...
@overload
def to_shared_memory(array_or_map: Any) -> Any: ...
def to_shared_memory(array_or_map: Any) -> Any:
    """A pending copy in shared memory; afterwards only a handle travels between processes.

    That holds for `submit`, and for `multiprocessing`'s queues and pools. A map takes one segment,
    which is freed when no process holds any of its arrays. Never waits: what is not frozen is
    copied before the call returns, and the rest in the background.
    """
    from float_array.workers.process import reductions  # imports multiprocessing, which is slow

    reductions.register()
    if not isinstance(array_or_map, Mapping):
        return to_shared_memory({"": asarray(array_or_map)})[""]
    weights = WeightMap(array_or_map)
    firsts = map_distinct(lambda name, _: name, weights)
    sources = {name: weights[name]._fa_source for name in firsts.values()}
    if not any(source.frozen for source in sources.values()):
        cell = ready(_share(sources))  # straight there, not by way of a snapshot
    else:
        sources = {name: snapshot(source) for name, source in sources.items()}
        inputs = join(source.pending for source in sources.values())
        cell = Job(_share, (sources,)).repeat_after_fork().after(inputs)
    shared = {
        name: deferred(cell.then(itemgetter(name)), source.shape, source.dtype)
        for name, source in sources.items()
    }
    return weights.map(
        lambda name, x: mark_non_differentiable(shared[firsts[name]], "to_shared_memory", [x])
    )


def _share(sources: dict[str, Source]) -> dict[str, Source]:
    shared = {name: source.resolve_nowait() for name, source in sources.items()}
    missing = {n: x for n, x in shared.items() if not x.frozen or shared_place(x) is None}
    if missing:
        descriptor = new_descriptor()
        offsets = write_sources(descriptor.fd, list(missing.values()))
        segment = map_segment(descriptor)
        for (name, source), offset in zip(missing.items(), offsets, strict=True):
            shared[name] = owned(np.ndarray(source.shape, source.dtype, segment, offset))
    return shared
