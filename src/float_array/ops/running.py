"""One call of an op: join its inputs, run its kernel once, and split its results."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array._runtime.pool import pool
from float_array._runtime.tasks import Job
from float_array._runtime.tracing import recordings, timed
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.deferred import accept_result, deferred
from float_array.arrays.donated import give_up, reclaim
from float_array.arrays.owned import own
from float_array.arrays.resident import ArrayView
from float_array.arrays.spec import Spec
from float_array.chunks.array import source_of
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import NDArray
from float_array.ops.graph import Call
from float_array.ops.lazy import is_chunked
from float_array.ops.quiet import QUIET, quietly
from float_array.workers.submit import submit

if TYPE_CHECKING:
    from float_array.ops.op import Op

Flags: TypeAlias = bool | Sequence[bool] | None


class Plan(NamedTuple):
    """What an op does with inputs of certain shapes and dtypes."""

    name: str
    kernel: Callable[..., Any]  # of the arrays alone
    results: tuple[Spec, ...]
    single: bool  # the result is not in a tuple
    small: bool
    ours: bool  # the kernel writes to no input, keeps none, and gives what was promised
    takes_out: bool


def run(
    op: "Op",
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    allow_inplace: Flags = None,
    executor: Executor | None = None,
) -> Any:
    arrays = op._arrays(inputs)
    plan = op._plan(arrays, attributes)
    if plan.small and plan.ours and allow_inplace is None and executor is None:
        ready = _at_once(plan, arrays)
        if ready is not None:
            return ready
    if executor is not None and not hasattr(executor, "submit"):
        raise DTypeError(f"executor= takes a concurrent.futures.Executor, not {executor!r}.")
    given = () if allow_inplace is None else _flagged(allow_inplace, plan.name, len(arrays))
    held = [array.snapshot() for array in arrays]
    call = Call.of(op, arrays, held, attributes)
    spare = []
    for i in given:
        give_up(arrays[i], plan.name)
        result = plan.results[0]
        fits = (result.shape, result.dtype) == (held[i].shape, held[i].dtype)
        if fits and plan.takes_out and plan.single:
            spare.append(i)

    if executor is not None:
        results = _submit(plan, held, executor)
    elif any(map(is_chunked, held)) and (lazy := op._lazy(plan, held)):
        results = lazy
    else:
        results = _start(plan, held, spare, plan.ours and op._streams)
    if call is not None:
        call.gave(results)
    return results[0] if plan.single else tuple(results)


def _at_once(plan: Plan, arrays: list[BaseFloatArray]) -> BaseFloatArray | None:
    """The short way, for plain inputs in memory: they are read now, so they need no snapshot."""
    values = []
    for array in arrays:
        if not isinstance(array, ArrayView) or array._node is not None:
            return None
        values.append(array._raw)
    if recordings or not plan.single:
        return None
    try:
        return own(np.asarray(QUIET.copy().run(plan.kernel, *values)))
    except Exception:
        return None  # it will fail again on the long way, which knows how to tell the readers


def _flagged(flags: Any, name: str, count: int) -> list[int]:
    if isinstance(flags, bool):
        flags = [flags] * count
    elif not hasattr(flags, "__len__") or not all(type(f) in (bool, np.bool_) for f in flags):
        raise DTypeError(f"allow_inplace takes True or False for each input, not {flags!r}.")
    if len(flags) != count:
        raise ShapeError(f"{name}() got {count} inputs, but {len(flags)} flags in allow_inplace.")
    return [i for i, flag in enumerate(flags) if flag]


def _start(
    plan: Plan, held: list[BaseFloatArray], spare: list[int], streams: bool
) -> list[BaseFloatArray]:
    cell: Cell[Any]
    inputs = join([array._pending() for array in held])
    # One of our own workers is in the background already, so it has nothing to gain from a hop.
    here = inputs is None and (plan.small or pool.is_worker())
    if here and all(array._resident() is not None for array in held):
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
    pending: list[BaseFloatArray] = []
    for i, spec in enumerate(plan.results):
        result = deferred(cell if plan.single else cell.then(itemgetter(i)), spec.shape, spec.dtype)
        result._ticket = object()
        pending.append(result)
    return pending


class _OpJob(Job[Any]):
    def __init__(
        self, plan: Plan, held: list[BaseFloatArray], spare: list[int], streams: bool
    ) -> None:
        super().__init__(_compute, (plan, held, spare, streams))
        self._quick = plan.small and plan.ours

    def _start_from_callback(self) -> None:
        # A chain of small ops stays on one worker, but never holds up a thread of the user's.
        if self._quick and pool.is_worker() and self._in_memory():
            self._run()
        else:
            self.start()

    def _in_memory(self) -> bool:
        inputs = [x for _, (_, held, *_) in self._call[:] for x in held]  # none, if cancelled
        return all(isinstance(x._concrete(), ArrayView) for x in inputs)


def _compute(plan: Plan, held: list[BaseFloatArray], spare: list[int], streams: bool) -> Any:
    """The result, or the list of them, from inputs that have arrived. Empties `held`."""
    kernel = plan.kernel
    for i in spare:
        out = reclaim(held[i])
        if out is not None:
            held[i] = own(out)
            kernel = partial(kernel, out=out)
            break
    values: list[Any] = [source_of(x) if streams and is_chunked(x) else x._read() for x in held]
    if not plan.ours:
        values = [x.view() for x in values]  # its own, since an ndarray's shape can be assigned to
    held.clear()  # the caller may still refer to the list, which must not count as a reader
    if recordings:
        kernel = partial(timed, plan.name, "op", kernel)
    result = quietly(kernel, *values)
    if plan.ours:
        return own(np.asarray(result)) if plan.single else [own(np.asarray(x)) for x in result]
    return _accept(plan, result)


def _accept(plan: Plan, result: Any) -> Any:
    def one(spec: Spec, values: Any) -> BaseFloatArray:
        return accept_result(spec, f"{plan.name}() returned", "its infer()", values)._concrete()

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


def _submit(plan: Plan, held: list[BaseFloatArray], executor: Executor) -> list[BaseFloatArray]:
    returns = plan.results[0] if plan.single else plan.results
    results = submit(_Shipped(plan.name, plan.kernel), *held, returns=returns, executor=executor)
    return [results] if plan.single else list(results)
