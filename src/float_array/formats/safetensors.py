"""The safetensors format: 8 bytes of length, a JSON header, then the tensors with no gaps."""

import json
import re
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.chunked import ChunkedFloatArray
from float_array.base.dtypes import DTYPES, Shape, as_dtype
from float_array.errors import DTypeError, FormatError
from float_array.formats.flat_writer import FlatWriter
from float_array.formats.packed import PackedArray, is_packed, stored_source
from float_array.formats.validation import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    checked_shape,
    corrupt,
    is_count,
    over_limit,
    truncated,
)
from float_array.kernels.memory import ALIGNMENT
from float_array.sources.file import FileTensor
from float_array.storage.file import RandomAccessFile
from float_array.weights.weight_map import WeightMap

# The dtype name and the bits per value for each dtype code in a header.
CODES = {row.safetensors: (name, row.bits) for name, row in DTYPES.items() if row.safetensors}
_METADATA = "__metadata__"


class _Entry(NamedTuple):
    begin: int
    end: int
    name: str
    code: str
    shape: Shape


def read(file: RandomAccessFile) -> WeightMap:
    """Return the tensors of a safetensors file as lazy arrays, reading only the header.

    The names are sorted with their numbers in numeric order, so "h.2" comes before "h.10".
    """
    header, start = _read_header(file)
    metadata = header.pop(_METADATA, None)
    metadata = None if metadata is None else checked_metadata(file, metadata)
    if len(header) > MAX_TENSORS:
        raise over_limit(file, "tensors", MAX_TENSORS)
    entries = [_entry(file, name, fields) for name, fields in header.items()]
    _check_coverage(file, entries, start)
    entries.sort(key=lambda entry: natural_order(entry.name))
    return WeightMap({entry.name: _tensor(file, entry, start) for entry in entries}, metadata)


