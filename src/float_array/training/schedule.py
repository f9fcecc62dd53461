"""`Schedule`, which orders a graph of tasks and runs it on several threads."""

import threading
from collections.abc import Iterable
from concurrent.futures import Executor
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import NamedTuple, NoReturn

from float_array._runtime import tracing
from float_array._runtime.cell import Cell
from float_array._runtime.futures import CellFuture
from float_array._runtime.jobs import ExecutorJob, Job, UserJob
from float_array._runtime.messages import printable, quoted
from float_array.errors import DTypeError
from float_array.training.task import Task, checked_task

_MAX_NOTES = 10  # the number of failed tasks that an error names
_MAX_SHOWN = 40  # the number of tasks that the error for a cycle lists


class _Graph(NamedTuple):
    """A task graph, as lists indexed by vertex. A lower vertex number means a higher priority."""

    tasks: list[Task | None]  # None marks the end of a task's subtasks
    successors: list[list[int]]
    input_counts: list[int]


class _Run:
    """One execution of all the tasks of a `Schedule`, on several threads.

    An executor runs its queue first in, first out, which would ignore priorities. So this class
    submits workers and not tasks. Each worker takes the ready task with the highest priority, and
    requests one more worker if other tasks are ready too.
    """

    def __init__(self, graph: _Graph, executor: Executor | None) -> None:
        self._graph = graph
        self._executor = executor
        self._job_type: type[Job[None]] = UserJob
        self._lock = threading.Lock()
        self._missing = list(graph.input_counts)
        self._ready = [vertex for vertex, count in enumerate(self._missing) if not count]  # a heap
        self._workers: set[int] = set()  # their thread ids
        self._worker_requested = True  # a requested worker has not started yet
        self._errors: list[tuple[Task, BaseException]] = []
        self._result: Cell[None] = Cell()

    def start(self) -> Cell[None]:
        if self._ready:
            self._request_worker().subscribe(self._first_worker_done)
        else:
            self._result.resolve(None)
        return self._result

    def run_inline(self) -> None:
        """Run the schedule's tasks on this thread and on extra workers, and block until the end.

        Raises the first error of a task.
        """
        self._job_type = Job  # a network's step is the library's own work
        self._work()
        self._result.result()

    def __reduce__(self) -> NoReturn:
        raise DTypeError(
            "Tasks share their nodes, so they cannot run in another process. "
            "Give run() a thread pool, and let a task call submit() for work that can."
        )

    def _request_worker(self) -> Cell[None]:
        if self._executor is None:
            return self._job_type(self._work, ()).after(None)
        return ExecutorJob(self._work, (), self._executor).after(None)

    def _first_worker_done(self, job: Cell[None]) -> None:
        if job.failure is not None:
            self._result.fail(job.failure)

    def _work(self) -> None:
        thread, ready, missing = threading.get_ident(), self._ready, self._missing
        with self._lock:
            # If the executor ran this call inline, it has no second worker, so request no more.
            self._worker_requested = thread in self._workers
            if self._worker_requested or not ready:
                return
            self._workers.add(thread)
        unblocked: list[int] = []
        while True:
            with self._lock:
                for successor in unblocked:
                    missing[successor] -= 1
                    if not missing[successor]:
                        heappush(ready, successor)
                if not ready:
                    self._workers.remove(thread)
                    last = not self._workers
                    break
                vertex = heappop(ready)
                request = bool(ready) and not self._worker_requested
                self._worker_requested |= request
            if request:
                self._request_worker().subscribe(_ignore_failure)
            task = self._graph.tasks[vertex]
            unblocked = self._graph.successors[vertex] if task is None or self._invoke(task) else []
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
            self._result.resolve(None)
            return
        task, first = errors[0]
        notes = [f"Raised by the task {quoted(task)}."]
        notes += [f"{quoted(t)} failed too: {quoted(repr(e))}" for t, e in errors[1:_MAX_NOTES]]
        if len(errors) > _MAX_NOTES:
            notes.append(f"{len(errors) - _MAX_NOTES:,} more tasks failed.")
        for note in notes:
            if note not in getattr(first, "__notes__", ()):  # one error can fail many runs
                first.add_note(note)
        self._result.fail(first)


def _ignore_failure(job: Cell[None]) -> None:
    """Keep the error of an extra worker thread that could not start from being logged.

    This happens when the executor has been shut down. The workers that are already running then do
    the remaining tasks.
    """
    if job.failure is not None:
        job.failure.read()


