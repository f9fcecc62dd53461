"""Reading a `torch.distributed.checkpoint` (DCP) folder as whole tensors, without torch.

Each chunk of a tensor, and each value that is not a tensor, is a separate `torch.save` archive
inside a `.distcp` file. A metadata file lists where each archive is.
"""

import os
import re
import weakref
from collections.abc import Iterable
from functools import partial
from itertools import count, pairwise
from math import prod
from typing import Any

from float_array._runtime.messages import quoted
from float_array._runtime.parallel import parallel_for
from float_array.arrays.base import BaseFloatArray, source_of
from float_array.arrays.chunked import ChunkedFloatArray
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, full_region
from float_array.errors import FormatError
from float_array.formats import safetensors
from float_array.formats.torch.dcp_metadata import Extent, Item, read_items
from float_array.formats.torch.reader import pickle_folder, read_zip_pickle
from float_array.formats.torch.state_dict import Unpickled, tree_to_weight_map, values_of_pickles
from float_array.formats.torch.tensors import stored_dtype
from float_array.formats.validation import corrupt, finish_read, truncated
from float_array.formats.zip import Archive
from float_array.sources.base import ReadGenerator, Source
from float_array.sources.concat import Assembled, covers_once, region_at
from float_array.storage.file import FileSlice, RandomAccessFile
from float_array.weights.description import Damage
from float_array.weights.weight_map import WeightMap

_CONCURRENT_OPENS = 16  # hides the latency of a remote store
_MAX_LIST_GAPS = 1 << 16  # missing items in all lists together. torch omits each empty dict


def read(file: RandomAccessFile) -> WeightMap:
    """Open a torch distributed checkpoint, given its `.metadata` file, as a weight map.

    Values that are not tensors are read now. Tensors are lazy, and each saved chunk of a tensor is
    parsed only when its values are needed.
    """
    items = _merge_listings(file, map(read_items, _all_metadata(file)))
    data = _DataFiles(_open_files(file, items))
    values, skipped = values_of_pickles(file, data.plain_values(items))
    for name, item in items.items():
        if item.dtype is None:
            continue
        if (dtype := stored_dtype(item.dtype)) is None:
            skipped.append((name, f"a tensor of dtype {item.dtype}"))
            continue
        regions = [region_at(*bounds) for bounds in item.shards]
        if not covers_once(regions, item.shape):
            raise FormatError(
                f"The chunks of {quoted(name)} that {file.name} lists do not cover it exactly "
                "once. If each rank wrote its own metadata, keep that of all ranks of one save."
            )
        chunks = [data.chunk(name, item, sizes, dtype, x) for (_, sizes), x in item.shards.items()]
        values[name] = ChunkedFloatArray(Assembled(item.shape, dtype, regions, chunks))
    weights = tree_to_weight_map(file, _nested(file, items, values))
    checks = tuple(partial(_verify_chunk, weakref.ref(chunk)) for chunk in data.archived)
    weights._provenance = weights._provenance._replace(unverified=checks)
    return finish_read(weights, file, skipped, sum(each.size for each in data.files.values()))


