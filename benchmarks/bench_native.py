"""Arrays that cross between Python and C++."""

import asyncio
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import float_array as fa
from benchmarks.harness import Row, race
from tests.native import compiler

DELAY = 0.001  # seconds from the start of a wait until its result is set


def round_trips(module: Any) -> Iterator[Row]:
    values = np.ones(1024, np.float32)
    x = fa.FloatBuffer(values)
    cases = [
        ("a ready array into C++ and back", "same", x, 0.5),
        ("a ready array into C++, and a new array back", "new", x, 0.5),
        ("a writable ndarray of 4 KiB, which we copy, into C++ and back", "same", values, None),
    ]
    for work, name, argument, target in cases:
        ours, theirs = race(
            partial(getattr(module, f"ours_{name}"), argument),
            partial(getattr(module, f"theirs_{name}"), values),
            calls=10_000,
        )
        yield Row(work, ours, "nanobind's `ndarray`", theirs, target)


def wakeups(module: Any, work: str, read: Callable[[Any], object], target: float | None) -> Row:
    """Time how long after a result is set on another thread `read` returns."""

    def ours() -> int:
        read(array := module.resolve_later(int(DELAY * 1e6)))
        elapsed: int = module.now() - module.resolved_at()
        del array
        return elapsed

    def theirs() -> int:
        future: Future[int] = Future()

        def resolve() -> None:
            time.sleep(DELAY)
            future.set_result(module.now())
            time.sleep(DELAY)

        threading.Thread(target=resolve).start()
        read(future)
        elapsed: int = module.now() - future.result()
        return elapsed

    times = [(ours(), theirs()) for _ in range(300)]
    ours_ns, theirs_ns = map(statistics.median, zip(*times, strict=True))
    return Row(work, ours_ns / 1e9, "`concurrent.futures.Future`", theirs_ns / 1e9, target)


def block(result: Any) -> object:
    return result.result() if isinstance(result, Future) else result.data()


async def awaited(result: Any) -> None:
    await (asyncio.wrap_future(result) if isinstance(result, Future) else result)


def measure(module: Any) -> Iterator[Row]:
    yield from round_trips(module)
    yield wakeups(module, "a C++ thread resolves an array, until `data()` returns", block, 0.5)
    with asyncio.Runner() as runner:
        work = "a C++ thread resolves an array, until `await` returns"
        yield wakeups(module, work, lambda x: runner.get_loop().run_until_complete(awaited(x)), 0.5)


def rows(scratch: Path) -> Iterator[Row]:
    source = Path(__file__).with_suffix(".cpp")
    path = compiler.build_module(scratch, "bench_native", "nanobind", source, "-O2", "-DNDEBUG")
    yield from measure(compiler.load(path))
