"""The calls that only a channel in memory needs. They work only where `HAS_MEMORY_CHANNELS`."""

import mmap
import os
import select


def map_for_writing(fd: int, size: int) -> mmap.mmap:
    """Map a file so that writes reach it, with all of its pages faulted in beforehand."""
    return mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def copy_contents(source: int, target: int, size: int) -> None:
    """Append the first `size` bytes of one open file to another, inside the kernel."""
    done = 0
    while done < size:
        done += os.sendfile(target, source, done, size - done)


def nonblocking_pipe() -> tuple[int, int]:
    """Create a pipe whose ends never block, and return the read end and the write end."""
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


class EdgeWatcher:
    """Lets a process wait for the next write to a pipe, without reading from the pipe."""

    def __init__(self, fd: int) -> None:
        self._epoll = select.epoll(1)
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)
        # An event loop can wait until this descriptor is readable, and then call `wait(0)`.
        self.fd = self._epoll.fileno()

    def wait(self, seconds: float) -> None:
        """Block until the pipe is written to or closed, for at most `seconds`."""
        self._epoll.poll(seconds)
