"""Functions for worker processes, in a module that is quick to import."""

import ctypes
import gc
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# As in tests.platforms, which imports pytest.
WINDOWS = sys.platform == "win32"
LINUX = sys.platform == "linux" and os.environ.get("FLOAT_ARRAY_TESTS_AS") != "macos"
SHARED = "a segment"  # the name that `backing` gives to all of the library's segments

QUICKEST_START = "spawn" if WINDOWS else "fork"
kept = []


def _label(name):
    if LINUX:
        return SHARED if "memfd:float-array" in name else name
    folder, base = os.path.split(name)
    folders = map(os.path.realpath, (tempfile.gettempdir(), "/var/tmp"))
    is_temporary = folder in folders and (base.endswith(".tmp") or "(deleted)" in base)
    return SHARED if is_temporary else name


def _describe_handle(handle):
    """Return the name and inode of the file behind a Windows handle."""
    handle, path = ctypes.c_void_p(handle), ctypes.create_unicode_buffer(1000)
    information = (ctypes.c_uint32 * 13)()
    ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, path, len(path), 0)
    ctypes.windll.kernel32.GetFileInformationByHandle(handle, information)
    return _label(path.value.removeprefix("\\\\?\\")), information[11] << 32 | information[12]


def mappings(pid):
    """Yield the name, inode, start and end of each mapping. On Windows, only of our own files."""
    if WINDOWS:
        from float_array.system.shm import windows

        for start, handle in windows._mapped_files.copy().items():
            end = start
            while (region := windows._region_at(end)).allocation == start:
                end += region.size
            yield *_describe_handle(handle), start, end
        return
    with open(f"/proc/{pid}/maps") as maps:
        for line in maps:
            addresses, _, _, _, inode, *name = line.split()
            yield _label(" ".join(name)), int(inode), *(int(x, 16) for x in addresses.split("-"))


def backing(values):
    """Return the name, inode and start address of the mapping that holds an ndarray."""
    address = values.__array_interface__["data"][0]
    found = (entry[:3] for entry in mappings("self") if entry[2] <= address < entry[3])
    return next(found, ("", 0, 0))


def segments(pid="self"):
    """Return the inodes of the library's segments that a process maps or holds open."""
    return {inode for name, inode, *_ in [*mappings(pid), *open_files(pid)] if name == SHARED}


def segments_of(pool):
    """Return the `segments` of a pool's only worker, without running the library's code there."""
    return pool.submit(segments).result()


def open_files(pid):
    """Return the name and inode behind each of a process's descriptors."""
    found = []
    if WINDOWS:
        import msvcrt

        for fd in range(3, 512):
            with suppress(OSError):
                found.append(_describe_handle(msvcrt.get_osfhandle(fd)))
        return found
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append((_label(os.readlink(link)), link.stat().st_ino))
    return found


class Gate:
    """Holds a worker inside the call `pass_gate(gate.address)` for the length of a `with` block."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()

    def __enter__(self):
        with self._listener:
            self._connection, _ = self._listener.accept()

    def __exit__(self, *_):
        self._connection.close()


def pass_gate(address):
    with socket.create_connection(address) as connection:
        connection.recv(1)
    return "finished"


def inspect(weights):
    return {name: (*backing(values), float(values.sum())) for name, values in weights.items()}


def inspect_float_arrays(weights):
    return inspect(weights.data())


def identity(value):
    return value


def keep(values):
    kept.append(values)


def kept_total():
    return float(kept.pop().sum())


def scribble(values):
    ctypes.c_float.from_address(values.ctypes.data).value += 1  # as torch would
    return values[0, 0]


def kill(pid):
    os.kill(pid, signal.SIGTERM if WINDOWS else signal.SIGKILL)  # Windows runs no handler either


def die(*_):
    kill(os.getpid())


def total(weights):
    return sum(float(values.sum()) for values in weights.values())


class Picky(Exception):
    def __init__(self, name, code):
        super().__init__(f"{name} has code {code}")
        self.code = code


def raise_picky():
    raise Picky("x", 3)


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


@dataclass
class Report:
    label: str
    values: np.ndarray


def report():
    return Report("big", np.ones(1 << 18))


def relay(inbox, outbox):
    weights = inbox.get()
    outbox.put((inspect(weights.data()), weights))
    inbox.get()


def keep_in_cycle(values):
    gc.disable()
    cycle = [values]
    cycle.append(cycle)


def keep_and_return(values):
    kept.append(values)
    return values[1:]


def scribble_and_return(values):
    seen = values.copy()
    scribble(values)
    return seen


def hold(inbox, outbox):
    """Read an array from a queue each time that it is asked, until it is told to drop the array."""
    array = inbox.get()
    while inbox.get():
        outbox.put((backing(array.data())[1], float(array.data().max())))
    del array
    inbox.get()
