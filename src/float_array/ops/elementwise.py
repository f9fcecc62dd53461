"""The elementwise ops: every elementwise ufunc, and `where`, `astype` and `mod`."""

from collections.abc import Container, Sequence
from concurrent.futures import Executor
from functools import cache, partial
from math import isfinite, prod
from typing import Any

import numpy as np

from float_array._runtime.parallel import parallel_for
from float_array.arrays.base import BaseFloatArray, asarray, wrap_owned
from float_array.base.dtypes import DType, NDArray, as_dtype
from float_array.base.regions import Region, full_region, input_region, split_by_size
from float_array.base.spec import Spec
from float_array.errors import DTypeError
from float_array.kernels.casts import cast_block
from float_array.kernels.memory import allocate
from float_array.kernels.sums import Linear
from float_array.ops.execute import Flags, OpPlan, is_chunked, must_materialize, without_warnings
from float_array.ops.modulo import remainder
from float_array.ops.op import Builtin, Function, documented, run
from float_array.ops.promotion import (
    OperandType,
    accumulator,
    broadcast_shapes,
    number_as,
    promote,
    resolve_dtypes,
)
from float_array.ops.vjp_rules import RULES, identity, positions_read
from float_array.sources.base import BLOCK_SIZE, Source
from float_array.sources.blockwise import compute_blockwise
from float_array.sources.scan import split_for_threads

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


class Elementwise(Builtin):
    """An op that works element by element, so it can run in blocks, in parallel, or lazily.

    `forward(*input_blocks, out=block)` fills one block of the result. `dtypes(*input_dtypes)`
    returns the dtypes of the results.
    """

    _is_trusted = _writes_in_place = True

    def __init__(self, name: str, forward: Function, dtypes: Function, arity: int) -> None:
        def infer(*specs: Spec, **attributes: Any) -> Any:
            shape = broadcast_shapes(name, [spec.shape for spec in specs])
            results = [Spec(shape, d) for d in dtypes(*[x.dtype for x in specs], **attributes)]
            return results[0] if len(results) == 1 else tuple(results)

        backward = partial(_backward, name) if name in RULES else None
        super().__init__(name, forward, infer, backward, arity)

    def _prepare_kernel(self, kernel: Function, results: tuple[Spec, ...]) -> Function:
        if isinstance(kernel, np.ufunc) and prod(results[0].shape) <= BLOCK_SIZE:
            return kernel
        return partial(_run_in_blocks, kernel, tuple(spec.dtype for spec in results))

    def _lazy_results(self, plan: OpPlan, inputs: list[Source]) -> list[Source] | None:
        shape = plan.results[0].shape
        chunked = [is_chunked(x) for x in inputs if x.shape == shape]
        # If only broadcast inputs are chunked, as in `x + bias`, the result fits where `x` does.
        if (chunked and not any(chunked)) or must_materialize(inputs, shape):
            return None
        if plan.trusted and (linear := _as_linear(self.forward, plan.results[0], inputs)):
            return [compute_blockwise(linear[0], [*linear[1]], shape, plan.results[0].dtype)]
        return [
            compute_blockwise(partial(_lazy_block, plan, i), [*inputs], spec.shape, spec.dtype)
            for i, spec in enumerate(plan.results)
        ]

    def _saved_positions(self, needs: tuple[bool, ...]) -> Container[int]:
        rules = zip(RULES[self.name], needs, strict=True)
        return [position for rule, needed in rules if needed for position in positions_read(rule)]


def _run_in_blocks(
    fn: Function, dtypes: tuple[DType, ...], *values: NDArray, out: NDArray | None = None
) -> Any:
    """Run the elementwise `fn(*blocks, out=block)` in cache-sized blocks on all cores.

    Returns an ndarray for each of `dtypes`, in a tuple if there are several. A broadcast input is
    never expanded in memory.
    """
    shapes = {x.shape for x in values}
    shape = shapes.pop() if len(shapes) == 1 else broadcast_shapes("An op", list(shapes))
    size = prod(shape)
    if size > BLOCK_SIZE and all(not x.ndim or (x.shape == shape and x.flags.fnc) for x in values):
        # All inputs are in Fortran order, so transpose them to visit memory sequentially.
        out = None if out is None else out.T
        transposed = _run_in_blocks(fn, dtypes, *[x.T for x in values], out=out)
        return transposed.T if len(dtypes) == 1 else tuple(x.T for x in transposed)
    empty = np.empty if size <= BLOCK_SIZE else allocate
    outs = [empty(shape, dtype) for dtype in dtypes] if out is None else [out]
    result = outs[0] if len(outs) == 1 else tuple(outs)
    if size <= BLOCK_SIZE:
        fn(*values, out=result)
        return result
    if all(not x.ndim or (x.shape == shape and x.flags.c_contiguous) for x in (*values, *outs)):
        values = tuple([x.reshape(-1) if x.ndim else x for x in values])
        outs, shape = [x.reshape(-1) for x in outs], (size,)

    def run_region(region: Region) -> None:
        for block in split_by_size(region, BLOCK_SIZE):
            parts = [x[input_region(block, x.shape)] if x.ndim else x for x in values]
            target = outs[0][block] if len(outs) == 1 else tuple(x[block] for x in outs)
            without_warnings(fn, *parts, out=target)

    parallel_for(run_region, split_for_threads(full_region(shape), outs[0].itemsize))
    return result


