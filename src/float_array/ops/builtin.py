"""Our own ops, whose plans are kept from call to call."""

from collections.abc import Sequence
from typing import Any

from float_array._runtime.text import listed
from float_array.arrays.base import BaseFloatArray
from float_array.errors import DTypeError
from float_array.ops.op import F, Function, Op
from float_array.ops.running import OpPlan

_MOST_PLANS = 1024


class Builtin(Op):
    """An op of ours. Its `infer` is pure and its attributes are plain, so plans can be kept."""

    _attributes: tuple[str, ...] = ()

    def __init__(
        self, name: str, forward: Function, infer: Function, backward: Function | None, arity: int
    ) -> None:
        self._plans: dict[tuple[Any, ...], OpPlan] = {}
        self._arity = arity
        super().__init__(name, forward, infer, backward)

    def register(self, kernel: F, dtypes: Any = None, when: Function | None = None) -> F:
        super().register(kernel, dtypes, when)
        self._plans = {}
        return kernel

    def _arrays(self, inputs: Sequence[Any]) -> Sequence[BaseFloatArray]:
        if len(inputs) != self._arity:
            count = f"{self._arity} input{'s' * (self._arity != 1)}"
            raise DTypeError(f"{self.name}() takes {count}, not {len(inputs)}.")
        for x in inputs:
            if not isinstance(x, BaseFloatArray):
                return super()._arrays(inputs)
        return inputs

    def _plan(self, arrays: Sequence[BaseFloatArray], attributes: dict[str, Any]) -> OpPlan:
        plans = self._plans
        key: tuple[Any, ...] = tuple(attributes.items()) if attributes else ()
        for array in arrays:
            source = array._fa_source
            key += (source.shape, source.dtype)
        try:
            return plans[key]
        except (KeyError, TypeError) as miss:
            hashable = isinstance(miss, KeyError)  # a list of axes is not
        if unknown := attributes.keys() - self._attributes:
            raise DTypeError(f"{self.name}() has no attribute {listed(sorted(unknown))}.")
        plan = super()._plan(arrays, attributes)
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        if hashable and not any(kernel.when for kernel in self._kernels):
            plans[key] = plan
        return plan
