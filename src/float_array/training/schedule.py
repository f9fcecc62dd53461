"""The order in which a graph of tasks can run."""

from collections.abc import Iterable
from concurrent.futures import Executor
from graphlib import CycleError, TopologicalSorter

from float_array._runtime.futures import CellFuture
from float_array._runtime.messages import printable, quoted
from float_array.training.scheduler_run import Graph, Run
from float_array.training.task import Task, checked_task

_MOST_SHOWN = 40  # tasks of a cycle


class Schedule:
    """`tasks`, their subtasks and all that they wait for, as the graph stands now.

    Sets each task's `min_bin` and `max_bin`: the earliest and the latest round in which it can run,
    if each call takes one round and the whole takes as few as it can. `bins` lists the tasks by
    `min_bin`. Raises ValueError, which shows a cycle, if there is one.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = _with_all_they_need(tasks)
        vertices, before = _vertices(self._tasks)
        after: list[list[int]] = [[] for _ in vertices]
        for vertex, sources in enumerate(before):
            for source in sources:
                after[source].append(vertex)

        rounds = [int(task is not None) for task in vertices]
        order = _in_order(vertices, before)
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
        rank = {vertex: place for place, vertex in enumerate(by_urgency)}
        self._graph = Graph(
            [vertices[vertex] for vertex in by_urgency],
            [[rank[follower] for follower in after[vertex]] for vertex in by_urgency],
            [len(before[vertex]) for vertex in by_urgency],
        )

    def run(self, executor: Executor | None = None) -> CellFuture[None]:
        """Start each task once its inputs have finished, least slack first. Never waits.

        `executor` runs threads of this process. The awaitable Future ends when no task is running
        and none can start, with the first error if there was one; it cannot be cancelled.
        """
        return CellFuture(Run(self._graph, executor).start(), cancellable=False)

    def _run_here(self) -> None:
        """`run().result()` of a schedule that has tasks, with this thread as the first worker.

        A thread that wakes while BLAS's own are spinning often lands on the core of one of them.
        """
        Run(self._graph, None).take_part()

    def to_dot(self) -> str:
        """The graph in Graphviz's language. A dashed edge leads to a subtask."""
        number = {task: i for i, task in enumerate(self._tasks)}
        lines = ["digraph schedule {", "  rankdir=LR;", "  node [shape=box];"]
        for task, i in number.items():
            label = printable(str(task)).replace("\\", "\\\\").replace('"', '\\"')
            lines.append(f'  t{i} [label="{label.replace("&", "&amp;")}"];')
            lines += [f"  t{number[t]} -> t{i};" for t in task.inputs if t in number]
            if task.parent is not None:
                lines.append(f"  t{number[task.parent]} -> t{i} [style=dashed];")
        return "\n".join([*lines, "}\n"])


def _with_all_they_need(tasks: Iterable[Task]) -> list[Task]:
    found = list(dict.fromkeys(map(checked_task, tasks)))
    known = set(found)
    for task in found:  # which grows meanwhile
        for other in (*task.inputs, *task.subtasks, task.parent):
            if other is not None and other not in known:
                known.add(other)
                found.append(other)
    return found


def _vertices(tasks: list[Task]) -> tuple[list[Task | None], list[list[int]]]:
    """The vertices, and the ones that each waits for.

    The tasks come first. Each that has subtasks has a second vertex, None, for their end.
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


def _in_order(vertices: list[Task | None], before: list[list[int]]) -> list[int]:
    """Every vertex, after all that it waits for."""
    try:
        return list(TopologicalSorter(dict(enumerate(before))).static_order())
    except CycleError as error:
        cycle = [task for v in error.args[1][:-1] if (task := vertices[v]) is not None]
    names = [quoted(task) for task in cycle[:_MOST_SHOWN]]
    if len(cycle) > _MOST_SHOWN:
        names.append(f"{len(cycle) - _MOST_SHOWN:,} more")
    raise ValueError(
        f"These tasks form a cycle, so none can start: {' -> '.join([*names, names[0]])}. "
        "Leave out one of its edges."
    )


def _longest_paths(order: list[int], edges: list[list[int]], rounds: list[int]) -> list[int]:
    """For each vertex, the most rounds on a path along `edges`, not counting its own."""
    lengths = [0] * len(order)
    for vertex in order:
        lengths[vertex] = max((lengths[v] + rounds[v] for v in edges[vertex]), default=0)
    return lengths
