"""`Source`, the contract for where an array's values come from.

Sources form a graph: a view, a concatenation or an elementwise expression has other sources as its
inputs. Every source is read one rectangular region at a time, so no array has to fit in memory.
"""

from collections.abc import Generator, Hashable, Iterable, Iterator
from math import prod
from pickle import PickleBuffer
from types import GeneratorType
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype
from float_array.base.regions import Region, full_region, region_shape, relative_to, split_by_size
from float_array.kernels.copy import copy_into
from float_array.kernels.memory import address_of, as_readonly, bytes_of, copy_of
from float_array.sources.view_ops import RESHAPE, ViewOp
from float_array.storage.file import RandomAccessFile
from float_array.system.memory import keep_freed_blocks

# The usual number of elements in a block. It is small enough to stay in the CPU's cache, and large
# enough that threads spend most of their time outside the GIL.
BLOCK_SIZE = 1 << 18

# The largest block that is held for a source that is slow to read in small ones, like a transpose.
MAX_BLOCK_BYTES = 32 << 20

keep_freed_blocks()  # blocks are allocated and freed again and again

# What `Source.read` returns if it needs values of its inputs. It yields each (input, region), is
# sent those values, and returns its own. `run_reader` drives these generators from a loop, so a
# graph may be deeper than Python's stack.
ReadGenerator: TypeAlias = Generator[tuple["Source", Region], NDArray, NDArray]

# Which public array class `wrap` chooses for a source. Ops on a "chunked" array stay lazy.
Form: TypeAlias = Literal["owned", "borrowed", "view", "pending", "chunked", "packed"]

_new = object.__new__


class ReadHints(NamedTuple):
    """How a source is read most efficiently. Ignoring a hint costs time, but changes no value."""

    preferred_size: int = 0  # elements per read, if that should differ from BLOCK_SIZE
    preferred_chunks: Shape | None = None  # a block shape that is faster to read than C order is
    reads_in_place: bool = False  # `read_into` needs no memory of its own, however large the region
    is_stored: bool = False  # the values are read and not computed, so `data()` caches them
    is_remote: bool = False  # some values come from a server, so prefetching pays
    remote_inputs: tuple["Source", ...] = ()
    device: str = "cpu"
    depth: int = 0  # the length of the longest chain of inputs
    cost: int = 0  # the number of expressions that one read evaluates

    @property
    def block_size(self) -> int:
        """The number of elements to ask for in one read."""
        return self.preferred_size or BLOCK_SIZE


class Source:
    """The values of an array, which any thread can read one region at a time.

    A subclass defines `read`. The other methods have defaults, which a subclass overrides if it has
    a faster way. A source is never repointed at other values, so holding it keeps its values alive.
    """

    frozen = True  # whether the values can never change
    pending: Cell[Any] | None = None  # what must be done before the first read
    cached: NDArray | None = None  # all the values, if they are in memory; never given to users
    hints = ReadHints()

    # What `wrap` needs to rebuild the public array from a source that a job or a pickle delivers.
    form: Form = "chunked"
    max_chunk_size: int | None = None

    def __init__(
        self, shape: Shape, dtype: DType, inputs: Iterable["Source"] = (), **hints: Any
    ) -> None:
        """Derive `frozen`, `pending` and the hints from `inputs`. Keywords override those hints."""
        self.shape = shape
        self.dtype = dtype
        if inputs := tuple(inputs):
            self.pending = join(source.pending for source in inputs)
            size, depth, cost, remote = BLOCK_SIZE, 0, 0, []
            for source in inputs:
                self.frozen &= source.frozen
                theirs = source.hints
                size = max(size, theirs.preferred_size)
                depth, cost = max(depth, theirs.depth + 1), max(cost, theirs.cost)
                if theirs.is_remote:
                    remote.append(source)
            derived = {"preferred_size": size, "depth": depth, "cost": cost}
            hints = derived | {"is_remote": bool(remote), "remote_inputs": tuple(remote)} | hints
        if hints:
            self.hints = ReadHints(**hints)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, region: Region) -> NDArray | ReadGenerator:
        """Return the values of a non-empty region, with any strides. No caller writes to them."""
        raise NotImplementedError

    def read_into(self, region: Region, out: NDArray) -> None:
        """Write the values of a non-empty region into `out`, which has the region's shape."""
        hints = self.hints
        size = max(BLOCK_SIZE, hints.preferred_size)
        for block in (region,) if hints.preferred_chunks else split_by_size(region, size):
            copy_into(out[relative_to(block, region)], read_region(self, block))

    def peek(self) -> NDArray | None:
        """Return all values, read-only, or None if that would mean waiting, reading or copying."""
        return self.cached

    def resolve_nowait(self) -> "Source":
        """Return the source that this one is a placeholder for, if known yet, or else itself."""
        return self

    def dependencies(self, region: Region) -> Iterator[tuple["Source", Region]]:
        """Yield the regions of remote inputs that reading `region` will need, for prefetching."""
        for source in self.hints.remote_inputs:
            if source.shape == self.shape:
                yield source, region
            elif region == full_region(self.shape):
                yield source, full_region(source.shape)

    def byte_range(self, region: Region) -> tuple[RandomAccessFile, int, int] | None:
        """Return the file, start and stop that `region` is read from, if that is one byte range.

        A range that is exactly as long as the region's values must hold them in C order.
        """
        return None

    def view(self, op: ViewOp, argument: Any) -> "Source | None":
        """Return a slice, reshape or transpose of this source, or None to use the generic views."""
        return None

    def copy(self, on_host: bool) -> "Source | None":
        """Return a frozen copy of the current values, or None to use the generic way to copy."""
        return None

    def identity(self) -> Hashable:
        """Return a key that two live sources share only if they are one (tied) tensor."""
        return id(self)

    def pickles_by_reference(self) -> bool:
        """Return whether another process could read the values, given this source's attributes."""
        return True

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        values = wait_resolved(self).peek()
        if values is None and 0 in self.shape:
            values = np.empty(self.shape, self.dtype)
        elif values is None:
            values = read_region(self, full_region(self.shape))
        return from_payload, as_payload(values, self.frozen, int(protocol))


class WholeSource(Source):
    """A source that can only produce all its values at once, such as a user's array class."""

    form: Form = "view"

    def read_whole(self) -> NDArray:
        """Return all the values, read-only."""
        raise NotImplementedError

    def read(self, region: Region) -> NDArray:
        return slice_region(self.read_whole(), region)


class InMemory(Source):
    """An ndarray that is aligned and native-endian."""

    form: Form = "borrowed"
    cached: NDArray
    readonly_view: NDArray | None = None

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
