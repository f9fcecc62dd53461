"""The arrays among a call's arguments: found, held as they are now, and put back as ndarrays."""

import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor, Future
from functools import cache, partial
from itertools import pairwise, repeat
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np

from float_array._runtime.cell import Cell, join
from float_array._runtime.futures import follow
from float_array.arrays.base import BaseFloatArray, asarray
from float_array.base.dtypes import NDArray, is_supported
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import copy_of, is_frozen
from float_array.sources.base import Source, owned
from float_array.sources.foreign.from_tensor import is_from
from float_array.sources.foreign.protocol import is_float_array
from float_array.sources.materialize import snapshot, values_of_all
from float_array.weights.weight_map import WeightMap
from float_array.workers.containers import (
    MAX_DEPTH,
    PLAIN,
    items_of,
    replaced,
    snapshot_of,
)
from float_array.workers.worker_cache import CacheKey, lower_flag, raise_flag, worker_cache

_MOST_GROUPS = 8

T = TypeVar("T")
Read = Callable[[list[int]], list[NDArray]]  # gives the arrays that have these numbers

_numbers = itertools.count()
_living: set[int] = set()


class Slot(int):
    """Stands for the array with this number."""


class Slots(dict[str, int]):
    """Stands for a weight map: the number of each name's array."""


class Nest(tuple[Any, list[tuple[Any, Any]]]):
    """Stands for a container with arrays in it: its shell, and what goes at each key."""


class Awaited:
    """Stands for the result of a future, with a snapshot of its arrays as it resolved."""

    def __init__(self, cell: Cell[Any]) -> None:
        self.cell = cell.then(lambda value: Arguments((value,), {}))

    def value(self) -> Any:
        held = self.cell.result()
        return call_with(
            held.of(_same), lambda numbers: values_of_all([held.arrays[n] for n in numbers])
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.value(),)


def _same(value: Any) -> Any:
    return value


class Invocation(NamedTuple):
    """A function, and stand-ins for its arguments."""

    fn: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    numbers: list[int]  # of their arrays, less those that only a `Built` among them needs


class Built(NamedTuple):
    """Stands for what a call gives, once in each process."""

    claim: CacheKey
    call: Invocation
    start: int  # the number of its first array
    stop: int


class PerWorker(Generic[T]):
    """What `per_worker` gives: pass it to `submit`."""

    def __init__(self, build: Callable[..., T], held: "Arguments") -> None:
        self._build, self._held = build, held
        held.pending = list(filter(None, [join(held.pending)]))
        # The workers of each process pool that have built it, and so need its arrays no more.
        self._builders = weakref.WeakKeyDictionary[Executor, set[int]]()
        self._key = (_process_name(os.getpid()), next(_numbers))
        _living.add(self._key[1])
        self._sign = raise_flag(self._key[1])
        weakref.finalize(self, _retire, self._key).atexit = False

    def __reduce__(self) -> NoReturn:
        raise DTypeError(
            "What per_worker() gives travels only as an argument of submit(), or in a list, "
            "tuple or dict there."
        )


@cache
def _process_name(pid: int) -> bytes:
    return os.urandom(16)


def _retire(key: tuple[bytes, int]) -> None:
    _living.discard(key[1])
    if key[0] == _process_name(os.getpid()):
        lower_flag(key[1])
    worker_cache.forget(key)


def per_worker(build: Callable[..., T], /, *args: Any, **kwargs: Any) -> PerWorker[T]:
    """An argument for `submit` that arrives as `build(*args, **kwargs)`, called once a process.

    The arguments travel as those of `submit` do, as snapshots. Threads share one
    result, and workers let go of it once this handle is gone. A build that fails gives its error
    to the calls that waited for it, and the next call tries again. Never waits.
    """
    if not callable(build):
        raise DTypeError(f"per_worker() takes a function first, not {type(build).__name__}.")
    return PerWorker(build, Arguments(args, kwargs, detach=True))


