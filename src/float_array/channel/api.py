"""`Channel`: the order of publishes, and what is the same wherever versions lie."""

import os
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from operator import index
from types import EllipsisType
from typing import Any, Self

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.cell import Cell
from float_array._runtime.failure import Failure, log
from float_array._runtime.futures import CellFuture
from float_array._runtime.imports import stable_path
from float_array._runtime.messages import call_with_tensor_note, quoted
from float_array._runtime.process_hooks import after_fork
from float_array._runtime.serial_queue import SerialQueue
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.channel import follower
from float_array.channel.backend import DEFAULT_KEEP, ChannelBackend, Version, next_number
from float_array.channel.shm.backend import ShmBackend
from float_array.channel.store.backend import StoreBackend
from float_array.checkpoints.at_exit import expect_before_exit
from float_array.checkpoints.distributed.save import Collective, is_collective
from float_array.errors import DTypeError
from float_array.sources.base import InMemory
from float_array.sources.foreign.torch_tensors import CpuTensor, brief_view, require_storage
from float_array.sources.materialize import snapshot
from float_array.weights.ties import map_distinct, pending_of
from float_array.weights.weight_map import WeightMap, as_weights

_MOST_IN_FLIGHT = 2
_MOST_FAILURES = 100  # that are kept for `close`


