"""Reverse-mode automatic differentiation. Each op supplies its own gradient rule."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, asarray, wrap, wrap_owned
from float_array.arrays.grad_graph import Node, NonDifferentiable, OpCall
from float_array.base.dtypes import is_floating
from float_array.errors import DTypeError, NoGradientError, ShapeError
from float_array.ops.op import record_results
from float_array.weights.weight_map import WeightMap

_Key = tuple[int, int]  # a call's serial number, and a position among its results


def variable(x: Any) -> BaseFloatArray:
    """Return a snapshot of `x` that requires a gradient, so that you can pass it to `grad`.

    The variable starts a new graph: no gradient flows back to whatever `x` was computed from. The
    call does not block for pending values, and copies `x` only if it is not frozen.

    Args:
        x: An array, or anything that `asarray` accepts.

    Raises:
        DTypeError: `x` does not hold real floating-point numbers.
    """
    array = stop_gradient(x)
    if not is_floating(array.dtype):
        raise DTypeError(
            f"A variable holds real floating-point numbers, not {array.dtype}. "
            'Convert it first, as with astype("float32").'
        )
    record_results(OpCall("variable", None, [], [], {}), [array])
    return array


def stop_gradient(x: Any) -> BaseFloatArray:
    """Return a snapshot of `x` that `grad` treats as a constant.

    The call does not block for pending values, and copies `x` only if it is not frozen.

    Args:
        x: An array, or anything that `asarray` accepts.
    """
    return asarray(x).snapshot()


@overload
def grad(output: Any, inputs: BaseFloatArray, seed: Any = None) -> BaseFloatArray: ...
@overload
def grad(output: Any, inputs: object, seed: Any = None) -> Any: ...
def grad(output: Any, inputs: Any, seed: Any = None) -> Any:
    """Return the gradient of `output` with respect to each of `inputs`. Never blocks.

    Only the gradients that you ask for are computed. An input that `output` does not depend on gets
    zeros.

    Args:
        output: An array that ops computed from the inputs.
        inputs: An array, or a sequence or mapping of arrays. Each is a `variable`, or was computed
            from one.
        seed: The gradient with respect to `output`, with the same shape. The default is ones, which
            gives the gradient of the sum of `output`. It is copied only if it is not frozen.

    Returns:
        The gradients, in the same structure as `inputs`. They may be pending, and cannot be
        differentiated again.

    Raises:
        DTypeError: An input does not require a gradient.
        ShapeError: `seed` does not have the shape of `output`.
        NotImplementedError: A function between an input and `output` has no gradient rule.
    """
    named: Mapping[Any, Any]
    if isinstance(inputs, Mapping):
        named = inputs
    else:
        named = dict(enumerate(inputs)) if isinstance(inputs, Sequence) else {0: inputs}
    for name, x in named.items():
        if not isinstance(x, BaseFloatArray) or not x.requires_grad:
            raise DTypeError(
                f"Input {name if isinstance(name, int) else quoted(name)} of grad() requires no "
                "gradient. Make it with ops.variable(), and compute the output from that."
            )
    nodes: list[Node] = [x._fa_node for x in named.values()]
    output = asarray(output)
    seed = _seed_for(output, seed)
    output_node = output._fa_node
    gradients = _propagate(output_node, seed, nodes) if isinstance(output_node, Node) else {}
    _check_barriers([output_node] if isinstance(output_node, NonDifferentiable) else [], nodes)
    # Each result is a separate array object, so that donating one leaves the others readable.
    results = [_alias(gradients[_key(n)]) if _key(n) in gradients else _full(n, 0) for n in nodes]
    if output_node is not None:  # second derivatives are unsupported, so make them an error
        barrier = NonDifferentiable([output_node], "grad")
        for result in results:
            result._fa_node = barrier
    if isinstance(inputs, Mapping):
        by_name = dict(zip(named, results, strict=True))
        return WeightMap(by_name) if isinstance(inputs, WeightMap) else by_name
    if isinstance(inputs, Sequence):
        return tuple(results) if isinstance(inputs, tuple) else results
    return results[0]


def _check_barriers(barriers: Iterable[NonDifferentiable], wanted: list[Node]) -> None:
    """Raise NoGradientError if a gradient would have to pass a function without a gradient rule.

    `barriers` are the graph nodes of such functions' results, and `wanted` are the nodes of the
    arrays whose gradients were requested.
    """
    for barrier in barriers:
        for node in wanted:
            if name := barrier.upstream.get(node.call):
                raise NoGradientError(
                    f"The output depends on an input of grad() through {name}(), which has no "
                    "gradient rule. Use ops instead, or pass its input or result through "
                    "ops.stop_gradient()."
                )


def _key(node: Node) -> _Key:
    return node.call.serial, node.position


def _full(like: Any, value: int) -> BaseFloatArray:
    """Return a constant array with the shape and dtype of `like`, which takes no memory."""
    return wrap_owned(np.broadcast_to(np.array(value, like.dtype), like.shape))


def _seed_for(output: BaseFloatArray, seed: Any) -> BaseFloatArray:
    if seed is None:
        return _full(output, 1)
    array = stop_gradient(seed)
    if array.shape != output.shape:
        raise ShapeError(f"The seed has shape {array.shape}, but the output has {output.shape}.")
    return array if array.dtype == output.dtype else array.astype(output.dtype)


def _propagate(start: Node, seed: BaseFloatArray, nodes: list[Node]) -> dict[_Key, BaseFloatArray]:
    """Run the backward pass from the output `start`, whose own gradient is `seed`.

    Returns the gradients that reached the inputs `nodes`, each under the key `_key(node)`.
    """
    accumulated, wanted = {_key(start): seed}, set(map(_key, nodes))
    for call, needs in reversed(_calls_between(start.call, nodes)):
        keys = [(call.serial, position) for position in range(len(call.outputs))]
        grads = [
            accumulated.get(key) if key in wanted else accumulated.pop(key, None) for key in keys
        ]
        if all(g is None for g in grads):
            continue
        for parent, gradient in _backward_step(call, grads, needs):
            key = _key(parent)
            accumulated[key] = accumulated[key] + gradient if key in accumulated else gradient
    return accumulated


def _calls_between(last: OpCall, nodes: list[Node]) -> list[tuple[OpCall, tuple[bool, ...]]]:
    """Return the op calls that lead from the inputs `nodes` to the call `last`, oldest first.

    The backward pass must visit these calls. Each comes with a flag for each of its inputs, which
    says whether that input needs a gradient.
    """
    wanted = set(map(_key, nodes))
    first = min(wanted, default=(last.serial, 0))[0]  # no older call can depend on `nodes`
    calls, stack = {last.serial: last}, [last]
    while stack:
        for parent in stack.pop().parents:
            if parent is not None and parent.call.serial > first:
                if parent.call.serial not in calls:
                    stack.append(parent.call)
                calls[parent.call.serial] = parent.call
    _check_barriers({barrier for call in calls.values() for barrier in call.barriers}, nodes)
    path: dict[int, tuple[OpCall, tuple[bool, ...]]] = {}
    for serial in sorted(calls):
        parents = calls[serial].parents
        needs = [p is not None and (p.call.serial in path or _key(p) in wanted) for p in parents]
        if any(needs):
            path[serial] = calls[serial], tuple(needs)
    return list(path.values())


def _backward_step(
    call: OpCall, grads: list[BaseFloatArray | None], needs: tuple[bool, ...]
) -> Iterable[tuple[Node, BaseFloatArray]]:
    """Apply one call's gradient rule, and yield each input's node with its gradient."""
    if call.backward is None:
        raise NoGradientError(
            f"{call.name}() has no gradient rule. Give its Op a backward function, "
            "or pass its input through ops.stop_gradient()."
        )
    if any(x.dtype.kind == "c" for x in (*call.inputs, *call.outputs)):
        raise NoGradientError(f"{call.name}() worked on complex numbers, which have no gradient.")
    filled = [_full(x, 0) if g is None else g for g, x in zip(grads, call.outputs, strict=True)]
    # A rule gets new array objects, so that it can donate them without harming the graph.
    arguments = [tuple(map(_alias, xs)) for xs in (filled, call.inputs, call.outputs)]
    returned = call.backward(*arguments, needs, **call.attributes)
    if not isinstance(returned, tuple | list):
        returned = [returned]
    if len(returned) != len(needs):
        raise ShapeError(
            f"The backward() of {call.name} gave {len(returned)} gradients for {len(needs)} inputs."
        )
    for parent, gradient, needed in zip(call.parents, returned, needs, strict=True):
        if parent is not None and needed and gradient is not None:
            yield parent, _fit_to_input(stop_gradient(gradient), parent, call.name)


def _alias(x: Any) -> Any:
    """Return a new array object with the same source as `x`, or `x` itself if it is no array."""
    return wrap(x._fa_source) if isinstance(x, BaseFloatArray) else x


def _fit_to_input(gradient: BaseFloatArray, node: Node, name: str) -> BaseFloatArray:
    """Sum a gradient over the axes that its input was broadcast along, and match its dtype."""
    shape = gradient.shape
    if shape != node.shape:
        extra = len(shape) - len(node.shape)
        padded = (1,) * extra + node.shape
        axes = tuple(i for i, size in enumerate(shape) if extra >= 0 and size != padded[i])
        if extra < 0 or any(padded[i] != 1 for i in axes):
            raise ShapeError(
                f"The backward() of {name} gave shape {shape} for an input of shape {node.shape}."
            )
        if axes:
            gradient = gradient.sum(axes, keepdims=not extra)
        if gradient.shape != node.shape:
            gradient = gradient.reshape(node.shape)
    return gradient if gradient.dtype == node.dtype else gradient.astype(node.dtype)
