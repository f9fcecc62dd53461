"""When the interpreter exits, it waits a limited time for background saves whose arrays are still
pending, and logs an error for each save that it has to cancel.
"""

import sys
import threading
import time
from contextlib import suppress
from typing import Any

from float_array._runtime.cell import Cell
from float_array._runtime.failure import log
from float_array._runtime.messages import format_list
from float_array._runtime.pool import finish, was_interrupted
from float_array._runtime.process_hooks import after_fork, last_at_exit
from float_array.weights.weight_map import WeightMap

# How long the exit waits for a producer that the library cannot observe, such as a native thread.
SECONDS = 10.0

_unsaved: dict[Cell[Any], tuple[str, dict[str, Cell[Any]]]] = {}
after_fork(_unsaved.clear)


def expect_before_exit(save: Cell[Any], weights: WeightMap, destination: str) -> None:
    """Make interpreter exit wait for the pending arrays of `weights`, which `save` needs."""
    inputs = {name: cell for name, x in weights.items() if (cell := x._fa_source.pending)}
    if inputs:
        _unsaved[save] = destination, inputs
        save.subscribe(_unsaved.pop)


def _still_pending(inputs: dict[str, Cell[Any]]) -> list[str]:
    return [name for name, cell in inputs.items() if not cell.poll()]


@last_at_exit
def _wait_and_report() -> None:
    """Wait for unfinished saves. Cancel, and log, those whose arrays stay pending too long."""
    finish()
    deadline = time.monotonic() + SECONDS
    try:
        while _unsaved and time.monotonic() < deadline and not was_interrupted():
            time.sleep(0.01)
            finish()
    finally:
        for save, (destination, inputs) in _unsaved.copy().items():
            if names := _still_pending(inputs):
                log.error(
                    "Nothing was saved to %s, since %s had not arrived when the program exited. "
                    "Wait for the future of the save before the program ends.",
                    destination,
                    format_list(names, 5),
                )
                save.cancel()  # so that the saves queued after it can run
    finish()


def _wait_in_child_process() -> None:
    """Wait for saves in a forked `multiprocessing` child, which skips `atexit` handlers."""
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        _wait_and_report()


with suppress(RuntimeError):  # raised if the interpreter is already exiting
    threading._register_atexit(_wait_in_child_process)  # type: ignore[attr-defined]
