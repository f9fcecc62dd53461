"""Captures the arguments of a `submit` call, and rebuilds them where the function runs.

Each array in the arguments is replaced by a numbered placeholder, and is snapshotted unless it is
frozen. The arrays can then be waited for and sent separately from the rest of the call.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor, Future
from functools import partial
from itertools import pairwise, repeat
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array._runtime.futures import follow
from float_array.arrays.base import BaseFloatArray, SourceArray, asarray
from float_array.base.dtypes import NDArray, is_supported
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import copy_of, is_aligned_native, is_frozen
from float_array.sources.base import InMemory, Source, owned
from float_array.sources.foreign.from_tensor import is_from
from float_array.sources.foreign.protocol import is_float_array
from float_array.sources.materialize import snapshot, values_of_all
from float_array.sources.pending import Pending
from float_array.weights.weight_map import WeightMap
from float_array.workers.containers import MAX_DEPTH, PLAIN, items_of, snapshot_of, with_items
from float_array.workers.worker_cache import (
    CacheKey,
    live_numbers,
    new_key,
    retire_key,
    worker_cache,
)

_MAX_GROUPS = 8
_SMALL_BYTES = 4096  # `copy_of` aligns a larger copy to a cache line

T = TypeVar("T")
Read = Callable[[list[int]], list[NDArray]]  # returns the values of the arrays with these numbers


class ArrayRef(int):
    """A placeholder for an array argument of `submit`: its index in the call's list of arrays."""


class WeightMapRef(dict[str, int]):
    """A placeholder for a weight map passed to `submit`.

    It maps each tensor's name to its index in the call's list of arrays.
    """


class ContainerTemplate(tuple[Any, list[tuple[Any, Any]]]):
    """A placeholder for a list, dict or other container of arrays that was passed to `submit`.

    It is a pair: a copy of the container with None in place of the arrays, and the keys and
    placeholders of the items to put back.
    """


