"""Waiting inside an event loop: asyncio's or trio's, and so anyio's. Neither is imported here."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from contextvars import copy_context
from typing import Any


def _running_trio() -> Any:
    """The module, unless this task is asyncio's."""
    asyncio = sys.modules.get("asyncio")
    return None if asyncio and asyncio._get_running_loop() else sys.modules.get("trio")


def for_this_task() -> tuple[Awaitable[object], Callable[[object], None]]:
    """Something of its own to await, and what ends that from any thread."""
    if trio := _running_trio():
        event, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
        arrived, end = event.wait(), event.set
    else:
        future = sys.modules["asyncio"].get_running_loop().create_future()
        arrived, call_soon = future, future.get_loop().call_soon_threadsafe

        def end() -> object:
            return future.done() or future.set_result(None)

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            call_soon(end)

    return arrived, wake


async def sleep(seconds: float) -> None:
    await (_running_trio() or sys.modules["asyncio"]).sleep(seconds)


async def readable(fd: int, seconds: float) -> None:
    """Ends when `fd` can be read, or after that long."""
    if trio := _running_trio():
        with trio.move_on_after(seconds):
            await trio.lowlevel.wait_readable(fd)
        return
    asyncio = sys.modules["asyncio"]
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    timer = loop.call_later(seconds, ended.set)
    loop.add_reader(fd, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(fd)
        timer.cancel()


def new_event() -> Any:
    return (_running_trio() or sys.modules["asyncio"]).Event()


def start_task(work: Callable[[], Any], ended: Callable[[], object]) -> Callable[[], object]:
    """Run `await work()` beside this task, and then `ended()`. Returns what cancels it."""
    trio = _running_trio()
    scope = trio.CancelScope() if trio else nullcontext()

    async def run() -> None:
        try:
            with scope:
                await work()
        finally:
            if trio:
                ended()

    if trio:
        trio.lowlevel.spawn_system_task(run, context=copy_context())
        call_soon, stop = trio.lowlevel.current_trio_token().run_sync_soon, scope.cancel  # type: ignore[union-attr]
    else:
        task = sys.modules["asyncio"].create_task(run())
        task.add_done_callback(lambda _: ended())  # also if it is cancelled before it starts
        call_soon, stop = task.get_loop().call_soon_threadsafe, task.cancel

    def cancel() -> None:
        with suppress(RuntimeError):  # the loop has closed
            call_soon(stop)

    return cancel
