"""`Channel`: the order of publishes, and what is the same wherever versions lie."""

import os
import threading
import weakref
from collections.abc import Mapping
from operator import index
from typing import Any, Self

from float_array._runtime.cell import Cell
from float_array._runtime.futures import CellFuture
from float_array._runtime.lifetime import after_fork
from float_array._runtime.naming import noting
from float_array._runtime.scope import sheltered
from float_array._runtime.text import quoted
from float_array._runtime.turns import Turns
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.named import map_distinct, pending_of
from float_array.arrays.weight_map import WeightMap, as_weights
from float_array.channel import following
from float_array.channel.memory import MemoryShelf
from float_array.channel.place import PlaceShelf
from float_array.channel.shelf import Shelf, Version, next_number
from float_array.checkpoints.collective import Collective, is_collective
from float_array.errors import DTypeError
from float_array.sources.foreign.torch_tensors import CpuTensor, brief_view, require_storage
from float_array.sources.keeping import snapshot
from float_array.sources.source import InMemory

_MOST_IN_FLIGHT = 2


class Channel:
    """Numbered versions of a weight map: one side publishes, and any number follow.

    With no `place`, versions lie in shared memory, and the channel reaches any process of this
    user on this machine by pickle. With one, version 12 is the model folder `place/12`.

    The newest `keep` versions stay, and those that are pinned; None keeps all. `deltas` stores
    only the bits that changed, and costs the publisher one copy of the weights.
    """

    def __init__(
        self,
        place: str | os.PathLike[str] | None = None,
        *,
        keep: int | None = 2,
        deltas: bool = False,
        max_shard_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        keep = None if keep is None else _counted("keep", keep, least=1)
        if place is not None:
            self._open(PlaceShelf(place, keep, deltas, max_shard_size, storage_options))
        elif deltas or max_shard_size is not None or storage_options is not None:
            raise ValueError(
                "deltas, max_shard_size and storage_options are for a channel in a place, such as "
                'Channel("runs/a"). In memory, followers map the pages that the publisher filled.'
            )
        else:
            self._open(MemoryShelf.new(keep))

    def _open(self, shelf: Shelf) -> None:
        self._shelf, self._turns, self._closed = shelf, Turns(), False
        self._taking = threading.Lock()  # never on the main thread, so no signal finds it held
        _channels.add(self)

    def publish(
        self,
        weights: Any,
        *,
        version: int | None = None,
        metadata: Mapping[str, str] | None = None,
        pin: str | None = None,
        group: Any = None,
    ) -> CellFuture[int]:
        """Publish a map or a tree. Returns an awaitable Future of its number.

        It has the values of now when it returns, and waits only while two are in flight. Versions
        land in the order of their calls. `version` must rise, or it is a ValueError, and is the
        last plus one by default. `pin` keeps this version until another takes that name.

        With DTensors or a `group`, every rank of the group makes this call, as for `save`.
        """
        if not is_collective(weights, group):
            return CellFuture(self._publish(as_weights(weights), version, metadata, pin, None))
        with Collective(group) as ranks:
            if not isinstance(self._shelf, PlaceShelf) or self._shelf.has_deltas:
                raise ValueError(
                    "Ranks publish together only to a channel in a folder that they all see, with "
                    "no deltas. For this one, gather the weights, and publish from one rank."
                )
            live = ranks.take(weights, self._shelf.place)
            return CellFuture(self._publish(live, version, metadata, pin, ranks), cancellable=False)

    def _publish(
        self,
        live: WeightMap,
        version: int | None,
        metadata: Mapping[str, str] | None,
        pin: str | None,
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
        self._turns.wait_for_room(_MOST_IN_FLIGHT)
        live = live._derive(map_distinct(_within_reach, live).items())
        while (cell := sheltered(self._begin, live, asked, pin, ranks)) is None:
            self._turns.wait_for_room(_MOST_IN_FLIGHT)
        return cell

    def _begin(
        self, live: WeightMap, asked: int | None, pin: str | None, ranks: Collective | None
    ) -> Cell[int] | None:
        with self._taking:
            if self._closed:
                raise ValueError("The channel is closed, so nothing more can be published to it.")
            if not self._turns.has_room(_MOST_IN_FLIGHT):
                return None
            if asked is not None:
                next_number(asked, self._shelf.newest())
            if ranks is not None:  # it waits for the arrays itself, to tell the others if one fails
                assert isinstance(self._shelf, PlaceShelf)
                return self._turns.run(self._shelf.take_together(live, ranks), asked, pin)
            return self._turns.run(self._shelf.take(live), asked, pin, after=pending_of(live))

    def get(self, version: int | str | None = None, *, timeout: float | None = None) -> Version:
        """The newest version, the one with a number, or the one with a pin.

        Waits for a first version, or a number still to come, and raises TimeoutError after
        `timeout` seconds. Raises KeyError for one that is gone, and for an unknown pin.
        """
        wanted = version if version is None or isinstance(version, str) else index(version)
        return following.get(self._shelf, wanted, timeout)

    def versions(self) -> list[int]:
        """The numbers that `get` can give now, oldest first. Never waits for one."""
        return self._shelf.numbers()

    def follow(
        self, *, after: int | None = None, timeout: float | None = None
    ) -> following.Following:
        """The newest version, then each time the newest that is newer, in `for` or `async for`.

        It starts past the number `after`, and each step raises TimeoutError after `timeout`
        seconds. In memory it ends once the publisher has closed the channel, and raises if the
        publisher dies.
        """
        return following.Following(self._shelf, None if after is None else index(after), timeout)

    def close(self) -> None:
        """Wait for the publishes in flight, and refuse more. Kept versions can still be read."""
        sheltered(self._end).result()

    def _end(self) -> Cell[None]:
        with self._taking:
            self._closed = True
            return self._turns.run(self._shelf.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._shelf,)

    def __repr__(self) -> str:
        return f"<Channel in {self._shelf}>"


def _counted(what: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not least <= index(value) < 1 << 63:
        raise ValueError(f"{what} is a whole number of at least {least}, or None, not {value!r}.")
    return index(value)


def _within_reach(name: str, array: BaseFloatArray) -> BaseFloatArray:
    """Frozen, or in memory. The rest is copied on this thread, whose GPU stream counts."""
    source = array._fa_source
    if source.frozen:
        return wrap(source)
    if isinstance(settled := source.settled(), CpuTensor):
        noting(name, require_storage, settled.tensor)
        return wrap(InMemory(brief_view(settled.tensor), frozen=False))
    if source.pending is None and (values := source.resident()) is not None:
        return wrap(InMemory(values, frozen=False))
    return wrap(noting(name, snapshot, source, True))


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _arrive(shelf: Shelf) -> Channel:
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
