"""A layer, and the few that we ship."""

from collections.abc import Callable, Mapping
from operator import index
from typing import Any

import numpy as np

from float_array import ops
from float_array._runtime.messages import format_list, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.in_memory import FloatBuffer
from float_array.base.dtypes import DType, as_dtype, is_floating
from float_array.errors import DTypeError, ShapeError
from float_array.training.fused import linear, relu
from float_array.training.optimizers import at_least_zero
from float_array.weights.weight_map import WeightMap


class Layer:
    """`fn(weights, x) -> y`, written with ops, and the weights that it starts from.

    Copies the weights that are not frozen. The floating ones are trained, and the rest are kept.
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
    """`x @ weight.T + bias`, laid out and started like `torch.nn.Linear`.

    `rng` is a seed or a NumPy generator.
    """
    dtype, rng = _checked(name, dtype, inputs, outputs), np.random.default_rng(rng)

    def draw(*shape: int) -> FloatBuffer:
        return FloatBuffer(rng.uniform(-(inputs**-0.5), inputs**-0.5, shape), dtype=dtype)

    def apply(weights: WeightMap, x: BaseFloatArray) -> Any:
        _require_width(name, x, inputs)
        if len(ops.matmul._kernels) > 1 or len(ops.add._kernels) > 1:  # a user has added one
            return ops.matmul(x, weights["weight"].T) + weights["bias"]
        return linear(x, weights["weight"], weights["bias"])

    return Layer(name, apply, {"weight": draw(outputs, inputs), "bias": draw(outputs)})


def layer_norm(name: str, size: int, *, eps: float = 1e-5, dtype: Any = "float32") -> Layer:
    """Gives the last axis mean 0 and variance 1, then applies `weight` and `bias`."""
    dtype, eps = _checked(name, dtype, size), at_least_zero("eps", eps)

    def apply(weights: WeightMap, x: BaseFloatArray) -> Any:
        _require_width(name, x, size)
        centred = x - ops.mean(x, axis=-1, keepdims=True)
        variance = ops.mean(centred * centred, axis=-1, keepdims=True)
        return centred / ops.sqrt(variance + eps) * weights["weight"] + weights["bias"]

    return Layer(name, apply, {"weight": np.ones(size, dtype), "bias": np.zeros(size, dtype)})


_ACTIVATIONS: dict[str, Callable[[BaseFloatArray], BaseFloatArray]] = {
    "relu": relu,
    "sigmoid": lambda x: ops.tanh(x * 0.5) * 0.5 + 0.5,  # which cannot overflow, as exp would
    "tanh": ops.tanh,
}


def activation(name: str) -> Layer:
    """The function "relu", "sigmoid" or "tanh", as a layer of that name."""
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"No activation is called {quoted(name)}. There are {format_list(_ACTIVATIONS)}; "
            "for another, write Layer(name, lambda weights, x: ...)."
        )
    return Layer(name, lambda _, x: _ACTIVATIONS[name](x))


def _checked(name: str, dtype: Any, *sizes: int) -> DType:
    if min(map(index, sizes)) < 1:
        raise ShapeError(f"The sizes of {quoted(name)} are at least 1, not {min(sizes)}.")
    checked = as_dtype(dtype)
    if not is_floating(checked):
        raise DTypeError(f"{quoted(name)} needs a floating dtype to be trained, not {checked}.")
    return checked


def _require_width(name: str, x: BaseFloatArray, size: int) -> None:
    if x.shape[-1:] != (size,):
        raise ShapeError(f"{quoted(name)} takes a last axis of size {size}, not shape {x.shape}.")
