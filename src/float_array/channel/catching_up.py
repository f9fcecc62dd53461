"""A reader of the versions in a place, which keeps the last in order to need only deltas."""

from contextlib import suppress

from float_array._runtime.naming import noting
from float_array._runtime.parallel import parallel_for
from float_array.arrays.weight_map import WeightMap
from float_array.channel.racks import Rack
from float_array.channel.records import Record, is_version, read_record
from float_array.checkpoints.formats.delta import (
    DELTA,
    Delta,
    Strata,
    missing_file,
    strata_of,
    weights_of,
)
from float_array.checkpoints.load import load_from
from float_array.errors import FormatError
from float_array.kernels.memory import allocate
from float_array.kernels.regions import split, whole
from float_array.sources.ahead import read_ahead
from float_array.sources.source import owned
from float_array.sources.streaming import TRANSFER_BYTES
from float_array.storage.store import Location


class CatchingUp:
    def __init__(self, place: Location, rack: Rack) -> None:
        self._place, self._rack = place, rack
        self._held: tuple[int, Strata] | None = None

    def __call__(self, number: int) -> WeightMap | None:
        folder = self._place.child(str(number))
        if (record := read_record(folder)) is None:
            return None
        # If the short way is barred, the long one goes round, or finds the file that is at fault.
        with suppress(FormatError, OSError):
            if (weights := self._by_deltas(number, record)) is not None:
                return weights
        try:
            return self._afresh(number, record)
        except (FormatError, OSError):
            missing = [file for file in map(folder.child, record.files) if not file.exists()]
            if not is_version(self._place, number):
                return None
            if missing:
                raise missing_file(missing[0].path) from None
            raise

    def _by_deltas(self, number: int, record: Record) -> WeightMap | None:
        """None unless deltas lead here from what is held, in fewer bytes than the weights have."""
        if self._held is None:
            return None
        (held, strata), route, left = self._held, [number], record.nbytes
        step: Record | None = record
        while step and step.base is not None and held <= step.base < route[-1]:
            if (left := left - step.files.get(DELTA, left)) <= 0:
                break
            if step.base == held:
                for each in reversed(route):
                    delta = Delta(self._place.child(f"{each}/{DELTA}").open())
                    strata = delta.applied_to(strata)
                return self._hold(number, strata, delta.metadata)
            route.append(step.base)
            step = read_record(self._place.child(str(step.base)))
        return None

    def _afresh(self, number: int, record: Record) -> WeightMap:
        at_once = self._rack.loses_open_files()
        weights = load_from(self._place.child(str(number)), mmap=not at_once)
        if not (record.deltas or at_once):
            return weights
        rebuilt = self._hold(number, strata_of(weights), weights.metadata)
        self._held = self._held if record.deltas else None
        rebuilt._origin = weights._origin
        return rebuilt

    def _hold(self, number: int, strata: Strata, metadata: dict[str, str]) -> WeightMap:
        strata = _in_memory(strata)
        self._held = number, strata
        return weights_of(strata, metadata)


def _in_memory(strata: Strata) -> Strata:
    """Read and checked now, so that no damage comes to light in the middle of their use."""
    done, jobs = {}, []
    for name, stratum in strata.items():
        if id(stratum) not in done:
            source = stratum.source
            if (values := source.resident()) is None:
                values = allocate(source.shape, source.dtype)
                size = max(source.piece, TRANSFER_BYTES)
                jobs += [
                    (name, source.read_into, x, values[x]) for x in split(whole(source.shape), size)
                ]
            done[id(stratum)] = stratum._replace(source=owned(values))
    with read_ahead((stratum.source for stratum in strata.values()), wide=True):
        parallel_for(lambda job: noting(*job), jobs)
    return {name: done[id(stratum)] for name, stratum in strata.items()}
