"""Lets one process open a file descriptor of another process through /proc."""

import os
from typing import NamedTuple, TypeVar

from float_array.storage.mmap import Descriptor
from float_array.system.process import descriptor_path

D = TypeVar("D", bound=Descriptor)


class ProcFd(NamedTuple):
    """The path of a process's file descriptor, and the identity of the file behind it.

    Descriptor numbers are reused as soon as they are closed, so the path alone could lead to a
    different file. The device and the inode detect that.
    """

    path: str
    device: int
    inode: int
    size: int

    @classmethod
    def of(cls, descriptor: Descriptor, status: os.stat_result | None = None) -> "ProcFd":
        """Return the ProcFd of a descriptor of this process. It is valid while that stays open."""
        status = status or descriptor.status
        path = descriptor_path(descriptor.fd, os.getpid())
        return cls(path, status.st_dev, status.st_ino, status.st_size)

    def is_current(self, fd: int | None = None) -> bool:
        """Return whether the path, or `fd` if it is given, leads to the expected file."""
        try:
            status = os.stat(self.path if fd is None else fd)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) == (self.device, self.inode)

    def open(self, flags: int) -> Descriptor:
        """Open the file. Raise OSError if access is denied or the path leads to another file."""
        return self.open_as(Descriptor, flags)

    def open_as(self, kind: type[D], flags: int) -> D:
        """Open the file like `open`, and wrap the descriptor in a subclass of Descriptor."""
        if self.is_current():
            descriptor = kind(os.open(self.path, flags))
            if self.is_current(descriptor.fd):
                return descriptor
        raise OSError(f"{self.path} cannot be opened from process {os.getpid()}.")
