"""A worker's side of shared memory: it opens its parent's descriptors through /proc."""

import os
import threading
import time
from typing import NamedTuple

from float_array._runtime.lifetime import after_fork
from float_array._runtime.pool import start_thread
from float_array.arrays.mapping import Descriptor, map_bytes
from float_array.kernels.dtypes import NDArray

# How often a worker looks for what its parent has let go of.
_SWEEP_SECONDS = 0.2


class Address(NamedTuple):
    """A descriptor of another process, and what it must turn out to be."""

    path: str
    device: int
    inode: int
    size: int

    @classmethod
    def of(cls, descriptor: Descriptor, status: os.stat_result | None = None) -> "Address":
        status = status or descriptor.status
        path = f"/proc/{os.getpid()}/fd/{descriptor.fd}"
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


class _Attachments:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._mapped: dict[Address, NDArray] = {}
        self._sweeping = False

    def get(self, address: Address) -> NDArray:
        """The sealed bytes at `address`, mapped once for as long as their owner keeps them open."""
        with self._lock:
            mapped = self._mapped.get(address)
            if mapped is None:
                self._sweep()  # or a quick run of large arguments would pile up between sweeps
                descriptor = address.open(os.O_RDONLY)
                if descriptor.status.st_size < address.size:
                    raise OSError(f"{address.path} has been cut short.")
                mapped = self._mapped[address] = map_bytes(descriptor.fd, address.size, None)
                if not self._sweeping:
                    start_thread(self._watch)
                    self._sweeping = True
            return mapped

    def _sweep(self) -> None:
        self._mapped = {at: mapped for at, mapped in self._mapped.items() if at.is_current()}

    def _watch(self) -> None:
        # Polled, since nothing can be sent to one chosen worker of a pool, or by a killed parent.
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self._lock:
                self._sweep()
                if not self._mapped:
                    self._sweeping = False
                    return


attachments = _Attachments()
after_fork(attachments.reset)
