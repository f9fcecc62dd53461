"""The lock on a folder of a bucket: a small object that is created only if it is absent.

Its holder keeps rewriting it, and one that stays the same for long has expired. A holder may be
paused past that time, between any two requests, so the lock alone protects nothing. A writer reads
what it is going to replace, then renews the lock, and then writes on the condition that nothing has
changed, or under a name that no other writer uses.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import printable
from float_array._runtime.pool import start_thread
from float_array._runtime.process_hooks import after_fork
from float_array.storage.remote.conditional_writes import Conflict, RemoteObject
from float_array.storage.remote.errors import NoCredentials, Refused

LEASE = ".float-array.lock"
SECONDS = 30.0  # for which a lease outlives its holder

# The start of a lock that may be taken at once, but whose folder may still get late requests.
_RELEASED = b"released "

_held: dict[tuple[int, str], "Lease"] = {}  # by thread and path
after_fork(_held.clear)


class LockLost(TimeoutError):
    def __init__(self, folder: str) -> None:
        super().__init__(
            f"The lock on {printable(folder)} expired after {SECONDS:g} s, and another writer took "
            "it. Retry, and keep to one writer at a time."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return TimeoutError, self.args


class Lease:
    """Does nothing where the store has no conditional writes, or the lock may not be written."""

    is_first = False  # there was no lock before, so no earlier writer can still be under way

    def __init__(self, lock: RemoteObject) -> None:
        self._object = lock
        self._mutex, self._ended = threading.Lock(), threading.Event()
        self._mine: Any = None  # the version that we wrote last
        self._renewed = (0.0, 0.0)
        self._failed = False

    def _put(self, over: Any, start: bytes = b"") -> bool:
        """Whether it is ours now, given that it was the version `over`, or absent."""
        began = time.monotonic(), time.time()
        try:
            self._mine = self._object.put_if(start + os.urandom(16).hex().encode(), over)
        except Conflict:
            return False
        self._renewed = began
        return True

    def acquire(self) -> None:
        over, seen, since, pause, denials = None, None, 0.0, 0.02, 0
        while not self._put(over):
            while True:
                try:
                    over, content = self._object.read()
                except PermissionError:  # what S3 says of a missing key, to those who may not list
                    if (denials := denials + 1) > 2:
                        raise
                    over, content = None, None
                if content != seen:
                    seen, since = content, time.monotonic()
                if content is None or content.startswith(_RELEASED):
                    break
                if time.monotonic() - since > SECONDS:
                    break
                check_cancelled()
                time.sleep(pause := min(2 * pause, SECONDS / 30))
        self.is_first = over is None
        start_thread(self._keep)

    def _keep(self) -> None:
        while not self._ended.wait(SECONDS / 6):
            with suppress(OSError):  # its holder hears of it at the next check
                self._renew_if_older(SECONDS / 12)

    def _age(self) -> float:
        """By both clocks, since the monotonic one stops while the machine is suspended."""
        return max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1])

    def _renew_if_older(self, age: float) -> None:
        with self._mutex:
            if self._mine is None or self._ended.is_set() or self._age() < age:
                return
            # A second time if the process was paused while it waited for the reply.
            with suppress(Refused):  # the store can create with a condition, but not replace
                if not self._put(self._mine) or (
                    self._age() > SECONDS and not self._put(self._mine)
                ):
                    raise LockLost(os.path.dirname(self._object.path))

    def check(self) -> None:
        """Raise LockLost if another writer has the lock. Sends a request only if it may have."""
        self._renew_if_older(SECONDS / 3)

    def renew(self) -> None:
        """The same with a request, which proves that no other writer has had it meanwhile."""
        self._renew_if_older(-1)

    def release(self) -> None:
        if self._mine is None:
            return
        with suppress(OSError):  # then it expires
            try:
                self.check()
            finally:
                self._ended.set()
            with self._mutex:
                # After a takeover with no commit, nothing else tells of the writer before us.
                if self.is_first or not self._failed:
                    with suppress(PermissionError):
                        self._object.delete()
                        return
                self._put(self._mine, _RELEASED)


def held_lease(folder: str) -> Lease | None:
    """The lease that this thread has on a folder."""
    return _held.get((threading.get_ident(), os.path.join(folder, LEASE)))


@contextmanager
def leased(lock: RemoteObject) -> Iterator[Lease]:
    """A thread that has it may ask again."""
    if (me := (threading.get_ident(), lock.path)) in _held:
        yield _held[me]
        return
    lease = Lease(lock)
    try:
        lease.acquire()
    except NoCredentials:
        raise
    except (Refused, PermissionError):
        pass
    _held[me] = lease
    try:
        yield lease
    except BaseException:
        lease._failed = True
        raise
    finally:
        if _held.pop(me, None):
            lease.release()
