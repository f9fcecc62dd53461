"""The loop that reads whole tensors one block at a time, so that none has to fit in memory.

This module chooses the block size, bounds memory and threads, prefetches remote values, stops on
cancellation, and adds the tensor's name to an error. Callers only say what to do with a block.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from math import prod
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.cell import get_interruptibly
from float_array._runtime.messages import call_with_tensor_note
from float_array._runtime.parallel import parallel_for
from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import (
    Region,
    full_region,
    region_shape,
    relative_to,
    split_by_grid,
    split_by_size,
)
from float_array.kernels.copy import copy_into
from float_array.kernels.memory import allocate, as_readonly
from float_array.sources.base import (
    BLOCK_SIZE,
    MAX_BLOCK_BYTES,
    Source,
    read_region,
    slice_region,
    wait_resolved,
)
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.prefetch import Prefetcher, RangeRequest, take_whole
from float_array.system import CORES

T = TypeVar("T")

# The size of a block that is only moved, and so does not have to fit in the CPU's cache.
TRANSFER_BYTES = 4 << 20

# Each thread holds one block, so these two limits bound memory on a machine of any size.
MAX_THREADS = 8
_MAX_LARGE_BLOCKS = 3

# Writing a block takes one system call for each of its contiguous runs. Chunks are combined into
# blocks with runs of the first length, if memory allows. If the runs stay shorter than the second
# length, it is faster to read the source in C order.
_GOOD_RUN_BYTES = 16 << 10
_SHORTEST_RUN_BYTES = 512


class ScanItem(NamedTuple):
    """A tensor to read block by block, or several of one shape whose blocks are read together."""

    name: str  # for error messages
    sources: Sequence[Source]
    context: Any = None  # passed to the caller's function with each block
    region: Region | None = None  # the part to scan, if not all of it
    block_shape: Shape | None = None  # for a caller that needs a fixed grid of blocks


def scan(
    items: Iterable[ScanItem],
    fn: Callable[..., object],
    progress: Callable[[int], object] | None = None,
    will_reread: bool = False,
) -> None:
    """Read tensors block by block on several threads, and call `fn(context, region, *values)`.

    Blocks come in no fixed order. `context` comes from the block's item, and `values` has one
    ndarray for each of that item's sources. `fn` must not write to them, and must copy them if it
    needs them after it returns. `progress` is given the number of bytes in each block of an item's
    first source. Set `will_reread` inside another scan of the same sources, so that this scan does
    not use up what the other has prefetched.
    """

    def visit(item: ScanItem, region: Region) -> None:
        values = _read_block(item, region)
        fn(item.context, region, *values)
        if progress is not None:
            progress(values[0].nbytes)

    with prefetch(items := list(items), will_reread=will_reread):
        _for_each_block(items, visit)


def scan_in_order(
    items: Iterable[ScanItem], fn: Callable[[Any, Iterator[Any]], object], parallel: bool = False
) -> None:
    """Read tensors block by block in C order, as hashing or writing to a stream requires.

    `fn(item.context, blocks)` is called once for each item. Each step of `blocks` yields a list
    with one block from each of the item's sources. A block is valid until the next step, and `fn`
    may stop early. Items are handled in order, on the calling thread, unless `parallel` is set.
    """

    def blocks(item: ScanItem) -> Iterator[list[NDArray]]:
        size = max(source.hints.block_size for source in item.sources)
        for region in split_by_size(_region_of(item), size):
            check_cancelled()
            yield _read_block(item, region)

    with prefetch(items := list(items)):
        threads = min(CORES, MAX_THREADS) if parallel else 1
        parallel_for(lambda item: fn(item.context, blocks(item)), items, threads)


def all_blocks(sources: Sequence[Source], test: Callable[..., bool]) -> bool:
    """Return whether `test(*blocks)` is true for all blocks of sources that have the same shape.

    Reading stops at the first block that fails. `test` is given at most `BLOCK_SIZE` elements of
    each source at a time, so it can afford to copy them. It may see the first block twice.
    """
    item, results = ScanItem("", sources), list[bool]()

    def passes(blocks: list[NDArray]) -> bool:
        parts = split_by_size(full_region(blocks[0].shape), BLOCK_SIZE)
        return all(test(*[slice_region(x, part) for x in blocks]) for part in parts)

    # Tensors that differ usually differ in their first block, and prefetching would then be wasted.
    if any(x.hints.is_remote for x in sources) and not any(map(block_shape_for, sources)):
        first = next(split_by_size(_region_of(item), BLOCK_SIZE), None)
        if first is not None and not passes(_read_block(item, first)):
            return False
        if first == _region_of(item):
            return True
    scan_in_order([item], lambda _, blocks: results.append(all(map(passes, blocks))))
    return results[0]


def scan_regions(items: Iterable[ScanItem], fn: Callable[[Any, Source, Region], object]) -> None:
    """Split tensors into blocks, and call `fn(context, source, region)` on several threads.

    `context` and `source` come from the block's item. Remote values are prefetched, but `fn` reads
    the region itself, so it can read straight into its destination.
    """

    def visit(item: ScanItem, region: Region) -> None:
        call_with_tensor_note(item.name, fn, item.context, item.sources[0], region)

    with prefetch(items := list(items), wide=True):
        _for_each_block(items, visit, TRANSFER_BYTES)


def scan_into(targets: Iterable[tuple[str, Source, NDArray]]) -> None:
    """Fill the ndarray of each (name, source, ndarray) with the source's values."""

    def fill(out: NDArray, source: Source, region: Region) -> None:
        read_region_into(source, region, slice_region(out, region))

    scan_regions((ScanItem(name, [source], out) for name, source, out in targets), fill)


