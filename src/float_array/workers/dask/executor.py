"""Runs `submit` calls on a Dask cluster, and leaves their results there until they are read."""

import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from math import prod
from operator import getitem
from typing import Any, NamedTuple

from float_array._runtime.futures import CellFuture
from float_array._runtime.imports import require_extra
from float_array._runtime.jobs import Job
from float_array._runtime.pool import pool, register_exit_wait, unfinished
from float_array.base.dtypes import NDArray
from float_array.base.spec import Spec
from float_array.errors import DTypeError, PendingError
from float_array.kernels.memory import copy_of
from float_array.sources.base import BLOCK_SIZE, ReadHints, Source, WholeSource, owned
from float_array.sources.materialize import values_of, values_of_all
from float_array.sources.view_ops import ViewOp, shape_proxy
from float_array.sources.views import apply_view
from float_array.storage.shm.recycling import is_leased
from float_array.storage.shm.segment import MIN_SHARED_BYTES
from float_array.workers.arguments import Arguments, call_with, name_of
from float_array.workers.containers import with_private_arrays
from float_array.workers.lazy_pickle import LazyPickle
from float_array.workers.reaper import reaper
from float_array.workers.returns import ResultSpec, check_result
from float_array.workers.shm_placement import IdentityMap, key_of

# The operations that select a part of a task's result: `getitem` or a view op, and its argument.
Steps = list[tuple[Callable[[Any, Any], Any], Any]]

_CANCELLED = "The call was cancelled before it started."


class Opaque:
    """A wrapper that keeps Dask from searching inside a value, but reports the value's size."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __sizeof__(self) -> int:
        total, stack = 0, [self.value]
        for _ in range(1_000_000):  # bounded, because the value may contain itself
            if not stack:
                break
            value = stack.pop()
            if type(value) in (dict, list, tuple):
                stack += value.values() if isinstance(value, dict) else value
            else:
                nbytes = getattr(value, "nbytes", None)
                total += nbytes if isinstance(nbytes, int) else sys.getsizeof(value)
        return total


class Reference(NamedTuple):
    """A placeholder for an array argument that is already stored on the Dask cluster.

    `input_number` says which input of the Dask task holds the array, and `steps` are the indexing
    and view operations that select the array from that input.
    """

    input_number: int
    steps: Steps


def _select(value: Any, steps: Steps) -> Any:
    """Apply the indexing and view operations in `steps` to a Dask task's result, in order."""
    for step, argument in steps:
        is_view = isinstance(value, Source)
        value = apply_view(value, step, argument) if is_view else step(value, argument)
    return value


def _fetch(result: Opaque, steps: Opaque) -> Opaque:
    """Select a part of a result on its Dask worker, so that only that part is sent back."""
    return Opaque(_select(result.value, steps.value))


class _ClusterValue:
    """An array or a weight map on a Dask cluster, which is fetched whole and then cached."""

    fetched: Any = None

    def __init__(self, future: Any, steps: Steps) -> None:
        self.future, self.steps = future, steps

    def fetch(self, more_steps: Steps) -> Any:
        future, steps = self.future, self.steps + more_steps
        if steps:
            future = future.client.submit(_fetch, future, Opaque(steps), pure=False)
        return future.result().value


class ClusterSource(WholeSource):
    """An array that a finished task left on a Dask worker.

    The first read fetches the array and caches it. Reading a view fetches only the values of the
    view.
    """

    _values: NDArray | None = None

    def __init__(self, part: _ClusterValue, name: str | None, spec: Spec) -> None:
        super().__init__(spec.shape, spec.dtype)
        self._part, self._name = part, name
        self._views: Steps = []
        self.hints = ReadHints(max(BLOCK_SIZE, prod(self.shape)))

    @property
    def client(self) -> Any:
        return self._part.future.client

    def location(self) -> tuple[Any, Steps]:
        """Return the Dask future that holds this array, and the indexing steps that select it."""
        return self._part.future, self._part.steps + self._inner_steps()

    def _inner_steps(self) -> Steps:
        return self._views if self._name is None else [(getitem, self._name), *self._views]

    def read_whole(self) -> NDArray:
        part, steps = self._part, self._inner_steps()
        if self._values is None:
            if part.fetched is None and not self._views:
                part.fetched = part.fetch([])
            source = part.fetch(steps) if part.fetched is None else _select(part.fetched, steps)
            self._values = values_of(source)
        return self._values

    def view(self, step: ViewOp, argument: Any) -> Source:
        shape = step(shape_proxy(self.shape), argument).shape
        view = ClusterSource(self._part, self._name, Spec(shape, self.dtype))
        view._views = [*self._views, (step, argument)]
        return view

    def pickles_by_reference(self) -> bool:
        return False


