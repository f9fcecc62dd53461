"""The client that sends requests through obstore. It retries them, and works after a fork."""

import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from itertools import count
from typing import Any, Literal, TypeVar
from urllib.parse import quote
from weakref import WeakSet

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.imports import require_extra
from float_array._runtime.messages import printable
from float_array._runtime.process_hooks import after_fork
from float_array.storage.remote.errors import NoCredentials, Transient, redact, translate_error
from float_array.storage.remote.options import (
    Options,
    environment_for,
    retry_config,
    store_keywords,
    strings_in,
    unsigned_url,
    with_headers,
)
from float_array.system.memory import create_memory_file
from float_array.system.process import descriptor_path

T = TypeVar("T")
Purpose = Literal["read", "write", "multipart", "lock"]

# A server sends nothing during an upload, so writes need a long timeout. A lock must be renewed
# before it expires, so its requests need a short one.
_READ_TIMEOUTS = {"read": "30s", "write": "5min", "multipart": "5min", "lock": "5s"}
_STORE_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_MAX_CACHED_CLIENTS = 16
_MIN_ATTEMPTS = 3  # even after the deadline, and even if the server has never answered
_CHUNK_BYTES = 1 << 20  # malloc would keep larger buffers for each thread after they are freed

_reached: set[str] = set()  # the stores that have answered a request of this process


class Client:
    """A pool of connections to one bucket or website. Get one with `client_for`."""

    def __init__(self, root: str, options: Options, environment: Options, purpose: Purpose) -> None:
        self.recipe = root, dict(options), environment, purpose
        self._obstore = _extension()
        self._retries = retry_config(options)
        self._identity = repr(self.recipe[:3])
        values = [
            x for name, x in {**environment, **options}.items() if "region" not in name.lower()
        ]
        self._secrets = strings_in([root, *values])
        timeouts = {"read_timeout": _READ_TIMEOUTS[purpose]}
        keywords = store_keywords(root, options, environment, timeouts)
        self._client_options = keywords["client_options"]
        # obstore sends the parts of an upload by itself, so only it can retry a single part.
        retries = self._retries | ({} if purpose == "multipart" else {"max_retries": 0})
        scheme, _, bucket = root.partition("://")
        kind = getattr(self._obstore._store, _STORE_CLASSES.get(scheme, "HTTPStore"))
        # S3Store.from_url rejects the key that overrides AWS_ENDPOINT_URL_S3.
        create = partial(kind, bucket) if scheme == "s3" else partial(kind.from_url, root)
        _all_clients.add(self)
        try:
            self._store = create(retry_config=retries, **keywords)
            return
        except Exception as error:
            cause = redact(self._secrets, str(error).partition("\n")[0])
        raise ValueError(
            f"{without_secrets(root)} cannot be reached with these storage_options and this "
            f"environment: {printable(cause[:300])}"
        )

    @property
    def has_connected(self) -> bool:
        """Whether the server has ever answered a request that had this client's settings."""
        return self._identity in _reached

    def with_headers(self, headers: Mapping[str, str]) -> "Client":
        """Return a new client that also sends `headers`, for which obstore has no argument."""
        root, options, environment, purpose = self.recipe
        return Client(root, with_headers(options, headers), environment, purpose)

    def call(self, url: str, function: str, *args: Any, **keywords: Any) -> Any:
        """Call the obstore function with this name, with retries. `url` is for error messages."""
        return self.retry(partial(self.call_once, url, function, *args, **keywords))

    def call_once(self, url: str, function: str, *args: Any, **keywords: Any) -> Any:
        """Call the obstore function with this name, without retries."""
        return self.run(url, getattr(self._obstore, function), self._store, *args, **keywords)

    def chunks(self, url: str, reply: Any) -> Iterator[Any]:
        """Iterate over the body of a reply from obstore's `get`, about 1 MiB at a time."""
        return iter(partial(self.run, url, next, reply.stream(_CHUNK_BYTES), b""), b"")

    def run(self, url: str, fn: Callable[..., T], *args: Any, **keywords: Any) -> T:
        """Call `fn`, and replace an obstore error with a translated error that names `url`."""
        try:
            return fn(*args, **keywords)
        except (TypeError, MemoryError):
            raise
        except Exception as error:
            kind, text = type(error).__name__, str(error)
        # Raised outside `except`, so that the original error and its secrets are not chained.
        raise translate_error(url, kind, text, self._secrets)

    def retry(self, attempt: Callable[[], T]) -> T:
        """Return the result of `attempt`, retrying transient failures with exponential backoff."""
        backoff, deadline = self._retries["backoff"], None
        pause = backoff["init_backoff"].total_seconds()
        for attempts in count(1):
            try:
                result = attempt()
                break
            except (Transient, NoCredentials) as error:
                if isinstance(error, Transient) and error.reached_server:
                    _reached.add(self._identity)
                now = time.monotonic()
                deadline = deadline or now + self._retries["retry_timeout"].total_seconds()
                give_up = attempts >= _MIN_ATTEMPTS and (now > deadline or not self.has_connected)
                if give_up or attempts > self._retries["max_retries"]:
                    raise
            except OSError:
                _reached.add(self._identity)
                raise
            _sleep(random.Random().uniform(pause / 2, pause))
            pause = min(pause * backoff["base"], backoff["max_backoff"].total_seconds())
        _reached.add(self._identity)
        return result

    def download(self, url: str, key: str) -> Iterator[bytes]:
        """Yield a whole file through urllib, for a reply that lacks the length obstore requires."""
        from urllib import request

        root, options, environment, _ = self.recipe
        address = unsigned_url(root, quote(key), options, environment)
        address = address or self.call_once(url, "sign", "GET", key, timedelta(minutes=10))
        get = request.Request(address)
        for name, value in self._client_options.get("default_headers", {}).items():
            get.add_unredirected_header(name, value)
        proxy = self._client_options.get("proxy_url")
        opener = request.build_opener(request.ProxyHandler(proxy and {get.type: proxy}))
        with self.run(url, opener.open, get, timeout=30) as reply:
            yield from iter(partial(self.run, url, reply.read, _CHUNK_BYTES), b"")


