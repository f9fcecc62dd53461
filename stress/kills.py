"""Kills saving processes at random points, while a reader checks that each version is complete."""

import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import numpy as np

import float_array as fa
from float_array.storage.registry import locate
from float_array.storage.remote.obstore_client import Client

FULL_COUNT = 1000

_NAMES = [f"layer.{i}.weight" for i in range(6)]
_SIZE = 2048
_FILES = (1, 1, 2, 3, 3)  # the files per save. With a repeat, shards replace same-named shards
_CHANGES = ("mkdir", "rmdir", "fsync", "link", "replace", "unlink")
_TIMEOUT = 60

_CAN_FORK = "fork" in multiprocessing.get_all_start_methods()
_context = multiprocessing.get_context("fork" if _CAN_FORK else "spawn")
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, SIGTERM is TerminateProcess


def _weights(version: int) -> dict[str, np.ndarray]:
    return {name: np.full(_SIZE, version * 10 + i, np.int64) for i, name in enumerate(_NAMES)}


def _save(folder: str, version: int, files: int) -> None:
    limit = len(_NAMES) // files * _SIZE * 8
    fa.save(_weights(version), folder, metadata={"version": str(version)}, max_shard_size=limit)


def _whole_version(weights: fa.WeightMap) -> int:
    """Return the version of a checkpoint, and raise if it is incomplete or mixed with another."""
    version = int(weights.metadata["version"])
    expected = _weights(version)
    if list(weights) != _NAMES or not all(np.array_equal(weights[n], expected[n]) for n in _NAMES):
        raise AssertionError(f"Version {version} is mixed with another.")
    return version


def _read_in_a_loop(folder: str, reads: Any, stop: Any, calls: Any) -> None:
    latest, parent = 0, os.getppid()
    while not stop.value and os.getppid() == parent:
        if not (_CAN_FORK or calls.value):  # leave the processor to the saver that is starting
            time.sleep(0.005)
            continue
        try:
            version = _whole_version(fa.load(folder, mmap=reads.value % 2 == 0))
        except fa.FormatError as error:
            if "://" in folder and "replaced or removed after it was opened" in str(error):
                continue  # a bucket keeps no old version for its readers
            raise
        if version < latest:
            raise AssertionError(f"Version {version} came back after version {latest}.")
        latest = version
        reads.value += 1


def _save_until(call: int, folder: str, version: int, files: int, calls: Any) -> None:
    """Save, but die just before the given call to the system or to a bucket, counted from 1."""

    def watch(frame: FrameType, event: str, function: Any) -> None:
        is_system_call = event == "c_call" and function is not os.fspath
        is_system_call = is_system_call and function.__module__ in ("posix", "fcntl")
        if event == "c_call" and function.__module__ == "nt":  # most calls there only parse paths
            is_system_call = function.__name__ in _CHANGES
        if (
            (event == "call" and frame.f_code is Client.run.__code__)
            if "://" in folder
            else is_system_call
        ):
            calls.value += 1
            if calls.value == call:
                os.kill(os.getpid(), _KILL)

    if not _CAN_FORK:  # otherwise most kills would fall into the imports of the first save
        with tempfile.TemporaryDirectory() as scratch:
            _save(scratch, version, files)
    calls.value = 0
    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(watch,)) as thread:
        thread.submit(
            _save, folder, version, files
        ).result()  # the main thread would not save itself


class _Savers:
    def __init__(self, folder: str, rng: random.Random, calls: Any) -> None:
        self._folder, self._rng, self._calls = folder, rng, calls
        # The system calls and seconds that the latest complete save took, by its number of files.
        self._lengths: dict[int, tuple[int, float]] = {}

    def killed(self, version: int, files: int) -> bool:
        """Start a save and try to kill it: between two system calls, or by the clock inside one."""
        runs_to_end = files not in self._lengths or self._rng.random() < 0.1
        calls, seconds = (0, 0.0) if runs_to_end else self._lengths[files]
        by_clock = calls and self._rng.random() < 0.25
        # The commit comes last, and is where a fault would be.
        call = 0 if by_clock else int(self._rng.random() ** 0.5 * 1.15 * calls)
        saver = _context.Process(
            target=_save_until, args=(call, self._folder, version, files, self._calls)
        )
        self._calls.value = 0
        saver.start()
        while not self._calls.value and saver.is_alive():
            time.sleep(0.0002 if _CAN_FORK else 0.005)
        start = time.monotonic()
        saver.join(self._rng.random() * seconds if by_clock else _TIMEOUT)
        hung = saver.is_alive() and not by_clock
        saver.kill()
        saver.join()
        if hung or saver.exitcode not in (0, _KILL, -_KILL):
            raise AssertionError(f"The save of version {version} failed or hung.")
        if saver.exitcode == 0:
            self._lengths[files] = (self._calls.value, time.monotonic() - start)
        return saver.exitcode != 0


