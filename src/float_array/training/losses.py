"""Losses that give one value for each example."""

from typing import Any

from float_array import ops
from float_array.arrays.base import BaseFloatArray, asarray
from float_array.base.dtypes import is_floating
from float_array.errors import DTypeError, ShapeError
from float_array.training.fused import class_entropy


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
    if output.ndim < 2 or labels.shape not in (output.shape, output.shape[:-1]):
        raise ShapeError(
            "cross_entropy() needs an output of shape (examples, ..., classes), and labels of that "
            f"shape or without the last axis, not {output.shape} and {labels.shape}."
        )
    if labels.shape != output.shape and labels.dtype.kind not in "iu":
        raise DTypeError(f'Class numbers are integers, not {labels.dtype}. Use astype("int64").')
    if not is_floating(output.dtype):
        output = output.astype("float32")
    if labels.shape != output.shape:
        return _per_example(class_entropy(output, labels)[0])
    shifted = output - ops.max(ops.stop_gradient(output), axis=-1, keepdims=True)
    surprise = ops.log(ops.sum(ops.exp(shifted), axis=-1, keepdims=True)) - shifted
    shares = labels if is_floating(labels.dtype) else labels.astype(output.dtype)
    return _per_example(ops.sum(surprise * shares, axis=-1))


def _per_example(values: BaseFloatArray) -> BaseFloatArray:
    return ops.mean(values, axis=tuple(range(1, values.ndim))) if values.ndim > 1 else values
