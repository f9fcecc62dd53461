"""Ops for the hot parts of a step. Each stands for several of the general ones."""

import os
import threading
from contextlib import nullcontext
from typing import Any

import numpy as np

from float_array import ops
from float_array.base.dtypes import NDArray
from float_array.base.spec import Spec
from float_array.ops.matmul import product
from float_array.ops.op import Builtin
from float_array.ops.promotion import accumulator, promote

# From this many multiplications on, BLAS spreads a product over all its threads.
_LARGE_PRODUCT = 1 << 24

# By process, since a fork may copy a lock while it is held.
_turns: dict[int, threading.Lock] = {}


def _product(a: NDArray, b: NDArray) -> NDArray:
    """`a @ b`, for a matrix `b`. Large ones take turns: two at once fight over BLAS's threads."""
    large = a.size * b.shape[1] >= _LARGE_PRODUCT
    with _turns.setdefault(os.getpid(), threading.Lock()) if large else nullcontext():
        return product(a, b)


def _linear(x: NDArray, weight: NDArray, bias: NDArray) -> NDArray:
    return product(x, weight.T, bias)


def _linear_result(x: Spec, weight: Spec, bias: Spec) -> Spec:
    return Spec((*x.shape[:-1], weight.shape[0]), promote([x.dtype, weight.dtype]))


def _linear_gradient(grads: Any, inputs: Any, outputs: Any, needs: Any) -> list[Any]:
    (g,), (x, weight, _) = grads, inputs
    if x.ndim != 2 and needs[1]:
        rows = g.reshape(-1, g.shape[-1]), x.reshape(-1, x.shape[-1])
    else:
        rows = g, x
    # That of `x @ weight.T` would come transposed, and cost the solver a slow copy.
    of_weight = _times(rows[0].T, rows[1]) if needs[1] else None
    return [_times(g, weight) if needs[0] else None, of_weight, g]


def _relu(x: NDArray) -> Any:
    return np.maximum(x, np.zeros(x.shape[-1:], x.dtype))  # twice as fast as with a scalar


def _where_active(g: NDArray, y: NDArray) -> NDArray:
    kept: NDArray = g * (y != 0)  # far faster than `where`, but it makes NaN of an infinity
    return np.where(y != 0, g, kept.dtype.type(0)) if np.isnan(kept).any() else kept


def _relu_gradient(grads: Any, inputs: Any, outputs: Any, needs: Any) -> Any:
    return _active(*grads, *outputs)  # 0 at 0, as in torch; that of `maximum` is a half


def _class_entropy(logits: NDArray, labels: NDArray) -> tuple[NDArray, NDArray]:
    """The cross-entropy of each row with its class, and the slope of that along the row."""
    classes, numbers = logits.shape[-1], labels.reshape(-1)
    if (outside := numbers[(numbers < 0) | (numbers >= classes)]).size:
        raise IndexError(f"The label {outside[0]} is no class: they run from 0 to {classes - 1}.")
    rows = logits.reshape(-1, classes).astype(accumulator(logits.dtype), copy=False)
    chosen = np.arange(len(rows)), numbers
    shifted = rows - rows.max(axis=1, keepdims=True)
    slope = np.exp(shifted)
    total = slope.sum(axis=1)
    slope /= total[:, None]
    slope[chosen] -= 1
    entropy = np.log(total) - shifted[chosen]
    return (
        entropy.astype(logits.dtype, copy=False).reshape(labels.shape),
        slope.astype(logits.dtype, copy=False).reshape(logits.shape),
    )


def _class_entropy_results(logits: Spec, labels: Spec) -> tuple[Spec, Spec]:
    return Spec(labels.shape, logits.dtype), logits


def _class_entropy_gradient(grads: Any, inputs: Any, outputs: Any, needs: Any) -> list[Any]:
    return [ops.multiply(grads[0][..., None], outputs[1]), None]


_times = Builtin("matmul", _product, ops.matmul.infer, None, 2)
_active = Builtin("relu_gradient", _where_active, lambda g, y: g, None, 2)

linear = Builtin("linear", _linear, _linear_result, _linear_gradient, 3)
relu = Builtin("relu", _relu, lambda x: x, _relu_gradient, 1)
class_entropy = Builtin(
    "cross_entropy", _class_entropy, _class_entropy_results, _class_entropy_gradient, 2
)
