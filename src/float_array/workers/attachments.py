"""A worker's side of shared memory: it opens its parent's descriptors through /proc."""

import gc
import os
import threading
import time

from float_array._runtime.lifetime import HAS_GIL, after_fork
from float_array._runtime.pool import start_thread
from float_array.kernels.dtypes import NDArray
from float_array.storage.addresses import Address
from float_array.storage.mapping import Descriptor, map_bytes
from float_array.storage.reuse import take_lease

# How often a worker looks for what its parent has let go of.
_SWEEP_SECONDS = 0.2


class _Parents:
    """A parent's file or segment, which `to_torch` can map again for as long as it is open."""

    def __init__(self, address: Address) -> None:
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
                backing = _Parents(address)
                descriptor = backing.open()
                mapped = self._mapped[address] = map_bytes(descriptor.fd, address.size, backing)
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
                before = len(self._mapped)
                self._sweep()
                if not HAS_GIL and len(self._mapped) < before:
                    gc.collect()  # or they stay until the thread that mapped them next runs
                if not self._mapped:
                    self._sweeping = False
                    return


attachments = _Attachments()
after_fork(attachments.reset)
