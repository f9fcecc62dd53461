"""A collective save, in which all ranks of a process group write one checkpoint together.

The first rank plans and commits the save as a single process would. Every other rank reports which
tensors it holds. It then runs the tasks that the first rank sends, and reports after each one,
until it receives the result of the commit. A failure can be sent in place of any message.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, Self, TypeVar

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import prefix_errors, printable
from float_array._runtime.pool import pool
from float_array.arrays.base import wrap
from float_array.checkpoints.distributed.planner import (
    assign_writers,
    differing_tensors,
    local_shards,
    open_shared,
    write_local_shards,
)
from float_array.checkpoints.distributed.rank_state import WORLD_SIZE_KEY
from float_array.checkpoints.filenames import RANKS_PATTERN
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.formats.flat_writer import FlatWriter
from float_array.sources.foreign.dtensors import DTENSOR_MODULE, Sharded, is_dtensor
from float_array.storage.checksums import Checksums, compute_blocks
from float_array.storage.local_store import LOCAL
from float_array.storage.mmap import Descriptor
from float_array.storage.mounts import refresh_names
from float_array.storage.store import Location
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.system import open_file, open_for_synced_writes, sync_file, write_at
from float_array.weights.tree import Flattened, Keys, dotted, tree_map
from float_array.weights.treedef import TREE_KEY, simplify_setting
from float_array.weights.weight_map import WeightMap, as_weights

T = TypeVar("T")

# A rank's error is raised on the other ranks as the first of these types that matches it, or else
# as a RuntimeError.
_ERRORS = (ShapeError, DTypeError, FormatError, ValueError, ConnectionError, OSError, RuntimeError)


class _WeightMapLeaf:
    """Wraps a weight map inside a tree, so that flattening the tree treats it as one leaf.

    A weight map holds no DTensor, and flattening it would lose its metadata.
    """

    def __init__(self, weights: WeightMap) -> None:
        self.weights = weights


def _expand(node: Any, keys: Keys) -> Any:
    return _WeightMapLeaf(node) if isinstance(node, WeightMap) else simplify_setting(node)


def is_collective(tree: Any, group: Any) -> bool:
    """Return whether a save needs all ranks: a `group` is given, or `tree` contains a DTensor."""
    if group is not None or DTENSOR_MODULE not in sys.modules:
        return group is not None
    return any(is_dtensor(leaf) for _, leaf in Flattened(tree, _expand).leaves)


def _weights_of(tree: Any) -> WeightMap:
    """Convert a tree to a weight map in which each DTensor is backed by this rank's shard."""

    def convert(keys: Keys, leaf: Any) -> Any:
        if isinstance(leaf, _WeightMapLeaf):
            return leaf.weights
        with prefix_errors(dotted(keys)):
            return wrap(Sharded.of(leaf)) if is_dtensor(leaf) else leaf

    return as_weights(tree_map(convert, tree, _expand))


