"""Information about this process and its machine, and the registration of fork hooks."""

import os
from collections.abc import Callable

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# Whether a process can open the file descriptors of another by path. See `descriptor_path`.
HAS_PROC = os.path.isdir("/proc/self/fd")


def hostname() -> str:
    """Return the name of this machine."""
    return os.uname().nodename


def on_fork(**hooks: Callable[[], object]) -> None:
    """Register functions to run around a fork. The keywords are those of `os.register_at_fork`."""
    os.register_at_fork(**hooks)


def descriptor_path(fd: int, pid: int | str = "self") -> str:
    """Return a path that opens the file behind a file descriptor of process `pid`."""
    return f"/proc/{pid}/fd/{fd}"
