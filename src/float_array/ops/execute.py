"""The execution of a planned op call: wait for the inputs, then run the kernel exactly once."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import Context
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array._runtime.jobs import Job
from float_array._runtime.pool import pool, user_pool
from float_array._runtime.task_group import add_promise, start_in_group
from float_array._runtime.tracing import recordings, timed
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import DEFAULT_MAX_CHUNK_SIZE
from float_array.base.spec import Spec
from float_array.errors import ShapeError
from float_array.sources.base import Source, owned, wait_resolved
from float_array.sources.donation import reclaim
from float_array.sources.foreign.convert import accept_result
from float_array.sources.materialize import values_of
from float_array.sources.pending import Pending
from float_array.workers.containers import with_private_arrays
from float_array.workers.submit import submit

T = TypeVar("T")
Flags: TypeAlias = bool | Sequence[bool] | None  # the argument `allow_inplace`

# NumPy stores its error state in a context variable. Entering a copy of this prepared context takes
# a tenth of the time that np.errstate takes.
_NO_WARNINGS = Context()
_NO_WARNINGS.run(np.seterr, all="ignore")


def without_warnings(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `fn` with NumPy's floating-point warnings turned off.

    Kernels always run this way. Otherwise a warning about infinity or NaN would depend on which
    thread happened to run the op.
    """
    return _NO_WARNINGS.copy().run(fn, *args, **kwargs)


# Every reader computes a lazy result again. So a loop that feeds its result back would take
# quadratic time, and a stack of residual layers exponential time. When a lazy expression reaches
# this depth, its result is materialized if it fits in memory.
_TOO_DEEP = 1000
MATMUL_DEPTH = 500  # how much one matrix product adds to that depth


def is_chunked(source: Source) -> bool:
    """Return whether `source` is chunked, or has already resolved to a chunked source."""
    form = source.form
    return form == "chunked" or (form == "pending" and source.resolve_nowait().form == "chunked")


def must_materialize(inputs: Sequence[Source], shape: Shape) -> bool:
    """Return whether an op must compute its result, of `shape`, and not leave it lazy.

    That is so if an input is a very long chain of lazy operations, which every read would repeat,
    and the result is small enough for memory.
    """
    return prod(shape) <= DEFAULT_MAX_CHUNK_SIZE and any(x.hints.depth >= _TOO_DEEP for x in inputs)


class OpPlan(NamedTuple):
    """The kernel and the result specs that an op has chosen for given input shapes and dtypes."""

    name: str
    results: tuple[Spec, ...]
    single: bool  # the op returns one array and not a tuple
    small: bool  # cheap enough to run on the calling thread
    kernel: Callable[..., Any]  # takes only the arrays, because the attributes are already bound
    takes_out: bool  # the kernel can write its result into a donated input
    trusted: bool = False  # the kernel never modifies or keeps an input, and needs no checks
    reads_sources: bool = False  # the kernel takes a chunked input as a Source, not as an ndarray
    may_block: bool = False  # the kernel is a user's, so it must not occupy the library's pool


def try_run_inline(plan: OpPlan, arrays: Sequence[BaseFloatArray]) -> BaseFloatArray | None:
    """Run a small op on the calling thread, or return None if it needs the general path.

    This fast path takes inputs that are in memory and have no gradient. They are read immediately,
    so they need no snapshot.
    """
    values = []
    for array in arrays:
        source = array._fa_source
        if source.cached is None or source.form == "chunked" or array._fa_node is not None:
            return None
        values.append(source.cached)
    if recordings or not plan.single:
        return None
    try:
        return wrap(owned(np.asarray(_NO_WARNINGS.copy().run(plan.kernel, *values))))
    except Exception:
        return None  # the general path will fail too, and passes the error on to the readers


def start_op(plan: OpPlan, inputs: list[Source], reusable: list[int]) -> list[Source]:
    """Run an op now or schedule it in the background, and return the sources of its results.

    `reusable` lists the positions of the inputs whose memory the kernel may overwrite.
    """
    cell: Cell[Any]
    pending = join([source.pending for source in inputs])
    # A pool thread is in the background already, so it gains nothing by using another thread.
    inline = pending is None and (plan.small or pool.is_worker())
    if inline and all(source.peek() is not None for source in inputs):
        try:
            results = _compute(plan, inputs, reusable)
        except Exception as error:  # readers get it, just as if the inputs had been pending
            cell = Cell()
            inputs.clear()
            cell.fail(error)
            add_promise(cell)  # so that a TaskGroup raises the error if nobody reads it
        else:
            return [results] if plan.single else results
    else:
        cell = start_in_group(_OpJob(plan, inputs, reusable), pending)
    return [
        Pending(cell if plan.single else cell.then(itemgetter(i)), spec.shape, spec.dtype)
        for i, spec in enumerate(plan.results)
    ]


