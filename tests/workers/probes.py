"""Functions for worker processes, in a module that is quick to import."""

import ctypes
import gc
import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

kept = []


def backing(values, pid="self"):
    """Return the name, inode and start address of the mapping that holds an ndarray."""
    address = values.__array_interface__["data"][0]
    with open(f"/proc/{pid}/maps") as maps:
        for line in maps:
            addresses, _, _, _, inode, *name = line.split()
            start, end = (int(bound, 16) for bound in addresses.split("-"))
            if start <= address < end:
                return " ".join(name), int(inode), start


def segments(pid="self"):
    """Return the inodes of the library's segments that a process maps or holds open."""
    with open(f"/proc/{pid}/maps") as maps:
        found = {int(line.split()[4]) for line in maps if "memfd:float-array" in line}
    return found | {inode for name, inode in open_files(pid) if "memfd:float-array" in name}


def open_files(pid):
    """Return the name and inode behind each of a process's descriptors."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append((os.readlink(link), link.stat().st_ino))
    return found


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


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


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
