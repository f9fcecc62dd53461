"""The request handlers of a channel's server. They all run on one event loop, with aiohttp."""

import asyncio
import hashlib
import hmac
import logging
import math
import re
import socket
import ssl
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from selectors import DefaultSelector, SelectSelector
from typing import Any, TypeVar
from urllib.parse import unquote

import xxhash
from aiohttp import web

from float_array._runtime.messages import log
from float_array.channel.http.catalog import Catalog, Offer, OfferedFile
from float_array.channel.http.client import VERIFIES_HEADER
from float_array.checkpoints.runs import VersionId
from float_array.checkpoints.version_list import VERSION_LIST
from float_array.errors import DTypeError, FormatError
from float_array.storage.remote.io_pool import submit_request
from float_array.storage.shm.segment import Segment
from float_array.system import max_open_files, send_from_file

T = TypeVar("T")

# What followers can hold of the publisher's memory and files.
MAX_PRUNED = 2  # versions that stay open after they were pruned, so that their downloads can finish
_MAX_IDLE = 8  # versions that are still listed, and stay open although nobody downloads them
_IDLE_SECONDS = 30.0  # how long such a version stays open
_PAUSE_SECONDS = 1.0  # a download may pause this long before it loses its claim to a pruned version
_STALL_SECONDS = 60.0  # a connection that accepts no bytes for this long is closed
_LOGIN_SECONDS = 10.0  # a connection that has not sent the token by then is closed
# Where the event loop uses `select`, as on Windows, it fails if it watches more than 512 sockets.
_MAX_CONNECTIONS = 480 if issubclass(DefaultSelector, SelectSelector) else math.inf

_MAX_WAIT_SECONDS = 60.0  # of a long poll
_WRITE_BYTES = 1 << 20
_QUIET_SECONDS = 0.1  # a server that is closing stops once no download has been active this long

_FILE_PATH = re.compile(r"/(0|[1-9][0-9]{0,18})/(.+)")
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")

# aiohttp's own messages quote the invalid lines of a request, which may contain the token.
_silent = logging.Logger("float_array.http", logging.CRITICAL + 1)


