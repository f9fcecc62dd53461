"""Waits for another library's queue of work, which offers no callback."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from float_array._runtime.cell import Cell
from float_array._runtime.tasks import spawn

T = TypeVar("T")

_last: Cell[None] | None = None


def _forget() -> None:
    global _last
    _last = None


os.register_at_fork(after_in_child=_forget)


def watch(wait: Callable[..., T], *args: Any) -> Cell[T]:
    """A cell of `wait(*args)`, which blocks. The waits take turns, so a model's need one thread."""
    global _last
    turn: Cell[None] = Cell()
    before, _last = _last, turn
    try:
        cell = spawn(wait, *args, after=before)
    except BaseException:
        turn.resolve(None)
        raise
    cell.subscribe(lambda _: turn.resolve(None))
    return cell
