"""Loss functions that return one value for each example of a batch."""

from typing import Any

import numpy as np

from float_array import ops
from float_array.arrays.base import BaseFloatArray, asarray
from float_array.base.dtypes import NDArray, is_floating
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.ops.op import Builtin
from float_array.ops.promotion import accumulator


def squared_error(output: Any, labels: Any) -> BaseFloatArray:
    """Return the mean squared error of each example in a batch. This never blocks.

    Args:
        output: The model's output, whose first axis is the batch.
        labels: The targets, with exactly the shape of `output`.

    Returns:
        An array with one loss for each example. It is pending if an argument is pending.

    Raises:
        ShapeError: The shapes differ, or have no axis. Broadcasting is refused because it could
            compare each example with the label of every other example.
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
    """Return the softmax cross-entropy of each example in a batch. This never blocks.

    Args:
        output: Logits of shape `(examples, ..., classes)`.
        labels: Integer class indices of shape `(examples, ...)`, or class probabilities with the
            shape of `output`.

    Returns:
        An array with one loss for each example, averaged over any middle axes. It is pending if an
        argument is pending.

    Raises:
        ShapeError: The shapes do not match either form of labels.
        DTypeError: The class indices are not integers.
        IndexError: A class index is out of range. If the result is pending, reading it raises this
            error.
    """
    output, labels = asarray(output), asarray(labels)
    if output.ndim < 2 or labels.shape not in (output.shape, output.shape[:-1]):
        raise ShapeError(
            "cross_entropy() needs an output of shape (examples, ..., classes), and labels of that "
            f"shape or without the last axis, not {output.shape} and {labels.shape}."
        )
    if labels.shape != output.shape and labels.dtype.kind not in "iu":
        raise DTypeError(f'Class labels must be integers, not {labels.dtype}. Use astype("int64").')
    if not is_floating(output.dtype):
        output = output.astype("float32")
    if labels.shape != output.shape:
        return _per_example(_fused_cross_entropy(output, labels)[0])
    shifted = output - ops.max(ops.stop_gradient(output), axis=-1, keepdims=True)
    neg_log_probs = ops.log(ops.sum(ops.exp(shifted), axis=-1, keepdims=True)) - shifted
    probabilities = labels if is_floating(labels.dtype) else labels.astype(output.dtype)
    return _per_example(ops.sum(neg_log_probs * probabilities, axis=-1))


def _per_example(values: BaseFloatArray) -> BaseFloatArray:
    return ops.mean(values, axis=tuple(range(1, values.ndim))) if values.ndim > 1 else values


def _entropy(logits: NDArray, labels: NDArray) -> tuple[NDArray, NDArray]:
    """Return each row's cross-entropy with its class index, and its gradient for the logits."""
    classes, indices = logits.shape[-1], labels.reshape(-1)
    if (invalid := indices[(indices < 0) | (indices >= classes)]).size:
        raise IndexError(f"The label {invalid[0]} is not a class from 0 to {classes - 1}.")
    rows = logits.reshape(-1, classes).astype(accumulator(logits.dtype), copy=False)
    chosen = np.arange(len(rows)), indices
    shifted = rows - rows.max(axis=1, keepdims=True)
    gradient = np.exp(shifted)
    total = gradient.sum(axis=1)
    gradient /= total[:, None]
    gradient[chosen] -= 1
    entropy = np.log(total) - shifted[chosen]
    return (
        entropy.astype(logits.dtype, copy=False).reshape(labels.shape),
        gradient.astype(logits.dtype, copy=False).reshape(logits.shape),
    )


def _entropy_results(logits: Spec, labels: Spec) -> tuple[Spec, Spec]:
    return Spec(labels.shape, logits.dtype), logits


def _entropy_gradient(grads: Any, inputs: Any, outputs: Any, needs: Any) -> list[Any]:
    return [ops.multiply(grads[0][..., None], outputs[1]), None]


_fused_cross_entropy = Builtin("cross_entropy", _entropy, _entropy_results, _entropy_gradient, 2)
