"""The HTTP client of a follower.

It uses the standard library, which needs no extra and can receive straight into an array's memory.
Everything that a server sends is untrusted, and no error message contains the token.
"""

import errno
import io
import ipaddress
import math
import os
import re
import socket
import ssl
import time
import weakref
from base64 import b64encode
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, quote, unquote, urlencode, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from float_array._runtime import process_hooks
from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import printable
from float_array._runtime.pool import Pool
from float_array.errors import FormatError
from float_array.storage.remote.errors import Refused, Transient, redact
from float_array.storage.remote.obstore_client import retry_config
from float_array.system import hostname

T = TypeVar("T")

# Tells our server that the client verifies every block, so that it may send without a copy.
VERIFIES_HEADER = "Float-Array-Verifies"

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 30  # a request fails if the server sends nothing for this long
_CANCEL_SECONDS = 0.5  # how often a blocked read checks whether it was cancelled
_MAX_REDIRECTS = 5
_MAX_IDLE_CONNECTIONS = 6
_MAX_MESSAGE_BYTES = 1000
_READ_BYTES = 1 << 20
_SLOW_READ_BYTES = 32 << 10  # on a slow link, so that a download does not seem to have stalled
_OPTIONS = ("ca_file", "retry_config", "ssl_context")
_NETWORK_ERRORS = (OSError, HTTPException, ValueError, OverflowError)

# Requests run on these threads, so that the caller can react to Ctrl-C and to its timeout. The
# interpreter does not wait for them at exit.
threads = Pool(1024, max_idle=8)


class _Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: SplitResult) -> "_Origin | None":
        """Return the scheme, host and port of a URL, or None if it is not a valid HTTP URL."""
        with suppress(ValueError):
            if url.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", url.hostname or ""):
                default = 443 if url.scheme == "https" else 80
                return cls(url.scheme, url.hostname or "", url.port or default)
        return None


