"""The threads that wait for servers, so that many requests are out at once and Ctrl-C is heard."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.pool import Pool, here

T = TypeVar("T")

REQUESTS = 24  # that one call has out at once

_network = Pool(4 * REQUESTS)


def submit_request(fn: Callable[..., T], *args: Any) -> Future[T]:
    future: Future[T] = Future()
    _network.post(partial(_run, [future], fn, args))
    return future


def _run(holder: list[Future[T]], fn: Callable[..., T], args: tuple[Any, ...]) -> None:
    if holder[0].set_running_or_notify_cancel():
        try:
            holder[0].set_result(fn(*args))
        except BaseException as error:
            holder.pop().set_exception(error)  # its traceback keeps this frame


def request_result(future: Future[T]) -> T:
    """Waits, unless the call that this thread helps is given up."""
    ended: SimpleQueue[object] = SimpleQueue()
    future.add_done_callback(lambda _: ended.put(None))
    aside = here.pool is _network and Pool.release_slot()
    try:
        while True:
            try:
                ended.get(timeout=0.1)
                break
            except Empty:
                check_cancelled()
    finally:
        if aside:
            Pool.reacquire_slot()
    return future.result()


def gather(fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`fn` of each item, many at a time. If one raises, others may still be running."""
    running: deque[Future[T]] = deque()
    results = []
    for item in items:
        if len(running) == REQUESTS:
            results.append(request_result(running.popleft()))
        check_cancelled()
        running.append(submit_request(fn, item))
    return results + [request_result(future) for future in running]
