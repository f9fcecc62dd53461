"""The contract between a channel and wherever its versions lie."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from float_array._runtime.imports import stable_path
from float_array.checkpoints.runs import VersionId
from float_array.weights.weight_map import WeightMap

DEFAULT_KEEP = 2  # for a new run

# Makes a version current, under a number (None for the next) and a pin, and returns the number.
Commit = Callable[[int | None, str | None], int]

# A version's weights by its number, or None if it has gone.
Opener = Callable[[int], WeightMap | None]


@stable_path
class Version(NamedTuple):
    """Frozen and whole. It stays valid while anyone holds it, or any of its arrays."""

    number: int
    weights: WeightMap


class Watch(Protocol):
    """Misses no change since it was made, and may return for none."""

    def wait(self, seconds: float) -> None: ...

    async def wait_async(self, seconds: float) -> None: ...


class ChannelBackend(Protocol):
    """`take` is called by one thread at a time, and landings run one at a time, in that order."""

    def numbers(self) -> list[int]:
        """Of the versions that are there, oldest first."""

    def newest(self) -> VersionId | None: ...

    def identify(self, number: int) -> VersionId | None:
        """None if there is no such version now."""

    def pinned(self, pin: str) -> int:
        """Raises KeyError."""

    def has_ended(self) -> bool:
        """Whether no version is to come. Raises PendingError if the publisher was lost."""

    def opener(self) -> Opener:
        """For one reader, which may remember what makes the next version cheaper."""

    def watch(self) -> Watch: ...

    def stage(self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None) -> Commit:
        """Take a snapshot. Each source is frozen, or is in memory and has arrived."""

    def rollback(self, number: int) -> None:
        """Delete the newer versions. Runs in order with the commits. Raises KeyError."""

    def close(self) -> None: ...


def next_number(asked: int | None, newest: VersionId | None) -> int:
    if asked is None:
        return 0 if newest is None else newest.number + 1
    if newest is not None and asked <= newest.number:
        raise ValueError(
            f"Version {asked} does not rise: the channel is at version {newest.number}. "
            "Give a higher number, or none for the next, or call rollback() to repeat a step."
        )
    return asked


def no_version(number: int, numbers: list[int]) -> KeyError:
    return KeyError(
        f"The channel has no version {number}. Its newest are {numbers[-20:]}; "
        "keep= and pin= say which stay."
    )


def holders(pins: Mapping[int, str | None]) -> dict[str, int]:
    """The version that has each pin: the newest of those that were published with it."""
    return {pin: number for number in sorted(pins) if (pin := pins[number]) is not None}


def retained(pins: Mapping[int, str | None], keep: int | None) -> set[int]:
    """Of the versions, each with the pin that it was published with, those that are kept."""
    return {*sorted(pins)[-(keep or 0) :], *holders(pins).values()}