class Collective:
    """One rank's part in a collective save, in which all ranks write one checkpoint together.

    Use it as a context manager around the preparation of the save. If that raises before `run`
    starts, the other ranks are sent the error instead of waiting for this rank.
    """

    def __init__(self, group: Any) -> None:
        from float_array.checkpoints.distributed.comm import RankComm  # imports torch

        self._comm = RankComm(group)
        self._others = list(range(1, len(self._comm.numbers)))  # the ranks that have not failed
        self.state: WeightMap | None = None  # on the first rank: the values that differ by rank
        self._run_token = [None]  # popped atomically, by either `run` or `__exit__`
        self._awaits_reports = True  # whether the other ranks are the next to send
        self._remote_failure: dict[str, Any] | None = None  # another rank's failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            with suppress(IndexError):  # `run` has started, and reports any failure itself
                self._run_token.pop()
                pool.post(partial(self._fail, self._as_failure(error)))

    def stage(self, tree: Any, location: Location) -> WeightMap:
        """Check that the ranks can save to `location`, and return `tree` as a weight map.

        Each DTensor in the map is a zero-copy view of the shard that this rank holds.
        """
        if location.store is not LOCAL:
            raise FormatError(
                "Ranks write into the same files, which only a file system allows. Save to a "
                "folder that they all see, and then `float-array convert` that to the store."
            )
        self._path = location.store.real(location.path)
        return _weights_of(tree)

    def run(self, weights: WeightMap, lead: Callable[[WeightMap], T]) -> T:
        """Do this rank's share of a distributed save, and return the first rank's result.

        The first rank calls `lead`, which plans and commits the save. `lead` receives a weight map
        of the tensors of all ranks, and must call `Collective.write` once. The other ranks write or
        hash the parts of the files that the first rank assigns to them.
        """
        self._run_token.pop()
        self._weights = weights
        if self._comm.rank:
            task = self._report(self._describe_shards)
            while "result" not in task:
                task = self._report(partial(self._do, task))
            refresh_names(os.path.dirname(self._path))
            refresh_names(self._path)
            result: T = task["result"]
            return result
        try:
            result = lead(self._gather_shards())
        except BaseException as error:
            self._fail(self._as_failure(error))
            raise
        self._send_all(lambda _: {"value": {"result": result}})
        return result

    def write(self, plans: Mapping[str, FileWriter], advance: ProgressCallback) -> None:
        """On the first rank, have all ranks write their tensors into the new checkpoint's files.

        `plans` maps the path of each file, which is still empty and uncommitted, to its layout.
        """
        assignments: list[dict[str, list[tuple[str, int]]]] = [{} for _ in self._comm.numbers]
        for path, plan in plans.items():
            assert isinstance(plan, FlatWriter)
            with closing(Descriptor(open_file(path, os.O_WRONLY))) as file:
                os.ftruncate(file.fd, plan.size)
            is_state = re.search(f"{RANKS_PATTERN}$", path)
            for name, _, offset in plan.tensors:
                for rank, own in (self._state_writers if is_state else self._writers)[name]:
                    assignments[rank].setdefault(path, []).append((own, offset))
        _, *written_by_others = self._distribute([{"write": x} for x in assignments], advance)
        advance(sum(written_by_others))
        for path, plan in plans.items():
            assert isinstance(plan, FlatWriter)
            # Unless it is synced, NFS may widen this write to its page, over another host's bytes.
            with closing(Descriptor(open_for_synced_writes(path))) as file:
                write_at(file.fd, memoryview(plan.header), 0)
                sync_file(file.fd)

    def compute_checksums(self, files: Mapping[str, Checksums]) -> None:
        """Fill in the checksums of the saved `files`. Each rank hashes a share of the bytes."""
        parts, count = {path: x.parts for path, x in files.items()}, len(self._comm.numbers)
        tasks = [{"hash": parts, "share": (rank, count)} for rank in range(count)]
        for result in self._distribute(tasks):
            for path, digests in result.items():
                for block, digest in digests:
                    files[path].set(block, bytes.fromhex(digest))

    def _distribute(
        self, tasks: list[dict[str, Any]], advance: ProgressCallback | None = None
    ) -> list[Any]:
        """On the first rank, send each rank its task, and return the results in rank order."""
        self._send_all(lambda rank: {"value": tasks[rank]})
        try:
            own = self._do(tasks[0], advance)
        finally:  # no rank may still be writing when the staged files are removed
            reports = self._receive_all()
        return [own, *map(self._value_of, reports)]

    def _do(self, task: Mapping[str, Any], advance: ProgressCallback | None = None) -> Any:
        """Run a task from the first rank: write this rank's shards, or hash parts of the files."""
        if "write" in task:
            return self._write_own_shards(task["write"], advance)
        digests = {}
        for path, parts in task["hash"].items():
            with closing(open_shared(path, os.O_RDONLY)) as file:
                digests[path] = compute_blocks(file.fd, parts, task["share"])
        return digests

    def _describe_shards(self) -> list[Any]:
        """Wait for this rank's arrays, and return what the first rank needs to plan the save.

        The result lists the destination path, the part of each tensor that this rank holds, and the
        structure of this rank's nested state dict.
        """
        weights, is_alone = self._weights.wait(), len(self._comm.numbers) == 1
        return [self._path, local_shards(weights, not is_alone), weights.metadata.get(TREE_KEY)]

    def _gather_shards(self) -> WeightMap:
        """On the first rank, learn which tensors each rank holds, and decide who writes each.

        Returns a weight map that names the tensors of all ranks.
        """
        reports = [self._describe_shards(), *map(self._value_of, self._receive_all())]
        paths, shards, trees = zip(*reports, strict=True)
        numbers = self._comm.numbers
        for number, path in zip(numbers, paths, strict=True):
            if path != self._path:
                raise ValueError(
                    f"Rank {number} saves to {printable(path)}, and rank {numbers[0]} "
                    f"to {printable(self._path)}. All ranks make the same saves, in one order."
                )
        weights, self._writers = assign_writers(self._weights, shards, numbers)
        state, self._state_writers = differing_tensors(shards, numbers)
        for number, tree in zip(numbers, trees, strict=True):
            if tree not in (None, trees[0]):
                state.metadata[str(number)] = tree
        if state or state.metadata:
            state.metadata[WORLD_SIZE_KEY] = str(self._comm.world_size)
            self.state = state
        return weights

    def _write_own_shards(self, files: Mapping[str, Any], advance: ProgressCallback | None) -> int:
        """Write this rank's part of the tensors that `files` lists for each file path.

        Progress is reported to `advance`. If that is None, the number of bytes written is returned.
        """
        counts: list[int] = []

        def wrote(count: int) -> None:
            check_cancelled()
            counts.append(count)

        for path, offsets in files.items():
            write_local_shards(self._weights, path, offsets, advance or wrote)
        return sum(counts)

    def _report(self, work: Callable[[], Any]) -> Any:
        """Send the result or error of `work` to the first rank, and return that rank's reply."""
        try:
            message = {"value": work()}
        except BaseException as error:
            self._fail(self._as_failure(error))
            raise
        self._comm.send(0, message)
        return self._value_of(self._comm.receive(0))

    def _receive_all(self) -> list[dict[str, Any]]:
        """On the first rank, receive one message from each other rank that has not failed."""
        messages = {}
        for rank in self._others:
            try:
                messages[rank] = self._comm.receive(rank)
            except ConnectionError as error:
                messages[rank] = {"kind": _ERRORS.index(ConnectionError), "text": str(error)}
        self._others = [rank for rank in self._others if "value" in messages[rank]]
        self._awaits_reports = False
        return list(messages.values())

    def _send_all(self, message_for: Callable[[int], Any]) -> None:
        """On the first rank, send `message_for(rank)` to each other rank that has not failed."""
        self._awaits_reports = True
        for rank in self._others:
            with suppress(ConnectionError):  # the next `_receive_all`, if any, reports it
                self._comm.send(rank, message_for(rank))

    def _fail(self, failure: dict[str, Any]) -> None:
        """Tell the other ranks that the save has failed, so that they stop waiting.

        The first rank sends `failure` to all the others. Any other rank sends it to the first.
        """
        if self._comm.rank:
            with suppress(ConnectionError):
                self._comm.send(0, failure)
            return
        if self._awaits_reports:
            self._receive_all()
        self._send_all(lambda _: failure)

    def _as_failure(self, error: BaseException) -> dict[str, Any]:
        """Convert an exception to a JSON message that tells other ranks why the save failed.

        If the exception came from another rank, that rank's original message is returned.
        """
        if self._remote_failure is not None and self._remote_failure["text"] == str(error):
            return self._remote_failure
        kind = next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
        number = self._comm.numbers[self._comm.rank]
        text = f"The save failed on rank {number}, with {type(error).__name__}: {error}"
        return {"kind": kind, "text": text}

    def _value_of(self, message: dict[str, Any]) -> Any:
        """Return the value in a message from another rank, or raise the error that it reports."""
        if "value" in message:
            return message["value"]
        self._remote_failure = message
        raise _ERRORS[message["kind"]](message["text"])
