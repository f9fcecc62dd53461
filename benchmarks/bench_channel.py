"""Weights from a publisher to followers in other processes, in memory and as deltas.

In memory, the weights are gpt2's first layers, up to 256 MiB. Each peer sends the values of now:
Ray by `put` and a task, torch by a clone that goes through a queue. The deltas are of bfloat16
values, of which 1% move by one step.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import ray
import torch
import torch.multiprocessing

import float_array as fa
from benchmarks.bench_processes import first_layers, touch
from benchmarks.harness import Row, in_fresh_process, race

MIB = 1 << 20
spawn = torch.multiprocessing.get_context("spawn")


def follow(channel: fa.Channel, line: Any) -> None:
    line.send(None)
    for _, weights in channel.follow():
        woken = time.monotonic()
        touch(weights)
        line.send(woken)


def receive(queue: Any, line: Any) -> None:
    while (tensors := queue.get()) is not None:
        touch(tensors)
        del tensors
        line.send(None)


@contextmanager
def followed(count: int) -> Iterator[tuple[Any, list[Any]]]:
    """A function that publishes and gives each follower's delay, and the followers."""
    pipes = [spawn.Pipe() for _ in range(count)]
    with fa.Channel() as channel:
        followers = [spawn.Process(target=follow, args=(channel, there)) for _, there in pipes]
        for follower, (here, _) in zip(followers, pipes, strict=True):
            follower.start()
            here.recv()

        def send(weights: Any) -> list[float]:
            future = channel.publish(weights)
            returned = time.monotonic()
            future.result()
            return [here.recv() - returned for here, _ in pipes]

        yield send, followers
        for follower in followers:
            follower.kill()
            follower.join()


@contextmanager
def local_ray() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as home:  # short, since socket paths go beneath it
        # Without this file, Ray asks cloud metadata servers who its provider is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        ray.init(
            address="local",
            num_cpus=1,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=1 << 30,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        )
        try:
            yield
        finally:
            ray.shutdown()


