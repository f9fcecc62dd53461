"""Arrays read straight into memory that is not ours, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from float_array._runtime.messages import noting
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, split, within
from float_array.frameworks.trees import Leaf
from float_array.sources.base import Source
from float_array.sources.cuda.streams import PIECE_BYTES
from float_array.sources.scan import read_ahead, stream


def for_each_piece(
    fn: Callable[[Source, Region, Any], object], pairs: Iterable[tuple[Leaf, Any]]
) -> None:
    """Call `fn(source, box, target)` on several threads, for boxes that cover each source.

    A box has `PIECE_BYTES`, unless the source needs larger ones.
    """

    def jobs() -> Iterator[tuple[tuple[str, Source, Any], Source]]:
        for (name, source), target in pairs:
            cut = Source(source.shape, source.dtype)  # only says how to cut
            cut.piece = max(source.piece, PIECE_BYTES // source.dtype.itemsize)
            cut.tile = source.tile if source.kept is None else None
            yield (name, source, target), cut

    pairs = list(pairs)
    with read_ahead((source for (_, source), _ in pairs), wide=True):
        stream(lambda job, box: noting(job[0], fn, job[1], box, job[2]), jobs())


def read_box(source: Source, box: Region, out: NDArray) -> None:
    """Fill `out`, in steps small enough for the cache if the values must be computed."""
    if source.kept is not None or source.tile is not None or source.direct:
        source.read_into(box, out)
        return
    for part in split(box, source.piece):
        source.read_into(part, out[within(part, box)])
