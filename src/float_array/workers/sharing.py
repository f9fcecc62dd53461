"""Move arrays into shared memory."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, overload

import numpy as np

from float_array._runtime.cell import join, ready
from float_array._runtime.tasks import spawn
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.convert import asarray
from float_array.arrays.deferred import deferred
from float_array.arrays.owned import own
from float_array.arrays.weight_map import WeightMap
from float_array.chunks.array import source_of
from float_array.kernels.dtypes import as_dtype
from float_array.workers.placement import mapped_place
from float_array.workers.segments import Segment, map_segment, new_descriptor, write_sources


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
    from float_array.workers import handles  # imports multiprocessing, which is slow

    handles.register()
    if not isinstance(array_or_map, Mapping):
        return to_shared_memory({"": asarray(array_or_map)})[""]
    weights = WeightMap(array_or_map)
    distinct = {array._identity(): array for array in weights.values()}
    if weights.done() and all(not array.frozen for array in distinct.values()):
        cell = ready(_share(list(distinct.values())))  # straight there, not by way of a snapshot
    else:
        arrays = [array.snapshot() for array in distinct.values()]
        cell = spawn(_share, arrays, after=join(array._pending() for array in arrays))
    numbers = {key: i for i, key in enumerate(distinct)}

    def shared(array: BaseFloatArray) -> BaseFloatArray:
        part = cell.then(itemgetter(numbers[array._identity()]))
        return deferred(part, tuple(array.shape), as_dtype(array.dtype))

    return weights._each_once(shared)


def _is_shared(array: BaseFloatArray) -> bool:
    values = array._resident()
    place = None if values is None else mapped_place(values)
    return bool(place and isinstance(place.origin, Segment) and place.origin.descriptor())


def _share(arrays: list[BaseFloatArray]) -> list[BaseFloatArray]:
    missing = [i for i, array in enumerate(arrays) if not _is_shared(array)]
    shared = list(arrays)
    if missing:
        descriptor = new_descriptor()
        offsets = write_sources(descriptor.fd, [source_of(arrays[i]) for i in missing])
        segment = map_segment(descriptor)
        for i, offset in zip(missing, offsets, strict=True):
            shared[i] = own(np.ndarray(arrays[i].shape, arrays[i].dtype, segment, offset))
    return [array._concrete() for array in shared]
