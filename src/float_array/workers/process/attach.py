"""A worker's side of shared memory: it opens its parent's descriptors through /proc."""

import os
from functools import partial

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.process_hooks import HAS_GIL, after_fork
from float_array.base.dtypes import NDArray
from float_array.storage.mmap import Descriptor, map_bytes
from float_array.storage.shm.proc_fd import ProcFd
from float_array.storage.shm.reader_locks import take_lease
from float_array.workers.reaper import reaper


class _Parents:
    """A parent's file or segment, which `to_torch` can map again for as long as it is open."""

    def __init__(self, address: ProcFd) -> None:
        self._address = address

    def open(self) -> Descriptor:
        descriptor = self._address.open(os.O_RDONLY)
        if descriptor.status.st_size < self._address.size:
            raise OSError(f"{self._address.path} has been cut short.")
        if not descriptor.status.st_nlink:  # a segment, which a channel may fill again
            take_lease(descriptor)
        return descriptor

    def descriptor(self) -> Descriptor | None:
        try:
            return self.open()
        except OSError:
            return None


_mapped: dict[ProcFd, NDArray] = {}
after_fork(_mapped.clear)


def attach(address: ProcFd) -> NDArray:
    """The sealed bytes at `address`, mapped once for as long as their owner keeps them open."""
    if (mapped := _mapped.get(address)) is None:
        reaper.sweep()  # or a quick run of large arguments would pile up between sweeps
        # With no GIL, what this thread made would be freed only when its next call wakes it.
        mapped = _mapped.setdefault(
            address, _map(address) if HAS_GIL else run_shielded(_map, address)
        )
        reaper.watch(address, partial(_detach, address))
    return mapped


def _map(address: ProcFd) -> NDArray:
    backing = _Parents(address)
    descriptor = backing.open()
    return map_bytes(descriptor.fd, address.size, backing)


def _detach(address: ProcFd) -> None:
    _mapped.pop(address, None)
