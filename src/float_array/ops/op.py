"""`Op` defines an operation on arrays, and `dispatch` plans a call to it and starts it."""

import inspect
import sys
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Executor
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from float_array._runtime.messages import format_list, printable
from float_array.arrays.base import BaseFloatArray, SourceArray, asarray, wrap, wrap_owned
from float_array.arrays.grad_graph import Node, NonDifferentiable, OpCall, is_differentiable
from float_array.base.dtypes import DType, Shape, as_dtype
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.ops.execute import (
    Flags,
    OpPlan,
    is_chunked,
    start_on_executor,
    start_op,
    try_run_inline,
    without_warnings,
)
from float_array.ops.promotion import OperandType, number_as, promote
from float_array.sources.base import Source
from float_array.sources.donation import Donated
from float_array.sources.foreign.from_tensor import is_from
from float_array.sources.materialize import snapshot

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)
OpT = TypeVar("OpT", bound="Op")

# Up to this many elements, running an op is no slower than handing it to another thread.
_MAX_INLINE_SIZE = 1 << 15
_MAX_CACHED_PLANS = 1024
_NUMBER_TYPES = (int, float, complex)


class _Kernel(NamedTuple):
    """One implementation of an op, with the conditions under which it applies."""

    fn: Function
    dtypes: frozenset[DType] | None
    when: Function | None

    def specificity(self) -> tuple[Any, ...]:
        """Return a sort key that is greater for a kernel that applies to fewer calls."""
        typed = self.dtypes is not None
        return typed, self.when is not None, -len(self.dtypes or ())

    def describe(self) -> str:
        dtypes = "any dtype" if self.dtypes is None else ", ".join(sorted(map(str, self.dtypes)))
        condition = getattr(self.when, "__name__", type(self.when).__name__)
        return f"{dtypes} when {printable(condition)}" if self.when else dtypes


