"""Reverse-mode gradients. The engine knows no rule."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, asarray, own, wrap
from float_array.arrays.grad_graph import Node, NonDifferentiable, OpCall
from float_array.base.dtypes import is_floating
from float_array.errors import DTypeError, NoGradientError, ShapeError
from float_array.ops.record import note_results
from float_array.weights.weight_map import WeightMap

_Key = tuple[int, int]  # a call's serial number, and a position among its results


def variable(x: Any) -> BaseFloatArray:
    """A snapshot of `x` that requires a gradient, and starts a new graph.

    Never waits, and copies only what is not frozen. Raises DTypeError unless it holds floats.
    """
    array = stop_gradient(x)
    if not is_floating(array.dtype):
        raise DTypeError(
            f"A variable holds real floating-point numbers, not {array.dtype}. "
            'Convert it first, as with astype("float32").'
        )
    note_results(OpCall("variable", None, [], [], {}), [array])
    return array


def stop_gradient(x: Any) -> BaseFloatArray:
    """A snapshot of `x` that no gradient passes. Never waits; copies only what is not frozen."""
    return asarray(x).snapshot()


def grad(output: Any, inputs: Any, seed: Any = None) -> Any:
    """The gradient of `output` for each of `inputs`: an array, a sequence or a mapping of them.

    `seed` is the gradient that arrives at `output`. By default it is ones, which gives the gradient
    of the sum. The results come in the form of `inputs`, may be pending, and require no gradient
    themselves. An unused input gets zeros, and no work is done for one that is not asked for.

    Never waits. Raises DTypeError for an input that requires no gradient, and NotImplementedError
    for a call on the way that has no rule.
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
    last = output._fa_node
    found = _propagate(last, seed, nodes) if isinstance(last, Node) else {}
    _refuse_cuts([last] if isinstance(last, NonDifferentiable) else [], nodes)
    # Each is a handle of its own, so that one can be given up and the others read.
    results = [_lent(found[_key(n)]) if _key(n) in found else _filled(n, 0) for n in nodes]
    if last is not None:  # a gradient has no gradient of its own
        cut = NonDifferentiable([last], "grad")
        for result in results:
            result._fa_node = cut
    if isinstance(inputs, Mapping):
        by_name = dict(zip(named, results, strict=True))
        return WeightMap(by_name) if isinstance(inputs, WeightMap) else by_name
    if isinstance(inputs, Sequence):
        return tuple(results) if isinstance(inputs, tuple) else results
    return results[0]


def _refuse_cuts(cuts: Iterable[NonDifferentiable], wanted: list[Node]) -> None:
    for cut in cuts:
        for node in wanted:
            if name := cut.behind.get(node.call):
                raise NoGradientError(
                    f"The output depends on an input of grad() through {name}(), which has no "
                    "gradient rule. Use ops in its place, or pass what it takes or gives through "
                    "ops.stop_gradient()."
                )


def _key(node: Node) -> _Key:
    return node.call.serial, node.position


def _filled(like: Any, value: int) -> BaseFloatArray:
    return own(np.broadcast_to(np.array(value, like.dtype), like.shape))


def _seed_for(output: BaseFloatArray, seed: Any) -> BaseFloatArray:
    if seed is None:
        return _filled(output, 1)
    array = stop_gradient(seed)
    if array.shape != output.shape:
        raise ShapeError(f"The seed has shape {array.shape}, but the output {output.shape}.")
    return array if array.dtype == output.dtype else array.astype(output.dtype)


def _propagate(start: Node, seed: BaseFloatArray, nodes: list[Node]) -> dict[_Key, BaseFloatArray]:
    arrived, wanted = {_key(start): seed}, set(map(_key, nodes))
    for call, needs in reversed(_between(start.call, nodes)):
        keys = [(call.serial, position) for position in range(len(call.outputs))]
        grads = [arrived.get(key) if key in wanted else arrived.pop(key, None) for key in keys]
        if all(g is None for g in grads):
            continue
        for parent, gradient in _step_back(call, grads, needs):
            key = _key(parent)
            arrived[key] = arrived[key] + gradient if key in arrived else gradient
    return arrived


def _between(last: OpCall, nodes: list[Node]) -> list[tuple[OpCall, tuple[bool, ...]]]:
    """The calls from `nodes` to `last` in order, and which inputs of each lead to `nodes`."""
    wanted = set(map(_key, nodes))
    first = min(wanted, default=(last.serial, 0))[0]  # nothing older can depend on them
    calls, stack = {last.serial: last}, [last]
    while stack:
        for parent in stack.pop().parents:
            if parent is not None and parent.call.serial > first:
                if parent.call.serial not in calls:
                    stack.append(parent.call)
                calls[parent.call.serial] = parent.call
    _refuse_cuts({cut for call in calls.values() for cut in call.cuts}, nodes)
    path: dict[int, tuple[OpCall, tuple[bool, ...]]] = {}
    for serial in sorted(calls):
        parents = calls[serial].parents
        needs = [p is not None and (p.call.serial in path or _key(p) in wanted) for p in parents]
        if any(needs):
            path[serial] = calls[serial], tuple(needs)
    return list(path.values())


def _step_back(
    call: OpCall, grads: list[BaseFloatArray | None], needs: tuple[bool, ...]
) -> Iterable[tuple[Node, BaseFloatArray]]:
    if call.backward is None:
        raise NoGradientError(
            f"{call.name}() has no gradient rule. Give its Op a backward function, "
            "or pass its input through ops.stop_gradient()."
        )
    if any(x.dtype.kind == "c" for x in (*call.inputs, *call.outputs)):
        raise NoGradientError(f"{call.name}() worked on complex numbers, which have no gradient.")
    filled = [_filled(x, 0) if g is None else g for g, x in zip(grads, call.outputs, strict=True)]
    # A rule gets handles of its own, which it may give up.
    arguments = [tuple(map(_lent, xs)) for xs in (filled, call.inputs, call.outputs)]
    given = call.backward(*arguments, needs, **call.attributes)
    if not isinstance(given, tuple | list):
        given = [given]
    if len(given) != len(needs):
        raise ShapeError(
            f"The backward() of {call.name} gave {len(given)} gradients for {len(needs)} inputs."
        )
    for parent, gradient, needed in zip(call.parents, given, needs, strict=True):
        if parent is not None and needed and gradient is not None:
            yield parent, _fitted(stop_gradient(gradient), parent, call.name)


def _lent(x: Any) -> Any:
    return wrap(x._fa_source) if isinstance(x, BaseFloatArray) else x


def _fitted(gradient: BaseFloatArray, node: Node, name: str) -> BaseFloatArray:
    """Summed over the axes along which the input was broadcast, and in the input's dtype."""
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
