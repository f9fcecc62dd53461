"""Locks a local folder that several hosts may share, and cleans up after writers that died.

On NFS, an `flock` on a folder is visible only on the host that took it, but `mkdir` is atomic for
all hosts. So a writer also creates a hidden folder, with its host and process ID in the name. The
same host can tell at once that the writer has died. Other hosts wait until that folder has been
unmodified for long enough.
"""

import os
import random
import re
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import printable
from float_array._runtime.process_hooks import after_fork
from float_array.storage.mmap import Descriptor
from float_array.system import (
    hostname,
    long_path,
    open_folder,
    process_exists,
    remove_folder,
    try_lock,
    unlock,
)

_OWNED = re.compile(r"\.float-array-[0-9a-f]{8}(?:-([0-9a-f]{8})-([0-9]{1,9}))?\.(partial|lock)")
_EXPIRY_SECONDS = {"partial": 3600, "lock": 30}

_owned_names: set[str] = set()  # the hidden folders that this process is using
_held: dict[tuple[int, str], str] = {}  # the path of a lock, by thread and folder
after_fork(_owned_names.clear)
after_fork(_held.clear)


def _open(path: str) -> Descriptor:
    return Descriptor(open_folder(path)).close_in_children()


def _try_flock(descriptor: Descriptor) -> bool:
    try:
        return try_lock(descriptor.fd)
    except OSError:  # some file systems have no such locks
        return True


@contextmanager
def host_lock(folder: str) -> Iterator[None]:
    """Lock a folder against the other processes of this host."""
    descriptor = _open(folder)
    try:
        while not _try_flock(descriptor):  # a blocking flock could not be cancelled
            check_cancelled()
            time.sleep(0.002)
        yield
    finally:
        with suppress(OSError):  # closing is not enough: a child forked just now may have a copy
            unlock(descriptor.fd)
        descriptor.close()


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Lock a folder against the writers of all hosts. The same thread may nest calls."""
    if (key := (threading.get_ident(), folder)) in _held:
        yield
        return
    with host_lock(folder):
        path = long_path(os.path.join(folder, owned_name(os.urandom(4).hex(), "lock")))
        try:
            # Each writer creates a lock folder and then lists all of them. If two writers do so at
            # once, at least one sees both folders and backs off.
            while (lock := create_owned(path)) and remove_abandoned(folder) > 1:
                remove_owned(path)
                lock.close()  # on Windows, a removed folder can keep its name while it is open
                check_cancelled()
                time.sleep(random.Random().uniform(0.01, 0.1))
            _held[key] = path
            yield
        finally:
            if _held.pop(key, None) or os.path.basename(path) in _owned_names:
                remove_owned(path)
        lock.close()


def check_lock(folder: str) -> None:
    """If this thread has locked the folder, renew that lock, or raise if it has expired."""
    try:
        if path := _held.get((threading.get_ident(), folder)):
            with suppress(PermissionError):
                os.utime(path)
    except FileNotFoundError:
        raise TimeoutError(
            f"The lock on {printable(folder)} expired after {_EXPIRY_SECONDS['lock']} s, and a "
            "writer on another host took it. Retry the save."
        ) from None


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(hostname())):08x}"


def owned_name(tag: str, kind: str) -> str:
    """Return a name for a writer's hidden folder that includes this host and process ID.

    `tag` is a random string. `kind` is "lock" for a lock, or "partial" for files being written.
    """
    return f".float-array-{tag}-{_host()}-{os.getpid()}.{kind}"


def create_owned(path: str) -> Descriptor:
    """Create a hidden lock or staging folder for this process, and return a descriptor of it.

    Keep the descriptor open while the folder is in use: its `flock` shows that the owner is alive.
    """
    _owned_names.add(os.path.basename(path))
    try:
        os.mkdir(path)
    except OSError as error:
        _owned_names.discard(os.path.basename(path))
        raise OSError(error.errno, error.strerror, os.path.dirname(path)) from None
    _try_flock(descriptor := _open(path))
    return descriptor


def remove_owned(path: str) -> None:
    remove_folder(path)
    _owned_names.discard(os.path.basename(path))


def remove_abandoned(folder: str) -> int:
    """Remove the lock and staging subfolders of dead writers, and return how many locks remain."""
    locks = 0
    for match in filter(None, map(_OWNED.fullmatch, os.listdir(long_path(folder)))):
        path = long_path(os.path.join(folder, match[0]))
        try:
            if _is_abandoned(path, match):
                remove_folder(path)
            else:
                locks += match[3] == "lock"
        except OSError as error:  # a folder that its owner removes just now gives various errors
            if not isinstance(error, FileNotFoundError) and os.path.isdir(path):
                raise
    return locks


def _is_abandoned(path: str, name: re.Match[str]) -> bool:
    if name[0] in _owned_names:
        return False
    modified = os.stat(path).st_mtime
    with suppress(PermissionError):  # the folder belongs to another user
        if not _try_flock(_open(path)):
            return False
        # On Windows, `entry.stat()` has an old time for a file that is still being written.
        modified = max([modified, *(os.stat(entry).st_mtime for entry in os.scandir(path))])
    if name[1] == _host():
        pid = int(name[2])
        if pid == os.getpid() or not process_exists(pid, modified):
            return True
    return time.time() - modified > _EXPIRY_SECONDS[name[3]]
