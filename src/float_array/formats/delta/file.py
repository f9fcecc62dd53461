"""A version of a channel, stored as the bits that changed since the one before.

docs/channel.md defines the format.
"""

import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from float_array._runtime.messages import printable, quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype
from float_array.errors import DTypeError, FormatError
from float_array.formats.delta import blocks
from float_array.formats.delta.blocks import BLOCK_VALUES, ROW, Patch, Patched, other_base
from float_array.formats.packed import PackedArray, stored_source
from float_array.formats.safetensors import CODES, code_of, natural_order, unique_keys
from float_array.formats.validation import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    checked_shape,
    corrupt,
    is_count,
    most_unpacked,
    over_limit,
    truncated,
)
from float_array.sources.base import Source
from float_array.sources.view_ops import RESHAPE
from float_array.sources.views import apply_view
from float_array.storage.file import RandomAccessFile
from float_array.storage.store import Location
from float_array.storage.writable import FileWriter, Parts, ProgressCallback
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap

DELTA = "model.delta"
MAX_CHAIN = 100  # deltas between a full version and this one

_MARK, _VERSION = b"FA-DELTA", 1
# The mark, the version, the checksum of the header and the table, and the length of each.
_START = struct.Struct("<8sIIII")


def _most_header(stored: int) -> int:
    return min(MAX_HEADER_BYTES, 1100 * stored + (1 << 20))


class TensorInfo(NamedTuple):
    """A tensor's dtype, as safetensors names it, and shape. It is worked on as flat values."""

    code: str
    shape: Shape

    @classmethod
    def of(cls, name: str, array: BaseFloatArray) -> "TensorInfo":
        return cls(code_of(name, array), array.shape)

    @property
    def flat(self) -> tuple[int, DType]:
        """Their number and dtype. Those narrower than a byte count as bytes."""
        dtype, bits = CODES[self.code]
        if bits < 8:
            return prod(self.shape) * bits // 8, as_dtype("uint8")
        return prod(self.shape), as_dtype(dtype)

    def array(self, name: str, flat: Source) -> BaseFloatArray:
        dtype, bits = CODES[self.code]
        if bits < 8:
            return PackedArray(wrap(flat), self.shape, as_dtype(dtype), name)
        return wrap(apply_view(flat, RESHAPE, self.shape))


def flattened(array: BaseFloatArray) -> Source:
    source = stored_source(array)
    return apply_view(source, RESHAPE, (prod(source.shape),))


class BaseTensor(NamedTuple):
    """A tensor, as the next delta needs to know it. Tied names have the same one."""

    kind: TensorInfo
    source: Source  # flat
    checksums: NDArray | None = None  # of its blocks, if a delta has said them


BaseTensors = dict[str, BaseTensor]


def base_tensors_of(weights: WeightMap) -> BaseTensors:
    return map_distinct(lambda name, x: BaseTensor(TensorInfo.of(name, x), flattened(x)), weights)


def weights_of(strata: BaseTensors, metadata: Mapping[str, str]) -> WeightMap:
    arrays = {id(x): x.kind.array(name, x.source) for name, x in reversed(strata.items())}
    return WeightMap(
        {n: arrays[id(strata[n])] for n in sorted(strata, key=natural_order)}, metadata
    )


