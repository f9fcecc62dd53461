"""Reading GGUF files: typed metadata, a table of tensors, then mostly block-quantized data.

The `gguf` package is used only to dequantize blocks. Its reader is not used, because it reopens the
path, creates several ndarrays for each token of a vocabulary, and trusts the file's counts.
"""

import json
import os
import re
import struct
import zlib
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.imports import require_extra
from float_array._runtime.messages import printable, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.chunked import ChunkedFloatArray
from float_array.base.dtypes import NDArray, Shape, as_dtype
from float_array.base.regions import Region, region_shape
from float_array.base.spec import MAX_RANK
from float_array.errors import FormatError
from float_array.formats import npy
from float_array.formats.validation import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    Cursor,
    checked_shape,
    corrupt,
    finish_read,
    over_limit,
    trailing_data,
    truncated,
)
from float_array.sources.base import BLOCK_SIZE, ReadGenerator, Source
from float_array.sources.file import FileTensor
from float_array.storage.file import FileSlice, RandomAccessFile
from float_array.weights.description import Description
from float_array.weights.tree import MAX_DEPTH
from float_array.weights.weight_map import WeightMap

# The dtype for each GGUF tensor type that is not quantized.
_PLAIN = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
# The `struct` code for each scalar type that a metadata value can have.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9

# A longer list, which in practice is a tokenizer's vocabulary, is omitted from the metadata.
_MAX_LIST_LENGTH = 1024


class _LongList(NamedTuple):
    """The length and checksum of a long list in GGUF metadata, such as a vocabulary.

    They are stored in place of the list, so that the metadata of two files can still be compared.
    """

    length: int
    crc: int


class _Header:
    """A parser that reads the fields of a GGUF header in order, in the file's byte order."""

    def __init__(self, file: RandomAccessFile) -> None:
        self.file = file
        self.cursor = Cursor(file, "its header", MAX_HEADER_BYTES)
        if self.cursor.take(4) != b"GGUF":
            raise corrupt(file, "it does not start as a GGUF file does")
        version = self.cursor.take(4)
        self.big_endian = not any(version[:2])
        self._order = ">" if self.big_endian else "<"
        (number,) = struct.unpack(self._order + "I", version)
        if number not in (2, 3):
            raise FormatError(
                f"{file.name} is in version {number} of GGUF, and only 2 and 3 can be read. "
                "Download or convert it again."
            )

    def numbers(self, codes: str) -> tuple[Any, ...]:
        layout = self._order + codes
        return struct.unpack(layout, self.cursor.take(struct.calcsize(layout)))

    def text(self) -> str:
        return self.cursor.take(*self.numbers("Q")).decode(errors="backslashreplace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.text()
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind])[0]
        if kind != _ARRAY:
            raise corrupt(self.file, f"a key has a value of the unknown type {kind}")
        if depth == MAX_DEPTH:
            raise over_limit(self.file, "levels of nesting", MAX_DEPTH)
        kind, count = self.numbers("IQ")
        if count <= _MAX_LIST_LENGTH:
            return [self.value(kind, depth + 1) for _ in range(count)]
        start = self.cursor.tell()
        if kind in _SCALARS:
            self.cursor.take(count * struct.calcsize(self._order + _SCALARS[kind]))
        else:
            for _ in range(self.count(count)):
                self.value(kind, depth + 1)
        if depth:
            return None
        return _LongList(count, zlib.crc32(self.file.read(start, self.cursor.tell() - start)))

    def count(self, count: int) -> int:
        """Return `count`, a number of items that the GGUF header declares, if it is plausible.

        Raises FormatError if that many items, at 8 bytes or more each, cannot fit in the header.
        """
        if (end := self.cursor.tell() + 8 * count) > self.file.size:
            raise truncated(self.file, "its header", end)
        if end > MAX_HEADER_BYTES:
            raise over_limit(self.file, "bytes in its header", MAX_HEADER_BYTES)
        return count

    def tensor(self) -> tuple[str, Shape, int, int]:
        """Read one row of the tensor table: the name, shape, GGUF type and offset."""
        name, (rank,) = self.text(), self.numbers("I")
        sizes = self.numbers(f"{min(rank, MAX_RANK + 1)}Q")[::-1]
        shape = checked_shape(self.file, name, sizes)
        kind, offset = self.numbers("IQ")
        return name, shape, kind, offset


