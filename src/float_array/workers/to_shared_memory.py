"""`to_shared_memory`, which copies arrays to where other processes can map them."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, overload

import numpy as np

from float_array._runtime.cell import join, ready
from float_array._runtime.jobs import Job
from float_array.arrays.base import BaseFloatArray, asarray, mark_non_differentiable
from float_array.arrays.deferred import make_deferred
from float_array.sources.base import Source, owned
from float_array.sources.materialize import snapshot
from float_array.storage.shm.segment import Segment
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap
from float_array.workers.shm_placement import find_segment, pack


@overload
def to_shared_memory(array_or_map: Mapping[str, Any]) -> WeightMap: ...  # type: ignore[overload-overlap]
@overload
def to_shared_memory(array_or_map: object) -> BaseFloatArray: ...
def to_shared_memory(array_or_map: Any) -> Any:
    """Copy an array or a weight map to shared memory, so that sending it to a process is zero-copy.

    `submit`, and `multiprocessing`'s queues and pools, send the result by reference. A whole weight
    map uses one shared-memory segment, which is freed when no process holds any of its arrays.
    Frozen arrays that are already in shared memory are not copied again.

    This function does not wait for pending arrays. It copies the arrays that are not frozen before
    it returns, and the frozen ones in the background.

    Args:
        array_or_map: An array, or a mapping from names to arrays.

    Returns:
        A DeferredFloatArray for an array, or a WeightMap for a mapping. The values are frozen.

    Raises:
        OSError: If there is not enough shared memory. If the copy runs in the background, the error
            is raised when the result is read.
    """
    from float_array.workers.process import reductions  # imports multiprocessing, which is slow

    reductions.register()
    if not isinstance(array_or_map, Mapping):
        return to_shared_memory({"": asarray(array_or_map)})[""]
    weights = WeightMap(array_or_map)
    first_names = map_distinct(lambda name, _: name, weights)
    sources = {name: weights[name]._fa_source for name in first_names.values()}
    if not any(source.frozen for source in sources.values()):
        cell = ready(_share(sources))  # copy once, without an intermediate snapshot
    else:
        sources = {name: snapshot(source) for name, source in sources.items()}
        inputs = join(source.pending for source in sources.values())
        cell = Job(_share, (sources,)).repeat_after_fork().after(inputs)
    shared = {
        name: make_deferred(cell.then(itemgetter(name)), source.shape, source.dtype)
        for name, source in sources.items()
    }
    return weights.map(
        lambda name, x: mark_non_differentiable(shared[first_names[name]], "to_shared_memory", [x])
    )


def _share(sources: dict[str, Source]) -> dict[str, Source]:
    """Return the sources in shared memory. Those not yet there are copied to one new segment."""
    shared = {name: source.resolve_nowait() for name, source in sources.items()}
    missing = {n: x for n, x in shared.items() if not x.frozen or find_segment(x) is None}
    if missing:
        segment = Segment.create()
        offsets = pack(segment, list(missing.values()))
        mapping = segment.map()
        for (name, source), offset in zip(missing.items(), offsets, strict=True):
            shared[name] = owned(np.ndarray(source.shape, source.dtype, mapping, offset))
    return shared
