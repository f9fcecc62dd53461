"""Jobs that hold their caller back when it runs too far ahead of them."""

from collections.abc import Callable
from typing import Any, TypeVar

from float_array._runtime.cell import Cell, Joined, join
from float_array._runtime.jobs import Job

T = TypeVar("T")

_MOST_BACKLOG = 3


class _Paced(Job[T]):
    length = 1  # of the chain of such jobs that it ends
    others: Cell[Any] | None = None  # all else that the chain waits for


def spawn_with_backpressure(fn: Callable[..., T], *args: Any, after: Cell[Any] | None) -> Cell[T]:
    """`spawn` of a pure call, after a wait if `after` ends a long, self-contained chain of these.

    Such a wait is short and cannot deadlock, as one for a promise or a user's function could.
    """
    length = 0
    others: list[Cell[Any] | None] = []
    stack = [] if after is None else [after]
    visited = set(stack)
    while stack:
        cell = stack.pop()
        if cell.done:
            continue
        if isinstance(cell, _Paced):
            length = max(length, cell.length)
            others.append(cell.others)
        elif isinstance(cell, Joined):
            unvisited = set(cell.inputs) - visited
            visited |= unvisited
            stack += unvisited
        else:
            others.append(cell)
    job = _Paced(fn, args).repeat_after_fork()
    job.others = join(others)
    if after is not None and job.others is None and length >= _MOST_BACKLOG:
        after.block()
    else:
        job.length = length + 1
    if job.others is not None:  # once it has ended, it would only keep a value alive
        job.others.subscribe(lambda _: setattr(job, "others", None))
    return job.after(after)