def read(file: RandomAccessFile) -> WeightMap:
    """Read the headers, and return lazy arrays in file order. Quantized tensors become float32.

    If `file` is one part of a split model, all the parts are opened.
    """
    weights = _read_part(file)
    if (count := weights.metadata.get("split.count", "1")) in ("0", "1"):
        return weights
    name = os.path.basename(file.path)
    named = re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.gguf)", name, re.DOTALL)
    if named is None or str(int(named[4])) != count or not 1 <= int(named[2]) <= int(count):
        raise FormatError(
            f"{file.name} is one of {quoted(count)} parts of a split model, but its name does not "
            "lead to the others. Name the parts as in model-00001-of-00002.gguf."
        )
    whole = WeightMap()
    for number in range(int(count)):
        path = f"{named[1]}{number + 1:05}{named[3]}"
        try:
            part = weights if path == name else _read_part(file.open_sibling(path))
        except FileNotFoundError:
            raise FormatError(
                f"{file.name} is part of a split model, and {printable(path)} is missing. "
                "Download it too."
            ) from None
        position = part.metadata.get("split.no"), part.metadata.get("split.count")
        if position != (str(number), count) or not whole.keys().isdisjoint(part):
            raise corrupt(file, f"{path} is not part {number + 1} of the same split model")
        whole.update(part)
        whole.metadata |= {k: v for k, v in part.metadata.items() if k not in whole.metadata}
        whole.description = whole.description.joined(part.description)
    found = str(len(whole) + sum(1 for tensor, _ in whole.description.skipped if tensor))
    if (declared := whole.metadata.get("split.tensors.count", found)) != found:
        raise corrupt(file, f"the parts of its split model hold {found} tensors, not {declared}")
    return whole


