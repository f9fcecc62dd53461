"""`Layer`, the built-in layers, and the fused ops that make those layers fast."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from operator import index
from typing import Any

import numpy as np

from float_array import ops
from float_array._runtime.messages import format_list, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.in_memory import FloatBuffer
from float_array.base.dtypes import DType, NDArray, as_dtype, is_floating
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.ops.matmul import product
from float_array.ops.op import Builtin
from float_array.ops.promotion import promote
from float_array.training.optimizers import at_least_zero
from float_array.weights.weight_map import WeightMap

# From this many multiplications on, BLAS spreads a product over all its threads.
_LARGE_PRODUCT = 1 << 24

# One lock for each process id, because a forked child may inherit a lock that is held.
_product_locks: dict[int, threading.Lock] = {}


def _serialized_product(a: NDArray, b: NDArray) -> NDArray:
    """Return `a @ b` for a matrix `b`.

    Large products run one at a time, because two at once would compete for the threads of BLAS.
    """
    large = a.size * b.shape[1] >= _LARGE_PRODUCT
    with _product_locks.setdefault(os.getpid(), threading.Lock()) if large else nullcontext():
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
    # The generic rule would give a transposed gradient, which the optimizer would have to copy.
    weight_grad = _matmul(rows[0].T, rows[1]) if needs[1] else None
    return [_matmul(g, weight) if needs[0] else None, weight_grad, g]


def _relu(x: NDArray) -> Any:
    return np.maximum(x, np.zeros(x.shape[-1:], x.dtype))  # twice as fast as with a scalar


def _where_active(g: NDArray, y: NDArray) -> NDArray:
    masked: NDArray = g * (y != 0)  # much faster than `where`, but turns inf * 0 into NaN
    return np.where(y != 0, g, masked.dtype.type(0)) if np.isnan(masked).any() else masked


def _relu_gradient(grads: Any, inputs: Any, outputs: Any, needs: Any) -> Any:
    return _relu_backward(*grads, *outputs)  # 0 at 0, as in torch; `maximum` would give 0.5


_matmul = Builtin("matmul", _serialized_product, ops.matmul.infer, None, 2)
_relu_backward = Builtin("relu_gradient", _where_active, lambda g, y: g, None, 2)

_fused_linear = Builtin("linear", _linear, _linear_result, _linear_gradient, 3)
_fused_relu = Builtin("relu", _relu, lambda x: x, _relu_gradient, 1)


class Layer:
    """One layer of a `Network`: a function written with `fa.ops`, and its initial weights.

    The layer takes a snapshot of the weights, which copies those that are not frozen.
    Floating-point weights are trained, and all others stay constant.

    Args:
        name: The layer's name. A network calls each weight `<layer name>.<weight name>`.
        fn: A function `fn(weights, x)` that returns the layer's output. It receives the current
            weights as a WeightMap.
        weights: The initial weights by name, or None for a layer without weights.

    Raises:
        DTypeError: `name` is not a string, or `fn` is not callable.
    """

    def __init__(
        self,
        name: str,
        fn: Callable[[WeightMap, BaseFloatArray], Any],
        weights: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not callable(fn):
            raise DTypeError(
                f"A Layer takes a name and a function, not {type(name).__name__} and "
                f"{type(fn).__name__}."
            )
        self.name = name
        self.fn = fn
        self.weights = WeightMap(() if weights is None else weights).snapshot()

    def __repr__(self) -> str:
        return f"Layer({quoted(self.name)}, weights=[{format_list(self.weights)}])"


def dense(
    name: str, inputs: int, outputs: int, *, rng: Any = None, dtype: Any = "float32"
) -> Layer:
    """Return a fully connected layer, which computes `x @ weight.T + bias`.

    The weights have the same layout and initial distribution as those of `torch.nn.Linear`.

    Args:
        name: The layer's name.
        inputs: The size of the input's last axis.
        outputs: The size of the output's last axis.
        rng: A seed or a NumPy random generator for the initial weights.
        dtype: The dtype of the weights.

    Returns:
        A Layer with a "weight" of shape `(outputs, inputs)` and a "bias" of shape `(outputs,)`.

    Raises:
        ShapeError: A size is less than 1.
        DTypeError: `dtype` is not a floating-point type.
    """
    dtype, rng = _checked_dtype(name, dtype, inputs, outputs), np.random.default_rng(rng)

    def draw(*shape: int) -> FloatBuffer:
        return FloatBuffer(rng.uniform(-(inputs**-0.5), inputs**-0.5, shape), dtype=dtype)

    def apply(weights: WeightMap, x: BaseFloatArray) -> Any:
        _require_width(name, x, inputs)
        # The fused op would bypass a kernel that the user has registered for either op.
        if len(ops.matmul._kernels) > 1 or len(ops.add._kernels) > 1:
            return ops.matmul(x, weights["weight"].T) + weights["bias"]
        return _fused_linear(x, weights["weight"], weights["bias"])

    return Layer(name, apply, {"weight": draw(outputs, inputs), "bias": draw(outputs)})


def layer_norm(name: str, size: int, *, eps: float = 1e-5, dtype: Any = "float32") -> Layer:
    """Return a layer that normalizes the last axis to mean 0 and variance 1, then scales it.

    Args:
        name: The layer's name.
        size: The size of the input's last axis.
        eps: A small number that is added to the variance, to avoid a division by zero.
        dtype: The dtype of the weights.

    Returns:
        A Layer with a scale called "weight", which starts at 1, and a "bias", which starts at 0.

    Raises:
        ShapeError: `size` is less than 1.
        DTypeError: `dtype` is not a floating-point type.
        ValueError: `eps` is negative or not finite.
    """
    dtype, eps = _checked_dtype(name, dtype, size), at_least_zero("eps", eps)

    def apply(weights: WeightMap, x: BaseFloatArray) -> Any:
        _require_width(name, x, size)
        centred = x - ops.mean(x, axis=-1, keepdims=True)
        variance = ops.mean(centred * centred, axis=-1, keepdims=True)
        return centred / ops.sqrt(variance + eps) * weights["weight"] + weights["bias"]

    return Layer(name, apply, {"weight": np.ones(size, dtype), "bias": np.zeros(size, dtype)})


_ACTIVATIONS: dict[str, Callable[[BaseFloatArray], BaseFloatArray]] = {
    "relu": _fused_relu,
    "sigmoid": lambda x: ops.tanh(x * 0.5) * 0.5 + 0.5,  # unlike exp, tanh cannot overflow
    "tanh": ops.tanh,
}


def activation(name: str) -> Layer:
    """Return a layer that applies an activation function to each element.

    Args:
        name: "relu", "sigmoid" or "tanh". It is also the name of the layer.

    Returns:
        A Layer without weights.

    Raises:
        ValueError: `name` is not one of these three.
    """
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"No activation is called {quoted(name)}. There are {format_list(_ACTIVATIONS)}; "
            "for another, write Layer(name, lambda weights, x: ...)."
        )
    return Layer(name, lambda _, x: _ACTIVATIONS[name](x))


def _checked_dtype(name: str, dtype: Any, *sizes: int) -> DType:
    if min(map(index, sizes)) < 1:
        raise ShapeError(f"The sizes of {quoted(name)} must be at least 1, not {min(sizes)}.")
    checked = as_dtype(dtype)
    if not is_floating(checked):
        raise DTypeError(f"{quoted(name)} needs a floating dtype to be trained, not {checked}.")
    return checked


def _require_width(name: str, x: BaseFloatArray, size: int) -> None:
    if x.shape[-1:] != (size,):
        raise ShapeError(f"{quoted(name)} takes a last axis of size {size}, not shape {x.shape}.")
