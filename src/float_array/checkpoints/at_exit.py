"""Background saves whose arrays are still pending when the interpreter exits."""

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

SECONDS = 10.0  # that the exit waits for a producer which it knows nothing of, as a native thread

_unsaved: dict[Cell[Any], tuple[str, dict[str, Cell[Any]]]] = {}
after_fork(_unsaved.clear)


def expect_before_exit(save: Cell[Any], weights: WeightMap, destination: str) -> None:
    inputs = {name: cell for name, x in weights.items() if (cell := x._fa_source.pending)}
    if inputs:
        _unsaved[save] = destination, inputs
        save.subscribe(_unsaved.pop)


def _late(inputs: dict[str, Cell[Any]]) -> list[str]:
    return [name for name, cell in inputs.items() if not cell.poll()]


@last_at_exit
def _wait_and_report() -> None:
    finish()
    deadline = time.monotonic() + SECONDS
    try:
        while _unsaved and time.monotonic() < deadline and not was_interrupted():
            time.sleep(0.01)
            finish()
    finally:
        for save, (destination, inputs) in _unsaved.copy().items():
            if late := _late(inputs):
                log.error(
                    "Nothing was saved to %s, since %s had not arrived when the program exited. "
                    "Wait for the future of the save before the program ends.",
                    destination,
                    format_list(late, 5),
                )
                save.cancel()  # which lets the saves behind it go on
    finish()


def _in_child_process() -> None:
    """A forked child of `multiprocessing` runs no exit handlers but those of `threading`."""
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        _wait_and_report()


with suppress(RuntimeError):  # the exit has begun
    threading._register_atexit(_in_child_process)  # type: ignore[attr-defined]
