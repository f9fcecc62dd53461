"""What reading some sources will take from servers, told to them beforehand."""

from collections.abc import Iterable, Iterator

from float_array.kernels.regions import Region, whole
from float_array.sources.source import Source
from float_array.storage.ahead import Need, ReadAhead


def read_ahead(sources: Iterable[Source], kept: bool = False) -> ReadAhead:
    """A context in which they are read whole, in this order. Costs nothing if none is far."""
    return ReadAhead((needs_of(source) for source in sources if source.far), kept=kept)


def needs_of(source: Source, region: Region | None = None) -> Iterator[Need]:
    # Each with the share of the time in which it is read.
    todo = [(source, whole(source.shape) if region is None else region, 0.0, 1.0)]
    seen = set()
    while todo:
        source, region, begin, share = todo.pop()
        source = source.settled()
        if not source.far or source.kept is not None or 0 in source.shape:
            continue
        if (key := (source, *[(part.start, part.stop) for part in region])) in seen:
            continue
        seen.add(key)
        if span := source.span(region):
            yield Need(*span, begin, share)
        needs = list(source.needs(region))
        stacked = all(x.shape[:1] < source.shape[:1] for x, _ in needs)  # so one after another
        step = share / len(needs) if needs and stacked else 0.0
        todo += [(x, box, begin + i * step, step or share) for i, (x, box) in enumerate(needs)]
