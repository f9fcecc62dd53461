"""Loopback servers that stand between a follower and a channel, or serve a run's folder."""

import re
import socket
import threading
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import partial
from http.client import HTTPConnection
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from tests.support import PATIENCE

MIB = 1 << 20


def large(seed, count=6, size=MIB):
    """Return random weights that take several requests to download."""
    rng = np.random.default_rng(seed)
    return {f"layer.{i}": rng.integers(1 << 62, size=size // 8) for i in range(count)}


def retrying(seconds):
    return {"retry_config": {"retry_timeout": timedelta(seconds=seconds)}}


@contextmanager
def requesting(server, path, method="GET", headers=None, token=True):
    """Send a request to our server exactly as given, and yield the unread response."""
    url = urlsplit(server.url)
    login = {"Authorization": f"Bearer {url.password}"} if token else {}
    with closing(HTTPConnection(url.hostname, url.port, timeout=PATIENCE)) as connection:
        connection.request(method, path, headers=login | (headers or {}))
        with connection.getresponse() as response:
            yield response


def ask(server, path, **options):
    with requesting(server, path, **options) as response:
        return response.status, response.read()


class Static(SimpleHTTPRequestHandler):
    """The handler of `python -m http.server`, which ignores `Range`."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(self)
        with suppress(ConnectionError):
            if not self.server.intercept(self):
                self.answer()

    def answer(self):
        super().do_GET()

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)
        return True


class Ranged(Static):
    """A static server with ranges and persistent connections."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def content(self):
        path = Path(self.translate_path(self.path))
        with suppress(OSError):
            return path.read_bytes()

    def answer(self):
        if (content := self.content()) is None:
            return self.reply(404)
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(200, content)
        start, body = int(match[1]), content[int(match[1]) : int(match[2]) + 1]
        self.reply(206, body, Content_Range=f"bytes {start}-{start + len(body) - 1}/{len(content)}")


class Caching(Ranged):
    """A cache that ignores `Cache-Control`, and keeps the first answer for each URL forever."""

    def content(self):
        return vars(self.server).setdefault("cache", {}).setdefault(self.path, super().content())


@contextmanager
def static(folder, handler=Static, intercept=lambda request: False):
    """Serve a folder. `intercept` may answer a request itself, and then returns True."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.requests, server.intercept = [], intercept
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class Relay:
    """A TCP relay to our server, which counts the bytes that the server sends, and can harm them.

    `on_bytes(count, data)` gets the count so far. It returns the bytes to pass on, or None to cut
    the connection, and it may block.
    """

    def __init__(self, server, on_bytes=lambda count, data: data):
        self.count, self.on_bytes, self._port, self._sockets = 0, on_bytes, server.port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{server.url.rpartition(':')[0]}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self._sockets.append(far := socket.create_connection(("127.0.0.1", self._port)))
                for pair in [(near, far, False), (far, near, True)]:
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target, from_server):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if from_server:
                    self.count += len(data)
                    if (data := self.on_bytes(self.count, data)) is None:
                        break
                target.sendall(data)
        _shut(source, target)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Gate:
    """An `on_bytes` for a relay that passes `limit` bytes, and holds the rest until opened."""

    def __init__(self, limit):
        self.limit, self.reached, self.opened = limit, threading.Event(), threading.Event()

    def __call__(self, count, data):
        if count > self.limit:
            self.reached.set()
            self.opened.wait(PATIENCE)
        return data