def _as_linear(
    ufunc: Function | None, result: Spec, inputs: list[Source]
) -> tuple[Linear, list[Source]] | None:
    """Express `x + y`, `x - y` or `number * x` as a weighted sum, or return None.

    Weighted sums of lazy arrays fuse into one compiled loop.
    """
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
    """Compute one block of a lazy elementwise op from `values`, the blocks of its inputs.

    If the op has several results, `position` says which one to return.
    """
    result = without_warnings(plan.kernel, *values)
    return result if plan.single else result[position]


class Ufunc(Elementwise):
    """A NumPy ufunc as an op."""

    def __init__(self, ufunc: np.ufunc, name: str = "", forward: Function | None = None) -> None:
        self._ufunc = ufunc
        super().__init__(name or ufunc.__name__, forward or ufunc, self._dtypes, ufunc.nin)

    def _dtypes(self, *dtypes: DType) -> Sequence[DType]:
        return resolve_dtypes(self._ufunc, *dtypes)[self._arity :]

    def _from_number(self, number: Any, position: int, kinds: list[OperandType]) -> BaseFloatArray:
        if isinstance(kinds[0], type) and all(isinstance(kind, type) for kind in kinds):
            return super()._from_number(number, position, kinds)
        dtype = resolve_dtypes(self._ufunc, *kinds)[position]
        try:
            return wrap_owned(without_warnings(number_as, number, dtype))
        except OverflowError:
            if self._ufunc not in _COMPARISONS:
                raise
        # The number is outside the dtype's range, so it compares with every value as infinity does.
        return asarray(np.float64(np.inf if number > 0 else -np.inf))


class _Mod(Ufunc):
    _attribute_names = ("fmod",)

    def __init__(self) -> None:
        super().__init__(np.mod, "mod", remainder)
        self.backward = lambda *args, fmod=False: _backward("fmod" if fmod else "mod", *args)

    def _dtypes(self, *dtypes: DType, fmod: bool = False) -> Sequence[DType]:
        return resolve_dtypes(np.fmod if fmod else np.mod, *dtypes)[2:]

    def __call__(  # type: ignore[override]
        self,
        a: Any,
        b: Any,
        fmod: bool = False,
        *,
        allow_inplace: Flags = None,
        executor: Executor | None = None,
    ) -> BaseFloatArray:
        """Return the elementwise remainder of `a / b`.

        The call does not block for pending inputs, and copies only inputs that are not frozen.

        Args:
            a: The dividend, as an array or a number.
            b: The divisor. If it is an integer zero, reading the result raises ZeroDivisionError.
            fmod: If False, the result has the sign of `b`, as with `np.mod`. If True, it has the
                sign of `a`, as with `np.fmod`.
            allow_inplace: Flags for the inputs that are donated to the op, as for `dispatch`.
            executor: An executor to run the kernel on, or None for the library's threads.

        Returns:
            A new array, which may be pending or lazy.

        Raises:
            ShapeError: The shapes do not broadcast.
            DTypeError: The remainder is not defined for these dtypes.
        """
        result: BaseFloatArray = run(self, (a, b), {"fmod": bool(fmod)}, allow_inplace, executor)
        return result


class _Where(Elementwise):
    def _from_number(self, number: Any, position: int, kinds: list[OperandType]) -> BaseFloatArray:
        if position == 0:  # the condition
            return asarray(bool(number))
        return super()._from_number(number, position, kinds[1:])


def _where_kernel(condition: NDArray, x: NDArray, y: NDArray, out: NDArray) -> None:
    out[...] = np.where(condition, x.astype(out.dtype, copy=False), y.astype(out.dtype, copy=False))