async def _in_thread(fn: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(submit_request(fn, *args))


def _text(status: int, text: object, **headers: str) -> web.Response:
    body = f"{text}\n".encode(errors="replace")
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", **headers}
    return web.Response(status=status, body=body, content_type="text/plain", headers=headers)


def _not_found() -> web.Response:
    return _text(404, f"No such file. /{VERSION_LIST} lists the channel's versions.")


class _OpenVersion:
    """A version that the server holds open, and the requests that are reading it."""

    def __init__(self, opening: "asyncio.Future[Offer | None]") -> None:
        self.opening, self.is_pruned = opening, False
        self.readers: set[web.RequestHandler] = set()  # the connections that are reading it
        self.last_used = time.monotonic()  # when a request began, or a follower accepted bytes
        self.is_delivered = False  # whether the latest request was for the end of the weights

    @property
    def is_downloading(self) -> bool:
        is_recent = time.monotonic() - self.last_used < _PAUSE_SECONDS
        return is_recent and (bool(self.readers) or not self.is_delivered)


class App:
    """Answers the requests for one channel. Create it on the event loop that it runs on.

    `is_idle` returns whether all the publishes that this process has started are finished.
    """

    def __init__(self, catalog: Catalog, token: str, is_idle: Callable[[], bool]) -> None:
        self._is_idle = is_idle
        self._catalog, self._token_hash = catalog, hashlib.sha256(token.encode()).digest()
        self._http = web.Server(
            self._handle,
            logger=_silent,
            access_log=None,
            handler_cancellation=True,  # so that a killed follower holds nothing
            keepalive_timeout=75,
            auto_decompress=False,
        )
        self._sockets: dict[web.RequestHandler, socket.socket] = {}  # of all connections
        self._anonymous: dict[web.RequestHandler, float] = {}  # no token yet, with the start time
        self._handshakes: dict[web.RequestHandler, asyncio.Task[None]] = {}  # unfinished ones
        self._writing: dict[web.RequestHandler, float] = {}  # with the time of the last progress
        # Connections whose last reply may still be in a socket's queue, and refer to a segment.
        self._unconfirmed: dict[web.RequestHandler, VersionId] = {}
        self._open: dict[VersionId, _OpenVersion] = {}  # in the order of opening
        self._list: bytes | str = b""  # the version list, or why it cannot be read
        self._newest: VersionId | None = None  # in `_list`
        self._changed, self._refresh_lock, self._refreshes = asyncio.Event(), asyncio.Lock(), 0
        self._loop, self._committed = asyncio.get_running_loop(), asyncio.Event()
        self._last_activity = -math.inf  # of a download, or of a change that may start one

    async def serve(
        self, listener: socket.socket, tls: ssl.SSLContext | None, stop: "asyncio.Future[float]"
    ) -> None:
        """Serve until `stop` has a result, which is how long the downloads may take to finish."""
        jobs = [
            self._accept_all(listener, tls),
            self._watch(),
            self._follow_commits(),
            self._tidy(),
        ]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            seconds = await stop
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drain(), seconds)
        finally:
            for task in tasks:
                task.cancel()
            for connection in list(self._sockets):
                self._abort(connection)
            self.forget_versions()
            await asyncio.sleep(0)  # lets the transports close their sockets

    async def _drain(self) -> None:
        """Wait for the last publish, tell the waiting followers, and wait for their downloads."""
        while not self._is_idle():
            await asyncio.sleep(0.01)
        await self._refresh()
        while time.monotonic() - self._last_activity < _QUIET_SECONDS or any(
            x.readers - self._unconfirmed.keys() and x.is_downloading for x in self._open.values()
        ):
            await asyncio.sleep(0.01)

    def forget_versions(self) -> None:
        self._open = {}
        self._catalog.forget()

    def on_commit(self) -> None:
        """Get a new version ready for the followers. The thread that committed it calls this.

        It never waits for the event loop, which followers can keep busy.
        """
        with suppress(RuntimeError):  # the server has just been closed
            self._loop.call_soon_threadsafe(self._committed.set)
        with suppress(Exception):
            self._catalog.prepare_newest()

    def descriptors(self) -> list[int]:
        """Return the file descriptors of the open connections."""
        return [fd for each in list(self._sockets.values()) if (fd := each.fileno()) >= 0]

    async def _accept_all(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Accept connections, but leave half of the process's descriptors to the publisher."""
        loop = asyncio.get_running_loop()
        limit = min((max_open_files() or 1 << 16) // 2, _MAX_CONNECTIONS)
        listener.setblocking(False)
        async with asyncio.TaskGroup() as handshakes:
            while True:
                try:
                    accepted, _ = await loop.sock_accept(listener)
                except OSError:  # for example, there are too many open files
                    await asyncio.sleep(0.1)
                    continue
                if len(self._sockets) >= limit:
                    self._forget_closed()
                if len(self._sockets) >= limit:
                    if not self._anonymous:
                        accepted.close()  # the follower tries again
                        await asyncio.sleep(0)
                        continue
                    self._abort(next(iter(self._anonymous)))
                connection = self._http()
                self._sockets[connection], self._anonymous[connection] = accepted, time.monotonic()
                task = handshakes.create_task(_connect(connection, accepted, tls))
                self._handshakes[connection] = task
                task.add_done_callback(partial(self._handshakes.pop, connection))
                await asyncio.sleep(0)

    def _forget_closed(self) -> None:
        self._sockets = {key: each for key, each in self._sockets.items() if each.fileno() >= 0}
        self._anonymous = {key: x for key, x in self._anonymous.items() if key in self._sockets}

    def _abort(self, connection: web.RequestHandler) -> None:
        """Close a connection at once, which cancels its handler and frees its buffers."""
        self._anonymous.pop(connection, None)
        accepted = self._sockets.pop(connection, None)
        if connection.transport is not None:
            connection.transport.abort()
        elif accepted is not None:  # it is still in its handshake
            with suppress(OSError):
                accepted.shutdown(socket.SHUT_RDWR)
            if connection in self._handshakes:  # on Windows, `shutdown` does not wake the loop
                self._handshakes[connection].cancel()

    async def _watch(self) -> None:
        while True:
            try:
                watch = self._catalog.backend.watch()
                while True:
                    await self._refresh()
                    await watch.wait_async(1.0)
            except Exception:  # `_refresh` reports the cause to the followers
                await asyncio.sleep(1.0)

    async def _follow_commits(self) -> None:
        """Read the list at once when this process publishes, since a store is only polled."""
        while await self._committed.wait():
            self._committed.clear()
            await self._refresh()

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS / 4)
            now = time.monotonic()
            self._forget_closed()
            for connection, since in list(self._anonymous.items()):
                if now - since > _LOGIN_SECONDS:
                    self._abort(connection)
            for connection, since in list(self._writing.items()):
                if now - since > _STALL_SECONDS:
                    self._abort(connection)
            self._close_versions()

    async def _refresh(self) -> None:
        """Read the channel's version list. Concurrent calls share one read."""
        called_at = self._refreshes
        async with self._refresh_lock:
            if self._refreshes > called_at:  # a read has started after this call, and has ended
                return
            self._refreshes += 1
            found, self._newest, pruned = await _in_thread(self._read_list, list(self._open))
            for version in pruned:
                if version in self._open:
                    self._open[version].is_pruned = True
            if found != self._list:
                if self._sockets and self._list:
                    self._last_activity = time.monotonic()
                self._list, changed, self._changed = found, self._changed, asyncio.Event()
                changed.set()
                self._close_versions()

    def _read_list(
        self, opened: list[VersionId]
    ) -> tuple[bytes | str, VersionId | None, list[VersionId]]:
        """Return the list or an error text, its newest version, and the `opened` now gone."""
        try:
            content = (found := self._catalog.version_list()).encoded()
            newest = VersionId(found.versions[-1], found.newest_id) if found.newest_id else None
            if content == self._list:
                return content, newest, []
            return (
                content,
                newest,
                [x for x in opened if self._catalog.backend.identify(x.number) != x],
            )
        except Exception as error:
            return str(error), None, []

    def _close_versions(self) -> None:
        """Close the versions that are not worth holding, and end the requests that read them."""
        for connection in [x for x in self._unconfirmed if x.transport is None]:
            self._confirm(connection)
        now, items = time.monotonic(), self._open.items()
        # Among pruned versions the oldest come first, so that some download always finishes.
        pruned = [(key, x) for key, x in items if x.is_pruned and (x.readers or x.is_downloading)]
        pruned.sort(key=lambda item: (not item[1].is_downloading, not item[1].readers))
        idle = [(key, x) for key, x in items if not x.is_pruned and not x.readers]
        idle = [item for item in idle if now - item[1].last_used < _IDLE_SECONDS]
        idle.sort(key=lambda item: -item[1].last_used)
        retained = {key for key, _ in pruned[:MAX_PRUNED] + idle[:_MAX_IDLE]}
        for key, version in list(items):
            if key not in retained and (version.is_pruned or not version.readers):
                del self._open[key]
                for connection in version.readers:
                    self._abort(connection)

    def _confirm(self, connection: web.RequestHandler) -> None:
        """Note that a peer has read its last reply, since it has closed or sent a new request."""
        if (key := self._unconfirmed.pop(connection, None)) is not None and key in self._open:
            self._open[key].readers.discard(connection)

    def _has_token(self, request: web.BaseRequest) -> bool:
        scheme, _, value = request.headers.get("Authorization", "").partition(" ")
        given = value.strip().encode(errors="surrogateescape")
        if scheme.lower() != "bearer":
            try:
                given = b64decode(given if scheme.lower() == "basic" else b"").partition(b":")[2]
            except ValueError:
                return False
        # Hashes have one length, so the time of the comparison does not reveal the token's.
        return hmac.compare_digest(hashlib.sha256(given).digest(), self._token_hash)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not self._has_token(request):
            challenge = {"WWW-Authenticate": 'Basic realm="float-array", charset="UTF-8"'}
            return _text(401, "The token is missing or wrong.", **challenge)
        self._anonymous.pop(request.protocol, None)
        self._confirm(request.protocol)
        if request.method not in ("GET", "HEAD"):
            return _text(405, "This server can only be read.", Allow="GET, HEAD")
        path = unquote(request.rel_url.raw_path, errors="surrogateescape")
        try:
            if path == f"/{VERSION_LIST}":
                return await self._send_list(request)
            if match := _FILE_PATH.fullmatch(path):
                return await self._send_from_version(request, int(match[1]), match[2])
            return _not_found()
        except (FormatError, DTypeError) as error:
            return _text(422, error)
        except PermissionError as error:
            return _text(403, f"The server may not read this file: {error}")
        except (OSError, RuntimeError, MemoryError) as error:
            return _text(503, error)
        except Exception:
            log.exception("The server of the channel in %s failed.", self._catalog.backend)
            return _text(500, "The server failed. Its log has the cause.")

    async def _send_list(self, request: web.BaseRequest) -> web.Response:
        seen, wait = request.query.get("seen"), request.query.get("wait", "0")
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", wait):
            return _text(400, "wait= must be a number of seconds.")
        if seen is None or seen != self._tag():
            await asyncio.shield(self._refresh())
        with suppress(TimeoutError):
            async with asyncio.timeout(min(float(wait), _MAX_WAIT_SECONDS)):
                while seen is not None and seen == self._tag():
                    await self._changed.wait()
        if isinstance(self._list, str):
            return _text(503, self._list)
        # A fast publisher could prune each version before the follower's next request arrives.
        if seen != self._tag() and self._newest is not None:
            self._claim(self._newest)
        headers = {"ETag": f'"{self._tag()}"', "Cache-Control": "no-store"}
        return web.Response(body=self._list, content_type="application/json", headers=headers)

    def _tag(self) -> str | None:
        return xxhash.xxh3_64_hexdigest(self._list) if isinstance(self._list, bytes) else None

    def _claim(self, key: VersionId) -> _OpenVersion:
        """Start to open a version unless it is open, and note that a follower wants it."""
        if (version := self._open.get(key)) is None:
            opening = asyncio.wrap_future(submit_request(self._catalog.open, key))
            opening.add_done_callback(lambda x: x.cancelled() or x.exception())  # marks it as read
            version = self._open[key] = _OpenVersion(opening)
        version.last_used, version.is_delivered = time.monotonic(), False
        return version

    async def _send_from_version(
        self, request: web.BaseRequest, number: int, name: str
    ) -> web.StreamResponse:
        self._last_activity = time.monotonic()
        identify = partial(self._catalog.backend.identify, number)
        wanted = request.query.get("id")
        if (key := VersionId(number, wanted) if wanted else await _in_thread(identify)) is None:
            return _not_found()
        version = self._claim(key)
        version.readers.add(request.protocol)
        try:
            if (offer := await asyncio.shield(version.opening)) is None:
                self._open.pop(key, None)
            if offer is None or (file := offer.files.get(name)) is None:
                return _not_found()
            if isinstance(file, Exception):
                raise type(file)(*file.args)
            return await self._send_file(request, key, version, file, name == offer.entry)
        except Exception:
            if version.readers == {request.protocol} and not version.is_pruned:
                self._open.pop(key, None)  # the next request opens the files again
            if await _in_thread(identify) != key:
                return _not_found()
            raise
        finally:
            if request.protocol not in self._unconfirmed:
                version.readers.discard(request.protocol)
            self._last_activity = time.monotonic()
            if version.is_pruned and not version.readers:
                self._close_versions()
            offer = file = None  # a traceback must not hold the version
            del version

    async def _send_file(
        self,
        request: web.BaseRequest,
        key: VersionId,
        version: _OpenVersion,
        file: OfferedFile,
        is_entry: bool,
    ) -> web.StreamResponse:
        if isinstance(planned := _response_for(request, key, file.size), web.Response):
            return planned
        response, start, stop = planned
        version.is_delivered = is_entry and stop == file.size
        stop = start if request.method == "HEAD" else stop
        # Bytes that are sent without a copy change if the publisher reuses their segment before
        # the peer has read them. That can happen if this server has to close the version.
        may_share = VERIFIES_HEADER in request.headers and not request.secure
        shared, is_shared = None, False
        # An error in the first bytes can still be reported with a status.
        content = await _read(file, start, stop) if start < stop else memoryview(b"")
        try:
            await response.prepare(request)
            while start < stop:
                content = content or await _read(file, start, stop)
                self._writing[request.protocol] = version.last_used = time.monotonic()
                if shared := file.locate(start) if may_share else None:
                    is_shared = True
                count = await _write(request, response, content, shared)
                start, content = start + count, content[count:]
            await response.write_eof()
            if is_shared:
                self._unconfirmed[request.protocol] = key
        except Exception:  # a follower asks again from where the reply ended, and gets the cause
            self._abort(request.protocol)
        finally:
            self._writing.pop(request.protocol, None)
            del content, file, version, shared
        return response


async def _read(file: OfferedFile, start: int, stop: int) -> memoryview:
    return await _in_thread(file.read, start, stop) if file.blocks else file.read(start, stop)


async def _write(
    request: web.BaseRequest,
    response: web.StreamResponse,
    content: memoryview,
    shared: tuple[Segment, int] | None,
) -> int:
    """Send the first bytes of `content`, and return their count.

    With `shared`, which is the content's segment and its offset there, the bytes are not copied.
    """
    transport, count = request.transport, min(len(content), _WRITE_BYTES)
    if transport and shared:
        if not (transport.get_write_buffer_size() or transport.is_closing()):
            target, (segment, offset) = transport.get_extra_info("socket"), shared
            if sent := send_from_file(target.fileno(), segment.fd, offset, len(content)):
                await asyncio.sleep(0)
                return sent
        # The socket is full. Queue a few bytes, and wait until it has taken them.
        transport.set_write_buffer_limits(0)
        count = min(count, 1024)
    await response.write(content[:count])
    await request.writer.drain()
    await asyncio.sleep(0)  # a fast follower must not keep the others waiting
    return count


def _response_for(
    request: web.BaseRequest, key: VersionId, size: int
) -> tuple[web.StreamResponse, int, int] | web.Response:
    """Return an empty response with the byte range to send, or a complete refusal."""
    tag = f'"{xxhash.xxh3_64_hexdigest(str(key.token).encode(errors="replace"))}"'
    if not {"*", tag} & {x.strip() for x in request.headers.get("If-Match", "*").split(",")}:
        return _text(412, "The version has been replaced.")
    headers = {"ETag": tag, "Accept-Ranges": "bytes", "Cache-Control": "private, no-cache"}
    match, start, stop = _RANGE.fullmatch(request.headers.get("Range", "")), 0, size
    if match and any(match.groups()) and request.headers.get("If-Range", tag) == tag:
        first, last = match.groups()
        start = int(first) if first else max(0, size - int(last))
        stop = min(size, int(last) + 1) if first and last else size
        if start >= stop:
            return _text(416, "The file has no such bytes.", **{"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    response = web.StreamResponse(
        status=206 if "Content-Range" in headers else 200, headers=headers
    )
    response.content_type, response.content_length = "application/octet-stream", stop - start
    response.headers["X-Content-Type-Options"] = "nosniff"
    return response, start, stop


async def _connect(
    connection: web.RequestHandler, accepted: socket.socket, tls: ssl.SSLContext | None
) -> None:
    try:
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: connection, accepted, ssl=tls)
    except Exception:  # the TLS handshake has failed
        accepted.close()
