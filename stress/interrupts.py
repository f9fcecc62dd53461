"""Interrupts each blocking call at each possible point, with Ctrl-C, a handler that saves, or a
fork.

A point is a place where Python can run a signal handler: the start of a function, or the return
from a built-in function. Every point of the main thread is tried in order. The other trials either
pause another thread at one of its points, or use a timer, which also interrupts loops and waits.
"""

import faulthandler
import itertools
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import float_array as fa
from float_array._runtime.pool import Pool, wait_for_unfinished
from float_array.system import CORES
from float_array.training import SGD, Network, Schedule, Task, TaskKind, dense, squared_error

FULL_COUNT = 10_000  # interrupted calls; a tenth as many forks are added

_TIMEOUT = 60
_IN_MEMORY = "/dev/shm" if os.path.isdir("/dev/shm") else None  # a disk flushes at each rename
_MAIN = threading.main_thread().ident or 0
_LENGTH = 3 << 10  # several chunks, so that other threads help


class _Calls:
    """Each public method makes one blocking call, and raises unless its result is right."""

    def __init__(self) -> None:
        self.computing: set[int] = set()  # the threads that are computing a chunk
        self.stamps = itertools.count()
        self.lazy = fa.from_chunks(self._make_chunk, (_LENGTH,), max_chunk_size=_LENGTH // 3)
        self.values = np.arange(_LENGTH, dtype=np.float32)
        self.weights = fa.WeightMap({"lazy": self.lazy, "small": np.ones(2, np.int8)})
        self.sum = fa.digest(self.weights)
        self.model = Network([dense("out", 2, 1, rng=0)], squared_error, SGD(0))
        self.batch = {"input": np.ones((2, 2), np.float32), "labels": np.ones((2, 1), np.float32)}
        self.loss = self.model.train(self.batch)["loss"].data()
        self.tasks = Schedule([Task(self, TaskKind.FORWARD) for _ in range(3)])

    def _make_chunk(self, region: tuple[slice, ...]) -> np.ndarray:
        try:
            self.computing.add(threading.get_ident())
            time.sleep(0)
            return self.values[region]
        finally:
            self.computing -= {threading.get_ident()}

    def _check(self, values: Any) -> None:
        if not np.array_equal(values, self.values):
            raise AssertionError("The values are wrong.")

    def save(self, path: str = "model", **options: Any) -> int:
        stamp = next(self.stamps)
        fa.save(self.weights, path, metadata={"stamp": str(stamp)}, **options)
        return stamp

    def save_shards(self) -> None:
        self.save(max_shard_size=2)

    def save_npz(self) -> None:
        self.save("model/all.npz")

    def save_async(self) -> None:
        stamp = {"stamp": str(next(self.stamps))}
        fa.save_async(self.weights, "model", metadata=stamp, max_pending=1).result()

    def persist(self) -> None:
        self._check(self.lazy.persist(directory="model").data())

    def compare(self) -> None:
        if not fa.compare({"w": self.lazy}, {"w": self.values}).ok:
            raise AssertionError("Equal weights differ.")

    def digest(self) -> None:
        if fa.digest(self.weights) != self.sum:
            raise AssertionError("The digest has changed.")

    def data(self) -> None:
        self._check(self.lazy.data())

    def materialize(self) -> None:
        self._check(self.lazy.materialize().data())

    def submit(self) -> None:
        negative = fa.submit(np.negative, self.values, returns=self.lazy)
        self._check(fa.submit(np.negative, negative).result())

    def train(self) -> None:
        self.model.set_learning_rate(0)
        if not np.array_equal(self.model.train(self.batch)["loss"].data(), self.loss):
            raise AssertionError("The loss has changed.")

    def schedule(self) -> None:
        self.tasks.run().result()

    def execute_task(self, _: Task) -> None:
        time.sleep(0)


_BLOCKING = ("save", "save_shards", "save_npz", "persist", "compare", "digest", "data")
# these continue after Ctrl-C
_BACKGROUND = ("save_async", "materialize", "submit", "train", "schedule")
CALLS = _BLOCKING + _BACKGROUND


class _Trials:
    """The trials of one blocking call. They run in a process of their own."""

    def __init__(self, name: str, seed: int) -> None:
        self._name, self._rng, self._pid = name, random.Random(f"{name} {seed}"), os.getpid()
        self._events: list[Callable[[], None]] = []  # still to happen in this trial
        self._faults: list[BaseException] = []
        self._inside = False
        self._moment: tuple[bool, int] | None = None  # (is main thread, point number)
        self._counts = {True: itertools.count(), False: itertools.count()}
        signal.signal(signal.SIGALRM, self._handle)
        self._watched: set[bool] = set()  # True is the main thread; profiling slows a thread
        self._alarm_set = -math.inf
        run_next = Pool._run_next

        def watched(pool: Pool) -> bool:
            sys.setprofile(self._at_point if False in self._watched else None)
            return run_next(pool)

        Pool._run_next = watched
        self._unraisable: list[Any] = []  # Python drops what is raised inside a finalizer
        sys.unraisablehook = self._unraisable.append
        self._calls = _Calls()
        self._call = getattr(self._calls, name)
        self._calls.save_npz()
        self._calls.save()
        self._call()
        self.points = {True: 0, False: 0}  # both vary with the threads' timing
        for _ in range(5):
            self._trial([], None)
            self.points = {k: max(n, next(self._counts[k])) for k, n in self.points.items()}

    def _at_point(self, frame: Any, event: str, _: Any) -> None:
        if self._inside and event in ("call", "c_return"):
            main = threading.get_ident() == _MAIN
            if (main, next(self._counts[main])) == self._moment:
                self._moment = None
                signal.pthread_kill(_MAIN, signal.SIGALRM)
                time.sleep(0 if main else 0.002)

    def _handle(self, signum: int, frame: Any) -> None:
        if self._inside and self._events:
            self._events.pop(0)()

    def ctrl_c(self) -> None:
        if self._events:  # a second one follows
            signal.setitimer(signal.ITIMER_REAL, self._rng.uniform(1e-5, 4e-4))
        raise KeyboardInterrupt

    def handler(self) -> None:
        try:
            path = self._rng.choice(["model", "model/beside.safetensors"])
            stamp = self._calls.save(path)
            # The interrupted save has the previous stamp, and may not have been queued yet.
            if int(fa.load(path).metadata["stamp"]) < stamp - (path == "model"):
                raise AssertionError("The handler's save was not committed.")
        except BaseException as fault:
            self._faults.append(fault)

    def fork(self) -> None:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                self._faults.append(AssertionError("A forked child failed or hung."))
            return
        self._inside = False
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TIMEOUT // 2)
        try:
            os.chdir("child")
            self._call()
            self._calls.save()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        sys.exit()  # through the frames of the interrupted call

    def _trial(self, events: list[Callable[[], None]], moment: tuple[bool, int] | None) -> bool:
        """Make the call once with `events`. Return whether the first event happened during the
        call.
        """
        if time.monotonic() > self._alarm_set + _TIMEOUT / 10:  # it starts a thread each time
            faulthandler.dump_traceback_later(_TIMEOUT, exit=True)
            self._alarm_set = time.monotonic()
        self._watched = {moment[0]} if moment else set() if events else {True, False}
        self._events, self._moment = events[:], moment
        self._counts = {True: itertools.count(), False: itertools.count()}
        try:
            try:
                self._inside = True
                if events and moment is None:
                    signal.setitimer(signal.ITIMER_REAL, self._rng.uniform(1e-6, self._seconds))
                sys.setprofile(self._at_point if True in self._watched else None)
                self._call()
            finally:
                self._inside = False
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            self._watched = set()
            signal.setitimer(signal.ITIMER_REAL, 0)
            if os.getpid() != self._pid:
                signal.alarm(_TIMEOUT // 2)
                wait_for_unfinished()
                os._exit(0)
        self._check_after_trial()
        return len(self._events) < len(events)

    def _check_after_trial(self) -> None:
        while self._unraisable:
            if not isinstance(error := self._unraisable.pop().exc_value, KeyboardInterrupt):
                raise error
        if self._faults:
            raise self._faults[0]
        if self._name in _BLOCKING and self._calls.computing - {_MAIN}:
            raise AssertionError("The call has ended, and its threads still compute.")
        with ExitStack() as stack:  # these reuse the descriptors that the call has closed
            others = [stack.enter_context(open(f"other-{i}", "wb")) for i in range(6)]
            if self._name in _BACKGROUND:
                wait_for_unfinished()  # all that the exit would wait for
            if leftovers := [name for name in os.listdir("model") if name.startswith(".")]:
                raise AssertionError(f"The call left {leftovers}.")
            written = "model/all.npz" if self._name == "save_npz" else "model"
            self._calls._check(fa.load(written)["lazy"].data())
            start = time.monotonic()
            self._call()
            self._seconds = time.monotonic() - start + 1e-4  # the range of the next timer
            if any(os.fstat(file.fileno()).st_size for file in others):
                raise AssertionError("Bytes were written to another file.")

    def run(self, event: str, count: int, every_point: bool) -> int:
        """Run `count` trials, or more if `every_point` needs more. Return the number of trials."""
        rng, act, made = self._rng, getattr(self, event), 0
        points = range(self.points[True])
        chosen = list(points if every_point else rng.sample(points, min(count // 2, len(points))))
        while chosen or made < count:
            moment: tuple[bool, int] | None = None
            if chosen:
                moment = True, chosen.pop()
            elif self.points[False] and rng.random() < 0.7:
                moment = False, rng.randrange(self.points[False])
            events = [act] * (2 if event == "ctrl_c" and rng.random() < 0.3 else 1)
            try:
                made += self._trial(events, moment)
            except BaseException as error:
                error.add_note(f"{event} in {self._name}, at (main thread, point) {moment}.")
                raise
        return made


def try_call(name: str, count: int, seed: int) -> Counter[str]:
    """Run one call's share of `count` trials. This takes over the process and its folder."""
    os.fsync = lambda _: None  # durability is not tested, and fsync is slow
    os.mkdir("child")
    os.mkdir("child/model")
    trials, made = _Trials(name, seed), Counter[str]()
    for event, part in (("ctrl_c", 2), ("handler", 2), ("fork", 10)):
        share = -(-count // (part * len(CALLS)))
        made[event] = trials.run(event, share, count >= FULL_COUNT)
    made["points"] = trials.points[True]
    return made


def _in_new_process(name: str, count: int, seed: int) -> Counter[str]:
    call = f"try_call({name!r}, {count}, {seed})"
    code = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import *; "
    command = [sys.executable, "-c", f"{code} print(json.dumps({call}))", Path(__file__).parents[1]]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # or each fork ends and restarts its threads
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as scratch:
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
    if done.returncode or done.stderr:
        raise AssertionError(f"{name} failed, or did not exit:\n{done.stderr}")
    return Counter(json.loads(done.stdout))


def run(count: int, seed: int) -> str:
    """Interrupt at least `count` calls. Raises AssertionError on a fault."""
    with ThreadPoolExecutor(CORES + 1) as threads:  # each spends some of its time asleep
        made = sum(threads.map(lambda name: _in_new_process(name, count, seed), CALLS), Counter())
    return (
        f"{made['ctrl_c'] + made['handler']:,} calls interrupted ({made['ctrl_c']:,} by Ctrl-C, "
        f"{made['handler']:,} by a handler that saves) and {made['fork']:,} forks, in {len(CALLS)} "
        f"calls with {made['points']:,} points on the main thread: no hang and no stray byte"
    )