def _cluster_sources(promised: ResultSpec, future: Any, steps: Steps | None = None) -> Any:
    """Return a source for each array that a finished Dask task holds, without fetching any.

    The sources are nested in the same way as `promised`, the `returns=` argument of `submit`.
    """
    steps = steps or []
    if isinstance(promised, tuple):
        return [_cluster_sources(p, future, [*steps, (getitem, i)]) for i, p in enumerate(promised)]
    part = _ClusterValue(future, steps)
    if isinstance(promised, Spec):
        return ClusterSource(part, None, promised)
    return {name: ClusterSource(part, name, spec) for name, spec in promised.items()}


class DaskExecutor(Executor):
    """A `concurrent.futures.Executor` that runs calls on a `dask.distributed` cluster.

    With `fa.submit(..., returns=..., executor=...)`, a result stays on its worker until you read
    it, and is freed there when you drop it. A large frozen argument is copied to the cluster only
    once, however many calls use it. Creating the executor does not block, and shutting it down
    leaves the client open.

    Args:
        client: A `distributed.Client` that was not created with `asynchronous=True`.

    Raises:
        DTypeError: If `client` is not a synchronous `distributed.Client`.
        ModuleNotFoundError: If the `dask` extra is not installed.
    """

    def __init__(self, client: Any) -> None:
        distributed = require_extra("distributed", "dask", "DaskExecutor")
        if not isinstance(client, distributed.Client) or client.asynchronous:
            raise DTypeError(
                f"DaskExecutor takes a blocking distributed.Client, not {client!r}. "
                "Create it with asynchronous=False. The results can still be awaited."
            )
        self._client = client
        self._closed = False
        self._lock = threading.RLock()
        self._running: set[DaskJob] = set()
        self._aborted: set[DaskJob] = set()  # sent to the cluster, and to be cancelled if unstarted
        self._sent = IdentityMap[tuple[Any, Steps]]()  # where each array that was sent is stored
        register_exit_wait()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run `fn(*args, **kwargs)` on the cluster, as a standard executor would.

        This method does not block. Unlike `fa.submit`, it takes no snapshot of the arguments, and
        the result is copied back to this process as soon as the call finishes.

        Args:
            fn: The function to run.
            *args: The positional arguments of `fn`.
            **kwargs: The keyword arguments of `fn`.

        Returns:
            A Future of the result, which can also be awaited.

        Raises:
            RuntimeError: If the executor has been shut down.
        """
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        arguments = Arguments((), {})
        arguments.args, arguments.kwargs = list(args), kwargs
        return CellFuture(DaskJob(fn, arguments, None, self).after(None))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop accepting new calls. The Dask client stays open.

        Args:
            wait: Whether to block until the calls that were already submitted are done.
            cancel_futures: Whether to cancel the calls that have not finished.
        """
        self._closed = True
        jobs = list(self._running)
        if cancel_futures:
            for job in jobs:
                job.cancel()
        if wait:
            for job in jobs:
                job.block()

    def _cancel_unstarted(self) -> None:
        """Cancel the aborted calls that no worker has started, with one request to each worker."""
        with self._lock:
            jobs = self._aborted.copy()
            self._aborted -= jobs
        if not jobs:
            return
        try:
            answers = self._client.run(_forbid, [job.token for job in jobs], on_error="ignore")
        except Exception:  # the cluster is gone, which fails these calls anyway
            return
        started = set().union(*answers.values())
        for job in jobs:
            if job.token not in started:
                job.cancel()

    def _references(self, arguments: Arguments) -> tuple[list[Any], list[Any]]:
        """Send a call's large arrays to the cluster, unless they are already there.

        Return a list with a Reference for each array on the cluster and the source itself for each
        other array, and a list of the Dask futures that the References point into.
        """
        inputs: dict[Any, int] = {}  # the number of each Dask future
        arrays: list[Any] = [source.resolve_nowait() for source in arguments.arrays]
        with self._lock:
            for group in arguments.groups():
                self._send([x for x in arrays[group] if not self._is_on_cluster(x)])
            for i, array in enumerate(arrays):
                on_cluster = self._is_on_cluster(array)
                if location := array.location() if on_cluster else self._sent.get(key_of(array)):
                    future, steps = location
                    arrays[i] = Reference(inputs.setdefault(future, len(inputs)), steps)
                else:
                    arrays[i] = _without_lease(array)
        return arrays, list(inputs)

    def _is_on_cluster(self, array: Source) -> bool:
        return isinstance(array, ClusterSource) and array.client is self._client

    def _send(self, arrays: list[Source]) -> None:
        """Upload to the cluster, in one Dask task, the arrays that were not uploaded before.

        Do nothing if they are small in total and none is in a remote file. Such arrays are sent
        with each call instead.
        """
        keyed = [(key_of(array), array) for array in arrays]
        new = {id(key): (key, array) for key, array in keyed if self._sent.get(key) is None}
        sources = [array for _, array in new.values()]
        remote = [x for x in sources if x.hints.is_remote]
        if sum(x.nbytes for x in sources) < MIN_SHARED_BYTES and not remote:
            return
        local = Opaque([None if x.hints.is_remote else _without_lease(x) for x in sources])
        # Unlike scattered data, the result of a task is restored if its worker is lost.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            by_reference = LazyPickle(remote, with_files=False)
            future = self._client.submit(_weights, local, by_reference, pure=False)
        for position, (key, _) in enumerate(new.values()):
            self._sent.set(key, (future, [(getitem, position)]))