def _read_part(file: RandomAccessFile) -> WeightMap:
    """Read one GGUF file, without following a split model to its other parts."""
    header = _Header(file)
    tensor_count, key_count = map(header.count, header.numbers("QQ"))
    if tensor_count > MAX_TENSORS:
        raise over_limit(file, "tensors", MAX_TENSORS)
    keys: dict[str, Any] = {}
    for _ in range(key_count):
        key, value = header.text(), header.value(*header.numbers("I"))
        if keys.setdefault(key, value) is not value and keys[key] != value:
            raise corrupt(file, f"it gives the key {quoted(key)} two values")
    tensors = [header.tensor() for _ in range(tensor_count)]
    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise corrupt(file, "its alignment is not a power of two")
    start = header.cursor.tell() + -header.cursor.tell() % alignment
    weights, skipped, end = _map_with_metadata(keys), [], start
    for name, shape, kind, offset in tensors:
        if name in weights:
            raise corrupt(file, f"it has two tensors called {quoted(name)}")
        found = _tensor(file, name, shape, kind, start + offset, header.big_endian)
        if isinstance(found, str):
            skipped.append((name, found))
        else:
            weights[name] = found
            block = None if kind in _PLAIN else _block_size(kind)
            count, nbytes = block or (1, found.dtype.itemsize)
            end = max(end, start + offset + found.size // count * nbytes)
    # If a tensor was skipped, its size is unknown, so trailing bytes cannot be detected.
    return finish_read(weights, file, skipped or trailing_data(file, end + -end % alignment))


def _map_with_metadata(keys: dict[str, Any]) -> WeightMap:
    """Return an empty weight map whose metadata holds the header's keys, as text or JSON."""
    weights, long_lists = WeightMap(), []
    for key, value in keys.items():
        if isinstance(value, _LongList):
            long_lists.append((key, f"a list of {value.length:,} items, with CRC {value.crc:08x}"))
        else:
            weights.metadata[key] = value if type(value) is str else json.dumps(value)
    weights.description = Description(long_metadata=tuple(long_lists))
    return weights


def _tensor(
    file: RandomAccessFile, name: str, shape: Shape, kind: int, offset: int, big_endian: bool
) -> BaseFloatArray | str:
    """Return one tensor of a GGUF file as a lazy array, or text that says why it is unreadable."""
    if kind in _PLAIN:
        dtype = as_dtype(_PLAIN[kind])
        data = _checked_slice(file, name, offset, prod(shape) * dtype.itemsize)
        return npy.dense(data, 0, shape, dtype, name, fortran=False, swap=big_endian)
    if big_endian:  # writers differ on which bytes of a block they swap
        return "quantized in big-endian order"
    if (block := _block_size(kind)) is None:
        return f"type {kind}, which the installed gguf package cannot dequantize"
    count, nbytes = block
    if not shape or shape[-1] % count:
        raise corrupt(file, f"the rows of {quoted(name)} are not whole blocks of {count} values")
    stored = (*shape[:-1], shape[-1] // count * nbytes)
    _checked_slice(file, name, offset, prod(stored))
    blocks = FileTensor(file, offset, stored, as_dtype("uint8"), name)
    return ChunkedFloatArray(_Dequantized(blocks, shape, kind, block))


def quantized_storage(array: BaseFloatArray) -> tuple[str, int] | None:
    """Return the type, such as "Q4_K", and the bytes in the file of a quantized GGUF tensor.

    Returns None for any other array.
    """
    source = array._fa_source
    return source.storage() if isinstance(source, _Dequantized) else None


def _checked_slice(file: RandomAccessFile, name: str, offset: int, size: int) -> FileSlice:
    if size and offset + size > file.size:
        raise truncated(file, quoted(name), offset + size)
    return FileSlice(file, offset, size)


def _package() -> Any:
    return require_extra("gguf", "gguf", "Reading quantized GGUF tensors")


@cache
def _block_size(kind: int) -> tuple[int, int] | None:
    """Return the values and bytes per block of a quantized type, or None if it is unsupported."""
    try:
        count, nbytes = _package().GGML_QUANT_SIZES[kind]
        _dequantize(np.zeros(nbytes, np.uint8), kind)
    except (KeyError, NotImplementedError):
        return None
    return count, nbytes


def _dequantize(blocks: NDArray, kind: int) -> NDArray:
    gguf = _package()
    with np.errstate(all="ignore"):  # a file may validly contain an infinite scale
        # Pass one row, since the package works through rows 16 at a time, however short they are.
        values: NDArray = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType(kind))
    return values


class _Dequantized(Source):
    """A float32 source that dequantizes only the GGUF blocks that each read overlaps."""

    def __init__(self, blocks: Source, shape: Shape, kind: int, block: tuple[int, int]) -> None:
        super().__init__(shape, as_dtype("float32"), [blocks], is_stored=True)
        self._blocks, self._kind, self._block = blocks, kind, block

    def storage(self) -> tuple[str, int]:
        return _package().GGMLQuantizationType(self._kind).name, self._blocks.nbytes

    def read(self, region: Region) -> ReadGenerator:
        (count, nbytes), (*rows, columns) = self._block, region
        first, last = columns.start // count, -(-columns.stop // count)
        stored = yield self._blocks, (*rows, slice(first * nbytes, last * nbytes))
        blocks = stored.reshape(-1, nbytes)
        values, step = np.empty((len(blocks), count), self.dtype), BLOCK_SIZE // count
        for i in range(0, len(blocks), step):  # limits the package's large temporaries
            values[i : i + step] = _dequantize(blocks[i : i + step], self._kind).reshape(-1, count)
        values = values.reshape(*region_shape(region)[:-1], -1)
        return values[..., columns.start - first * count : columns.stop - first * count]