def _read_header(file: RandomAccessFile) -> tuple[dict[str, Any], int]:
    """Return the parsed header, and the offset where the tensor data starts."""
    if file.size < 8:
        raise truncated(file, "the length of its header", 8)
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        cause = f"its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}"
        raise corrupt(file, cause)
    if 8 + length > file.size:
        raise truncated(file, "its header", 8 + length)
    try:
        header = json.loads(file.read(8, length).decode(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise corrupt(file, f"its header is not valid JSON ({error})") from None
    if not isinstance(header, dict):
        raise corrupt(file, "its header is not a JSON object")
    return header, 8 + length


def checked_metadata(file: RandomAccessFile, metadata: object) -> dict[str, str]:
    """Return the `metadata` from a header. Raise FormatError unless it is a dict of strings."""
    if not (isinstance(metadata, dict) and all(isinstance(x, str) for x in metadata.values())):
        raise corrupt(file, "its metadata is not a map of strings to strings")
    return metadata


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from JSON pairs. Raise ValueError if a key has two different values."""
    found = dict(pairs)
    if len(found) != len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise ValueError(f"{quoted(key)} appears twice")
    return found


def _entry(file: RandomAccessFile, name: str, fields: Any) -> _Entry:
    try:
        code, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        known = code in CODES
    except (TypeError, KeyError, ValueError):
        raise corrupt(file, f"{quoted(name)} lacks a dtype, a shape or two offsets") from None
    if not known:
        raise corrupt(file, f"{quoted(name)} has the unknown dtype {quoted(code)}")
    if not (is_count(begin) and is_count(end)):
        raise corrupt(file, f"the offsets of {quoted(name)} are not whole numbers")
    sizes = checked_shape(file, name, shape)
    bits = prod(sizes) * CODES[code][1]
    if bits != 8 * (end - begin):
        raise corrupt(
            file,
            f"{quoted(name)} is {code} of shape {sizes}, which takes {bits / 8:.15g} bytes, "
            f"but its offsets span {end - begin}",
        )
    return _Entry(begin, end, name, code, sizes)


def _check_coverage(file: RandomAccessFile, entries: list[_Entry], start: int) -> None:
    """Raise FormatError unless the tensors fill the file's data exactly, without any overlap."""
    position, previous = 0, ""
    for begin, end, name, _, _ in sorted(entries):
        if begin < position:
            raise corrupt(file, f"{quoted(name)} overlaps {quoted(previous)}")
        if begin > position:
            cause = f"there is a hole of {begin - position} bytes before {quoted(name)}"
            raise corrupt(file, cause)
        if start + end > file.size:
            raise truncated(file, quoted(name), start + end)
        position, previous = end, name
    if start + position < file.size:
        raise corrupt(file, f"{file.size - start - position} trailing bytes belong to no tensor")


def _tensor(file: RandomAccessFile, entry: _Entry, start: int) -> BaseFloatArray:
    begin, end, name, code, shape = entry
    dtype, bits = CODES[code]
    if bits >= 8:
        return ChunkedFloatArray(FileTensor(file, start + begin, shape, as_dtype(dtype), name))
    packed = FileTensor(file, start + begin, (end - begin,), as_dtype("uint8"), name)
    return PackedArray(ChunkedFloatArray(packed), shape, as_dtype(dtype), name)


def natural_order(name: str) -> tuple[list[Any], str]:
    """Return a sort key that puts "h.2" before "h.10", so that layers are listed in order."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part), part) if i % 2 else part for i, part in enumerate(parts)], name


def plan(arrays: Mapping[str, BaseFloatArray], metadata: Mapping[str, str]) -> FlatWriter:
    """Return a writer for a safetensors file of `arrays`, with every tensor's offset decided.

    No values are read yet. The file's bytes do not depend on the order of `arrays`.
    """
    if len(arrays) > MAX_TENSORS:
        raise FormatError(f"One file holds at most {MAX_TENSORS:,} tensors. Use max_shard_size.")
    names = sorted(arrays, key=natural_order)
    sizes = {name: arrays[name].nbytes for name in names}
    # The format allows no padding. So tensors whose size is a multiple of a larger power of two
    # come first, which aligns every tensor to its item size, and nearly all to a cache line.
    offsets, end = {}, 0
    for name in sorted(names, key=lambda n: -min(sizes[n] & -sizes[n] or ALIGNMENT, ALIGNMENT)):
        offsets[name] = (end, end := end + sizes[name])
    header: dict[str, Any] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    for name in names:
        code, shape = code_of(name, arrays[name]), arrays[name].shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets[name]}
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        near = quoted(error.object[max(0, error.start - 30) : error.end + 30])
        raise FormatError(f"A name or some metadata is not valid Unicode, near {near}.") from None
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise FormatError(
            f"The header would take {len(text)} bytes, and safetensors allows {MAX_HEADER_BYTES}. "
            "Save with max_shard_size, or with less metadata."
        )
    start = 8 + len(text)
    tensors = [(name, _stored_array(arrays[name]), start + at) for name, (at, _) in offsets.items()]
    return FlatWriter(len(text).to_bytes(8, "little") + text, tensors, start + end)


def _stored_array(array: BaseFloatArray) -> BaseFloatArray:
    return wrap(stored_source(array)) if is_packed(array) else array


def code_of(name: str, array: BaseFloatArray) -> str:
    """Return the safetensors dtype code of a tensor. Raise if the format cannot hold the tensor."""
    if name == _METADATA:
        raise FormatError(f'safetensors reserves the name "{_METADATA}". Rename that tensor.')
    row = DTYPES.get(as_dtype(array.dtype).name)
    if row is None or row.safetensors is None or (row.bits < 8 and not is_packed(array)):
        raise DTypeError(
            f"{quoted(name)} has dtype {array.dtype}, which safetensors cannot hold value for "
            "value. Convert it, or view it as bytes."
        )
    return row.safetensors
