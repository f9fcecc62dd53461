"""When a result stays chunked.

A planned call of an op: join its inputs, run its kernel once, and split its results.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array._runtime.jobs import Job
from float_array._runtime.pool import pool, user_pool
from float_array._runtime.tracing import recordings, timed
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import DEFAULT_MAX_CHUNK_SIZE
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.ops.errstate import QUIET, quietly
from float_array.sources.base import Source, owned, wait_resolved
from float_array.sources.donation import reclaim
from float_array.sources.foreign.convert import accept_result
from float_array.sources.materialize import values_of
from float_array.sources.pending import Pending
from float_array.workers.containers import with_private_arrays
from float_array.workers.submit import submit

# A chunked result is computed anew by each reader. So a loop that fed it back would take quadratic
# time, and a stack of residual layers exponential. Past this depth, one that fits is computed.
_DEEPEST = 1000
PRODUCT_DEPTH = 500  # what a matrix product counts as


def is_chunked(source: Source) -> bool:
    """Whether it is, or stands for, a chunked array, if that is known without waiting."""
    form = source.form
    return form == "chunked" or (form == "pending" and source.resolve_nowait().form == "chunked")


def is_due(inputs: Sequence[Source], shape: Shape) -> bool:
    """Whether a result of `shape` should be computed now, rather than lengthen these recipes."""
    return prod(shape) <= DEFAULT_MAX_CHUNK_SIZE and any(x.hints.depth >= _DEEPEST for x in inputs)


Flags: TypeAlias = bool | Sequence[bool] | None


class OpPlan(NamedTuple):
    """What an op does with inputs of certain shapes and dtypes."""

    name: str
    kernel: Callable[..., Any]  # of the arrays alone
    results: tuple[Spec, ...]
    single: bool  # the result is not in a tuple
    small: bool
    ours: bool  # the kernel writes to no input, keeps none, and gives what was promised
    takes_out: bool
    may_sleep: bool = False  # it is a user's function


def at_once(plan: OpPlan, arrays: Sequence[BaseFloatArray]) -> BaseFloatArray | None:
    """The short way, for plain inputs in memory: they are read now, so they need no snapshot."""
    values = []
    for array in arrays:
        source = array._fa_source
        if source.cached is None or source.form == "chunked" or array._fa_node is not None:
            return None
        values.append(source.cached)
    if recordings or not plan.single:
        return None
    try:
        return wrap(owned(np.asarray(QUIET.copy().run(plan.kernel, *values))))
    except Exception:
        return None  # it will fail again on the long way, which knows how to tell the readers


def flagged(flags: Any, name: str, count: int) -> list[int]:
    if isinstance(flags, bool):
        flags = [flags] * count
    elif not hasattr(flags, "__len__") or not all(type(f) in (bool, np.bool_) for f in flags):
        raise DTypeError(f"allow_inplace takes True or False for each input, not {flags!r}.")
    if len(flags) != count:
        raise ShapeError(f"{name}() got {count} inputs, but {len(flags)} flags in allow_inplace.")
    return [i for i, flag in enumerate(flags) if flag]


def start(plan: OpPlan, held: list[Source], spare: list[int], streams: bool) -> list[Source]:
    """The results, from now or pending. The memory of the `spare` inputs may be reused."""
    cell: Cell[Any]
    inputs = join([source.pending for source in held])
    # One of our own workers is in the background already, so it has nothing to gain from a hop.
    here = inputs is None and (plan.small or pool.is_worker())
    if here and all(source.peek() is not None for source in held):
        try:
            results = _compute(plan, held, spare, streams)
        except Exception as error:  # for the readers, as if the inputs had come later
            cell = Cell()
            held.clear()
            cell.fail(error)
        else:
            return [results] if plan.single else results
    else:
        cell = _OpJob(plan, held, spare, streams).after(inputs)
    return [
        Pending(cell if plan.single else cell.then(itemgetter(i)), spec.shape, spec.dtype)
        for i, spec in enumerate(plan.results)
    ]


class _OpJob(Job[Any]):
    def __init__(self, plan: OpPlan, held: list[Source], spare: list[int], streams: bool) -> None:
        super().__init__(_compute, (plan, held, spare, streams, self))
        self.repeat_after_fork()
        self._quick = plan.small and plan.ours
        if plan.may_sleep:
            self._pool = user_pool

    def _start_from_callback(self) -> None:
        # A chain of small ops stays on one worker, but never holds up a thread of the user's.
        if self._quick and pool.is_worker() and self._in_memory():
            self._run()
        else:
            self.start()

    def _in_memory(self) -> bool:
        inputs = [x for _, (_, held, *_) in self._call[:] for x in held]  # none, if cancelled
        return all(x.resolve_nowait().cached is not None for x in inputs)


def _compute(
    plan: OpPlan, held: list[Source], spare: list[int], streams: bool, job: Job[Any] | None = None
) -> Any:
    """The result, or the list of them, from inputs that have arrived. Empties `held`."""
    kernel = plan.kernel
    for i in spare:
        if (out := reclaim(held, i)) is not None:
            held[i] = owned(out)
            kernel = partial(kernel, out=out)
            del out
            break
    if job is not None:
        job.on_fork(None if kernel is not plan.kernel else (_compute, (plan, held[:], [], streams)))
    values: list[Any] = [
        x.resolve_nowait() if streams and is_chunked(x) else values_of(x) for x in held
    ]
    if not plan.ours:
        values = [x.view() for x in values]  # its own, since an ndarray's shape can be assigned to
    held.clear()  # the caller may still refer to the list, which must not count as a reader
    if recordings:
        kernel = partial(timed, plan.name, "op", kernel)
    if not plan.ours:
        box = [quietly(kernel, *values)]
        del kernel, values  # which may hold the buffer that it was given to write to
        return _accept(plan, with_private_arrays(box))
    result = quietly(kernel, *values)
    return owned(np.asarray(result)) if plan.single else [owned(np.asarray(x)) for x in result]


def _accept(plan: OpPlan, result: Any) -> Any:
    def one(spec: Spec, values: Any) -> Source:
        return wait_resolved(accept_result(spec, f"{plan.name}() returned", "its infer()", values))

    if plan.single:
        return one(plan.results[0], result)
    if not isinstance(result, tuple | list) or len(result) != len(plan.results):
        raise ShapeError(
            f"The infer() of {plan.name} promised a tuple of {len(plan.results)} results, "
            "but its kernel returned something else."
        )
    return list(map(one, plan.results, result))


class _Shipped:
    """A kernel as a function for `submit`, which names it in errors and traces."""

    def __init__(self, name: str, kernel: Callable[..., Any]) -> None:
        self.__name__, self._kernel = name, kernel

    def __call__(self, *values: NDArray) -> Any:
        return quietly(self._kernel, *values)


def start_on(executor: Executor, plan: OpPlan, held: list[Source]) -> list[Source]:
    returns: Any = plan.results[0] if plan.single else plan.results
    kernel = _Shipped(plan.name, plan.kernel)
    results = submit(kernel, *map(wrap, held), returns=returns, executor=executor)
    return [x._fa_source for x in ([results] if plan.single else results)]
