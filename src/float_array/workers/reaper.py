"""How a worker learns that its parent has let go of something: a descriptor there has closed.

It polls, since nothing can be sent to one chosen worker of a pool, or by a killed parent.
"""

import gc
import threading
import time
from collections.abc import Callable
from typing import Protocol

from float_array._runtime.pool import start_thread
from float_array._runtime.process_hooks import after_fork

_SECONDS = 0.2


class Watched(Protocol):
    def is_current(self) -> bool: ...


class _Reaper:
    def __init__(self) -> None:
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[Watched, Callable[[], bool | None]] = {}
        self._running = False

    def watch(self, address: Watched, forget: Callable[[], bool | None]) -> None:
        """Call `forget` once it has closed. It gives True if it left work for the collector."""
        with self._lock:
            self._watched[address] = forget
            if not self._running:
                start_thread(self._run)
                self._running = True

    def sweep(self) -> None:
        with self._lock:
            gone = [self._watched.pop(at) for at in list(self._watched) if not at.is_current()]
        if True in [forget() for forget in gone]:
            gc.collect()  # an idle worker would never look

    def _run(self) -> None:
        while True:
            time.sleep(_SECONDS)
            self.sweep()
            with self._lock:
                if not self._watched:
                    self._running = False
                    return


reaper = _Reaper()
