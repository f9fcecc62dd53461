"""The delta format, which stores a channel's version as its changes from the previous version.

Each tensor is split into blocks, and the changes to each block are one zstd frame. `Patched`
applies those changes lazily, as blocks are read. docs/channel.md defines the format.
"""

import json
import os
import struct
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from float_array._runtime.messages import printable, quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype
from float_array.base.regions import Region, full_region
from float_array.errors import DTypeError, FormatError
from float_array.formats.packed import PackedArray, stored_source
from float_array.formats.safetensors import (
    CODES,
    checked_metadata,
    code_of,
    natural_order,
    unique_keys,
)
from float_array.formats.validation import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    checked_shape,
    corrupt,
    is_count,
    max_tensor_bytes,
    over_limit,
    truncated,
)
from float_array.kernels.xor_delta import Changes, apply_changes
from float_array.sources.base import Source, read_region
from float_array.sources.file import FileTensor
from float_array.sources.view_ops import RESHAPE
from float_array.sources.views import apply_view
from float_array.storage.file import RandomAccessFile
from float_array.storage.store import Location
from float_array.storage.writable import FileWriter, Parts, ProgressCallback
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_VALUES = 1 << 20  # the values in one block. The file format fixes this number

# A row of the block table: how many values of the block changed, the compressed length of those
# changes, and the block's checksum before and after.
ROW = np.dtype([("count", "<u4"), ("length", "<u4"), ("old", "<u4"), ("new", "<u4")])

# The byte planes have almost no repeats, so the gain comes from Huffman coding. A higher level
# would only spend more time searching for matches.
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
    zstd.CompressionParameter.window_log: 17,
}


def blocks_of(size: int) -> list[slice]:
    """Return the slice of each block of a flat tensor with `size` values."""
    return [slice(at, min(at + BLOCK_VALUES, size)) for at in range(0, size, BLOCK_VALUES)]


def checksum(block: NDArray) -> int:
    return zlib.crc32(block.view(np.uint8).data)


def compressed(*parts: bytes) -> bytes:
    """Compress `parts` into one zstd frame, with a separate Huffman table for each part."""
    compressor = zstd.ZstdCompressor(options=_OPTIONS)
    chunks = [compressor.compress(part, compressor.FLUSH_BLOCK) for part in parts]
    return b"".join([*chunks, compressor.flush()])


def decompressed(frame: bytes | bytearray, limit: int) -> bytes:
    """Decompress exactly one zstd frame. Raise ValueError if it is invalid or exceeds `limit`."""
    decompressor = zstd.ZstdDecompressor()
    try:
        content = decompressor.decompress(frame, limit + 1)
    except zstd.ZstdError as error:
        raise ValueError(error) from None
    if len(content) > limit:
        raise ValueError(f"it unpacks to more than {limit:,} bytes")
    if not decompressor.eof or decompressor.unused_data:
        raise ValueError("it does not end where it should")
    return content


def encoded(changes: Changes) -> bytes:
    """Encode the changes to one block as a zstd frame, or as no bytes if nothing changed.

    The frame holds the gaps between the changed positions, and then the XOR of the old and new
    values. Both are stored as byte planes: all first bytes, then all second bytes, and so on.
    """
    gaps = np.diff(changes.indices, prepend=np.uint32(0)).astype("<u4", copy=False)
    planes = [*gaps.view(np.uint8).reshape(-1, 4).T, *changes.flips.T]
    return compressed(*[plane.tobytes() for plane in planes]) if gaps.size else b""


def _decoded(frame: bytearray, count: int, itemsize: int) -> Changes:
    content = np.frombuffer(decompressed(frame, count * (4 + itemsize)), np.uint8)
    planes = content.reshape(4 + itemsize, count)
    gaps, flips = (np.stack(list(part), axis=1) for part in (planes[:4], planes[4:]))
    return Changes(np.cumsum(gaps.view("<u4")[:, 0], dtype=np.uint32), flips)


