"""Any mapping of name to array: its ties, its pending work, and whether it fits another."""

from collections.abc import (
    Callable,
    Hashable,
    Iterator,
    Mapping,
)
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from float_array._runtime.cell import Cell, join, joined
from float_array._runtime.messages import add_tensor_note, format_list
from float_array.arrays.base import BaseFloatArray
from float_array.errors import DTypeError, ShapeError
from float_array.weights.name_patterns import folded_lines, listed_folded

T = TypeVar("T")
Named = Mapping[str, BaseFloatArray]


def map_distinct(fn: Callable[..., T], *maps: Named) -> dict[str, T]:
    """`fn(name, *arrays)` for each name of the first map. Names that are tied in all share one."""
    results: dict[Hashable, T] = {}
    found = {}
    for name in maps[0]:
        arrays = [weights[name] for weights in maps]
        tie = tuple([array._fa_source.identity() for array in arrays])
        if tie not in results:
            results[tie] = fn(name, *arrays)
        found[name] = results[tie]
    return found


def pending_of(arrays: Named) -> Cell[Any] | None:
    """What must end before all can be read. Its error gets a note of the names that failed."""
    cells = {name: array._fa_source.pending for name, array in arrays.items()}
    everything = join(cells.values())
    if everything is not None:
        everything.subscribe(partial(_note_failure, cells), urgent=True)
    return everything


@contextmanager
def all_of(weights: Named) -> Iterator[Cell[Any]]:
    """The same for one reader, which leaves nothing behind if it gives up."""
    cells = {name: array._fa_source.pending for name, array in weights.items()}
    with joined(cells.values()) as everything:
        try:
            yield everything
        except TimeoutError as error:
            if everything.done:
                raise
            late = [name for name, cell in cells.items() if cell and not cell.done]
            raise TimeoutError(f"{error} The map is waiting for {format_list(late, 5)}.") from None
        finally:
            _note_failure(cells, everything)


def _note_failure(cells: dict[str, Cell[Any] | None], everything: Cell[Any]) -> None:
    if (failure := everything.failure) is not None:
        add_tensor_note(
            failure.error, [n for n, cell in cells.items() if cell and cell.failure is failure]
        )


def check_alike(expected: Named, given: Named, subject: str, *, names: bool = True) -> None:
    """Raise one error that lists each name, shape and dtype in which the maps differ."""
    problems = []
    if names and (missing := [name for name in expected if name not in given]):
        problems.append(f"missing: {listed_folded(missing, len(missing))}")
    if names and (unexpected := [name for name in given if name not in expected]):
        problems.append(f"unexpected: {listed_folded(unexpected, len(unexpected))}")
    pairs = [(name, given[name], old) for name, old in expected.items() if name in given]
    problems += folded_lines(
        {n: f"has shape {x.shape}, not {old.shape}" for n, x, old in pairs if x.shape != old.shape}
    )
    kind = ShapeError if problems else DTypeError
    problems += folded_lines(
        {n: f"has dtype {x.dtype}, not {old.dtype}" for n, x, old in pairs if x.dtype != old.dtype}
    )
    if problems:
        raise kind("\n  ".join([f"{subject}:", *problems]))
