"""A bar on standard error that counts bytes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from float_array._runtime.cancel_scope import check_cancelled
from float_array.storage.writable import ProgressCallback


@contextmanager
def progress_bar(shown: bool, total: int, label: str) -> Iterator[ProgressCallback]:
    """Gives a function that any thread calls with a number of bytes, and where Ctrl-C acts."""
    if not shown:
        yield lambda _: check_cancelled()
        return
    from tqdm import tqdm

    lock = threading.Lock()

    def advance(count: int) -> None:
        check_cancelled()
        with lock:
            bar.update(count)

    # Apart from all other bars, whose lock a signal handler or a fork may find held.
    apart = {"_lock": threading.RLock(), "_instances": set(), "monitor_interval": 0}
    options = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    below = len(getattr(tqdm, "_instances", ()))
    with type("Bar", (tqdm,), apart)(desc=label, total=total, position=below, **options) as bar:
        yield advance
