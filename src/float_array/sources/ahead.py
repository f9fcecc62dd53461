"""What reading some sources will take from servers, told to them beforehand."""

from collections.abc import Iterable, Iterator
from math import prod

from float_array.kernels.dtypes import NDArray
from float_array.kernels.regions import Region, extent, whole
from float_array.sources.source import Source
from float_array.storage.ahead import Need, ReadAhead, take_whole
from float_array.storage.bytes import Bytes


def read_ahead(sources: Iterable[Source], wide: bool = False) -> ReadAhead:
    """A context in which they are read whole, in this order. Costs nothing if none is far."""
    return ReadAhead((needs_of(source) for source in sources if source.far), wide=wide)


def read_ahead_to_keep(sources: Iterable[Source], box: Region | None = None) -> ReadAhead:
    """The same for `read_all`, which takes over the very memory that values were fetched into."""

    def needs(source: Source) -> Iterable[Need]:
        region = whole(source.shape) if box is None else box
        span = _span_of_values(source, region)
        return [Need(*span, kept=True)] if span else needs_of(source, region)

    return ReadAhead((needs(source) for source in sources if source.far), wide=True)


def taken_over(source: Source, region: Region) -> NDArray | None:
    """The values of a box, if such a context has fetched them into memory of their own."""
    span = _span_of_values(source, region)
    memory = take_whole(*span) if span else None
    return None if memory is None else memory.view(source.dtype).reshape(extent(region))


def _span_of_values(source: Source, region: Region) -> tuple[Bytes, int, int] | None:
    size, source = prod(extent(region)) * source.dtype.itemsize, source.settled()
    span = source.span(region) if size and source.far and source.kept is None else None
    return span if span and span[2] - span[1] == size else None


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
