"""The library's hooks for a fork of the process and for interpreter exit."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import TypeVar

from float_array.system import on_fork

Hook = TypeVar("Hook", bound=Callable[[], object])

_FORK_SECONDS = 10  # the longest that a fork waits for other threads

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()

process = object()  # a token for this process, replaced in a forked child
_resets: list[Callable[[], object]] = []

# The jobs that are overwriting their input, which a child could not redo, and their thread ids.
unrepeatable: dict[object, int] = {}


def after_fork(reset: Hook) -> Hook:
    """Register `reset` to be called in each forked child. Can be used as a decorator.

    A child has none of its parent's other threads, but it inherits the locks that they held.
    """
    _resets.append(reset)
    return reset


def _reset() -> None:
    global process
    process = object()
    unrepeatable.clear()
    for reset in _resets:
        reset()


def _is_importing_for_library(innermost: FrameType) -> bool:
    """Return whether a stack is importing one of our modules, or a module that our code needs."""
    importing = False
    for frame, _ in walk_stack(innermost):
        importing |= "importlib._bootstrap" in frame.f_code.co_filename
        ours = str(frame.f_globals.get("__name__")).startswith("float_array.")
        if ours and (importing or frame.f_code.co_name == "<module>"):
            return True
    return False


def _before_fork() -> None:
    """Delay a fork, for up to 10 s, while another thread is doing what a child cannot finish.

    A child would block forever on a module that another thread was importing for this library. It
    also could not redo an op that was overwriting its own input.
    """
    this_thread, deadline = threading.get_ident(), time.monotonic() + _FORK_SECONDS
    while time.monotonic() < deadline and (
        {*unrepeatable.copy().values()} - {this_thread}
        or any(
            x != this_thread and _is_importing_for_library(frame)
            for x, frame in sys._current_frames().items()
        )
    ):
        time.sleep(0.005)


# One item for each fork. A fork overlaps with a period if the number of started forks at its end
# exceeds the number of finished forks at its start.
started_forks: list[None] = []
finished_forks: list[None] = []
on_fork(
    before=lambda: started_forks.append(None),
    after_in_parent=lambda: finished_forks.append(None),
    after_in_child=lambda: finished_forks.extend(started_forks[len(finished_forks) :]),
)
on_fork(before=_before_fork, after_in_child=_reset)


class _ExitHook:
    """An `atexit` handler that also calls its hook after the last handler has run.

    `atexit` drops its handlers once all of them have run, while other threads are still alive. So
    `__del__` runs at the right moment.
    """

    def __init__(self, hook: Callable[[], object], only_last: bool) -> None:
        self._hook, self._only_last = hook, only_last

    def __call__(self) -> None:
        if not self._only_last:
            self._hook()

    def __del__(self) -> None:
        self._hook()


def at_exit(hook: Hook) -> Hook:
    """Call `hook` at interpreter exit, as an `atexit` handler and again after all handlers.

    The second call covers background work that another handler has started.
    """
    atexit.register(_ExitHook(hook, only_last=False))
    return hook


def last_at_exit(hook: Hook) -> Hook:
    """Call `hook` at interpreter exit, after every `atexit` handler has run."""
    atexit.register(_ExitHook(hook, only_last=True))
    return hook
