"""Losses that give one value for each example."""

from typing import Any

import numpy as np

from float_array import ops
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.convert import asarray
from float_array.arrays.dtypes import NDArray, is_floating
from float_array.arrays.spec import Spec
from float_array.errors import DTypeError, ShapeError


def squared_error(output: Any, labels: Any) -> BaseFloatArray:
    """Each example's mean squared difference. Never waits.

    Raises ShapeError unless the shapes are equal: broadcasting would pair every two examples.
    """
    output, labels = asarray(output), asarray(labels)
    if output.shape != labels.shape or not output.shape:
        raise ShapeError(
            "squared_error() needs an output and labels of one shape, with the examples first, "
            f"not {output.shape} and {labels.shape}."
        )
    difference = output - labels
    return _per_example(difference * difference)


def cross_entropy(output: Any, labels: Any) -> BaseFloatArray:
    """Each example's cross-entropy, from logits with the classes on the last axis. Never waits.

    The labels are class numbers, or probabilities in the output's shape. A number that is no class
    becomes an IndexError.
    """
    output, labels = asarray(output), asarray(labels)
    numbers = labels.dtype.kind in "iu"
    if output.ndim < 2 or labels.shape not in (output.shape, output.shape[:-1]):
        raise ShapeError(
            "cross_entropy() needs an output of shape (examples, ..., classes), and labels of that "
            f"shape or without the last axis, not {output.shape} and {labels.shape}."
        )
    if labels.shape != output.shape and not numbers:
        raise DTypeError(f'Class numbers are integers, not {labels.dtype}. Use astype("int64").')
    shifted = output - ops.max(ops.stop_gradient(output), axis=-1, keepdims=True)
    surprise = ops.log(ops.sum(ops.exp(shifted), axis=-1, keepdims=True)) - shifted
    if labels.shape == output.shape:
        chosen = surprise * (labels if is_floating(labels.dtype) else labels.astype(surprise.dtype))
    else:  # not a product, which would make NaN of a class that -inf rules out
        chosen = ops.where(ops.dispatch(_ONE_HOT, labels, classes=output.shape[-1]), surprise, 0)
    return _per_example(ops.sum(chosen, axis=-1))


def _per_example(values: BaseFloatArray) -> BaseFloatArray:
    return ops.mean(values, axis=tuple(range(1, values.ndim))) if values.ndim > 1 else values


def _one_hot(labels: NDArray, classes: int) -> NDArray:
    if (outside := labels[(labels < 0) | (labels >= classes)]).size:
        raise IndexError(f"The label {outside[0]} is no class: they run from 0 to {classes - 1}.")
    hot: NDArray = labels[..., None] == np.arange(classes)
    return hot


_ONE_HOT = ops.Op("one_hot", _one_hot, lambda labels, classes: Spec((*labels.shape, classes), bool))
