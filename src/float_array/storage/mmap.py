"""Open descriptors, and their contents mapped as sealed arrays."""

import mmap
import os
import weakref
from typing import Any, Protocol

import numpy as np

from float_array._runtime.process_hooks import after_fork
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import Memory, address_of
from float_array.system.files import max_open_files
from float_array.system.memory import is_page_writable, map_copy_on_write, unmap


class Descriptor:
    """A file descriptor that closes when it is dropped."""

    fd = -1  # once it is closed

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._status: os.stat_result | None = None

    @property
    def status(self) -> os.stat_result:
        """As it was when first asked for."""
        if self._status is None:  # not a cached_property, whose lock a fork could catch held
            self._status = os.fstat(self.fd)
        return self._status

    def descriptor(self) -> "Descriptor | None":
        return self if self.fd >= 0 else None

    def close_in_children(self, close: bool = True) -> "Descriptor":
        """Keep a forked child from pinning what only this process uses."""
        (_ours_alone.add if close else _ours_alone.discard)(self)
        return self

    def close(self, _close: Any = os.close) -> None:  # bound early, to work during exit
        fd = self.fd
        try:
            del self.fd  # which only one thread can, or it might close another file's descriptor
        except AttributeError:
            return
        _close(fd)

    __del__ = close


_ours_alone: weakref.WeakSet[Descriptor] = weakref.WeakSet()


@after_fork
def _close_in_child() -> None:
    for descriptor in list(_ours_alone):
        descriptor.close()


def descriptor_budget() -> int:
    """How many descriptors one cache of ours may keep open."""
    return max(1, min(1024, (max_open_files() or 4096) // 4))


class Backing(Protocol):
    """What a mapping was made from."""

    def descriptor(self) -> Descriptor | None:
        """A descriptor through which another process could map it too, if one is still open."""


class Mapped(Memory):
    """Memory that is a whole file or shared segment."""

    __slots__ = ("origin",)
    origin: Backing | None


def map_bytes(fd: int, size: int, origin: Backing | None, *, writable: bool = False) -> NDArray:
    """The first `size` bytes, mapped until the last view of them is gone.

    The mapping is copy-on-write, so a consumer that ignores the read-only flag neither crashes nor
    reaches the file.
    """
    address = map_copy_on_write(fd, size)
    memory = Mapped(address, None, frozen=not writable)
    memory.origin = None if writable else origin
    weakref.finalize(memory, unmap, address, size).atexit = False
    return memory.array((size,), np.dtype(np.uint8), writable=writable)


def is_write_protected(values: NDArray) -> bool:
    """Whether a write that ignored the read-only flag would be a segmentation fault."""
    owner: Any = values
    while isinstance(owner, np.ndarray | memoryview | Memory):
        if isinstance(owner, Mapped):
            return False
        if isinstance(owner, Memory):
            owner = owner.owner
        elif owner.flags.writeable if isinstance(owner, np.ndarray) else not owner.readonly:
            return False
        else:
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    is_writable = is_page_writable(address_of(values))
    return isinstance(owner, mmap.mmap) if is_writable is None else not is_writable
