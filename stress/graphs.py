"""Random graphs of submits, views, ops, failures, cancellations and timeouts.

They run over the default pool, a stock thread pool and a process pool. None may hang, each value
must equal NumPy's, and descriptors, threads and memory must return to where they began.
"""

import asyncio
import ctypes
import gc
import logging
import multiprocessing
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import float_array as fa
from float_array._runtime.pool import SIZE

FULL_COUNT = 1000
PATIENCE = 120  # seconds, after which a wait counts as a hang
STEPS = 40


class Injected(Exception):
    """A failure that a graph raises on purpose."""


def mix(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a + b) * np.float32(0.5)


def both(named: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.maximum(named["a"], named["b"]), named["a"].T


def nested(a: np.ndarray) -> Any:
    return fa.submit(np.negative, a, returns=a).data()


def fail(a: np.ndarray) -> None:
    raise Injected


VIEWS: list[Callable[[Any], Any]] = [
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[None, ..., ::-1][0],
    lambda x: x.reshape(-1)[::-1].reshape(x.shape),
    lambda x: x.reshape(2, -1).T.reshape(x.shape),
]


class Node(NamedTuple):
    array: Any
    expected: np.ndarray
    # The ways in which its inputs can fail: an error type, or a list that a cancellation fills.
    risks: tuple[Any, ...]

    def errors(self) -> tuple[type[BaseException], ...]:
        found = [r if isinstance(r, list) else [r] for r in self.risks]
        return tuple({kind for kinds in found for kind in kinds})


class Graph:
    def __init__(self, seed: str, executors: list[Executor | None]) -> None:
        self.random = random.Random(seed)
        self.executors = executors
        self.side = self.random.choice([2, 16, 384, 768])  # the last two go through shared memory
        self.nodes: list[Node] = []
        self.events: list[Callable[[], object]] = []  # for another thread, in any order

    def build(self) -> None:
        steps = [self.source, self.submit, self.submit, self.view, self.op, self.op, self.disturb]
        self.source()
        for _ in range(STEPS):
            self.random.choice(steps)()
            if len(self.nodes) > 3 and self.random.random() < 0.1:  # nobody will read this one
                self.nodes.pop(self.random.randrange(len(self.nodes)))

    def add(self, array: Any, expected: np.ndarray, *risks: Any) -> None:
        self.nodes.append(Node(array, expected, tuple({id(r): r for r in risks}.values())))

    def cancellable(self, array: Any) -> list[type]:
        """Randomly plan to cancel `array`. The returned list gets CancelledError on success."""
        outcome: list[type] = []
        if self.random.random() < 0.06:
            self.events.append(lambda: array.cancel() and outcome.append(CancelledError))
        return outcome

    def source(self) -> None:
        rng = np.random.default_rng(self.random.getrandbits(32))
        values = rng.random((self.side, self.side), np.float32)
        kind = self.random.random()
        if kind < 0.2:
            self.add(fa.FloatBuffer(values), values)
        elif kind < 0.35:
            live = values.copy()
            self.add(self.random.choice([fa.to_shared_memory, fa.DeferredFloatArray])(live), values)
            live[...] = np.nan
        else:
            array, writer = fa.promise(values)
            writer.buffer[...] = values
            if kind < 0.92:
                self.events.append(writer.finish)
                self.add(array, values, self.cancellable(array))
            elif kind < 0.96:
                self.events.append(partial(writer.fail, Injected()))
                self.add(array, values, Injected)
            else:
                self.events.append([writer].clear)
                self.add(array, values, fa.FloatArrayError)

    def submit(self) -> None:
        a, b = self.random.choices(self.nodes, k=2)
        start = partial(fa.submit, executor=self.random.choice(self.executors))
        kind, like = self.random.random(), a.expected
        if kind < 0.5:
            out = start(mix, a.array, b=b.array, returns=like)
            self.add(out, mix(like, b.expected), *a.risks, *b.risks, self.cancellable(out))
        elif kind < 0.75:
            outs = start(both, fa.WeightMap({"a": a.array, "b": b.array}), returns=(like, like))
            risks = (*a.risks, *b.risks, self.cancellable(outs[1]))
            for out, expected in zip(outs, both({"a": like, "b": b.expected}), strict=True):
                self.add(out, expected, *risks)
        elif kind < 0.94:
            self.add(start(nested, a.array, returns=like), -like, *a.risks)
        elif kind < 0.97:
            self.add(start(fail, a.array, returns=like), like, Injected, *a.risks)
        else:
            self.add(start(np.ravel, a.array, returns=like), like, fa.ShapeError, *a.risks)

    def view(self) -> None:
        a, view = self.random.choice(self.nodes), self.random.choice(VIEWS)
        self.add(view(a.array), view(a.expected), *a.risks)

    def op(self) -> None:
        a, b = self.random.choices(self.nodes, k=2)
        x, y = a.expected, b.expected
        ours, expected = self.random.choice(
            [
                (lambda p, q: p - q, x - y),
                (lambda p, q: np.minimum(p, q[0]) * 0.5, np.minimum(x, y[0]) * 0.5),
                (lambda p, q: fa.ops.add(p * 2, q, allow_inplace=(True, False)), x * 2 + y),
                (lambda p, q: fa.blockwise(mix, p, q), mix(x, y)),
                (lambda p, q: fa.concatenate([p[:1], q[1:]]).materialize(), np.r_[x[:1], y[1:]]),
            ]
        )
        self.add(ours(a.array, b.array), expected, *a.risks, *b.risks)

    def disturb(self) -> None:
        """Add a reader that times out or cancels, once now and once later."""
        array = self.random.choice(self.nodes).array
        wait = self.random.choice(
            [
                lambda: array.wait(0.0005),
                lambda: asyncio.run(asyncio.wait_for(array, 0.0005)),
                lambda: fa.DeferredFloatArray(array).future.cancel(),
            ]
        )

        def impatient() -> None:
            with suppress(TimeoutError, CancelledError, Injected, fa.FloatArrayError):
                wait()

        impatient()
        self.events.append(impatient)

    def check(self) -> Counter[str]:
        self.random.shuffle(self.events)
        with ThreadPoolExecutor(2) as others:
            happened = [others.submit(event) for event in self.events]
            self.events.clear()
            outcomes = [read(node) for node in self.nodes]
        for event in happened:
            event.result()
        counts: Counter[str] = Counter()
        for node, outcome in zip(self.nodes, outcomes, strict=True):
            if node.errors():
                assert isinstance(outcome, node.errors()), (outcome, node.errors())
                assert read(node) is outcome, "a second reader got a different outcome"
                counts["errors"] += 1
            else:
                assert isinstance(outcome, np.ndarray), repr(outcome)
                assert outcome.dtype == node.expected.dtype
                assert np.array_equal(outcome, node.expected), "a value differs from NumPy's"
                counts["values"] += 1
        return counts


def read(node: Node) -> np.ndarray | Exception:
    try:
        return node.array.data(timeout=PATIENCE)
    except TimeoutError:
        raise
    except Exception as error:
        return error


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("fields", ctypes.c_size_t * 10),)


