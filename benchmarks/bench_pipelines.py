"""1080p frames to a worker process, four in flight, beside a ring of shared memory made by hand.

Each side has a `ProcessPoolExecutor` of one spawned worker. The producer copies a frame into a
buffer, as a camera's driver would. The worker reads every page of the frame, and returns either a
number or the inverted frame, of which the parent then reads every page.

The ring is one `SharedMemory` that the worker maps once, so a call sends only a slot's number. It
is not safe: nothing keeps a slot from being overwritten while an ndarray still refers to it. The
ring's worker copies the function's result into a slot. A second ring saves that copy by passing the
slot as `out=`, which a function that returns its result cannot do.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import numpy as np

import float_array as fa
from benchmarks.harness import Row, race

SHAPE = (1080, 1920, 3)
SPEC = fa.Spec(SHAPE, "uint8")
IN_FLIGHT = 4
FRAMES = 100


def touch(frame: np.ndarray) -> int:
    return int(frame.reshape(-1)[::4096].max())


@cache
def ring(name: str) -> tuple[np.ndarray, SharedMemory]:
    """The slots for frames and for results, mapped once in each process."""
    memory = SharedMemory(name)
    return np.ndarray((2, IN_FLIGHT, *SHAPE), np.uint8, memory.buf), memory


def touch_slot(name: str, slot: int) -> int:
    return touch(ring(name)[0][0, slot])


def invert_slot(name: str, slot: int) -> int:
    frames, results = ring(name)[0]
    results[slot] = np.invert(frames[slot])
    return slot


def invert_slot_in_place(name: str, slot: int) -> int:
    frames, results = ring(name)[0]
    np.invert(frames[slot], out=results[slot])
    return slot


def stream(send: Callable[[int], Any], receive: Callable[[Any], int], expected: int) -> None:
    calls: deque[Any] = deque()
    for number in range(FRAMES):
        if len(calls) == IN_FLIGHT:
            assert receive(calls.popleft()) == expected
        calls.append(send(number))
    while calls:
        assert receive(calls.popleft()) == expected


def rows(scratch: Path) -> Iterator[Row]:
    camera = np.random.default_rng(0).integers(10, 200, SHAPE, np.uint8)
    pool, spawn = fa.BufferPool(SPEC, IN_FLIGHT), get_context("spawn")
    memory = SharedMemory(create=True, size=2 * IN_FLIGHT * camera.nbytes)
    frames, results = ring(memory.name)[0]

    def to_pool(executor: Executor, fn: Any, returns: fa.Spec | None, _: int) -> Any:
        frame, writer = pool.promise()
        with writer as out:
            out[...] = camera
        return fa.submit(fn, frame, returns=returns, executor=executor)

    def to_ring(executor: Executor, fn: Any, number: int) -> Any:
        frames[number % IN_FLIGHT] = camera
        return executor.submit(fn, memory.name, number % IN_FLIGHT)

    def per_frame(expected: int, *sides: tuple[Any, Any]) -> list[float]:
        runners = [partial(stream, send, receive, expected) for send, receive in sides]
        return [seconds / FRAMES for seconds in race(*runners)]

    def from_ring(call: Any) -> int:
        return touch(results[call.result()])

    try:
        with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
            pooled, by_hand = per_frame(
                touch(camera),
                (partial(to_pool, ours, touch, None), lambda call: call.result()),
                (partial(to_ring, theirs, touch_slot), lambda call: call.result()),
            )
            work = "a 1080p frame to a worker process, four in flight"
            yield Row(work, pooled, "a ring made by hand", by_hand, 1 / 1.5)

            pooled, by_hand, in_place = per_frame(
                touch(~camera),
                (partial(to_pool, ours, np.invert, SPEC), lambda x: touch(x.data())),
                (partial(to_ring, theirs, invert_slot), from_ring),
                (partial(to_ring, theirs, invert_slot_in_place), from_ring),
            )
            work = "a 1080p frame to a worker process and a 1080p result back"
            yield Row(work, pooled, "a ring made by hand", by_hand, 1 / 2)
            yield Row(work, pooled, "a ring whose function writes with out=", in_place, 1 / 2)
    finally:
        memory.unlink()