def read_region_into(source: Source, region: Region, out: NDArray) -> None:
    """Fill `out` with a region's values, in cache-sized blocks if they have to be computed."""
    hints = source.hints
    if source.cached is not None:
        copy_into(out, slice_region(source.cached, region))
    elif hints.preferred_chunks or hints.reads_in_place:
        source.read_into(region, out)
    else:
        for part in split_by_size(region, hints.block_size):
            source.read_into(part, out[relative_to(part, region)])


def map_reduce(
    source: Source, size: int, fn: Callable[[NDArray], T], combine: Callable[[Region, T], object]
) -> None:
    """Apply `fn` to blocks of `size` elements on all cores, and `combine` the results in C order.

    The order is fixed so that a floating-point sum rounds the same way in every run.
    """
    regions = split_by_size(full_region(source.shape), size)
    results: dict[int, T] = {}

    def visit(number: int) -> None:
        results[number] = fn(read_region(source, batch[number]))

    with prefetch([ScanItem("", [source])]):
        while batch := list(islice(regions, min(8 * CORES, 32))):  # limits the results in memory
            parallel_for(visit, range(len(batch)))
            for number, region in enumerate(batch):
                combine(region, results.pop(number))


def iter_regions(source: Source, regions: Iterable[Region]) -> Iterator[tuple[Region, NDArray]]:
    """Yield each of the regions that cover a source, with a read-only copy of its values."""
    with prefetch([ScanItem("", [source])]):
        for region in regions:
            yield region, as_readonly(read_all(wait_resolved(source), region), True)


def read_all(source: Source, region: Region | None = None) -> NDArray:
    """Read all the values of a source, or of one region, into new memory, on all cores."""
    region = full_region(source.shape) if region is None else region
    if not source.hints.is_remote:
        return _read_to_new_memory(source, region)
    with prefetch_whole([source], region):
        byte_range = _range_of_values(source, region)
        if byte_range and (memory := take_whole(*byte_range)) is not None:
            return memory.view(source.dtype).reshape(region_shape(region))
        return _read_to_new_memory(source, region)


