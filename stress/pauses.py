"""A writer is paused before each of its requests in turn, another finishes, and the first resumes.

The pause comes after every check that the writer makes, as if the network held the request up.
"""

import os
import random
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, product
from typing import Any
from unittest.mock import patch

import numpy as np

import float_array as fa
from float_array._runtime.failure import log
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.save_plan import SaveOptions, SavePlan
from float_array.storage.remote import lock, obstore_client
from tests.storage.servers import Server

_PATIENCE = 60
_LOCAL_CALLS = ("rename", "replace", "mkdir", "unlink", "rmdir", "listdir", "scandir", "open")
_places = count()


def _weights(value: int) -> dict[str, Any]:
    """Most values stay the same, so that a channel stores a delta."""
    values = np.random.default_rng(0).random(1000, np.float32)
    return {name: np.concatenate([np.float32([value]), values]) for name in "ab"}


def _value_of(weights: fa.WeightMap) -> int:
    value = int(weights["a"][0].item())
    assert fa.digest(weights) == fa.digest(_weights(value)), "the checkpoint is a mixture"
    return value


class _Pause:
    """Blocks all of one writer's requests, from a given one on."""

    def __init__(self, request: int) -> None:
        self._numbers, self._request = count(), request
        self.reached, self.resumed = threading.Event(), threading.Event()
        self.happened = False
        self.thread: int | None = None

    def before_request(self) -> None:
        if next(self._numbers) >= self._request and not self.resumed.is_set():
            self.happened = True
            self.reached.set()
            assert self.resumed.wait(_PATIENCE)

    @contextmanager
    def installed(self) -> Iterator[None]:
        def request(
            own: Any, *args: Any, run: Any = obstore_client.Client.run, **keywords: Any
        ) -> Any:
            if "client_options" in own.recipe[1] and args[1] is not next:
                options = own.recipe[1]["client_options"]
                self.before_request() if "user_agent" in options else None
            return run(own, *args, **keywords)

        def call(real: Any, *args: Any, **keywords: Any) -> Any:
            self.before_request() if threading.get_ident() == self.thread else None
            return real(*args, **keywords)

        with ExitStack() as stack:
            stack.enter_context(patch.object(obstore_client.Client, "run", request))
            for name in _LOCAL_CALLS:
                stack.enter_context(patch.object(os, name, partial(call, getattr(os, name))))
            yield


def _overtake(request: int, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """The results of both, with None for a first that failed. None if it had no such request."""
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
            assert pause.reached.wait(_PATIENCE)
            other = second() if pause.happened else None
        finally:
            pause.resumed.set()
        own = future.result()
    assert own or pause.happened, "the first writer failed with no pause"
    return (own, other) if pause.happened else None


_PAUSED = {"client_options": {"user_agent": "paused"}}


def _save(place: str, value: int, size: int | None, options: Any = None) -> None:
    """Not through save(), which would put the two in line itself."""
    weights, destination = fa.WeightMap(_weights(value)), Destination.of(place, options)
    SavePlan(weights, destination, SaveOptions(max_shard_size=size)).run()


def saves(root: str, request: int, old: Any, first: int | None, second: int | None) -> bool:
    place = f"{root}/{next(_places)}-model"
    if old != "nothing":
        _save(place, 0, old)
    results = _overtake(
        request, partial(_save, place, 1, first, _PAUSED), partial(_save, place, 2, second)
    )
    if results is not None:
        assert _value_of(fa.load(place)) in ({1, 2} if results[0] else {2})
        _save(place, 3, first)
        assert _value_of(fa.load(place)) == 3
    return results is not None


def _act(channel: fa.Channel, action: str, value: int) -> dict[int, int]:
    """The value of each version that it published. On this thread, so that it can be paused."""
    shelf, published = channel._shelf, {}
    for step in action.split(", "):
        if step == "rollback":
            with suppress(KeyError):  # the other writer has pruned it
                shelf.rollback(0)
        else:
            number = shelf.stage(fa.WeightMap(_weights(value)), None)(None, None)
            published[number], value = value, value + 1
    return published


def channels(root: str, request: int, options: Any, first: str, second: str) -> bool:
    place = f"{root}/{next(_places)}-run"
    paused = fa.Channel(place, keep=2, storage_options=_PAUSED, **options)
    # With another `keep`, so that a rollback has to rewrite this one's manifest.
    before = _act(fa.Channel(place, keep=3, **options), "publish", 0) | _act(paused, "publish", 1)
    other = fa.Channel(place, keep=2, **options)
    results = _overtake(request, partial(_act, paused, first, 10), partial(_act, other, second, 20))
    if results is None:
        return False
    own, theirs = results[0][0] if results[0] else {}, results[1]
    found = {number: _value_of(other.get(number).weights) for number in other.versions()}
    assert found and all(_value_of(fa.load(f"{place}/{n}")) == x for n, x in found.items())
    assert all((n, x) in {*before.items(), *own.items(), *theirs.items()} for n, x in found.items())
    if "rollback" not in first + second:
        assert not own.keys() & theirs.keys(), "both were told that they had published a number"
    if theirs and ("rollback" not in first or not results[0]):
        assert found.get(max(theirs)) == theirs[max(theirs)], "a published version was lost"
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
    return found


def _with_request(scenario: Callable[..., bool], root: str, arguments: Any, request: int) -> bool:
    try:
        return scenario(root, request, *arguments)
    except BaseException as error:
        error.add_note(f"In {scenario.__name__}{arguments} at {root}, paused before {request}.")
        raise


FULL_COUNT = 60  # all the scenarios


def run(count: int, seed: int, step: int = 1) -> str:
    others = {name: x for name, x in os.environ.items() if not name.startswith("AWS_")}
    rng, pauses = random.Random(seed), 0
    with (
        Server() as server,
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, others | server.environment, clear=True),
        patch.object(lock, "SECONDS", 0.1),
        patch.object(log, "disabled", True),  # each overtaken writer warns that it did not clean up
    ):
        everything = scenarios("s3://bucket/pauses", folder)
        for scenario in (chosen := rng.sample(everything, min(count, len(everything)))):
            request = rng.randrange(step)
            while scenario(request):
                request, pauses = request + step, pauses + 1
    return f"{pauses:,} pauses in {len(chosen)} scenarios, with no fault"
