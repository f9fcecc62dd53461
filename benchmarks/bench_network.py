"""Weights from a publisher to followers in other processes, over HTTP on loopback.

The weights are 64 tensors of 4 MiB. Each peer sends the same tensors to one process: gloo by
broadcasts into tensors that the receiver has already allocated, and Arrow Flight as one stream of
record batches. Only our follower verifies checksums, and only our publisher takes a snapshot.

The bare loop shows the limit. It does only the steps that we cannot omit, with no protocol: it
copies and hashes the tensors, sends them with `sendfile`, and receives and hashes them.
"""

import mmap
import multiprocessing
import os
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import xxhash

import float_array as fa
from benchmarks.harness import Row, race

MIB = 1 << 20
TENSORS, VALUES = 64, MIB  # of float32
spawn = multiprocessing.get_context("spawn")


@contextmanager
def process(target: Callable[..., None], *args: Any) -> Iterator[Any]:
    """Run `target(line, *args)` in another process, and yield this process's end of the pipe."""
    here, there = spawn.Pipe()
    (child := spawn.Process(target=target, args=(there, *args))).start()
    there.close()
    try:
        yield here
    finally:
        child.kill()
        child.join()


def follow(line: Any, url: str, pending: bool) -> None:
    """Report for each version when its first tensor was ready, and when all of them were."""
    for _, weights in fa.Channel(url).follow(pending=pending):
        next(iter(weights.values())).data()
        first = time.monotonic()
        weights.wait()
        del weights
        line.send((first, time.monotonic()))


def join_gloo(path: str, rank: int) -> Any:
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    return dist


def broadcast(dist: Any, tensors: list[Any]) -> None:
    for work in [dist.broadcast(x, 0, async_op=True) for x in tensors]:
        work.wait()


def receive_gloo(line: Any, path: str) -> None:
    import torch

    dist, tensors = join_gloo(path, 1), [torch.zeros(VALUES) for _ in range(TENSORS)]
    while line.recv():
        line.send(broadcast(dist, tensors))


def receive_flight(line: Any, port: int) -> None:
    from pyarrow import flight

    client = flight.connect(f"grpc://127.0.0.1:{port}")
    while line.recv():
        line.send(client.do_get(flight.Ticket(b"")).read_all().nbytes)


def serve_flight(arrays: list[np.ndarray]) -> Any:
    import pyarrow
    from pyarrow import flight

    table = pyarrow.table({"values": pyarrow.chunked_array(arrays)})

    class Weights(flight.FlightServerBase):
        def do_get(self, context: Any, ticket: Any) -> Any:
            return flight.RecordBatchStream(table)

    return Weights("grpc://127.0.0.1:0")


def receive_bare(line: Any, port: int) -> None:
    halves = np.ones((2, TENSORS * 2, MIB), np.uint8)
    sockets = [socket.create_connection(("127.0.0.1", port)) for _ in halves]

    def receive(source: socket.socket, half: np.ndarray) -> list[int]:
        return [
            xxhash.xxh3_64_intdigest(block[: source.recv_into(block, 0, socket.MSG_WAITALL)])
            for block in half
        ]

    with ThreadPoolExecutor(2) as pool:
        while True:
            line.send([*pool.map(receive, sockets, halves)])


@contextmanager
def bare_loop(arrays: list[np.ndarray]) -> Iterator[Callable[[], None]]:
    """Yield a function that snapshots, hashes, sends and verifies `arrays`, on two threads."""
    blocks = [block for x in arrays for block in x.view(np.uint8).reshape(-1, MIB)]
    count = len(blocks) // 2
    with ExitStack() as stack:
        stack.callback(os.close, fd := os.memfd_create("snapshot"))
        os.ftruncate(fd, len(blocks) * MIB)
        copies = np.frombuffer(mmap.mmap(fd, 0), np.uint8).reshape(-1, MIB)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        accepted = stack.enter_context(ExitStack())  # closed after the receiver has been killed
        line = stack.enter_context(process(receive_bare, listener.getsockname()[1]))
        sockets = [accepted.enter_context(listener.accept()[0]) for _ in range(2)]
        pool = stack.enter_context(ThreadPoolExecutor(2))

        def copy(index: int) -> int:
            copies[index] = blocks[index]
            return xxhash.xxh3_64_intdigest(copies[index])

        def send(target: socket.socket, first: int) -> None:
            at, end = first * MIB, (first + count) * MIB
            while at < end:
                at += os.sendfile(target.fileno(), fd, at, end - at)

        def run() -> None:
            hashes = [*pool.map(lambda x: [*map(copy, range(x, x + count))], (0, count))]
            list(pool.map(send, sockets, (0, count)))
            assert line.recv() == hashes

        yield run


def sample() -> dict[str, np.ndarray]:
    values = np.random.default_rng(0).random(VALUES, np.float32)
    return {f"layer.{i}": np.roll(values, i) for i in range(TENSORS)}


