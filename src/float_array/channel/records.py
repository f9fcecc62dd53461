"""The small file that makes a numbered folder a version, and says what the channel wrote there."""

import json
import re
from typing import NamedTuple

from float_array.checkpoints.formats.delta import DELTA
from float_array.checkpoints.formats.limits import MAX_HEADER_BYTES
from float_array.checkpoints.formats.problems import corrupt, is_count
from float_array.storage.store import Location

RECORD = ".channel.json"

_NUMBERED = re.compile(r"(0|[1-9][0-9]{0,18})/")
_FILE_NAME = re.compile(r"\w[\w.-]*")


class Record(NamedTuple):
    files: dict[str, int]  # the size of each
    nbytes: int  # of its tensors
    pin: str | None  # that it was published with
    base: int | None  # of its delta, if it has one
    deltas: bool  # whether the next version may be a delta of it

    @property
    def is_full(self) -> bool:
        return bool(self.files.keys() - {DELTA})

    def encoded(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def read_record(folder: Location) -> Record | None:
    """None if the folder is no version."""
    try:
        file = folder.child(RECORD).open()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        fields = json.loads(file.head(MAX_HEADER_BYTES))
        record = Record(*[fields[name] for name in Record._fields])
        numbers = [*record.files.values(), record.nbytes, record.base or 0]
        fits = all(map(is_count, numbers)) and all(map(_FILE_NAME.fullmatch, record.files))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        fits = False
    if not fits or not isinstance(record.pin, str | None):
        raise corrupt(file, "it is not the record of a version")
    return record


def numbered(place: Location) -> list[int]:
    """The folders that may be versions, in order."""
    names = place.store.names(place.path) or ()
    return sorted(int(name[:-1]) for name in names if _NUMBERED.fullmatch(name))


def is_version(place: Location, number: int) -> bool:
    return place.child(f"{number}/{RECORD}").exists()


def newest_in(place: Location) -> int | None:
    numbers = numbered(place)
    while True:
        found = next((n for n in reversed(numbers) if is_version(place, n)), None)
        # One that went between the listing and the look at it gave way to one that was not listed.
        if found == max(numbers, default=None) or numbers == (numbers := numbered(place)):
            return found


def records_in(place: Location) -> dict[int, Record]:
    records = {number: read_record(place.child(str(number))) for number in numbered(place)}
    return {number: record for number, record in records.items() if record is not None}
