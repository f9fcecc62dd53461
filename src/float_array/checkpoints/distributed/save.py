"""One save that the ranks of a process group make together.

The first rank does all that a lone process does, but for writing the tensors. Each other rank
says what it holds, and then does the tasks that it is sent, reporting after each, until it hears of
the commit. A failure takes the place of any of these messages.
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
    write_share,
)
from float_array.checkpoints.distributed.rank_state import WORLD_SIZE_KEY
from float_array.checkpoints.hf_filenames import RANKS_MARK
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.formats.flat_writer import Plan
from float_array.sources.foreign.dtensors import DTENSORS, Sharded, is_dtensor
from float_array.storage.checksums import Checksums, compute_blocks
from float_array.storage.local_store import LOCAL
from float_array.storage.mmap import Descriptor
from float_array.storage.store import Location
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.system.files import SYNCED_WRITES, sync_file, write_at
from float_array.system.mounts import refresh_names
from float_array.weights.tree import Flattened, Keys, dotted
from float_array.weights.treedef import TREE_KEY, simplified
from float_array.weights.weight_map import WeightMap, as_weights

T = TypeVar("T")

# One rank's error is raised on the others as the first of these that it is, or as a RuntimeError.
_KINDS = (ShapeError, DTypeError, FormatError, ValueError, ConnectionError, OSError, RuntimeError)


class _Unopened:
    """A weight map in a tree. It holds no DTensor, and is more than its items."""

    def __init__(self, weights: WeightMap) -> None:
        self.weights = weights


def _flattened(tree: Any) -> Flattened:
    def opened(node: Any, keys: Keys) -> Any:
        return _Unopened(node) if isinstance(node, WeightMap) else simplified(node)

    return Flattened(tree, opened)


def is_collective(tree: Any, group: Any) -> bool:
    if group is not None or DTENSORS not in sys.modules:
        return group is not None
    return any(is_dtensor(leaf) for _, leaf in _flattened(tree).leaves)


def _weights_of(tree: Any) -> WeightMap:
    def taken(keys: Keys, leaf: Any) -> Any:
        if isinstance(leaf, _Unopened):
            return leaf.weights
        with prefix_errors(dotted(keys)):
            return wrap(Sharded.of(leaf)) if is_dtensor(leaf) else leaf

    flat = _flattened(tree)
    return as_weights(flat.rebuild(taken(*leaf) for leaf in flat.leaves))


class Collective:
    """A context round the caller's part, so that the others hear if `run` is never reached."""

    def __init__(self, group: Any) -> None:
        from float_array.checkpoints.distributed.comm import RankComm  # imports torch

        self._talk = RankComm(group)
        self._others = list(range(1, len(self._talk.numbers)))  # that have not failed
        self.state: WeightMap | None = None  # on the first rank: what differs by rank
        self._unclaimed = [None]
        self._answered = True
        self._heard: dict[str, Any] | None = None  # another rank's failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            with suppress(IndexError):  # `run` has begun, and speaks for this rank
                self._unclaimed.pop()
                pool.post(partial(self._fail, self._as_failure(error)))

    def stage(self, tree: Any, place: Location) -> WeightMap:
        """The tree as a map that borrows this rank's parts, to be saved at `place`."""
        if place.store is not LOCAL:
            raise FormatError(
                "Ranks write into the same files, which only a file system allows. Save to a "
                "folder that they all see, and then `float-array convert` that to the store."
            )
        self._path = place.store.real(place.path)
        return _weights_of(tree)

    def run(self, weights: WeightMap, lead: Callable[[WeightMap], T]) -> T:
        """What `lead(whole map)` gives on the first rank, where it must call `write` once."""
        self._unclaimed.pop()
        self._weights = weights
        if self._talk.rank:
            task = self._ask(self._offer)
            while "result" not in task:
                task = self._ask(partial(self._do, task))
            refresh_names(os.path.dirname(self._path))
            refresh_names(self._path)
            result: T = task["result"]
            return result
        try:
            result = lead(self._gathered())
        except BaseException as error:
            self._fail(self._as_failure(error))
            raise
        self._answer(lambda _: {"value": {"result": result}})
        return result

    def write(self, plans: Mapping[str, FileWriter], advance: ProgressCallback) -> None:
        """Have all ranks fill the staged, empty files whose paths are the keys of `plans`."""
        orders: list[dict[str, list[tuple[str, int]]]] = [{} for _ in self._talk.numbers]
        for path, plan in plans.items():
            assert isinstance(plan, Plan)
            with closing(Descriptor(os.open(path, os.O_WRONLY))) as file:
                os.ftruncate(file.fd, plan.size)
            is_state = re.search(f"{RANKS_MARK}$", path)
            for name, _, offset in plan.tensors:
                for rank, own in (self._state_writers if is_state else self._writers)[name]:
                    orders[rank].setdefault(path, []).append((own, offset))
        advance(sum(self._distribute([{"write": order} for order in orders], advance)[1:]))
        for path, plan in plans.items():
            assert isinstance(plan, Plan)
            # Without O_DSYNC, NFS may widen this write to its page, over another host's bytes.
            with closing(Descriptor(os.open(path, os.O_WRONLY | SYNCED_WRITES))) as file:
                write_at(file.fd, memoryview(plan.header), 0)
                sync_file(file.fd)

    def compute_checksums(self, files: Mapping[str, Checksums]) -> None:
        """Have each rank read a share of the written files."""
        parts, count = {path: x.parts for path, x in files.items()}, len(self._talk.numbers)
        for share in self._distribute([{"hash": parts, "share": (i, count)} for i in range(count)]):
            for path, digests in share.items():
                for block, digest in digests:
                    files[path].set(block, bytes.fromhex(digest))

    def _distribute(
        self, tasks: list[dict[str, Any]], advance: ProgressCallback | None = None
    ) -> list[Any]:
        """On the first rank: the result of each rank's task."""
        self._answer(lambda rank: {"value": tasks[rank]})
        try:
            own = self._do(tasks[0], advance)
        finally:  # so that nobody is still at work when the files go
            reports = self._listen()
        return [own, *map(self._value_of, reports)]

    def _do(self, task: Mapping[str, Any], advance: ProgressCallback | None = None) -> Any:
        if "write" in task:
            return self._write_mine(task["write"], advance)
        digests = {}
        for path, parts in task["hash"].items():
            with closing(open_shared(path, os.O_RDONLY)) as file:
                digests[path] = compute_blocks(file.fd, parts, task["share"])
        return digests

    def _offer(self) -> list[Any]:
        weights, is_alone = self._weights.wait(), len(self._talk.numbers) == 1
        return [self._path, local_shards(weights, not is_alone), weights.metadata.get(TREE_KEY)]

    def _gathered(self) -> WeightMap:
        offers = [self._offer(), *map(self._value_of, self._listen())]
        paths, held, trees = zip(*offers, strict=True)
        numbers = self._talk.numbers
        for number, path in zip(numbers, paths, strict=True):
            if path != self._path:
                raise ValueError(
                    f"Rank {number} saves to {printable(path)}, and rank {numbers[0]} "
                    f"to {printable(self._path)}. All ranks make the same saves, in one order."
                )
        weights, self._writers = assign_writers(self._weights, held, numbers)
        state, self._state_writers = differing_tensors(held, numbers)
        for number, tree in zip(numbers, trees, strict=True):
            state.metadata |= {str(number): tree} if tree not in (None, trees[0]) else {}
        if state or state.metadata:
            state.metadata[WORLD_SIZE_KEY] = str(self._talk.world_size)
            self.state = state
        return weights

    def _write_mine(
        self, orders: Mapping[str, Any], advance: ProgressCallback | None = None
    ) -> int:
        counts: list[int] = []

        def wrote(count: int) -> None:
            check_cancelled()
            counts.append(count)

        for path, offsets in orders.items():
            write_share(self._weights, path, offsets, advance or wrote)
        return sum(counts)

    def _ask(self, work: Callable[[], Any]) -> Any:
        """On another rank: tell the first what `work` gives, and return its answer."""
        try:
            message = {"value": work()}
        except BaseException as error:
            self._fail(self._as_failure(error))
            raise
        self._talk.send(0, message)
        return self._value_of(self._talk.receive(0))

    def _listen(self) -> list[dict[str, Any]]:
        """On the first rank: a message from each other. One that has failed wants no answer."""
        messages = {}
        for rank in self._others:
            try:
                messages[rank] = self._talk.receive(rank)
            except ConnectionError as error:
                messages[rank] = {"kind": _KINDS.index(ConnectionError), "text": str(error)}
        self._others = [rank for rank in self._others if "value" in messages[rank]]
        self._answered = False
        return list(messages.values())

    def _answer(self, message_for: Callable[[int], Any]) -> None:
        self._answered = True
        for rank in self._others:
            with suppress(ConnectionError):  # if that still matters, `_listen` will find it
                self._talk.send(rank, message_for(rank))

    def _fail(self, failure: dict[str, Any]) -> None:
        if self._talk.rank:
            with suppress(ConnectionError):
                self._talk.send(0, failure)
            return
        if self._answered:
            self._listen()
        self._answer(lambda _: failure)

    def _as_failure(self, error: BaseException) -> dict[str, Any]:
        if self._heard is not None and self._heard["text"] == str(error):
            return self._heard
        kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
        number = self._talk.numbers[self._talk.rank]
        text = f"The save failed on rank {number}, with {type(error).__name__}: {error}"
        return {"kind": kind, "text": text}

    def _value_of(self, message: dict[str, Any]) -> Any:
        if "value" in message:
            return message["value"]
        self._heard = message
        raise _KINDS[message["kind"]](message["text"])
