"""Calls that take effect one at a time, in the order in which they were made."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from float_array._runtime import process_hooks
from float_array._runtime.cancel_scope import in_signal_handler, run_shielded
from float_array._runtime.cell import Cell
from float_array._runtime.jobs import Job
from float_array._runtime.pool import pool

T = TypeVar("T")
Begin = Callable[[Callable[[], None]], object]

_PATIENCE_SECONDS = 1  # of a signal handler, with an earlier call that has no inputs yet

# Where to look for a key's first turn and its last: at one end of the list, and only then in all.
_FIRST = slice(1), slice(None)
_LAST = slice(-1, None), slice(None, None, -1)


class _Turn(Job[T]):
    turns: "SerialQueue"
    key: Hashable
    begin: Begin  # may be called twice, as only one claims the call
    needs: Cell[Any] | None

    def start(self) -> None:
        self.turns._advance(self.key)

    def end_like(self, other: Cell[T]) -> None:
        self._end(other.value, other.failure)


class _Lines:
    """All keys share one list, since no atomic step could drop a key's own once it is empty."""

    def __init__(self) -> None:
        self.turns: list[_Turn[Any]] = []
        self.background: dict[Cell[Any], None] = {}  # unfinished calls of `run`, in order
        self.rooms: set[Cell[None]] = set()  # of those who wait for fewer of them

    def find(self, key: Hashable, parts: tuple[slice, slice]) -> _Turn[Any] | None:
        for part in parts:
            for turn in self.turns[part]:  # a copy, which no other thread can shift
                if turn.key == key:
                    return turn
        return None


class SerialQueue:
    """One line for each key. A call that fails or is cancelled holds up no other.

    Joining a line is one step, and whoever comes by moves it on, so it does not matter where a
    signal finds a caller. In a forked child the lines are empty.
    """

    def __init__(self) -> None:
        self._by_process: dict[object, _Lines] = {}

    @property
    def _lines(self) -> _Lines:
        known, process = self._by_process, process_hooks.process
        return known.get(process) or known.setdefault(process, _Lines())

    def run(
        self, fn: Callable[..., T], *args: Any, after: Cell[Any] | None = None, key: Hashable = None
    ) -> Cell[T]:
        """`fn(*args)` in the background, in its turn and once `after` has ended well."""
        return self._join(_Turn(fn, args), None, after, key)

    def run_quick(self, fn: Callable[..., T], *args: Any) -> Cell[T]:
        """`fn(*args)` as soon as the call before it ends, or at once if there is none."""
        return self._join(_Turn(fn, args), run_shielded, None, None)

    def run_here(self, fn: Callable[[], None], after: Cell[Any] | None, key: Hashable) -> None:
        """`run(...).result()` on this thread, which must be `run_shielded`.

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

    def has_capacity(self, most: int) -> bool:
        """Whether fewer than `most` calls of `run` are unfinished."""
        return len(self._lines.background) < most

    def wait_for_capacity(self, most: int) -> None:
        while not self.has_capacity(most):
            room, lines = Cell[None](), self._lines
            room.inputs = tuple(lines.background.copy())[:1]
            try:
                lines.rooms.add(room)
                if not self.has_capacity(most):
                    room.block()
            finally:
                lines.rooms.discard(room)

    def _join(
        self, turn: _Turn[T], begin: Begin | None, after: Cell[Any] | None, key: Hashable
    ) -> Cell[T]:
        lines = self._lines
        turn.turns, turn.key, turn.begin, turn.needs = self, key, begin or pool.post, after
        turn.subscribe(self._leave)
        if after is not None:
            turn.after(after)
        if (first := lines.find(key, _FIRST)) is not None:
            turn.inputs += (first, lines.find(key, _LAST) or first)
        try:  # these steps make no call, so no signal comes between them
            if begin is None:
                lines.background[turn] = None
            lines.turns += (turn,)
            self._enter(turn)
        except BaseException:
            self._enter(turn)
            raise
        return turn

    def _enter(self, turn: _Turn[Any]) -> None:
        if turn.done:  # its inputs failed, and it may have left before it came
            self._leave(turn)
        else:
            self._advance(turn.key)

    def _advance(self, key: Hashable) -> None:
        while (first := (lines := self._lines).find(key, _FIRST)) is not None:
            if not first.done:
                needs = first.needs
                if first._call and (needs is None or (needs.done and needs.failure is None)):
                    first.inputs, first.needs = (), None
                    first.begin(first._run)
                return
            with suppress(ValueError):  # another thread was quicker
                lines.turns.remove(first)

    def _leave(self, turn: Any) -> None:
        turn.inputs, turn.needs, turn.begin = (), None, id  # they would keep its inputs, and itself
        lines = self._lines
        lines.background.pop(turn, None)
        self._advance(turn.key)
        for room in lines.rooms.copy():
            room.resolve(None)

    def _stand_in(self, turn: _Turn[None]) -> None:
        turns = self._lines.turns
        line = [other for other in turns[:] if other.key == turn.key]
        earlier = line[: line.index(turn)] if turn in line else []
        stuck = [other for other in earlier if (needs := other.needs) and not needs.done]
        if stuck and in_signal_handler():
            for other in stuck:
                if other.stop():
                    turns.remove(other)
                    turn.subscribe(other.end_like)
            self._advance(turn.key)