class Schedule:
    """A graph of tasks, ordered so that each task runs after the tasks that it depends on.

    Later changes to the tasks' dependencies do not affect the schedule. The constructor sets each
    task's `min_bin` and `max_bin`. These are the earliest and the latest round in which the task
    can run, if every task takes one round and the schedule takes as few rounds as possible.

    Args:
        tasks: The tasks to run. Their subtasks, parents and dependencies are included
            automatically.

    Attributes:
        bins: A list with the tasks of each round, grouped by `min_bin`.

    Raises:
        ValueError: The dependencies form a cycle. The message shows the cycle.
        DTypeError: An item of `tasks` is not a Task.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = _reachable_tasks(tasks)
        vertices, before = _vertices(self._tasks)
        after: list[list[int]] = [[] for _ in vertices]
        for vertex, sources in enumerate(before):
            for source in sources:
                after[source].append(vertex)

        rounds = [int(task is not None) for task in vertices]
        order = _topological_order(vertices, before)
        earliest = _longest_paths(order, before, rounds)
        remaining = _longest_paths(order[::-1], after, rounds)
        self.bins: list[list[Task]] = [[] for _ in range(max(remaining, default=-1) + 1)]
        urgency = [(-1, 0)] * len(vertices)  # the end of a task's subtasks costs nothing
        for vertex, task in enumerate(self._tasks):
            task.min_bin = earliest[vertex]
            task.max_bin = len(self.bins) - 1 - remaining[vertex]
            self.bins[task.min_bin].append(task)
            urgency[vertex] = (task.max_bin - task.min_bin, task.min_bin)

        by_urgency = sorted(range(len(vertices)), key=urgency.__getitem__)
        rank = {vertex: position for position, vertex in enumerate(by_urgency)}
        self._graph = _Graph(
            [vertices[vertex] for vertex in by_urgency],
            [[rank[successor] for successor in after[vertex]] for vertex in by_urgency],
            [len(before[vertex]) for vertex in by_urgency],
        )

    def run(self, executor: Executor | None = None) -> CellFuture[None]:
        """Start running the tasks in the background. This never blocks.

        Each task starts once its dependencies have finished. Among the ready tasks, those with the
        least slack (`max_bin - min_bin`) start first. If a task fails, only the tasks that depend
        on it are skipped.

        Args:
            executor: A thread pool to run the tasks on, or None for the default pool. With a
                process pool, the run fails with DTypeError.

        Returns:
            An awaitable Future that cannot be cancelled. It finishes when no task is running and
            none can start, and raises the first error of a task if there was one.
        """
        return CellFuture(_Run(self._graph, executor).start(), cancellable=False)

    def _run_inline(self) -> None:
        """Run a non-empty schedule with this thread as the first worker, and block until it ends.

        This is faster than `run().result()`. A thread that wakes while the threads of BLAS are
        spinning is often scheduled on a core that one of them occupies.
        """
        _Run(self._graph, None).run_inline()

    def to_dot(self) -> str:
        """Return a drawing of the task graph.

        Returns:
            Text in Graphviz's DOT language. A solid edge leads to a dependent task, and a dashed
            edge leads to a subtask.
        """
        number = {task: i for i, task in enumerate(self._tasks)}
        lines = ["digraph schedule {", "  rankdir=LR;", "  node [shape=box];"]
        for task, i in number.items():
            label = printable(str(task)).replace("\\", "\\\\").replace('"', '\\"')
            lines.append(f'  t{i} [label="{label.replace("&", "&amp;")}"];')
            lines += [f"  t{number[t]} -> t{i};" for t in task.inputs if t in number]
            if task.parent is not None:
                lines.append(f"  t{number[task.parent]} -> t{i} [style=dashed];")
        return "\n".join([*lines, "}\n"])


def _reachable_tasks(tasks: Iterable[Task]) -> list[Task]:
    """Return `tasks` and, recursively, their dependencies, subtasks and parents."""
    found = list(dict.fromkeys(map(checked_task, tasks)))
    known = set(found)
    for task in found:  # the list grows during the loop
        for other in (*task.inputs, *task.subtasks, task.parent):
            if other is not None and other not in known:
                known.add(other)
                found.append(other)
    return found


def _vertices(tasks: list[Task]) -> tuple[list[Task | None], list[list[int]]]:
    """Return the graph's vertices, and for each vertex the vertices that it waits for.

    The tasks come first. A task that has subtasks gets a second vertex, None, which stands for the
    completion of all its subtasks.
    """
    start = {task: vertex for vertex, task in enumerate(tasks)}
    parents = [task for task in tasks if task.subtasks]
    end = start | {task: vertex for vertex, task in enumerate(parents, len(tasks))}
    before = [[end[source] for source in task.inputs] for task in tasks]
    for parent in parents:
        before.append([end[subtask] for subtask in parent.subtasks])
        for subtask in parent.subtasks:
            before[start[subtask]].append(start[parent])
    return [*tasks, *[None] * len(parents)], before


def _topological_order(vertices: list[Task | None], before: list[list[int]]) -> list[int]:
    """Return the vertices in dependency order, or raise a ValueError that shows a cycle."""
    try:
        return list(TopologicalSorter(dict(enumerate(before))).static_order())
    except CycleError as error:
        cycle = [task for v in error.args[1][:-1] if (task := vertices[v]) is not None]
    names = [quoted(task) for task in cycle[:_MAX_SHOWN]]
    if len(cycle) > _MAX_SHOWN:
        names.append(f"{len(cycle) - _MAX_SHOWN:,} more")
    raise ValueError(
        f"These tasks form a cycle, so none can start: {' -> '.join([*names, names[0]])}. "
        "Remove one of these dependencies."
    )


def _longest_paths(order: list[int], edges: list[list[int]], rounds: list[int]) -> list[int]:
    """Return, for each vertex of a task graph, the cost of the longest path that leads from it.

    `edges[v]` lists the neighbors of vertex `v`, and `order` has every vertex after its neighbors.
    `rounds[v]` is the cost of `v`, which is not counted in the result for `v` itself.
    """
    lengths = [0] * len(order)
    for vertex in order:
        lengths[vertex] = max((lengths[v] + rounds[v] for v in edges[vertex]), default=0)
    return lengths