class Op:
    """An operation that can be called on pending arrays, and runs when they are ready.

    You supply a kernel that computes on ndarrays, and a function that infers the shape and dtype of
    the result. So a call can return a pending array without blocking. The keyword arguments of a
    call, which are named attributes, are passed to all three functions below.

    Args:
        name: The name that errors and traces show.
        forward: The default kernel, `forward(*ndarrays, **attributes)`, or None if all kernels will
            be added with `register`. It returns an ndarray or a tuple of them, which the library
            takes over zero-copy. If it has a parameter `out`, that receives None, or the memory of
            a donated input to write its single result into.
        infer: `infer(*specs, **attributes)` returns the `Spec` of the result, or a tuple of them.
            It should raise an error for invalid inputs.
        backward: The gradient rule, or None. `backward(grads, inputs, outputs, needs,
            **attributes)` receives four tuples, and returns a gradient or None for each input.
            Write it with ops. It can skip each input whose entry in `needs` is False.

    Raises:
        DTypeError: `name` is not a string, or `forward` or `infer` is not callable.
    """

    # The library's own ops override these flags, which describe `forward` and no other kernel.
    _is_internal = False  # `forward` is the library's code, so it cannot block indefinitely
    _is_trusted = False  # `forward` never modifies or keeps an input, and needs no checks
    _writes_in_place = False  # `forward` is trusted, and can write its result over an input
    _reads_sources = False  # `forward` is trusted, and takes a chunked input as a Source

    def __init__(
        self, name: str, forward: Function | None, infer: Function, backward: Function | None = None
    ) -> None:
        if not isinstance(name, str) or not callable(infer):
            raise DTypeError("An op takes a name and two functions: Op(name, forward, infer).")
        self.name = printable(name)
        self.forward, self.infer, self.backward = forward, infer, backward
        self._kernels: list[_Kernel] = []
        if forward is not None:
            self.register(forward)

    def register(self, kernel: F, dtypes: Any = None, when: Function | None = None) -> F:
        """Add a kernel that this op uses for certain dtypes or shapes.

        If several kernels match a call, the op prefers, in this order: a kernel with `dtypes`, a
        kernel with `when`, the kernel with fewer dtypes, and the kernel registered last.

        Args:
            kernel: A function with the same signature as the op's `forward`.
            dtypes: A dtype or a collection of dtypes. The kernel applies only if every input has
                one of them. None means any dtype.
            when: A predicate `when(*specs, **attributes)`, which is evaluated at each call. The
                kernel applies only if it returns true.

        Returns:
            `kernel`, so that this method also works as a decorator.

        Raises:
            DTypeError: `kernel` or `when` is not callable, or a dtype is unsupported.
        """
        if not callable(kernel) or not (when is None or callable(when)):
            raise DTypeError(f"A kernel of {self.name}, and its when=, must be functions.")
        if dtypes is not None:
            several = isinstance(dtypes, list | tuple | set | frozenset)
            dtypes = frozenset(map(as_dtype, dtypes if several else [dtypes]))
        added = _Kernel(kernel, dtypes, when)
        self._kernels = sorted([added, *self._kernels], key=_Kernel.specificity, reverse=True)
        return kernel

    def __call__(
        self,
        /,
        *inputs: Any,
        allow_inplace: Flags = None,
        executor: Executor | None = None,
        **attributes: Any,
    ) -> Any:
        """Call the op. `op(...)` is equivalent to `dispatch(op, ...)`.

        The call does not block for pending inputs, and copies only inputs that are not frozen.
        Shape and dtype errors are raised by the call. An error in the kernel, or in a pending
        input, is raised when you read the result.

        Args:
            *inputs: The op's inputs, as arrays or Python numbers.
            allow_inplace: One flag for each input, or one flag for all. A flagged input is donated:
                reading it afterwards raises DonatedError, and the op reuses its memory if nothing
                else refers to that memory.
            executor: A `concurrent.futures.Executor` to run the kernel on, or None for the
                library's threads.
            **attributes: Options that are passed to the op's `forward`, `infer` and `backward`.
                Ndarrays, lists and dicts among them are copied.

        Returns:
            An array, or a tuple of arrays if the op has several results. They may be pending, or
            lazy if an input is chunked.

        Raises:
            ShapeError: The shapes of the inputs do not fit the op.
            DTypeError: The op has no kernel for these dtypes, or the inputs are invalid.
        """
        attributes = attributes and _snapshot_attribute(attributes)
        return run(self, inputs, attributes, allow_inplace, executor)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    # `run` calls the methods below, and the library's own ops override them.

    def _to_arrays(self, inputs: Sequence[Any]) -> Sequence[BaseFloatArray]:
        """Convert the inputs to arrays. A Python number gets the dtype of the other inputs."""
        arrays: list[Any] = []
        kinds: list[OperandType] = []
        for x in inputs:
            number = type(x) in _NUMBER_TYPES
            arrays.append(x if number else asarray(x))
            kinds.append(type(x) if number else np.dtype(arrays[-1].dtype))
        for i, kind in enumerate(kinds):
            if type(kind) is type:
                arrays[i] = self._from_number(arrays[i], i, kinds)
        return arrays

    def _from_number(self, number: Any, position: int, kinds: list[OperandType]) -> BaseFloatArray:
        """Convert a Python number, the op's input at `position`, to a 0-d array.

        Its dtype follows from `kinds`, which has the dtype or the Python type of each input.
        """
        dtypes = [kind for kind in kinds if not isinstance(kind, type)]
        if not dtypes:  # all inputs are numbers, so use the dtype that a list of them would get
            dtypes = [asarray([kind() for kind in kinds]).dtype]  # type: ignore[operator]
        return wrap_owned(without_warnings(number_as, number, promote([*dtypes, type(number)])))

    def _plan(self, arrays: Sequence[BaseFloatArray], attributes: dict[str, Any]) -> OpPlan:
        """Infer the results' shapes and dtypes and choose a kernel, without reading any values."""
        specs = [Spec(array.shape, array.dtype) for array in arrays]
        inferred = self.infer(*specs, **attributes)
        single = not isinstance(inferred, tuple | list)
        results = (inferred,) if single else tuple(inferred)
        if not results or not all(isinstance(spec, Spec) for spec in results):
            raise DTypeError(
                f"The infer() of {self.name} gave {inferred!r}, not a Spec or a tuple of them."
            )
        kernel = self._choose_kernel(specs, attributes)
        small = self._cost(specs, results) <= _MAX_INLINE_SIZE
        bound = partial(kernel, **attributes) if attributes else kernel
        is_users = not (self._is_internal and kernel is self.forward)
        plan = partial(OpPlan, self.name, results, single, small)
        if is_users or not self._is_trusted:
            return plan(bound, _takes_out(kernel), may_block=is_users)
        bound = self._prepare_kernel(bound, results)
        return plan(bound, self._writes_in_place, trusted=True, reads_sources=self._reads_sources)

    def _choose_kernel(self, specs: list[Spec], attributes: dict[str, Any]) -> Function:
        dtypes = {spec.dtype for spec in specs}
        for fn, accepted, when in self._kernels:
            dtypes_match = accepted is None or dtypes <= accepted
            if dtypes_match and (when is None or when(*specs, **attributes)):
                return fn
        known = "; ".join(kernel.describe() for kernel in self._kernels) or "none"
        raise DTypeError(
            f"{self.name}() has no kernel for {', '.join(map(str, specs))}. "
            f"It has: {known}. Add one with register(), or convert with astype()."
        )

    def _prepare_kernel(self, kernel: Function, results: tuple[Spec, ...]) -> Function:
        """Return the function to run for a built-in op's `kernel`, which a subclass may wrap.

        Elementwise ops, for example, wrap it to run in blocks on all cores.
        """
        return kernel

    def _cost(self, specs: list[Spec], results: tuple[Spec, ...]) -> int:
        """Estimate the cost of a call, in elements processed by an elementwise op."""
        return max(prod(spec.shape) for spec in (*specs, *results))

    def _lazy_results(self, plan: OpPlan, inputs: list[Source]) -> list[Source] | None:
        """Return lazy sources for the results of a call that has a chunked input.

        None means that this op cannot stay lazy here, so its results are computed in memory.
        """
        return None

    def _saved_positions(self, needs: tuple[bool, ...]) -> Container[int]:
        """Return the positions of the inputs to save for the backward pass. -1 saves the outputs.

        `needs` says for each input whether it requires a gradient.
        """
        return range(-1, len(needs))

    def _grad_attributes(self, nodes: list[Node | NonDifferentiable | None]) -> dict[str, Any]:
        """Return extra keyword arguments for the op's `backward`, given its inputs' graph nodes."""
        return {}


