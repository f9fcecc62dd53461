"""Each tensor is split into blocks, and the changes to each block are one zstd frame. `Patched`
applies those changes lazily, as blocks are read.
"""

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
    gaps = np.diff(changes.places, prepend=np.uint32(0)).astype("<u4", copy=False)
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
        """Return the stored bytes of the changes to blocks `first` through `last`, as a source."""
        start = int(self.starts[first])
        size = int(self.starts[last]) + int(self.rows["length"][last]) - start
        return FileTensor(self.file, start, (size,), np.dtype(np.uint8), self.name)

    def apply(self, number: int, block: NDArray) -> None:
        """Read the changes to block `number`, and apply them to `block` in place."""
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
    """Return the error for a delta whose base has other values than the delta was made from."""
    return FormatError(
        f"{file.name} was made from other values of {quoted(name)} than its base has: the base is "
        "damaged, or is of another run. Copy it again, or take a later, full version."
    )


class _LastBlock(threading.local):
    """The block that this thread last rebuilt, cached so that row-by-row reads rebuild it once."""

    key: tuple[object, int] | None = None
    block: NDArray


_last_block = _LastBlock()


class Patched(Source):
    """A flat source whose values are those of `root`, or zeros, with `patches` applied in order.

    Every block that is read is verified against the last patch's checksum.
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
        """Compute the values of block `number` into `block`, and verify the final checksum.

        If that checksum is wrong, the work is repeated with `check_each`, which verifies every
        patch in order to name the file at fault.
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
