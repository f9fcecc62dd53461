"""`submit` on a dask.distributed cluster, with results that stay there until they are read."""

import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from operator import getitem
from typing import Any

from float_array._runtime.futures import CellFuture
from float_array._runtime.imports import require_extra
from float_array._runtime.jobs import Job
from float_array._runtime.pool import finish_first_at_exit, pool, start_thread, unfinished
from float_array._runtime.process_hooks import after_fork
from float_array.base.dtypes import NDArray
from float_array.errors import DTypeError, PendingError
from float_array.sources.base import Source, owned
from float_array.sources.materialize import values_of_all
from float_array.storage.shm.segment import LARGE
from float_array.workers.arguments import Arguments, call_with, name_of
from float_array.workers.containers import with_private_arrays
from float_array.workers.dask.remote_source import Boxed, Reference, Remote, remote_results
from float_array.workers.lazy_pickle import LazyPickle
from float_array.workers.returns import Promised, accept
from float_array.workers.shm_placement import key_of


class DaskExecutor(Executor):
    """An executor over a `distributed.Client`.

    With `submit(..., returns=...)`, a result stays on its worker until it is read, and is freed
    there when it is dropped here. Frozen arrays are sent once. Shutdown leaves the client open.
    """

    def __init__(self, client: Any) -> None:
        distributed = require_extra("distributed", "dask", "DaskExecutor")
        if not isinstance(client, distributed.Client) or client.asynchronous:
            raise DTypeError(
                f"DaskExecutor takes a blocking distributed.Client, not {client!r}. "
                "Our arrays can be awaited all the same."
            )
        self._client = client
        self._closed = False
        self._lock = threading.RLock()
        self._running: set[DaskJob] = set()
        # By the id of what was sent, for as long as that lives.
        self._sent: dict[int, tuple[weakref.ref[Any], Any, int]] = {}
        finish_first_at_exit()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run any function, as a stock executor would: its result comes back when it ends."""
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        held = Arguments((), {})
        held.args, held.kwargs = list(args), kwargs
        return CellFuture(DaskJob(fn, held, None, self).after(None))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._closed = True
        jobs = list(self._running)
        if cancel_futures:
            for job in jobs:
                job.cancel()
        if wait:
            for job in jobs:
                job.block()

    def _references(self, held: Arguments) -> tuple[list[Any], list[Any]]:
        """For each array, the array itself or a Reference into the futures that come with them."""
        futures: dict[Hashable, Any] = {}
        arrays: list[Any] = [source.resolve_nowait() for source in held.arrays]
        with self._lock:
            for group in held.groups():
                self._send([x for x in arrays[group] if not self._holds(x)])
            for i, array in enumerate(arrays):
                if self._holds(array):
                    future, steps = array.location()
                elif (sent := self._sent.get(id(key_of(array)))) is not None:
                    future, steps = sent[1], [(getitem, sent[2])]
                else:
                    continue
                futures[future.key] = future
                arrays[i] = Reference(future.key, steps)
        return arrays, list(futures.values())

    def _holds(self, array: Source) -> bool:
        return isinstance(array, Remote) and array.client is self._client

    def _send(self, arrays: list[Source]) -> None:
        keyed = [(key_of(array), array) for array in arrays]
        new = {id(key): (key, array) for key, array in keyed if id(key) not in self._sent}
        sources = [array for _, array in new.values()]
        if sum(x.nbytes for x in sources) < LARGE and not any(x.hints.is_remote for x in sources):
            return
        # As a task, not scattered: the scheduler can then restore it after any worker is lost.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            far = LazyPickle([x for x in sources if x.hints.is_remote], with_files=False)
            near = Boxed([None if x.hints.is_remote else x for x in sources])
            future = self._client.submit(_weights, near, far, pure=False)
        sent = self._sent
        for position, (number, (key, _)) in enumerate(new.items()):
            forget = weakref.ref(key, lambda _, n=number: sent.pop(n, None))  # type: ignore[misc]
            sent[number] = (forget, future, position)


def _weights(near: Boxed, far: LazyPickle) -> Boxed:
    """What lies on a server is fetched by the worker, and fills the gaps in the rest."""
    fetched = map(owned, values_of_all(far.open()))
    return Boxed([source or next(fetched) for source in near.value])


class _DaskCall:
    """A function and its arguments in one object, so that Dask does not look inside them."""

    def __init__(
        self, fn: Callable[..., Any], held: Arguments, arrays: list[Any], promised: Promised | None
    ) -> None:
        self.__name__ = name_of(fn)
        self._call = held.of(fn)
        self._arrays, self._promised = arrays, promised
        self.keys: list[Hashable] = []

    def __call__(self, *inputs: Boxed) -> Boxed:
        by_key = dict(zip(self.keys, inputs, strict=True))

        def read(numbers: list[int]) -> list[NDArray]:
            given = map(self._arrays.__getitem__, numbers)
            return values_of_all(
                [x.follow(by_key[x.key]) if isinstance(x, Reference) else x for x in given]
            )

        result = with_private_arrays([call_with(self._call, read)])
        return Boxed(
            result if self._promised is None else accept(self._promised, self.__name__, result)
        )


class DaskJob(Job[Any]):
    _future: Any = None

    def __init__(
        self,
        fn: Callable[..., Any],
        held: Arguments,
        promised: Promised | None,
        executor: DaskExecutor,
    ) -> None:
        super().__init__(fn, (held,))
        self._promised, self._executor = promised, executor
        if executor._closed:
            self.claim()
            self.fail(RuntimeError("cannot schedule new futures after shutdown"))
            return
        executor._running.add(self)
        self.subscribe(executor._running.discard)

    def stop(self) -> bool:
        if super().stop():
            return True
        future = self._future
        if future is None or future.done() or self._take_future() is None:
            return False
        future.cancel()
        _watcher.discard(self)
        return True

    def _take_future(self) -> Any:
        """Of those who would collect it or cancel it, only the first gets it."""
        return self.__dict__.pop("_future", None)

    def _run(self) -> None:
        """On the default pool, since sending may take long."""
        call = self.claim()
        if call is None:
            return
        fn, (held,) = call
        try:
            arrays, inputs = self._executor._references(held)
            task = _DaskCall(fn, held, arrays, self._promised)
            task.keys = [future.key for future in inputs]
            future = self._executor._client.submit(task, *inputs, pure=False)
        except BaseException as error:
            call = held = arrays = task = None  # type: ignore[assignment]
            self.fail(error)
            return
        _watcher.add(self)
        self._future = future
        # Not on Dask's one callback thread, which a fetch would hold up.
        future.add_done_callback(lambda _: pool.post(self.collect))

    def collect(self) -> None:
        future = self._take_future()
        if future is None:
            return
        try:
            if future.status == "cancelled" or future.client.status != "running":
                raise PendingError(
                    "Dask dropped this work: it was cancelled there, or the client closed."
                )
            if self._promised is None or future.status == "error":
                value = future.result().value
            else:
                value = remote_results(self._promised, future)
        except BaseException as error:
            del future
            self.fail(error)
        else:
            self.resolve(value)
        finally:
            _watcher.discard(self)


class _Watcher:
    """Counts jobs as in flight, and ends those whose client has closed without calling back."""

    def __init__(self) -> None:
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._jobs: set[DaskJob] = set()
        self._watching = False

    def add(self, job: DaskJob) -> None:
        unfinished[job] = None
        with self._lock:
            self._jobs.add(job)
            if not self._watching:
                self._watching = True
                start_thread(self._watch)

    def discard(self, job: DaskJob) -> None:
        self._jobs.discard(job)
        unfinished.pop(job, None)

    def _watch(self) -> None:
        while True:
            time.sleep(0.25)
            with self._lock:
                if not self._jobs:
                    self._watching = False
                    return
                jobs = [x for x in list(self._jobs) if x._executor._client.status == "closed"]
            while jobs:
                jobs.pop().collect()


_watcher = _Watcher()