def _without_lease(source: Source) -> Source:
    """Return `source`, or a copy of it if it occupies a reusable buffer, as a `BufferPool`'s do.

    A Dask client keeps its recent messages in a log, so the buffer would not return to its pool.
    """
    values = source.cached
    return owned(copy_of(values)) if values is not None and is_leased(values) else source


def _weights(local: Opaque, remote: LazyPickle) -> Opaque:
    """Return a list of argument arrays, as a Dask task whose result later calls can reuse.

    `local` holds the arrays that were sent by value, and None for each array in a remote file.
    Those are downloaded here, on the worker, from `remote`.
    """
    fetched = map(owned, values_of_all(remote.open()))
    return Opaque([source or next(fetched) for source in local.value])


# On a worker: for the token of each call, None while the call is running, or the time at which it
# was forbidden. Dask can cancel a task, but does not say whether its function is still running.
_claims: dict[str, float | None] = {}
_FORBID_SECONDS = 600  # far longer than Dask takes to tell a worker that a task is cancelled


class _Skipped(Exception):
    """Raised on a worker in place of running a call that was forbidden."""


def _forbid(tokens: list[str]) -> list[str]:
    """Keep calls from starting on this worker, and return the tokens of those that are running."""
    now = time.monotonic()
    for token, since in _claims.copy().items():
        if since is not None and now - since > _FORBID_SECONDS:
            _claims.pop(token, None)
    return [token for token in tokens if _claims.setdefault(token, now) is None]


class _DaskCall:
    """A function and its arguments in one callable object, so that Dask does not search them."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        arrays: list[Any],
        promised: ResultSpec | None,
        token: str,
    ) -> None:
        self.__name__, self._token = name_of(fn), token
        self._call = arguments.bind(fn)
        self._arrays, self._promised = arrays, promised

    def __call__(self, *inputs: Opaque) -> Opaque:
        def source_of(number: int) -> Any:
            x = self._arrays[number]
            return _select(inputs[x.input_number].value, x.steps) if type(x) is Reference else x

        def read(numbers: list[int]) -> list[NDArray]:
            return values_of_all([source_of(number) for number in numbers])

        if _claims.setdefault(self._token, None) is not None:
            raise _Skipped
        try:
            result = with_private_arrays([call_with(self._call, read)])
        finally:
            _claims.pop(self._token, None)
        if self._promised is not None:
            result = check_result(self._promised, self.__name__, result)
        return Opaque(result)


class DaskJob(Job[Any]):
    """A cell that computes one call on a Dask cluster."""

    _future: Any = None
    _is_aborted = False

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        promised: ResultSpec | None,
        executor: DaskExecutor,
    ) -> None:
        super().__init__(fn, (arguments,))
        self._promised, self._executor = promised, executor
        self.token = uuid.uuid4().hex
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
        self._stop_watching()
        return True

    def abort(self) -> None:
        if self.claim() is not None:
            self.fail(CancelledError(_CANCELLED))
        elif not self._is_aborted:
            self._is_aborted = True
            self._ask_workers_to_skip()

    def _ask_workers_to_skip(self) -> None:
        if self._is_aborted and self._future is not None:
            self._executor._aborted.add(self)
            pool.post(self._executor._cancel_unstarted)

    def is_current(self) -> bool:
        """Return False if the job is waiting for a Dask client that has closed."""
        return self._future is None or self._executor._client.status != "closed"

    def _stop_watching(self) -> None:
        reaper.unwatch(self)
        unfinished.pop(self, None)

    def _take_future(self) -> Any:
        """Remove and return this job's Dask future, or None if another thread has taken it.

        This makes sure that only one thread collects the result or cancels the task.
        """
        return self.__dict__.pop("_future", None)

    def _run(self) -> None:
        """Send the call to the cluster. This runs on a background thread, since it can be slow."""
        call = self.claim()
        if call is None:
            return
        fn, (arguments,) = call
        try:
            arrays, inputs = self._executor._references(arguments)
            task = _DaskCall(fn, arguments, arrays, self._promised, self.token)
            future = self._executor._client.submit(task, *inputs, pure=False)
        except BaseException as error:
            call = arguments = arrays = task = None  # type: ignore[assignment]
            self.fail(error)
            return
        unfinished[self] = None
        reaper.watch(self, self.collect)  # a client that closes does not always run its callbacks
        self._future = future
        # Fetching the result on Dask's only callback thread would delay every other callback.
        future.add_done_callback(lambda _: pool.post(self.collect))
        self._ask_workers_to_skip()

    def collect(self) -> None:
        """Resolve or fail the job, after its Dask task has finished or its client has closed."""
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
                value = _cluster_sources(self._promised, future)
        except _Skipped:
            self.fail(CancelledError(_CANCELLED))
        except BaseException as error:
            del future
            self.fail(error)
        else:
            self.resolve(value)
        finally:
            self._stop_watching()
