"""obstore's clients: one for each store and purpose, with retries, and usable after a fork."""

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
from float_array.storage.remote import options as settings
from float_array.storage.remote.errors import NoCredentials, Transient, translated, without
from float_array.storage.remote.options import Options, environment_for
from float_array.system.memory import create_memory_file
from float_array.system.process import descriptor_path

T = TypeVar("T")
Purpose = Literal["read", "write", "multipart", "lock"]

# A lock must be renewed before it expires, so a stalled request for it is soon given up.
_READ_TIMEOUTS = {"read": "30s", "write": "5min", "multipart": "5min", "lock": "5s"}
_KINDS = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_KEPT_CLIENTS = 16
_LEAST_ATTEMPTS = 3  # however long each takes, and for a server that has never been reached
_CHUNK_BYTES = 1 << 20  # malloc would hold on to longer buffers of obstore's, for each thread

_reached: set[str] = set()  # the stores that have answered this process


class Client:
    """A pool of connections to one bucket or site, in this process."""

    def __init__(self, root: str, options: Options, environment: Options, purpose: Purpose) -> None:
        self.recipe = root, dict(options), environment, purpose
        self._obstore = _extension()
        self._retries = settings.retry_config(options)
        self._identity = repr(self.recipe[:3])
        self._secrets = settings.strings_in(
            [
                root,
                *(
                    x
                    for name, x in {**environment, **options}.items()
                    if "region" not in name.lower()
                ),
            ]
        )
        timeouts = {"read_timeout": _READ_TIMEOUTS[purpose]}
        keywords = settings.store_keywords(root, options, environment, timeouts)
        self._client_options = keywords["client_options"]
        # obstore sends the parts of an upload by itself, so only it can retry a single part.
        retries = self._retries | ({} if purpose == "multipart" else {"max_retries": 0})
        scheme, _, bucket = root.partition("://")
        kind = getattr(self._obstore._store, _KINDS.get(scheme, "HTTPStore"))
        # S3Store.from_url rejects the key that overrides AWS_ENDPOINT_URL_S3.
        create = partial(kind, bucket) if scheme == "s3" else partial(kind.from_url, root)
        _living.add(self)
        try:
            self._store = create(retry_config=retries, **keywords)
            return
        except Exception as error:
            cause = without(self._secrets, str(error).partition("\n")[0])
        raise ValueError(
            f"{without_secrets(root)} cannot be reached with these storage_options and this "
            f"environment: {printable(cause[:300])}"
        )

    @property
    def has_connected(self) -> bool:
        return self._identity in _reached

    def with_headers(self, headers: Mapping[str, str]) -> "Client":
        """A new client, for a request with headers that obstore has no argument for."""
        root, options, environment, purpose = self.recipe
        return Client(root, settings.with_headers(options, headers), environment, purpose)

    def call(self, url: str, function: str, *args: Any, **keywords: Any) -> Any:
        """One of obstore's functions, retried. Errors name `url`."""
        return self.retry(partial(self.call_once, url, function, *args, **keywords))

    def call_once(self, url: str, function: str, *args: Any, **keywords: Any) -> Any:
        return self.run(url, getattr(self._obstore, function), self._store, *args, **keywords)

    def chunks(self, url: str, reply: Any) -> Iterator[Any]:
        """The body of a reply to "get"."""
        return iter(partial(self.run, url, next, reply.stream(_CHUNK_BYTES), b""), b"")

    def run(self, url: str, fn: Callable[..., T], *args: Any, **keywords: Any) -> T:
        """Call `fn`, and translate its error, which must not stay on as the context of ours."""
        try:
            return fn(*args, **keywords)
        except (TypeError, MemoryError):
            raise
        except Exception as error:
            kind, text = type(error).__name__, str(error)
        raise translated(url, kind, text, self._secrets)

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it has no transient failure, with exponential backoff."""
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
                hopeless = now > deadline or not self.has_connected
                if attempts > self._retries["max_retries"] or (
                    hopeless and attempts >= _LEAST_ATTEMPTS
                ):
                    raise
            except OSError:
                _reached.add(self._identity)
                raise
            _sleep(random.Random().uniform(pause / 2, pause))
            pause = min(pause * backoff["base"], backoff["max_backoff"].total_seconds())
        _reached.add(self._identity)
        return result

    def download(self, url: str, key: str) -> Iterator[bytes]:
        """A whole file through urllib, which accepts a reply with no length, unlike obstore."""
        from urllib import request

        root, options, environment, _ = self.recipe
        address = settings.unsigned_url(root, quote(key), options, environment)
        wanted = request.Request(
            address or self.call_once(url, "sign", "GET", key, timedelta(minutes=10))
        )
        for name, value in self._client_options.get("default_headers", {}).items():
            wanted.add_unredirected_header(name, value)
        proxy = self._client_options.get("proxy_url")
        opener = request.build_opener(request.ProxyHandler(proxy and {wanted.type: proxy}))
        with self.run(url, opener.open, wanted, timeout=30) as reply:
            yield from iter(partial(self.run, url, reply.read, _CHUNK_BYTES), b"")


def _sleep(seconds: float) -> None:
    for _ in range(steps := 1 + int(seconds * 10)):
        check_cancelled()
        time.sleep(seconds / steps)


def without_secrets(path: str | os.PathLike[str]) -> str:
    """A path as messages show it: a web address loses its password and its query."""
    match = re.match(r"(https?://)(?:[^/?#]*@)?([^?#]*)", text := os.fspath(path))
    return match[1] + match[2] if match else text


_lock = threading.Lock()
_recent: list[Client] = []
_living: WeakSet[Client] = WeakSet()
_inherited = False


def client_for(root: str, options: Options, purpose: Purpose = "read") -> Client:
    """The same one for the same settings, since a new one has to connect and to log in."""
    recipe = root, dict(options), environment_for(root), purpose
    with _lock:
        found = next((each for each in _recent if each.recipe == recipe), None) or Client(*recipe)
        _recent[:] = [found, *(each for each in _recent if each is not found)][:_KEPT_CLIENTS]
    return found


@after_fork
def _start_afresh() -> None:
    global _lock, _inherited
    _lock, _inherited = threading.Lock(), "obstore" in sys.modules
    if _inherited:
        import ctypes

        # Never freed: that would take the parent's connections out of the poller that both share.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_living)))
    _living.clear()
    _recent.clear()
    _extension.cache_clear()


@cache
def _extension() -> Any:
    """obstore's compiled module.

    Its threads start once, and are gone after a fork, where any request would hang. So a forked
    child loads a copy of the file, which starts its own.
    """
    module = require_extra("obstore", "cloud", "Reading from a URL or saving to one")._obstore
    if not _inherited:
        return module
    import shutil
    import tempfile

    theirs = {name: x for name, x in sys.modules.copy().items() if name.startswith("obstore")}
    # /tmp may forbid running code. The descriptor stays open, so that its path is not reused.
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
        sys.modules.update(theirs)
        with suppress(OSError):
            os.unlink(path)
