"""Shared memory that its owner fills again once no reader holds it.

A reader's shared `flock` is its lease. The lock belongs to one opening of the segment, so it goes
along with every copy of that descriptor and every mapping made from it, and ends with the last of
them, or with their process. Readers never unlock: that would end a forked child's lease too.
"""

import os
from collections.abc import Collection

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.kernels.memory import address_of
from float_array.storage.mmap import Descriptor, Mapped, map_bytes
from float_array.storage.shm.segment import Segment
from float_array.system.files import lock_shared, try_lock, unlock
from float_array.system.memory import has_private_pages
from float_array.system.process import descriptor_path


def take_lease(descriptor: Descriptor) -> None:
    """On a descriptor that was opened anew, since a copy of the owner's is the owner's lock."""
    lock_shared(descriptor.fd)  # the owner holds its own for only an instant


def is_leased(descriptor: Descriptor) -> bool:
    """For the owner: whether anybody holds the segment."""
    if not try_lock(descriptor.fd):
        return True
    unlock(descriptor.fd)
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
        # A page that was written to, despite the read-only flag, would show no later version.
        if kept is None or has_private_pages(address_of(kept), kept.size):
            unlocked = Descriptor(os.open(descriptor_path(lease.fd), os.O_RDONLY))
            kept = self._mapped[inode] = map_bytes(unlocked.fd, size, None)
        # One page holds the lock even after `Segment` has closed the descriptor to make room.
        memory = Mapped(address_of(kept), (kept, map_bytes(lease.fd, 1, None)), frozen=True)
        memory.origin = Segment(lease)
        return memory.array((size,), np.dtype(np.uint8))

    def keep_only(self, inodes: Collection[int]) -> None:
        for inode in list(self._mapped):
            if inode not in inodes:
                self._mapped.pop(inode, None)