def heap_mib() -> float:
    """Return the allocated heap in MiB. Resident memory would also count malloc's free lists."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Heap
    fields = mallinfo2().fields
    mapped, in_arenas = fields[4], fields[7]
    return (mapped + in_arenas) / 2**20


class Usage(NamedTuple):
    descriptors: int  # the workers' too
    threads: int  # beyond the two pools and the main thread's two helpers, which stay when idle
    segments: int  # mapped here or in a worker
    mib: float
    objects: int

    @classmethod
    def now(cls) -> "Usage":
        gc.collect()
        pids = ["self", *(child.pid for child in multiprocessing.active_children())]
        ours = sum(thread.name == "float-array" for thread in threading.enumerate())
        return cls(
            sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
            threading.active_count() - min(ours, 2 * SIZE + 2),
            sum(Path(f"/proc/{pid}/maps").read_text().count("memfd:float-array") for pid in pids),
            heap_mib(),
            len(gc.get_objects()),
        )

    def is_back_to(self, start: "Usage") -> bool:
        allowed = (0, 0, 0, 3, 5000)  # for caches, and for what is imported on first use
        return all(now <= then + more for now, then, more in zip(self, start, allowed, strict=True))


def run(count: int, seed: int) -> str:
    """Check `count` random graphs, and return a one-line summary. Raises if it finds a fault."""
    log, interval = logging.getLogger("float_array"), sys.getswitchinterval()
    # Failures that nobody reads are part of the plan.
    log.addFilter(planned := lambda record: "nobody read" not in record.getMessage())
    sys.setswitchinterval(1e-5)  # so that threads interleave at more points
    counts: Counter[str] = Counter()
    try:
        with (
            ThreadPoolExecutor(1) as threads,
            ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes,
        ):
            warm = [fa.submit(time.sleep, 0.2, executor=e) for e in (threads, processes, processes)]
            for future in warm:
                future.result()
            fa.ops.add(1, 2)
            start = Usage.now()
            for number in range(count):
                graph = Graph(f"{seed}/{number}", [None, threads, processes])
                try:
                    graph.build()
                    counts += graph.check()
                except BaseException as error:
                    error.add_note(f"In graph {number} of seed {seed}.")
                    raise
                del graph
            deadline = time.monotonic() + PATIENCE / 4
            while not (end := Usage.now()).is_back_to(start):
                assert time.monotonic() < deadline, f"began with {start}, and ended with {end}"
                time.sleep(0.1)
    finally:
        sys.setswitchinterval(interval)
        log.removeFilter(planned)
    return (
        f"{count:,} graphs, {counts['values']:,} values equal to NumPy's, {counts['errors']:,} "
        f"errors as planned; descriptors {start.descriptors} -> {end.descriptors}, threads "
        f"{start.threads} -> {end.threads}, heap {start.mib:.1f} -> {end.mib:.1f} MiB"
    )
