"""Which rank writes which box of a collective save, and the writing itself."""

import os
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import xxhash

from float_array._runtime.cancel_scope import CancelScope
from float_array._runtime.messages import call_with_tensor_note, format_list, quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import NDArray, Shape, as_dtype
from float_array.base.regions import Region, contiguous_runs, full_region, region_shape
from float_array.errors import ShapeError
from float_array.formats.flat_writer import Writeback
from float_array.formats.packed import stored_source
from float_array.sources.base import Source
from float_array.sources.concat import covers_once, region_at
from float_array.sources.foreign.dtensors import Sharded
from float_array.sources.scan import ScanItem, scan, scan_in_order
from float_array.sources.write import contiguous_bytes, contiguous_parts
from float_array.storage.mmap import Descriptor
from float_array.storage.writable import ProgressCallback
from float_array.system.files import SYNCED_WRITES, lock_unused_byte, sync_file, write_at
from float_array.system.mounts import is_network_disk, refresh_names
from float_array.system.process import hostname
from float_array.weights.treedef import TREE_KEY
from float_array.weights.weight_map import WeightMap


class ShardInfo(NamedTuple):
    """What one rank has of one tensor. It travels as JSON."""

    shape: Sequence[int]
    dtype: str
    plain: bool
    box: tuple[Sequence[int], Sequence[int]] | None  # its corner and sizes
    digest: str | None  # of a plain tensor's bytes


# For each name in a file: the ranks that write a box of it, and the name that they have for it.
Writers = dict[str, list[tuple[int, str]]]


def _held(array: BaseFloatArray) -> tuple[Shape, Region, Source | None]:
    """The shape in the file, and the box of it that this rank has values for."""
    source = stored_source(array)
    if isinstance(source, Sharded):
        return source.shape, source.box, source.part
    return source.shape, full_region(source.shape), None if 0 in source.shape else source


def local_shards(weights: WeightMap, with_digests: bool) -> dict[str, ShardInfo]:
    found = {}
    for name, array in weights.items():
        _, box, part = _held(array)
        place = None if part is None else ([axis.start for axis in box], region_shape(box))
        plain = not isinstance(array._fa_source, Sharded)
        digest = (
            call_with_tensor_note(name, _digest, part) if plain and part and with_digests else None
        )
        found[name] = ShardInfo(array.shape, array.dtype.name, plain, place, digest)
    return found


def _digest(source: Source) -> str:
    hasher = xxhash.xxh3_128()

    def add(_: None, blocks: Iterator[list[NDArray]]) -> None:
        for buffer in contiguous_bytes(blocks):
            hasher.update(buffer)

    scan_in_order([ScanItem("", [source])], add)
    return hasher.hexdigest()


def differing_tensors(
    ranks: Sequence[dict[str, Any]], numbers: list[int]
) -> tuple[WeightMap, Writers]:
    """The plain tensors that are not the same as on the first rank that has them, by rank."""
    tensors, firsts = WeightMap(), dict[str, Any]()
    writers: Writers = {}
    for rank, held in enumerate(ranks):
        for name, fields in held.items():
            holding = ShardInfo(*fields)
            content = _described(holding), holding.digest
            if holding.plain and firsts.setdefault(name, content) != content:
                key = f"{numbers[rank]}/{name}"
                tensors[key] = wrap(Sharded(tuple(holding.shape), as_dtype(holding.dtype)))
                writers[key] = [] if holding.box is None else [(rank, name)]
    return tensors, writers