class Arguments:
    """The arguments of one call, with snapshots in place of their arrays."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], detach: bool = False) -> None:
        """With `detach`, torch tensors leave their graphs, as they must to be pickled."""
        self._detach = detach
        self.arrays: list[Source] = []
        self.pending: list[Cell[Any]] = []  # what those wait for
        self.tracked: list[BaseFloatArray] = []  # those that have a place in a gradient's graph
        self.handles: list[tuple[PerWorker[Any], Built]] = []  # they live as long as the call
        self._ends: list[int] = []  # how many arrays had been found by the end of each argument
        self._slots: dict[int, Slot] = {}
        self._depth = 0
        self._copies: dict[Hashable, Any] = {}
        self._records = 0  # that the search is inside
        self.args = list(map(self._argument, args))
        self.kwargs = kwargs and {name: self._argument(value) for name, value in kwargs.items()}
        del self._copies

    def of(self, fn: Callable[..., Any]) -> Invocation:
        return Invocation(fn, self.args, self.kwargs, [*self._slots.values()])

    def groups(self) -> list[slice]:
        """The arrays of each argument, to be stored apart: weights outlive a batch."""
        bounds = [*sorted({0, *self._ends})[:_MOST_GROUPS], len(self.arrays)]
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def _argument(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        held = self._slot(value) if isinstance(value, BaseFloatArray) else self._hold(value)
        self._ends.append(len(self.arrays))
        return held

    def _hold(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and is_supported(value.dtype):
            return self._slot(value)
        if isinstance(value, PerWorker):
            return self._built(value)
        if not self._records:  # an attribute keeps its type, since code expects its methods
            if isinstance(value, WeightMap):
                return Slots({name: int(self._slot(array)) for name, array in value.items()})
            if isinstance(value, Future) or is_from(value, "asyncio", "Future"):
                self.pending.append((awaited := Awaited(follow(value))).cell)
                return awaited
            if not isinstance(value, list | tuple | dict) and is_float_array(value):
                return self._slot(value)
        if (items := items_of(value)) is not None:
            return self._hold_container(value, items)
        return snapshot_of(value, self._copies, self._detach)

    def _built(self, handle: PerWorker[Any]) -> Built:
        inner, start = handle._held, len(self.arrays)
        self.arrays += inner.arrays
        self.pending += inner.pending
        self._ends += [start, *[start + end for end in inner._ends]]
        claim = CacheKey(*handle._key, frozenset(_living), handle._sign)
        built = Built(claim, inner.of(handle._build), start, len(self.arrays))
        self.handles.append((handle, built))
        return built

    def _slot(self, array: Any) -> Slot:
        slot = self._slots.get(id(array))
        if slot is None:
            slot = self._slots[id(array)] = Slot(len(self.arrays))
            if type(array) is np.ndarray and not is_frozen(array):  # a wrapper would be wasted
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
        return slot

    def _hold_container(self, value: Any, items: Iterable[tuple[Any, Any]]) -> Any:
        key = "held", id(value), bool(self._records)
        if key in self._copies:
            return self._copies[key][1]
        if self._depth >= MAX_DEPTH:
            if self._records:  # a long chain of a user's objects
                return value
            raise ShapeError(
                f"An argument is nested more than {MAX_DEPTH} deep. "
                "Put it inside an object of your own, which submit() does not search."
            )
        self._copies[key] = value, value  # for as long as it might contain itself
        is_record = not isinstance(value, list | tuple | dict)
        self._depth, self._records = self._depth + 1, self._records + is_record
        pairs = [(at, x, self._hold(x)) for at, x in items if type(x) not in PLAIN]
        self._depth, self._records = self._depth - 1, self._records - is_record
        found = [(at, new) for at, x, new in pairs if new is not x or isinstance(x, BaseFloatArray)]
        if found:
            shell = replaced(value, [(at, None) for at, _ in found])
            self._copies[key] = value, Nest((shell, found))
        return self._copies[key][1]


def _fill(held: Any, values: dict[int, NDArray], read: Read) -> Any:
    """An argument as the function sees it."""
    kind = type(held)
    if kind is Slot:
        return values[held]
    if kind is Slots:
        return {name: values[number] for name, number in held.items()}
    if kind is Built:
        build = partial(call_with, held.call, lambda own: read([held.start + n for n in own]))
        return worker_cache.get(held.claim, build)
    if kind is Awaited:
        return held.value()
    if kind is Nest:
        if (at := -id(held)) not in values:  # once, however many ways lead to it
            items = [(key, _fill(item, values, read)) for key, item in held[1]]
            values[at] = replaced(held[0], items)
        return values[at]
    return held


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", None) or getattr(getattr(fn, "func", fn), "__name__", "fn")


def call_with(call: Invocation, read: Read) -> Any:
    fn, args, kwargs, numbers = call
    values = dict(zip(numbers, read(numbers), strict=True)) if numbers else {}
    named = kwargs and {name: _fill(held, values, read) for name, held in kwargs.items()}
    return fn(*map(_fill, args, repeat(values), repeat(read)), **named)