def private_and_shared_mib(processes: list[Any]) -> float:
    """The shared memory of this process's segments, and what the others have of their own."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        if link.exists() and "memfd:float-array" in os.readlink(link):
            sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    texts = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    return (
        sum(sizes.values()) / MIB
        + sum(int(t.split("RssAnon:")[1].split()[0]) for t in texts) / 1024
    )


def in_memory() -> Iterator[Row]:
    arrays = {name: np.array(array) for name, array in first_layers().items()}
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    queue, (here, there) = spawn.Queue(), spawn.Pipe()
    receiver = spawn.Process(target=receive, args=(queue, there))
    receiver.start()

    def through_torch() -> None:
        queue.put({name: tensor.clone() for name, tensor in tensors.items()})
        here.recv()

    with followed(1) as (send, _):
        with local_ray():
            task = ray.remote(lambda w: [a.reshape(-1)[::1024].max() for a in w.values()] and None)
            for _ in range(6):  # until both have been through all their memory
                send(arrays), ray.get(task.remote(ray.put(arrays)))
            ours, theirs, queued = race(
                lambda: send(arrays), lambda: ray.get(task.remote(ray.put(arrays))), through_torch
            )
        queue.put(None)
        work = "publish 256 MiB in memory, until a follower has touched every page"
        yield Row(work, ours, "ray.put and a task", theirs, 1)
        yield Row(work, ours, "torch.multiprocessing queue", queued, 8)
        delays = [time.sleep(0.002) or send({"w": np.ones(10)})[0] for _ in range(300)]
        work = "from the return of a small publish to a waiting follower"
        yield Row(work, statistics.median(delays), "the limit", 0.002, 1)


def eight_followers() -> Iterator[Row]:
    arrays = {"w": np.ones(64 * MIB, np.float32)}
    with followed(8) as (send, followers):
        before = private_and_shared_mib(followers)
        for _ in range(8):
            send(arrays)
        grown = private_and_shared_mib(followers) - before
    peer = "the two kept versions and the next, and a tenth"
    yield Row("memory with eight followers of 256 MiB", grown, peer, 3 * 256 * 1.1, 1, "MiB")


def bfloat16_gibibyte() -> dict[str, np.ndarray]:
    layer = np.random.default_rng(0).normal(0, 0.02, (4096, 4096)).astype(ml_dtypes.bfloat16)
    return {f"layer.{i}": np.roll(layer, i) for i in range(32)}


def move(weights: dict[str, np.ndarray], seed: int) -> None:
    rng = np.random.default_rng(seed)
    for values in weights.values():
        bits = values.reshape(-1).view(np.int16)
        places = rng.choice(bits.size, bits.size // 100, replace=False)
        bits[places] += rng.choice(np.int16([-1, 1]), places.size)


def deltas(scratch: Path) -> Iterator[Row]:
    weights, published, saved = bfloat16_gibibyte(), [], []
    with fa.Channel(scratch / "run", deltas=True) as channel:
        channel.publish(weights).result()
        for seed in range(3):
            move(weights, seed)
            start = time.perf_counter()
            channel.publish(weights).result()
            middle = time.perf_counter()
            fa.save(weights, scratch / f"saved-{seed}")
            published.append(middle - start)
            saved.append(time.perf_counter() - middle)
    delta, full = (sum(f.stat().st_size for f in (scratch / "run" / n).iterdir()) for n in "30")
    yield Row("a delta of 1 GiB, 1% moved", delta / MIB, "the full version", full / MIB, 100, "MiB")
    work = "publish that delta to a folder"
    yield Row(work, statistics.median(published), "fa.save", statistics.median(saved), 2)
    setup = """
        import numpy as np, float_array as fa
        weights = {str(i): np.ones(1 << 24, np.int16) for i in range(32)}
    """
    work = """
        channel = fa.Channel(sys.argv[1], deltas=True)
        for step in range(3):
            for values in weights.values():
                values[step::100] += 1
            channel.publish(weights).result()
    """
    _, without = in_fresh_process(setup, "")
    _, peak = in_fresh_process(setup, work, scratch / "peak")
    yield Row("its extra memory", peak - without, "one copy and a tenth", 1024 * 1.1, 1, "MiB")


def checksums(scratch: Path) -> Iterator[Row]:
    weights = fa.WeightMap(bfloat16_gibibyte()).snapshot()
    with fa.Channel(scratch / "checked", keep=1) as channel:
        ours, plain = race(
            lambda: channel.publish(weights).result(), lambda: fa.save(weights, scratch / "plain")
        )
    yield Row("a durable publish of 1 GiB, with checksums", ours, "fa.save", plain, 1 / 1.15)


def traces(place: Path) -> dict[str, float]:
    status = Path("/proc/self/status").read_text()
    return {
        "memory": int(status.split("VmRSS:")[1].split()[0]) / 1024,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "disk": sum(file.stat().st_size for file in place.glob("*/*")) / 1024,
    }


def many_versions(scratch: Path) -> Iterator[Row]:
    """The most of each resource in the last tenth of 10,000 versions, beside that in the second."""
    units = {"memory": "MiB", "descriptors": "descriptors", "disk": "KiB"}
    for kind, options in (
        ("in memory", {}),
        ("as deltas", {"place": scratch / "many", "deltas": True}),
    ):
        values, seen = np.zeros(1 << 16, np.float32), []
        with fa.Channel(**options) as channel:
            versions = channel.follow()
            for number in range(10_000):
                values[number] = number
                channel.publish({"w": values}).result()
                assert next(versions).weights["w"][number].item() == number
                if number // 1000 in (1, 9):
                    seen.append(traces(scratch / "many"))
        for name, unit in units.items():
            early, late = (max(t[name] for t in part) for part in (seen[:1000], seen[1000:]))
            if early:
                work = f"{name} after 10,000 versions {kind}, with a follower"
                yield Row(work, late, "after 2,000", early, 0.95, unit)


def rows(scratch: Path) -> Iterator[Row]:
    yield from in_memory()
    yield from eight_followers()
    yield from deltas(scratch)
    yield from checksums(scratch)
    yield from many_versions(scratch)
