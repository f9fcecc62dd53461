"""Where an array's values come from: a graph of sources, each read a box at a time."""

from collections.abc import Generator, Hashable, Iterable, Iterator
from math import prod
from pickle import PickleBuffer
from types import GeneratorType
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype
from float_array.base.regions import Region, full_region, region_shape, relative_to, split_by_size
from float_array.kernels.copy import copy_into
from float_array.kernels.memory import address_of, as_readonly, bytes_of, copy_of
from float_array.sources.view_ops import RESHAPE, ViewOp
from float_array.storage.file import RandomAccessFile
from float_array.system.memory import keep_freed_blocks

# Elements worked on at a time: few enough to stay in cache, enough to leave the GIL mostly free.
BLOCK_SIZE = 1 << 18

# The most that is held in order to make reads worth their cost, as for a transpose.
MAX_BLOCK_BYTES = 32 << 20


keep_freed_blocks()  # blocks are allocated and freed again and again

# A source with inputs yields each (input, region) that it needs, is sent the values, and returns
# its own. `read_region` drives these from a loop, so a graph may be deeper than the stack.
ReadGenerator: TypeAlias = Generator[tuple["Source", Region], NDArray, NDArray]


# Which public class stands for a source. Only "chunked" changes behaviour: ops on it stay lazy.
Form: TypeAlias = Literal["owned", "borrowed", "view", "pending", "chunked", "packed"]

_new = object.__new__


class Source:
    """Values that can be read a box at a time, from any thread.

    A kind defines `read`. The rest has defaults, which it overrides where it has a better way.
    A source's values and shape are never swapped, so holding it is holding those values.
    """

    form: Form = "chunked"
    pending: Cell[Any] | None = None  # must end before any read
    frozen = True
    cached: NDArray | None = None  # all the values, if they are in memory. Never handed out
    readonly_view: NDArray | None = None  # what `resident` gave, where that is worth keeping
    packed: "Source | None" = None  # its bytes, if its values are too narrow to be read

    # How it is best read.
    stored = False  # it is read, not computed, so `data()` keeps what it has read
    reads_in_place = False  # `read_into` needs no memory of its own, however large the box
    is_remote = False  # some of it comes from a server, so it pays to read ahead
    remote_inputs: tuple["Source", ...] = ()
    read_size = BLOCK_SIZE  # the number of elements that it is best asked for at once
    preferred_chunks: Shape | None = None  # a box that suits it better than any run in C order does
    max_chunk_size: int | None = None  # the `max_chunk_size` that its user chose
    depth = 0  # the longest chain of inputs beneath it
    cost = 0  # the number of expressions that one read evaluates

    def __init__(self, shape: Shape, dtype: DType, inputs: Iterable["Source"] = ()) -> None:
        self.shape = shape
        self.dtype = dtype
        if inputs := tuple(inputs):
            self.pending = join(source.pending for source in inputs)
            self.read_size = BLOCK_SIZE
            for source in inputs:
                self.frozen &= source.frozen
                self.read_size = max(self.read_size, source.read_size)
                self.depth = max(self.depth, source.depth + 1)
                self.cost = max(self.cost, source.cost)
                if source.is_remote:
                    self.is_remote, self.remote_inputs = True, (*self.remote_inputs, source)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes if self.packed else prod(self.shape) * self.dtype.itemsize

    def read(self, region: Region) -> NDArray | ReadGenerator:
        """The values of a box that is not empty, with any strides. Nobody writes to them."""
        raise NotImplementedError

    def read_into(self, region: Region, out: NDArray) -> None:
        for box in (
            split_by_size(region, max(BLOCK_SIZE, self.read_size))
            if self.preferred_chunks is None
            else (region,)
        ):
            copy_into(out[relative_to(box, region)], read_region(self, box))

    def dependencies(self, region: Region) -> Iterator[tuple["Source", Region]]:
        """The boxes of far inputs that reading this one is likely to take. Only a hint."""
        for source in self.remote_inputs:
            if source.shape == self.shape:
                yield source, region
            elif region == full_region(self.shape):
                yield source, full_region(source.shape)

    def byte_range(self, region: Region) -> tuple[RandomAccessFile, int, int] | None:
        """The file, start and stop that a box is read from, if that is one stretch.

        One that is no longer than the box's values is those values, as they would lie in memory.
        """
        return None

    def peek(self) -> NDArray | None:
        """All the values, sealed, if that takes no waiting, reading, computing or copying."""
        return self.cached

    def try_read_whole(self) -> NDArray | None:
        """The same, or fetched in one go. None if they must be put together from boxes."""
        return self.peek()

    def resolve_nowait(self) -> "Source":
        """The source that this one stands in for, as far as that is known. Never waits."""
        return self

    def view(self, step: ViewOp, argument: Any) -> "Source | None":
        """A view of its own kind, if it has one for this step."""
        return None

    def rows(self, positions: NDArray) -> NDArray | None:
        """The values at these rising positions of the first axis, if it has its own way to them."""
        return None

    def copy(self, on_host: bool) -> "Source | None":
        """A frozen copy of the values of now, if it has its own way to make one."""
        return None

    def identity(self) -> Hashable:
        """Equal for two living sources only if they are the same values, as tied weights are."""
        return id(self)

    def pickles_by_reference(self) -> bool:
        """Whether another process could read it from its attributes. If not, its values go."""
        return True

    def state(self) -> str:
        """One word for a table or a repr, once it is not pending."""
        if self.cached is not None or self.form != "chunked":
            return "ready"
        return "on disk" if self.stored else "lazy"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        values = wait_resolved(self).try_read_whole()
        if values is None:
            empty = 0 in self.shape
            values = (
                np.empty(self.shape, self.dtype)
                if empty
                else read_region(self, full_region(self.shape))
            )
        return from_payload, as_payload(values, self.frozen, int(protocol))


