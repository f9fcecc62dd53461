"""obstore: its clients, with our limits on time, and its errors in our words."""

import errno
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from typing import Any, TypeVar
from weakref import WeakSet

from float_array._runtime.extras import require
from float_array._runtime.lifetime import after_fork
from float_array._runtime.text import printable
from float_array.errors import FormatError

T = TypeVar("T")
Options = Mapping[str, Any]

_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2}
_RETRIES = {"max_retries": 8, "retry_timeout": timedelta(minutes=2), "backoff": _BACKOFF}
# Silence is what times out, not length. A server is silent for as long as an upload takes.
_READING = {"connect_timeout": "10s", "read_timeout": "30s", "timeout": "1day"}
_WRITING = _READING | {"read_timeout": "5min"}

_KINDS = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_KEPT_CLIENTS = 16


class Refused(OSError):
    """The server understood a request, and will not do it."""

    status = 0


class Client:
    """A pool of connections to one bucket or site, in this process."""

    def __init__(self, root: str, options: Options, environment: Options, writing: bool) -> None:
        self.recipe = root, dict(options), environment, writing
        self.obstore = _extension()
        given = dict(options)
        settings: dict[str, Any] = dict(_WRITING if writing else _READING)
        if any(text.startswith("http://") for text in _texts([root, options, environment])):
            settings["allow_http"] = True
        given["client_options"] = settings | dict(given.get("client_options") or {})
        given["retry_config"] = _RETRIES | dict(given.get("retry_config") or {})
        kind = getattr(self.obstore._store, _KINDS.get(root.partition(":")[0], "HTTPStore"))
        try:
            self.store = kind.from_url(root, **given)
            return
        except Exception as error:
            cause = str(error).partition("\n")[0]
        for secret in sorted(_texts([root, options, environment]), key=len, reverse=True):
            cause = cause.replace(secret, "...") if len(secret) > 3 else cause
        raise ValueError(
            f"{without_secrets(root)} cannot be reached with these storage_options and this "
            f"environment: {printable(cause[:300])}"
        )

    def call(self, url: str, function: str, *args: Any, **keywords: Any) -> Any:
        """One of obstore's functions, on behalf of `url`."""
        return explained(url, getattr(self.obstore, function), self.store, *args, **keywords)


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping | list):
        inner = value.values() if isinstance(value, Mapping) else value
        return [text for each in inner for text in _texts(each)]
    return [value] if isinstance(value, str) else []


def without_secrets(path: str | os.PathLike[str]) -> str:
    """A path as messages show it: a web address loses its password and its query."""
    match = re.match(r"(https?://)(?:[^/?#]*@)?([^?#]*)", text := os.fspath(path))
    return match[1] + match[2] if match else text


_lock = threading.Lock()
_recent: list[Client] = []
_living: WeakSet[Client] = WeakSet()
_inherited = False


def client_for(root: str, options: Options, writing: bool = False) -> Client:
    """The same one for the same settings, since a new one has to connect and to log in."""
    names = [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]
    recipe = root, dict(options), {name: os.environ.get(name) for name in names}, writing
    with _lock:
        found = next((each for each in _recent if each.recipe == recipe), None) or Client(*recipe)
        _recent[:] = [found, *(each for each in _recent if each is not found)][:_KEPT_CLIENTS]
        _living.add(found)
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
    module = require("obstore", "cloud", "Reading from a URL or saving to one")._obstore
    if not _inherited:
        return module
    import shutil
    import tempfile

    theirs = {name: x for name, x in sys.modules.copy().items() if name.startswith("obstore")}
    if hasattr(os, "memfd_create"):  # /tmp may forbid code. It stays open, to keep its name its own
        path = f"/proc/self/fd/{os.memfd_create('obstore')}"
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


def explained(url: str, fn: Callable[..., T], *args: Any, **keywords: Any) -> T:
    """`fn(...)`. obstore's errors quote signed addresses, so ours keep nothing of them."""
    try:
        return fn(*args, **keywords)
    except (TypeError, MemoryError):
        raise
    except Exception as error:
        kind, text = type(error).__name__, str(error)
    raise _in_our_words(printable(url), kind, text)


_STATUS_OF = {
    "FileNotFoundError": 404,
    "PermissionDeniedError": 403,
    "UnauthenticatedError": 401,
    "AlreadyExistsError": 412,
    "PreconditionError": 412,
    "NotSupportedError": 501,
    "NotImplementedError": 501,
}
# What obstore says, and what that means.
_SILENCES = {
    "TimedOut|timed out": "it timed out",
    "[Cc]ertificate": "its certificate is not trusted",
    "dns error|failed to lookup": "its name was not found",
    "ConnectionRefused": "the connection was refused",
    "Content-Length": "the server does not say how long it is",
    "redirect without LOCATION": "it is in another region: set AWS_REGION",
    "BadScheme": "it leads to plain http, which takes the client option allow_http",
}


def _in_our_words(url: str, kind: str, text: str) -> Exception:
    if re.search(r"/latest/api/token|/computeMetadata/|/metadata/identity/", text):
        return PermissionError(
            errno.EACCES,
            "No credentials were found. Set them in the environment or in storage_options, or "
            "set skip_signature if this is public",
            url,
        )
    found = re.search(r"status code: (\d{3})", text)
    status = _STATUS_OF.get(kind) or (int(found[1]) if found else 0)
    if "non-partial response" in text:
        status = 501
    code = re.search(r"<Code>(\w{1,60})</Code>", text)
    answer = f"the server answered {status}{f' {code[1]}' if code else ''}"
    if status in (404, 410):
        what = "bucket" if re.search("NoSuchBucket|ContainerNotFound", text) else "file"
        return FileNotFoundError(errno.ENOENT, f"No such {what}", url)
    if status in (401, 403):
        cause = f"Access was denied ({answer}). Check the credentials, and their rights to"
        return PermissionError(errno.EACCES, f"{cause} this", url)
    if status == 501 or (400 <= status < 500 and status not in (408, 429)):
        refusal = Refused(f"A request for {url} was refused: {answer}.")
        refusal.status = status
        return refusal
    if kind == "InvalidPathError" or "Could not parse path" in text:
        return FormatError(
            f'{url} is no valid name: a part of it is empty, ".", ".." or unprintable.'
        )
    causes = [meaning for pattern, meaning in _SILENCES.items() if re.search(pattern, text)]
    cause = answer if status else causes[0] if causes else "the connection failed or broke off"
    return ConnectionError(
        f"{url} could not be reached, even on trying again: {cause}. "
        "Check the address and the network."
    )
