"""Arrays that a Dask cluster holds, and how a task finds one."""

import sys
from collections.abc import Callable, Hashable
from operator import getitem
from typing import Any, NamedTuple

from float_array.arrays.base import BaseFloatArray, Handle
from float_array.arrays.spec import Spec
from float_array.arrays.views import Step, outline
from float_array.kernels.dtypes import NDArray
from float_array.workers.results import Promised

Steps = list[tuple[Callable[[Any, Any], Any], Any]]


class Held:
    """A task's result. Dask does not look inside it, but learns its size."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __sizeof__(self) -> int:
        total, stack = 0, [self.value]
        for _ in range(1_000_000):  # an estimate, which must end even if the value contains itself
            if not stack:
                break
            value = stack.pop()
            if type(value) in (dict, list, tuple):
                stack += value.values() if isinstance(value, dict) else value
            else:
                nbytes = getattr(value, "nbytes", None)
                total += nbytes if isinstance(nbytes, int) else sys.getsizeof(value)
        return total


class Reference(NamedTuple):
    """A part of the result of the task with this key."""

    key: Hashable
    steps: Steps

    def follow(self, held: Held) -> Any:
        value = held.value
        for step, argument in self.steps:
            is_array = isinstance(value, BaseFloatArray)
            value = value._view(step, argument) if is_array else step(value, argument)
        return value


class _Fetch:
    """The task that picks a part out of a result, so that only the part is sent."""

    __name__ = "fetch"

    def __init__(self, steps: Steps) -> None:
        self._reference = Reference(None, steps)

    def __call__(self, held: Held) -> Held:
        return Held(self._reference.follow(held))


class _Part:
    """What is fetched in one go, and then kept: an array, or a whole map of them."""

    fetched: Any = None

    def __init__(self, future: Any, steps: Steps) -> None:
        self.future, self.steps = future, steps

    def fetch(self, further: Steps) -> Any:
        future, steps = self.future, self.steps + further
        if steps:
            future = future.client.submit(_Fetch(steps), future, pure=False)
        return future.result().value


class RemoteArray(Handle):
    """A finished result on a worker. Reading it fetches it, once; reading a view, just the view."""

    def __init__(self, part: _Part, name: str | None, spec: Spec) -> None:
        self._part, self._name = part, name
        self._shape, self._dtype = spec.shape, spec.dtype
        self._views: Steps = []
        self._fetched: list[BaseFloatArray] = []  # shared with its aliases

    @property
    def frozen(self) -> bool:
        return True

    @property
    def client(self) -> Any:
        return self._part.future.client

    def location(self) -> tuple[Any, Steps]:
        return self._part.future, self._part.steps + self._inside()

    def _inside(self) -> Steps:
        return [*([] if self._name is None else [(getitem, self._name)]), *self._views]

    def _read(self) -> NDArray:
        part = self._part
        if not self._fetched:
            if part.fetched is None and self._views:
                self._fetched.append(part.fetch(self._inside()))
            else:
                if part.fetched is None:
                    part.fetched = part.fetch([])
                self._fetched.append(Reference(None, self._inside()).follow(Held(part.fetched)))
        return self._fetched[0]._read()

    def _view(self, step: Step, argument: Any) -> BaseFloatArray:
        shape = step(outline(self._shape), argument).shape
        view = RemoteArray(self._part, self._name, Spec(shape, self._dtype))
        view._views = [*self._views, (step, argument)]
        return view


def remote_results(promised: Promised, future: Any, steps: Steps | None = None) -> Any:
    """Stand-ins for what `accept` gave on the worker, in the same form."""
    steps = steps or []
    if isinstance(promised, tuple):
        return [remote_results(p, future, [*steps, (getitem, i)]) for i, p in enumerate(promised)]
    part = _Part(future, steps)
    if isinstance(promised, Spec):
        return RemoteArray(part, None, promised)
    return {name: RemoteArray(part, name, spec) for name, spec in promised.items()}
