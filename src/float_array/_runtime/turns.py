"""Calls that take effect one at a time, in the order in which they were made."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from float_array._runtime import lifetime
from float_array._runtime.cell import Cell
from float_array._runtime.pool import pool
from float_array._runtime.scope import in_signal_handler, sheltered
from float_array._runtime.tasks import Job

T = TypeVar("T")
Begin = Callable[[Callable[[], None]], object]

_PATIENCE_SECONDS = 1  # of a signal handler, with an earlier call that has no inputs yet


class _Turn(Job[T]):
    turns: "Turns"
    key: Hashable
    begin: Begin  # may be called twice, as only one claims the call
    needs: Cell[Any] | None

    def start(self) -> None:
        self.turns._advance(self.key)

    def end_like(self, other: Cell[T]) -> None:
        self._end(other.value, other.failure)


class Turns:
    """One line for each key. A call that fails or is cancelled holds up no other.

    Joining a line is one step, and whoever comes by moves it on, so it does not matter where a
    signal finds a caller. In a forked child the lines are empty.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._process = lifetime.process
        self._lines: dict[Hashable, list[_Turn[Any]]] = {}
        self._background: dict[Cell[Any], None] = {}  # unfinished calls of `run`, in order
        self._room: Cell[None] = Cell()

    def run(
        self, fn: Callable[..., T], *args: Any, after: Cell[Any] | None = None, key: Hashable = None
    ) -> Cell[T]:
        """`fn(*args)` in the background, in its turn and once `after` has ended well."""
        return self._join(_Turn(fn, args), None, after, key)

    def run_quick(self, fn: Callable[..., T], *args: Any) -> Cell[T]:
        """`fn(*args)` as soon as the call before it ends, or at once if there is none."""
        return self._join(_Turn(fn, args), sheltered, None, None)

    def run_here(self, fn: Callable[[], None], after: Cell[Any] | None, key: Hashable) -> None:
        """`run(...).result()` on this thread, which must be `sheltered`.

        In a signal handler, it stands in for earlier calls whose inputs do not come, since those
        may be the interrupted code's to give. They then end as it does.
        """
        turn, due = _Turn(fn, ()), Cell[Any]()
        turn.subscribe(due.resolve)
        try:
            self._join(turn, due.resolve, after, key)
            while not due.done:
                with suppress(TimeoutError):
                    due.block(_PATIENCE_SECONDS)
                if not due.done:
                    self._stand_in(turn)
            turn._run()
        finally:
            turn.cancel()
            del fn, due
        turn.result()

    def has_room(self, most: int) -> bool:
        """Whether fewer than `most` calls of `run` are unfinished."""
        return len(self._background) < most or self._process is not lifetime.process

    def wait_for_room(self, most: int) -> None:
        while (room := self._room) and not self.has_room(most):
            room.inputs = tuple(self._background)[:1]
            room.block()

    def _join(
        self, turn: _Turn[T], begin: Begin | None, after: Cell[Any] | None, key: Hashable
    ) -> Cell[T]:
        if self._process is not lifetime.process:
            self._reset()
        turn.turns, turn.key, turn.begin, turn.needs = self, key, begin or pool.post, after
        turn.subscribe(self._leave)
        if after is not None:
            turn.after(after)
        lines, new = self._lines, [turn]
        if turn.done:
            return turn
        try:  # these steps make no call, so no other thread and no signal comes between them
            if begin is None:
                self._background[turn] = None
            if key in lines:
                first, last = lines[key][0], lines[key][-1]
                lines[key] += new
                turn.inputs += (first, last)
            else:
                lines[key] = new
            self._advance(key)
        except BaseException:
            self._advance(key)
            raise
        return turn

    def _advance(self, key: Hashable) -> None:
        lines = self._lines
        while self._process is lifetime.process:
            line = lines.get(key)
            if not line:
                return
            if not line[0].done:
                first = line[0]
                needs = first.needs
                if first._call and (needs is None or (needs.done and needs.failure is None)):
                    first.inputs, first.needs = (), None
                    first.begin(first._run)
                return
            if line[0] is line[-1]:
                del lines[key]
            del line[0]

    def _leave(self, turn: Any) -> None:
        turn.needs, turn.begin = None, id  # they would keep its inputs, and itself
        self._background.pop(turn, None)
        self._advance(turn.key)
        new: Cell[None] = Cell()
        room, self._room = self._room, new
        room.resolve(None)

    def _stand_in(self, turn: _Turn[None]) -> None:
        line = list(self._lines.get(turn.key, ()))
        earlier = line[: line.index(turn)] if turn in line else []
        stuck = [other for other in earlier if (needs := other.needs) and not needs.done]
        if stuck and in_signal_handler():
            for other in stuck:
                if other.stop():
                    turn.subscribe(other.end_like)
                    self._lines[turn.key].remove(other)
            self._advance(turn.key)
