"""Checksums of a file's blocks, which are computed during writing and verified during reading.

A file is a sequence of named parts, such as a header and each tensor. Each part is split into
blocks of 1 MiB, so that a reader verifies little more than it reads, and an error can name the
corrupt tensor.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import xxhash

from float_array._runtime.messages import quoted
from float_array._runtime.parallel import parallel_for
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.prefetch import Prefetcher, RangeRequest
from float_array.storage.writable import FileWriter, Parts, ProgressCallback
from float_array.system import read_at

BLOCK_BYTES = 1 << 20  # fixed by the format of the manifest
_DIGEST_BYTES = 8


class Checksums:
    """The XXH3-64 hash of each block of a file.

    An instance remembers which blocks it has verified, so use a new one each time a file is opened.
    """

    def __init__(self, parts: Parts, digests: bytes | None = None) -> None:
        self.parts = parts
        self.edges, self._names = [0], list[str]()
        for name, length in parts:
            start = self.edges[-1]
            ends = [*range(start + BLOCK_BYTES, start + length, BLOCK_BYTES), start + length]
            if length:
                self.edges += ends
                self._names += [name] * len(ends)
        self.count, self.size = len(self._names), self.edges[-1]
        self.digests = bytearray(digests or _DIGEST_BYTES * self.count)
        self._verified = bytearray(self.count)

    @classmethod
    def from_json(cls, fields: Any) -> "Checksums":
        """Parse the result of `to_json`. Raise ValueError, TypeError or KeyError if not valid."""
        parts = [(name, length) for name, length in fields["parts"]]
        digests = bytes.fromhex(fields["xxh3"])
        if not all(type(name) is str and type(n) is int and n >= 0 for name, n in parts) or (
            len(digests) != _DIGEST_BYTES * sum(-(-n // BLOCK_BYTES) for _, n in parts)
        ):
            raise ValueError("The checksums do not match the parts.")
        return cls(parts, digests)

    def to_json(self) -> dict[str, Any]:
        return {"parts": self.parts, "xxh3": self.digests.hex()}

    def blocks_in(self, start: int, stop: int) -> range:
        """Return the indices of the file's checksummed blocks that overlap a byte range."""
        first = bisect_right(self.edges, start) - 1
        return range(first, bisect_left(self.edges, stop) if start < stop else first)

    def set(self, block: int, digest: bytes) -> None:
        self.digests[_DIGEST_BYTES * block : _DIGEST_BYTES * (block + 1)] = digest

    def compute(self, fd: int, block: int) -> bytes:
        start, stop = self.edges[block : block + 2]
        return xxhash.xxh3_64_digest(read_at(fd, stop - start, start))

    def name_of(self, block: int) -> str:
        """Return the name of the tensor that a block belongs to, or "" for another part."""
        return self._names[block]

    def matches(self, block: int, content: Any) -> bool:
        expected = self.digests[_DIGEST_BYTES * block : _DIGEST_BYTES * (block + 1)]
        return xxhash.xxh3_64_digest(content) == expected

    def read(
        self, file: RandomAccessFile, read: Callable[[int, Any], None], offset: int, out: Any
    ) -> None:
        """Fill `out` with the file's bytes at `offset`, and raise FormatError if they are corrupt.

        `read(offset, buffer)` does the reading. Each block is verified only on its first read.
        """
        blocks = self.blocks_in(offset, offset + len(out))
        if self._verified.find(0, blocks.start, blocks.stop) < 0:
            read(offset, out)
            return
        start, stop = self.edges[blocks.start], self.edges[blocks.stop]
        whole = out if stop - start == len(out) else np.empty(stop - start, np.uint8)
        read(start, whole)
        for block in blocks:
            content = whole[self.edges[block] - start : self.edges[block + 1] - start]
            if not self.matches(block, content):
                raise checksum_error(file, self._names[block])
            self._verified[block] = 1
        if whole is not out:
            np.asarray(out)[:] = whole[offset - start :][: len(out)]

    def verify(self, file: RandomAccessFile, start: int, stop: int) -> None:
        """Read the unverified blocks in a byte range of `file`, and raise FormatError if corrupt.

        The reads do the verifying, so `file.use_checksums` must have been given this object.
        """
        blocks = self.blocks_in(start, stop)
        if self._verified.find(0, blocks.start, blocks.stop) >= 0:
            unverified = [block for block in blocks if not self._verified[block]]
            parallel_for(lambda block: self._content(file, block), unverified)

    def damaged_parts(self, file: RandomAccessFile) -> list[str]:
        """Read all of `file`, and return the names of the tensors that fail their checksums.

        The name "" stands for any other part, such as the header. The file must not verify
        checksums itself, or it would raise at the first corrupt block.
        """
        failed: list[int] = []

        def verify(block: int) -> None:
            if not self.matches(block, self._content(file, block)):
                failed.append(block)

        with Prefetcher([[RangeRequest(file, 0, self.size)]]):
            parallel_for(verify, range(self.count))
        return list(dict.fromkeys(self._names[block] for block in sorted(failed)))

    def _content(self, file: RandomAccessFile, block: int) -> memoryview:
        start, stop = self.edges[block : block + 2]
        content = np.empty(stop - start, np.uint8).data
        file.read_into(start, content, self._names[block] or file.name)
        return content


