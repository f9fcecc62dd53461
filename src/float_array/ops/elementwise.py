"""The ops that work element by element: every such ufunc, `where`, `astype` and `mod`."""

from collections.abc import Container, Sequence
from concurrent.futures import Executor
from functools import cache, partial
from math import isfinite, prod
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray, asarray, own
from float_array.base.dtypes import DType, NDArray, as_dtype
from float_array.base.spec import Spec
from float_array.errors import DTypeError
from float_array.kernels.casts import cast_block
from float_array.kernels.sums import Linear
from float_array.ops.blocked import in_blocks
from float_array.ops.errstate import quietly
from float_array.ops.execute import Flags, OpPlan, is_chunked, is_due
from float_array.ops.modulo import remainder
from float_array.ops.op import Builtin, Function, run
from float_array.ops.promotion import Kind, accumulator, broadcast, number_as, promote, resolve
from float_array.ops.vjp_rules import RULES, reads, same
from float_array.sources.base import BLOCK_SIZE, Source
from float_array.sources.blockwise import compute_blockwise

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


class Elementwise(Builtin):
    """`forward(*blocks, out=block)` fills a block. `dtypes(*dtypes)` gives those of the results."""

    _reuses = True

    def __init__(self, name: str, forward: Function, dtypes: Function, arity: int) -> None:
        def infer(*specs: Spec, **attributes: Any) -> Any:
            shape = broadcast(name, [spec.shape for spec in specs])
            found = [Spec(shape, d) for d in dtypes(*[spec.dtype for spec in specs], **attributes)]
            return found[0] if len(found) == 1 else tuple(found)

        backward = partial(_backward, name) if name in RULES else None
        super().__init__(name, forward, infer, backward, arity)

    def _own_kernel(
        self, kernel: Function, specs: list[Spec], results: tuple[Spec, ...], attributes: Any
    ) -> Function | None:
        if kernel is not self.forward:
            return None
        if isinstance(kernel, np.ufunc) and prod(results[0].shape) <= BLOCK_SIZE:
            return kernel
        bound = partial(kernel, **attributes) if attributes else kernel
        return partial(in_blocks, bound, tuple(spec.dtype for spec in results))

    def _lazy(self, plan: OpPlan, inputs: list[Source]) -> list[Source] | None:
        shape = plan.results[0].shape
        full = [is_chunked(x) for x in inputs if x.shape == shape]
        # If only broadcast inputs are chunked, as in `x + bias`, the result fits where `x` does.
        if (full and not any(full)) or is_due(inputs, shape):
            return None
        if plan.ours and (found := _as_linear(self.forward, plan.results[0], inputs)):
            return [compute_blockwise(found[0], [*found[1]], shape, plan.results[0].dtype)]
        return [
            compute_blockwise(
                partial(_lazy_block, plan, position), [*inputs], spec.shape, spec.dtype
            )
            for position, spec in enumerate(plan.results)
        ]

    def _saves(self, needs: tuple[bool, ...]) -> Container[int]:
        rules = zip(RULES[self.name], needs, strict=True)
        return [position for rule, needed in rules if needed for position in reads(rule)]


def _as_linear(
    ufunc: Function | None, result: Spec, inputs: list[Source]
) -> tuple[Linear, list[Source]] | None:
    """`x + y`, `x - y` or a number times `x`, in a form that fuses with others of its kind."""
    if result.dtype.char not in "fd" or any(x.dtype != result.dtype for x in inputs):
        return None
    if ufunc in (np.add, np.subtract) and all(x.shape == result.shape for x in inputs):
        return Linear.of(1, 1 if ufunc is np.add else -1), inputs
    if ufunc is np.multiply:
        for number, x in (inputs, inputs[::-1]):
            value = None if number.shape else number.cached
            if value is not None and isfinite(value) and abs(value) != 1:
                return Linear.of(float(value)), [x]
    return None


def _lazy_block(plan: OpPlan, position: int, *values: NDArray) -> Any:
    result = quietly(plan.kernel, *values)
    return result if plan.single else result[position]


class Ufunc(Elementwise):
    """A NumPy ufunc as an op."""

    def __init__(self, ufunc: np.ufunc, name: str = "", forward: Function | None = None) -> None:
        self._ufunc = ufunc
        super().__init__(name or ufunc.__name__, forward or ufunc, self._dtypes, ufunc.nin)

    def _dtypes(self, *dtypes: DType) -> Sequence[DType]:
        return resolve(self._ufunc, *dtypes)[self._arity :]

    def _number(self, number: Any, position: int, kinds: list[Kind]) -> BaseFloatArray:
        if isinstance(kinds[0], type) and all(isinstance(kind, type) for kind in kinds):
            return super()._number(number, position, kinds)
        dtype = resolve(self._ufunc, *kinds)[position]
        try:
            return own(quietly(number_as, number, dtype))
        except OverflowError:
            if self._ufunc not in _COMPARISONS:
                raise
        # It is beyond every value that it is compared with, as an infinity would be.
        return asarray(np.float64(np.inf if number > 0 else -np.inf))


