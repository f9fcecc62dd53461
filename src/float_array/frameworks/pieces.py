"""Arrays read straight into memory that is not ours, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from float_array.arrays.base import BaseFloatArray
from float_array.chunks.array import source_of
from float_array.chunks.files import FileTensor
from float_array.chunks.layout import Region, split, within
from float_array.chunks.source import Source
from float_array.chunks.streaming import stream
from float_array.kernels.dtypes import NDArray

# Enough to fill the bus and to make the calls around a piece cheap; little enough to pin.
PIECE_BYTES = 4 << 20


def for_each_piece(
    fn: Callable[[Source, Region, Any], object], pairs: Iterable[tuple[BaseFloatArray, Any]]
) -> None:
    """Call `fn(source, box, target)` on several threads, for boxes that cover each ready array.

    A box has `PIECE_BYTES`, unless the source needs larger ones.
    """

    def jobs() -> Iterator[tuple[tuple[Source, Any], Source]]:
        for array, target in pairs:
            source = source_of(array)
            cut = Source(source.shape, source.dtype)  # only says how to cut
            cut.piece = max(source.piece, PIECE_BYTES // source.dtype.itemsize)
            cut.tile = source.tile if source.kept is None else None
            yield (source, target), cut

    stream(lambda job, box: fn(job[0], box, job[1]), jobs())


def read_box(source: Source, box: Region, out: NDArray) -> None:
    """Fill `out`, in steps small enough for the cache if the values must be computed."""
    if source.kept is not None or source.tile is not None or isinstance(source, FileTensor):
        source.read_into(box, out)
        return
    for part in split(box, source.piece):
        source.read_into(part, out[within(part, box)])
