"""What `torch.distributed.checkpoint` writes, read without torch as whole tensors.

Each piece of a tensor, and each other value, is a `torch.save` archive inside a `.distcp` file.
"""

import os
import re
import weakref
from collections.abc import Iterable
from functools import cache, partial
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
from float_array.formats.torch.reader import pickle_folder, unpickled
from float_array.formats.torch.state_dict import Unpickled, as_map, values_of_pickles
from float_array.formats.torch.tensors import stored_dtype
from float_array.formats.validation import corrupt, finish_read, truncated
from float_array.formats.zip import Archive
from float_array.sources.base import ReadGenerator, Source
from float_array.sources.concat import Assembled, covers_once, region_at
from float_array.storage.file import FileSlice, RandomAccessFile
from float_array.weights.description import Damage
from float_array.weights.weight_map import WeightMap

_AT_ONCE = 16  # files that are being opened, for a store that is slow to answer
_MOST_GAPS = 1 << 16  # in all lists. torch leaves one for each empty dict


def read(file: RandomAccessFile) -> WeightMap:
    """Reads the metadata and the plain values. A piece's own header is read with its values."""
    items = _joined(file, map(read_items, _all_metadata(file)))
    files = _open_files(file, items)

    def span(name: str, extent: Extent) -> RandomAccessFile:
        window = FileSlice(files[extent.file], extent.offset, extent.length)
        window.name = f"The piece of {quoted(name)} in {window.name}"
        return window

    @cache
    def safetensors_at(where: str, offset: int) -> WeightMap:
        return safetensors.read(FileSlice(files[where], offset, files[where].size - offset))

    def unzipped(name: str, extent: Extent, sizes: Shape, dtype: DType) -> Source:
        found = safetensors_at(extent.file, extent.offset).get(name)
        if found is None or (found.shape, found.dtype) != (sizes, dtype):
            raise corrupt(files[extent.file], f"it lacks the listed piece of {quoted(name)}")
        return source_of(found)

    values_in: dict[str, list[tuple[int, int]]] = {}
    for where, offset, length in (x.pieces[(), ()] for x in items.values() if x.dtype is None):
        values_in.setdefault(where, []).append((offset, offset + length))
    parallel_for(lambda where: files[where].will_read(values_in[where]), values_in, _AT_ONCE)
    others = {name: span(name, x.pieces[(), ()]) for name, x in items.items() if x.dtype is None}
    values, skipped = values_of_pickles(file, {name: _opened(x) for name, x in others.items()})
    pieces: list[_Archived] = []
    for name, item in items.items():
        if item.dtype is None:
            continue
        if (dtype := stored_dtype(item.dtype)) is None:
            skipped.append((name, f"a tensor of dtype {item.dtype}"))
            continue
        boxes = [region_at(*place) for place in item.pieces]
        if not covers_once(boxes, item.shape):
            raise FormatError(
                f"The pieces of {quoted(name)} that {file.name} lists do not cover it exactly "
                "once. If each rank wrote its own metadata, keep that of all ranks of one save."
            )
        parts = [
            unzipped(name, x, sizes, dtype)
            if _is_bare(item, sizes, x)
            else _Archived(span(name, x), sizes, dtype)
            for (_, sizes), x in item.pieces.items()
        ]
        values[name] = ChunkedFloatArray(Assembled(item.shape, dtype, boxes, parts))
        pieces += [part for part in parts if isinstance(part, _Archived)]
    stored = sum(each.size for each in files.values())
    weights = as_map(file, _nested(file, items, values))
    tests = tuple(partial(_test_piece, weakref.ref(piece)) for piece in pieces)
    weights._provenance = weights._provenance._replace(unverified=tests)
    return finish_read(weights, file, skipped, stored)


def _test_piece(reference: "weakref.ref[_Archived]") -> Damage | None:
    if (piece := reference()) is None:
        return None
    span = piece._span
    try:
        archive = Archive(span)
        for member in archive.members:
            archive.byte_range(member)
        failed = [found for test in archive.unverified if (found := test())]
    except FormatError as error:
        return Damage(span, 0, 0, error)
    return Damage(span, 0, 0, corrupt(span, "it fails its checksum")) if failed else None