class _Mod(Ufunc):
    _attributes = ("fmod",)

    def __init__(self) -> None:
        super().__init__(np.mod, "mod", remainder)
        self.backward = lambda *args, fmod=False: _backward("fmod" if fmod else "mod", *args)

    def _dtypes(self, *dtypes: DType, fmod: bool = False) -> Sequence[DType]:
        return resolve(np.fmod if fmod else np.mod, *dtypes)[2:]

    def __call__(  # type: ignore[override]
        self,
        a: Any,
        b: Any,
        fmod: bool = False,
        *,
        allow_inplace: Flags = None,
        executor: Executor | None = None,
    ) -> Any:
        """The remainder of `a / b`, with the sign of `b`, or with `fmod` that of `a`.

        Never waits. An integer divisor of zero is a ZeroDivisionError for each reader.
        """
        return run(self, (a, b), {"fmod": bool(fmod)}, allow_inplace, executor)


class _Where(Elementwise):
    def __init__(self) -> None:
        super().__init__("where", _select, lambda _, x, y: [promote([x, y])], 3)

    def _number(self, number: Any, position: int, kinds: list[Kind]) -> BaseFloatArray:
        return super()._number(number, position, kinds[1:]) if position else asarray(bool(number))


def _select(condition: NDArray, x: NDArray, y: NDArray, out: NDArray) -> None:
    out[...] = np.where(condition, x.astype(out.dtype, copy=False), y.astype(out.dtype, copy=False))


class _Astype(Elementwise):
    _attributes = ("dtype",)

    def __init__(self) -> None:
        super().__init__("astype", _convert, _target, 1)

    def __call__(  # type: ignore[override]
        self, x: Any, dtype: Any, *, allow_inplace: Flags = None, executor: Executor | None = None
    ) -> Any:
        """`x` in another dtype, cast as NumPy does. Never waits."""
        return run(self, (x,), {"dtype": as_dtype(dtype)}, allow_inplace, executor)


def _target(source: DType, dtype: Any) -> list[DType]:
    if source.kind == "c" and as_dtype(dtype).kind not in "cb":
        raise DTypeError(f"astype() from {source} to {dtype} would drop the imaginary parts.")
    return [as_dtype(dtype)]


def _convert(x: NDArray, out: NDArray, dtype: Any) -> None:
    cast_block(x, out.dtype, out)


def _backward(name: str, grads: Any, inputs: Any, outputs: Any, needs: Any, **_: Any) -> list[Any]:
    saved = (*inputs, outputs[0])
    found: list[Any] = []
    for position, rule in enumerate(RULES[name]):
        if rule is None or not needs[position]:
            found.append(None)
        elif rule is same:
            found.append(grads[0])
        else:
            found.append(_rule_op(name, position)(grads[0], *[saved[i] for i in reads(rule)]))
    return found


@cache
def _rule_op(name: str, position: int) -> Elementwise:
    """A rule as one fused op. It is found by name, since a lambda cannot be pickled."""
    arity = 1 + len(reads(RULES[name][position]))
    kernel = partial(_follow_rule, name, position)
    return Elementwise(f"{name}_gradient", kernel, lambda g, *_: [g], arity)


def _follow_rule(name: str, position: int, *values: NDArray, out: NDArray) -> None:
    rule, dtype = RULES[name][position], accumulator(out.dtype)
    assert rule is not None
    out[...] = rule(*[x if x.dtype.kind == "b" else x.astype(dtype, copy=False) for x in values])


@cache
def op_for(ufunc: np.ufunc) -> Ufunc:
    """The one op of an elementwise ufunc, NumPy's or another library's."""
    op = Ufunc(ufunc)
    if getattr(np, ufunc.__name__, None) is not ufunc:  # a namesake has no claim to our rule
        op.backward = None
    return op


add = op_for(np.add)
subtract = op_for(np.subtract)
multiply = op_for(np.multiply)
divide = op_for(np.divide)
negative = op_for(np.negative)
power = op_for(np.power)
exp = op_for(np.exp)
log = op_for(np.log)
sqrt = op_for(np.sqrt)
tanh = op_for(np.tanh)
maximum = op_for(np.maximum)
mod = _Mod()
where = _Where()
astype = _Astype()