def _split(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:
        return urlsplit("")


def _without_login(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"


def _basic_login(url: SplitResult) -> str | None:
    """Return the value of an authorization header for the user name and password in a URL."""
    if not (url.username or url.password):
        return None
    login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return f"Basic {b64encode(login.encode()).decode()}"


def _proxy_for(origin: _Origin) -> SplitResult | None:
    """Return the proxy that the environment sets for a server. This machine never needs one."""
    with suppress(ValueError):
        if (address := ipaddress.ip_address(origin.host)).is_loopback or address.is_unspecified:
            return None
    proxy = getproxies().get(origin.scheme)
    if not proxy or origin.host in ("localhost", hostname().lower()):
        return None
    if proxy_bypass(f"{origin.host}:{origin.port}"):
        return None
    return _split(proxy if "://" in proxy else f"http://{proxy}")


def _close_all(idle: list[tuple[Any, HTTPConnection]]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop()[1].close()


class Client:
    """The address of a channel on a web server, its token, and the idle connections to it.

    Attributes:
        root: The channel's URL without the token and the query string, for use in messages.
        retry_seconds: How long a server may fail before the follower gives up.
        lacks_list: Whether the user has been warned that the server has no version list.
    """

    lacks_list = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = parts = _split(url)
        origin = _Origin.of(parts)
        # An unescaped "/", "?" or "#" in the token would make a part of it look like a path.
        if origin is None or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError(
                "The channel's URL is not valid. Write it as http://:TOKEN@host:port, and "
                'percent-encode the token, as urllib.parse.quote(token, safe="") does.'
            )
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ValueError(
                f"{unknown[0]} is not among the storage_options of a channel on a web server. "
                f"They are {', '.join(_OPTIONS)}."
            )
        self._origin, self._login = origin, _basic_login(parts)
        self._base = _without_login(parts) + quote(parts.path.rstrip("/"), safe="/%:+,=")
        self.root = printable(self._base)
        self.retry_seconds: float = retry_config(options)["retry_timeout"].total_seconds()
        self._ca_file, self._tls = options.get("ca_file"), options.get("ssl_context")
        self._idle: list[tuple[tuple[object, _Origin], HTTPConnection]] = []
        weakref.finalize(self, _close_all, self._idle)

    def url_of(self, name: str, query: Mapping[str, object]) -> str:
        """Return the URL of a file in the channel's folder, without the token."""
        both = filter(
            None, [quote(self._url.query, safe="%&=+/:,;"), urlencode(query, errors="replace")]
        )
        return f"{self._base}/{quote(name, errors='surrogatepass')}?{'&'.join(both)}"

    def redacted(self, text: str) -> str:
        """Return a text that came from a server in a form that is safe to put in a message."""
        password, login = self._url.password or "", (self._login or "").removeprefix("Basic ")
        return printable(redact([password, unquote(password), login, self._url.query], text))

    def login_for(self, origin: _Origin) -> dict[str, str]:
        """Return the header with the token, or no header if `origin` is another server."""
        return {"Authorization": self._login} if self._login and origin == self._origin else {}

    def take_idle(self, origin: _Origin) -> HTTPConnection | None:
        for entry in self._idle[::-1]:
            if entry[0] == (process_hooks.process, origin):  # a forked child needs new connections
                with suppress(ValueError):  # another thread has taken it
                    self._idle.remove(entry)
                    return entry[1]
        return None

    def keep_idle(self, origin: _Origin, connection: HTTPConnection) -> None:
        if connection.sock is not None:
            self._idle.append(((process_hooks.process, origin), connection))
        if len(self._idle) > _MAX_IDLE_CONNECTIONS:
            with suppress(IndexError):
                self._idle.pop(0)[1].close()

    def new_connection(self, origin: _Origin, proxy: SplitResult | None) -> HTTPConnection:
        """Return a connection to a server that is not opened yet."""
        peer = origin if proxy is None else _Origin.of(proxy)
        if peer is None or (proxy is not None and peer.scheme != "http"):
            raise ConnectionError(
                f"{self.root} cannot be reached through the proxy in {origin.scheme}_proxy, "
                "which is not an http:// URL. Add the server's name to no_proxy."
            )
        if origin.scheme == "http":
            return HTTPConnection(peer.host, peer.port, _CONNECT_SECONDS)
        self._tls = self._tls or ssl.create_default_context(cafile=self._ca_file)
        secure = HTTPSConnection(peer.host, peer.port, timeout=_CONNECT_SECONDS, context=self._tls)
        if proxy is not None:
            secure.set_tunnel(origin.host, origin.port, _proxy_login(proxy))
        return secure

    def close_idle(self) -> None:
        _close_all(self._idle)

    def gave_up(self, error: Transient, seconds: float) -> ConnectionError:
        """Return the error for a server that has failed for longer than `seconds`."""
        return ConnectionError(
            f"{error} It was retried for {seconds:g} s. Check the address, the server "
            "and the network."
        )


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    return {"Proxy-Authorization": login} if (login := _basic_login(proxy)) else {}


class Session:
    """The requests of one task, such as the download of a version. Any thread can cancel them.

    Attributes:
        last_received: When the task last made progress, or received many bytes.
    """

    def __init__(self, client: Client, max_retry_seconds: float = math.inf) -> None:
        self.client, self._is_cancelled = client, False
        self._retry_seconds = min(client.retry_seconds, max_retry_seconds)
        self._sockets: set[socket.socket] = set()
        self._pid = os.getpid()
        self._read_bytes = _SLOW_READ_BYTES  # grows while the link proves to be fast
        self.note_progress()

    def note_progress(self) -> None:
        """Record that a part of the task is done, and will not have to be repeated."""
        self._last_progress = self.last_received = time.monotonic()

    def cancel(self) -> None:
        """Interrupt the running requests, and make all later requests raise CancelledError."""
        self._is_cancelled = True
        if self._pid != os.getpid():  # in a forked child, the connections are the parent's
            return
        for each in list(self._sockets):
            with suppress(OSError):  # SSLSocket.shutdown would free state that a reader is using
                socket.socket.shutdown(each, socket.SHUT_RDWR)

    def check(self) -> None:
        check_cancelled()
        if self._is_cancelled:
            raise CancelledError("The download was cancelled.")

    def retry(self, attempt: Callable[[], T]) -> T:
        """Return `attempt()`, and repeat it after a temporary failure.

        Raises ConnectionError once the task has made no progress for `client.retry_seconds`.
        """
        pause = 0.01
        while True:
            try:
                return attempt()
            except Transient as error:
                self.check()
                if time.monotonic() - self._last_progress > self._retry_seconds:
                    raise self.client.gave_up(error, self._retry_seconds) from None
            time.sleep(pause := min(2 * pause, 0.5))

    def read(self, name: str, query: Mapping[str, object], limit: int) -> bytes:
        """Download a JSON object that may change, past any cache, with one attempt."""
        with closing(self.get(name, query, {"Cache-Control": "no-cache"})) as reply:
            content = reply.read(limit + 1)
        # A body with no stated length ends with the connection, which may have been cut.
        has_length = reply.header("Content-Length") or reply.header("Transfer-Encoding")
        if len(content) <= limit and not has_length and not content.rstrip().endswith(b"}"):
            raise reply.incomplete()
        if len(content) > limit:
            raise FormatError(
                f"{reply.name} is over the limit of {limit:,} bytes. Check that the URL names a "
                "channel."
            )
        return content

    def get(self, name: str, query: Mapping[str, object], headers: Mapping[str, str]) -> "Reply":
        """Request a file of the channel once, and follow redirects. The caller closes the reply.

        Raises Transient if another attempt may succeed.
        """
        url = self.client.url_of(name, query)
        label = printable(f"{self.client.root}/{name[:300]}")
        for _ in range(1 + _MAX_REDIRECTS):
            reply = self._send(_split(url), headers, label)
            if reply.status in (200, 206):
                return reply
            with closing(reply):
                location = reply.header("Location")
                if reply.status not in (301, 302, 303, 307, 308) or not location:
                    raise reply.error()
            try:
                url = urljoin(url, quote(location, safe="%/:?&=@[]+,;~!$'()*#"))
            except ValueError:
                break
        raise Refused(f"A request for {label} was redirected too often, or to no valid URL.")

    def _send(self, url: SplitResult, headers: Mapping[str, str], label: str) -> "Reply":
        if (origin := _Origin.of(url)) is None:
            raise Refused(f"A request for {label} was redirected to no valid http(s) URL.")
        target, proxy = f"{url.path or '/'}?{url.query}".rstrip("?"), _proxy_for(origin)
        headers = {**headers, **self.client.login_for(origin)}
        if proxy is not None and origin.scheme == "http":
            target, headers = _without_login(url) + target, headers | _proxy_login(proxy)
        while True:
            self.check()
            idle = self.client.take_idle(origin)
            connection = idle or self.client.new_connection(origin, proxy)
            reply = Reply(self, origin, connection, label)
            try:
                reply.request(target, headers)
                return reply
            except _NETWORK_ERRORS as error:
                reply.close()
                if idle is not None and not isinstance(error, TimeoutError):
                    continue  # the server has closed the idle connection
                failure = _translated(error, label, through_proxy=proxy is not None)
            except BaseException:
                reply.close()
                raise
            raise failure  # outside `except`, because the original error may quote the request


def _translated(error: Exception, name: str, through_proxy: bool = False) -> OSError:
    """Return the error to raise for a failed request, which quotes nothing from the request."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return ConnectionError(
            f"The certificate of {name} is not trusted: {error.verify_message}. Name the "
            'certificate authority in storage_options={"ca_file": ...} or in SSL_CERT_FILE.'
        )
    if isinstance(error, TimeoutError):
        cause = "it timed out"
    elif isinstance(error, OSError):
        cause = error.strerror or "the connection was closed or refused"
    else:
        cause = "the reply is not valid HTTP"
    route = " through the environment's proxy (see no_proxy)" if through_proxy else ""
    return Transient(f"A request for {name}{route} failed: {cause}.")


class _Receiver(io.RawIOBase):
    """Reads from a socket until its session is cancelled, or the server is silent for too long.

    On Windows, `shutdown` does not wake a thread that is blocked in a read, so each wait is short.
    """

    def __init__(self, sock: socket.socket, session: Session) -> None:
        self._socket, self._session = sock, session
        self._file = sock.makefile("rb", 0)  # keeps the socket open after its connection is closed
        sock.settimeout(min(_CANCEL_SECONDS, _SILENCE_SECONDS))

    def readable(self) -> bool:
        return True

    def readinto(self, out: Any) -> int:
        deadline = time.monotonic() + _SILENCE_SECONDS
        while True:
            try:
                return self._socket.recv_into(out)
            except TimeoutError:
                if self._session._is_cancelled:
                    return 0
                if time.monotonic() >= deadline:
                    raise

    def close(self) -> None:
        self._file.close()
        super().close()


class _Response(HTTPResponse):
    """A response that raises if the connection ends inside its headers, unlike the base class."""

    def __init__(self, session: Session, sock: socket.socket, *args: Any, **keywords: Any) -> None:
        source: Any = SimpleNamespace(
            makefile=lambda _: io.BufferedReader(_Receiver(sock, session))
        )
        super().__init__(source, *args, **keywords)

    def begin(self) -> None:
        file = self.fp

        def readline(limit: int) -> bytes:
            if not (line := file.readline(limit)).endswith(b"\n") and len(line) < limit:
                raise ConnectionResetError
            return line

        strict: Any = SimpleNamespace(readline=readline, close=file.close)
        try:
            self.fp = strict
            super().begin()
        finally:
            if self.fp is strict:
                self.fp = file


class Reply:
    """One request's use of a connection, and the server's answer, whose body is read in order."""

    _response: HTTPResponse

    def __init__(
        self, session: Session, origin: _Origin, connection: HTTPConnection, name: str
    ) -> None:
        self._session, self._origin, self._connection = session, origin, connection
        self._socket: socket.socket | None = None
        self.name, self.status = name, 0

    def request(self, target: str, headers: Mapping[str, str]) -> None:
        if self._connection.sock is None:
            self._connection.connect()
        self._socket = self._connection.sock
        self._socket.settimeout(_SILENCE_SECONDS)
        self._session._sockets.add(self._socket)
        self._session.check()
        respond: Any = partial(_Response, self._session)
        self._connection.response_class = respond
        self._connection.request("GET", target, headers=headers)
        self._response = self._connection.getresponse()
        self.status = self._response.status

    def header(self, name: str) -> str:
        return self._response.getheader(name) or ""

    def _receive(self, out: memoryview) -> int:
        try:
            session, start = self._session, time.monotonic()
            count = self._response.readinto(out[: session._read_bytes])
            if count >= _SLOW_READ_BYTES:
                session.last_received = now = time.monotonic()
                larger = min(4 * session._read_bytes, _READ_BYTES)
                session._read_bytes = larger if now - start < 0.1 else _SLOW_READ_BYTES
            return count
        except _NETWORK_ERRORS as error:
            failure = _translated(error, self.name)
        raise failure

    def read_into(self, out: memoryview) -> None:
        """Fill `out` with the next bytes of the body, or raise Transient."""
        while out:
            if not (count := self._receive(out)):
                raise self.incomplete()
            out = out[count:]

    def skip(self, count: int) -> None:
        scratch = memoryview(bytearray(min(count, _READ_BYTES)))
        for at in range(0, count, _READ_BYTES):
            self.read_into(scratch[: count - at])

    def read(self, limit: int) -> bytes:
        """Return the rest of the body, or its first `limit` bytes."""
        content, scratch = bytearray(), memoryview(bytearray(1 << 16))
        while len(content) < limit and (count := self._receive(scratch[: limit - len(content)])):
            content += scratch[:count]
        if len(content) < limit and self._response.length:
            raise self.incomplete()
        return bytes(content)

    def incomplete(self) -> Transient:
        return Transient(f"A request for {self.name} failed: the reply ended early.")

    def error(self) -> Exception:
        """Return the exception for a reply whose status is an error."""
        status, text = self.status, ""
        if self.header("Content-Type").startswith("text/plain"):
            # Only a complete message is shown, because a truncated token could not be redacted.
            content = self.read(_MAX_MESSAGE_BYTES)
            text = content.decode(errors="replace") if len(content) < _MAX_MESSAGE_BYTES else ""
            text = self._session.client.redacted(text.strip().rstrip("."))
        answer = f"the server answered {status}" + (f" ({text})" if text else "")
        if status in (404, 410):
            return FileNotFoundError(errno.ENOENT, "No such file", self.name)
        if status in (401, 403, 407):
            cause = f"Access was denied: {answer}. Check the token, as in http://:TOKEN@host:port"
            return PermissionError(errno.EACCES, cause, self.name)
        if status in (408, 429) or status >= 500:
            return Transient(f"A request for {self.name} failed: {answer}.")
        if status in (416, 422):
            return FormatError(f"{self.name} is damaged or cannot be served: {answer}.")
        return Refused(f"A request for {self.name} was refused: {answer}.")

    def close(self) -> None:
        """Keep the connection for another request if the body was read to its end."""
        self._session._sockets.discard(self._socket)
        self._connection.response_class = HTTPResponse  # an idle connection must hold no session
        if self.status:
            is_complete = self._response.isclosed() and not self._response.length
            self._response.close()
            if is_complete and not self._session._is_cancelled:
                return self._session.client.keep_idle(self._origin, self._connection)
        self._connection.close()
