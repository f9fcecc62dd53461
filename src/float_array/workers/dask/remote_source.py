"""Sources that a Dask cluster holds, and how a task finds one."""

import sys
from collections.abc import Callable, Hashable
from math import prod
from operator import getitem
from typing import Any, NamedTuple

from float_array.base.dtypes import NDArray
from float_array.base.spec import Spec
from float_array.sources.base import BLOCK_SIZE, ReadHints, Source, WholeSource
from float_array.sources.materialize import values_of
from float_array.sources.view_ops import ViewOp, shape_proxy
from float_array.sources.views import apply_view
from float_array.workers.returns import Promised

Steps = list[tuple[Callable[[Any, Any], Any], Any]]


class Boxed:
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

    def follow(self, held: Boxed) -> Any:
        value = held.value
        for step, argument in self.steps:
            is_view = isinstance(value, Source)
            value = apply_view(value, step, argument) if is_view else step(value, argument)
        return value


class _Fetch:
    """The task that picks a part out of a result, so that only the part is sent."""

    __name__ = "fetch"

    def __init__(self, steps: Steps) -> None:
        self._reference = Reference(None, steps)

    def __call__(self, held: Boxed) -> Boxed:
        return Boxed(self._reference.follow(held))


class _Fetchable:
    """What is fetched in one go, and then kept: an array, or a whole map of them."""

    fetched: Any = None

    def __init__(self, future: Any, steps: Steps) -> None:
        self.future, self.steps = future, steps

    def fetch(self, further: Steps) -> Any:
        future, steps = self.future, self.steps + further
        if steps:
            future = future.client.submit(_Fetch(steps), future, pure=False)
        return future.result().value


class Remote(WholeSource):
    """A finished result on a worker. Reading it fetches it, once; reading a view, just the view."""

    _values: NDArray | None = None

    def __init__(self, part: _Fetchable, name: str | None, spec: Spec) -> None:
        super().__init__(spec.shape, spec.dtype)
        self._part, self._name = part, name
        self._views: Steps = []
        self.hints = ReadHints(max(BLOCK_SIZE, prod(self.shape)))

    @property
    def client(self) -> Any:
        return self._part.future.client

    def location(self) -> tuple[Any, Steps]:
        return self._part.future, self._part.steps + self._inside()

    def _inside(self) -> Steps:
        return [*([] if self._name is None else [(getitem, self._name)]), *self._views]

    def read_whole(self) -> NDArray:
        part = self._part
        if self._values is None:
            if part.fetched is None and self._views:
                self._values = values_of(part.fetch(self._inside()))
            else:
                if part.fetched is None:
                    part.fetched = part.fetch([])
                self._values = values_of(
                    Reference(None, self._inside()).follow(Boxed(part.fetched))
                )
        return self._values

    def view(self, step: ViewOp, argument: Any) -> Source:
        shape = step(shape_proxy(self.shape), argument).shape
        view = Remote(self._part, self._name, Spec(shape, self.dtype))
        view._views = [*self._views, (step, argument)]
        return view

    def pickles_by_reference(self) -> bool:
        return False


def remote_results(promised: Promised, future: Any, steps: Steps | None = None) -> Any:
    """Stand-ins for what `accept` gave on the worker, in the same form."""
    steps = steps or []
    if isinstance(promised, tuple):
        return [remote_results(p, future, [*steps, (getitem, i)]) for i, p in enumerate(promised)]
    part = _Fetchable(future, steps)
    if isinstance(promised, Spec):
        return Remote(part, None, promised)
    return {name: Remote(part, name, spec) for name, spec in promised.items()}
