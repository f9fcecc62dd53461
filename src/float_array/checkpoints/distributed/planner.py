"""Deciding which rank writes which region of each tensor in a collective save, and writing it."""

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
from float_array.storage.mounts import refresh_names
from float_array.storage.writable import ProgressCallback
from float_array.system import (
    hostname,
    is_network_disk,
    lock_unused_byte,
    open_file,
    open_for_synced_writes,
    sync_file,
    write_at,
)
from float_array.weights.treedef import TREE_KEY
from float_array.weights.weight_map import WeightMap


class ShardInfo(NamedTuple):
    """Describes the part of a tensor that one rank holds. It is sent to the first rank as JSON."""

    shape: Sequence[int]
    dtype: str
    plain: bool  # an ordinary tensor, not a DTensor
    region: tuple[Sequence[int], Sequence[int]] | None  # its corner and sizes, or None if empty
    digest: str | None  # of a plain tensor's bytes


# For each tensor in a file: the ranks that write a region of it, each with its own name for it.
Writers = dict[str, list[tuple[int, str]]]


def _local_shard(array: BaseFloatArray) -> tuple[Shape, Region, Source | None]:
    """Return a tensor's full shape, the region that this rank holds, and that region's values.

    The values are None if this rank holds no part of the tensor.
    """
    source = stored_source(array)
    if isinstance(source, Sharded):
        return source.shape, source.region, source.part
    return source.shape, full_region(source.shape), None if 0 in source.shape else source


def local_shards(weights: WeightMap, with_digests: bool) -> dict[str, ShardInfo]:
    """Describe the part of each tensor that this rank holds, so that a save can be planned.

    With `with_digests`, each tensor that is not a DTensor is hashed, to compare it across ranks.
    """
    found = {}
    for name, array in weights.items():
        _, region, part = _local_shard(array)
        bounds = None if part is None else ([axis.start for axis in region], region_shape(region))
        plain = not isinstance(array._fa_source, Sharded)
        needs_digest = plain and with_digests
        digest = call_with_tensor_note(name, _digest, part) if part and needs_digest else None
        found[name] = ShardInfo(array.shape, array.dtype.name, plain, bounds, digest)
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
    """Find the non-distributed tensors that differ between ranks, such as a random state.

    Each rank's tensor is compared with that of the first rank that has the same name. Returns
    placeholders for the differing tensors, named "<rank>/<name>", and the rank that writes each.
    """
    tensors, first_seen = WeightMap(), dict[str, Any]()
    writers: Writers = {}
    for rank, shards in enumerate(ranks):
        for name, fields in shards.items():
            info = ShardInfo(*fields)
            content = _described(info), info.digest
            if info.plain and first_seen.setdefault(name, content) != content:
                key = f"{numbers[rank]}/{name}"
                tensors[key] = wrap(Sharded(tuple(info.shape), as_dtype(info.dtype)))
                writers[key] = [] if info.region is None else [(rank, name)]
    return tensors, writers


def assign_writers(
    own: WeightMap, ranks: Sequence[dict[str, Any]], numbers: list[int]
) -> tuple[WeightMap, Writers]:
    """Return a map of the tensors of all ranks, and the ranks that write each tensor.

    This runs on the first rank, whose tensors are `own`. `ranks` has each rank's `local_shards`,
    and `numbers` their global ranks. If several ranks have the same region of a DTensor, the one
    with the fewest bytes assigned so far writes it.
    """
    for number, shards in zip(numbers, ranks, strict=True):
        if TREE_KEY in own.metadata and (extra := [name for name in shards if name not in own]):
            raise ShapeError(
                f"Rank {number} has {format_list(extra)}, which the tree of rank {numbers[0]} "
                "lacks. Give all ranks the same tree, or save each stage with a group= of its own."
            )
    weights, assigned_bytes = WeightMap(own), [0] * len(ranks)
    writers: Writers = {}
    for name in dict.fromkeys(name for shards in ranks for name in shards):
        infos = {rank: ShardInfo(*x[name]) for rank, x in enumerate(ranks) if name in x}
        first = next(iter(infos.values()))
        dtype, writers[name] = as_dtype(first.dtype), []
        for (_, sizes), holders in _ranks_by_region(name, infos, numbers).items():
            writers[name].append((rank := min(holders, key=assigned_bytes.__getitem__), name))
            assigned_bytes[rank] += prod(sizes) * dtype.itemsize
        if name not in weights:
            weights[name] = wrap(Sharded(tuple(first.shape), dtype))
    return weights, writers


