"""Kills publishers and followers at random, and checks for torn versions, hangs and leaks."""

import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count as counting
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

import float_array as fa
from float_array.errors import PendingError

FULL_COUNT = 1000

_SIZE = 1 << 14
_TIMEOUT_SECONDS = 60
_PUBLISHER_DIED = 7  # the exit code of a follower that has noticed its publisher's death
_FOLLOWERS, _HELD = 2, 2
# Two retained versions, those that followers hold, one free segment, two being written, the
# manifest, and the segment for the final version.
_MAX_SEGMENTS = 2 + _FOLLOWERS * (_HELD + 1) + 1 + 2 + 2

_fork = multiprocessing.get_context("fork")
_Channel = fa.Channel  # imported here, once, and not in each child


def _weights(number: int) -> dict[str, np.ndarray]:
    """Return the weights of a version.

    Few bits change in each page, so a delta is small, except that all change at every ninth
    version.
    """
    weights = {}
    for i in range(3):
        values = np.random.default_rng([i, number // 9]).integers(1 << 62, size=_SIZE)
        values[::256] = number
        weights[f"layer.{i}"] = values
    return weights


def _check(number: int, weights: fa.WeightMap) -> None:
    expected = _weights(number)
    if list(weights) != list(expected) or any(
        (weights[n].data() != expected[n]).any() for n in expected
    ):
        raise AssertionError(f"Version {number} is torn.")


def _follow(pickled: bytes, seen: Any) -> None:
    held = deque[fa.Version](maxlen=_HELD)
    try:
        for version in pickle.loads(pickled).follow(timeout=_TIMEOUT_SECONDS):
            if held and version.number <= held[-1].number:
                raise AssertionError(f"Version {version.number} came after {held[-1].number}.")
            held.append(version)
            for each in held:
                _check(*each)
            seen[0], seen[1] = version.number, seen[1] + 1
    except PendingError:
        for each in held:
            _check(*each)
        os._exit(_PUBLISHER_DIED)


def _publish(options: dict[str, Any], pipe: Any, countdown: Any) -> None:
    """Publish forever. Once `countdown` is set, die just before that many more system calls."""

    def watch(_: FrameType, event: str, function: Any) -> None:
        ours = event == "c_call" and countdown.value and function is not os.fspath
        if ours and function.__module__ in ("posix", "fcntl"):
            if countdown.value == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            countdown.value -= 1

    threading.setprofile(watch)
    channel, parent = _Channel(**options), os.getppid()
    pipe.send(pickle.dumps(channel))
    futures = deque[Any]()
    for number in counting(max(channel.versions(), default=-1) + 1):
        futures.append(channel.publish(_weights(number), pin="best" if number % 7 == 0 else None))
        if os.getppid() != parent or (
            len(futures) > 1 and futures.popleft().result() != number - 1
        ):
            raise AssertionError(f"Version {number - 1} was committed under another number.")


class _Run:
    """One publisher and its followers. A process that is killed is replaced by a new one."""

    def __init__(self, options: dict[str, Any], rng: random.Random, totals: Counter[str]) -> None:
        self._options, self._rng, self._totals = options, rng, totals
        self._folder: Path | None = options.get("place")
        self._countdown = _fork.RawValue("q")
        self._seen = [
            _fork.RawArray("q", [-1, 0]) for _ in range(_FOLLOWERS)
        ]  # newest version, count
        self._start_publisher()
        self._followers = [self._start_follower(i) for i in range(_FOLLOWERS)]

    def _start_publisher(self) -> None:
        (receiver, sender), self._countdown.value = _fork.Pipe(), 0
        self._publisher = _fork.Process(
            target=_publish, args=(self._options, sender, self._countdown)
        )
        self._publisher.start()
        sender.close()
        self._pickled = receiver.recv()

    def _start_follower(self, i: int) -> Any:
        follower = _fork.Process(target=_follow, args=(self._pickled, self._seen[i]))
        follower.start()
        return follower

    def _until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            alive = all(process.is_alive() for process in [self._publisher, *self._followers])
            if not alive or time.monotonic() > deadline:
                raise AssertionError(f"A process failed (see its output) or hung before {what}.")
            time.sleep(0.001)

    def kill_one(self) -> None:
        counts = [seen[1] for seen in self._seen]
        self._until(
            lambda: all(seen[1] > n for seen, n in zip(self._seen, counts, strict=True)),
            "each follower had a new version",
        )
        if self._folder is None:
            self._check_segments()
        time.sleep(self._rng.random() * 0.005)
        if self._rng.random() < 0.4:
            i = self._rng.randrange(_FOLLOWERS)
            self._followers[i].kill()
            _expect_exit(self._followers[i], -signal.SIGKILL)
            self._followers[i] = self._start_follower(i)
            self._totals["followers"] += 1
            return
        if self._rng.random() < 0.25:
            self._publisher.kill()
        else:
            self._countdown.value = self._rng.randint(1, 250 if self._folder else 40)
        _expect_exit(self._publisher, -signal.SIGKILL)
        self._totals["publishers"] += 1
        if self._folder is None:
            for follower in self._followers:
                _expect_exit(follower, _PUBLISHER_DIED)
            self._start_publisher()
            self._followers = [self._start_follower(i) for i in range(_FOLLOWERS)]
        else:
            self._check_folder()
            self._start_publisher()

    def _check_segments(self) -> None:
        inodes = set()
        for link in Path(f"/proc/{self._publisher.pid}/fd").iterdir():
            with suppress(OSError):
                inodes |= {link.stat().st_ino} if "memfd" in os.readlink(link) else set()
        if len(inodes) > _MAX_SEGMENTS + 2:  # the listing is not atomic
            raise AssertionError(f"The publisher has {len(inodes)} segments.")

    def _check_folder(self) -> list[int]:
        """Check that every visible folder is a complete version, and that none was lost."""
        assert self._folder is not None
        numbers = sorted(int(path.name) for path in self._folder.glob("[0-9]*"))
        for number in numbers:
            _check(number, fa.load(self._folder / str(number)))
        channel = _Channel(self._folder)
        if numbers != channel.versions() or numbers[-1] < max(seen[0] for seen in self._seen):
            raise AssertionError(f"A version was lost: the folder has {numbers}.")
        if channel.get("best").number != numbers[-1] // 7 * 7:
            raise AssertionError(f"The pin was lost: the folder has {numbers}.")
        return numbers

    def stop(self) -> None:
        for process in [self._publisher, *self._followers]:
            process.kill()
            process.join()
        self._totals["versions"] += sum(seen[1] for seen in self._seen)

    def check_no_leftovers(self) -> None:
        if self._folder is not None:
            with _Channel(**self._options) as channel:
                number = channel.versions()[-1] + 1
                channel.publish(_weights(number), pin="best" if number % 7 == 0 else None).result()
            numbers, names = self._check_folder(), {*os.listdir(self._folder)} - {".versions.json"}
            if len(names) != len(numbers) or len(numbers) > 2 * 9 + 2:
                raise AssertionError(f"A completed publish left {sorted(names)}.")


def _expect_exit(process: Any, code: int) -> None:
    process.join(_TIMEOUT_SECONDS)
    if process.exitcode != code:
        raise AssertionError(f"A process hung or failed: its exit code is {process.exitcode}.")


def run(count: int, seed: int) -> str:
    """Kill `count` processes in memory, folder and delta channels, and raise on a fault."""
    rng, totals = random.Random(seed), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        kinds: list[dict[str, Any]] = [
            {},
            {"place": Path(scratch, "shards"), "max_shard_size": 16 * _SIZE},
            {"place": Path(scratch, "deltas"), "deltas": True},
        ]
        for i, options in enumerate(kinds):
            trial = _Run(options, rng, totals)
            try:
                for _ in range(i, count, len(kinds)):
                    trial.kill_one()
            finally:
                trial.stop()
            trial.check_no_leftovers()
    return (
        f"{count:,} processes killed ({totals['publishers']:,} publishers, {totals['followers']:,} "
        f"followers); {totals['versions']:,} versions followed, none torn; no hang or leak"
    )
