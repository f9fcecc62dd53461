"""Where a chunked array's values come from: a graph of sources, each read a box at a time."""

from collections.abc import Generator, Iterable
from types import GeneratorType
from typing import Any, TypeAlias

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array.arrays.dtypes import DType, NDArray, Shape
from float_array.chunks.layout import Region, tiles, whole

# Elements worked on at a time: few enough to stay in cache, enough to leave the GIL mostly free.
BLOCK = 1 << 17

# A source with inputs yields each (input, region) that it needs, is sent the values, and returns
# its own. `fetch` drives these from a loop, so a graph may be deeper than the stack.
Reading: TypeAlias = Generator[tuple["Source", Region], NDArray, NDArray]


class Source:
    """Values that can be read a box at a time, from any thread."""

    pending: Cell[Any] | None = None  # must end before any read
    frozen = True
    stored = False  # it is read, not computed, so `data()` keeps what it has read
    piece = BLOCK  # the number of elements that it is best asked for at once
    kept: NDArray | None = None

    def __init__(self, shape: Shape, dtype: DType, inputs: Iterable["Source"] = ()) -> None:
        self.shape = shape
        self.dtype = dtype
        if inputs := tuple(inputs):
            self.pending = join(source.pending for source in inputs)
            self.frozen = all(source.frozen for source in inputs)
            self.piece = max(BLOCK, *(source.piece for source in inputs))

    def read(self, region: Region) -> NDArray | Reading:
        """The values of a box that is not empty, with any strides. Nobody writes to them."""
        raise NotImplementedError

    def read_into(self, region: Region, out: NDArray) -> None:
        copy_into(out, fetch(self, region))

    def resident(self) -> NDArray | None:
        """All the values, sealed, if they are mapped or in memory."""
        return self.kept


def box_of(values: NDArray, region: Region) -> NDArray:
    """`values[region]`, as a view even if it is 0-d."""
    return values[region] if region else values[...]


def fetch(source: Source, region: Region) -> NDArray:
    """The values of a box of `source`."""
    stack: list[Reading] = []
    while True:
        got: Any = source.read(region) if source.kept is None else box_of(source.kept, region)
        if isinstance(got, GeneratorType):
            stack.append(got)
            got = None
        while stack:
            try:
                source, region = stack[-1].send(got)
                break
            except StopIteration as end:
                stack.pop()
                got = end.value
        else:
            values: NDArray = got
            return values


def copy_into(out: NDArray, values: NDArray) -> None:
    """`out[...] = values`, in tiles that fit the cache if the two differ in their fastest axis."""
    if values.ndim > 1 and values.size > 1 << 16 and abs(values.strides[-1]) > 8 * values.itemsize:
        pairs = zip(values.strides, values.shape, strict=True)
        fastest = int(np.argmin([abs(step) if size > 1 else np.inf for step, size in pairs]))
        if fastest != values.ndim - 1 and values.shape[-1] > 256:
            tile = list(values.shape)
            tile[fastest], tile[-1] = 256, 256
            for box in tiles(whole(values.shape), tuple(tile)):
                out[box] = values[box]
            return
    out[...] = values


class InMemory(Source):
    """A sealed ndarray."""

    def __init__(self, values: NDArray, frozen: bool = True) -> None:
        super().__init__(values.shape, values.dtype)
        self.kept = values
        self.frozen = frozen
