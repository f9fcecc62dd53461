"""The channel backend that follows a URL, which is our own server or any static web server."""

import os
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import xxhash

from float_array._runtime.cell import Cell
from float_array._runtime.imports import stable_path
from float_array._runtime.jobs import Job
from float_array._runtime.messages import log
from float_array.channel.backend import IsLate, Opener
from float_array.channel.http.client import Client, Session, threads
from float_array.channel.http.download import Downloader
from float_array.channel.http.store import ServedStore, read_version_list
from float_array.checkpoints.runs import Run, VersionId, unknown_pin_error
from float_array.checkpoints.version_list import VersionList
from float_array.storage.remote.errors import Transient
from float_array.weights.weight_map import WeightMap

_LONG_POLL_SECONDS = 20  # less than the time after which a client or a proxy gives up
_MAX_REQUEST_SECONDS = 60
_WARN_SECONDS = 5  # an outage is logged once it has lasted this long
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.01, 0.5  # between requests that bring nothing new
_MAX_BLOCK_SECONDS = 1.0  # a follower checks its timeout and `close` at least this often


class _Request(NamedTuple):
    """A request for the version list, which runs in the background."""

    outcome: Cell[tuple[VersionList, bytes] | Exception]
    is_long_poll: bool
    start_time: float
    session: Session


class _Wait(Job[None]):
    _pool = threads


