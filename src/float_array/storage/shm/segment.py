"""Shared-memory segments, which process pools, `multiprocessing`'s queues and channels all use.

A segment has no name, so there is nothing to clean up: the kernel frees it when the last process
that uses it has closed it or died. One process fills a segment and calls `export`. Other processes
pass the result to `attach`, which maps the segment read-only.

A segment is refilled once no reader uses it, so readers hold a shared lock. The lock is released
with the last descriptor or mapping that holds it. On Linux it is a `flock`, which belongs to one
`open` of the segment, and so to all duplicates and mappings of that descriptor. Elsewhere it is the
object `Descriptor.lock`, which each mapping refers to. Readers never unlock explicitly, because
that would release the lock of a forked child too.
"""

import errno
import mmap
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np

from float_array._runtime.messages import format_size
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import address_of
from float_array.storage.local_file import LocalFile
from float_array.storage.mmap import Descriptor, Mapped, ProcFd, descriptor_budget, map_bytes
from float_array.storage.shm.fd_server import FdToken
from float_array.system.shm import (
    create_memory_file,
    has_private_pages,
    has_shared_locks,
    lock_shared,
    may_be_segment,
    page_fault_mark,
    reopen,
    set_size,
)
from float_array.system.shm.channels import map_for_writing

# Below this many bytes, pickling the values through a pipe is as fast as sharing them.
MIN_SHARED_BYTES = 256 << 10

_MAX_HELD_OPEN = 8
_OUT_OF_MEMORY = (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT)

# The mappings that this process has attached. Reading through a new mapping costs ten times as
# much as through an old one. The references are weak, so a mapping lives only while an array uses
# it, or while a worker or a channel's follower retains it in order to attach it again.
_mappings: weakref.WeakValueDictionary[Hashable, NDArray] = weakref.WeakValueDictionary()


class Segment(Descriptor):
    """An open file descriptor of a shared-memory segment."""

    writable_mapping: mmap.mmap | None = None

    @classmethod
    def create(cls) -> "Segment":
        """Create an empty segment, whose descriptor forked children do not inherit."""
        if (fd := create_memory_file()) is None:
            file = LocalFile.temporary(None)
            fd = os.dup(file.descriptor.fd)
        return cls(fd).close_in_children()

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def allocate(self, size: int) -> None:
        """Set the size of an empty segment. Shrinking one later would crash its readers."""
        with explain_out_of_memory(size):
            set_size(self.fd, size)

    def prepare_refill(self) -> None:
        """Memory-map the segment for writing, which overwrites old data faster than `pwrite`."""
        if self.writable_mapping is None:
            with explain_out_of_memory(size := self.size):
                self.writable_mapping = map_for_writing(self.fd, size)

    def map(self) -> NDArray:
        """Memory-map a fully written segment as a read-only byte array.

        Views of the array can be sent to other processes without a copy.
        """
        # A forked child inherits the mapping, so closing its descriptor there would free nothing.
        self.close_in_children(False)
        with explain_out_of_memory(size := self.size):
            return map_bytes(self.fd, size, SegmentRef(self), self.lock)

    def export(self) -> ProcFd:
        """Return a picklable reference with which another process can map this segment.

        Pass it to `Segment.attach`. It is valid while this descriptor stays open.
        """
        return ProcFd.of(self, os.fstat(self.fd))

    @staticmethod
    def attach(handle: ProcFd | FdToken) -> NDArray:
        """Memory-map another process's segment as a read-only byte array, or raise OSError.

        `handle` is a token from `fd_server.offer`, or a ProcFd that refers to a segment or an
        ordinary file. If the memory is still mapped from an earlier call, that mapping is returned.
        """
        if isinstance(handle, ProcFd):
            return _map_once(handle, lambda: _ExportedFile(handle).map())
        segment = handle.redeem(Segment)
        return _map_once((segment.status.st_dev, segment.status.st_ino), segment.map)

    def lock_for_reading(self) -> None:
        """Take a shared lock, so that the segment's owner does not refill it.

        The descriptor must be from `open` or `reopen`, and not a duplicate of the owner's.
        """
        self.lock = lock_shared(self.fd)

    def has_readers(self) -> bool:
        """Return whether any process has locked the segment for reading. Only its creator asks."""
        return has_shared_locks(self.fd)


def _map_once(key: Hashable, map_new: Callable[[], NDArray]) -> NDArray:
    if (mapping := _mappings.get(key)) is None:
        base = map_new().base
        assert isinstance(base, np.ndarray)
        _mappings[key] = mapping = base  # the array that every view keeps alive
    return mapping


_ref_numbers = count()
_open_segments: OrderedDict[int, Segment] = OrderedDict()  # least recently used first