class Patch(NamedTuple):
    """The changes that one delta file makes to one tensor."""

    file: RandomAccessFile
    name: str
    rows: NDArray  # of ROW
    starts: NDArray  # the file offset of each block's changes

    def frames(self, first: int, last: int) -> Source:
        """Return a source of the compressed changes to a tensor's blocks `first` through `last`."""
        start = int(self.starts[first])
        size = int(self.starts[last]) + int(self.rows["length"][last]) - start
        return FileTensor(self.file, start, (size,), np.dtype(np.uint8), self.name)

    def apply(self, number: int, block: NDArray) -> None:
        """Apply this delta's changes to `block`, the old values of the tensor's block `number`."""
        count, length, _, _ = self.rows[number].item()
        if count:
            frame = bytearray(length)
            self.file.read_into(int(self.starts[number]), memoryview(frame), self.name)
            try:
                apply_changes(block, _decoded(frame, count, block.itemsize))
            except ValueError as error:
                cause = f"the changes to {quoted(self.name)} cannot be read ({error})"
                raise corrupt(self.file, cause) from None


def wrong_base(file: RandomAccessFile, name: str) -> FormatError:
    """Return the error for a delta `file` that is applied to the wrong values of tensor `name`."""
    return FormatError(
        f"{file.name} was made from other values of {quoted(name)} than its base has: the base is "
        "damaged, or is of another run. Copy it again, or take a later, full version."
    )


class _LastBlock(threading.local):
    """A per-thread cache of the last block of a tensor that was rebuilt from delta files.

    Without it, reading a tensor row by row would rebuild the same block for every row.
    """

    key: tuple[object, int] | None = None
    block: NDArray


_last_block = _LastBlock()


