"""The gradients of views."""

from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.grad_graph import OpCall
from float_array.base.dtypes import NDArray, Shape
from float_array.base.spec import Spec
from float_array.ops.op import Op
from float_array.ops.record import note_results
from float_array.sources.view_ops import INDEX, RESHAPE, ViewOp


def track_view(view: BaseFloatArray, source: BaseFloatArray, step: ViewOp, argument: Any) -> None:
    """Let the gradient of `view`, a new handle, reach `source`."""
    attributes = {"shape": source.shape, "step": step, "argument": argument}
    note_results(OpCall(step.__name__, _view_gradient, [source._fa_node], [], attributes), [view])


def _view_gradient(grads: Any, *_: Any, shape: Shape, step: ViewOp, argument: Any) -> list[Any]:
    if step is RESHAPE:
        return [grads[0].reshape(shape)]
    if step is INDEX:
        return [_scatter(grads[0], shape=shape, key=argument)]
    undo = argument and sorted(range(len(shape)), key=lambda i: argument[i] % len(shape))
    return [grads[0].transpose(undo or None)]


def _placed(values: NDArray, shape: Shape, key: Any) -> NDArray:
    out = np.zeros(shape, values.dtype)
    out[key] = values
    return out


def _of_shape(x: Spec, shape: Shape, **_: Any) -> Spec:
    return Spec(shape, x.dtype)


_scatter = Op("index_gradient", _placed, _of_shape)
broadcast_to = Op("broadcast", np.broadcast_to, _of_shape)
