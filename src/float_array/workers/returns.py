"""Parses the `returns=` argument of `submit`, and checks a function's result against it."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell
from float_array._runtime.messages import format_list, quoted
from float_array.arrays.base import mark_non_differentiable
from float_array.arrays.deferred import make_deferred
from float_array.base.spec import Spec, as_spec
from float_array.errors import ShapeError
from float_array.sources.base import owned, wait_resolved
from float_array.sources.foreign.convert import accept_result
from float_array.sources.foreign.reachability import is_unshared
from float_array.weights.weight_map import WeightMap
from float_array.workers.arguments import name_of
from float_array.workers.containers import with_private_arrays

ResultSpec = Spec | tuple["ResultSpec", ...] | dict[str, Spec]
Check = Callable[[Any], Any]  # `check_result`, with the Specs and the name of one call


def parse_returns(returns: Any) -> ResultSpec:
    """Convert the `returns=` argument of `submit` to a Spec, or to a tuple or dict of Specs."""
    if type(returns) is Spec:
        return returns
    if isinstance(returns, Mapping):
        return {name: as_spec(like) for name, like in returns.items()}
    if isinstance(returns, tuple | list):
        if any(isinstance(item, int) for item in returns):
            raise ShapeError(f"returns={returns} is a bare shape. Write Spec({tuple(returns)}).")
        return tuple(parse_returns(item) for item in returns)
    return as_spec(returns)


def take_result(box: list[Any], fn: Callable[..., Any], promised: ResultSpec | None) -> Any:
    """Return the result of `fn`, checked and with a copy of each array that other code can reach.

    The one-item list `box` must hold the caller's only reference to the result.
    """
    if type(promised) is Spec and _matches(promised, box[0]) and is_unshared(box):
        return owned(box[0])
    result = with_private_arrays(box)
    return result if promised is None else check_result(promised, name_of(fn), result)


def _matches(spec: Spec, result: Any) -> bool:
    """Return whether `result` is an ndarray that fits `spec` and needs no conversion."""
    return (
        type(result) is np.ndarray
        and result.dtype is spec.dtype
        and result.shape == spec.shape
        and result.flags.aligned
    )


def check_result(promised: ResultSpec, name: str, result: Any, where: str = "") -> Any:
    """Check a submitted function's result against the shapes and dtypes given as `returns=`.

    Return the result with each array as a frozen, ready source. Error messages call the function
    `name`, and use `where` to say which part of the result is wrong.
    """
    if isinstance(promised, Spec):
        if _matches(promised, result):
            return owned(result.view())  # a fast path, three times faster than the general one
        source = accept_result(promised, f"{name}() returned{where}", "submit()", result)
        return wait_resolved(source)
    if isinstance(promised, tuple):
        is_sequence = isinstance(result, tuple | list)
        if not is_sequence or len(result) != len(promised):
            got = f"{len(result)} results" if is_sequence else _describe(result)
            raise ShapeError(
                f"{name}() returned{where} {got}, but submit() promised a tuple of {len(promised)}."
            )
        return [
            check_result(p, name, result[i], f", as result {i},") for i, p in enumerate(promised)
        ]
    if not isinstance(result, Mapping):
        raise ShapeError(
            f"{name}() returned{where} {_describe(result)}, but submit() promised a map."
        )
    if result.keys() != promised.keys():
        missing = [key for key in promised if key not in result]
        unexpected = [key for key in result if key not in promised]
        raise ShapeError(
            f"{name}() returned other names than submit() promised. "
            f"Missing: {format_list(missing) or 'none'}. Unexpected: "
            f"{format_list(unexpected) or 'none'}."
        )
    return {
        k: check_result(spec, name, result[k], f", for {quoted(k)},")
        for k, spec in promised.items()
    }


def _describe(result: Any) -> str:
    return "None" if result is None else f"one {type(result).__name__}"


def pending_results(promised: ResultSpec, cell: Cell[Any], inputs: Sequence[Any] = ()) -> Any:
    """Return the pending arrays that `submit` gives its caller, nested like `returns=`.

    `cell` will hold the function's checked result. Each array gets a separate cell, so it can be
    freed while the others are still in use.
    """
    if isinstance(promised, Spec):
        array = make_deferred(cell, promised.shape, promised.dtype)
        return mark_non_differentiable(array, "submit", inputs) if inputs else array

    def part(key: Any, spec: ResultSpec) -> Any:
        return pending_results(spec, cell.then(itemgetter(key)), inputs)

    if isinstance(promised, tuple):
        return tuple(part(i, spec) for i, spec in enumerate(promised))
    return WeightMap({name: part(name, spec) for name, spec in promised.items()})