class Channel:
    """Numbered versions of a weight map: one side publishes, and any number follow.

    With no `place`, versions lie in shared memory, and the channel reaches any process of this
    user on this machine by pickle. With one, version 12 is the model folder `place/12`.

    The newest `keep` versions stay, and those that are pinned; None keeps all. If it is omitted,
    it is what the run was last published with, and 2 for a new run. `deltas` stores only the bits
    that changed, and costs the publisher one copy of the weights.
    """

    def __init__(
        self,
        place: str | os.PathLike[str] | None = None,
        *,
        keep: int | EllipsisType | None = ...,
        deltas: bool = False,
        max_shard_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if keep is not None and not isinstance(keep, EllipsisType):
            keep = _counted("keep", keep, least=1)
        if place is not None:
            self._open(StoreBackend(place, keep, deltas, max_shard_size, storage_options))
        elif deltas or max_shard_size is not None or storage_options is not None:
            raise ValueError(
                "deltas, max_shard_size and storage_options are for a channel in a place, such as "
                'Channel("runs/a"). In memory, followers map the pages that the publisher filled.'
            )
        else:
            self._open(ShmBackend.new(DEFAULT_KEEP if isinstance(keep, EllipsisType) else keep))

    def _open(self, shelf: ChannelBackend) -> None:
        self._shelf, self._turns, self._closed = shelf, SerialQueue(), False
        self._taking = threading.Lock()  # never on the main thread, so no signal finds it held
        self._has_ended = False  # it is closed, and its publishes are done
        self._failures: list[Failure] = []  # of publishes, which nobody had read when last seen
        self._unlogged: list[Failure] = []
        _channels.add(self)

    def publish(
        self,
        weights: Any,
        *,
        version: int | None = None,
        metadata: Mapping[str, str] | None = None,
        pin: str | None = None,
        group: Any = None,
        side_files_from: str | os.PathLike[str] | None = None,
    ) -> CellFuture[int]:
        """Publish a map or a tree. Returns an awaitable Future of its number.

        It has the values of now when it returns, and waits only while two are in flight. Versions
        land in the order of their calls. `version` must rise, or it is a ValueError, and is the
        last plus one by default. `pin` keeps this version until another takes that name.
        `side_files_from` names a model whose config and tokenizer become part of the version.

        With DTensors or a `group`, every rank of the group makes this call, as for `save`.
        """
        if not is_collective(weights, group):
            live = as_weights(weights)
            return CellFuture(self._publish(live, version, metadata, pin, side_files_from, None))
        with Collective(group) as ranks:
            if not isinstance(self._shelf, StoreBackend) or self._shelf.has_deltas:
                raise ValueError(
                    "Ranks publish together only to a channel in a folder that they all see, with "
                    "no deltas. For this one, gather the weights, and publish from one rank."
                )
            live = ranks.stage(weights, self._shelf.place)
            cell = self._publish(live, version, metadata, pin, side_files_from, ranks)
            return CellFuture(cell, cancellable=False)

    def _publish(
        self,
        live: WeightMap,
        version: int | None,
        metadata: Mapping[str, str] | None,
        pin: str | None,
        side_files: str | os.PathLike[str] | None,
        ranks: Collective | None,
    ) -> Cell[int]:
        asked = None if version is None else _counted("version", version, least=0)
        if pin is not None and not (isinstance(pin, str) and pin):
            raise ValueError(f'A pin is a name, such as "best", not {pin!r}.')
        live.metadata.update(metadata or {})
        for key, value in live.metadata.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise DTypeError(
                    f"Metadata maps strings to strings, and {quoted(key)} does not. "
                    "Use str(), or put the value in a nested tree."
                )
        self._turns.wait_for_capacity(_MOST_IN_FLIGHT)
        self._log_failures()
        live = live._derive(map_distinct(_within_reach, live).items())
        while (cell := run_shielded(self._begin, live, asked, pin, side_files, ranks)) is None:
            self._turns.wait_for_capacity(_MOST_IN_FLIGHT)
        return cell

    def _begin(
        self,
        live: WeightMap,
        asked: int | None,
        pin: str | None,
        side_files: str | os.PathLike[str] | None,
        ranks: Collective | None,
    ) -> Cell[int] | None:
        with self._taking:
            self._require_open()
            if not self._turns.has_capacity(_MOST_IN_FLIGHT):
                return None
            if asked is not None:
                next_number(asked, self._shelf.newest())
            if ranks is not None:  # it waits for the arrays itself, to tell the others if one fails
                assert isinstance(self._shelf, StoreBackend)
                commit, inputs = self._shelf.take_together(live, side_files, ranks), None
            else:
                commit, inputs = self._shelf.stage(live, side_files), pending_of(live)
            cell = self._turns.run(commit, asked, pin, after=inputs)
            expect_before_exit(cell, live, f"the channel in {self._shelf}")
            # Urgent, so that it has run before the next call in the queue, which may be `close`.
            cell.subscribe(partial(_note_failure, self._unlogged), urgent=True)
            return cell

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("The channel is closed, so nothing more can be published to it.")

    def _log_failures(self) -> None:
        """A long run hears of a failed publish at the next one, and not only at its end."""
        new = [self._unlogged.pop(0) for _ in self._unlogged[:]]
        for failure in new:
            if not failure.seen:
                log.error("A publish to %s failed: %r", self._shelf, failure.error)
        self._failures = [x for x in self._failures + new if not x.seen][:_MOST_FAILURES]

    def rollback(self, version: int) -> None:
        """Delete the versions that are newer than `version`, so that their steps can be repeated.

        Waits for the publishes in flight. A follower's next item is then `version`. Raises KeyError
        if there is no such version.
        """
        number = _counted("version", version, least=0)

        def begin() -> Cell[None]:
            with self._taking:
                self._require_open()
                return self._turns.run(self._shelf.rollback, number)

        run_shielded(begin).result()

    def get(self, version: int | str | None = None, *, timeout: float | None = None) -> Version:
        """The newest version, the one with a number, or the one with a pin.

        Waits for a first version, or a number still to come, and raises TimeoutError after
        `timeout` seconds. Raises KeyError for one that is gone, and for an unknown pin.
        """
        wanted = version if version is None or isinstance(version, str) else index(version)
        return follower.get(self._shelf, wanted, timeout)

    def versions(self) -> list[int]:
        """The numbers that `get` can give now, oldest first. Never waits for one."""
        return self._shelf.numbers()

    def follow(
        self, *, after: int | None = None, timeout: float | None = None
    ) -> follower.Following:
        """The newest version, each time that it changes, in `for` or `async for`.

        After a rollback or a restart of the run, that may have a lower number. It starts past the
        number `after`, and each step raises TimeoutError after `timeout` seconds. It ends once this
        object is closed. In memory it also ends once the publisher has closed the channel, and
        raises if the publisher dies.
        """
        start = None if after is None else index(after)
        return follower.Following(self._shelf, start, timeout, lambda: self._has_ended)

    def close(self) -> None:
        """Wait for the publishes in flight, refuse more, and end this object's `follow` loops.

        Raises the error of the first failed publish whose future nobody has read. Kept versions
        can still be read.
        """
        self._close()
        failures, self._failures = self._failures + self._unlogged, []
        del self._unlogged[:]
        if unread := [failure for failure in failures if not failure.seen]:
            raise unread[0].read()

    def _close(self) -> None:
        run_shielded(self._end).result()
        self._has_ended = True

    def _end(self) -> Cell[None]:
        with self._taking:
            self._closed = True
            return self._turns.run(self._shelf.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close() if error is None else self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_channel, (self._shelf,)

    def __repr__(self) -> str:
        return f"<Channel in {self._shelf}>"


def _note_failure(failures: list[Failure], cell: Cell[int]) -> None:
    if cell.failure is not None:
        failures.append(cell.failure)


def _counted(what: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not least <= index(value) < 1 << 63:
        raise ValueError(f"{what} is a whole number of at least {least}, or None, not {value!r}.")
    return index(value)


def _within_reach(name: str, array: BaseFloatArray) -> BaseFloatArray:
    """Frozen, or in memory. The rest is copied on this thread, whose GPU stream counts."""
    source = array._fa_source
    if source.frozen:
        return wrap(source)
    if isinstance(settled := source.resolve_nowait(), CpuTensor):
        call_with_tensor_note(name, require_storage, settled.tensor)
        return wrap(InMemory(brief_view(settled.tensor), frozen=False))
    if source.pending is None and (values := source.peek()) is not None:
        return wrap(InMemory(values, frozen=False))
    return wrap(call_with_tensor_note(name, snapshot, source, True))


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


@stable_path
def _restore_channel(shelf: ChannelBackend) -> Channel:
    for channel in list(_channels):
        if channel._shelf is shelf:  # it has come home, and its publishes must keep one order
            return channel
    channel = object.__new__(Channel)
    channel._open(shelf)
    return channel


@after_fork
def _unlock() -> None:
    for channel in list(_channels):
        channel._taking = threading.Lock()
