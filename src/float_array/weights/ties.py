"""Helpers for mappings of names to arrays: handling tied weights, waiting, and comparing shapes."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from float_array._runtime.cell import Cell, join, joined
from float_array._runtime.messages import add_tensor_note, format_list
from float_array.arrays.base import BaseFloatArray
from float_array.errors import DTypeError, ShapeError
from float_array.weights.name_patterns import format_names, format_problems

T = TypeVar("T")
NamedArrays = Mapping[str, BaseFloatArray]


def map_distinct(fn: Callable[..., T], *maps: NamedArrays) -> dict[str, T]:
    """Return `fn(name, *arrays)` for each name of the first map, computed once for tied weights.

    `arrays` has that name's array from each map. Names that are tied in every map share one result.
    """
    results: dict[Hashable, T] = {}
    by_name = {}
    for name in maps[0]:
        arrays = [weights[name] for weights in maps]
        identities = tuple([array._fa_source.identity() for array in arrays])
        if identities not in results:
            results[identities] = fn(name, *arrays)
        by_name[name] = results[identities]
    return by_name


def join_pending(arrays: NamedArrays) -> Cell[Any] | None:
    """Return a cell that is done when all the arrays are ready, or None if none is pending.

    If an array fails, its error gets a note with the names of the failed arrays.
    """
    cells = {name: array._fa_source.pending for name, array in arrays.items()}
    combined = join(cells.values())
    if combined is not None:
        combined.subscribe(partial(_note_failure, cells), urgent=True)
    return combined


@contextmanager
def waiting_for_all(weights: NamedArrays) -> Iterator[Cell[Any]]:
    """Provide a cell that is done when all the arrays are ready, for one blocking wait.

    The cell unsubscribes from the arrays on exit, so polling with a timeout leaks no callbacks. A
    timeout or a failure is reported with the names of the arrays concerned.
    """
    cells = {name: array._fa_source.pending for name, array in weights.items()}
    with joined(cells.values()) as combined:
        try:
            yield combined
        except TimeoutError as error:
            if combined.done:
                raise
            unfinished = [name for name, cell in cells.items() if cell and not cell.done]
            message = f"{error} The map is waiting for {format_list(unfinished, 5)}."
            raise TimeoutError(message) from None
        finally:
            _note_failure(cells, combined)


def _note_failure(cells: dict[str, Cell[Any] | None], combined: Cell[Any]) -> None:
    if (failure := combined.failure) is not None:
        names = [name for name, cell in cells.items() if cell and cell.failure is failure]
        add_tensor_note(failure.error, names)


def check_same_specs(
    expected: NamedArrays, given: NamedArrays, subject: str, *, names: bool = True
) -> None:
    """Raise one error that lists every name, shape and dtype in which two maps differ.

    `subject` is the first line of the message. If `names` is False, a name that only one map has is
    ignored.
    """
    problems = []
    if names and (missing := [name for name in expected if name not in given]):
        problems.append(f"missing: {format_names(missing, len(missing))}")
    if names and (unexpected := [name for name in given if name not in expected]):
        problems.append(f"unexpected: {format_names(unexpected, len(unexpected))}")
    pairs = [(name, given[name], old) for name, old in expected.items() if name in given]
    problems += format_problems(
        {n: f"has shape {x.shape}, not {old.shape}" for n, x, old in pairs if x.shape != old.shape}
    )
    error_type = ShapeError if problems else DTypeError
    problems += format_problems(
        {n: f"has dtype {x.dtype}, not {old.dtype}" for n, x, old in pairs if x.dtype != old.dtype}
    )
    if problems:
        raise error_type("\n  ".join([f"{subject}:", *problems]))
