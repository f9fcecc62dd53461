"""One pipe that wakes every follower. They watch its edges and never read, so none can fill it."""

import os
from contextlib import suppress

from float_array._runtime.event_loops import readable
from float_array.storage.mmap import Descriptor
from float_array.system.ipc import EdgeWatcher, nonblocking_pipe

# A dead publisher's pipe hangs up, unless a child that was forked behind Python's back holds it.
_LONGEST_WAIT = 1.0


class Notifier:
    def __init__(self) -> None:
        ends = nonblocking_pipe()
        self.ear, self._rope = (Descriptor(fd).close_in_children() for fd in ends)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.ear.fd, 1)
        os.write(self._rope.fd, b".")


class NotifierWatch:
    def __init__(self, ear: Descriptor) -> None:
        self._ear, self._edges = ear, EdgeWatcher(ear.fd)

    def wait(self, seconds: float) -> None:
        self._edges.wait(min(seconds, _LONGEST_WAIT))

    async def wait_async(self, seconds: float) -> None:
        await readable(self._edges.fd, min(seconds, _LONGEST_WAIT))
        self._edges.wait(0)
