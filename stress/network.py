"""Kills servers, mirrors and followers, and cuts connections. Checks for torn versions and leaks.

A server publishes all the time. Through a proxy that can cut connections, two followers and a
mirror read its channel, and another process reads the mirror's link `latest`. Faults come in
bursts, so that some hit a recovery. After each burst, every reader must get a version that was
published later. All processes are forked from this one, so a restart takes milliseconds.
"""

import faulthandler
import importlib
import multiprocessing
import os
import random
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load as parse_safetensors

import float_array as fa
from float_array._runtime.messages import log
from float_array.channel import mirror
from float_array.cli.main import main as command

FULL_COUNT = 1000

_SIZE = 1 << 14
_TOKEN = "made-up-token"
_TIMEOUT_SECONDS = 60
_KEEP = 2
# A server whose caches are full has about 65 descriptors.
_MAX_DESCRIPTORS, _MAX_THREADS, _MAX_GROWTH_MIB = 80, 64, 32
_READERS = ("follower", "pending follower", "engine")
_CUTS = ("cut now", "cut in a reply")
# A process can show a leak only if it lives long, so two phases each spare some processes.
_PHASES = (
    ("server", "mirror", "follower", "pending follower", "rollback", *_CUTS),
    ("mirror", "follower", "pending follower", *_CUTS),
    ("server", *_CUTS),
)
_BURST = 5  # the most faults in a burst, which are all of different kinds
_SLOW_IMPORTS = (
    "channel.http.app",
    "channel.http.backend",
    "channel.http.server",
    "workers.process.reductions",
)

_fork = multiprocessing.get_context("fork")


