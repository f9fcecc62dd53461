"""`submit`, which runs a NumPy function in the background on threads, processes or a cluster."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar, overload

from float_array._runtime.cell import Cell, join
from float_array._runtime.futures import CellFuture
from float_array._runtime.jobs import ExecutorJob, UserJob
from float_array._runtime.tracing import recordings, timed
from float_array.arrays.deferred import DeferredFloatArray
from float_array.errors import DTypeError
from float_array.sources.base import Source
from float_array.weights.weight_map import WeightMap
from float_array.workers.arguments import Arguments, Invocation, call_with, name_of, read_arrays
from float_array.workers.containers import with_private_arrays
from float_array.workers.dask.executor import DaskExecutor, DaskJob
from float_array.workers.returns import Check, check_result, parse_returns, pending_results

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
    check = None if promised is None else partial(check_result, promised, name_of(fn))
    on_threads = executor is None or isinstance(executor, ThreadPoolExecutor)
    arguments = Arguments(args, kwargs, detach=not on_threads)
    inputs = join(arguments.pending) if arguments.pending else None
    cell: Cell[Any]
    call = (arguments.bind(fn), arguments.arrays, check)
    if executor is None:
        cell = UserJob(_run, call).after(inputs)
    elif isinstance(executor, DaskExecutor):
        cell = DaskJob(fn, arguments, promised, executor).after(inputs)
    elif _is_process_pool(executor):
        from float_array.workers.process.job import ProcessJob

        cell = ProcessJob(fn, arguments, check, executor).after(inputs)
    else:
        cell = ExecutorJob(_run, call, executor).after(inputs)
    if arguments.per_workers:
        cell.subscribe(partial(_keep_alive, arguments.per_workers))
    if promised is None:
        return CellFuture(cell)
    return pending_results(promised, cell, arguments.tracked)


def _keep_alive(per_workers: object, _: object) -> None:
    """Do nothing. As a callback, this keeps `per_worker` objects alive until their call is done."""


def _run(call: Invocation, arrays: list[Source], check: Check | None) -> Any:
    if recordings:
        call = call._replace(fn=partial(timed, name_of(call.fn), "submit", call.fn))
    box = [call_with(call, partial(read_arrays, arrays))]
    result = with_private_arrays(box)
    return result if check is None else check(result)


def _is_process_pool(executor: Executor) -> bool:
    """Return whether an executor is the standard or loky's process pool, without a slow import."""
    return any(kind.__name__ == "ProcessPoolExecutor" for kind in type(executor).__mro__)
