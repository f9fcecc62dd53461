"""The client that sends requests through obstore. It retries them, and works after a fork.

Its settings come from `storage_options` and from the environment.

obstore always reads the environment, and cannot be told to ignore a variable. So wherever a
variable could replace an explicit option, or mix with explicit credentials, it is overridden.
"""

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
from float_array.system.shm import create_memory_path

Options = Mapping[str, Any]

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_"}

# A request times out when the server sends nothing for a while, not because the transfer is long.
_TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "30s", "timeout": "1day"}
_CLIENT_OPTIONS = frozenset(
    {
        *_TIMEOUTS,
        *("allow_http", "allow_invalid_certificates", "default_content_type", "user_agent"),
        *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
        *("http2_keep_alive_while_idle", "pool_idle_timeout", "pool_max_idle_per_host"),
        *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "randomize_addresses"),
    }
)

_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2}
_RETRIES = {"max_retries": 1000, "retry_timeout": timedelta(minutes=2), "backoff": _BACKOFF}

_ALIASES = {
    "endpoint_url": "endpoint",
    "session_token": "token",
    "bearer_token": "token",
    "service_account_path": "service_account",
    "access_key": "account_key",
    "master_key": "account_key",
    "sas_token": "sas_key",
}

# Each store's ways to authenticate, in the order in which obstore prefers them.
_CREDENTIALS = {
    "s3": ("access_key_id", "web_identity_token_file"),
    "gs": ("token", "service_account", "service_account_key", "application_credentials"),
    "az": ("token", "account_key", "federated_token_file", "client_secret", "sas_key"),
}


def environment_for(root: str) -> dict[str, str]:
    """Return the environment variables that configure the store at `root`. HTTP has none."""
    prefix = _PREFIXES.get(root.partition(":")[0], "").upper()
    return {name: os.environ[name] for name in os.environ if prefix and name.startswith(prefix)}


def retry_config(options: Options) -> dict[str, Any]:
    """Return the default retry settings, updated with the `retry_config` in `options`."""
    given = dict(options.get("retry_config") or {})
    return _RETRIES | given | {"backoff": _BACKOFF | dict(given.get("backoff") or {})}


def store_keywords(
    root: str, options: Options, environment: Options, timeouts: Options
) -> dict[str, Any]:
    """Return the keyword arguments for obstore's `from_url`, except `retry_config`."""
    scheme = root.partition(":")[0]
    keywords = {**(options.get("config") or {}), **options}
    for name in ("config", "retry_config", "client_options"):
        keywords.pop(name, None)
    given, inherited = _normalized(scheme, keywords), _normalized(scheme, environment)
    client = {**_TIMEOUTS, **timeouts}
    if any(text.startswith("http://") for text in strings_in([root, keywords, environment])):
        client["allow_http"] = True
    client |= {name: value for name, value in inherited.items() if name in _CLIENT_OPTIONS}
    keywords["client_options"] = client | dict(options.get("client_options") or {})
    defaults = _explicit_credentials(scheme, given, inherited)
    if scheme == "s3":
        defaults["disable_bulk_delete"] = True  # a bulk delete reports denial with status 200
        if "endpoint" in given and "endpoint_url_s3" not in given:
            keywords["aws_endpoint_url_s3"] = given["endpoint"]
    return keywords | {name: value for name, value in defaults.items() if name not in given}


def _normalized(scheme: str, settings: Options) -> dict[str, Any]:
    """Return the settings under canonical names. obstore accepts any case, prefixes and aliases."""
    prefix = _PREFIXES.get(scheme, "")
    names = (name.lower().removeprefix(prefix).removeprefix("storage_") for name in settings)
    return {_ALIASES.get(n, n): value for n, value in zip(names, settings.values(), strict=True)}


def _explicit_credentials(scheme: str, given: Options, inherited: Options) -> dict[str, Any]:
    """Return the keywords that make obstore use only the credentials in `storage_options`.

    `given` holds those options, and `inherited` holds the settings from the environment.
    """
    kinds = _CREDENTIALS.get(scheme, ())
    kind = next((kind for kind in ("credential_provider", *kinds) if given.get(kind)), None)
    if kind is None:
        return {}
    keywords: dict[str, Any] = {"skip_signature": False} if "skip_signature" in inherited else {}
    preferred = [x for x in kinds[: kinds.index(kind)] if x in inherited] if kind in kinds else []
    fixed = None
    if kind == "access_key_id" and "token" in inherited and "secret_access_key" in given:
        fixed = {name: given.get(name) for name in (kind, "secret_access_key", "token")}
    elif preferred and kind in ("account_key", "sas_key"):
        fixed = {"access_key" if kind == "account_key" else "sas_token": given[kind]}
    elif preferred:
        raise ValueError(
            f"storage_options has {kind}, and the environment has {preferred[0]}, which would be "
            "used instead. Unset that variable, or pass a credential_provider."
        )
    if fixed is not None:
        keywords["credential_provider"] = partial(dict, fixed, expires_at=None)
    return keywords


def unsigned_url(root: str, key: str, options: Options, environment: Options) -> str | None:
    """Return the HTTP URL of an object for an unsigned request, or None if it must be signed."""
    scheme, _, bucket = root.partition("://")
    if scheme not in _PREFIXES:
        base, mark, query = root.partition("?")
        return f"{base.rstrip('/')}/{key}{mark}{query}" if key else root
    found = _normalized(scheme, {**environment, **(options.get("config") or {}), **options})
    if str(found.get("skip_signature")).lower() not in ("true", "1", "yes", "on"):
        return None
    region = found.get("region") or found.get("default_region") or "us-east-1"
    default = "storage.googleapis.com" if scheme == "gs" else f"s3.{region}.amazonaws.com"
    endpoints = [_normalized(scheme, options).get("endpoint")]
    endpoints += [found.get(name) for name in ("endpoint_url_s3", "endpoint", "base_url")]
    return f"{next(filter(None, endpoints), f'https://{default}').rstrip('/')}/{bucket}/{key}"


def strings_in(value: Any) -> list[str]:
    """Return all the strings among the values of nested mappings and lists."""
    if isinstance(value, Mapping | list):
        inner = value.values() if isinstance(value, Mapping) else value
        return [text for each in inner for text in strings_in(each)]
    return [value] if isinstance(value, str) else []


def with_headers(options: Options, headers: Mapping[str, str]) -> Options:
    """Return a copy of `options` that also sends `headers` with every request.

    obstore drops the Authorization header when it is redirected to another host.
    """
    settings = dict(options.get("client_options") or {})
    merged = {**headers, **settings.get("default_headers", {})}
    return {**options, "client_options": settings | {"default_headers": merged}}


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
        self.settings = root, dict(options), environment, purpose
        self._obstore = _extension()
        self._retries = retry_config(options)
        self._identity = repr(self.settings[:3])
        settings = {**environment, **options}
        values = [value for name, value in settings.items() if "region" not in name.lower()]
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
        """Return a client that adds `headers` to each request. obstore cannot add them per call."""
        root, options, environment, purpose = self.settings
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

        root, options, environment, _ = self.settings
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
        found = next((x for x in _cached if x.settings == settings), None) or Client(*settings)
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
    if (path := create_memory_path()) is None:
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