class InMemory(Source):
    """An ndarray that is aligned and native-endian."""

    form: Form = "borrowed"
    cached: NDArray

    def __init__(self, values: NDArray, frozen: bool = True) -> None:
        super().__init__(values.shape, values.dtype)
        self.cached, self.frozen = values, frozen

    def read(self, region: Region) -> NDArray:
        return slice_region(self.cached, region)

    def peek(self) -> NDArray:
        if self.readonly_view is None:  # made on first use, since it costs as much as a small op
            self.readonly_view = as_readonly(self.cached, self.frozen)
        return self.readonly_view

    def view(self, step: ViewOp, argument: Any) -> Source | None:
        values = self.readonly_view
        if values is None:
            values = self.peek()
        if step is RESHAPE and not values.flags.c_contiguous:
            try:
                values = values.reshape(argument, copy=False)
            except ValueError:
                return None
        else:
            values = step(values, argument)
        view = _new(InMemory)  # __init__, written out: the calls would double a view's cost
        view.shape, view.dtype, view.form = values.shape, self.dtype, "view"
        view.cached = view.readonly_view = values
        view.frozen = self.frozen
        return view

    def identity(self) -> Hashable:
        kept = self.cached
        # Empty arrays may all have one address, and are not tied for that.
        return (address_of(kept), kept.shape, kept.strides, kept.dtype) if kept.size else id(self)

    def pickles_by_reference(self) -> bool:
        return False


def owned(values: NDArray) -> InMemory:
    """A usable ndarray that nobody will write to again. Checks nothing."""
    source = _new(InMemory)
    source.shape, source.dtype, source.form = values.shape, values.dtype, "owned"
    source.cached = values
    return source


def as_payload(values: NDArray, frozen: bool, protocol: int) -> tuple[Any, Shape, str]:
    """What a pickle holds. From protocol 5 on, frozen and contiguous values go with no copy."""
    if protocol < 5:
        payload: Any = values.tobytes()
    else:  # a buffer sent out of band is read later, when it must still hold the values of now
        payload = PickleBuffer(bytes_of(values if frozen else copy_of(values)).data.toreadonly())
    return payload, values.shape, values.dtype.name


def from_payload(payload: Any, shape: Shape, dtype: str) -> InMemory:
    values = np.frombuffer(payload, np.uint8).view(as_dtype(dtype)).reshape(shape)
    return owned(values if values.flags.aligned else copy_of(values))


def wait_resolved(source: Source, timeout: float | None = None) -> Source:
    """What `source` stands for. Waits, and raises its producer's error or TimeoutError."""
    if source.pending is not None:
        source.pending.result(timeout)
    return source.resolve_nowait()


def slice_region(values: NDArray, region: Region) -> NDArray:
    """`values[region]`, as a view even if it is 0-d."""
    return values[region] if region else values[...]


def read_region(source: Source, region: Region) -> NDArray:
    """The values of a box of `source`."""
    return run_reader(_start(source, region))


def _start(source: Source, region: Region) -> NDArray | ReadGenerator:
    return source.read(region) if source.cached is None else slice_region(source.cached, region)


def run_reader(reading: NDArray | ReadGenerator) -> NDArray:
    """What a reading returns, once it has been sent all that it asks for."""
    stack: list[ReadGenerator] = []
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
    for rows in split_by_size(region[:axis], max(1, BLOCK_SIZE // prod(row))):
        wanted = (*full_region(region_shape(rows)), *region[axis:])
        yield relative_to(rows, region[:axis]), (*rows, *full_region(row)), wanted
