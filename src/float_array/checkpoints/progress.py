"""A bar on standard error that counts bytes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], object] | None


@contextmanager
def progress_bar(shown: bool, total: int, label: str) -> Iterator[Advance]:
    """Gives a function that any thread calls with a number of bytes, or None if it is not shown."""
    if not shown:
        yield None
        return
    from tqdm import tqdm

    lock = threading.Lock()

    def advance(count: int) -> None:
        with lock:
            bar.update(count)

    with tqdm(desc=label, total=total, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        yield advance
