"""`submit`, which runs a NumPy function in the background on threads, processes or a cluster."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol, TypeVar, overload

from float_array._runtime.cell import join
from float_array._runtime.futures import CellFuture
from float_array._runtime.jobs import ExecutorJob, Job, ThreadPoolJob, UserJob
from float_array._runtime.task_group import in_group, start_in_group
from float_array._runtime.tracing import recordings, timed
from float_array.arrays.deferred import DeferredFloatArray
from float_array.errors import DTypeError
from float_array.sources.base import Source
from float_array.weights.weight_map import WeightMap
from float_array.workers.arguments import (
    Arguments,
    Invocation,
    call_with,
    name_of,
    read_arrays,
    ready_values,
)
from float_array.workers.dask.executor import DaskExecutor, DaskJob
from float_array.workers.returns import (
    ResultSpec,
    check_result,
    parse_returns,
    pending_results,
    take_result,
)

T = TypeVar("T")


class Shaped(Protocol):
    """Any object with a `shape` and a `dtype`, such as a Spec or an array of any library."""

    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> Any: ...


@overload
def submit(
    fn: Callable[..., T],
    /,
    *args: Any,
    returns: None = None,
    executor: Executor | None = None,
    **kwargs: Any,
) -> CellFuture[T]: ...
@overload
def submit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    returns: Mapping[str, Any],
    executor: Executor | None = None,
    **kwargs: Any,
) -> WeightMap: ...
@overload
def submit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    returns: tuple[Shaped, Shaped],
    executor: Executor | None = None,
    **kwargs: Any,
) -> tuple[DeferredFloatArray, DeferredFloatArray]: ...
@overload
def submit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    returns: tuple[Shaped, ...] | list[Any],
    executor: Executor | None = None,
    **kwargs: Any,
) -> tuple[DeferredFloatArray, ...]: ...
@overload
def submit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    returns: tuple[Any, ...],
    executor: Executor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]: ...
@overload
def submit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    returns: Shaped,
    executor: Executor | None = None,
    **kwargs: Any,
) -> DeferredFloatArray: ...
def submit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    returns: Any = None,
    executor: Executor | None = None,
    **kwargs: Any,
) -> Any:
    """Run `fn(*args, **kwargs)` asynchronously, as soon as its array arguments are ready.

    This function does not block. It takes a snapshot of the arguments, so you may overwrite your
    buffers as soon as it returns: frozen arrays are not copied, and all other arrays and buffers
    are. It searches for them inside lists, tuples, dicts and other mappings, dataclasses,
    namespaces and deques.

    If `fn` returns a new array, that array becomes the result without a copy. If other code can
    still reach the returned array, it is copied. On a process pool, large arguments and results are
    passed through shared memory. An error from `fn`, or from a pending argument, is raised whenever
    the result is read.

    Args:
        fn: The function to run.
        *args: The positional arguments of `fn`. It receives ndarrays and FloatArrays as read-only
            ndarrays, weight maps as dicts of read-only ndarrays, and futures as their results, also
            inside lists, tuples and dicts. Other arrays and buffers keep their types.
        returns: The shape and dtype of the result, as a Spec or as an array to match. For several
            results, pass a tuple or a mapping of those. A result that does not match fails with
            ShapeError or DTypeError.
        executor: A thread pool, a process pool, a DaskExecutor or any other
            `concurrent.futures.Executor`. The default is the library's thread pool.
        **kwargs: The keyword arguments of `fn`, which are treated like `args`.

    Returns:
        A pending result in the form of `returns`: a DeferredFloatArray, a tuple, or a WeightMap.
        Without `returns`, a Future that can also be awaited.

    Raises:
        DTypeError: If `fn` is not callable.
        ShapeError: If `returns` is a bare shape instead of a Spec, or an argument is nested more
            than 100 levels deep.
    """
    if not callable(fn):
        raise DTypeError(f"submit() takes a function first, not {type(fn).__name__}.")
    promised = None if returns is None else parse_returns(returns)
    on_threads = executor is None or isinstance(executor, ThreadPoolExecutor)
    if on_threads and (values := ready_values(args, kwargs)) is not None:
        job = _new_job(_call_ready, (fn, *values, promised), executor)
        start_in_group(job, None)
        return CellFuture(job) if promised is None else pending_results(promised, job)
    arguments = Arguments(args, kwargs, detach=not on_threads)
    if isinstance(executor, DaskExecutor):
        job = DaskJob(fn, arguments, promised, executor)
    elif executor is not None and _is_process_pool(executor):
        from float_array.workers.process.job import ProcessJob

        check = None if promised is None else partial(check_result, promised, name_of(fn))
        job = ProcessJob(fn, arguments, check, executor)
    else:
        job = _new_job(_call_captured, (arguments.bind(fn), arguments.arrays, promised), executor)
    start_in_group(job, join(arguments.pending) if arguments.pending else None)
    if arguments.per_workers:
        job.subscribe(partial(_keep_alive, arguments.per_workers))
    if promised is None:
        return CellFuture(job)
    return pending_results(promised, job, arguments.tracked)


def _new_job(run: Callable[..., Any], args: tuple[Any, ...], executor: Executor | None) -> Job[Any]:
    if executor is None:
        return UserJob(run, args)
    if in_group() and isinstance(
        executor, ThreadPoolExecutor
    ):  # so that the calls of `run` join the group too
        run, args = copy_context().run, (run, *args)
    if type(executor) is ThreadPoolExecutor:  # a subclass may use what its calls return or raise
        return ThreadPoolJob(run, args, executor)
    return ExecutorJob(run, args, executor)


def _keep_alive(per_workers: object, _: object) -> None:
    """Do nothing. As a callback, this keeps `per_worker` objects alive until their call is done."""


def _call_ready(
    fn: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], promised: ResultSpec | None
) -> Any:
    """Call a submitted function with the values from `ready_values`, and check its result."""
    return take_result([(_traced(fn) if recordings else fn)(*args, **kwargs)], fn, promised)


def _call_captured(call: Invocation, arrays: list[Source], promised: ResultSpec | None) -> Any:
    """Call a submitted function whose arguments have placeholders, and check its result."""
    traced = call._replace(fn=_traced(call.fn)) if recordings else call
    return take_result([call_with(traced, partial(read_arrays, arrays))], call.fn, promised)


def _traced(fn: Callable[..., Any]) -> Callable[..., Any]:
    return partial(timed, name_of(fn), "submit", fn)


def _is_process_pool(executor: Executor) -> bool:
    """Return whether an executor is the standard or loky's process pool, without a slow import."""
    return any(kind.__name__ == "ProcessPoolExecutor" for kind in type(executor).__mro__)
