"""Backpressure keeps a caller from queuing a long chain of jobs faster than the jobs can run."""

from collections.abc import Callable
from typing import Any, TypeVar

from float_array._runtime.cell import Cell, Joined, join
from float_array._runtime.jobs import Job

T = TypeVar("T")

_MAX_CHAIN_LENGTH = 3


class _ChainedJob(Job[T]):
    """A job that knows how long its chain is, so that backpressure can limit the chain.

    Attributes:
        length: The number of unfinished jobs of this class in the chain that ends with this job.
        external: A cell for everything else that the chain waits for, or None if there is nothing.
    """

    length = 1
    external: Cell[Any] | None = None


def spawn_with_backpressure(fn: Callable[..., T], *args: Any, after: Cell[Any] | None) -> Cell[T]:
    """Run `fn(*args)` in the background once the cell `after` has resolved.

    The call first blocks on `after` if that is the end of a long chain of jobs started by this
    function, and the chain waits for nothing else. Such a wait is short and cannot deadlock, unlike
    a wait for a promise or for a user's function. `fn` must have no side effects, because a forked
    child may run it again.
    """
    length = 0
    external: list[Cell[Any] | None] = []
    stack = [] if after is None else [after]
    visited = set(stack)
    while stack:
        cell = stack.pop()
        if cell.done:
            continue
        if isinstance(cell, _ChainedJob):
            length = max(length, cell.length)
            external.append(cell.external)
        elif isinstance(cell, Joined):
            unvisited = set(cell.inputs) - visited
            visited |= unvisited
            stack += unvisited
        else:
            external.append(cell)
    job = _ChainedJob(fn, args).repeat_after_fork()
    job.external = join(external)
    if after is not None and job.external is None and length >= _MAX_CHAIN_LENGTH:
        after.block()
    else:
        job.length = length + 1
    if job.external is not None:  # once done, that cell would only keep a value alive
        job.external.subscribe(lambda _: setattr(job, "others", None))
    return job.after(after)
