"""A file on a server, read with HTTP range requests, and the cache of its byte ranges.

Every request costs a round trip. To send few requests, byte ranges that are close together are
merged (`coalesce`), and each file keeps the ranges that are likely to be read soon (`RangeCache`).
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from float_array._runtime import process_hooks
from float_array._runtime.messages import printable, quoted
from float_array.base.dtypes import NDArray
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.errors import Refused, Transient
from float_array.storage.remote.io_pool import gather
from float_array.system import map_anonymous

if TYPE_CHECKING:
    from float_array.storage.remote.obstore_client import Client

RANGE_BYTES = 8 << 20  # the most that one request for tensor data fetches
SMALL_GAP = 32 << 10  # downloading this many unneeded bytes costs less than another request
_MIN_HEADER_FETCH = 4096
_MAX_HINTED_BYTES = 16 << 20  # the most that `will_read` keeps in memory
# A shorter `read` is for a header or a checksum, and the same bytes may be read again later.
_BULK_READ_BYTES = 1 << 20

ByteRange = tuple[int, int]  # start and stop


@dataclass(eq=False)
class Range:
    """A byte range of a remote file that one request fetches, and its content once requested."""

    start: int
    stop: int
    content: Any = None

    def merge(self, following: Self) -> bool:
        """Extend this byte range to include `following`, or return False to keep them apart."""
        self.stop = max(self.stop, following.stop)
        return True

    def take(self, consumed: int) -> Any:
        """Return the downloaded bytes of this range, or None if the caller must fetch them.

        `consumed` is how many of the bytes will not be read again, so that a prefetcher knows when
        to free the range.
        """
        return self.content


R = TypeVar("R", bound=Range)


def coalesce(ranges: Iterable[R], max_gap: int, max_size: int = RANGE_BYTES) -> Iterator[R]:
    """Merge byte ranges, sorted by their start, so that fewer requests are needed to fetch them.

    Two neighbors are merged if at most `max_gap` bytes are between them, and the result is at most
    `max_size` bytes long. The given ranges are modified.
    """
    remaining = iter(ranges)
    if (current := next(remaining, None)) is None:
        return
    for each in remaining:
        is_close = each.start - current.stop <= max_gap and each.stop - current.start <= max_size
        if not (is_close and current.merge(each)):
            yield current
            current = each
    yield current


def split_range(start: int, stop: int) -> Iterator[ByteRange]:
    """Split a byte range into parts that are each short enough for one request."""
    return ((at, min(stop, at + RANGE_BYTES)) for at in range(start, stop, RANGE_BYTES))


def overlapping(ranges: Sequence[R], start: int, stop: int) -> Sequence[R]:
    """Return those of the sorted `ranges` that contain any byte from `start` up to `stop`."""
    first = bisect_right(ranges, start, key=lambda each: each.stop)
    return ranges[first : bisect_right(ranges, stop - 1, key=lambda each: each.start)]


def scratch_buffer(size: int) -> NDArray:
    """Allocate a download buffer. A large one bypasses malloc, which would keep it after use."""
    if size < 2 * SMALL_GAP:
        return np.empty(size, np.uint8)
    return np.frombuffer(map_anonymous(size), np.uint8)


class RangeCache:
    """The byte ranges of one remote file that are in memory, or are being prefetched.

    Attributes:
        head: The start of the file, which came with the request that opened the file.
        recent: The range that was last fetched for `RemoteFile.read`.
        hinted: The ranges that were fetched for the last call of `RemoteFile.will_read`.
    """

    def __init__(self, head: bytes) -> None:
        self._by_process: dict[object, dict[object, Sequence[Range]]] = {}
        self.reset(head)

    def reset(self, head: bytes) -> None:
        """Replace all the cached ranges, except prefetched ones, with the start of the file."""
        self.head = self.recent = Range(0, len(head), memoryview(head))
        self.hinted: list[Range] = []

    @property
    def prefetched(self) -> dict[object, Sequence[Range]]:
        """The byte ranges of this file that each active `Prefetcher` downloads, in file order."""
        # A forked child must not wait for its parent's requests: their threads are gone.
        return self._by_process.setdefault(process_hooks.process, {})

    def _layers(self) -> list[Sequence[Range]]:
        # Prefetched ranges come first, because their memory is released only when they are read.
        return [*reversed(self.prefetched.copy().values()), [self.head], [self.recent], self.hinted]

    def at(self, offset: int) -> list[Range]:
        """Return the ranges that contain the byte at `offset`, the newest prefetcher's first."""
        return [each for layer in self._layers() for each in overlapping(layer, offset, offset + 1)]

    def copy_into(self, offset: int, out: memoryview, consume: bool) -> list[ByteRange]:
        """Copy the cached bytes from `offset` on into `out`, and return the missing byte ranges.

        This waits for ranges that are being prefetched. With `consume`, the bytes will not be read
        again, so a prefetcher may release them.
        """
        missing = [(offset, offset + len(out))]
        for layer in self._layers():
            gaps = []
            for at, end in missing:
                for each in overlapping(layer, at, end):
                    start, stop = max(at, each.start), min(end, each.stop)
                    if (content := each.take(stop - start if consume else 0)) is not None:
                        part = content[start - each.start : stop - each.start]
                        np.asarray(out)[start - offset : stop - offset] = part
                        gaps.append((at, start))
                        at = stop
                gaps.append((at, end))
            missing = [(start, stop) for start, stop in gaps if start < stop]
        return missing


