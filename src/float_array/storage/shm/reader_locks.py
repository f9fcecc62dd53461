"""Shared memory that its owner fills again once no reader holds it.

A reader's shared `flock` is its lease. The lock belongs to one opening of the segment, so it goes
along with every copy of that descriptor and every mapping made from it, and ends with the last of
them, or with their process. Readers never unlock: that would end a forked child's lease too.
"""

import fcntl
import mmap
import os
from collections.abc import Collection

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.kernels.memory import address_of
from float_array.storage.mmap import Descriptor, Mapped, map_bytes
from float_array.storage.shm.segment import Segment

_PAGES_AT_ONCE = 1 << 16


def take_lease(descriptor: Descriptor) -> None:
    """On a descriptor that was opened anew, since a copy of the owner's is the owner's lock."""
    fcntl.flock(descriptor.fd, fcntl.LOCK_SH)  # the owner holds its own for only an instant


def is_leased(descriptor: Descriptor) -> bool:
    """For the owner: whether anybody holds the segment."""
    try:
        fcntl.flock(descriptor.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor.fd, fcntl.LOCK_UN)
    return False


class KeptMappings:
    """A reader's mappings of an owner's segments, which outlive their leases.

    Touching a segment through a new mapping costs ten times as much.
    """

    def __init__(self) -> None:
        self._mapped: dict[int, NDArray] = {}  # by inode

    def held(self, lease: Descriptor) -> NDArray:
        """The segment as sealed bytes, which hold the lease. So does all that is made from them."""
        inode, size = lease.status.st_ino, lease.status.st_size
        kept = self._mapped.get(inode)
        if kept is None or _was_written_to(kept):
            unlocked = Descriptor(os.open(f"/proc/self/fd/{lease.fd}", os.O_RDONLY))
            kept = self._mapped[inode] = map_bytes(unlocked.fd, size, None)
        # One page holds the lock even after `Segment` has closed the descriptor to make room.
        memory = Mapped(address_of(kept), (kept, map_bytes(lease.fd, 1, None)), frozen=True)
        memory.origin = Segment(lease)
        return memory.array((size,), np.dtype(np.uint8))

    def keep_only(self, inodes: Collection[int]) -> None:
        for inode in list(self._mapped):
            if inode not in inodes:
                self._mapped.pop(inode, None)


def _was_written_to(mapped: NDArray) -> bool:
    """Whether a consumer ignored the read-only flag. Such a page would show no later version."""
    first, count = address_of(mapped) // mmap.PAGESIZE, -(-mapped.size // mmap.PAGESIZE)
    try:
        table = Descriptor(os.open("/proc/self/pagemap", os.O_RDONLY))
        for page in range(first, first + count, _PAGES_AT_ONCE):
            wanted = 8 * min(_PAGES_AT_ONCE, first + count - page)
            entries = os.pread(table.fd, wanted, 8 * page)
            # The top bits: present, swapped, and of the file and not a private copy.
            flags = np.frombuffer(entries, np.uint64) >> 61
            if len(entries) < wanted or ((flags == 0b100) | (flags == 0b010)).any():
                return True
    except OSError:
        return True
    return False
