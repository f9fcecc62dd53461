"""`save` and `save_async`, and the order in which saves land."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Executor
from operator import index, methodcaller
from typing import Any, Literal

from float_array._runtime.cell import Cell, join
from float_array._runtime.futures import CellFuture
from float_array._runtime.tasks import spawn
from float_array.arrays.weight_map import as_weights
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.saving import Saving


class _Line:
    """The saves in flight. A save's turn ends when it and all before it on its path have."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._last: dict[str, Cell[Any]] = {}
        self._background: set[Cell[None]] = set()
        self._room: Cell[None] = Cell()

    def enter(self, path: str, most: int | None) -> tuple[Cell[Any] | None, Cell[None]]:
        """The turn to wait for, and a cell to resolve once this save is over, well or not.

        A background save first waits until fewer than `most` are in flight.
        """
        over: Cell[None] = Cell()
        while True:
            with self._lock:
                if most is None or len(self._background) < most:
                    if most is not None:
                        self._background.add(over)
                    before = self._last.get(path)
                    turn = self._last[path] = join([before, over]) or over
                    break
                room = self._room
            room.block()
        over.subscribe(self._leave)
        turn.subscribe(lambda _: self._forget(path, turn))
        return before, over

    def _leave(self, over: Cell[None]) -> None:
        with self._lock:
            self._background.discard(over)
            room, self._room = self._room, Cell()
        room.resolve(None)

    def _forget(self, path: str, turn: Cell[Any]) -> None:
        with self._lock:
            if self._last.get(path) is turn:
                del self._last[path]


_line = _Line()
os.register_at_fork(after_in_child=_line.reset)


def save(
    weights: Any,
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    side_files_from: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> None:
    """Write a weight map or a nested tree to a `.safetensors` or `.npz` file or a model folder.

    Waits for pending arrays, and streams lazy ones. When it returns, the checkpoint is on the
    disk; until then, and after any error or crash, a reader finds the old one whole.

    `metadata` is added to the map's own. `max_shard_size` is bytes, or text such as "5GB".
    `side_files_from` names a model whose config and tokenizer come along. With an `executor`,
    its workers compute and write the shards.
    """
    destination = Destination.of(path)
    saving = Saving(
        as_weights(weights),
        destination,
        metadata,
        max_shard_size,
        side_files_from,
        executor,
        progress,
    )
    before, over = _line.enter(os.path.realpath(destination.path), None)
    try:
        if before is not None:
            before.block()
        saving.run()
    finally:
        over.resolve(None)


def save_async(
    weights: Any,
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    side_files_from: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool = False,
    max_pending: int = 2,
    staging: Literal["device", "host"] = "device",
) -> CellFuture[None]:
    """`save` in the background. Returns an awaitable Future, once it has the values of now.

    It copies what is not frozen, after waiting until fewer than `max_pending` saves are in
    flight. Saves to one path land in the order of their calls, and finish before the interpreter
    exits. `staging` says where tensors on a GPU are copied to.
    """
    if index(max_pending) < 1:
        raise ValueError(f"max_pending is at least 1, not {max_pending}.")
    if staging not in ("device", "host"):
        raise ValueError(f'staging is "device" or "host", not {staging!r}.')
    destination, live = Destination.of(path), as_weights(weights)
    before, over = _line.enter(os.path.realpath(destination.path), max_pending)
    try:
        frozen = live._each_once(
            methodcaller("_host_snapshot" if staging == "host" else "snapshot")
        )
        saving = Saving(
            frozen, destination, metadata, max_shard_size, side_files_from, executor, progress
        )
        cell = spawn(Saving.run, saving, after=join([before, frozen._pending()]))
    except BaseException:
        over.resolve(None)
        raise
    cell.subscribe(lambda _: over.resolve(None))
    return CellFuture(cell)