def _ranks_by_region(
    name: str, infos: dict[int, ShardInfo], numbers: list[int]
) -> dict[tuple[Shape, ...], list[int]]:
    """Map each region of a tensor, as (corner, sizes), to the ranks that hold it and can save it.

    A tensor that is not a DTensor is saved by the first rank that has it. Raises ShapeError if the
    ranks disagree about a DTensor, or if their regions do not cover it exactly once.
    """
    leader, first = next(iter(infos.items()))
    found: dict[tuple[Shape, ...], list[int]] = {}
    for rank, info in infos.items():
        if _described(info) != _described(first) and not (first.plain and info.plain):
            raise ShapeError(
                f"{quoted(name)} is {_described(first)} on rank {numbers[leader]}, and "
                f"{_described(info)} on rank {numbers[rank]}. Give each rank's tensor its own name."
            )
        if info.region is not None and (rank == leader or not info.plain):
            found.setdefault(tuple(map(tuple, info.region)), []).append(rank)
    if not first.plain and not covers_once([region_at(*x) for x in found], tuple(first.shape)):
        raise ShapeError(
            f"The parts of {quoted(name)} in this group do not cover it exactly once. "
            "Pass a group= that has all the ranks of its mesh."
        )
    return found


def _described(info: ShardInfo) -> str:
    kind = "a plain tensor" if info.plain else "a DTensor"
    return f"{kind} of {info.dtype} and shape {tuple(info.shape)}"


def open_shared(path: str, flags: int) -> Descriptor:
    """Open a file that the first rank of a distributed save created for all ranks to write.

    If this rank cannot see the file, the error tells the user to save to a shared file system.
    """
    refresh_names(path)
    try:
        return Descriptor(open_file(path, flags)).close_in_children()
    except FileNotFoundError as error:
        error.strerror = (
            f"A rank on {hostname()} does not see the first rank's files. Save to a file "
            "system that all ranks have at the same path. That rank cannot find this file"
        )
        raise


def write_local_shards(
    weights: WeightMap, path: str, offsets: Iterable[tuple[str, int]], advance: ProgressCallback
) -> None:
    """Write this rank's region of each tensor into the staged file at `path`, and sync the file.

    `offsets` pairs each tensor's name with the position in the file where the whole tensor starts.
    """
    file = open_shared(path, os.O_WRONLY)
    try:
        # NFS may widen a write to its whole page, over other hosts' bytes, unless the file has a
        # byte-range lock or O_DSYNC.
        lock_unused_byte(file.fd)
    except OSError:
        if is_network_disk(file.status.st_dev, path):
            file = Descriptor(open_for_synced_writes(path)).close_in_children()
    scope = CancelScope()
    writeback = Writeback(file.fd, scope)

    def write(job: tuple[int, Shape, Region], region: Region, values: NDArray) -> None:
        offset, shape, shard_region = job
        for part, buffer in contiguous_parts(values, region):
            corner = [a.start + b.start for a, b in zip(shard_region, part, strict=True)]
            in_tensor = region_at(corner, region_shape(part))
            starts, run = contiguous_runs(in_tensor, shape, values.itemsize)
            for at, start in zip(range(0, len(buffer), run), starts, strict=True):
                write_at(file.fd, buffer[at : at + run], offset + start)
            writeback.wrote(offset + start + run - len(buffer), len(buffer))
            advance(len(buffer))

    jobs = []
    for name, offset in offsets:
        shape, shard_region, source = _local_shard(weights[name])
        assert source is not None
        jobs.append(ScanItem(name, [source], (offset, shape, shard_region)))
    try:
        scope.run(lambda: scan(jobs, write))
        sync_file(file.fd)
    finally:
        file.close()