@dataclass(eq=False, kw_only=True)
class _ScatterRange(Range):
    """A byte range that one request downloads, and whose parts are copied to several buffers."""

    targets: list[tuple[int, memoryview]]  # each buffer, with its offset in the file

    def merge(self, following: Self) -> bool:
        self.targets += following.targets
        return super().merge(following)


def version_from_metadata(meta: dict[str, Any]) -> tuple[str | float, int]:
    """Return an object's ETag (or else its date) and size, which change when it is replaced.

    `meta` is the object's metadata from obstore.

    Quotes around the ETag are removed, because a listing and a GET request may differ in them.
    """
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return tag or meta["last_modified"].timestamp(), meta["size"]


class RemoteFile(RandomAccessFile):
    """One version of a file on a server. A read raises FormatError if the file was replaced.

    `read` is for the small reads that parse a header: it fetches more than was asked for, and
    caches the result. `read_into` and `read_runs` are for tensor data: they fetch only what is
    needed, and cache nothing. All three first look in the file's `RangeCache`.

    Args:
        client_and_key: Returns the client and the object key for a path. It is pickled with the
            file, so it holds the user's `storage_options` and nothing from the environment.
        head: The first bytes of the file, if they have been downloaded already.
    """

    is_remote = True

    def __init__(
        self,
        client_and_key: Callable[[str], tuple["Client", str]],
        path: str,
        size: int,
        version: Hashable,
        head: bytes = b"",
    ) -> None:
        self._client_and_key, self.path, self.name = client_and_key, path, printable(path)
        self.size, self.version = size, version
        self._server_version = version  # a store may overwrite `version` with its own
        self._first_bytes = head  # never verified against checksums, unlike the cache
        self.cache = RangeCache(head)
        self._checksums: Any = None
        self._connection: tuple[object, Client, str] | None = None  # with the process that made it

    def pickles_by_reference(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_checksums": self._checksums}
        return RemoteFile, (self._client_and_key, self.path, self.size, self._server_version), state

    def __copy__(self) -> "RemoteFile":
        version, head = self._server_version, self._first_bytes
        return RemoteFile(self._client_and_key, self.path, self.size, version, head)

    def use_checksums(self, checksums: Any) -> None:
        self._checksums = checksums
        self.cache.reset(b"")  # the bytes that are cached so far have not been verified

    def head(self, count: int) -> bytes:
        is_known = min(count, self.size) <= len(self._first_bytes)
        return self._first_bytes[:count] if is_known else super().head(count)

    def read(self, offset: int, count: int) -> bytearray:
        if count > RANGE_BYTES:
            return super().read(offset, count)
        out = memoryview(buffer := bytearray(count))
        if count and self.cache.copy_into(offset, out, consume=count >= _BULK_READ_BYTES):
            # While the reads are sequential, each request is twice as long as the previous one.
            recent, size = self.cache.recent, _MIN_HEADER_FETCH
            if recent.start <= offset <= recent.stop:
                size = max(size, min(2 * (recent.stop - recent.start), RANGE_BYTES))
            # With checksums, more bytes would fail this read if an unrelated tensor is corrupt.
            size = count if self._checksums else max(count, size)
            (recent,) = gather(self._load, [Range(offset, min(self.size, offset + size))])
            self.cache.recent = recent
            out[:] = recent.content[:count]
        return buffer

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        self.read_runs(offset, (0,), len(out), out, what)

    def read_runs(
        self, offset: int, starts: Iterable[int], run: int, out: memoryview, what: str
    ) -> None:
        lock, has_returned = threading.Lock(), False

        def missing_ranges() -> Iterator[_ScatterRange]:
            for at, start in zip(range(0, len(out), run), starts, strict=True):
                first, buffer = offset + start, out[at : at + run]
                for missing in self.cache.copy_into(first, buffer, consume=True):
                    for begin, end in split_range(*missing):
                        target = buffer[begin - first : end - first]
                        yield _ScatterRange(begin, end, targets=[(begin, target)])

        def download(wanted: _ScatterRange) -> None:
            self.fetch(wanted.start, content := scratch_buffer(wanted.stop - wanted.start), what)
            with lock:
                for start, target in () if has_returned else wanted.targets:
                    np.asarray(target)[:] = content[start - wanted.start :][: len(target)]

        try:
            gather(download, coalesce(missing_ranges(), SMALL_GAP) if out else ())
        finally:
            with lock:  # after an error, requests that still run must not write to `out`
                has_returned = True

    def will_read(self, ranges: Iterable[ByteRange]) -> None:
        missing = [
            Range(start, end)
            for start, stop in sorted(ranges)
            if 0 <= start < (end := min(stop, self.size))
            and not any(x.content is not None and end <= x.stop for x in self.cache.at(start))
        ]
        wanted, budget = [], _MAX_HINTED_BYTES
        for each in coalesce(missing, _MIN_HEADER_FETCH, max_size=self.size):
            if size := min(budget, each.stop - each.start):
                wanted.append(Range(each.start, each.start + size))
                budget -= size
        if wanted:
            self.cache.hinted = gather(self._load, wanted)

    def _load(self, wanted: Range) -> Range:
        self.fetch(wanted.start, content := np.empty(wanted.stop - wanted.start, np.uint8))
        return Range(wanted.start, wanted.stop, content)

    def fetch(self, start: int, out: NDArray, what: str = "") -> None:
        """Fill `out` with one request, without using the cache, and verify any checksums.

        `what` is the name of the tensor that is read, for an error message.
        """
        if self._checksums is None:
            self._request(what, start, out)
        else:
            self._checksums.read(self, partial(self._request, what), start, out)

    def _request(self, what: str, start: int, out: NDArray) -> None:
        if start + len(out) <= len(self._first_bytes):
            out[:] = np.frombuffer(self._first_bytes, np.uint8, len(out), start)
            return
        if self._connection is None or self._connection[0] is not process_hooks.process:
            self._connection = process_hooks.process, *self._client_and_key(self.path)
        _, client, key = self._connection

        def attempt() -> bool:
            """Send the request once. Return False if the server has another version of the file."""
            options, at = {"range": (start, start + len(out))}, 0
            reply = client.call_once(self.path, "get", key, options=options)
            if version_from_metadata(reply.meta) != self._server_version:
                return False
            for chunk in client.chunks(self.path, reply):
                if at + len(chunk) <= len(out):
                    out[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
                at += len(chunk)
            if at != len(out):
                raise Transient(f"The server sent incomplete replies for {self.name}. Try again.")
            return True

        try:
            if client.retry(attempt):
                return
        except FileNotFoundError:
            pass
        except Refused as refusal:
            if refusal.status not in (412, 416):
                raise
        raise FormatError(
            f"{self.name} was replaced or removed after it was opened, so "
            f"{quoted(what) if what else 'the rest of it'} can no longer be read. Load it again. "
            "To keep a version, call materialize() or load it with download=True."
        )
