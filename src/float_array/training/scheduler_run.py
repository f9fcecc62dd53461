"""One run of a schedule.

An executor's queue is first in, first out, so it is given workers and not tasks. A worker takes
the most urgent task that is ready, and calls for one more worker whenever it leaves some behind.
"""

import threading
from concurrent.futures import Executor
from heapq import heappop, heappush
from typing import NamedTuple, NoReturn

from float_array._runtime import tracing
from float_array._runtime.cell import Cell
from float_array._runtime.jobs import ExecutorJob, Job, UserJob
from float_array._runtime.messages import quoted
from float_array.errors import DTypeError
from float_array.training.task import Task

_MOST_NOTES = 10


class Graph(NamedTuple):
    """Lists by vertex. The lower a vertex's number, the more urgent it is."""

    tasks: list[Task | None]  # None marks the end of a task's subtasks
    followers: list[list[int]]
    input_counts: list[int]


class Run:
    def __init__(self, graph: Graph, executor: Executor | None) -> None:
        self._graph = graph
        self._executor = executor
        self._job: type[Job[None]] = UserJob
        self._lock = threading.Lock()
        self._missing = list(graph.input_counts)
        self._ready = [vertex for vertex, count in enumerate(self._missing) if not count]  # a heap
        self._workers: set[int] = set()  # their threads
        self._called = True  # a worker was called for, and has not come
        self._errors: list[tuple[Task, BaseException]] = []
        self._end: Cell[None] = Cell()

    def start(self) -> Cell[None]:
        if self._ready:
            self._call_worker().subscribe(self._first_worker_ended)
        else:
            self._end.resolve(None)
        return self._end

    def take_part(self) -> None:
        """Be the first worker, then wait for the end. Raises the first error."""
        self._job = Job  # a network's step is the library's own work
        self._work()
        self._end.result()

    def __reduce__(self) -> NoReturn:
        raise DTypeError(
            "Tasks share their nodes, so they cannot run in another process. "
            "Give run() a thread pool, and let a task call submit() for work that can."
        )

    def _call_worker(self) -> Cell[None]:
        if self._executor is None:
            return self._job(self._work, ()).after(None)
        return ExecutorJob(self._work, (), self._executor).after(None)

    def _first_worker_ended(self, job: Cell[None]) -> None:
        if job.failure is not None:
            self._end.fail(job.failure)

    def _work(self) -> None:
        me, ready, missing = threading.get_ident(), self._ready, self._missing
        with self._lock:
            # An executor that runs calls inline has no second worker, so call for no more.
            self._called = me in self._workers
            if self._called or not ready:
                return
            self._workers.add(me)
        freed: list[int] = []
        while True:
            with self._lock:
                for follower in freed:
                    missing[follower] -= 1
                    if not missing[follower]:
                        heappush(ready, follower)
                if not ready:
                    self._workers.remove(me)
                    last = not self._workers
                    break
                vertex = heappop(ready)
                call = bool(ready) and not self._called
                self._called |= call
            if call:
                self._call_worker().subscribe(_do_without)
            task = self._graph.tasks[vertex]
            freed = self._graph.followers[vertex] if task is None or self._invoke(task) else []
        if last:
            self._finish()

    def _invoke(self, task: Task) -> bool:
        subtasks = len(task.subtasks)
        try:
            if tracing.recordings:
                tracing.timed(str(task), "task", task.invoke)
            else:
                task.invoke()
            if len(task.subtasks) != subtasks:
                raise RuntimeError(
                    "A subtask that is created during a run is not in the schedule. "
                    "Call create_subtask() before Schedule()."
                )
        except BaseException as error:
            self._errors.append((task, error))
            return False
        return True

    def _finish(self) -> None:
        errors, self._errors = self._errors, []
        if not errors:
            self._end.resolve(None)
            return
        task, first = errors[0]
        notes = [f"Raised by the task {quoted(task)}."]
        notes += [f"{quoted(t)} failed too: {quoted(repr(e))}" for t, e in errors[1:_MOST_NOTES]]
        if len(errors) > _MOST_NOTES:
            notes.append(f"So did {len(errors) - _MOST_NOTES:,} more tasks.")
        for note in notes:
            if note not in getattr(first, "__notes__", ()):  # one error can fail many runs
                first.add_note(note)
        self._end.fail(first)


def _do_without(job: Cell[None]) -> None:
    """If the executor has shut down and gives no more workers, those at work finish the run."""
    if job.failure is not None:
        job.failure.read()
