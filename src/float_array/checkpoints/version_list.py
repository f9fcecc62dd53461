"""The version list of a run: one small file that says which versions the run has.

A web server cannot list a folder in a standard way, so a follower on another machine reads this
file instead. docs/network.md defines its format.
"""

import errno
import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from float_array._runtime.messages import format_list, quoted
from float_array.errors import FormatError
from float_array.formats.validation import is_count
from float_array.storage.store import Location

VERSION_LIST = ".versions.json"  # in the run's folder, next to the numbered folders
MAX_LIST_BYTES = 16 << 20  # enough for a million versions

_FORMAT = 1


class VersionList(NamedTuple):
    """The content of a run's `.versions.json` file."""

    versions: Sequence[int]  # in increasing order
    newest_id: str | None  # the `id` in the newest version's manifest, or None if it is unknown
    pins: Mapping[str, int]  # the number of the version that has each pin
    closed: bool = False  # whether no more versions will come. Only a channel in memory ends

    def encoded(self) -> bytes:
        fields = self._replace(versions=list(self.versions), pins=dict(sorted(self.pins.items())))
        return json.dumps({"format": _FORMAT, **fields._asdict()}).encode() + b"\n"

    @classmethod
    def parse(cls, content: bytes, name: str) -> "VersionList":
        """Parse a version list, and raise FormatError if it is not valid. `name` is the file's."""
        try:
            fields = json.loads(content)
            if is_count(fields["format"]) and fields["format"] > _FORMAT:
                raise FormatError(
                    f"{name} has format {fields['format']}, and only format {_FORMAT} can be read "
                    "here. Upgrade float-array."
                )
            found = cls(*[fields[key] for key in cls._fields])
            if (
                isinstance(found.versions, list)
                and all(map(is_count, [*found.versions, *found.pins.values()]))
                and all(a < b for a, b in pairwise(found.versions))
                and isinstance(found.newest_id, str | None)
                and isinstance(found.closed, bool)
            ):
                return found
        except FormatError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        raise FormatError(
            f"{name} is damaged: it is not a list of versions. Check that the URL names a "
            "channel. The next publish to a channel writes this file again."
        )


def listed_version(location: Location) -> Location | None:
    """Return the version folder that a run's URL means, on a server that cannot list folders.

    The URL names the newest version, or ends in "@" and a pin or a number. Return None if the
    server has no version list there.
    """
    store, path = location.store, location.path.rstrip("/")
    match = re.fullmatch("(.*?)/?@([^/]+)", path)
    run, wanted = Location(store, match[1] if match else path), match and match[2]
    try:
        file = run.child(VERSION_LIST).open()
        found = VersionList.parse(file.head(MAX_LIST_BYTES), file.name)
    except (FileNotFoundError, FormatError):
        return None
    except PermissionError:
        if run.path.count("/") > 2:  # some servers deny every hidden or missing file
            return None
        raise
    numbers = {str(number): number for number in found.versions}
    number = {**found.pins, **numbers}.get(wanted) if wanted else max(found.versions, default=None)
    if number is None:
        what = f"no version or pin {quoted(wanted)}" if wanted else "no version yet"
        text = f"There is {what}. The pins are {format_list(found.pins) or 'none'}, and the newest"
        raise FileNotFoundError(
            errno.ENOENT, f"{text} versions {found.versions[-20:]} in", run.path
        )
    return run.child(str(number))