def run(
    op: Op,
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    allow_inplace: Flags = None,
    executor: Executor | None = None,
) -> Any:
    """Call `op` on `inputs`: choose a kernel, record the call for gradients, and start it.

    Every op call goes through this function. The arguments and the result are those of `dispatch`.
    """
    arrays = op._to_arrays(inputs)
    plan = op._plan(arrays, attributes)
    if arrays is not inputs:
        _refuse_foreign_gradients(plan, inputs)
    if plan.small and plan.trusted and allow_inplace is None and executor is None:
        result = try_run_inline(plan, arrays)
        if result is not None:
            return result
    if executor is not None and not hasattr(executor, "submit"):
        raise DTypeError(f"executor= takes a concurrent.futures.Executor, not {executor!r}.")
    donated = () if allow_inplace is None else _donated(allow_inplace, plan.name, len(arrays))
    sources = [snapshot(array._fa_source) for array in arrays]
    call, save_outputs = None, False
    if any(nodes := [array._fa_node for array in arrays]):
        needs = tuple([type(node) is Node for node in nodes])
        saves = () if op.backward is None else op._saved_positions(needs)
        saved = [_save_for_backward(source, i in saves) for i, source in enumerate(sources)]
        call = OpCall(op.name, op.backward, nodes, saved, attributes | op._grad_attributes(nodes))
        save_outputs = -1 in saves
    reusable = []
    for i in donated:
        if isinstance(array := arrays[i], SourceArray):
            array._fa_source = Donated(sources[i], plan.name)
        spec = plan.results[0]
        fits = (spec.shape, spec.dtype) == (sources[i].shape, sources[i].dtype)
        if fits and plan.takes_out and plan.single:
            reusable.append(i)

    if executor is not None:
        outputs = start_on_executor(executor, plan, sources)
    elif any(map(is_chunked, sources)) and (lazy := op._lazy_results(plan, sources)):
        outputs = lazy
    else:
        outputs = start_op(plan, sources, reusable)
    results = list(map(wrap, outputs))
    if call is not None:
        record_results(call, results, save_outputs)
    return results[0] if plan.single else tuple(results)


def _donated(flags: Any, name: str, count: int) -> list[int]:
    """Validate the `allow_inplace` flags, and return the positions of the donated inputs."""
    if isinstance(flags, bool):
        flags = [flags] * count
    elif not hasattr(flags, "__len__") or not all(type(f) in (bool, np.bool_) for f in flags):
        raise DTypeError(f"allow_inplace takes True or False for each input, not {flags!r}.")
    if len(flags) != count:
        raise ShapeError(f"{name}() got {count} inputs, but {len(flags)} flags in allow_inplace.")
    return [i for i, flag in enumerate(flags) if flag]


def _refuse_foreign_gradients(plan: OpPlan, inputs: Sequence[Any]) -> None:
    """Raise DTypeError if an input is a torch tensor whose gradient the op would drop."""
    for x in inputs:
        if getattr(x, "requires_grad", False) and is_from(x, "torch", "Tensor"):
            tracked = sys.modules["torch"].is_grad_enabled()
            if tracked and any(is_differentiable(spec.dtype) for spec in plan.results):
                raise DTypeError(
                    f"{plan.name}() would drop the gradient of a torch tensor. Compute in torch, "
                    "with to_torch() of the other input, or pass x.detach()."
                )


