"""The thread pool that sends network requests.

A request blocks its thread. Sending requests on this pool lets many run concurrently, and lets the
calling thread react to Ctrl-C and to cancellation while it waits.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.pool import Pool, thread_state

T = TypeVar("T")

REQUESTS = 24  # the most concurrent requests of one call

_pool = Pool(4 * REQUESTS)


def submit_request(fn: Callable[..., T], *args: Any) -> Future[T]:
    """Start `fn(*args)` on the thread pool for network requests, and return its future."""
    future: Future[T] = Future()
    _pool.post(partial(_run, [future], fn, args))
    return future


def _run(holder: list[Future[T]], fn: Callable[..., T], args: tuple[Any, ...]) -> None:
    if holder[0].set_running_or_notify_cancel():
        try:
            holder[0].set_result(fn(*args))
        except BaseException as error:
            holder.pop().set_exception(error)  # pop, or the traceback would form a reference cycle


def request_result(future: Future[T]) -> T:
    """Wait for a request and return its result. Raise early if the calling job is cancelled."""
    done: SimpleQueue[object] = SimpleQueue()
    future.add_done_callback(lambda _: done.put(None))
    # A pool thread gives up its slot while it waits, so that nested requests cannot deadlock.
    released = thread_state.pool is _pool and Pool.release_slot()
    try:
        while True:
            try:
                done.get(timeout=0.1)
                break
            except Empty:
                check_cancelled()
    finally:
        if released:
            Pool.reacquire_slot()
    return future.result()


def gather(fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Call `fn` on each item on the network thread pool, and return the results in order.

    If a call raises, the error is raised here, and other calls may still be running.
    """
    running: deque[Future[T]] = deque()
    results = []
    for item in items:
        if len(running) == REQUESTS:
            results.append(request_result(running.popleft()))
        check_cancelled()
        running.append(submit_request(fn, item))
    return results + [request_result(future) for future in running]
