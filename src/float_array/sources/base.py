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
from float_array.system import keep_freed_blocks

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
    remote_inputs: tuple["Source", ...] = ()  # the direct inputs that are remote
    device: str = "cpu"  # where the values are stored, such as "cuda:0"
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
    pending: Cell[Any] | None = None  # the work that must finish before the first read
    cached: NDArray | None = None  # all the values, if they are in memory; never given to users
    hints = ReadHints()

    # What `wrap` needs to rebuild the public array from a source that a job or a pickle delivers.
    form: Form = "chunked"
    max_chunk_size: int | None = None

    def __init__(
        self, shape: Shape, dtype: DType, inputs: Iterable["Source"] = (), **hints: Any
    ) -> None:
        """Set the shape and dtype, and inherit properties from the sources `inputs`.

        This source is frozen only if all inputs are, and is pending until all are ready. Its
        `ReadHints` are derived from theirs, and the keywords `hints` override single fields.
        """
        self.shape = shape
        self.dtype = dtype
        if inputs := tuple(inputs):
            self.pending = join(source.pending for source in inputs)
            size, depth, cost, remote = BLOCK_SIZE, 0, 0, []
            for source in inputs:
                self.frozen &= source.frozen
                input_hints = source.hints
                size = max(size, input_hints.preferred_size)
                depth, cost = max(depth, input_hints.depth + 1), max(cost, input_hints.cost)
                if input_hints.is_remote:
                    remote.append(source)
            hints = {"preferred_size": size, "depth": depth, "cost": cost, **hints}
            if remote:
                hints = {"is_remote": True, "remote_inputs": tuple(remote), **hints}
        if hints:
            self.hints = ReadHints(**hints)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, region: Region) -> NDArray | ReadGenerator:
        """Return the values of a non-empty region, with any strides. No caller writes to them.

        A source that needs values of other sources returns a generator instead. The generator
        yields each `(source, region)` that it needs, is sent those values, and returns the result.
        """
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
        """Return the source that holds the actual values, without blocking.

        A placeholder, such as a pending result, returns the source that it stands for once that is
        known. Until then it returns itself, as every other source always does.
        """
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
        """Return a slice, reshape or transpose of this source, if it has a fast way to make one.

        `op(values, argument)` is the same operation on an ndarray. If the result is None, the
        caller wraps this source in a lazy view.
        """
        return None

    def copy(self, on_host: bool) -> "Source | None":
        """Return a frozen copy of the current values, if this source has a special way to copy.

        If the result is None, the caller reads the values and copies them. With `on_host`, the copy
        of a GPU tensor must be in host memory.
        """
        return None

    def identity(self) -> Hashable:
        """Return a key for detecting tied weights: equal keys mean the very same tensor.

        Keys can be compared only while both sources are alive.
        """
        return id(self)

    def pickles_by_reference(self) -> bool:
        """Return whether this source can be sent to another process without sending its values.

        That is possible if the receiver can read or compute the values itself, as from a file.
        """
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
    """A source whose values are an aligned, native-endian ndarray."""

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

    def view(self, op: ViewOp, argument: Any) -> Source | None:
        values = self.readonly_view
        if values is None:
            values = self.peek()
        if op is RESHAPE and not values.flags.c_contiguous:
            try:
                values = values.reshape(argument, copy=False)
            except ValueError:
                return None
        else:
            values = op(values, argument)
        view = _new(InMemory)  # skips __init__, whose calls would double the cost of a view
        view.shape, view.dtype, view.form = values.shape, self.dtype, "view"
        view.cached = view.readonly_view = values
        view.frozen = self.frozen
        return view

    def identity(self) -> Hashable:
        values = self.cached
        # Empty arrays may all have the same address, which does not make them tied.
        if not values.size:
            return id(self)
        return address_of(values), values.shape, values.strides, values.dtype

    def pickles_by_reference(self) -> bool:
        return False


def owned(values: NDArray) -> InMemory:
    """Wrap an aligned, native-endian ndarray that is never written to again, without checks."""
    source = _new(InMemory)
    source.shape, source.dtype, source.form = values.shape, values.dtype, "owned"
    source.cached = values
    return source


def as_payload(values: NDArray, frozen: bool, protocol: int) -> tuple[Any, Shape, str]:
    """Return the bytes, shape and dtype name that a pickle stores for an ndarray.

    From pickle protocol 5 on, frozen and contiguous values are passed without a copy.
    """
    if protocol < 5:
        payload: Any = values.tobytes()
    else:  # an out-of-band buffer is read later, so values that can change are copied now
        payload = PickleBuffer(bytes_of(values if frozen else copy_of(values)).data.toreadonly())
    return payload, values.shape, values.dtype.name


def from_payload(payload: Any, shape: Shape, dtype: str) -> InMemory:
    """Rebuild a frozen source from the bytes, shape and dtype name that `as_payload` returned."""
    values = np.frombuffer(payload, np.uint8).view(as_dtype(dtype)).reshape(shape)
    return owned(values if values.flags.aligned else copy_of(values))


def wait_resolved(source: Source, timeout: float | None = None) -> Source:
    """Block until `source` is ready, and return the source behind it if it is a placeholder.

    Raises the error of the work that produces the values, or TimeoutError after `timeout` seconds.
    """
    if source.pending is not None:
        source.pending.result(timeout)
    return source.resolve_nowait()


def slice_region(values: NDArray, region: Region) -> NDArray:
    """Return `values[region]` as a view, even if the array is 0-d."""
    return values[region] if region else values[...]


def read_region(source: Source, region: Region) -> NDArray:
    """Return the values of a non-empty region of `source`, read on the calling thread."""
    return run_reader(_start(source, region))


def _start(source: Source, region: Region) -> NDArray | ReadGenerator:
    return source.read(region) if source.cached is None else slice_region(source.cached, region)


def run_reader(reader: NDArray | ReadGenerator) -> NDArray:
    """Return the ndarray for `reader`, which is what a call of `Source.read` returned.

    If `reader` is a generator, each `(source, region)` that it yields is read and sent back to it.
    This uses no recursion, so sources can be nested to any depth.
    """
    stack: list[ReadGenerator] = []
    result: Any = reader
    while True:
        if isinstance(result, GeneratorType):
            stack.append(result)
            result = None
        elif not stack:
            values: NDArray = result
            return values
        try:
            request = stack[-1].send(result)
        except StopIteration as end:
            stack.pop()
            result = end.value
        else:
            result = _start(*request)


def rows_around(region: Region, shape: Shape, axis: int) -> Iterator[tuple[Any, Region, Region]]:
    """Plan how to read `region` of an array of `shape` in fewer reads, by also reading its gaps.

    Each read covers the axes from `axis` on in full. For each read, this yields
    `(index, block, wanted)`, to be used as `out[index] = read(block)[wanted]`, where `out` has the
    shape of `region`.
    """
    row = shape[axis:]
    for rows in split_by_size(region[:axis], max(1, BLOCK_SIZE // prod(row))):
        wanted = (*full_region(region_shape(rows)), *region[axis:])
        yield relative_to(rows, region[:axis]), (*rows, *full_region(row)), wanted
