"""A reader of the versions in a place, which keeps the last in order to need only deltas."""

from contextlib import suppress

from float_array.channel.store.commit import Committer
from float_array.checkpoints.load import load_from, with_configs
from float_array.checkpoints.runs import Manifest, Run, open_delta, read_manifest
from float_array.errors import FormatError
from float_array.formats.delta.file import (
    BaseTensors,
    Delta,
    base_tensors_of,
    missing_file,
    weights_of,
)
from float_array.formats.packed import stored_source
from float_array.kernels.memory import allocate
from float_array.sources.base import owned
from float_array.sources.file import FileTensor
from float_array.sources.scan import scan_into
from float_array.storage.store import Location
from float_array.weights.weight_map import WeightMap


class DeltaReader:
    def __init__(self, place: Location, committer: Committer) -> None:
        self._run, self._committer = Run(place), committer
        self._held: tuple[int, BaseTensors] | None = None

    def __call__(self, number: int) -> WeightMap | None:
        folder = self._run.folder(number)
        if (manifest := read_manifest(folder)) is None:
            return None
        # If the deltas fail, a full read works round them, or finds the file that is at fault.
        with suppress(FormatError, OSError):
            if (weights := self._by_deltas(number, manifest)) is not None:
                return weights
        try:
            return self._afresh(number, manifest)
        except (FormatError, OSError):
            missing = [file for file in map(folder.child, manifest.files) if not file.exists()]
            if self._run.identify(number) != (number, manifest.id):
                return None
            if missing:
                raise missing_file(missing[0].path) from None
            raise

    def _by_deltas(self, number: int, manifest: Manifest) -> WeightMap | None:
        """None unless deltas lead here from what is held, in fewer bytes than the weights have."""
        if self._held is None:
            return None
        (held, strata), route, left = self._held, [number], manifest.nbytes
        step: Manifest | None = manifest
        while step and step.base is not None and held <= step.base < route[-1]:
            if (left := left - step.files.get(step.delta or "", left)) <= 0:
                break
            if step.base == held:
                for each in reversed(route):
                    delta = Delta(open_delta(self._run.folder(each)))
                    strata = delta.applied_to(strata)
                weights = self._hold(number, strata, delta.metadata)
                return with_configs(weights, self._run.folder(number), manifest.files)
            route.append(step.base)
            step = read_manifest(self._run.folder(step.base))
        return None

    def _afresh(self, number: int, manifest: Manifest) -> WeightMap:
        at_once = self._committer.loses_open_files()
        weights = load_from(self._run.folder(number), mmap=not at_once)
        if not at_once:
            sources = [x for x in map(stored_source, weights.values()) if isinstance(x, FileTensor)]
            for file in dict.fromkeys(source.file for source in sources):
                file.mapped(0, file.size)  # which tests its checksums, on all cores
        if not (manifest.deltas or at_once):
            return weights
        rebuilt = self._hold(number, base_tensors_of(weights), weights.metadata)
        self._held = self._held if manifest.deltas else None
        rebuilt.description, rebuilt._provenance = weights.description, weights._provenance
        return rebuilt

    def _hold(self, number: int, strata: BaseTensors, metadata: dict[str, str]) -> WeightMap:
        strata = _in_memory(strata)
        self._held = number, strata
        return weights_of(strata, metadata)


def _in_memory(strata: BaseTensors) -> BaseTensors:
    """Read and checked now, so that no damage comes to light in the middle of their use."""
    done, jobs = {}, []
    for name, stratum in strata.items():
        if id(stratum) not in done:
            source = stratum.source
            if (values := source.peek()) is None:
                values = allocate(source.shape, source.dtype)
                jobs.append((name, source, values))
            done[id(stratum)] = stratum._replace(source=owned(values))
    scan_into(jobs)
    return {name: done[id(stratum)] for name, stratum in strata.items()}
