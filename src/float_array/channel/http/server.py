"""The HTTP server of a channel, which runs on a thread of the process that calls `serve`."""

import asyncio
import os
import secrets
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn, Self
from urllib.parse import quote

from float_array._runtime import process_hooks
from float_array._runtime.cell import Cell
from float_array._runtime.imports import import_lazily, require_extra
from float_array._runtime.messages import log, printable
from float_array._runtime.pool import start_thread
from float_array.channel.backend import ChannelBackend
from float_array.channel.http.catalog import Catalog
from float_array.system import hostname

_DRAIN_SECONDS = 5.0  # how long `close` lets the running downloads continue
_MAX_TOKEN_BYTES = 1024


class Server:
    """A running HTTP server of one channel, as `Channel.serve` returns it.

    The server runs until it is closed or the process exits. Leaving a `with` block closes it.

    Attributes:
        url: The URL to give to `Channel`, such as "http://:TOKEN@127.0.0.1:7000". It contains the
            token, so treat it as a secret. `repr` does not show the token.
        port: The TCP port that the server listens on.
    """

    def __init__(
        self,
        backend: ChannelBackend,
        on_commit: list[Callable[[], object]],
        is_idle: Callable[[], bool],
        host: str,
        port: int,
        token: str | None,
        ssl_context: ssl.SSLContext | None,
    ) -> None:
        token = secrets.token_urlsafe(32) if token is None else _checked_token(token)
        if ssl_context is not None and (
            not isinstance(ssl_context, ssl.SSLContext)
            or ssl_context.protocol == ssl.PROTOCOL_TLS_CLIENT
        ):
            raise ValueError(
                "ssl_context must be a server's SSLContext. Create it with "
                "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), and load a certificate."
            )
        require_extra("aiohttp", "serve", "Serving a channel")
        app_class = import_lazily("float_array.channel.http.app").App
        self._listener = _listen(host, port)
        address, self.port = self._listener.getsockname()[:2]
        name = hostname() if address in ("0.0.0.0", "::") else host.strip("[]")
        self._address = f"{f'[{name}]' if ':' in name else name}:{self.port}"
        self._scheme = "http" if ssl_context is None else "https"
        self.url = f"{self._scheme}://:{quote(token, safe='')}@{self._address}"
        self._process = process_hooks.process
        self._app: Any = None
        self._stop, self._stopped, started = Future[float](), Cell[None](), Cell[None]()

        async def serve() -> None:
            self._app = app = app_class(Catalog(backend), token, is_idle)
            on_commit.append(app.on_commit)
            try:
                started.resolve(None)
                await app.serve(self._listener, ssl_context, asyncio.wrap_future(self._stop))
            finally:
                on_commit.remove(app.on_commit)

        def run() -> None:
            try:
                with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop, debug=False) as runner:
                    runner.run(serve())
            except Exception as error:
                if not started.fail(error):
                    log.exception("The server at %s has stopped.", self._address)
            finally:
                self._listener.close()
                self._app = None
                _servers.discard(self)
                self._stopped.resolve(None)

        _servers.add(self)
        try:
            start_thread(run)
            started.result()
        except BaseException:
            self._request_stop(0.0)
            raise

    def close(self) -> None:
        """Stop the server, and block until its port is free. The channel stays open.

        Unfinished publishes and running downloads together get up to 5 seconds to finish. Followers
        then keep trying to reconnect, so a new server with the same port and token can take over.
        """
        self._close(_DRAIN_SECONDS)

    def _close(self, drain_seconds: float) -> None:
        if self._process is process_hooks.process:  # in a forked child, the server is the parent's
            self._request_stop(drain_seconds)
            self._stopped.result()

    def _request_stop(self, drain_seconds: float) -> None:
        with suppress(Exception):  # it has been requested before
            self._stop.set_result(drain_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(_DRAIN_SECONDS if error is None else 0.0)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A server cannot be pickled. Send its `url` to the other process.")

    def __repr__(self) -> str:
        state = " (closed)" if self._stopped.done else ""
        return f"<Server at {self._scheme}://{self._address}{state}>"


def _checked_token(token: str) -> str:
    with suppress(UnicodeEncodeError):
        if isinstance(token, str) and 0 < len(token.encode()) <= _MAX_TOKEN_BYTES:
            return token
    raise ValueError(
        f"A token is a string of 1 to {_MAX_TOKEN_BYTES:,} bytes of UTF-8. The server always needs "
        "one, so omit it to get a random token."
    )


def _listen(host: str, port: int) -> socket.socket:
    if not (isinstance(host, str) and host):
        raise ValueError('host is an address, such as "127.0.0.1", or "0.0.0.0" for all of them.')
    if type(port) is bool or not 0 <= port < 1 << 16:
        raise ValueError(f"port is a number from 1 to 65535, or 0 for any free port, not {port!r}.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda x: x[0] != socket.AF_INET)
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=both)
    except OSError as error:
        cause = str(error.strerror).partition(" (while attempting")[0]
        text = f"The server cannot listen on {printable(host)}, port {port}: {cause}."
        raise OSError(error.errno, f"{text} Choose another host or port.") from None


_servers: set[Server] = set()
_inherited: list[Server] = []  # never freed, because their event loops share state with the parent


@process_hooks.after_fork
def _leave_to_parent() -> None:
    """Give up a forked child's copies of the sockets, which would keep the port and the peers."""
    _inherited.extend(_servers)
    while _servers:
        server = _servers.pop()
        app = server._app
        descriptors = [server._listener.fileno(), *(app.descriptors() if app else ())]
        with open(os.devnull, "rb") as nothing:  # the objects still own these numbers
            for fd in descriptors:
                if fd >= 0:
                    os.dup2(nothing.fileno(), fd, inheritable=False)
        if app:
            app.forget_versions()


@process_hooks.last_at_exit
def _close_at_exit() -> None:
    for server in list(_servers):
        server.close()