def _all_metadata(file: RandomAccessFile) -> Iterable[RandomAccessFile]:
    """With `use_collectives=False`, each rank lists its own pieces."""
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


def _joined(file: RandomAccessFile, listings: Iterable[dict[str, Item]]) -> dict[str, Item]:
    """What several ranks hold is taken from the first."""
    items: dict[str, Item] = {}
    for listing in listings:
        for name, item in listing.items():
            if (known := items.setdefault(name, item)) is item:
                continue
            if (known.dtype, known.shape) != (item.dtype, item.shape):
                raise corrupt(file, f"its ranks differ on the shape or dtype of {quoted(name)}")
            for place, extent in item.pieces.items():
                known.pieces.setdefault(place, extent)
    return items


def _open_files(file: RandomAccessFile, items: dict[str, Item]) -> dict[str, RandomAccessFile]:
    extents = sorted((x, name) for name, item in items.items() for x in item.pieces.values())
    files: dict[str, RandomAccessFile] = {}

    def open_one(name: str) -> None:
        try:
            files[name] = file.open_sibling(name)
        except FileNotFoundError:
            raise _missing(file, name) from None

    parallel_for(open_one, dict.fromkeys(extent.file for extent, _ in extents), _AT_ONCE)
    bare = {
        x for item in items.values() for (_, n), x in item.pieces.items() if _is_bare(item, n, x)
    }
    for (one, name), (other, next_name) in pairwise(x for x in extents if x[0] not in bare):
        if one.file == other.file and one.offset + one.length > other.offset:
            raise corrupt(file, f"{quoted(name)} overlaps {quoted(next_name)}")
    for (where, offset, length), name in extents:
        if offset + length > files[where].size:
            raise truncated(files[where], quoted(name), offset + length)
    return files


def _is_bare(item: Item, sizes: Shape, extent: Extent) -> bool:
    """With `SerializationFormat.SAFETENSORS`, a file's tensors are one such file, at its end.

    Each piece then has that file's offset, and the length of its values, which no zip could have.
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
    """The state dict. An integer among an item's keys is a place in a list."""
    root: dict[str, Any] = {}
    ours, room = {id(root)}, len(items) + _MOST_GAPS
    for name in filter(values.__contains__, items):
        node: Any = root
        keys = items[name].keys
        for depth, key in enumerate(keys, 1):
            fits = id(node) in ours and isinstance(node, list) == isinstance(key, int)
            if fits and isinstance(node, list) and key >= len(node):
                fits = (room := room - (key - len(node))) >= 0
                node += [None] * (key + 1 - len(node) if fits else 0)
            if not fits:
                raise corrupt(file, f"{quoted(name)} has no place in the state dict")
            if (node[key] if isinstance(node, list) else node.get(key)) is None:
                if depth == len(keys):
                    node[key] = values[name]
                    break
                node[key] = [] if isinstance(keys[depth], int) else {}
                ours.add(id(node[key]))
            node = node[key]
        else:
            raise corrupt(file, f"the place of {quoted(name)} in the state dict is taken")
    return root


def _opened(span: RandomAccessFile) -> Unpickled:
    archive = Archive(span)
    if (folder := pickle_folder(archive)) is None:
        raise corrupt(span, "it is not what torch.save writes")
    return unpickled(archive, folder)


class _Archived(Source):
    """One archive, which is opened on first use: a reader may want few of a great many."""

    _inner: Source | None = None

    def __init__(self, span: RandomAccessFile, shape: Shape, dtype: DType) -> None:
        is_remote = span.unwrap(0)[0].is_remote
        super().__init__(shape, dtype, is_stored=True, reads_in_place=True, is_remote=is_remote)
        self._span = span

    def byte_range(self, region: Region) -> tuple[RandomAccessFile, int, int] | None:
        file, start = self._span.unwrap(0)
        return (file, start, start + self._span.size) if region == full_region(self.shape) else None

    def _tensor(self) -> Source:
        if self._inner is None:
            values, _ = values_of_pickles(self._span, {"": _opened(self._span)})
            if not isinstance(found := values.get(""), BaseFloatArray):
                raise corrupt(self._span, "it holds no plain tensor")
            if (found.shape, found.dtype) != (self.shape, self.dtype):
                raise corrupt(
                    self._span,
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
        return self._span.pickles_by_reference()
