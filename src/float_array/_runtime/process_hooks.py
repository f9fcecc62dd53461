"""What the library does when its process forks, and when it exits."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import TypeVar

from float_array.system.process import on_fork

Hook = TypeVar("Hook", bound=Callable[[], object])

_FORK_SECONDS = 10  # the longest that a fork waits for other threads

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()

process = object()  # replaced in a forked child
_resets: list[Callable[[], object]] = []

# Work that is overwriting its input, so that a child could not do it again; and its thread.
unrepeatable: dict[object, int] = {}


def after_fork(reset: Hook) -> Hook:
    """Call `reset` in each forked child, where the other threads are gone but not their locks."""
    _resets.append(reset)
    return reset


def _reset() -> None:
    global process
    process = object()
    unrepeatable.clear()
    for reset in _resets:
        reset()


def _imports_for_us(innermost: FrameType) -> bool:
    importing = False
    for frame, _ in walk_stack(innermost):
        importing |= "importlib._bootstrap" in frame.f_code.co_filename
        ours = str(frame.f_globals.get("__name__")).startswith("float_array.")
        if ours and (importing or frame.f_code.co_name == "<module>"):
            return True
    return False


def _before_fork() -> None:
    """A child would wait for ever for a module that a thread of its parent was importing."""
    me, deadline = threading.get_ident(), time.monotonic() + _FORK_SECONDS
    while time.monotonic() < deadline and (
        {*unrepeatable.copy().values()} - {me}
        or any(x != me and _imports_for_us(frame) for x, frame in sys._current_frames().items())
    ):
        time.sleep(0.005)


on_fork(before=_before_fork, after_in_child=_reset)


class _ExitHook:
    def __init__(self, hook: Callable[[], object], only_last: bool) -> None:
        self._hook, self._only_last = hook, only_last

    def __call__(self) -> None:
        if not self._only_last:
            self._hook()

    def __del__(self) -> None:  # `atexit` drops its handlers when all have run, and threads live
        self._hook()


def at_exit(hook: Hook) -> Hook:
    """Call `hook` among the exit handlers, and again after the last, which may have made work."""
    atexit.register(_ExitHook(hook, only_last=False))
    return hook


def last_at_exit(hook: Hook) -> Hook:
    """Call `hook` after the last exit handler."""
    atexit.register(_ExitHook(hook, only_last=True))
    return hook