def _sleep(seconds: float) -> None:
    """Sleep, but raise early if the calling job is cancelled."""
    for _ in range(steps := 1 + int(seconds * 10)):
        check_cancelled()
        time.sleep(seconds / steps)


def without_secrets(path: str | os.PathLike[str]) -> str:
    """Return a path for use in messages. An HTTP URL loses its login and its query string."""
    match = re.match(r"(https?://)(?:[^/?#]*@)?([^?#]*)", text := os.fspath(path))
    return match[1] + match[2] if match else text


_lock = threading.Lock()
_cached: list[Client] = []  # the most recently used first
_all_clients: WeakSet[Client] = WeakSet()
_was_imported_before_fork = False


def client_for(root: str, options: Options, purpose: Purpose = "read") -> Client:
    """Return a client for the store at `root`. Clients are cached, because connecting is slow."""
    settings = root, dict(options), environment_for(root), purpose
    with _lock:
        found = next((x for x in _cached if x.recipe == settings), None) or Client(*settings)
        _cached[:] = [found, *(x for x in _cached if x is not found)][:_MAX_CACHED_CLIENTS]
    return found


@after_fork
def _forget_clients() -> None:
    """Make a forked child create its own clients, and load its own copy of obstore."""
    global _lock, _was_imported_before_fork
    _lock, _was_imported_before_fork = threading.Lock(), "obstore" in sys.modules
    if _was_imported_before_fork:
        import ctypes

        # Leak the parent's clients. Freeing them would remove the parent's connections from the
        # epoll instance that both processes share.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_all_clients)))
    _all_clients.clear()
    _cached.clear()
    _extension.cache_clear()


@cache
def _extension() -> Any:
    """Return obstore's compiled extension module, in a form that works in this process.

    obstore starts its I/O threads once, and has no way to restart them. A forked child has no such
    threads, so its requests would hang. The child therefore loads a copy of the shared library,
    which starts new threads.
    """
    module = require_extra("obstore", "cloud", "Reading from a URL or saving to one")._obstore
    if not _was_imported_before_fork:
        return module
    import shutil
    import tempfile

    originals = {name: x for name, x in sys.modules.copy().items() if name.startswith("obstore")}
    # Prefer a file in memory, because /tmp may be mounted noexec. Its descriptor stays open: if a
    # later copy had the same path, the dynamic loader would return this copy instead.
    if (fd := create_memory_file()) is not None:
        path = descriptor_path(fd)
    else:
        descriptor, path = tempfile.mkstemp()
        os.close(descriptor)
    try:
        shutil.copyfile(module.__file__, path)
        loader = ExtensionFileLoader(module.__name__, path)
        loader.exec_module(copy := module_from_spec(ModuleSpec(loader.name, loader, origin=path)))
        return copy
    finally:
        sys.modules.update(originals)
        with suppress(OSError):
            os.unlink(path)
