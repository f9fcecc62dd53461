"""The matrix product: its kernel, its lazy form for chunked arrays, and its gradient."""

from collections.abc import Container
from math import prod
from typing import Any

import numpy as np

from float_array.arrays.grad_graph import Node, NonDifferentiable
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, input_region, region_shape, relative_to, split_by_size
from float_array.base.spec import Spec
from float_array.errors import ShapeError
from float_array.ops.execute import (
    MATMUL_DEPTH,
    OpPlan,
    is_chunked,
    must_materialize,
    without_warnings,
)
from float_array.ops.op import Builtin, documented
from float_array.ops.promotion import accumulator, broadcast_shapes, promote
from float_array.sources.base import ReadGenerator, Source
from float_array.sources.pending import as_chunked
from float_array.sources.view_ops import RESHAPE, TRANSPOSE
from float_array.sources.views import apply_view

_LEFT_BLOCK_SIZE = 1 << 20  # the elements of a chunked left operand that are read at a time
_MAX_READ_SIZE = 1 << 22

# BLAS does about this many multiply-adds in the time that an elementwise op needs for one element.
_BLAS_SPEEDUP = 16


def _as_matrices(a: Shape, b: Shape) -> tuple[Shape, Shape, Shape]:
    """Return the shapes of both operands and of their product, with vectors made into matrices."""
    if not a or not b or a[-1] != b[max(len(b) - 2, 0)]:
        raise ShapeError(
            f"matmul() got shapes {a} and {b}. The last axis of the first must match the "
            "next-to-last axis of the second, or its only one."
        )
    left, right = (a if len(a) > 1 else (1, *a)), (b if len(b) > 1 else (*b, 1))
    return left, right, (*broadcast_shapes("matmul", [left[:-2], right[:-2]]), left[-2], right[-1])


def _infer(a: Spec, b: Spec) -> Spec:
    *batch, rows, columns = _as_matrices(a.shape, b.shape)[2]
    shape = (*batch, *[rows][: len(a.shape) - 1], *[columns][: len(b.shape) - 1])
    return Spec(shape, promote([a.dtype, b.dtype]))


def _for_blas(x: NDArray, dtype: DType) -> NDArray:
    """Return `x` in `dtype`, copied if BLAS cannot use its strides, since NumPy's loop is slow."""
    strides = [n for n, size in zip(x.strides[-2:], x.shape[-2:], strict=True) if size > 1]
    if strides and (min(strides) != x.itemsize or len(set(strides)) < len(strides)):
        return x.astype(dtype, order="C")
    return x.astype(dtype, copy=False)


def _product_in(a: NDArray, b: NDArray, dtype: DType) -> NDArray:
    """Return `a @ b`, computed in `dtype`."""
    a, b = _for_blas(a, dtype), _for_blas(b, dtype)
    if a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous:  # one large product is faster
        rows: NDArray = a.reshape(prod(a.shape[:-1]), a.shape[-1]) @ b
        return rows.reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)


def product(a: NDArray, b: NDArray, bias: NDArray | None = None) -> NDArray:
    """Return `a @ b + bias`, accumulated in at least float32 and rounded once."""
    dtype = promote([a.dtype, b.dtype])
    wide = _product_in(a, b, accumulator(dtype))
    if bias is not None:
        wide += bias.astype(wide.dtype, copy=False)
    return wide.astype(dtype, copy=False)


class Product(Source):
    """A lazy matrix product, which reads its left operand one block at a time.

    Both operands have at least two axes.
    """

    def __init__(self, left: Source, right: Source, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype, [left, right])
        self.left, self.right = left, right
        self.hints = self.hints._replace(
            depth=self.hints.depth + MATMUL_DEPTH,
            cost=1 + left.hints.cost + right.hints.cost,
            # Every block reads the right operand again, so a block should be at least as large.
            preferred_size=max(self.hints.block_size, min(prod(right.shape[-2:]), _MAX_READ_SIZE)),
        )

    def read(self, region: Region) -> ReadGenerator:
        dtype = accumulator(self.dtype)
        out = np.zeros(region_shape(region), dtype)
        b_region = b = None
        for block in split_by_size((*region[:-1], slice(0, self.left.shape[-1])), _LEFT_BLOCK_SIZE):
            needed = input_region((*block[:-2], block[-1], region[-1]), self.right.shape)
            if b is None or needed != b_region:
                b_region, b = needed, _for_blas((yield self.right, needed), dtype)
            a = yield self.left, input_region(block, self.left.shape)
            target = out[relative_to(block[:-1], region[:-1])]
            without_warnings(np.add, target, without_warnings(_product_in, a, b, dtype), out=target)
        return without_warnings(out.astype, self.dtype, copy=False)


class _Matmul(Builtin):
    _is_trusted = True

    def _cost(self, specs: list[Spec], results: tuple[Spec, ...]) -> int:
        products = prod(results[0].shape) * specs[0].shape[-1]
        return max(super()._cost(specs, results), products // _BLAS_SPEEDUP)

    def _lazy_results(self, plan: OpPlan, inputs: list[Source]) -> list[Source] | None:
        (a, b), spec = inputs, plan.results[0]
        if not plan.trusted or not is_chunked(a) or must_materialize(inputs, spec.shape):
            return None
        left, right, shape = _as_matrices(a.shape, b.shape)
        a = apply_view(a.resolve_nowait(), RESHAPE, left)
        b = apply_view(b.resolve_nowait(), RESHAPE, right)
        result = apply_view(Product(a, b, shape, spec.dtype), RESHAPE, spec.shape)
        return [as_chunked(result, None)]

    def _saved_positions(self, needs: tuple[bool, ...]) -> Container[int]:
        return [1 - i for i, needed in enumerate(needs) if needed]

    def _grad_attributes(self, nodes: list[Node | NonDifferentiable | None]) -> dict[str, Any]:
        right = nodes[1]
        return {"transposed": isinstance(right, Node) and right.call.name == TRANSPOSE.__name__}


def _gradient(grads: Any, inputs: Any, _: Any, needs: Any, transposed: bool = False) -> list[Any]:
    (g,), (a, b) = grads, inputs
    left, right, shape = _as_matrices(a.shape, b.shape)
    g = _reshaped(g, shape)
    gradients: list[Any] = [None, None]
    if needs[0]:  # if `a` is a vector, `grad` sums the added axis away, like a broadcast axis
        gradients[0] = matmul(g, _reshaped(b, right).mT)
    if needs[1]:
        if len(right) == 2:  # fold the batch into the rows, to avoid a gradient for each example
            left = (prod(left[:-1]), left[-1])
            g = _reshaped(g, (left[0], shape[-1]))
        a = _reshaped(a, left)
        # For `x @ w.T`, produce the gradient in the memory order of `w`, so that it needs no copy.
        gradients[1] = matmul(g.mT, a).mT if transposed else matmul(a.mT, g)
        if len(b.shape) == 1:
            gradients[1] = gradients[1][..., 0]
    return gradients


def _reshaped(x: Any, shape: Shape) -> Any:
    return x if x.shape == shape else x.reshape(shape)


matmul = _Matmul("matmul", product, _infer, _gradient, 2)
documented(matmul, "Return the matrix product `a @ b`, accumulated in at least float32.")