class _DataFiles:
    """The open `.distcp` files of a torch distributed checkpoint, which hold all its data."""

    def __init__(self, files: dict[str, RandomAccessFile]) -> None:
        self.files = files
        self.archived: list[_ArchivedChunk] = []  # the chunks so far that have a checksum
        self._safetensors: dict[tuple[str, int], WeightMap] = {}  # by file and offset

    def plain_values(self, items: dict[str, Item]) -> dict[str, Unpickled]:
        """Read and parse the pickle of each entry that is not a tensor, such as a step number."""
        extents = {name: x.shards[(), ()] for name, x in items.items() if x.dtype is None}
        ranges: dict[str, list[tuple[int, int]]] = {}
        for path, offset, length in extents.values():
            ranges.setdefault(path, []).append((offset, offset + length))
        parallel_for(lambda x: self.files[x].will_read(ranges[x]), ranges, _CONCURRENT_OPENS)
        return {name: _unpickle_archive(self._slice(name, x)) for name, x in extents.items()}

    def chunk(self, name: str, item: Item, shape: Shape, dtype: DType, extent: Extent) -> Source:
        """Return a lazy source for the part of tensor `name` that one rank saved at `extent`."""
        if not _is_safetensors(item, shape, extent):
            self.archived.append(_ArchivedChunk(self._slice(name, extent), shape, dtype))
            return self.archived[-1]
        file, start = self.files[extent.file], extent.offset
        if (key := (extent.file, start)) not in self._safetensors:
            self._safetensors[key] = safetensors.read(FileSlice(file, start, file.size - start))
        found = self._safetensors[key].get(name)
        if found is None or (found.shape, found.dtype) != (shape, dtype):
            raise corrupt(file, f"it lacks the listed chunk of {quoted(name)}")
        return source_of(found)

    def _slice(self, name: str, extent: Extent) -> RandomAccessFile:
        data = FileSlice(self.files[extent.file], extent.offset, extent.length)
        data.name = f"The chunk of {quoted(name)} in {data.name}"
        return data


def _verify_chunk(reference: "weakref.ref[_ArchivedChunk]") -> Damage | None:
    """Verify the zip checksums of one saved part of a tensor, and return the corruption found.

    Returns None if the part is intact, or has already been garbage-collected.
    """
    if (chunk := reference()) is None:
        return None
    data = chunk._archive
    try:
        archive = Archive(data)
        for member in archive.members:
            archive.open_member(member)
        failed = [found for check in archive.unverified if (found := check())]
    except FormatError as error:
        return Damage(data, 0, 0, error)
    return Damage(data, 0, 0, corrupt(data, "it fails its checksum")) if failed else None


def _all_metadata(file: RandomAccessFile) -> Iterable[RandomAccessFile]:
    """Yield all the metadata files of the torch distributed checkpoint that `file` belongs to.

    There is usually just one, but a save with `use_collectives=False` writes one for each rank.
    """
    if not re.fullmatch(r"__\d+\.metadata", os.path.basename(file.path)):
        yield file
        return
    for rank in count():
        try:
            yield file.open_sibling(f"__{rank}.metadata")
        except FileNotFoundError:
            if not rank:
                raise _missing(file, "__0.metadata") from None
            return


def _merge_listings(file: RandomAccessFile, listings: Iterable[dict[str, Item]]) -> dict[str, Item]:
    """Merge the checkpoint entries that each rank's metadata file lists into one dict.

    If several ranks list the same part of a tensor, the first rank's copy is used.
    """
    items: dict[str, Item] = {}
    for listing in listings:
        for name, item in listing.items():
            if (known := items.setdefault(name, item)) is item:
                continue
            if (known.dtype, known.shape) != (item.dtype, item.shape):
                raise corrupt(file, f"its ranks differ on the shape or dtype of {quoted(name)}")
            for bounds, extent in item.shards.items():
                known.shards.setdefault(bounds, extent)
    return items


def _open_files(file: RandomAccessFile, items: dict[str, Item]) -> dict[str, RandomAccessFile]:
    """Open the `.distcp` files that hold a distributed checkpoint's `items`, by file name.

    Raises FormatError if a file is missing or truncated, or if two items overlap in a file.
    """
    extents = sorted((x, name) for name, item in items.items() for x in item.shards.values())
    files: dict[str, RandomAccessFile] = {}

    def open_one(name: str) -> None:
        try:
            files[name] = file.open_sibling(name)
        except FileNotFoundError:
            raise _missing(file, name) from None

    parallel_for(open_one, dict.fromkeys(extent.file for extent, _ in extents), _CONCURRENT_OPENS)
    unzipped = {
        extent
        for item in items.values()
        for (_, sizes), extent in item.shards.items()
        if _is_safetensors(item, sizes, extent)
    }
    for (one, name), (other, next_name) in pairwise(x for x in extents if x[0] not in unzipped):
        if one.file == other.file and one.offset + one.length > other.offset:
            raise corrupt(file, f"{quoted(name)} overlaps {quoted(next_name)}")
    for (path, offset, length), name in extents:
        if offset + length > files[path].size:
            raise truncated(files[path], quoted(name), offset + length)
    return files


