"""Descriptors that another process opens through /proc."""

import os
from typing import NamedTuple

from float_array.storage.mmap import Descriptor
from float_array.system.process import descriptor_path


class ProcFd(NamedTuple):
    """A descriptor of another process, and what it must turn out to be."""

    path: str
    device: int
    inode: int
    size: int

    @classmethod
    def of(cls, descriptor: Descriptor, status: os.stat_result | None = None) -> "ProcFd":
        status = status or descriptor.status
        path = descriptor_path(descriptor.fd, os.getpid())
        return cls(path, status.st_dev, status.st_ino, status.st_size)

    def is_current(self, file: int | None = None) -> bool:
        try:
            status = os.stat(self.path if file is None else file)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) == (self.device, self.inode)

    def open(self, flags: int) -> Descriptor:
        """Raises OSError if that is denied, or if the path now leads to something else."""
        if self.is_current():
            descriptor = Descriptor(os.open(self.path, flags))
            if self.is_current(descriptor.fd):
                return descriptor
        raise OSError(f"{self.path} cannot be opened from process {os.getpid()}.")
