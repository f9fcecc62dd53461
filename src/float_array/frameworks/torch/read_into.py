"""Arrays read straight into memory that is not ours, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from float_array._runtime.messages import call_with_tensor_note
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, relative_to, split_by_size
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
            cut.read_size = max(source.read_size, PIECE_BYTES // source.dtype.itemsize)
            cut.preferred_chunks = source.preferred_chunks if source.cached is None else None
            yield (name, source, target), cut

    pairs = list(pairs)
    with read_ahead((source for (_, source), _ in pairs), wide=True):
        stream(lambda job, box: call_with_tensor_note(job[0], fn, job[1], box, job[2]), jobs())


def read_region_into(source: Source, box: Region, out: NDArray) -> None:
    """Fill `out`, in steps small enough for the cache if the values must be computed."""
    if source.cached is not None or source.preferred_chunks is not None or source.reads_in_place:
        source.read_into(box, out)
        return
    for part in split_by_size(box, source.read_size):
        source.read_into(part, out[relative_to(part, box)])
