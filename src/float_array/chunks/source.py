"""Where a chunked array's values come from: a graph of sources, each read a box at a time."""

from collections.abc import Generator, Iterable, Iterator
from math import prod
from types import GeneratorType
from typing import Any, TypeAlias

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array.chunks.layout import Region, extent, split, tiles, whole, within
from float_array.kernels.dtypes import DType, NDArray, Shape

# Elements worked on at a time: few enough to stay in cache, enough to leave the GIL mostly free.
BLOCK = 1 << 18

# The most that is held in order to make reads worth their cost, as for a transpose.
WIDE_BYTES = 32 << 20

_SIDE = 256  # of the square that is transposed at a time

# glibc returns freed memory to the system, and faults it in again for the next block, until it has
# once freed something larger. This touches no page, and takes a third off a fused expression.
np.empty(16 << 20, np.uint8)

# A source with inputs yields each (input, region) that it needs, is sent the values, and returns
# its own. `fetch` drives these from a loop, so a graph may be deeper than the stack.
Reading: TypeAlias = Generator[tuple["Source", Region], NDArray, NDArray]


class Source:
    """Values that can be read a box at a time, from any thread."""

    pending: Cell[Any] | None = None  # must end before any read
    frozen = True
    stored = False  # it is read, not computed, so `data()` keeps what it has read
    piece = BLOCK  # the number of elements that it is best asked for at once
    tile: Shape | None = None  # a box that suits it better than any run in C order does
    depth = 0  # the longest chain of inputs beneath it
    kept: NDArray | None = None

    def __init__(self, shape: Shape, dtype: DType, inputs: Iterable["Source"] = ()) -> None:
        self.shape = shape
        self.dtype = dtype
        if inputs := tuple(inputs):
            self.pending = join(source.pending for source in inputs)
            self.piece = BLOCK
            for source in inputs:
                self.frozen &= source.frozen
                self.piece = max(self.piece, source.piece)
                self.depth = max(self.depth, source.depth + 1)

    def read(self, region: Region) -> NDArray | Reading:
        """The values of a box that is not empty, with any strides. Nobody writes to them."""
        raise NotImplementedError

    def read_into(self, region: Region, out: NDArray) -> None:
        for box in split(region, max(BLOCK, self.piece)) if self.tile is None else (region,):
            copy_into(out[within(box, region)], fetch(self, box))

    def resident(self) -> NDArray | None:
        """All the values, sealed, if they are mapped or in memory."""
        return self.kept


def box_of(values: NDArray, region: Region) -> NDArray:
    """`values[region]`, as a view even if it is 0-d."""
    return values[region] if region else values[...]


def fetch(source: Source, region: Region) -> NDArray:
    """The values of a box of `source`."""
    return finish(_start(source, region))


def _start(source: Source, region: Region) -> NDArray | Reading:
    return source.read(region) if source.kept is None else box_of(source.kept, region)


def finish(reading: NDArray | Reading) -> NDArray:
    """What a reading returns, once it has been sent all that it asks for."""
    stack: list[Reading] = []
    got: Any = reading
    while True:
        if isinstance(got, GeneratorType):
            stack.append(got)
            got = None
        elif not stack:
            values: NDArray = got
            return values
        try:
            request = stack[-1].send(got)
        except StopIteration as end:
            stack.pop()
            got = end.value
        else:
            got = _start(*request)


def rows_around(region: Region, shape: Shape, axis: int) -> Iterator[tuple[Any, Region, Region]]:
    """Boxes that cover `region`, but span the axes from `axis` on in full, to need fewer reads.

    Each comes as its place in the region's values, the box, and the part of it that is wanted.
    """
    row = shape[axis:]
    for rows in split(region[:axis], max(1, BLOCK // prod(row))):
        wanted = (*whole(extent(rows)), *region[axis:])
        yield within(rows, region[:axis]), (*rows, *whole(row)), wanted


def copy_into(out: NDArray, values: NDArray) -> None:
    """`out[...] = values`, in tiles that fit the cache if the two differ in their fastest axis."""
    if values.ndim > 1 and values.size > 1 << 16 and abs(values.strides[-1]) > 8 * values.itemsize:
        pairs = zip(values.strides, values.shape, strict=True)
        fastest = int(np.argmin([abs(step) if size > 1 else np.inf for step, size in pairs]))
        if fastest != values.ndim - 1 and values.shape[-1] > _SIDE:
            _copy_crosswise(np.moveaxis(out, fastest, -2), np.moveaxis(values, fastest, -2))
            return
    out[...] = values


def _copy_crosswise(out: NDArray, values: NDArray) -> None:
    # Rows that lie a power of two apart evict one another, so a tile goes by way of padded ones.
    scratch = np.empty((_SIDE, _SIDE + 16), values.dtype).T
    tile = (*[1] * (values.ndim - 2), _SIDE, _SIDE)
    if values.shape[-2] < 32:  # too little work in a tile to pay for a second call
        for box in tiles(whole(values.shape), (*values.shape[:-1], 4 * _SIDE)):
            out[box] = values[box]
        return
    for box in tiles(whole(values.shape), tile):
        part = values[box]
        padded = scratch[: part.shape[-2], : part.shape[-1]]
        padded[...] = part
        out[box] = padded


class InMemory(Source):
    """A sealed ndarray."""

    def __init__(self, values: NDArray, frozen: bool = True) -> None:
        super().__init__(values.shape, values.dtype)
        self.kept = values
        self.frozen = frozen
