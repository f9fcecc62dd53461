"""Savers to one folder of a bucket take turns, by a small object that is put only if it is absent.

Its holder keeps rewriting it. One that stays the same for long is of a saver that died.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from float_array._runtime.lifetime import after_fork
from float_array._runtime.pool import start_thread
from float_array._runtime.scope import stop_if_asked
from float_array._runtime.text import printable
from float_array.storage.client import Client, Refused, explained

LEASE = ".float-array.lock"
SECONDS = 30.0  # for which a lease outlives its holder

_held: dict[tuple[int, str], "_Lease"] = {}  # by thread and path
after_fork(_held.clear)


class _Lease:
    def __init__(self, path: str, client: Client, key: str) -> None:
        self._path, self._client, self._key = path, client, key
        self._owner = os.urandom(8).hex().encode()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._mine: Any = None  # the version that we put last
        self._renewed = 0.0

    def _put(self, over: Any) -> bool:
        """Whether it is ours now, given that it was the version `over`, or absent."""
        mode = {key: over[key] for key in ("e_tag", "version") if over[key]} if over else "create"
        content, start = self._owner + os.urandom(8).hex().encode(), time.monotonic()
        try:
            self._mine = self._client.call(self._path, "put", self._key, content, mode=mode)
        except (Refused, FileNotFoundError) as error:
            conflict = error.status in (409, 412) if isinstance(error, Refused) else bool(over)
            if not conflict:
                raise
            meta, found = self._look()
            if found is None or not found.startswith(self._owner):
                return False
            self._mine = meta  # a first try got through, and only its answer was lost
        self._renewed = start
        return True

    def _look(self) -> tuple[Any, bytes | None]:
        try:
            answer = self._client.call(self._path, "get", self._key)
            return answer.meta, bytes(explained(self._path, answer.bytes))
        except FileNotFoundError:
            return None, None

    def take(self) -> None:
        over, seen, since, pause = None, None, 0.0, 0.02
        while not self._put(over):
            while True:
                over, content = self._look()
                if content != seen:
                    seen, since = content, time.monotonic()
                if content is None or time.monotonic() - since > SECONDS:
                    break
                stop_if_asked()
                time.sleep(pause := min(2 * pause, SECONDS / 30))
        start_thread(self._keep)

    def _keep(self) -> None:
        while not self._ended.wait(SECONDS / 6):
            with suppress(OSError):  # its holder hears of it at the next `confirm`
                self.confirm(SECONDS / 12)

    def confirm(self, age: float) -> None:
        with self._lock:
            if self._ended.is_set() or time.monotonic() - self._renewed < age:
                return
            if not self._put(self._mine):
                raise TimeoutError(
                    f"This save to {printable(os.path.dirname(self._path))} was silent for so "
                    "long that another took its turn. Save again."
                )

    def give_back(self) -> None:
        with suppress(OSError):  # then it runs out
            try:
                self.confirm(SECONDS / 3)
            finally:
                self._ended.set()
            with self._lock:
                self._client.call(self._path, "delete", self._key)


@contextmanager
def leased(path: str, client: Client, key: str) -> Iterator[None]:
    """A thread that has it may ask again, and then learns whether it still does."""
    if (me := (threading.get_ident(), path)) in _held:
        _held[me].confirm(SECONDS / 3)
        yield
        return
    lease = _Lease(path, client, key)
    with suppress(Refused, PermissionError):  # it has no such puts, or we may write only some names
        lease.take()
        _held[me] = lease
    try:
        yield
    finally:
        if me in _held:
            _held.pop(me).give_back()