def checksum_error(file: RandomAccessFile, part: str) -> FormatError:
    return FormatError(
        f"{file.name} is damaged, or was edited: {quoted(part) if part else 'its content'} fails "
        "its checksum. Restore the file from a copy, or use another version."
    )


class Checksummed(FileWriter):
    """Wraps a `FileWriter`, and computes the file's `checksums` while it is written."""

    def __init__(self, content: FileWriter) -> None:
        self.content, self.size = content, content.size
        self.checksums = Checksums(content.parts())

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        hasher, position = xxhash.xxh3_64(), 0

        def write(data: Any) -> None:
            nonlocal position
            stream.write(data)
            view = memoryview(data)
            for block, length, is_last in self._overlaps(position, position + view.nbytes):
                hasher.update(view[:length])
                view, position = view[length:], position + length
                if is_last:
                    self.checksums.set(block, hasher.digest())
                    hasher.reset()

        tee: Any = SimpleNamespace(write=write)
        self.content.write(tee, advance)

    def fill(self, fd: int, advance: ProgressCallback, wrote: Any = None) -> None:
        """Write the content to `fd`, and hash each finished block while it is in the page cache."""
        checksums, lock = self.checksums, threading.Lock()
        missing: list[int] = np.diff(checksums.edges).tolist()

        def hash_complete_blocks(offset: int, count: int) -> None:
            for block, length, _ in self._overlaps(offset, offset + count):
                with lock:
                    remaining = missing[block] = missing[block] - length
                if not remaining:
                    checksums.set(block, checksums.compute(fd, block))

        self.content.fill(fd, advance, hash_complete_blocks)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, bool]]:
        """Yield a tuple for each checksummed block of the file that a byte range overlaps.

        It holds the block's index, the number of overlapping bytes, and whether the range includes
        the block's last byte.
        """
        edges = self.checksums.edges
        for block in self.checksums.blocks_in(start, stop):
            end = edges[block + 1]
            yield block, min(stop, end) - max(start, edges[block]), end <= stop


def compute_blocks(fd: int, parts: Parts, share: Sequence[int]) -> Iterable[tuple[int, str]]:
    """Hash one rank's share of a file's blocks, where `share` is (rank, number of ranks).

    Return the number and the hex digest of each block.
    """
    checksums, (rank, ranks) = Checksums(parts), share
    found: list[tuple[int, str]] = []
    blocks = range(checksums.count * rank // ranks, checksums.count * (rank + 1) // ranks)
    parallel_for(lambda block: found.append((block, checksums.compute(fd, block).hex())), blocks)
    return found
