"""Pauses a writer before each of its requests in turn, while a second writer runs to completion.

The first writer then resumes, and must not harm what the second one wrote. The pause comes after
every check that the writer makes, as if the network had delayed the request.
"""

import os
import random
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, product
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import numpy as np

import float_array as fa
from float_array._runtime.messages import log
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.save_plan import SaveOptions, SavePlan
from float_array.checkpoints.version_list import VERSION_LIST, VersionList
from float_array.storage.registry import locate
from float_array.storage.remote import lock, obstore_client
from float_array.system import CORES
from tests.storage.servers import Server

_TIMEOUT = 60
_LOCAL_CALLS = ("rename", "replace", "mkdir", "unlink", "rmdir", "listdir", "scandir", "open")
_run_numbers = count()


def _weights(value: int) -> dict[str, Any]:
    """Return weights that differ by only one value each time, so that a channel stores deltas."""
    values = np.random.default_rng(0).random(1000, np.float32)
    return {name: np.concatenate([np.float32([value]), values]) for name in "ab"}


def _value_of(weights: fa.WeightMap) -> int:
    value = int(weights["a"][0].item())
    assert fa.digest(weights) == fa.digest(_weights(value)), "the checkpoint is a mixture"
    return value


class _Pause:
    """Blocks the requests of one writer, starting with the request that has a given number."""

    def __init__(self, request: int) -> None:
        self._numbers, self._request = count(), request
        self.reached, self.resumed = threading.Event(), threading.Event()
        self.happened = False
        self.thread: int | None = None

    def before_request(self) -> None:
        if next(self._numbers) >= self._request and not self.resumed.is_set():
            self.happened = True
            self.reached.set()
            assert self.resumed.wait(_TIMEOUT)

    @contextmanager
    def installed(self) -> Iterator[None]:
        def request(
            client: Any, *args: Any, run: Any = obstore_client.Client.run, **keywords: Any
        ) -> Any:
            if "client_options" in client.settings[1] and args[1] is not next:
                options = client.settings[1]["client_options"]
                self.before_request() if "user_agent" in options else None
            return run(client, *args, **keywords)

        def call(real: Any, *args: Any, **keywords: Any) -> Any:
            self.before_request() if threading.get_ident() == self.thread else None
            return real(*args, **keywords)

        with ExitStack() as stack:
            stack.enter_context(patch.object(obstore_client.Client, "run", request))
            for name in _LOCAL_CALLS:
                stack.enter_context(patch.object(os, name, partial(call, getattr(os, name))))
            yield


