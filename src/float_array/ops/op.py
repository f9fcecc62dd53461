"""An op: a name, the shapes and dtypes of its results, its kernels and its gradient.

Our own ops, whose plans are kept from call to call.
"""

import inspect
import sys
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Executor
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from float_array._runtime.messages import format_list, printable
from float_array.arrays.base import BaseFloatArray, Handle, asarray, own, wrap
from float_array.arrays.grad_graph import Node, NonDifferentiable, OpCall, is_differentiable
from float_array.base.dtypes import DType, as_dtype
from float_array.base.spec import Spec
from float_array.errors import DTypeError
from float_array.ops.errstate import quietly
from float_array.ops.execute import Flags, OpPlan, at_once, flagged, is_chunked, start, start_on
from float_array.ops.promotion import Kind, number_as, promote
from float_array.ops.record import note_results, saved
from float_array.sources.base import Source
from float_array.sources.donation import Donated
from float_array.sources.foreign.from_tensor import is_from
from float_array.sources.materialize import snapshot

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

# Up to this many elements, an op takes about as long as handing it to another thread would.
SMALL = 1 << 15

NUMBERS = (int, float, complex)


class _Kernel(NamedTuple):
    fn: Function
    dtypes: frozenset[DType] | None
    when: Function | None

    def rank(self) -> tuple[Any, ...]:
        """Greater for the more specific."""
        typed = self.dtypes is not None
        return typed, self.when is not None, -len(self.dtypes or ())

    def describe(self) -> str:
        dtypes = "any dtype" if self.dtypes is None else ", ".join(sorted(map(str, self.dtypes)))
        return dtypes + (f" when {_name_of(self.when)}" if self.when else "")


