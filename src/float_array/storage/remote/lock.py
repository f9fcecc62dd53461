"""The lock on a folder of a bucket: a small object that is created only if it is absent.

The holder rewrites the object regularly, and a lock that stays unchanged for 30 s has expired. A
holder may be paused for longer than that between any two requests, so the lock alone protects
nothing. A writer therefore reads what it is going to replace, renews the lock, and then writes on
the condition that nothing has changed, or under a name that no other writer uses.
"""

import os
import posixpath
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import printable
from float_array._runtime.pool import start_thread
from float_array._runtime.process_hooks import after_fork
from float_array.storage.remote.errors import NoCredentials, Refused
from float_array.storage.remote.object_writes import Conflict, RemoteObject
from float_array.storage.store import join_path

LOCK_FILE = ".float-array.lock"
SECONDS = 30.0  # a lock expires this long after its last renewal

# A lock that starts like this is free, but its folder may still receive delayed requests.
_RELEASED = b"released "

_held: dict[tuple[int, str], "Lease"] = {}  # by thread and path
after_fork(_held.clear)


class LockLost(TimeoutError):
    """The lock on a folder expired, and another writer has taken it."""

    def __init__(self, folder: str) -> None:
        super().__init__(
            f"The lock on {printable(folder)} expired after {SECONDS:g} s, and another writer took "
            "it. Retry, and use only one writer at a time."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return TimeoutError, self.args


class Lease:
    """One writer's hold on the lock of a folder, which a background thread renews.

    It does nothing if the server has no conditional writes, or the credentials may not write the
    lock.
    """

    is_first = False  # True if there was no lock before, so no earlier writer can still be running

    def __init__(self, lock: RemoteObject) -> None:
        self._object = lock
        self._mutex, self._released = threading.Lock(), threading.Event()
        self._own_version: Any = None  # the version of the lock that this writer wrote last
        self._renewed = (0.0, 0.0)
        self._failed = False

    def _put(self, old: Any, prefix: bytes = b"") -> bool:
        """Write the bucket's lock object if it is unchanged, and return whether that succeeded.

        `old` is the metadata, with the ETag, that the object must still have. None means that the
        object must not exist.
        """
        began = time.monotonic(), time.time()
        try:
            self._own_version = self._object.put_if(prefix + os.urandom(16).hex().encode(), old)
        except Conflict:
            return False
        self._renewed = began
        return True

    def acquire(self) -> None:
        """Block until the lock is absent, released or expired, and take it."""
        old, seen, since, pause, denials = None, None, 0.0, 0.02, 0
        while not self._put(old):
            while True:
                try:
                    old, content = self._object.read()
                except PermissionError:  # S3 says this of a missing key, if listing is not allowed
                    if (denials := denials + 1) > 2:
                        raise
                    old, content = None, None
                if content != seen:
                    seen, since = content, time.monotonic()
                if content is None or content.startswith(_RELEASED):
                    break
                if time.monotonic() - since > SECONDS:
                    break
                check_cancelled()
                time.sleep(pause := min(2 * pause, SECONDS / 30))
        self.is_first = old is None
        start_thread(self._keep_renewing)

    def _keep_renewing(self) -> None:
        """Renew the lock regularly, until it is released."""
        while not self._released.wait(SECONDS / 6):
            with suppress(OSError):  # the holder gets the error from its next check
                self._renew_if_older(SECONDS / 12)

    def _age(self) -> float:
        """Return the seconds since the lock was last renewed, including any time spent suspended.

        Both clocks are read, because the monotonic clock stops while the machine is suspended.
        """
        return max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1])

    def _renew_if_older(self, age: float) -> None:
        with self._mutex:
            if self._own_version is None or self._released.is_set() or self._age() < age:
                return
            # Renew a second time if the process was paused while it waited for the reply.
            with suppress(Refused):  # the store can create with a condition, but not replace
                if not self._put(self._own_version) or (
                    self._age() > SECONDS and not self._put(self._own_version)
                ):
                    raise LockLost(posixpath.dirname(self._object.path))

    def check(self) -> None:
        """Renew the lock unless it was just renewed. Raise LockLost if another writer took it."""
        self._renew_if_older(SECONDS / 3)

    def renew(self) -> None:
        """Rewrite the lock, and raise LockLost if another writer has held it in the meantime."""
        self._renew_if_older(-1)

    def release(self) -> None:
        if self._own_version is None:
            return
        with suppress(OSError):  # then the lock expires by itself
            try:
                self.check()
            finally:
                self._released.set()
            with self._mutex:
                # If we took over an expired lock and then failed, its holder may still be running.
                # Only a lock that stays, marked as released, tells the next writer so.
                if self.is_first or not self._failed:
                    with suppress(PermissionError):
                        self._object.delete()
                        return
                self._put(self._own_version, _RELEASED)


def held_lease(folder: str) -> Lease | None:
    """Return the lease that this thread holds on a folder, if it holds one."""
    return _held.get((threading.get_ident(), join_path(folder, LOCK_FILE)))


@contextmanager
def leased(lock: RemoteObject) -> Iterator[Lease]:
    """Hold a lock, stored as the bucket object `lock`, inside the context. Calls may be nested."""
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