def assign_writers(
    own: WeightMap, ranks: Sequence[dict[str, Any]], numbers: list[int]
) -> tuple[WeightMap, Writers]:
    """On the first rank: the whole map, and for each name the ranks that write their box of it.

    Of ranks with the same box, the least busy writes it; of those with a plain tensor, the first.
    """
    weights, loads = WeightMap(own), [0] * len(ranks)
    writers: Writers = {}
    for number, held in zip(numbers, ranks, strict=True):
        if TREE_KEY in own.metadata and (extra := [name for name in held if name not in own]):
            raise ShapeError(
                f"Rank {number} has {format_list(extra)}, which the tree of rank "
                f"{numbers[0]} lacks. "
                "Give all ranks the same tree, or save each stage with a group= of its own."
            )
    for name in dict.fromkeys(name for held in ranks for name in held):
        having = {rank: ShardInfo(*held[name]) for rank, held in enumerate(ranks) if name in held}
        leader, first = next(iter(having.items()))
        shape, dtype = tuple(first.shape), as_dtype(first.dtype)
        by_box: dict[tuple[Shape, ...], list[int]] = {}
        for rank, holding in having.items():
            theirs = _described(holding)
            if theirs != _described(first) and not (first.plain and holding.plain):
                raise ShapeError(
                    f"{quoted(name)} is {_described(first)} on rank {numbers[leader]}, and "
                    f"{theirs} on rank {numbers[rank]}. Give what differs a name for each rank."
                )
            if holding.box is not None and (rank == leader or not holding.plain):
                by_box.setdefault(tuple(map(tuple, holding.box)), []).append(rank)
        if not first.plain and not covers_once([region_at(*box) for box in by_box], shape):
            raise ShapeError(
                f"The parts of {quoted(name)} in this group do not cover it exactly once. "
                "Pass a group= that has all the ranks of its mesh."
            )
        writers[name] = []
        for (_, sizes), holders in by_box.items():
            writers[name].append((rank := min(holders, key=loads.__getitem__), name))
            loads[rank] += prod(sizes) * dtype.itemsize
        if name not in weights:
            weights[name] = wrap(Sharded(shape, dtype))
    return weights, writers


def _described(holding: ShardInfo) -> str:
    kind = "a plain tensor" if holding.plain else "a DTensor"
    return f"{kind} of {holding.dtype} and shape {tuple(holding.shape)}"


def open_shared(path: str, flags: int) -> Descriptor:
    """A file that the first rank has created."""
    refresh_names(path)
    try:
        return Descriptor(os.open(path, flags)).close_in_children()
    except FileNotFoundError as error:
        error.strerror = (
            f"A rank on {hostname()} does not see the first rank's files. Save to a file "
            "system that all ranks have at the same path. It lacks"
        )
        raise


def write_share(
    weights: WeightMap, path: str, offsets: Iterable[tuple[str, int]], advance: ProgressCallback
) -> None:
    """Write this rank's box of each tensor, given where that starts in the staged file. Syncs."""
    file = open_shared(path, os.O_WRONLY)
    try:
        # NFS may widen a write to its whole page, over other hosts' bytes, unless the file has a
        # byte-range lock or O_DSYNC.
        lock_unused_byte(file.fd)
    except OSError:
        if is_network_disk(file.status.st_dev):
            file = open_shared(path, os.O_WRONLY | SYNCED_WRITES)
    scope = CancelScope()
    writeback = Writeback(file.fd, scope)

    def write(job: tuple[int, Shape, Region], box: Region, values: NDArray) -> None:
        offset, shape, outer = job
        for part, buffer in contiguous_parts(values, box):
            corner = [a.start + b.start for a, b in zip(outer, part, strict=True)]
            starts, run = contiguous_runs(
                region_at(corner, region_shape(part)), shape, values.itemsize
            )
            for at, start in zip(range(0, len(buffer), run), starts, strict=True):
                write_at(file.fd, buffer[at : at + run], offset + start)
            writeback.wrote(offset + start + run - len(buffer), len(buffer))
            advance(len(buffer))

    jobs = []
    for name, offset in offsets:
        shape, outer, source = _held(weights[name])
        assert source is not None
        jobs.append(ScanItem(name, [source], (offset, shape, outer)))
    try:
        scope.run(lambda: scan(jobs, write))
        sync_file(file.fd)
    finally:
        file.close()
