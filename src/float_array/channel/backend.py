"""The contract between `Channel` and the backends that store its versions."""

import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, Self

from float_array._runtime.imports import stable_path
from float_array.checkpoints.runs import VersionId
from float_array.errors import FormatError
from float_array.formats.registry import format_of
from float_array.storage.file import RandomAccessFile
from float_array.weights.weight_map import WeightMap

DEFAULT_KEEP = 2  # for a new run

# Commits a staged version, given its number (None for the next) and its pin. Returns the number.
Commit = Callable[[int | None, str | None], int]

# Returns whether a follower has passed its timeout, or has stopped waiting for another reason.
IsLate = Callable[[], bool]


class Opener(Protocol):
    """Opens the weights of the version with a given number. Returns None if it has been removed.

    With `pending`, the arrays may still be on their way. An opener whose server has stalled raises
    `Transient` once `is_late()` is true.
    """

    def __call__(
        self, number: int, pending: bool = False, is_late: IsLate = bool
    ) -> WeightMap | None: ...


@stable_path
class Version(NamedTuple):
    """One complete version of the weights in a channel, as `get` and `follow` return it.

    The weights remain valid while you hold any of their arrays, even if the version is pruned.

    Attributes:
        number: The number that the version was published with.
        weights: The version's frozen weights.
    """

    number: int
    weights: WeightMap


class Watch(Protocol):
    """Lets a follower sleep until a channel changes. It misses no change, but may wake early."""

    def wait(self, seconds: float) -> None: ...

    async def wait_async(self, seconds: float) -> None: ...


class ChannelBackend(Protocol):
    """Stores the versions of a channel, in shared memory, in a store or on a server.

    Only one thread at a time calls `stage`. Commits run one at a time, in the order of staging.
    """

    def for_follower(self) -> Self:
        """Return the backend for one `get` or `follow` to use, which may have state of its own."""

    def numbers(self) -> list[int]:
        """Return the numbers of the existing versions, oldest first."""

    def newest(self) -> VersionId | None: ...

    def identify(self, number: int) -> VersionId | None:
        """Return the ID of the version that now has this number, or None if there is none.

        A number can be used again after a rollback, and the ID tells such versions apart.
        """

    def pins(self, skip_damaged: bool = False) -> dict[str, int]:
        """Map each pin's name to the number of the version that has it."""

    def pinned(self, pin: str) -> int:
        """Return the number of the version pinned under the name `pin`, or raise KeyError."""

    def has_ended(self) -> bool:
        """Return whether no more versions will come. Raise PendingError if the publisher died.

        A follower calls this first whenever it looks for a change. So a remote backend can ask its
        server here, raise `Transient` while that is down, and answer other calls from the reply.
        """

    def opener(self) -> Opener:
        """Return a function that opens a version's weights by number, for use by one follower.

        The function may cache the last version that it read, in order to apply deltas to it.
        """

    def watch(self) -> Watch: ...

    def stage(self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None) -> Commit:
        """Take a snapshot of the weights, and return a function that commits it as a new version.

        Each array in `weights` must be either frozen, or ready and in host memory.
        """

    def rollback(self, number: int) -> None:
        """Delete the versions after `number`, or raise KeyError. Runs in order with the commits."""

    def close(self) -> None: ...


def is_url(place: object) -> bool:
    """Return whether a channel's location is on a web server."""
    return isinstance(place, str) and re.match("https?://", place, re.IGNORECASE) is not None


def require_channel_format(file: RandomAccessFile) -> None:
    """Refuse weights in a format that no channel writes, so that no outside pickle is parsed."""
    if (found := format_of(file)) is not None and found.name not in ("safetensors", "delta"):
        raise FormatError(
            f"{file.name} is in the {found.name} format, but a channel has only safetensors "
            "files and deltas. Publish the weights again."
        )


def next_number(requested: int | None, newest: VersionId | None) -> int:
    """Return the number for a new version. Raise ValueError if `requested` is too low."""
    if requested is None:
        return 0 if newest is None else newest.number + 1
    if newest is not None and requested <= newest.number:
        raise ValueError(
            f"Version {requested} must be greater than the latest version, {newest.number}. "
            "Give a higher number, or none for the next, or call rollback() to repeat a step."
        )
    return requested


def missing_version_error(number: int, numbers: list[int]) -> KeyError:
    return KeyError(
        f"The channel has no version {number}. Its newest are {numbers[-20:]}; "
        "keep= and pin= decide which versions are not pruned."
    )


def pinned_versions(pins: Mapping[int, str | None]) -> dict[str, int]:
    """Map each pin name, such as "best", to the newest version that was published with that pin.

    `pins` gives the pin name that each version number was published with, or None.
    """
    return {pin: number for number in sorted(pins) if (pin := pins[number]) is not None}


def retained(pins: Mapping[int, str | None], keep: int | None) -> set[int]:
    """Return the numbers of the versions to keep: the newest `keep`, and those that are pinned.

    `pins` gives the pin name that each version number was published with, or None.
    """
    return {*sorted(pins)[-(keep or 0) :], *pinned_versions(pins).values()}