class SegmentRef:
    """A reference to a segment whose file descriptor may be closed if too many are open.

    The descriptor is needed only to export the segment, so the least recently used ones are closed
    to stay within the process's limit. Existing mappings stay valid, but their arrays are copied to
    a new segment when they are next sent to another process.
    """

    def __init__(self, segment: Segment) -> None:
        self._number = next(_ref_numbers)
        self._segment = weakref.ref(segment)
        _open_segments[self._number] = segment
        budget = descriptor_budget()
        with suppress(KeyError):
            while len(_open_segments) > budget:
                _open_segments.popitem(last=False)

    def descriptor(self) -> Segment | None:
        """Return the segment's file descriptor, or None if it has already been closed."""
        with suppress(KeyError):
            _open_segments.move_to_end(self._number)
        segment = self._segment()
        return segment if segment and segment.fd >= 0 else None

    def __del__(self, segments: Any = _open_segments) -> None:  # bound early, for interpreter exit
        segments.pop(self._number, None)


class _ExportedFile:
    """A file or segment that another process holds open, and that is reopened when needed.

    `to_torch` needs a descriptor to make a second mapping. Reopening costs this process none of its
    descriptors in the meantime.
    """

    def __init__(self, handle: ProcFd) -> None:
        self._handle = handle

    def map(self) -> NDArray:
        descriptor = self._open()
        return map_bytes(descriptor.fd, self._handle.size, self, descriptor.lock)

    def descriptor(self) -> Descriptor | None:
        try:
            return self._open()
        except OSError:
            return None

    def _open(self) -> Descriptor:
        file = Segment.open(self._handle)
        if file.status.st_size < self._handle.size:
            raise OSError(f"{self._handle.path} has been truncated.")
        if may_be_segment(file.status):
            file.lock_for_reading()
        return file


class RefilledSegments:
    """Caches the mappings of segments that another process refills, as a channel's publisher does.

    Reading through an existing mapping is much faster than through a new one. The owner refills
    a segment only when no reader has it locked, so a cached mapping must not hold that lock. It is
    made from a second, unlocked descriptor, and only the arrays hold the lock.
    """

    def __init__(self) -> None:
        self._retained: dict[int, NDArray] = {}  # by inode
        self._checked_at: dict[int, object] = {}  # by inode: `page_fault_mark` at the last check

    def attach(self, locked: Segment) -> NDArray:
        """Return the content of a segment that is locked for reading, as a read-only byte array.

        The segment stays locked for as long as that array or any view of it exists.
        """
        inode, size = locked.status.st_ino, locked.status.st_size
        key = "unlocked", locked.status.st_dev, inode

        def map_unlocked() -> NDArray:
            unlocked = Descriptor(reopen(locked.fd))
            return map_bytes(unlocked.fd, size, None)

        # A page that was written to, despite the read-only flag, would never show a later version.
        if (mark := page_fault_mark()) is None or mark != self._checked_at.get(inode):
            if (old := _mappings.get(key)) is not None and has_private_pages(address_of(old), size):
                _mappings.pop(key, None)
            self._checked_at[inode] = mark
        mapping = self._retained[inode] = _map_once(key, map_unlocked)
        # Mapping one page holds the lock even after SegmentRef has closed the descriptor. That
        # doubles the cost of this call, so the first few descriptors are held open instead.
        lock = locked.lock or (
            locked if len(_open_segments) < _MAX_HELD_OPEN else map_bytes(locked.fd, 1, None)
        )
        memory = Mapped(address_of(mapping), (mapping, lock), frozen=True)
        memory.origin = SegmentRef(locked)
        return memory.array((size,), np.dtype(np.uint8))

    def forget(self, inode: int) -> None:
        """Drop the cached memory map of one segment."""
        self._checked_at.pop(inode, None)
        self._retained.pop(inode, None)

    def retain_only(self, inodes: Collection[int]) -> None:
        """Drop the cached memory maps of all segments except those with the given inodes."""
        for inode in list(self._retained):
            if inode not in inodes:
                self.forget(inode)


@contextmanager
def explain_out_of_memory(nbytes: int) -> Iterator[None]:
    """Return a context that adds `nbytes` and advice to the message of an out-of-memory OSError."""
    try:
        yield
    except OSError as error:
        if error.errno in _OUT_OF_MEMORY and "shared memory" not in str(error.strerror):
            error.strerror = (
                f"{error.strerror}: {nbytes} bytes ({format_size(nbytes)}) of shared memory are "
                "needed. Free some memory, or raise the limit of the process or its container. On "
                "Windows and macOS, shared memory also needs space in the temporary folder"
            )
        raise
