"""A progress bar on standard error that counts bytes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from float_array._runtime.cancel_scope import check_cancelled
from float_array.storage.writable import ProgressCallback


@contextmanager
def progress_bar(shown: bool, total: int, label: str) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a progress bar by a number of bytes, from any thread.

    The callback also checks for cancellation, such as Ctrl-C, even if the bar is not `shown`.
    """
    if not shown:
        yield lambda _: check_cancelled()
        return
    from tqdm import tqdm

    lock = threading.Lock()

    def advance(count: int) -> None:
        check_cancelled()
        with lock:
            bar.update(count)

    # Share no state with other tqdm bars: a signal handler or a forked child may find their lock
    # held, and would deadlock.
    isolated = {"_lock": threading.RLock(), "_instances": set(), "monitor_interval": 0}
    options = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    position = len(getattr(tqdm, "_instances", ()))
    isolated_bar = type("Bar", (tqdm,), isolated)
    with isolated_bar(desc=label, total=total, position=position, **options) as bar:
        yield advance