def against_peers() -> Iterator[Row]:
    import torch

    weights = sample()
    tensors = [torch.from_numpy(values) for values in weights.values()]
    with ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/gloo"
        channel = stack.enter_context(fa.Channel())
        ours = stack.enter_context(process(follow, stack.enter_context(channel.serve()).url, False))
        flight_server = stack.enter_context(serve_flight(list(weights.values())))
        flight = stack.enter_context(process(receive_flight, flight_server.port))
        gloo = stack.enter_context(process(receive_gloo, path))
        bare = stack.enter_context(bare_loop(list(weights.values())))
        stack.callback((dist := join_gloo(path, 0)).destroy_process_group)

        def publish() -> object:
            return channel.publish(weights), ours.recv()

        for _ in range(6):  # until the publisher reuses its segments
            publish()
        times = race(
            publish,
            lambda: (gloo.send(True), broadcast(dist, tensors), gloo.recv()),
            lambda: (flight.send(True), flight.recv()),
            bare,
            rounds=11,
        )
    work = "publish 256 MiB in memory, until a follower has it over loopback, verified"
    yield Row(work, times[0], "gloo's broadcast", times[1], 1)
    yield Row(work, times[0], "Arrow Flight", times[2], 1)
    yield Row(work, times[0], "a bare loop of the same copies and hashes", times[3])


def first_tensor() -> Iterator[Row]:
    weights, rounds = sample(), []
    with (
        fa.Channel() as channel,
        channel.serve() as server,
        process(follow, server.url, True) as line,
    ):
        for _ in range(17):
            called = time.monotonic()
            channel.publish(weights).result()
            committed, (first, last) = time.monotonic(), line.recv()
            rounds.append((first - committed, last - committed, first - called, last - called))
    first, whole, *from_call = map(statistics.median, zip(*rounds[6:], strict=True))
    work = "with pending=True, the first of 64 tensors, from the"
    yield Row(f"{work} commit", first, "all 64 tensors", whole, 10)
    yield Row(f"{work} call of publish", from_call[0], "all 64 tensors", from_call[1])


@contextmanager
def counting_relay(url: str) -> Iterator[tuple[str, list[int]]]:
    """Yield a URL that leads to the same server, and the sizes of all that crosses it both ways."""
    start, _, port = url.rpartition(":")
    counts: list[int] = []

    def pump(source: socket.socket, target: socket.socket) -> None:
        with source:
            while data := source.recv(MIB):
                counts.append(len(data))
                target.sendall(data)

    def accept() -> None:
        while True:
            near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", int(port)))
            for pair in (near, far), (far.dup(), near.dup()):
                threading.Thread(target=quietly, args=(pump, *pair), daemon=True).start()

    def quietly(fn: Callable[..., None], *args: Any) -> None:
        with suppress(OSError):
            fn(*args)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=quietly, args=(accept,), daemon=True).start()
        yield f"{start}:{listener.getsockname()[1]}", counts
        listener.shutdown(socket.SHUT_RDWR)


def bytes_on_the_wire() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    layer = rng.normal(0, 0.02, 2 * VALUES).astype(ml_dtypes.bfloat16)
    weights, sizes = {f"layer.{i}": np.roll(layer, i) for i in range(TENSORS)}, []
    with ExitStack() as stack:
        channel = fa.Channel(stack.enter_context(tempfile.TemporaryDirectory()), deltas=True)
        url, counts = stack.enter_context(counting_relay(stack.enter_context(channel.serve()).url))
        versions = fa.Channel(url).follow()
        for _ in range(4):
            channel.publish(weights).result()
            assert fa.digest(next(versions).weights) == fa.digest(weights)
            sizes.append(sum(counts) / 1024 - sum(sizes))
            for values in weights.values():  # 1% of the values move by one step, up or down
                changed = rng.choice(values.size, values.size // 100, replace=False)
                values.view(np.int16)[changed] += rng.choice(np.int16([-1, 1]), changed.size)
    work = "bytes on the wire for a step that changes 1% of 256 MiB of bfloat16"
    yield Row(work, statistics.median(sizes[1:]), "the full version", sizes[0], 100, "KiB")


def follow_many(line: Any, url: str, count: int) -> None:
    """Run `count` followers with separate connections, and report when all have a number."""
    latest = [-1] * count

    def follow_one(index: int) -> None:
        for number, weights in fa.Channel(url).follow():
            assert weights["w"][-1].item() == number
            latest[index] = number

    for index in range(count):
        threading.Thread(target=follow_one, args=(index,), daemon=True).start()
    while True:
        wanted = line.recv()
        while min(latest) < wanted:
            time.sleep(0.002)
        line.send(None)


def footprint() -> tuple[float, int]:
    """Return this process's private and shared memory in MiB, and its number of descriptors."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    kib = sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem"))
    return kib / 1024, len(os.listdir("/proc/self/fd"))


def publish_to_many(line: Any) -> None:
    """Publish 1,000 versions, and measure whenever all followers have every 25th."""
    values, samples = np.zeros(1 << 14, np.float32), []
    with (
        fa.Channel() as channel,
        channel.serve() as server,
        process(follow_many, server.url, 100) as followers,
    ):
        for number in range(1000):
            values[:] = number
            channel.publish({"w": values}).result()
            if number % 25 == 24:
                followers.send(number)
                followers.recv()
                samples.append(footprint())
    line.send(samples)


def many_followers() -> Iterator[Row]:
    with process(publish_to_many) as line:  # a process of its own, so that nothing else counts
        samples = line.recv()
    early, late = np.max(samples[4:8], axis=0), np.max(samples[-4:], axis=0)
    work, peer = "100 followers, versions 900 to 1,000: the server's", "versions 100 to 200, and 5%"
    yield Row(f"{work} memory", late[0], peer, 1.05 * early[0], 1, "MiB")
    yield Row(f"{work} file descriptors", late[1], peer, 1.05 * early[1], 1, "")


def rows(scratch: Path) -> Iterator[Row]:
    for suite in (against_peers, first_tensor, bytes_on_the_wire, many_followers):
        yield from suite()