class Op:
    """A function of arrays that `dispatch` can run before its inputs are ready.

    `forward(*ndarrays, **attributes)` is the kernel of last resort, or None. It returns an ndarray
    or a tuple of them, which are taken over with no copy. If it has a parameter `out`, that is
    None or, with `allow_inplace`, a buffer for its one result, which an input shares.

    `infer(*specs, **attributes)` gives the Spec of the result, or a tuple of them, or raises.

    `backward(grads, inputs, outputs, needs, **attributes)` gets four tuples, and gives one
    gradient or None for each input. It is written with ops, and skips what `needs` marks False.
    """

    def __init__(
        self,
        name: str,
        forward: Function | None,
        infer: Function,
        backward: Function | None = None,
    ) -> None:
        if not isinstance(name, str) or not callable(infer):
            raise DTypeError("An op takes a name and two functions: Op(name, forward, infer).")
        self.name = printable(name)
        self.forward, self.infer, self.backward = forward, infer, backward
        self._kernels: list[_Kernel] = []
        if forward is not None:
            self.register(forward)

    def register(self, kernel: F, dtypes: Any = None, when: Function | None = None) -> F:
        """Add a kernel, for calls whose inputs all have one of `dtypes`, and that `when` accepts.

        `when(*specs, **attributes)` is asked at the call. A kernel with `dtypes` beats one without,
        then one with `when`, then the one with fewer dtypes, then the latest. Returns `kernel`.
        """
        if not callable(kernel) or not (when is None or callable(when)):
            raise DTypeError(f"A kernel of {self.name}, and its when=, must be functions.")
        if dtypes is not None:
            several = isinstance(dtypes, list | tuple | set | frozenset)
            dtypes = frozenset(map(as_dtype, dtypes if several else [dtypes]))
        added = _Kernel(kernel, dtypes, when)
        self._kernels = sorted([added, *self._kernels], key=_Kernel.rank, reverse=True)
        return kernel

    def __call__(
        self,
        /,
        *inputs: Any,
        allow_inplace: Flags = None,
        executor: Executor | None = None,
        **attributes: Any,
    ) -> Any:
        """The same as `dispatch(op, ...)`."""
        return run(self, inputs, attributes and _as_of_now(attributes), allow_inplace, executor)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    # What `run` asks of an op, and the built-in ones override.

    def _arrays(self, inputs: Sequence[Any]) -> Sequence[BaseFloatArray]:
        """The inputs as arrays. A Python number takes the dtype of the others."""
        found: list[Any] = []
        kinds: list[Kind] = []
        for x in inputs:
            number = type(x) in NUMBERS
            found.append(x if number else asarray(x))
            kinds.append(type(x) if number else np.dtype(found[-1].dtype))
        for i, kind in enumerate(kinds):
            if type(kind) is type:
                found[i] = self._number(found[i], i, kinds)
        return found

    def _number(self, number: Any, position: int, kinds: list[Kind]) -> BaseFloatArray:
        dtypes = [kind for kind in kinds if not isinstance(kind, type)]
        if not dtypes:  # numbers alone get the dtype that a list of them would
            dtypes = [asarray([kind() for kind in kinds]).dtype]  # type: ignore[operator]
        return own(quietly(number_as, number, promote([*dtypes, type(number)])))

    def _plan(self, arrays: Sequence[BaseFloatArray], attributes: dict[str, Any]) -> OpPlan:
        specs = [Spec(array.shape, array.dtype) for array in arrays]
        inferred = self.infer(*specs, **attributes)
        single = not isinstance(inferred, tuple | list)
        results = (inferred,) if single else tuple(inferred)
        if not results or not all(isinstance(spec, Spec) for spec in results):
            raise DTypeError(
                f"The infer() of {self.name} gave {inferred!r}, not a Spec or a tuple of them."
            )
        kernel = self._choose(specs, attributes)
        small = self._work(specs, results) <= SMALL
        ours = self._own_kernel(kernel, specs, results, attributes)
        if ours is not None:
            return OpPlan(self.name, ours, results, single, small, True, self._reuses)
        bound = partial(kernel, **attributes) if attributes else kernel
        theirs = not str(getattr(kernel, "__module__", "")).startswith(("float_array.", "numpy"))
        return OpPlan(self.name, bound, results, single, small, False, _takes_out(kernel), theirs)

    def _choose(self, specs: list[Spec], attributes: dict[str, Any]) -> Function:
        dtypes = {spec.dtype for spec in specs}
        for fn, accepted, when in self._kernels:
            if (accepted is None or dtypes <= accepted) and (
                when is None or when(*specs, **attributes)
            ):
                return fn
        known = "; ".join(kernel.describe() for kernel in self._kernels) or "none"
        raise DTypeError(
            f"{self.name}() has no kernel for {', '.join(map(str, specs))}. "
            f"It has: {known}. Add one with register(), or convert with astype()."
        )

    _reuses = False  # whether its own kernel can write over an input
    _streams = False  # whether its own kernel takes a Source in place of a chunked input

    def _own_kernel(
        self, kernel: Function, specs: list[Spec], results: tuple[Spec, ...], attributes: Any
    ) -> Function | None:
        """`kernel` with all but its arrays bound, if it is ours and so needs no checks."""
        return None

    def _work(self, specs: list[Spec], results: tuple[Spec, ...]) -> int:
        return max(prod(spec.shape) for spec in (*specs, *results))

    def _lazy(self, plan: OpPlan, inputs: list[Source]) -> list[Source] | None:
        """Chunked results, if these inputs, of which one is chunked, call for them."""
        return None

    def _saves(self, needs: tuple[bool, ...]) -> Container[int]:
        """The positions of the inputs whose values `backward` reads; -1 for the outputs."""
        return range(-1, len(needs))

    def _hints(self, places: list[Node | NonDifferentiable | None]) -> dict[str, Any]:
        """More attributes for `backward`, from where the inputs came from."""
        return {}