def _is_safetensors(item: Item, sizes: Shape, extent: Extent) -> bool:
    """Return whether a chunk is stored with `SerializationFormat.SAFETENSORS` instead of a zip.

    In that format, each `.distcp` file ends with one safetensors file. A chunk's listed offset is
    where that embedded file starts, and its listed length is that of its values alone, which is too
    short for a zip archive.
    """
    dtype = None if item.dtype is None else stored_dtype(item.dtype)
    return dtype is not None and extent.length == prod(sizes) * dtype.itemsize


def _missing(file: RandomAccessFile, name: str) -> FormatError:
    return FormatError(
        f"{file.name} needs {quoted(name)}, which is missing. Copy the files of all ranks to it."
    )


def _nested(
    file: RandomAccessFile, items: dict[str, Item], values: dict[str, Any]
) -> dict[str, Any]:
    """Rebuild a distributed checkpoint's nested state dict from its flat dict of `values`.

    `items` gives the keys that lead to each value. An integer key is an index into a list.
    """
    root: dict[str, Any] = {}
    containers, gaps_left = {id(root)}, len(items) + _MAX_LIST_GAPS
    for name in filter(values.__contains__, items):
        node: Any = root
        keys = items[name].keys
        for depth, key in enumerate(keys, 1):
            fits = id(node) in containers and isinstance(node, list) == isinstance(key, int)
            if fits and isinstance(node, list) and key >= len(node):
                fits = (gaps_left := gaps_left - (key - len(node))) >= 0
                node += [None] * (key + 1 - len(node) if fits else 0)
            if not fits:
                raise corrupt(file, f"the key path of {quoted(name)} does not fit the state dict")
            if (node[key] if isinstance(node, list) else node.get(key)) is None:
                if depth == len(keys):
                    node[key] = values[name]
                    break
                node[key] = [] if isinstance(keys[depth], int) else {}
                containers.add(id(node[key]))
            node = node[key]
        else:
            raise corrupt(file, f"the key path of {quoted(name)} is used twice")
    return root


def _unpickle_archive(data: RandomAccessFile) -> Unpickled:
    archive = Archive(data)
    if (folder := pickle_folder(archive)) is None:
        raise corrupt(data, "it is not what torch.save writes")
    return read_zip_pickle(archive, folder)


class _ArchivedChunk(Source):
    """A chunk of a tensor that is stored as a `torch.save` archive.

    The archive is parsed on first use, because a reader may need only a few of very many chunks.
    """

    _inner: Source | None = None

    def __init__(self, data: RandomAccessFile, shape: Shape, dtype: DType) -> None:
        is_remote = data.unwrap(0)[0].is_remote
        super().__init__(shape, dtype, is_stored=True, reads_in_place=True, is_remote=is_remote)
        self._archive = data

    def byte_range(self, region: Region) -> tuple[RandomAccessFile, int, int] | None:
        file, start = self._archive.unwrap(0)
        is_whole = region == full_region(self.shape)
        return (file, start, start + self._archive.size) if is_whole else None

    def _tensor(self) -> Source:
        if self._inner is None:
            values, _ = values_of_pickles(self._archive, {"": _unpickle_archive(self._archive)})
            if not isinstance(found := values.get(""), BaseFloatArray):
                raise corrupt(self._archive, "it holds no plain tensor")
            if (found.shape, found.dtype) != (self.shape, self.dtype):
                raise corrupt(
                    self._archive,
                    f"it is {found.dtype} of shape {found.shape}, and the metadata says "
                    f"{self.dtype} of shape {self.shape}",
                )
            self._inner = source_of(found)
        return self._inner

    def read(self, region: Region) -> ReadGenerator:
        return (yield self._tensor(), region)

    def read_into(self, region: Region, out: NDArray) -> None:
        self._tensor().read_into(region, out)

    def pickles_by_reference(self) -> bool:
        return self._archive.pickles_by_reference()