def _weights(stamp: int) -> dict[str, np.ndarray]:
    """Return the weights of the version that has a unique `stamp`. Most deltas are small."""
    weights = {}
    for i in range(3):
        values = np.random.default_rng([i, stamp // 9]).integers(1 << 62, size=_SIZE)
        values[::256] = stamp
        weights[f"layer.{i}"] = values
    return weights


def _checked_stamp(arrays: dict[str, np.ndarray]) -> int:
    expected = _weights(stamp := int(arrays["layer.0"][0]))
    if arrays.keys() != expected.keys() or any((arrays[n] != expected[n]).any() for n in expected):
        raise AssertionError(f"The version with the stamp {stamp} is torn.")
    return stamp


def _open_files(pid: int) -> list[str]:
    return sorted(os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())


class _Trial:
    """One channel and the processes around it. A process that is killed is replaced."""

    def __init__(self, scratch: Path, in_memory: bool, rng: random.Random) -> None:
        self._run, self._copy = None if in_memory else scratch / "run", scratch / "copy"
        self._rng, self._listener = rng, socket.create_server(("127.0.0.1", 0))
        self._url = f"http://:{_TOKEN}@127.0.0.1:{self._listener.getsockname()[1]}"
        names = ("port", "stamp", "rollback", "cut now", "cut in a reply", "checked", *_READERS)
        self._shared = {name: _fork.RawValue("q") for name in names}
        self._roles: dict[str, Callable[[], object]] = {
            "proxy": self._proxy,
            "server": self._serve,
            "mirror": self._mirror,
            "follower": partial(self._follow, "follower", False),
            "pending follower": partial(self._follow, "pending follower", True),
            "engine": self._read_latest,
        }
        self._processes: dict[str, Any] = {}
        self._memory: dict[int, float] = {}  # the resident MiB of each process at its first check
        for role in self._roles:
            self._start(role)

    def _start(self, role: str) -> None:
        def run(parent: int) -> None:
            def exit_with_parent() -> None:
                while os.getppid() == parent:
                    time.sleep(1)
                os._exit(1)

            threading.Thread(target=exit_with_parent, daemon=True).start()
            faulthandler.register(signal.SIGUSR1, file=2)
            log.disabled = True  # the mirror warns of each outage
            self._roles[role]()

        self._processes[role] = _fork.Process(target=run, args=(os.getpid(),))
        self._processes[role].start()

    def _serve(self) -> None:
        """Publish and serve forever. A channel in memory starts again at 0 after each kill."""
        shared = self._shared
        channel = fa.Channel(self._run, keep=8, deltas=self._run is not None)
        with channel.serve(token=_TOKEN) as server:
            shared["port"].value = int(server.url.rstrip("/").rpartition(":")[2])
            while True:
                if shared["rollback"].value and (numbers := channel.versions()):
                    channel.rollback(numbers[-3:][0])
                    shared["rollback"].value = 0
                stamp = shared["stamp"].value = shared["stamp"].value + 1
                number = max(channel.versions(), default=-1) + 1
                notes = {"number": str(number), "stamp": str(stamp)}
                pin = None if stamp % 7 else "best"
                channel.publish(_weights(stamp), metadata=notes, pin=pin).result()
                # Slowing down while a reader recovers leaves the processor to that reader.
                lag = stamp - min(shared[reader].value for reader in _READERS)
                time.sleep(min(0.01 * lag, 0.08))

    def _proxy(self) -> None:
        """Forward connections to the server, and reset them when a cut is requested."""
        shared, sockets = self._shared, set[socket.socket]()

        def reset(*ends: socket.socket) -> None:
            for end in ends:
                sockets.discard(end)
                with suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    end.shutdown(socket.SHUT_RDWR)

        def pump(source: socket.socket, target: socket.socket, is_reply: bool) -> None:
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    if is_reply and (remaining := shared["cut in a reply"].value):
                        shared["cut in a reply"].value = max(0, remaining - len(data))
                        if remaining <= len(data):
                            target.sendall(data[: remaining - 1])
                            break
                    target.sendall(data)
            reset(source, target)

        def connect(client: socket.socket) -> None:
            with client, socket.socket() as server, suppress(OSError):
                if port := shared["port"].value:
                    server.connect(("127.0.0.1", port))
                    for end in (client, server):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        sockets.add(end)
                    (
                        requests := threading.Thread(target=pump, args=(client, server, False))
                    ).start()
                    pump(server, client, True)
                    requests.join()

        self._listener.settimeout(0.005)
        while True:
            with suppress(TimeoutError):
                threading.Thread(target=connect, args=self._listener.accept()[:1]).start()
            if shared["cut now"].value and sockets:
                reset(*[*sockets])
                shared["cut now"].value = 0

    def _mirror(self) -> None:
        mirror._ROLLBACK_WAIT_SECONDS = 0.01
        _quietly(["mirror", self._url, str(self._copy), "--keep", str(_KEEP)])

    def _saw(self, reader: str, stamp: int) -> None:
        self._shared[reader].value = stamp
        self._shared["checked"].value += 1  # only for the summary, so a lost update is harmless

    def _follow(self, role: str, pending: bool) -> None:
        held = None
        for number, weights in fa.Channel(self._url).follow(pending=pending):
            try:
                arrays = weights.data()
            except (OSError, KeyError, fa.FormatError, RuntimeError):
                if pending:  # the arrays of a version that is gone resolve to an error
                    continue
                raise
            stamp = _checked_stamp(arrays)
            if (weights.metadata["number"], weights.metadata["stamp"]) != (str(number), str(stamp)):
                raise AssertionError(f"Version {number} is torn: it has {weights.metadata}.")
            _checked_stamp(held or arrays)  # its memory must not be reused while it is held
            held = arrays
            self._saw(role, stamp)

    def _latest(self) -> int | None:
        """Return the stamp of the mirror's `latest`, or None if it has no such link yet."""
        while (link := self._copy / "latest").is_symlink():
            before = link.lstat().st_ino, link.readlink()
            try:
                content = (self._copy / before[1] / "model.safetensors").read_bytes()
                return _checked_stamp(parse_safetensors(content))
            except FileNotFoundError:
                if before == (link.lstat().st_ino, link.readlink()):
                    raise AssertionError("The link `latest` is torn from its version.") from None
        return None

    def _read_latest(self) -> None:
        link, seen = self._copy / "latest", None
        while True:
            if seen is not None or link.is_symlink():  # once it exists, it must never be missing
                now = link.lstat().st_ino, os.readlink(link)
                if now != seen or not link.exists():
                    self._saw("engine", self._latest() or 0)
                seen = now
            time.sleep(0.005)

    def _until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if dead := [role for role, x in self._processes.items() if not x.is_alive()]:
                raise AssertionError(f"The {dead[0]} failed (see its output) before {what}.")
            if time.monotonic() > deadline:
                for process in self._processes.values():
                    os.kill(process.pid, signal.SIGUSR1)  # makes it print the stack of each thread
                    time.sleep(0.2)
                state = {name: x.value for name, x in self._shared.items()}
                raise AssertionError(f"A process hung before {what}: {state}.")
            time.sleep(0.002)

    def _kill(self, role: str) -> None:
        (process := self._processes[role]).kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            raise AssertionError(f"The {role} failed (see its output).")

    def inject(self, faults: list[str]) -> None:
        """Cause the faults at random times, and wait until every reader has recovered."""
        for fault in faults:
            time.sleep(self._rng.random() * 0.02)
            if fault in self._roles:
                if fault == "server":
                    self._shared["port"].value = 0  # so that the proxy calls no port that is free
                self._kill(fault)
                self._latest()
                self._start(fault)
            else:
                self._shared[fault].value = self._rng.randint(1, 1 << self._rng.randint(4, 16))
                self._until(lambda x=self._shared[fault]: not x.value, f"the {fault}")
        self.wait_for_readers(f"each reader recovered from {faults}")
        self._check_leaks()

    def wait_for_readers(self, what: str) -> None:
        stamp = self._shared["stamp"].value
        self._until(lambda: all(self._shared[x].value > stamp for x in _READERS), what)

    def _check_leaks(self) -> None:
        for role, process in self._processes.items():
            status = Path(f"/proc/{process.pid}/status").read_text()
            threads, kib = (int(status.split(x)[1].split()[0]) for x in ("Threads:", "RssAnon:"))
            descriptors = len(os.listdir(f"/proc/{process.pid}/fd"))
            growth = kib / 1024 - self._memory.setdefault(process.pid, kib / 1024)
            if descriptors > _MAX_DESCRIPTORS or threads > _MAX_THREADS or growth > _MAX_GROWTH_MIB:
                raise AssertionError(
                    f"The {role} leaks: it has {descriptors} descriptors and {threads} threads, "
                    f"and has grown by {growth:.0f} MiB. Its files: {_open_files(process.pid)}"
                )
        # The kept versions, the pinned one, one more, the list, the link, and two hidden folders.
        if len(names := os.listdir(self._copy)) > _KEEP + 6:
            raise AssertionError(f"The mirror leaks files: {sorted(names)}.")

    def finish(self) -> int:
        """Check the mirrored folder after a last, complete copy. Return the versions checked."""
        self._kill("mirror")
        options = ["--keep", str(_KEEP), "--once"]
        for arguments in (["mirror", self._url, str(self._copy), *options], ["verify", self._copy]):
            self._roles["once"] = partial(_quietly, [*map(str, arguments)])
            self._start("once")
            (process := self._processes["once"]).join(_TIMEOUT_SECONDS)
            if process.exitcode != 0:
                raise AssertionError(f"`{arguments[0]}` failed or hung at the end.")
        numbers = [x.name for x in self._copy.iterdir() if x.name.isdecimal()]
        others = sorted({*os.listdir(self._copy)} - {*numbers})
        if len(numbers) > _KEEP + 1 or others != [".versions.json", "latest"]:
            raise AssertionError(f"The mirror leaks files: {numbers + others}.")
        if any(_TOKEN.encode() in x.read_bytes() for x in self._copy.rglob("*") if x.is_file()):
            raise AssertionError("The mirrored folder contains the token.")
        return self._shared["checked"].value

    def stop(self) -> None:
        for role in reversed(self._processes):
            self._processes[role].kill()
            self._processes[role].join()
        self._listener.close()


def _quietly(arguments: list[str]) -> None:
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.exit(command(arguments))


def run(count: int, seed: int) -> str:
    """Cause `count` kills and cuts around a channel in memory and one with deltas in a folder."""
    for module in _SLOW_IMPORTS:
        importlib.import_module(f"float_array.{module}")  # once, and not in each child
    rng, totals, checked = random.Random(seed), Counter[str](), 0
    for in_memory in (True, False):
        with tempfile.TemporaryDirectory() as scratch:
            trial, done, share = _Trial(Path(scratch), in_memory, rng), 0, (count + in_memory) // 2
            try:
                trial.wait_for_readers("the first version")
                while done < share:
                    kinds = _PHASES[(done > 0.7 * share) + (done > 0.85 * share)]
                    trial.inject(faults := rng.sample(kinds, min(_BURST, len(kinds), share - done)))
                    totals.update(x.removeprefix("pending ").partition(" ")[0] for x in faults)
                    done += len(faults) - faults.count("rollback")
                checked += trial.finish()
            finally:
                trial.stop()
    return (
        f"{count:,} faults ({totals['server']:,} servers, {totals['mirror']:,} mirrors and "
        f"{totals['follower']:,} followers killed, {totals['cut']:,} cuts) and "
        f"{totals['rollback']:,} rollbacks; {checked:,} versions read, none torn; no hang or leak"
    )
