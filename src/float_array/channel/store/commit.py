"""The files of a version that is about to be committed, and what commits them."""

import errno
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from float_array.checkpoints.distributed.save import Collective
from float_array.checkpoints.runs import Manifest
from float_array.storage.checksums import Checksummed


class VersionFiles(NamedTuple):
    contents: dict[str, Checksummed]  # by name
    manifest: Manifest  # without the checksums, which are known once the files are written

    def final_manifest(self) -> bytes:
        checksums = {name: x.checksums.to_json() for name, x in self.contents.items()}
        return self.manifest._replace(checksums=checksums).encoded()


class NewVersion(NamedTuple):
    number: int
    needs: int | None  # the version that it is only a delta of
    files: Callable[[str | None], VersionFiles]  # given a tag for the names of the weights, if any
    check: Callable[[], None]  # raises if the run has moved on
    ranks: Collective | None


class Removal(NamedTuple):
    """Each raises TimeoutError if another writer has overtaken this one since it began."""

    remove: Callable[[int], None]
    replace_manifest: Callable[[int, bytes], None]


class Committer(Protocol):
    """Adds and removes whole versions. A writer may be paused between any two of its steps."""

    poll_seconds: float  # the longest that a follower sleeps between two polls

    def loses_open_files(self) -> bool:
        """Whether a version must be read at once, since pruning would take it from its holder."""

    def add(self, version: NewVersion) -> None:
        """Of the writers that add one number, only one succeeds."""

    def removing(self, is_rollback: bool) -> AbstractContextManager[Removal]:
        """Decide what to remove inside the context."""


def in_the_way(number: int, path: str) -> FileExistsError:
    text = f"Version {number} cannot be published. Choose another number, or move"
    return FileExistsError(errno.EEXIST, text, path)
