"""Reading a channel's versions from a store, using deltas where they save work."""

from contextlib import suppress
from typing import NamedTuple

from float_array.channel.backend import IsLate
from float_array.checkpoints.load import load_from, with_configs
from float_array.checkpoints.runs import Manifest, Run, open_delta, read_manifest
from float_array.errors import FormatError
from float_array.formats.delta import (
    MAX_CHAIN,
    BaseTensors,
    Delta,
    base_tensors_of,
    missing_file_error,
    weights_of,
)
from float_array.formats.packed import stored_source
from float_array.kernels.memory import allocate
from float_array.sources.base import owned
from float_array.sources.file import FileTensor
from float_array.sources.scan import scan_into
from float_array.storage.store import Committer, Location
from float_array.weights.weight_map import WeightMap


class Cached(NamedTuple):
    """The last version that a follower read, which it holds in memory to apply deltas to."""

    number: int
    tensors: BaseTensors


def by_deltas(
    run: Run, cached: Cached | None, number: int, manifest: Manifest
) -> tuple[BaseTensors, WeightMap] | None:
    """Return version `number` as deltas that are applied lazily to `cached`, flat and as a map.

    Return None if no chain of deltas connects the two versions, or if the deltas are no smaller
    than the full weights.
    """
    route, budget = [number], manifest.nbytes
    step: Manifest | None = manifest
    while cached and step and step.base is not None and cached.number <= step.base < route[-1]:
        budget -= step.files.get(step.delta or "", budget)
        if budget <= 0 or len(route) > MAX_CHAIN:
            break
        if step.base == cached.number:
            tensors = cached.tensors
            for each in reversed(route):
                delta = Delta(open_delta(run.folder(each)))
                tensors = delta.applied_to(tensors)
            weights = weights_of(tensors, delta.metadata)
            return tensors, with_configs(weights, run.folder(number), manifest.files)
        route.append(step.base)
        step = read_manifest(run.folder(step.base))
    return None


class DeltaReader:
    """Reads versions for one follower, and caches the last one if the channel uses deltas.

    With that version in memory, a later one is read by fetching only the deltas in between.
    """

    def __init__(self, location: Location, committer: Committer) -> None:
        self._run, self._committer = Run(location), committer
        self._cached: Cached | None = None

    def __call__(
        self, number: int, pending: bool = False, is_late: IsLate = bool
    ) -> WeightMap | None:
        """Return the verified weights of version `number`, or None if it does not exist."""
        folder = self._run.folder(number)
        if (manifest := read_manifest(folder)) is None:
            return None
        # If a delta fails, a full read either avoids it or names the file that is at fault.
        with suppress(FormatError, OSError):
            if found := by_deltas(self._run, self._cached, number, manifest):
                return self._cache(number, *found)
        try:
            return self._read_in_full(number, manifest)
        except (FormatError, OSError):
            missing = [file for file in map(folder.child, manifest.files) if not file.exists()]
            if self._run.identify(number) != (number, manifest.id):
                return None  # it was removed or replaced during the read
            if missing:
                raise missing_file_error(missing[0].path) from None
            raise

    def _read_in_full(self, number: int, manifest: Manifest) -> WeightMap:
        """Load version `number` from its files alone, without reusing the version read last.

        The files are memory-mapped if the store allows it. They are copied into memory if pruning
        could make an open file unreadable.
        """
        must_copy = self._committer.loses_open_files()
        weights = load_from(self._run.folder(number), mmap=not must_copy)
        if not must_copy:
            sources = [x for x in map(stored_source, weights.values()) if isinstance(x, FileTensor)]
            for file in dict.fromkeys(source.file for source in sources):
                file.mapped(0, file.size)  # mapping verifies the checksums, on all cores
        if not (manifest.deltas or must_copy):
            return weights
        rebuilt = self._cache(number, base_tensors_of(weights), weights)
        if not manifest.deltas:
            self._cached = None
        return rebuilt

    def _cache(self, number: int, tensors: BaseTensors, lazy: WeightMap) -> WeightMap:
        """Read version `number` into memory, keep it for applying later deltas, and return it."""
        tensors = _in_memory(tensors)
        self._cached, weights = Cached(number, tensors), weights_of(tensors, lazy.metadata)
        weights.description, weights._provenance = lazy.description, lazy._provenance
        return weights


def _in_memory(tensors: BaseTensors) -> BaseTensors:
    """Read and verify all tensors now, so that corruption is not found while they are in use."""
    done, jobs = {}, []
    for name, tensor in tensors.items():
        if id(tensor) not in done:
            source = tensor.source
            if (values := source.peek()) is None:
                values = allocate(source.shape, source.dtype)
                jobs.append((name, source, values))
            done[id(tensor)] = tensor._replace(source=owned(values))
    scan_into(jobs)
    return {name: done[id(tensor)] for name, tensor in tensors.items()}