class Delta:
    """A file whose header has been read and checked."""

    def __init__(self, file: RandomAccessFile) -> None:
        self.file = file
        header, rows, start = _read_header(file)
        chain, metadata, tensors = map(header.get, ("chain", "metadata", "tensors"))
        if not (isinstance(chain, list) and chain and all(map(is_count, chain))):
            raise corrupt(file, "it does not name its base")
        if len(chain) > MAX_CHAIN:
            raise over_limit(file, "deltas in a row", MAX_CHAIN)
        if any(a >= b for a, b in pairwise(chain)):
            raise corrupt(file, "the versions beneath it do not rise")
        if not (isinstance(metadata, dict) and all(isinstance(x, str) for x in metadata.values())):
            raise corrupt(file, "its metadata is not a map of strings to strings")
        if not isinstance(tensors, dict):
            raise corrupt(file, "it lists no tensors")
        if len(tensors) > MAX_TENSORS:
            raise over_limit(file, "tensors", MAX_TENSORS)
        self.chain: list[int] = chain  # the full version, and each delta up to its base
        self.metadata: dict[str, str] = metadata
        self._ties = {name: first for name, first in tensors.items() if isinstance(first, str)}
        self._tensors: dict[str, tuple[TensorInfo, bool, Patch]] = {}
        self._read_tensors(tensors, rows, start)

    def _read_tensors(self, tensors: dict[str, Any], rows: NDArray, start: int) -> None:
        file, row, new_bytes = self.file, 0, 0
        starts = start + np.concatenate([[0], np.cumsum(rows["length"], dtype=np.int64)])
        if starts[-1] > file.size:
            raise truncated(file, "its last change", starts[-1])
        if starts[-1] < file.size:
            raise corrupt(file, f"{file.size - starts[-1]} trailing bytes belong to no tensor")
        if (rows["count"] > BLOCK_VALUES).any():
            raise corrupt(file, "a block has more changes than values")
        for name, fields in tensors.items():
            if name not in self._ties:
                kind, is_new = _entry(file, name, fields)
                size, dtype = kind.flat
                own = slice(row, row := row - (-size // BLOCK_VALUES))
                self._tensors[name] = kind, is_new, Patch(file, name, rows[own], starts[own])
                new_bytes += is_new * size * dtype.itemsize
        if row != len(rows):
            raise corrupt(file, f"its tensors have {row} blocks, and its table {len(rows)}")
        if new_bytes > (limit := most_unpacked(file.size)):
            raise over_limit(file, f"bytes of new tensors for a file of {file.size:,}", limit)
        for name, first in self._ties.items():
            if first not in self._tensors:
                raise corrupt(file, f"{quoted(name)} is tied to {quoted(first)}, which it lacks")

    def applied_to(self, base: BaseTensors) -> BaseTensors:
        """Reads nothing. Raises FormatError if what is known of the base does not fit."""
        strata = {}
        for name, (kind, is_new, patch) in self._tensors.items():
            root, earlier, old = None, tuple[Patch, ...](), None if is_new else base.get(name)
            if old is not None and old.kind == kind:
                root = old.source
                if old.checksums is not None:
                    if not np.array_equal(old.checksums, patch.rows["old"]):
                        raise other_base(self.file, name)
                    if not patch.rows["count"].any() and (old.checksums == patch.rows["new"]).all():
                        strata[name] = old._replace()  # a new one, since it may no longer be tied
                        continue
                if isinstance(root, Patched):
                    earlier, root = root.patches, root.root
            elif not is_new:
                raise other_base(self.file, name)
            source = Patched(root, (*earlier, patch), *kind.flat)
            strata[name] = BaseTensor(kind, source, patch.rows["new"])
        return strata | {name: strata[first] for name, first in self._ties.items()}


def read(
    file: RandomAccessFile,
    place: Location,
    load_full: Callable[[Location], WeightMap],
    open_delta: Callable[[Location], RandomAccessFile],
) -> WeightMap:
    """The whole weights of the delta at `place`, lazily. Reads the headers of all its chain."""
    top, store = Delta(file), place.store
    channel = Location(store, os.path.dirname(store.real(os.path.dirname(place.path) or ".")))
    needed = channel.child(str(top.chain[0]))
    try:
        strata = base_tensors_of(load_full(needed))
        for number in top.chain[1:]:
            needed = channel.child(f"{number}/{DELTA}")
            strata = Delta(open_delta(channel.child(str(number)))).applied_to(strata)
    except (FileNotFoundError, NotADirectoryError):
        raise missing_file(needed.path) from None
    except DTypeError as error:
        raise FormatError(f"{printable(needed.path)} is no base of a delta. {error}") from None
    return weights_of(top.applied_to(strata), top.metadata)


def missing_file(path: str) -> FormatError:
    return FormatError(
        f"{printable(path)} is missing, and a version of its channel needs it. Copy the channel's "
        "whole folder, or take a later, full version."
    )


def _read_header(file: RandomAccessFile) -> tuple[dict[str, Any], NDArray, int]:
    if file.size < _START.size:
        raise truncated(file, "its start", _START.size)
    mark, version, checksum, header_bytes, table_bytes = _START.unpack(file.read(0, _START.size))
    if mark != _MARK:
        raise corrupt(file, "it does not start as a delta does")
    if version != _VERSION:
        raise FormatError(
            f"{file.name} is a delta of format {version}, and only {_VERSION} is read here. "
            "If it is not damaged, upgrade float-array."
        )
    if (end := _START.size + header_bytes + table_bytes) > file.size:
        raise truncated(file, "its header", end)
    if header_bytes + table_bytes > MAX_HEADER_BYTES:
        raise over_limit(file, "bytes of header", MAX_HEADER_BYTES)
    both = file.read(_START.size, header_bytes + table_bytes)
    if zlib.crc32(both) != checksum or table_bytes % ROW.itemsize:
        raise corrupt(file, "its header does not match its checksum")
    try:
        text = blocks.decompressed(both[:header_bytes], _most_header(header_bytes))
        header = json.loads(text.decode(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise corrupt(file, f"its header is not compressed JSON ({error})") from None
    if not isinstance(header, dict):
        raise corrupt(file, "its header is not a JSON object")
    return header, np.frombuffer(both[header_bytes:], ROW), end


def _entry(file: RandomAccessFile, name: str, fields: Any) -> tuple[TensorInfo, bool]:
    try:
        code, shape = fields["dtype"], fields["shape"]
        _, bits = CODES[code]
    except (TypeError, KeyError):
        raise corrupt(file, f"{quoted(name)} lacks a shape or a known dtype") from None
    kind = TensorInfo(code, checked_shape(file, name, shape))
    if prod(kind.shape) * bits % 8:
        raise corrupt(file, f"{quoted(name)} does not end at a whole byte")
    return kind, fields.get("new") is True


class Changed(NamedTuple):
    """What goes into a delta for one tensor."""

    kind: TensorInfo
    is_new: bool  # so its base is zeros
    rows: NDArray
    frames: list[bytes]


class DeltaFile(FileWriter):
    def __init__(
        self,
        chain: Iterable[int],
        tensors: Mapping[str, Changed | str],  # a string is the name that this one is tied to
        metadata: Mapping[str, str],
    ) -> None:
        changed = [x for x in tensors.values() if isinstance(x, Changed)]
        entries = {name: x if isinstance(x, str) else _fields(x) for name, x in tensors.items()}
        header = {"chain": list(chain), "metadata": dict(metadata), "tensors": entries}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        packed, table = blocks.compressed(text), b"".join(x.rows.tobytes() for x in changed)
        start = _START.pack(_MARK, _VERSION, zlib.crc32(packed + table), len(packed), len(table))
        self._parts = [start, packed, table, *(frame for x in changed for frame in x.frames)]
        self.size = sum(map(len, self._parts))
        self._lengths = [
            (name, sum(map(len, x.frames))) for name, x in tensors.items() if isinstance(x, Changed)
        ]
        new = [x.kind.flat for x in changed if x.is_new]
        self.is_within_limits = (
            len(text) <= _most_header(len(packed))
            and len(packed) + len(table) <= MAX_HEADER_BYTES
            and sum(size * dtype.itemsize for size, dtype in new) <= most_unpacked(self.size)
        )

    def parts(self) -> Parts:
        header = sum(map(len, self._parts[:3]))
        return [("", header), *self._lengths]

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        for part in self._parts:
            stream.write(part)


def _fields(tensor: Changed) -> dict[str, Any]:
    fields = {"dtype": tensor.kind.code, "shape": tensor.kind.shape}
    return fields | {"new": True} if tensor.is_new else fields