def _read_to_new_memory(source: Source, region: Region) -> NDArray:
    out, hints = allocate(region_shape(region), source.dtype), source.hints
    if hints.reads_in_place:  # so the CPU's cache is no reason for small blocks
        blocks = split_by_size(region, 4 * TRANSFER_BYTES // out.itemsize)
    elif hints.block_size == BLOCK_SIZE and not hints.preferred_chunks:
        blocks = split_for_threads(region, out.itemsize)
    elif hints.preferred_chunks and source.cached is None:
        blocks = split_by_grid(region, hints.preferred_chunks)
    else:
        blocks = split_by_size(region, _block_size(source))
    parallel_for(lambda block: source.read_into(block, out[relative_to(block, region)]), blocks)
    return out


def split_for_threads(region: Region, itemsize: int) -> Iterator[Region]:
    """Split a region of a newly allocated array into large contiguous parts, for threads to fill.

    A part is several blocks long. Adjacent blocks share a huge page of memory, and if several
    threads touch a new page at once, the operating system zeroes a page for each of them.
    """
    size = min(2 * TRANSFER_BYTES // itemsize, prod(region_shape(region)) // (4 * CORES))
    return split_by_size(region, max(1, size // BLOCK_SIZE) * BLOCK_SIZE)


def block_shape_for(source: Source) -> Shape | None:
    """Return the block shape in which `source` is fastest to read, or None to read it in C order.

    Only some sources have such a shape, for example a transpose or a chunked Zarr array.
    """
    chunks = source.hints.preferred_chunks
    if chunks is None or source.cached is not None or 0 in source.shape:
        return None
    block, run = list(map(min, chunks, source.shape)), source.dtype.itemsize
    for axis, size in reversed(list(enumerate(source.shape))):
        wanted = -(-_GOOD_RUN_BYTES // (run * block[axis]))
        allowed = MAX_BLOCK_BYTES // source.dtype.itemsize // prod(block)
        block[axis] = min(size, block[axis] * max(1, min(wanted, allowed)))
        run *= block[axis]
        if block[axis] < size:
            break
    return tuple(block) if run >= _SHORTEST_RUN_BYTES else None


def _block_size(source: Source) -> int:
    in_memory = source.cached is not None
    return TRANSFER_BYTES // source.dtype.itemsize if in_memory else source.hints.block_size


def _region_of(item: ScanItem) -> Region:
    return full_region(item.sources[0].shape) if item.region is None else item.region


def _read_block(item: ScanItem, region: Region) -> list[NDArray]:
    return [call_with_tensor_note(item.name, read_region, x, region) for x in item.sources]


def _for_each_block(
    items: list[ScanItem], visit: Callable[[ScanItem, Region], object], min_bytes: int = 0
) -> None:
    """Split each item's tensors into blocks, and call `visit(item, region)` on several threads.

    Only a few large blocks are visited at a time, to bound memory. Blocks are enlarged to
    `min_bytes`, unless the item or its source asks for a block shape.
    """
    permits: SimpleQueue[None] = SimpleQueue()  # Ctrl-C could leave a Semaphore locked
    for _ in range(_MAX_LARGE_BLOCKS):
        permits.put(None)

    def blocks() -> Iterator[tuple[ScanItem, Region, bool]]:
        for item in items:
            # The source that is slowest to read in small blocks decides the block shape.
            slowest = max(item.sources, key=lambda x: (x.cached is None, x.hints.block_size))
            shape = item.block_shape or block_shape_for(slowest)
            size = max(_block_size(slowest), min_bytes // slowest.dtype.itemsize)
            block_size = prod(item.block_shape) if item.block_shape else slowest.hints.block_size
            itemsizes = sum(x.dtype.itemsize for x in item.sources)
            is_large = block_size * itemsizes > MAX_BLOCK_BYTES // 4
            whole = _region_of(item)
            for region in split_by_grid(whole, shape) if shape else split_by_size(whole, size):
                yield item, region, is_large

    def run(block: tuple[ScanItem, Region, bool]) -> None:
        item, region, is_large = block
        if is_large:
            get_interruptibly(permits)
        try:
            visit(item, region)
        finally:
            if is_large:
                permits.put(None)

    parallel_for(run, blocks(), min(CORES, MAX_THREADS))


def prefetch(
    items: Iterable[ScanItem], will_reread: bool = False, wide: bool = False
) -> Prefetcher:
    """Return a context manager that downloads the items' remote values before they are read.

    The items must be read in order. Set `will_reread` if an enclosing scan reads the same values
    afterwards. `wide` lets more bytes be downloaded ahead, for values that end up in memory anyway.
    """
    remote = (item for item in items if any(x.hints.is_remote for x in item.sources))
    steps = (
        [request for x in item.sources for request in _range_requests(x, _region_of(item))]
        for item in remote
    )
    return Prefetcher(steps, again=will_reread, wide=wide)


def prefetch_whole(sources: Iterable[Source], region: Region | None = None) -> Prefetcher:
    """Return a context manager that starts downloading the remote `sources`, to be read in full.

    Read them in order inside the `with` block. A tensor that is stored as one byte range is
    downloaded straight into the buffer that becomes its ndarray, which saves a copy. With `region`,
    only that region of each source is downloaded.
    """

    def requests(source: Source) -> Iterable[RangeRequest]:
        wanted = full_region(source.shape) if region is None else region
        byte_range = _range_of_values(source, wanted)
        if byte_range is None:
            return _range_requests(source, wanted)
        return [RangeRequest(*byte_range, zero_copy=True)]

    return Prefetcher((requests(x) for x in sources if x.hints.is_remote), wide=True)


def _range_of_values(source: Source, region: Region) -> tuple[RandomAccessFile, int, int] | None:
    """Return the remote byte range that holds exactly a region's values, if there is one."""
    size, source = prod(region_shape(region)) * source.dtype.itemsize, source.resolve_nowait()
    is_unread = size and source.hints.is_remote and source.cached is None
    found = source.byte_range(region) if is_unread else None
    return found if found and found[2] - found[1] == size else None


def _range_requests(source: Source, region: Region) -> Iterator[RangeRequest]:
    """Yield the remote byte ranges that reading a region needs, by walking the source's inputs."""
    # The two numbers say when a region is first read and for how long, as fractions of the read.
    todo = [(source, region, 0.0, 1.0)]
    seen = set()
    while todo:
        source, region, begin, duration = todo.pop()
        source = source.resolve_nowait()
        if not source.hints.is_remote or source.cached is not None or 0 in source.shape:
            continue
        if (key := (source, *[(part.start, part.stop) for part in region])) in seen:
            continue
        seen.add(key)
        if byte_range := source.byte_range(region):
            yield RangeRequest(*byte_range, begin, duration)
        inputs = list(source.dependencies(region))
        # Inputs that are joined along the first axis are read one after another.
        are_stacked = inputs and all(x.shape[:1] < source.shape[:1] for x, _ in inputs)
        interval = duration / len(inputs) if are_stacked else 0.0
        for i, (x, part) in enumerate(inputs):
            todo.append((x, part, begin + i * interval, interval or duration))
