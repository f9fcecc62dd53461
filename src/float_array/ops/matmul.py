"""`matmul`."""

from collections.abc import Container
from math import prod
from typing import Any

import numpy as np

from float_array.arrays.grad_graph import Node, NonDifferentiable
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, part_of, region_shape, relative_to, split_by_size
from float_array.base.spec import Spec
from float_array.errors import ShapeError
from float_array.ops.errstate import quietly
from float_array.ops.execute import PRODUCT_DEPTH, OpPlan, is_chunked, is_due
from float_array.ops.op import Builtin, Function
from float_array.ops.promotion import accumulator, broadcast, promote
from float_array.sources.base import ReadGenerator, Source
from float_array.sources.pending import as_chunked
from float_array.sources.view_ops import RESHAPE, TRANSPOSE
from float_array.sources.views import apply_view

_TILE = 1 << 20  # elements of a chunked left side that are read at a time
_WIDEST_PIECE = 1 << 22

# BLAS does about this many multiply-adds in the time of one element of an elementwise op.
_SPEED = 16


def _as_matrices(a: Shape, b: Shape) -> tuple[Shape, Shape, Shape]:
    """The shapes of both sides and of the product, with a vector as a row or a column."""
    if not a or not b or a[-1] != b[max(len(b) - 2, 0)]:
        raise ShapeError(
            f"matmul() got shapes {a} and {b}. The last axis of the first must match the "
            "next-to-last axis of the second, or its only one."
        )
    left, right = (a if len(a) > 1 else (1, *a)), (b if len(b) > 1 else (*b, 1))
    return left, right, (*broadcast("matmul", [left[:-2], right[:-2]]), left[-2], right[-1])


def _infer(a: Spec, b: Spec) -> Spec:
    *batch, rows, columns = _as_matrices(a.shape, b.shape)[2]
    shape = (*batch, *[rows][: len(a.shape) - 1], *[columns][: len(b.shape) - 1])
    return Spec(shape, promote([a.dtype, b.dtype]))


def _for_blas(x: NDArray, dtype: DType) -> NDArray:
    """`x` itself, unless BLAS cannot take its dtype or its strides: NumPy's own loop is slow."""
    steps = [step for step, size in zip(x.strides[-2:], x.shape[-2:], strict=True) if size > 1]
    if steps and (min(steps) != x.itemsize or len(set(steps)) < len(steps)):
        return x.astype(dtype, order="C")
    return x.astype(dtype, copy=False)


def _wide_product(a: NDArray, b: NDArray, dtype: DType) -> NDArray:
    a, b = _for_blas(a, dtype), _for_blas(b, dtype)
    if a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous:  # one large product, not many small
        rows: NDArray = a.reshape(prod(a.shape[:-1]), a.shape[-1]) @ b
        return rows.reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)


def product(a: NDArray, b: NDArray, bias: NDArray | None = None) -> NDArray:
    """`a @ b + bias`, accumulated in at least float32 and rounded once."""
    dtype = promote([a.dtype, b.dtype])
    wide = _wide_product(a, b, accumulator(dtype))
    if bias is not None:
        wide += bias.astype(wide.dtype, copy=False)
    return wide.astype(dtype, copy=False)


class Product(Source):
    """The product of two sources of two or more axes, from a tile of the left one at a time."""

    def __init__(self, left: Source, right: Source, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype, [left, right])
        self.left, self.right = left, right
        self.hints = self.hints._replace(
            depth=self.hints.depth + PRODUCT_DEPTH,
            cost=1 + left.hints.cost + right.hints.cost,
            # Each block reads the right side again, so it should be no smaller than that.
            preferred_size=max(self.hints.block_size, min(prod(right.shape[-2:]), _WIDEST_PIECE)),
        )

    def read(self, region: Region) -> ReadGenerator:
        dtype = accumulator(self.dtype)
        out = np.zeros(region_shape(region), dtype)
        at_hand = b = None
        for box in split_by_size((*region[:-1], slice(0, self.left.shape[-1])), _TILE):
            wanted = part_of((*box[:-2], box[-1], region[-1]), self.right.shape)
            if b is None or wanted != at_hand:
                at_hand, b = wanted, _for_blas((yield self.right, wanted), dtype)
            a = yield self.left, part_of(box, self.left.shape)
            target = out[relative_to(box[:-1], region[:-1])]
            quietly(np.add, target, quietly(_wide_product, a, b, dtype), out=target)
        return quietly(out.astype, self.dtype, copy=False)


class _Matmul(Builtin):
    def _own_kernel(
        self, kernel: Function, specs: list[Spec], results: tuple[Spec, ...], attributes: Any
    ) -> Function | None:
        return kernel if kernel is product else None

    def _work(self, specs: list[Spec], results: tuple[Spec, ...]) -> int:
        products = prod(results[0].shape) * specs[0].shape[-1]
        return max(super()._work(specs, results), products // _SPEED)

    def _lazy(self, plan: OpPlan, inputs: list[Source]) -> list[Source] | None:
        (a, b), spec = inputs, plan.results[0]
        if not plan.ours or not is_chunked(a) or is_due(inputs, spec.shape):
            return None
        left, right, shape = _as_matrices(a.shape, b.shape)
        sides = (
            apply_view(a.resolve_nowait(), RESHAPE, left),
            apply_view(b.resolve_nowait(), RESHAPE, right),
        )
        result = apply_view(Product(*sides, shape, spec.dtype), RESHAPE, spec.shape)
        return [as_chunked(result, None)]

    def _saves(self, needs: tuple[bool, ...]) -> Container[int]:
        return [1 - i for i, needed in enumerate(needs) if needed]

    def _hints(self, places: list[Node | NonDifferentiable | None]) -> dict[str, Any]:
        return {"flip": isinstance(places[1], Node) and places[1].call.name == TRANSPOSE.__name__}


def _flipped(x: Any) -> Any:
    return x.transpose(*range(x.ndim - 2), -1, -2)


def _gradient(grads: Any, inputs: Any, _: Any, needs: Any, flip: bool = False) -> list[Any]:
    (g,), (a, b) = grads, inputs
    left, right, shape = _as_matrices(a.shape, b.shape)
    g = _shaped(g, shape)
    found: list[Any] = [None, None]
    if needs[0]:  # an axis that a vector on the left has gained is summed away like any other
        found[0] = matmul(g, _flipped(_shaped(b, right)))
    if needs[1]:
        if len(right) == 2:  # the batch joins the rows, so no gradient is made for each example
            left = (prod(left[:-1]), left[-1])
            g = _shaped(g, (left[0], shape[-1]))
        a = _shaped(a, left)
        # For `x @ w.T`, make the gradient in the order in which `w` lies, so that none is copied.
        found[1] = _flipped(matmul(_flipped(g), a)) if flip else matmul(_flipped(a), g)
        if len(b.shape) == 1:
            found[1] = found[1][..., 0]
    return found


def _shaped(x: Any, shape: Shape) -> Any:
    return x if x.shape == shape else x.reshape(shape)


matmul = _Matmul("matmul", product, _infer, _gradient, 2)