def _overtake(request: int, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """Pause `first` before its request number `request`, run `second`, and resume `first`.

    Return both results. The first is in a list, or is None if `first` failed. Return None if
    `first` made too few requests to be paused.
    """
    pause = _Pause(request)

    def paused() -> Any:
        pause.thread = threading.get_ident()
        try:
            with suppress(OSError, ValueError, KeyError):
                return [first()]
        finally:
            pause.reached.set()

    with pause.installed(), ThreadPoolExecutor(1) as thread:
        future = thread.submit(paused)
        try:
            assert pause.reached.wait(_TIMEOUT)
            other = second() if pause.happened else None
        finally:
            pause.resumed.set()
        first_result = future.result()
    assert first_result or pause.happened, "the first writer failed with no pause"
    return (first_result, other) if pause.happened else None


_PAUSED = {"client_options": {"user_agent": "paused"}}


def _save(path: str, value: int, size: int | None, options: Any = None) -> None:
    """Save without calling `fa.save`, which would queue the two writers one behind the other."""
    weights, destination = fa.WeightMap(_weights(value)), Destination.of(path, options)
    SavePlan(weights, destination, SaveOptions(max_shard_size=size)).run()


def saves(root: str, request: int, old: Any, first: int | None, second: int | None) -> bool:
    path = f"{root}/{next(_run_numbers)}-model"
    if old != "nothing":
        _save(path, 0, old)
    results = _overtake(
        request, partial(_save, path, 1, first, _PAUSED), partial(_save, path, 2, second)
    )
    if results is not None:
        assert _value_of(fa.load(path)) in ({1, 2} if results[0] else {2})
        _save(path, 3, first)
        assert _value_of(fa.load(path)) == 3
    return results is not None


def _act(channel: fa.Channel, action: str, value: int) -> dict[int, int]:
    """Run the steps of `action`, and return the value of each published version by number.

    The steps call the backend directly, so that they run on this thread and can be paused.
    """
    backend, published = channel._backend, {}
    for step in action.split(", "):
        if step == "rollback":
            with suppress(KeyError):  # the other writer has pruned it
                backend.rollback(0)
        else:
            number = backend.stage(fa.WeightMap(_weights(value)), None)(None, None)
            published[number], value = value, value + 1
    return published


def channels(root: str, request: int, options: Any, first: str, second: str) -> bool:
    path = f"{root}/{next(_run_numbers)}-run"
    paused = fa.Channel(path, keep=2, storage_options=_PAUSED, **options)
    # Version 0 has a different `keep`, so that a rollback to it has to rewrite its manifest.
    before = _act(fa.Channel(path, keep=3, **options), "publish", 0) | _act(paused, "publish", 1)
    other = fa.Channel(path, keep=2, **options)
    results = _overtake(request, partial(_act, paused, first, 10), partial(_act, other, second, 20))
    if results is None:
        return False
    by_first, by_second = results[0][0] if results[0] else {}, results[1]
    found = {number: _value_of(other.get(number).weights) for number in other.versions()}
    assert found and all(_value_of(fa.load(f"{path}/{n}")) == x for n, x in found.items())
    assert all(
        (n, x) in {*before.items(), *by_first.items(), *by_second.items()} for n, x in found.items()
    )
    listed = VersionList.parse(locate(path).child(VERSION_LIST).read(), VERSION_LIST)
    assert (listed.versions, listed.newest_id) == ([*found], other._backend.newest().token), (
        "the version list is out of date"
    )
    if "rollback" not in first + second:
        assert not by_first.keys() & by_second.keys(), (
            "both were told that they had published a number"
        )
    if by_second and ("rollback" not in first or not results[0]):
        assert found.get(max(by_second)) == by_second[max(by_second)], (
            "a published version was lost"
        )
    (number, value), *_ = _act(other, "publish", 30).items()
    assert _value_of(other.get(number).weights) == value
    return True


def scenarios(bucket: str, folder: str) -> list[Callable[[int], bool]]:
    found: list[Any] = [
        partial(_with_request, saves, bucket, layouts)
        for layouts in product(["nothing", None, 4004], [None, 4004], [None, 4004])
    ]
    seconds = ["publish", "publish, publish, publish", "rollback", "rollback, publish, publish"]
    options = [{}, {"max_shard_size": 4004}, {"deltas": True}]
    for root, *rest in product([bucket, folder], options, ["publish", "rollback"], seconds):
        found.append(partial(_with_request, channels, root, rest))
    assert len(found) == FULL_COUNT
    return found


def _with_request(scenario: Callable[..., bool], root: str, arguments: Any, request: int) -> bool:
    try:
        return scenario(root, request, *arguments)
    except BaseException as error:
        error.add_note(f"In {scenario.__name__}{arguments} at {root}, paused before {request}.")
        raise


FULL_COUNT = 60  # all the scenarios


def _run_some(chosen: list[tuple[int, int]], step: int) -> int:
    """Run scenarios, given the index and first request of each. Return the number of pauses."""
    others = {name: x for name, x in os.environ.items() if not name.startswith("AWS_")}
    pauses = 0
    with (
        Server(quick_reads=True) as server,
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, others | server.environment, clear=True),
        patch.object(lock, "SECONDS", 0.1),
        patch.object(log, "disabled", True),  # each overtaken writer warns that it did not clean up
    ):
        everything = scenarios("s3://bucket/pauses", folder)
        for index, request in chosen:
            while everything[index](request):
                request, pauses = request + step, pauses + 1
                server.clear()
                server.requests()
    return pauses


def run(count: int, seed: int, step: int = 1) -> str:
    rng = random.Random(seed)
    indices = rng.sample(range(FULL_COUNT), min(count, FULL_COUNT))
    chosen = [(index, rng.randrange(step)) for index in indices]
    if step > 1:
        pauses = _run_some(chosen, step)
    else:  # more processes than cores, because each also waits for locks to expire
        workers = min(len(chosen), CORES + 1, 8)
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            shares = [sorted(chosen)[first::workers] for first in range(workers)]
            pauses = sum(pool.map(partial(_run_some, step=step), shares))
    return f"{pauses:,} pauses in {len(chosen)} scenarios, with no fault"
