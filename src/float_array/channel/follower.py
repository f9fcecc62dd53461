"""Waits for the versions of a channel, on behalf of `Channel.get` and `Channel.follow`."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

from float_array._runtime import process_hooks
from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.cell import Cell
from float_array._runtime.jobs import spawn
from float_array._runtime.pool import pool, thread_state
from float_array.channel.backend import (
    ChannelBackend,
    IsLate,
    Opener,
    Version,
    Watch,
    missing_version_error,
)
from float_array.checkpoints.runs import VersionId
from float_array.errors import FormatError, PendingError
from float_array.storage.remote.errors import Transient

_ROLLBACK_WAIT_SECONDS = 0.1


class _Deadline:
    """The time limit of one wait for a channel's next version.

    `description`, such as "No version 3", starts the message of the TimeoutError.
    """

    def __init__(self, timeout: float | None, description: str) -> None:
        self._timeout, self._description = timeout, description
        self._end = math.inf if timeout is None else time.monotonic() + timeout
        self.outage: str | None = None  # why the channel's server cannot be reached at present

    def has_passed(self) -> bool:
        return time.monotonic() >= self._end

    def expire(self) -> None:
        self._end = -math.inf

    def remaining(self) -> float:
        if (seconds := self._end - time.monotonic()) > 0:
            return seconds
        verb, cause = ("received", f" {self.outage}") if self.outage else ("published", "")
        raise TimeoutError(f"{self._description} was {verb} within {self._timeout} s.{cause}")

    def wait(self, watch: Watch) -> None:
        seconds = min(self.remaining(), 0.05) if thread_state.check else self.remaining()
        released = pool.release_slot()
        try:
            watch.wait(seconds)
        finally:
            if released:
                pool.reacquire_slot()
        check_cancelled()


def _open_version(
    backend: ChannelBackend, found: VersionId, opener: Opener, pending: bool, is_late: IsLate
) -> Version | None:
    """Open the weights of a channel version, or return None if it was just pruned or replaced."""
    weights = opener(found.number, pending, is_late)
    if weights is None or backend.identify(found.number) not in (found, None):
        return None
    return Version(found.number, weights)


def get(
    backend: ChannelBackend, wanted: int | str | None, timeout: float | None, pending: bool
) -> Version:
    """Block until a channel has the version `wanted`, and return that version with its weights.

    `wanted` is a version number, the name of a pin, or None for the newest version.
    """
    what, backend = "version" if wanted is None else f"version {wanted}", backend.for_follower()
    deadline, watch, removed = _Deadline(timeout, f"No {what}"), backend.watch(), None
    while True:
        try:
            deadline.outage = None
            ended, found = backend.has_ended(), _find(backend, wanted, removed)
            if found is not None and found != removed:
                opener = backend.opener()
                if version := _open_version(backend, found, opener, pending, deadline.has_passed):
                    return version
                removed = found
                continue
            if ended:
                raise KeyError(f"The channel was closed with no {what}.")
        except Transient as error:
            deadline.outage = str(error)
        deadline.wait(watch)


def _find(
    backend: ChannelBackend, wanted: int | str | None, removed: VersionId | None
) -> VersionId | None:
    """Return the ID of the version `wanted`, or None if it has not been published yet."""
    while isinstance(wanted, str):
        if found := backend.identify(backend.pinned(wanted)):  # or else the pin has just moved
            return found
    newest = backend.newest()
    if wanted is None or newest is None:
        return newest
    if wanted > newest.number:
        return None
    if (found := backend.identify(wanted)) in (None, removed):
        raise missing_version_error(wanted, backend.numbers())
    return found


class _Found(NamedTuple):
    """A new version that a follower has found, with its weights or the error from opening them."""

    id: VersionId
    outcome: Version | Exception


class Following:
    """The iterator that `Channel.follow` returns, for use with `for` or `async for`.

    Each step waits until the channel's newest version changes, and then returns that `Version`. An
    `async for` loop does not block the event loop. You can keep iterating after a timeout. After a
    FormatError or a PermissionError, the iterator continues with the next version that can be read,
    and does not raise the same error again.

    Raises:
        TimeoutError: A step waited for longer than the `timeout` that was given to `follow`.
        FormatError: A file of the newest version is corrupt or missing.
        PermissionError: This process may not read the newest version.
        PendingError: The publisher of a channel in shared memory has died.
        ConnectionError: The channel's server has been unreachable for two minutes. You can keep
            iterating, which tries for two more.
    """

    def __init__(
        self,
        backend: ChannelBackend,
        after: int | None,
        timeout: float | None,
        pending: bool,
        is_closed: Callable[[], bool],
    ) -> None:
        self._backend = backend = backend.for_follower()
        self._timeout, self._pending, self._is_closed = timeout, pending, is_closed
        self._after = -1 if after is None else after
        self._last: VersionId | None = None  # the last version that was returned or skipped
        self._opener = backend.opener()
        self._last_error: str | None = None
        self._found: _Found | None = None  # a version that was opened, and not yet returned
        self._job: Cell[_Found | bool] | None = None  # the latest poll of an `async for`
        self._watch: tuple[object, Watch] | None = None  # with the process that created it
        if after is not None:  # to notice a rollback that comes before the first step
            with suppress(OSError, PendingError):  # the first step raises the same error
                newest = backend.newest()
                self._last = newest if newest and newest.number <= after else None

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Version:
        deadline, watch = self._start_step()
        while not (found := self._poll(deadline)):
            deadline.wait(watch)
        return self._deliver(found, StopIteration)

    async def __anext__(self) -> Version:
        deadline, watch = self._start_step()
        try:
            while True:
                # The poll of a cancelled step may still be running, and this step continues it.
                earlier = None if self._job is None or self._job.poll() else self._job
                self._job = spawn(self._poll, deadline, after=earlier)
                if found := await self._job:
                    self._job = None
                    return self._deliver(found, StopAsyncIteration)
                await watch.wait_async(deadline.remaining())
        finally:
            deadline.expire()

    def _start_step(self) -> tuple[_Deadline, Watch]:
        if self._watch is None or self._watch[0] is not process_hooks.process:
            self._watch = process_hooks.process, self._backend.watch()
        return _Deadline(self._timeout, "No newer version"), self._watch[1]

    def _poll(self, deadline: _Deadline) -> _Found | bool:
        """Open the channel's newest version if it is new, or else return whether the channel ended.

        This does not mark the version as seen, so a caller that is cancelled gets it next time.
        """
        try:
            deadline.outage = None
            return self._look(lambda: deadline.has_passed() or self._is_closed())
        except Transient as error:
            deadline.outage = str(error)
            return self._is_closed()

    def _look(self, is_late: IsLate) -> _Found | bool:
        ended, removed = self._has_ended(), None
        while (newest := self._backend.newest()) and newest not in (self._last, removed):
            if self._found is not None and self._found.id == newest:
                return self._found
            self._found = None
            if self._last is not None and newest.number <= self._last.number:
                # A rollback or a deletion takes several steps, so let it finish.
                time.sleep(_ROLLBACK_WAIT_SECONDS)
                ended = self._has_ended()
                if (now := self._backend.newest()) != newest:
                    if now is None or now == self._last or now.number <= newest.number:
                        continue
                    newest = now  # the run is growing again, so the rollback has finished
            elif newest.number <= self._after:
                self._last = newest
                break
            try:
                version = _open_version(self._backend, newest, self._opener, self._pending, is_late)
                if version is not None:
                    self._found = _Found(newest, version)
                    return self._found
            except (FormatError, PermissionError) as error:
                if str(error) != self._last_error:
                    return _Found(newest, error)
                self._last = newest
            removed = newest
        return ended

    def _has_ended(self) -> bool:
        return self._is_closed() or self._backend.has_ended()

    def _deliver(self, found: _Found | bool, end: type[Exception]) -> Version:
        if isinstance(found, bool):
            raise end
        self._last, self._after, self._found = found.id, -1, None
        if isinstance(found.outcome, Version):
            return found.outcome
        self._last_error = str(found.outcome)
        raise found.outcome
