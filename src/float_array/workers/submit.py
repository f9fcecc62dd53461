"""Run a NumPy function in the background."""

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
from float_array.sources.materialize import values_of_all
from float_array.weights.weight_map import WeightMap
from float_array.workers.arguments import Arguments, Invocation, call_with, name_of
from float_array.workers.containers import with_private_arrays
from float_array.workers.dask.executor import DaskExecutor, DaskJob
from float_array.workers.returns import accept, pending_results, promised_by

T = TypeVar("T")
Check = Callable[[Any], Any]


class Shaped(Protocol):
    """A Spec, or an array of any library."""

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
    """Run `fn(*args, **kwargs)` once its array arguments are ready. Never waits.

    Ndarrays and FloatArrays among the arguments, inside lists, tuples and dicts too, reach `fn` as
    read-only ndarrays, weight maps as dicts of them, and futures as their results. Other arrays and
    buffers keep their types. All that are not frozen are copied now, in dataclasses, namespaces,
    deques and other mappings too.

    `returns` is a Spec, an array to be like, or a tuple or mapping of those; the result is a
    DeferredFloatArray, a tuple or a WeightMap to match. Without it, the result is an awaitable
    Future. A fresh array that `fn` returns is taken over with no copy, and one that anything else
    can still reach is copied. An error of `fn`, or of an argument, reaches each reader.
    """
    if not callable(fn):
        raise DTypeError(f"submit() takes a function first, not {type(fn).__name__}.")
    promised = None if returns is None else promised_by(returns)
    check = None if promised is None else partial(accept, promised, name_of(fn))
    held = Arguments(
        args, kwargs, not (executor is None or isinstance(executor, ThreadPoolExecutor))
    )
    inputs = join(held.pending) if held.pending else None
    cell: Cell[Any]
    call = (held.of(fn), held.arrays, check)
    if executor is None:
        cell = UserJob(run, call).after(inputs)
    elif isinstance(executor, DaskExecutor):
        cell = DaskJob(fn, held, promised, executor).after(inputs)
    elif _is_process_pool(executor):
        from float_array.workers.process.job import ProcessJob

        cell = ProcessJob(fn, held, check, executor).after(inputs)
    else:
        cell = ExecutorJob(run, call, executor).after(inputs)
    if held.handles:
        cell.subscribe(partial(_keep, held.handles))
    return CellFuture(cell) if promised is None else pending_results(promised, cell, held.tracked)


def _keep(handles: object, _: object) -> None:
    """Takes the handles only to keep them until the call has ended."""


def run(call: Invocation, arrays: list[Source], check: Check | None) -> Any:
    if recordings:
        call = call._replace(fn=partial(timed, name_of(call.fn), "submit", call.fn))
    box = [call_with(call, lambda numbers: values_of_all([arrays[n] for n in numbers]))]
    result = with_private_arrays(box)
    return result if check is None else check(result)


def _is_process_pool(executor: Executor) -> bool:
    """The stock one or loky's. By name, since importing either is slow."""
    return any(kind.__name__ == "ProcessPoolExecutor" for kind in type(executor).__mro__)