class _ListPoller:
    """One follower's copy of the version list, and the `Watch` that waits until it changes.

    Our server holds a request until the list changes. A static server answers at once, so it is
    asked again after a pause.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self.current: VersionList | None = None
        self.gone: set[int] = set()  # the versions in `current` that the server no longer has
        self._tag: str | None = None  # the hash of `current` as it was sent, or None after an error
        self._request: _Request | None = None
        self._is_awaited = False  # True if `wait` has just seen the request finish
        self._pause, self._next_time = _MIN_PAUSE_SECONDS, 0.0
        self._failing_since: float | None = None
        self._has_warned = False

    def __del__(self) -> None:
        # Otherwise each `get` that timed out would hold a thread and a socket until its poll ended.
        if self._request is not None:
            self._request.session.cancel()

    def _start(self, is_long_poll: bool) -> _Request:
        query: dict[str, object] = {}
        if is_long_poll and self._tag is not None:
            query = {"wait": _LONG_POLL_SECONDS, "seen": self._tag}
        pause = max(0.0, self._next_time - time.monotonic()) if is_long_poll else 0.0
        request = _Request(Cell(), bool(query), time.monotonic() + pause, Session(self._client))
        threads.post(partial(_send, request, query, pause))
        self._request = request
        return request

    def refresh(self) -> VersionList:
        """Bring the list up to date, and return it. Raise Transient while the server is down."""
        request, is_awaited, self._is_awaited = self._request, self._is_awaited, False
        if self.current is not None and self.current.closed:
            return self.current  # it cannot change, and the server may have stopped
        # After a fork, `poll` fails the cell.
        if (
            request is None
            or (request.outcome.poll() and not is_awaited)
            or request.outcome.failure
        ):
            request = self._start(is_long_poll=False)
        if not request.is_long_poll:
            _block(request.outcome, _MAX_BLOCK_SECONDS)
        if not request.outcome.done:
            if time.monotonic() - request.start_time > _MAX_REQUEST_SECONDS:
                request.session.cancel()  # the server sends a byte now and then, but no list
            if request.is_long_poll and self.current is not None:
                return self.current
            raise Transient(f"{self._client.root} has not answered.")
        self._request, outcome = None, request.outcome.value
        if isinstance(outcome, Exception):
            self._note(None, request)
            raise self._error_for(outcome, request)
        self._failing_since, self._has_warned, self.current = None, False, outcome[0]
        self.gone = set()
        self._note(xxhash.xxh3_64_hexdigest(outcome[1]), request)
        return self.current

    def _note(self, tag: str | None, request: _Request) -> None:
        """Record the hash of the list, and choose the earliest time for the next request."""
        is_new, self._tag = tag not in (None, self._tag), tag
        if is_new:
            self._pause, self._next_time = _MIN_PAUSE_SECONDS, 0.0
        elif request.is_long_poll or tag is None:
            self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)
            self._next_time = request.start_time + self._pause

    def _error_for(self, error: Exception, request: _Request) -> Exception:
        if not isinstance(error, Transient):
            return error
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now if request.is_long_poll else request.start_time
        if now - self._failing_since > _WARN_SECONDS and not self._has_warned:
            log.warning("%s The follower keeps trying.", error)
            self._has_warned = True
        if now - self._failing_since <= self._client.retry_seconds:
            return error
        self._failing_since = None
        return self._client.gave_up(error, self._client.retry_seconds)

    def wait(self, seconds: float) -> None:
        outcome = (self._request or self._start(is_long_poll=True)).outcome
        _block(outcome, min(seconds, _MAX_BLOCK_SECONDS))
        self._is_awaited = outcome.done

    async def wait_async(self, seconds: float) -> None:
        outcome = (self._request or self._start(is_long_poll=True)).outcome
        await _Wait(_block, (outcome, min(seconds, _MAX_BLOCK_SECONDS))).after(None)
        self._is_awaited = outcome.done


def _block(cell: Cell[Any], seconds: float) -> None:
    with suppress(TimeoutError):
        cell.block(seconds)


def _send(request: _Request, query: dict[str, object], pause: float) -> None:
    if pause:
        time.sleep(pause)
    try:
        request.outcome.resolve(read_version_list(request.session, query))
    except CancelledError:
        request.outcome.resolve(Transient(f"{request.session.client.root} has not answered."))
    except Exception as error:  # as a value, since an unread failure would be logged
        request.outcome.resolve(error.with_traceback(None))


class HttpBackend:
    """The `ChannelBackend` for a channel on a web server, which can only be read.

    `has_ended` downloads the version list, and the questions about the newest version and the pins
    are answered from that copy.

    Attributes:
        run: The server's current versions, whose files can be read in bounded memory.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self._settings = url, dict(storage_options)
        self._client = Client(url, storage_options)
        self._store = ServedStore(self._client)
        self._poller = _ListPoller(self._client)
        self.run = Run(self._store.root)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._settings[1].get("ssl_context") is not None:
            raise TypeError(
                f"The channel at {self} cannot be pickled, because an SSLContext cannot. Use "
                'storage_options={"ca_file": ...}, or create the channel in the other process.'
            )
        return _restore_http_backend, self._settings

    def __str__(self) -> str:
        return self._client.root

    def for_follower(self) -> Self:
        own = object.__new__(type(self))  # `copy` would go through `__reduce__`, and reconnect
        vars(own).update(vars(self), _poller=_ListPoller(self._client))
        return own

    def _list(self) -> VersionList:
        return self._poller.current or self._poller.refresh()

    def has_ended(self) -> bool:
        return self._poller.refresh().closed

    def numbers(self) -> list[int]:
        return list(self._store.version_list().versions)

    def newest(self) -> VersionId | None:
        found = self._list()
        return VersionId(found.versions[-1], found.newest_id) if found.versions else None

    def identify(self, number: int) -> VersionId | None:
        # The list has only the newest ID, which changes whenever any number is used again.
        found = self._list()
        return VersionId(number, found.newest_id) if number in found.versions else None

    def pins(self, skip_damaged: bool = False) -> dict[str, int]:
        return dict(self._list().pins)

    def pinned(self, pin: str) -> int:
        found = self._list()
        if found.pins.get(pin) not in found.versions:
            raise unknown_pin_error(pin, sorted(found.pins.keys() - {pin}))
        return found.pins[pin]

    def opener(self) -> Opener:
        return partial(self._open, Downloader(self._client))

    def _open(
        self, downloader: Downloader, number: int, pending: bool = False, is_late: IsLate = bool
    ) -> WeightMap | None:
        if number in self._poller.gone:
            return None
        found = self._list()
        ids = {found.versions[-1]: found.newest_id} if found.versions and found.newest_id else {}
        if (weights := downloader.read(number, ids, pending, is_late)) is None:
            self._poller.gone.add(number)
        return weights

    def watch(self) -> _ListPoller:
        return self._poller

    def stage(self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None) -> NoReturn:
        raise self._read_only_error()

    def rollback(self, number: int) -> NoReturn:
        raise self._read_only_error()

    def _read_only_error(self) -> RuntimeError:
        return RuntimeError(
            f"The channel at {self} can only be followed. Publish or roll back on the machine "
            "that serves it."
        )

    def close(self) -> None:
        self._client.close_idle()


@stable_path
def _restore_http_backend(url: str, storage_options: Mapping[str, Any]) -> HttpBackend:
    return HttpBackend(url, storage_options)