def _check_no_leftovers(folder: str, files: int) -> None:
    shards = [f"model-{i + 1:05}-of-{files:05}.safetensors" for i in range(files)]
    expected = ["model.safetensors"] if files == 1 else [*shards, "model.safetensors.index.json"]
    found = sorted(locate(folder).store.names(folder) or ())
    if "://" in folder:  # with no renames, shards keep their temporary names
        found = [re.sub(r"\.new-\w{8}", "", name) for name in found]
    if found != [*expected, "older.npz"]:
        raise AssertionError(f"A whole save left {found}.")


def _is_between_renames(folder: str) -> bool:
    """Return whether a save on Windows was killed while an old file was moved aside."""
    return not {*locate(folder).store.names(folder)} <= {
        name + "/" * os.path.isdir(os.path.join(folder, name)) for name in os.listdir(folder)
    }


def run(count: int, seed: int, url: str | None = None) -> str:
    """Kill `count` saves, and return a summary. Raise AssertionError on a fault."""
    rng, seen = random.Random(seed), Counter[str]()
    reads, calls, stop = _context.RawValue("q"), _context.RawValue("q"), _context.RawValue("b")
    with tempfile.TemporaryDirectory() as scratch:
        folder = url or scratch
        # What a reader would fall back on if it ever missed both the single file and the index.
        fa.save(_weights(-1), f"{folder}/older.npz", metadata={"version": "-1"})
        _save(folder, version := 0, current_files := 1)
        reader = _context.Process(target=_read_in_a_loop, args=(folder, reads, stop, calls))
        reader.start()
        try:
            savers, current = _Savers(folder, rng, calls), 0
            while seen["old"] + seen["new"] < count and reader.is_alive():
                version, files = version + 1, rng.choice(_FILES)
                held = None if url else fa.load(folder)  # Windows does not replace a mapped file
                before = held and _whole_version(held)
                killed = savers.killed(version, files)
                if held and _whole_version(held) != before:
                    raise AssertionError(f"Saving {version} changed a version that was open.")
                del held
                seen["aside"] += not url and _is_between_renames(folder)
                found = _whole_version(fa.load(folder))
                if found != version and not (killed and found == current):
                    raise AssertionError(f"Saving {version} over {current} left version {found}.")
                if killed:
                    seen["new" if found == version else "old"] += 1
                    seen["switching"] += (files == 1) != (current_files == 1)
                else:
                    _check_no_leftovers(folder, files)
                    seen["whole"] += 1
                if found == version:
                    current, current_files = version, files
            _save(folder, version + 1, files := rng.choice(_FILES))
            _check_no_leftovers(folder, files)
            seen["whole"] += 1
        finally:
            stop.value = True
            reader.join(_TIMEOUT)
            reader.kill()
        if not url:  # on Windows, a removed file stays hidden in the folder while it is open
            _save(folder, version + 2, 1)
            if (left := sorted(os.listdir(folder))) != ["model.safetensors", "older.npz"]:
                raise AssertionError(f"With no reader, a whole save left {left}.")
    if reader.exitcode != 0 or not reads.value:
        raise AssertionError("The reader failed, as it has printed, or never read.")
    return (
        f"{count:,} saves killed ({seen['switching']:,} going between one file and shards): "
        f"{seen['old']:,} left the old version and {seen['new']:,} the new; "
        f"{reads.value:,} reads saw whole versions; {seen['whole']:,} whole saves left no debris"
    ) + (f"; {seen['aside']:,} kills fell between two renames" if seen["aside"] else "")
