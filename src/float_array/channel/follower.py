"""Waiting for versions."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

from float_array._runtime import process_hooks
from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.jobs import spawn
from float_array._runtime.pool import here, pool
from float_array.channel.backend import ChannelBackend, Opener, Version, Watch, no_version
from float_array.checkpoints.runs import VersionId
from float_array.errors import FormatError, PendingError

_SETTLING_SECONDS = 0.1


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
        stepped = pool.release_slot()
        try:
            watch.wait(seconds)
        finally:
            if stepped:
                pool.reacquire_slot()
        check_cancelled()


def _opened(shelf: ChannelBackend, found: VersionId, opener: Opener) -> Version | None:
    """None if it was pruned, or replaced under its number, before it was open."""
    weights = opener(found.number)
    if weights is None or shelf.identify(found.number) not in (found, None):
        return None
    return Version(found.number, weights)


def get(shelf: ChannelBackend, wanted: int | str | None, timeout: float | None) -> Version:
    what = "version" if wanted is None else f"version {wanted}"
    deadline, watch, gone = _Deadline(timeout, f"No {what}"), shelf.watch(), None
    while True:
        over = shelf.has_ended()
        found = shelf.identify(shelf.pinned(wanted)) if isinstance(wanted, str) else shelf.newest()
        if isinstance(wanted, int):
            is_due = found is not None and wanted <= found.number
            found = shelf.identify(wanted) if is_due else None
            if is_due and found in (None, gone):
                raise no_version(wanted, shelf.numbers())
        if found is not None and found != gone:
            if (version := _opened(shelf, found, shelf.opener())) is not None:
                return version
            gone = found
            continue
        if isinstance(wanted, str) and found is None:  # the pin has just moved
            continue
        if over:
            raise KeyError(f"The channel was closed with no {what}.")
        deadline.wait(watch)


class _Found(NamedTuple):
    id: VersionId
    outcome: Version | Exception


class Following:
    """The newest version, each time that it changes. For `for` and `async for`.

    It goes on after a TimeoutError. After a FormatError or a PermissionError it goes on at the next
    version that can be read, and does not raise the same error again.
    """

    def __init__(
        self,
        shelf: ChannelBackend,
        after: int | None,
        timeout: float | None,
        is_closed: Callable[[], bool],
    ) -> None:
        self._shelf, self._timeout, self._is_closed = shelf, timeout, is_closed
        self._after = -1 if after is None else after
        self._last: VersionId | None = None  # that was given or passed over
        self._opener = shelf.opener()
        self._damage: str | None = None
        self._watch: tuple[object, Watch] | None = None  # and the process that it is of
        if after is not None:  # to notice a rollback that comes before the first step
            with suppress(OSError, PendingError):  # the first step raises it
                newest = shelf.newest()
                self._last = newest if newest and newest.number <= after else None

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
        if self._watch is None or self._watch[0] is not process_hooks.process:
            self._watch = process_hooks.process, self._shelf.watch()
        return _Deadline(self._timeout, "No newer version"), self._watch[1]

    def _look(self) -> _Found | bool:
        """True at the end, and False for nothing yet. A caller that is cancelled loses nothing."""
        ended, gone = self._is_closed() or self._shelf.has_ended(), None
        while (newest := self._shelf.newest()) is not None and newest not in (self._last, gone):
            if self._last is not None and newest.number <= self._last.number:
                # A rollback or a deletion takes several steps, so let it finish.
                time.sleep(_SETTLING_SECONDS)
                if self._shelf.newest() != newest:
                    continue
            elif newest.number <= self._after:
                self._last = newest
                break
            try:
                if (version := _opened(self._shelf, newest, self._opener)) is not None:
                    return _Found(newest, version)
            except (FormatError, PermissionError) as error:
                if str(error) != self._damage:
                    return _Found(newest, error)
                self._last = newest
            gone = newest
        return ended

    def _give(self, found: _Found | bool, end: type[Exception]) -> Version:
        if isinstance(found, bool):
            raise end
        self._last, self._after = found.id, -1
        if isinstance(found.outcome, Version):
            return found.outcome
        self._damage = str(found.outcome)
        raise found.outcome