class _OpJob(Job[Any]):
    """A background job that runs an op's kernel once all of the op's inputs are ready."""

    def __init__(self, plan: OpPlan, inputs: list[Source], reusable: list[int]) -> None:
        super().__init__(_compute, (plan, inputs, reusable, self))
        self.repeat_after_fork()
        self._is_cheap = plan.small and plan.trusted
        if plan.may_block:
            self._pool = user_pool

    def _start_from_callback(self) -> None:
        # A chain of small ops stays on one pool thread, but must never delay a user's thread.
        if self._is_cheap and pool.is_worker() and self._in_memory():
            self._run()
        else:
            self.start()

    def _in_memory(self) -> bool:
        sources = [x for _, (_, inputs, *_) in self._call[:] for x in inputs]  # empty if cancelled
        return all(x.resolve_nowait().cached is not None for x in sources)


def _compute(
    plan: OpPlan, inputs: list[Source], reusable: list[int], job: Job[Any] | None = None
) -> Any:
    """Run an op's kernel on ready inputs, and return the result's source or a list of sources.

    `reusable` lists the positions of the inputs whose memory the kernel may overwrite. `job` is the
    background job that makes this call, if any. The list `inputs` is emptied, so that it does not
    keep their memory alive.
    """
    kernel = plan.kernel
    for i in reusable:
        if (out := reclaim(inputs, i)) is not None:
            inputs[i] = owned(out)
            kernel = partial(kernel, out=out)
            del out
            break
    if job is not None:
        job.on_fork(None if kernel is not plan.kernel else (_compute, (plan, inputs[:], [])))
    values: list[Any] = [
        x.resolve_nowait() if plan.reads_sources and is_chunked(x) else values_of(x) for x in inputs
    ]
    if not plan.trusted:
        values = [x.view() for x in values]  # new views, since a kernel could assign to `shape`
    inputs.clear()  # the caller still has the list, whose references would prevent reuse
    if recordings:
        kernel = partial(timed, plan.name, "op", kernel)
    if not plan.trusted:
        holder = [without_warnings(kernel, *values)]
        del kernel, values  # their references to the `out` buffer would force a copy of the result
        return _check_results(plan, with_private_arrays(holder))
    result = without_warnings(kernel, *values)
    return owned(np.asarray(result)) if plan.single else [owned(np.asarray(x)) for x in result]


def _check_results(plan: OpPlan, result: Any) -> Any:
    """Return a kernel's results as sources, after checking their number, shapes and dtypes.

    They must match what the op's `infer` function declared, which `plan` records.
    """

    def check(spec: Spec, values: Any) -> Source:
        return wait_resolved(accept_result(spec, f"{plan.name}() returned", "its infer()", values))

    if plan.single:
        return check(plan.results[0], result)
    if not isinstance(result, tuple | list) or len(result) != len(plan.results):
        raise ShapeError(
            f"The infer() of {plan.name} promised a tuple of {len(plan.results)} results, "
            "but its kernel returned something else."
        )
    return list(map(check, plan.results, result))


class _NamedKernel:
    """A picklable kernel that has its op's name, which `submit` shows in errors and traces."""

    def __init__(self, name: str, kernel: Callable[..., Any]) -> None:
        self.__name__, self._kernel = name, kernel

    def __call__(self, *values: NDArray) -> Any:
        return without_warnings(self._kernel, *values)


def start_on_executor(executor: Executor, plan: OpPlan, inputs: list[Source]) -> list[Source]:
    """Submit an op to a user's executor, and return the sources of its pending results."""
    returns: Any = plan.results[0] if plan.single else plan.results
    kernel = _NamedKernel(plan.name, plan.kernel)
    results = submit(kernel, *map(wrap, inputs), returns=returns, executor=executor)
    return [x._fa_source for x in ([results] if plan.single else results)]
