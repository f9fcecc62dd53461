"""A channel's versions as numbered model folders."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from float_array._runtime.failure import log
from float_array._runtime.loops import sleep
from float_array._runtime.text import printable
from float_array.arrays.weight_map import WeightMap
from float_array.channel import records
from float_array.channel.catching_up import CatchingUp
from float_array.channel.editions import Edition, Editor
from float_array.channel.racks import rack_of
from float_array.channel.records import RECORD, Record, read_record
from float_array.channel.shelf import Landing, holders, next_number, staying
from float_array.checkpoints.collective import Collective
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.folders import MODEL_FILE
from float_array.checkpoints.formats.delta import DELTA
from float_array.checkpoints.saving import Saving
from float_array.errors import FormatError
from float_array.storage.bytes import Held
from float_array.storage.content import Verbatim
from float_array.storage.schemes import locate
from float_array.storage.store import Location


class _Polling:
    def __init__(self, most: float) -> None:
        self._most, self._pause = most, most / 32

    def _next(self, seconds: float) -> float:
        self._pause = min(2 * self._pause, self._most)
        return min(seconds, self._pause)

    def wait(self, seconds: float) -> None:
        time.sleep(self._next(seconds))

    async def wait_async(self, seconds: float) -> None:
        await sleep(self._next(seconds))


class PlaceShelf:
    def __init__(
        self,
        place: str | os.PathLike[str],
        keep: int | None,
        deltas: bool,
        max_shard_size: int | str | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        store, path = locate(place, storage_options)
        if not path:
            raise FileNotFoundError("The channel's place is empty. Name a folder, or give None.")
        self._place = Location(store, store.absolute(path))
        self._rack = rack_of(self._place)
        self._keep, self._options = keep, storage_options
        self._shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        self._editor = Editor(self._place) if deltas else None
        self._records: dict[int, Record] = {}  # as pruning has read them. They never change

    def __reduce__(self) -> tuple[Any, ...]:
        deltas = self._editor is not None
        return PlaceShelf, (self._place.path, self._keep, deltas, self._shard_size, self._options)

    def __str__(self) -> str:
        return printable(self._place.path)

    def numbers(self) -> list[int]:
        return [n for n in records.numbered(self._place) if records.is_version(self._place, n)]

    def newest(self) -> int | None:
        return records.newest_in(self._place)

    def pins(self) -> dict[str, int]:
        while True:
            newest, found = self.newest(), records.records_in(self._place)
            pins = holders({number: record.pin for number, record in found.items()})
            if newest == self.newest():  # or a pin may have moved to a version that was not listed
                return pins

    def has_ended(self) -> bool:
        return False

    def opener(self) -> CatchingUp:
        return CatchingUp(self._place, self._rack)

    def watch(self) -> _Polling:
        return _Polling(self._rack.poll_seconds)

    def take(self, weights: WeightMap) -> Landing:
        weights.metadata.setdefault("format", "pt")  # as a model folder has it
        if self._editor is not None:
            return partial(self._land, self._editor.take(weights))
        return partial(self._land, partial(Edition, weights.nbytes, weights.snapshot()))

    @property
    def place(self) -> Location:
        return self._place

    @property
    def has_deltas(self) -> bool:
        return self._editor is not None

    def take_together(self, weights: WeightMap, ranks: Collective) -> Landing:
        """The same on each rank of a group. The first numbers the version, and prunes."""
        frozen = weights.snapshot()

        def lead(asked: int | None, pin: str | None, whole: WeightMap) -> int:
            return self._land(partial(Edition, whole.nbytes, whole, ranks=ranks), asked, pin)

        return lambda asked, pin: ranks.run(frozen, partial(lead, asked, pin))

    def _land(self, edit: Callable[[], Edition], asked: int | None, pin: str | None) -> int:
        number = next_number(asked, self.newest())
        while asked is None and self._is_foreign(number):
            number += 1
        edition = edit()

        def check() -> None:
            next_number(number, newest := self.newest())
            if edition.full is None and newest != edition.base:
                raise ValueError(
                    f"Version {number} is a delta of version {edition.base}, which is no longer "
                    f"the newest in {self}. Publish it again, and keep to one publisher at a time."
                )

        self._rack.add(number, partial(self._fill, edition, pin), check)
        edition.landed(number)
        try:
            self._rack.remove(self._surplus(), number)
        except OSError as error:  # the version is there, and the next publish tries again
            log.warning("Old versions in %s could not be removed: %s", self, error)
        return number

    def _is_foreign(self, number: int) -> bool:
        store, path = folder = self._place.child(str(number))
        names = store.names(path)
        return folder.exists() if names is None else bool(names) and RECORD not in names

    def _fill(self, edition: Edition, pin: str | None, folder: Location) -> None:
        store, path = folder
        if edition.full is not None:
            destination = Destination(path, MODEL_FILE, is_model_folder=True, store=store)
            Saving(
                edition.full, destination, None, self._shard_size, {}, None, False, edition.ranks
            ).run()
        names = [name for name in store.names(path) or () if name.startswith("model")]
        sizes = {name: folder.child(name).open().size for name in sorted(names)}
        with store.draft(path) as draft:
            if (delta := edition.delta) is not None:
                draft.write(DELTA, delta)
                sizes[DELTA] = delta.size
            record = Record(sizes, edition.nbytes, pin, edition.base, self._editor is not None)
            draft.write(RECORD, Verbatim(Held(record.encoded())))
            draft.publish(*[DELTA] * (delta is not None), RECORD)

    def _surplus(self) -> list[int]:
        """The versions to prune, newest first, so that no delta is ever without its base."""
        if self._keep is None:
            return []
        known, self._records = self._records, {}
        for number in records.numbered(self._place):
            with suppress(FormatError):  # with no record, what to remove is not known
                if record := known.get(number) or read_record(self._place.child(str(number))):
                    self._records[number] = record
        kept = staying({n: record.pin for n, record in self._records.items()}, self._keep)
        for number, record in reversed(self._records.items()):
            if number in kept and not record.is_full and record.base is not None:
                kept.add(record.base)
        return [number for number in reversed(self._records) if number not in kept]

    def close(self) -> None:
        if self._editor is not None:
            self._editor = Editor(self._place)  # without the copy of the weights
