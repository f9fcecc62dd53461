"""The changes to one block of a tensor as a delta stores them, and a tensor with some applied."""

import sys
import threading
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from float_array._runtime.messages import quoted
from float_array.base.dtypes import DType, NDArray
from float_array.base.regions import Region, full_region
from float_array.errors import FormatError
from float_array.formats.validation import corrupt
from float_array.kernels.xor_delta import Changes, apply_changes
from float_array.sources.base import Source, read_region
from float_array.sources.file import FileTensor
from float_array.storage.file import RandomAccessFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_VALUES = 1 << 20  # a part of the format

# For each block: how many values changed, the bytes that say how, its checksum before and after.
ROW = np.dtype([("count", "<u4"), ("length", "<u4"), ("old", "<u4"), ("new", "<u4")])

# The planes are nearly free of repeats, so the work is in their Huffman codes, not in a search.
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
    zstd.CompressionParameter.window_log: 17,
}


def blocks_of(size: int) -> list[slice]:
    return [slice(at, min(at + BLOCK_VALUES, size)) for at in range(0, size, BLOCK_VALUES)]


def checksum(block: NDArray) -> int:
    return zlib.crc32(block.view(np.uint8).data)


def compressed(*parts: bytes) -> bytes:
    """One frame, in which each part has a code of its own."""
    packer = zstd.ZstdCompressor(options=_OPTIONS)
    pieces = [packer.compress(part, packer.FLUSH_BLOCK) for part in parts]
    return b"".join([*pieces, packer.flush()])


def decompressed(frame: bytes | bytearray, most: int) -> bytes:
    """Raises ValueError unless it is one whole frame, of at most that many bytes."""
    unpacker = zstd.ZstdDecompressor()
    try:
        content = unpacker.decompress(frame, most + 1)
    except zstd.ZstdError as error:
        raise ValueError(error) from None
    if len(content) > most:
        raise ValueError(f"it unpacks to more than {most:,} bytes")
    if not unpacker.eof or unpacker.unused_data:
        raise ValueError("it does not end where it should")
    return content


def encoded(changes: Changes) -> bytes:
    steps = np.diff(changes.places, prepend=np.uint32(0)).astype("<u4", copy=False)
    planes = [*steps.view(np.uint8).reshape(-1, 4).T, *changes.flips.T]
    return compressed(*[plane.tobytes() for plane in planes]) if steps.size else b""


def _decoded(frame: bytearray, count: int, itemsize: int) -> Changes:
    content = np.frombuffer(decompressed(frame, count * (4 + itemsize)), np.uint8)
    planes = content.reshape(4 + itemsize, count)
    steps, flips = (np.stack(list(part), axis=1) for part in (planes[:4], planes[4:]))
    return Changes(np.cumsum(steps.view("<u4")[:, 0], dtype=np.uint32), flips)


class Patch(NamedTuple):
    """What one delta does to one tensor."""

    file: RandomAccessFile
    name: str
    rows: NDArray  # of ROW
    starts: NDArray  # where the changes to each block lie in the file

    def frames(self, first: int, last: int) -> Source:
        """The stored changes to the blocks from `first` to `last`."""
        start = int(self.starts[first])
        size = int(self.starts[last]) + int(self.rows["length"][last]) - start
        return FileTensor(self.file, start, (size,), np.dtype(np.uint8), self.name)

    def apply(self, number: int, block: NDArray) -> None:
        count, length, _, _ = self.rows[number].item()
        if count:
            frame = bytearray(length)
            self.file.read_into(int(self.starts[number]), memoryview(frame), self.name)
            try:
                apply_changes(block, _decoded(frame, count, block.itemsize))
            except ValueError as error:
                cause = f"the changes to {quoted(self.name)} cannot be read ({error})"
                raise corrupt(self.file, cause) from None


def other_base(file: RandomAccessFile, name: str) -> FormatError:
    return FormatError(
        f"{file.name} was made from other values of {quoted(name)} than its base has: the base is "
        "damaged, or is of another run. Copy it again, or take a later, full version."
    )


class _Latest(threading.local):
    """The block that this thread last made in order to read a part of it, as each row does."""

    key: tuple[object, int] | None = None
    block: NDArray


_latest = _Latest()


class Patched(Source):
    """Flat values: those of `root`, or zeros, with patches applied. Each block is checked."""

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
                self._make(number, part)
                continue
            if _latest.key != (self._token, number):
                block = np.empty(last - first, self.dtype)
                self._make(number, block)
                _latest.key, _latest.block = (self._token, number), block
            part[...] = _latest.block[max(start - first, 0) : stop - first]

    def _make(self, number: int, block: NDArray, careful: bool = False) -> None:
        """If the end is right, so was each step. If not, it goes again to find which was not."""
        first = number * BLOCK_VALUES
        if self.root is None:
            block.view(np.uint8)[...] = 0
        else:
            block[...] = read_region(self.root, (slice(first, first + block.size),))
        for patch in self.patches:
            if careful and checksum(block) != patch.rows[number]["old"]:
                raise other_base(patch.file, patch.name)
            patch.apply(number, block)
            if careful and checksum(block) != patch.rows[number]["new"]:
                raise corrupt(patch.file, f"its changes do not give {quoted(patch.name)}")
        if not careful and checksum(block) != self.patches[-1].rows[number]["new"]:
            self._make(number, block, careful=True)
