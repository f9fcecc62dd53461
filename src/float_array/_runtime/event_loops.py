"""Asynchronous waits that work under both asyncio and trio, and therefore under anyio.

This module imports neither library. It uses the one that the running task belongs to.
"""

import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from contextvars import copy_context
from typing import Any


def _running_trio() -> Any:
    """Return the trio module, or None if asyncio is running or trio has not been imported."""
    asyncio = sys.modules.get("asyncio")
    return None if asyncio and asyncio._get_running_loop() else sys.modules.get("trio")


def new_waiter() -> tuple[Awaitable[object], Callable[[object], None]]:
    """Return an awaitable for the current task, and a function that wakes it from any thread."""
    if trio := _running_trio():
        event, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
        awaitable, set_done = event.wait(), event.set
    else:
        future = sys.modules["asyncio"].get_running_loop().create_future()
        awaitable, call_soon = future, future.get_loop().call_soon_threadsafe

        def set_done() -> object:
            return future.done() or future.set_result(None)

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            call_soon(set_done)

    return awaitable, wake


async def sleep(seconds: float) -> None:
    await (_running_trio() or sys.modules["asyncio"]).sleep(seconds)


async def await_shielded(wait: Callable[[], Awaitable[object]]) -> None:
    """Run `await wait()` to its end, even if the task is cancelled. `wait` may be called again.

    A cancellation that comes meanwhile takes effect afterwards.
    """
    trio = _running_trio()
    scopes = trio or sys.modules.get("anyio")  # these two cancel at every await, unless shielded
    cancelled = trio.Cancelled if trio else sys.modules["asyncio"].CancelledError
    cancellation = None
    with scopes.CancelScope(shield=True) if scopes else nullcontext():
        while True:
            try:
                await wait()
                break
            except cancelled as error:
                cancellation = error
    if cancellation is not None:
        raise cancellation


async def readable(fd: int, seconds: float) -> None:
    """Wait until the file descriptor `fd` is readable, or for at most `seconds`."""
    if trio := _running_trio():
        with trio.move_on_after(seconds):
            await trio.lowlevel.wait_readable(fd)
        return
    asyncio = sys.modules["asyncio"]
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    timer = loop.call_later(seconds, event.set)
    loop.add_reader(fd, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(fd)
        timer.cancel()


def new_event() -> Any:
    return (_running_trio() or sys.modules["asyncio"]).Event()


def start_task(work: Callable[[], Any], on_done: Callable[[], object]) -> Callable[[], object]:
    """Run `await work()` as a background task, and call `on_done()` when the task exits.

    Returns a function that cancels the task from any thread.
    """
    trio = _running_trio()
    scope = trio.CancelScope() if trio else nullcontext()

    async def run() -> None:
        try:
            with scope:
                await work()
        finally:
            if trio:
                on_done()

    if trio:
        trio.lowlevel.spawn_system_task(run, context=copy_context())
        call_soon, stop = trio.lowlevel.current_trio_token().run_sync_soon, scope.cancel  # type: ignore[union-attr]
    else:
        task = sys.modules["asyncio"].create_task(run())
        task.add_done_callback(lambda _: on_done())  # even if cancelled before it starts
        call_soon, stop = task.get_loop().call_soon_threadsafe, task.cancel

    def cancel() -> None:
        with suppress(RuntimeError):  # the loop has closed
            call_soon(stop)

    return cancel