class FutureResult:
    """A placeholder for a future that was passed to `submit`. The function receives its result.

    The arrays in that result are snapshotted when the future resolves.

    Attributes:
        cell: Resolves when the future and all the arrays in its result are ready.
    """

    def __init__(self, cell: Cell[Any]) -> None:
        self.cell: Cell[Arguments] = Cell()
        captured = cell.then(lambda value: Arguments((value,), {}))
        self.cell.inputs = (captured,)
        captured.subscribe(self._wait_for_arrays)

    def _wait_for_arrays(self, captured: Cell["Arguments"]) -> None:
        def finish(done: Cell[Any]) -> object:
            return cell.fail(done.failure) if done.failure else cell.resolve(captured.value)

        cell, arrays = self.cell, None if captured.failure else join(captured.value.pending)
        cell.inputs = (arrays or captured,)
        cell.inputs[0].subscribe(finish)

    def value(self) -> Any:
        arguments = self.cell.result()
        return call_with(arguments.bind(_identity), partial(read_arrays, arguments.arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        return _identity, (self.value(),)


def _identity(value: Any) -> Any:
    return value


class Invocation(NamedTuple):
    """A submitted function and its arguments, in which numbered placeholders replace the arrays."""

    fn: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    numbers: list[int]  # the arrays in the arguments, except those of `per_worker` objects


class PerWorkerRef(NamedTuple):
    """A placeholder for an argument that each worker builds once (see `per_worker`).

    It holds the key under which workers cache the object, and the call that builds the object.
    """

    key: CacheKey
    alive: frozenset[int]  # the numbers of all `per_worker` objects that the caller has
    call: Invocation
    start: int  # the build function's arrays have the numbers from `start` up to `stop`
    stop: int


class PerWorker(Generic[T]):
    """An object that each worker process builds once and then reuses, as `per_worker` returns it.

    Pass it as an argument of `submit`, and the function receives the built object. It cannot be
    pickled in any other way.
    """

    def __init__(self, build: Callable[..., T], arguments: "Arguments") -> None:
        self._build, self._arguments = build, arguments
        arguments.pending = list(filter(None, [join(arguments.pending)]))
        # For each process pool, the workers that have built the object and so need no arrays.
        self._built_by = weakref.WeakKeyDictionary[Executor, set[int]]()
        self._key = new_key()
        weakref.finalize(self, retire_key, self._key).atexit = False

    def __reduce__(self) -> NoReturn:
        raise DTypeError(
            "The result of per_worker() cannot be pickled. Pass it as an argument of submit(), "
            "either directly or inside a list, tuple or dict."
        )


def per_worker(build: Callable[..., T], /, *args: Any, **kwargs: Any) -> PerWorker[T]:
    """Return an argument for `submit` that each worker process builds once and then reuses.

    Use it for an object that is expensive to create or to send, such as a model. The submitted
    function receives `build(*args, **kwargs)` in place of this argument. The threads of one process
    share one built object, and workers free theirs after you have dropped the returned PerWorker.
    If a build fails, the calls that waited for it fail with its error, and the next call builds
    again.

    This function does not block, and does not call `build`. It copies the arrays among the
    arguments that are not frozen.

    Args:
        build: The function or class that creates the object.
        *args: The positional arguments of `build`, which are passed in the same way as by `submit`.
        **kwargs: The keyword arguments of `build`.

    Returns:
        A PerWorker to pass to `submit`, either directly or inside a list, tuple or dict.

    Raises:
        DTypeError: If `build` is not callable.
    """
    if not callable(build):
        raise DTypeError(f"per_worker() takes a function first, not {type(build).__name__}.")
    return PerWorker(build, Arguments(args, kwargs, detach=True))


def ready_values(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]] | None:
    """Return the arguments as a function on another thread receives them, if that is quick.

    It is quick for numbers, text, small ndarrays and frozen arrays in memory. Such a call has
    nothing to wait for, to search or to read, so it needs no placeholders. For any other call, the
    result is None, and the caller uses `Arguments`.
    """
    values = [*args, *kwargs.values()] if kwargs else [*args]
    arrays: dict[int, NDArray] = {}  # an array that is passed twice is received as one ndarray
    for at, value in enumerate(values):
        if type(value) not in PLAIN:
            if (array := _ready_array(value)) is None:
                return None
            values[at] = arrays.setdefault(id(value), array)
    if kwargs:
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
    return values, kwargs


def _ready_array(value: Any) -> NDArray | None:
    """Return a read-only snapshot of a small ndarray or of a frozen array in memory, or None."""
    if type(value) is np.ndarray:
        if value.base is not None and is_frozen(value):
            return value.view() if is_supported(value.dtype) and is_aligned_native(value) else None
        if value.nbytes < _SMALL_BYTES and is_supported(dtype := value.dtype) and dtype.isnative:
            return np.ndarray(value.shape, dtype, value.tobytes())  # nothing can write to `bytes`
    elif isinstance(value, SourceArray) and value._fa_node is None:
        source = value._fa_source
        if type(source) is Pending:
            source = source.resolve_nowait()
        if type(source) is InMemory and source.frozen:
            return source.peek().view()
    return None


class Arguments:
    """The arguments of one call, captured so that later writes by the caller cannot change them.

    Attributes:
        args: The positional arguments, with placeholders for the arrays.
        kwargs: The keyword arguments, with placeholders for the arrays.
        arrays: A frozen source for each array that was found.
        pending: The cells that must resolve before the call can run.
        tracked: The arrays that are part of a graph of gradients.
        per_workers: The `per_worker` objects and their placeholders. The call keeps them alive.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], detach: bool = False) -> None:
        """Capture arguments. `detach` detaches torch tensors from autograd, as pickling needs."""
        self._detach = detach
        self.arrays: list[Source] = []
        self.pending: list[Cell[Any]] = []
        self.tracked: list[BaseFloatArray] = []
        self.per_workers: list[tuple[PerWorker[Any], PerWorkerRef]] = []
        self._group_ends: list[int] = []  # the length of `arrays` after each argument
        self._refs: dict[int, ArrayRef] = {}
        self._depth = 0
        self._copies: dict[Hashable, Any] = {}
        self._record_depth = 0  # how many dataclasses and similar objects enclose the current value
        self.args = list(map(self._capture_argument, args))
        self.kwargs = kwargs and {name: self._capture_argument(x) for name, x in kwargs.items()}
        del self._copies

    def bind(self, fn: Callable[..., Any]) -> Invocation:
        return Invocation(fn, self.args, self.kwargs, [*self._refs.values()])

    def groups(self) -> list[slice]:
        """Split the call's list of arrays by argument, and return a slice for each group.

        Each group is sent to workers separately, for example in a segment of its own. Weights live
        much longer than a batch, and a segment that held both would keep the batch alive.
        """
        bounds = [*sorted({0, *self._group_ends})[:_MAX_GROUPS], len(self.arrays)]
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def _capture_argument(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        is_array = isinstance(value, BaseFloatArray)
        captured = self._capture_array(value) if is_array else self._capture(value)
        self._group_ends.append(len(self.arrays))
        return captured

    def _capture(self, value: Any) -> Any:
        """Return what to store for an argument of `submit`, so that later writes cannot change it.

        That is a placeholder, a copy, or the value itself if it needs neither.
        """
        if type(value) in (np.ndarray, np.memmap) and is_supported(value.dtype):
            return self._capture_array(value)
        if isinstance(value, PerWorker):
            return self._capture_per_worker(value)
        if not self._record_depth:  # inside a record, code expects an attribute to keep its type
            if isinstance(value, WeightMap):
                return WeightMapRef({k: int(self._capture_array(x)) for k, x in value.items()})
            if isinstance(value, Future) or is_from(value, "asyncio", "Future"):
                self.pending.append((result := FutureResult(follow(value))).cell)
                return result
            if not isinstance(value, list | tuple | dict) and (
                is_float_array(value) or hasattr(type(value), "__float_array__")
            ):
                return self._capture_array(value)
        if (items := items_of(value)) is not None:
            return self._capture_container(value, items)
        return snapshot_of(value, self._copies, self._detach)

    def _capture_per_worker(self, per_worker: PerWorker[Any]) -> PerWorkerRef:
        inner, start = per_worker._arguments, len(self.arrays)
        self.arrays += inner.arrays
        self.pending += inner.pending
        self._group_ends += [start, *[start + end for end in inner._group_ends]]
        build = inner.bind(per_worker._build)
        ref = PerWorkerRef(per_worker._key, frozenset(live_numbers), build, start, len(self.arrays))
        self.per_workers.append((per_worker, ref))
        return ref

    def _capture_array(self, array: Any) -> ArrayRef:
        ref = self._refs.get(id(array))
        if ref is None:
            ref = self._refs[id(array)] = ArrayRef(len(self.arrays))
            if type(array) is np.ndarray and not is_frozen(array):  # faster than asarray()
                self.arrays.append(owned(copy_of(array)))
            else:
                array = array if isinstance(array, BaseFloatArray) else asarray(array)
                if not (source := array._fa_source).frozen:
                    source = snapshot(source)
                self.arrays.append(source)
                if source.pending is not None:
                    self.pending.append(source.pending)
                if array._fa_node is not None:
                    self.tracked.append(array)
        return ref

    def _capture_container(self, value: Any, items: Iterable[tuple[Any, Any]]) -> Any:
        key = "captured", id(value), bool(self._record_depth)
        if key in self._copies:
            return self._copies[key][1]
        if self._depth >= MAX_DEPTH:
            if self._record_depth:  # a long chain of the user's objects is passed on as it is
                return value
            raise ShapeError(
                f"An argument is nested more than {MAX_DEPTH} deep. "
                "Put it inside an object of your own, which submit() does not search."
            )
        self._copies[key] = value, value  # ends the recursion if it contains itself
        is_record = not isinstance(value, list | tuple | dict)
        self._depth, self._record_depth = self._depth + 1, self._record_depth + is_record
        pairs = [(at, x, self._capture(x)) for at, x in items if type(x) not in PLAIN]
        self._depth, self._record_depth = self._depth - 1, self._record_depth - is_record
        found = [(at, new) for at, x, new in pairs if new is not x or isinstance(x, BaseFloatArray)]
        if found:
            template = with_items(value, [(at, None) for at, _ in found])
            self._copies[key] = value, ContainerTemplate((template, found))
        return self._copies[key][1]


def _rebuild(captured: Any, values: dict[int, NDArray], read: Read) -> Any:
    """Turn a stored argument of `submit` into the value that the submitted function receives.

    Placeholders are replaced with ndarrays, results of futures, and `per_worker` objects.
    """
    kind = type(captured)
    if kind is ArrayRef:
        return values[captured]
    if kind is WeightMapRef:
        return {name: values[number] for name, number in captured.items()}
    if kind is PerWorkerRef:
        build = partial(call_with, captured.call, lambda ns: read([captured.start + n for n in ns]))
        return worker_cache.get(captured.key, captured.alive, build)
    if kind is FutureResult:
        return captured.value()
    if kind is ContainerTemplate:
        if (at := -id(captured)) not in values:  # rebuild a container once, even if it occurs twice
            items = [(key, _rebuild(item, values, read)) for key, item in captured[1]]
            values[at] = with_items(captured[0], items)
        return values[at]
    return captured


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", None) or getattr(getattr(fn, "func", fn), "__name__", "fn")


def read_arrays(arrays: list[Source], numbers: list[int]) -> list[NDArray]:
    return values_of_all([arrays[n] for n in numbers])


def call_with(call: Invocation, read: Read) -> Any:
    """Call a submitted function, with ndarrays in place of the placeholders in its arguments.

    `read` takes the numbers of the placeholders, and returns their ndarrays.
    """
    fn, args, kwargs, numbers = call
    values = dict(zip(numbers, read(numbers), strict=True)) if numbers else {}
    named = kwargs and {name: _rebuild(captured, values, read) for name, captured in kwargs.items()}
    return fn(*map(_rebuild, args, repeat(values), repeat(read)), **named)