class _Astype(Elementwise):
    _attribute_names = ("dtype",)

    def __call__(  # type: ignore[override]
        self, x: Any, dtype: Any, *, allow_inplace: Flags = None, executor: Executor | None = None
    ) -> BaseFloatArray:
        """Return `x` converted to another dtype.

        The call does not block for pending inputs, and copies only inputs that are not frozen.

        Args:
            x: The array to convert.
            dtype: The new dtype, or its name.
            allow_inplace: Flags for the inputs that are donated to the op, as for `dispatch`.
            executor: An executor to run the kernel on, or None for the library's threads.

        Returns:
            A new array, which may be pending or lazy.

        Raises:
            DTypeError: The dtype is unsupported, or the conversion would drop imaginary parts.
        """
        result: BaseFloatArray = run(
            self, (x,), {"dtype": as_dtype(dtype)}, allow_inplace, executor
        )
        return result


def _astype_dtypes(source: DType, dtype: Any) -> list[DType]:
    if source.kind == "c" and as_dtype(dtype).kind not in "cb":
        raise DTypeError(f"astype() from {source} to {dtype} would drop the imaginary parts.")
    return [as_dtype(dtype)]


def _astype_kernel(x: NDArray, out: NDArray, dtype: Any) -> None:
    cast_block(x, out.dtype, out)


def _backward(name: str, grads: Any, inputs: Any, outputs: Any, needs: Any, **_: Any) -> list[Any]:
    """Return the gradient for each input of the elementwise op `name`, or None where not needed.

    The formulas come from the table in vjp_rules.py.
    """
    saved = (*inputs, outputs[0])
    gradients: list[Any] = []
    for position, rule in enumerate(RULES[name]):
        if rule is None or not needs[position]:
            gradients.append(None)
        elif rule is identity:
            gradients.append(grads[0])
        else:
            operands = [saved[i] for i in positions_read(rule)]
            gradients.append(_rule_op(name, position)(grads[0], *operands))
    return gradients


@cache
def _rule_op(name: str, position: int) -> Elementwise:
    """Return an op that computes the gradient for input `position` of the elementwise op `name`.

    It evaluates the whole formula from vjp_rules.py block by block. Its kernel looks the formula up
    by name, because the formulas are lambdas, which cannot be pickled.
    """
    arity = 1 + len(positions_read(RULES[name][position]))
    kernel = partial(_apply_rule, name, position)
    return Elementwise(f"{name}_gradient", kernel, lambda g, *_: [g], arity)


def _apply_rule(name: str, position: int, *values: NDArray, out: NDArray) -> None:
    rule, dtype = RULES[name][position], accumulator(out.dtype)
    assert rule is not None
    out[...] = rule(*[x if x.dtype.kind == "b" else x.astype(dtype, copy=False) for x in values])


@cache
def op_for(ufunc: np.ufunc) -> Ufunc:
    """Return the op that runs an elementwise ufunc of NumPy or another library. It is cached."""
    op = Ufunc(ufunc)
    if getattr(np, ufunc.__name__, None) is not ufunc:  # our rule may be wrong for another library
        op.backward = None
    return op


add = documented(op_for(np.add), "Return `x + y` elementwise, with broadcasting.")
subtract = documented(op_for(np.subtract), "Return `x - y` elementwise, with broadcasting.")
multiply = documented(op_for(np.multiply), "Return `x * y` elementwise, with broadcasting.")
divide = documented(op_for(np.divide), "Return `x / y` elementwise, with broadcasting.")
negative = documented(op_for(np.negative), "Return `-x` elementwise.")
power = documented(op_for(np.power), "Return `x ** y` elementwise, with broadcasting.")
exp = documented(op_for(np.exp), "Return the exponential of each element.")
log = documented(op_for(np.log), "Return the natural logarithm of each element.")
sqrt = documented(op_for(np.sqrt), "Return the square root of each element.")
tanh = documented(op_for(np.tanh), "Return the hyperbolic tangent of each element.")
maximum = documented(op_for(np.maximum), "Return the elementwise maximum of two arrays.")
mod = documented(_Mod(), "Return the elementwise remainder of `a / b`, with broadcasting.")
where = _Where("where", _where_kernel, lambda _, x, y: [promote([x, y])], 3)
documented(where, "`where(condition, x, y)` returns `x` where `condition` is true, and else `y`.")
astype = _Astype("astype", _astype_kernel, _astype_dtypes, 1)
documented(astype, "Return `x` converted to another dtype, as NumPy converts it.")
