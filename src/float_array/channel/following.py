"""Waiting for versions."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

from float_array._runtime import lifetime
from float_array._runtime.pool import here, pool
from float_array._runtime.scope import stop_if_asked
from float_array._runtime.tasks import spawn
from float_array._runtime.text import listed, quoted
from float_array.channel.shelf import Opener, Shelf, Version, Watch
from float_array.errors import FormatError


class _Deadline:
    def __init__(self, timeout: float | None, awaited: str) -> None:
        self._timeout, self._awaited = timeout, awaited
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    def left(self) -> float:
        if (seconds := self._end - time.monotonic()) <= 0:
            raise TimeoutError(f"{self._awaited} was published within {self._timeout} s.")
        return seconds

    def wait(self, watch: Watch) -> None:
        seconds = min(self.left(), 0.05) if here.check else self.left()
        stepped = pool.step_aside()
        try:
            watch.wait(seconds)
        finally:
            if stepped:
                pool.step_back()
        stop_if_asked()


def _opened(find: Callable[[], int | None], opener: Opener) -> Version | None:
    """The version that `find` names. It looks again if that one is pruned before it is open."""
    gone = None
    while (number := find()) is not None and number != gone:
        if (weights := opener(number)) is not None:
            return Version(number, weights)
        gone = number
    return None


def get(shelf: Shelf, wanted: int | str | None, timeout: float | None) -> Version:
    what = "version" if wanted is None else f"version {wanted}"
    find = partial(_pinned, shelf, wanted) if isinstance(wanted, str) else shelf.newest
    deadline, watch = _Deadline(timeout, f"No {what}"), shelf.watch()
    while True:
        over = shelf.has_ended()
        if not isinstance(wanted, int):
            if (version := _opened(find, shelf.opener())) is not None:
                return version
        elif (newest := shelf.newest()) is not None and wanted <= newest:
            if (weights := shelf.opener()(wanted)) is not None:
                return Version(wanted, weights)
            raise KeyError(
                f"The channel has no {what}. Its newest are {shelf.numbers()[-20:]}; "
                "keep= and pin= say which stay."
            )
        if over:
            raise KeyError(f"The channel was closed with no {what}.")
        deadline.wait(watch)


def _pinned(shelf: Shelf, pin: str) -> int:
    if pin not in (pins := shelf.pins()):
        raise KeyError(f"No version has the pin {quoted(pin)}. Pins: {listed(pins) or 'none'}.")
    return pins[pin]


class _Damaged(NamedTuple):
    number: int
    error: FormatError


class Following:
    """The newest version, then each time the newest that is newer. For `for` and `async for`.

    It goes on after a TimeoutError. After a FormatError it goes on at the next version that is
    whole, and does not raise for the same damage again.
    """

    def __init__(self, shelf: Shelf, after: int | None, timeout: float | None) -> None:
        self._shelf, self._timeout = shelf, timeout
        self._after = -1 if after is None else after
        self._opener = shelf.opener()
        self._damage: str | None = None
        self._watch: tuple[object, Watch] | None = None  # and the process that it is of

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Version:
        deadline, watch = self._begin()
        while not (found := self._look()):
            deadline.wait(watch)
        return self._give(found, StopIteration)

    async def __anext__(self) -> Version:
        deadline, watch = self._begin()
        while not (found := await spawn(self._look)):
            await watch.wait_async(deadline.left())
        return self._give(found, StopAsyncIteration)

    def _begin(self) -> tuple[_Deadline, Watch]:
        if self._watch is None or self._watch[0] is not lifetime.process:
            self._watch = lifetime.process, self._shelf.watch()
        return _Deadline(self._timeout, "No newer version"), self._watch[1]

    def _look(self) -> Version | _Damaged | bool:
        """True at the end, and False for nothing yet. A caller that is cancelled loses nothing."""
        ended, number = self._shelf.has_ended(), None

        def find() -> int | None:
            nonlocal number
            number = self._shelf.newest()
            return number if number is not None and number > self._after else None

        try:
            return _opened(find, self._opener) or ended
        except FormatError as error:
            if number is None:
                raise
            if str(error) != self._damage:
                return _Damaged(number, error)
            self._after = number
            return False

    def _give(self, found: Version | _Damaged | bool, end: type[Exception]) -> Version:
        if isinstance(found, bool):
            raise end
        self._after = found.number
        if isinstance(found, Version):
            return found
        self._damage = str(found.error)
        raise found.error