def run(
    op: Op,
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    allow_inplace: Flags = None,
    executor: Executor | None = None,
) -> Any:
    arrays = op._arrays(inputs)
    plan = op._plan(arrays, attributes)
    if arrays is not inputs:
        _refuse_foreign_gradients(plan, inputs)
    if plan.small and plan.ours and allow_inplace is None and executor is None:
        ready = at_once(plan, arrays)
        if ready is not None:
            return ready
    if executor is not None and not hasattr(executor, "submit"):
        raise DTypeError(f"executor= takes a concurrent.futures.Executor, not {executor!r}.")
    given = () if allow_inplace is None else flagged(allow_inplace, plan.name, len(arrays))
    held = [snapshot(array._fa_source) for array in arrays]
    call, keep = None, False
    if any(places := [array._fa_node for array in arrays]):
        needs = tuple([type(place) is Node for place in places])
        saves = () if op.backward is None else op._saves(needs)
        kept = [saved(source, i in saves) for i, source in enumerate(held)]
        call = OpCall(op.name, op.backward, places, kept, attributes | op._hints(places))
        keep = -1 in saves
    spare = []
    for i in given:
        if isinstance(array := arrays[i], Handle):
            array._fa_source = Donated(held[i], plan.name)
        result = plan.results[0]
        fits = (result.shape, result.dtype) == (held[i].shape, held[i].dtype)
        if fits and plan.takes_out and plan.single:
            spare.append(i)

    if executor is not None:
        sources = start_on(executor, plan, held)
    elif any(map(is_chunked, held)) and (lazy := op._lazy(plan, held)):
        sources = lazy
    else:
        sources = start(plan, held, spare, plan.ours and op._streams)
    results = list(map(wrap, sources))
    if call is not None:
        note_results(call, results, keep)
    return results[0] if plan.single else tuple(results)


def _refuse_foreign_gradients(plan: OpPlan, inputs: Sequence[Any]) -> None:
    for x in inputs:
        if getattr(x, "requires_grad", False) and is_from(x, "torch", "Tensor"):
            tracked = sys.modules["torch"].is_grad_enabled()
            if tracked and any(is_differentiable(spec.dtype) for spec in plan.results):
                raise DTypeError(
                    f"{plan.name}() would drop the gradient of a torch tensor. Compute in torch, "
                    "with to_torch() of the other side, or pass x.detach()."
                )


def _as_of_now(attribute: Any) -> Any:
    """A kernel and a gradient rule read their attributes later."""
    if type(attribute) in (list, tuple):
        return type(attribute)(map(_as_of_now, attribute))
    if type(attribute) is dict:
        return {key: _as_of_now(value) for key, value in attribute.items()}
    if isinstance(attribute, BaseFloatArray) and not attribute.frozen:
        return attribute.snapshot()
    return attribute.copy() if isinstance(attribute, np.ndarray) else attribute


def dispatch(
    op: Op,
    /,
    *inputs: Any,
    allow_inplace: Flags = None,
    executor: Executor | None = None,
    **attributes: Any,
) -> Any:
    """The result of `op`, or a tuple of them. It runs once, when all the inputs have arrived.

    Never waits for an input, and copies those that are not frozen. Raises ShapeError or DTypeError
    now; an error of the kernel, or of an input, reaches each reader of a result.

    `allow_inplace` has one flag for each input, or one for all. A flagged array is given up:
    reading it afterwards raises DonatedError, and the op reuses its memory if nobody else sees it.
    """
    if not isinstance(op, Op):
        raise DTypeError(
            f"dispatch() takes an Op first, not {type(op).__name__}. "
            "Make one with Op(name, forward, infer)."
        )
    return run(op, inputs, _as_of_now(attributes), allow_inplace, executor)


def _name_of(fn: Function) -> str:
    return printable(getattr(fn, "__name__", type(fn).__name__))


def _takes_out(kernel: Function) -> bool:
    try:
        return "out" in inspect.signature(kernel).parameters
    except (TypeError, ValueError):
        return False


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
            raise DTypeError(f"{self.name}() has no attribute {format_list(sorted(unknown))}.")
        plan = super()._plan(arrays, attributes)
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        if hashable and not any(kernel.when for kernel in self._kernels):
            plans[key] = plan
        return plan