class Patched(Source):
    """A lazy, flattened tensor that is rebuilt from an earlier version and a series of deltas.

    `root` has the earlier values, or is None for zeros. `patches` are the changes from each delta
    file, oldest first. Every block that is read is verified against the last delta's checksum.
    """

    def __init__(
        self, root: Source | None, patches: tuple[Patch, ...], size: int, dtype: DType
    ) -> None:
        super().__init__((size,), dtype, [] if root is None else [root])
        self.root, self.patches = root, patches
        self._token = object()
        self.hints = self.hints._replace(
            preferred_size=4 * BLOCK_VALUES,  # a read that ends inside a block decodes all of it
            is_stored=True,
            is_remote=self.hints.is_remote or any(patch.file.is_remote for patch in patches),
        )

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        first, last = region[0].start // BLOCK_VALUES, (region[0].stop - 1) // BLOCK_VALUES
        if self.root is not None:
            stop = min((last + 1) * BLOCK_VALUES, self.shape[0])
            yield self.root, (slice(first * BLOCK_VALUES, stop),)
        for patch in self.patches:
            frames = patch.frames(first, last)
            yield frames, full_region(frames.shape)

    def pickles_by_reference(self) -> bool:
        return False

    def read(self, region: Region) -> NDArray:
        out = np.empty(region[0].stop - region[0].start, self.dtype)
        self.read_into(region, out)
        return out

    def read_into(self, region: Region, out: NDArray) -> None:
        start, stop = region[0].start, region[0].stop
        for number in range(start // BLOCK_VALUES, -(-stop // BLOCK_VALUES)):
            first = number * BLOCK_VALUES
            last = min(first + BLOCK_VALUES, self.shape[0])
            part = out[max(first - start, 0) : last - start]
            if part.size == last - first and part.flags.c_contiguous:
                self._rebuild(number, part)
                continue
            if _last_block.key != (self._token, number):
                block = np.empty(last - first, self.dtype)
                self._rebuild(number, block)
                _last_block.key, _last_block.block = (self._token, number), block
            part[...] = _last_block.block[max(start - first, 0) : stop - first]

    def _rebuild(self, number: int, block: NDArray, check_each: bool = False) -> None:
        """Fill `block` with the tensor's block `number`, by applying each delta to the base values.

        If the result fails its checksum, the work is repeated with `check_each`, which verifies the
        block after every delta, so that the error names the corrupt file.
        """
        first = number * BLOCK_VALUES
        if self.root is None:
            block.view(np.uint8)[...] = 0
        else:
            block[...] = read_region(self.root, (slice(first, first + block.size),))
        for patch in self.patches:
            if check_each and checksum(block) != patch.rows[number]["old"]:
                raise wrong_base(patch.file, patch.name)
            patch.apply(number, block)
            if check_each and checksum(block) != patch.rows[number]["new"]:
                raise corrupt(patch.file, f"its changes do not give {quoted(patch.name)}")
        if not check_each and checksum(block) != self.patches[-1].rows[number]["new"]:
            self._rebuild(number, block, check_each=True)


DELTA = "model.delta"
MAX_CHAIN = 100  # the most deltas in a row that may follow a full version

_MAGIC, _VERSION = b"FA-DELTA", 1
# The magic bytes, the format version, one checksum of the header and table, and their two lengths.
_PREAMBLE = struct.Struct("<8sIIII")


def _max_header_bytes(stored: int) -> int:
    """Return the most bytes that a compressed header of `stored` bytes may expand to."""
    return min(MAX_HEADER_BYTES, 1100 * stored + (1 << 20))


class TensorInfo(NamedTuple):
    """A tensor's safetensors dtype code and its shape, as listed in a delta file's header."""

    code: str
    shape: Shape

    @classmethod
    def of(cls, name: str, array: BaseFloatArray) -> "TensorInfo":
        return cls(code_of(name, array), array.shape)

    @property
    def flat(self) -> tuple[int, DType]:
        """The number of elements and the dtype of the tensor, as a delta file flattens it.

        A dtype of less than 8 bits, such as float4, is counted and treated as uint8 bytes.
        """
        dtype, bits = CODES[self.code]
        if bits < 8:
            return prod(self.shape) * bits // 8, as_dtype("uint8")
        return prod(self.shape), as_dtype(dtype)

    def array(self, name: str, flat: Source) -> BaseFloatArray:
        """Return the array with this shape and dtype whose flattened values are `flat`."""
        dtype, bits = CODES[self.code]
        if bits < 8:
            return PackedArray(wrap(flat), self.shape, as_dtype(dtype), name)
        return wrap(apply_view(flat, RESHAPE, self.shape))


def flattened(array: BaseFloatArray) -> Source:
    """Return a one-dimensional source of the values of `array`.

    For a dtype of less than 8 bits, such as float4, the source has the stored bytes instead.
    """
    source = stored_source(array)
    return apply_view(source, RESHAPE, (prod(source.shape),))


class BaseTensor(NamedTuple):
    """A flattened tensor of one version of the weights, to which a delta file can be applied.

    Tied weights share one instance.
    """

    info: TensorInfo
    source: Source  # flat
    checksums: NDArray | None = None  # of its blocks, if a delta has listed them


BaseTensors = dict[str, BaseTensor]


def base_tensors_of(weights: WeightMap) -> BaseTensors:
    """Flatten each tensor of a weight map, so that a delta can be applied. No values are read."""
    return map_distinct(lambda name, x: BaseTensor(TensorInfo.of(name, x), flattened(x)), weights)


def weights_of(tensors: BaseTensors, metadata: Mapping[str, str]) -> WeightMap:
    """Return a weight map of flattened `tensors`, with their shapes restored. No values are read.

    Tied weights stay tied.
    """
    arrays = {id(x): x.info.array(name, x.source) for name, x in reversed(tensors.items())}
    names = sorted(tensors, key=natural_order)
    return WeightMap({name: arrays[id(tensors[name])] for name in names}, metadata)


class Delta:
    """An open delta file, which holds the changes from one version of the weights to the next.

    The constructor reads and validates the file's header.
    """

    def __init__(self, file: RandomAccessFile) -> None:
        self.file = file
        header, rows, start = _read_header(file)
        chain, metadata, tensors = map(header.get, ("chain", "metadata", "tensors"))
        if not (isinstance(chain, list) and chain and all(map(is_count, chain))):
            raise corrupt(file, "it does not name its base")
        if len(chain) > MAX_CHAIN:
            raise over_limit(file, "deltas in a row", MAX_CHAIN)
        if any(a >= b for a, b in pairwise(chain)):
            raise corrupt(file, "its base versions are not in increasing order")
        self.metadata = checked_metadata(file, metadata)
        if not isinstance(tensors, dict):
            raise corrupt(file, "it lists no tensors")
        if len(tensors) > MAX_TENSORS:
            raise over_limit(file, "tensors", MAX_TENSORS)
        self.chain: list[int] = chain  # the numbers of the full version and of each earlier delta
        self._ties = {name: first for name, first in tensors.items() if isinstance(first, str)}
        self._tensors: dict[str, tuple[TensorInfo, bool, Patch]] = {}
        self._read_tensors(tensors, rows, start)

    def _read_tensors(self, tensors: dict[str, Any], rows: NDArray, start: int) -> None:
        """Validate a delta file's list of tensors, and record where each tensor's changes are.

        `rows` is the file's table with one row per block, and `start` the offset of the first
        change.
        """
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
                info, is_new = _entry(file, name, fields)
                size, dtype = info.flat
                own = slice(row, row := row - (-size // BLOCK_VALUES))
                self._tensors[name] = info, is_new, Patch(file, name, rows[own], starts[own])
                new_bytes += is_new * size * dtype.itemsize
        if row != len(rows):
            raise corrupt(file, f"its tensors have {row} blocks, and its table {len(rows)}")
        if new_bytes > (limit := max_tensor_bytes(file.size)):
            raise over_limit(file, f"bytes of new tensors for a file of {file.size:,}", limit)
        for name, first in self._ties.items():
            if first not in self._tensors:
                raise corrupt(file, f"{quoted(name)} is tied to {quoted(first)}, which it lacks")

    def applied_to(self, base: BaseTensors) -> BaseTensors:
        """Return the tensors that result from applying this delta to `base`, lazily.

        No values are read. Raises FormatError if the base's shapes, dtypes or known checksums
        differ from those that the delta was made from.
        """
        tensors = {}
        for name, (info, is_new, patch) in self._tensors.items():
            root, earlier, old = None, tuple[Patch, ...](), None if is_new else base.get(name)
            if old is not None and old.info == info:
                root = old.source
                if old.checksums is not None:
                    if not np.array_equal(old.checksums, patch.rows["old"]):
                        raise wrong_base(self.file, name)
                    if not patch.rows["count"].any() and (old.checksums == patch.rows["new"]).all():
                        tensors[name] = old._replace()  # a new object, since a tie may have ended
                        continue
                if isinstance(root, Patched):
                    earlier, root = root.patches, root.root
            elif not is_new:
                raise wrong_base(self.file, name)
            source = Patched(root, (*earlier, patch), *info.flat)
            tensors[name] = BaseTensor(info, source, patch.rows["new"])
        return tensors | {name: tensors[first] for name, first in self._ties.items()}


def read(
    file: RandomAccessFile,
    location: Location,
    load_full: Callable[[Location], WeightMap],
    open_delta: Callable[[Location], RandomAccessFile],
) -> WeightMap:
    """Return the complete weights of a channel's version that is stored as a delta file.

    The arrays are lazy. This reads only headers: those of the earlier version that is stored in
    full, which `load_full` opens, and of each delta since then, which `open_delta` opens.
    """
    top, store = Delta(file), location.store
    channel = Location(store, os.path.dirname(store.real(os.path.dirname(location.path) or ".")))
    needed = channel.child(str(top.chain[0]))
    try:
        tensors = base_tensors_of(load_full(needed))
        for number in top.chain[1:]:
            needed = channel.child(f"{number}/{DELTA}")
            tensors = Delta(open_delta(channel.child(str(number)))).applied_to(tensors)
    except (FileNotFoundError, NotADirectoryError):
        raise missing_file_error(needed.path) from None
    except DTypeError as error:
        raise FormatError(f"{printable(needed.path)} cannot be a delta's base. {error}") from None
    return weights_of(top.applied_to(tensors), top.metadata)


def missing_file_error(path: str) -> FormatError:
    """Return the error for a missing file that a version of a channel depends on."""
    return FormatError(
        f"{printable(path)} is missing, and a version of its channel needs it. Copy the channel's "
        "whole folder, or take a later, full version."
    )


def _read_header(file: RandomAccessFile) -> tuple[dict[str, Any], NDArray, int]:
    """Return a delta file's JSON header, its table of blocks, and the offset of its changes."""
    if file.size < _PREAMBLE.size:
        raise truncated(file, "its start", _PREAMBLE.size)
    magic, version, crc, header_bytes, table_bytes = _PREAMBLE.unpack(file.read(0, _PREAMBLE.size))
    if magic != _MAGIC:
        raise corrupt(file, "it does not start as a delta does")
    if version != _VERSION:
        raise FormatError(
            f"{file.name} is a delta of format {version}, and only {_VERSION} is read here. "
            "If it is not damaged, upgrade float-array."
        )
    if (end := _PREAMBLE.size + header_bytes + table_bytes) > file.size:
        raise truncated(file, "its header", end)
    if header_bytes + table_bytes > MAX_HEADER_BYTES:
        raise over_limit(file, "bytes of header", MAX_HEADER_BYTES)
    both = file.read(_PREAMBLE.size, header_bytes + table_bytes)
    if zlib.crc32(both) != crc or table_bytes % ROW.itemsize:
        raise corrupt(file, "its header does not match its checksum")
    try:
        text = decompressed(both[:header_bytes], _max_header_bytes(header_bytes))
        header = json.loads(text.decode(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise corrupt(file, f"its header is not compressed JSON ({error})") from None
    if not isinstance(header, dict):
        raise corrupt(file, "its header is not a JSON object")
    return header, np.frombuffer(both[header_bytes:], ROW), end


def _entry(file: RandomAccessFile, name: str, fields: Any) -> tuple[TensorInfo, bool]:
    """Parse a tensor's entry in the header of a delta file.

    Returns the tensor's dtype and shape, and whether its changes apply to zeros because the
    previous version has no such tensor.
    """
    try:
        code, shape = fields["dtype"], fields["shape"]
        _, bits = CODES[code]
    except (TypeError, KeyError):
        raise corrupt(file, f"{quoted(name)} lacks a shape or a known dtype") from None
    info = TensorInfo(code, checked_shape(file, name, shape))
    if prod(info.shape) * bits % 8:
        raise corrupt(file, f"{quoted(name)} does not end at a whole byte")
    return info, fields.get("new") is True


class TensorChanges(NamedTuple):
    """The compressed changes to one tensor, ready to be written to a delta file.

    For each block of the tensor, `rows` has its sizes and checksums, and `frames` its zstd data.
    """

    info: TensorInfo
    is_new: bool  # if so, the changes apply to zeros
    rows: NDArray
    frames: list[bytes]


class DeltaFile(FileWriter):
    """Writes a delta file from the compressed changes to each tensor.

    `is_within_limits` is false if `load` would refuse the file for exceeding a size limit.
    """

    def __init__(
        self,
        chain: Iterable[int],
        tensors: Mapping[str, TensorChanges | str],  # a string is the name that this one is tied to
        metadata: Mapping[str, str],
    ) -> None:
        changed = {name: x for name, x in tensors.items() if isinstance(x, TensorChanges)}
        entries = {name: x if isinstance(x, str) else _fields(x) for name, x in tensors.items()}
        header = {"chain": list(chain), "metadata": dict(metadata), "tensors": entries}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        packed = compressed(text)
        table = b"".join(x.rows.tobytes() for x in changed.values())
        lengths = len(packed), len(table)
        start = _PREAMBLE.pack(_MAGIC, _VERSION, zlib.crc32(packed + table), *lengths)
        frames = [frame for x in changed.values() for frame in x.frames]
        self._parts = [start, packed, table, *frames]
        self.size = sum(map(len, self._parts))
        self._lengths = [(name, sum(map(len, x.frames))) for name, x in changed.items()]
        new = [x.info.flat for x in changed.values() if x.is_new]
        self.is_within_limits = (
            len(text) <= _max_header_bytes(len(packed))
            and sum(lengths) <= MAX_HEADER_BYTES
            and sum(size * dtype.itemsize for size, dtype in new) <= max_tensor_bytes(self.size)
        )

    def parts(self) -> Parts:
        header = sum(map(len, self._parts[:3]))
        return [("", header), *self._lengths]

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        for part in self._parts:
            stream.write(part)


def _fields(tensor: TensorChanges) -> dict[str, Any]:
    fields = {"dtype": tensor.info.code, "shape": tensor.info.shape}
    return fields | {"new": True} if tensor.is_new else fields