def _snapshot_attribute(attribute: Any) -> Any:
    """Copy the arrays, lists and dicts in an op's keyword argument, which the op reads later."""
    if type(attribute) in (list, tuple):
        return type(attribute)(map(_snapshot_attribute, attribute))
    if type(attribute) is dict:
        return {key: _snapshot_attribute(value) for key, value in attribute.items()}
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
    """Call an op asynchronously. Its kernel runs once, when all the inputs are ready.

    The call does not block for pending inputs, and copies only inputs that are not frozen. Shape
    and dtype errors are raised by the call. An error in the kernel, or in a pending input, is
    raised when you read the result.

    Args:
        op: The `Op` to call.
        *inputs: The op's inputs, as arrays or Python numbers.
        allow_inplace: One flag for each input, or one flag for all. A flagged input is donated:
            reading it afterwards raises DonatedError, and the op reuses its memory if nothing else
            refers to that memory.
        executor: A `concurrent.futures.Executor` to run the kernel on, or None for the library's
            threads.
        **attributes: Options that are passed to the op's `forward`, `infer` and `backward`.
            Ndarrays, lists and dicts among them are copied.

    Returns:
        An array, or a tuple of arrays if the op has several results. They may be pending, or lazy
        if an input is chunked.

    Raises:
        ShapeError: The shapes of the inputs do not fit the op.
        DTypeError: The op has no kernel for these dtypes, or the inputs are invalid.
    """
    if not isinstance(op, Op):
        raise DTypeError(
            f"dispatch() takes an Op first, not {type(op).__name__}. "
            "Make one with Op(name, forward, infer)."
        )
    return run(op, inputs, _snapshot_attribute(attributes), allow_inplace, executor)


def documented(op: OpT, summary: str) -> OpT:
    """Give `op` a docstring for `help()`: `summary`, and then the details of its `__call__`."""
    details = (inspect.getdoc(op.__call__) or "").partition("\n")[2]
    op.__doc__ = f"{summary}\n{details}"
    return op


def _takes_out(kernel: Function) -> bool:
    try:
        return "out" in inspect.signature(kernel).parameters
    except (TypeError, ValueError):
        return False


class InternalOp(Op):
    """An op that the library defines, so its `forward` may run on the library's thread pool."""

    _is_internal = True


class Builtin(InternalOp):
    """A built-in op with a fixed number of inputs, which caches shape inference and kernel choice.

    Caching is safe because its `infer` has no side effects, and its keyword arguments are simple
    values such as axes.
    """

    _attribute_names: tuple[str, ...] = ()

    def __init__(
        self, name: str, forward: Function, infer: Function, backward: Function | None, arity: int
    ) -> None:
        self._plans: dict[tuple[Any, ...], OpPlan] = {}
        self._arity = arity
        super().__init__(name, forward, infer, backward)

    if TYPE_CHECKING:  # every public built-in op has one result

        def __call__(
            self,
            /,
            *inputs: Any,
            allow_inplace: Flags = None,
            executor: Executor | None = None,
            **attributes: Any,
        ) -> BaseFloatArray: ...

    def register(self, kernel: F, dtypes: Any = None, when: Function | None = None) -> F:
        super().register(kernel, dtypes, when)
        self._plans = {}
        return kernel

    def _to_arrays(self, inputs: Sequence[Any]) -> Sequence[BaseFloatArray]:
        if len(inputs) != self._arity:
            count = f"{self._arity} input{'s' * (self._arity != 1)}"
            raise DTypeError(f"{self.name}() takes {count}, not {len(inputs)}.")
        for x in inputs:
            if not isinstance(x, BaseFloatArray):
                return super()._to_arrays(inputs)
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
            hashable = isinstance(miss, KeyError)  # an attribute such as a list is unhashable
        if unknown := attributes.keys() - self._attribute_names:
            raise DTypeError(f"{self.name}() has no attribute {format_list(sorted(unknown))}.")
        plan = super()._plan(arrays, attributes)
        if len(plans) >= _MAX_CACHED_PLANS:
            plans.clear()
        if hashable and not any(kernel.when for kernel in self._kernels):
            plans[key] = plan
        return plan


class _Unsaved(NamedTuple):
    """A placeholder for an array whose values a gradient rule does not need."""

    shape: Shape
    dtype: DType


def _save_for_backward(source: Source, needed: bool) -> Any:
    """Return the array to store for a gradient rule, or only its shape and dtype if not needed."""
    return wrap(source) if needed else _Unsaved(source.shape, source.dtype)


def record_results(call: OpCall, results: Sequence[BaseFloatArray], save: bool = False) -> None:
    """Attach new arrays to the gradient graph as the results of `call`.

    Integer and boolean results are not attached, because they have no gradient. `save` says whether
    the gradient rule needs the values of the results.
    """
    call.outputs = tuple([_save_for_backward(x._fa_source, save) for x in results])
    barrier, barriers = None, call.barriers
    if barriers and not any(call.parents):
        barrier = barriers[0] if len(set(barriers)) == 1 else NonDifferentiable(barriers)
    for position, result in enumerate(results):
        if is_differentiable(result.dtype):
            result._fa_node = barrier or Node(call, position, result.shape, result.dtype)
