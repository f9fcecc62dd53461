"""A file on a server, read by ranges."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime import process_hooks
from float_array._runtime.messages import printable, quoted
from float_array.base.dtypes import NDArray
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.errors import Refused, Transient
from float_array.storage.remote.io_pool import gather
from float_array.storage.remote.obstore_client import Client
from float_array.storage.remote.prefetch import (
    RANGE_BYTES,
    SMALL_GAP,
    ByteRange,
    is_planned,
    scratch_buffer,
    take_planned,
)

_LEAST_BYTES = 4096  # that a format's read fetches
_LOOK_BYTES = 1 << 20  # a format that reads no more is finding its way or checking, and comes back
_KEPT_BYTES = 16 << 20  # of what a format says that it will read

# The client for a path, and the key there. It pickles as what its user gave.
Route = Callable[[str], tuple[Client, str]]


class _Fetched(NamedTuple):
    start: int
    content: Any

    def fill(self, offset: int, out: memoryview) -> None:
        out[:] = memoryview(self.content)[offset - self.start :][: len(out)]


def version_in(meta: dict[str, Any]) -> tuple[str | float, int]:
    """The same from a listing as from a read, though only one of them may quote the tag."""
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return tag or meta["last_modified"].timestamp(), meta["size"]


class RemoteFile(RandomAccessFile):
    """Every answer is checked to be of the version that was opened."""

    is_remote = True

    def __init__(
        self, route: Route, path: str, size: int, version: Hashable, head: bytes = b""
    ) -> None:
        self._route, self.path, self.name = route, path, printable(path)
        self.size, self.version = size, version
        self._served = version  # its store may know it by another
        self._head = self._latest = _Fetched(0, head)
        self._first_bytes = head
        self._checksums: Any = None
        self._kept: list[_Fetched] = []
        self._routed: tuple[object, Client, str] | None = None

    def pickles_by_reference(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_checksums": self._checksums}
        return RemoteFile, (self._route, self.path, self.size, self._served), state

    def __copy__(self) -> "RemoteFile":
        return RemoteFile(self._route, self.path, self.size, self._served, self._first_bytes)

    def use_checksums(self, checksums: Any) -> None:
        self._checksums = checksums
        self._head = self._latest = _Fetched(0, b"")  # it has not been tested

    def head(self, count: int) -> bytes:
        known = min(count, self.size) <= len(self._first_bytes)
        return self._first_bytes[:count] if known else super().head(count)

    def fetch(self, start: int, out: NDArray, what: str = "") -> None:
        if self._checksums is None:
            self._fetch(what, start, out)
        else:
            self._checksums.read(self, partial(self._fetch, what), start, out)

    def _fetch(self, what: str, start: int, out: NDArray) -> None:
        if start + len(out) <= len(self._first_bytes):
            out[:] = np.frombuffer(self._first_bytes, np.uint8, len(out), start)
            return
        if self._routed is None or self._routed[0] is not process_hooks.process:
            self._routed = process_hooks.process, *self._route(self.path)
        _, client, key = self._routed

        def attempt() -> bool:
            """False if the server has another version now."""
            options, at = {"range": (start, start + len(out))}, 0
            reply = client.call_once(self.path, "get", key, options=options)
            if version_in(reply.meta) != self._served:
                return False
            for chunk in client.chunks(self.path, reply):
                if at + len(chunk) <= len(out):
                    out[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
                at += len(chunk)
            if at != len(out):
                raise Transient(f"{self.name} kept arriving with a part missing. Try again.")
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
            f"{quoted(what) if what else 'the rest of it'} is gone. Load it again; materialize() "
            "or download=True keeps a version."
        )

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        used = bool(what) or len(out) > _LOOK_BYTES
        if not (missing := take_planned(self, offset, out, used) if out else []):
            return
        if piece := self._has(offset, offset + len(out)):
            piece.fill(offset, out)
            return
        if what or len(out) > RANGE_BYTES or missing != [(offset, offset + len(out))]:
            parts = [(start, out[start - offset : stop - offset]) for start, stop in missing]
            self._fill(parts, what)
            return
        # A format finds its way by small reads. While it goes straight on, they grow.
        latest = self._latest
        straight = 0 <= offset - latest.start <= len(latest.content)
        count = min(2 * len(latest.content), RANGE_BYTES) if straight else 0
        count = 0 if self._checksums else max(count, _LEAST_BYTES)
        stop = min(self.size, offset + max(count, len(out)))
        self._latest = latest = gather(self._piece, [(offset, stop)])[0]
        latest.fill(offset, out)

    def read_runs(
        self, offset: int, starts: Iterable[int], run: int, out: memoryview, what: str
    ) -> None:
        if run == len(out):
            self.read_into(offset + next(iter(starts)), out, what or self.name)
            return

        def parts() -> Iterator[tuple[int, memoryview]]:
            for at, start in zip(range(0, len(out), run), starts, strict=True):
                first, place = offset + start, out[at : at + run]
                for begin, end in take_planned(self, first, place):
                    yield begin, place[begin - first : end - first]

        self._fill(parts(), what)

    def will_read(self, spans: Iterable[ByteRange]) -> None:
        wanted: list[ByteRange] = []
        if not (spans := [x for x in spans if not (self._has(*x) or is_planned(self, x[0]))]):
            return
        room = _KEPT_BYTES
        for start, stop in sorted(spans):
            if not 0 <= start < (stop := min(stop, self.size)):
                continue
            if wanted and start <= wanted[-1][1] + _LEAST_BYTES:
                room += wanted[-1][1] - wanted[-1][0]
                start, stop = wanted[-1][0], max(stop, wanted.pop()[1])
            wanted.append((start, stop))
            if (room := room - (stop - start)) < 0:
                break
        self._kept = gather(self._piece, wanted)

    def _has(self, start: int, stop: int) -> _Fetched | None:
        kept = self._kept
        at = bisect_right(kept, start, key=lambda piece: piece.start)
        for piece in (self._head, self._latest, *kept[max(0, at - 1) : at]):
            if piece.start <= start and min(stop, self.size) <= piece.start + len(piece.content):
                return piece
        return None

    def _piece(self, span: ByteRange) -> _Fetched:
        self.fetch(span[0], content := np.empty(span[1] - span[0], np.uint8))
        return _Fetched(span[0], content)

    @staticmethod
    def _joined(parts: Iterable[tuple[int, memoryview]]) -> Iterator[list[tuple[int, memoryview]]]:
        """Rising parts, cut and grouped so that each group is worth one request."""
        group: list[tuple[int, memoryview]] = []
        end = 0
        for first, whole in parts:
            for at in range(0, len(whole), RANGE_BYTES):
                start, out = first + at, whole[at : at + RANGE_BYTES]
                if group and (
                    start - end > SMALL_GAP or start + len(out) - group[0][0] > RANGE_BYTES
                ):
                    yield group
                    group = []
                group.append((start, out))
                end = start + len(out)
        if group:
            yield group

    def _fill(self, parts: Iterable[tuple[int, memoryview]], what: str) -> None:
        lock, ended = threading.Lock(), False

        def fill(group: list[tuple[int, memoryview]]) -> None:
            first, last = group[0][0], group[-1][0] + len(group[-1][1])
            self.fetch(first, content := scratch_buffer(last - first), what)
            with lock:
                for start, out in () if ended else group:
                    np.asarray(out)[:] = content[start - first : start - first + len(out)]

        try:
            gather(fill, self._joined(parts))
        finally:
            with lock:  # after an error, the memory may be a user's again
                ended = True
