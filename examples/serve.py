"""An async server that batches requests, and swaps its weights from a channel under load.

The program also simulates the trainer and the clients, and checks every answer. It needs Linux, for
its channel in memory.

    python examples/serve.py --requests 10000 --swaps 100
"""

import argparse
import asyncio
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np

import float_array as fa
from float_array.typing import NDArray, PerWorker

WORDS, WIDTH, CLASSES = 4096, 256, 4
BATCH, CLIENTS, WORKERS = 32, 50, 2

Model = Callable[[NDArray], NDArray]


def build(weights: dict[str, NDArray]) -> Model:
    """Build the model from its weights. Each worker process calls this once per version."""
    return lambda words: np.tanh(weights["embed"][words]) @ weights["head"]


def predict(model: Model, words: NDArray) -> NDArray:
    return model(words)


class Server:
    """A TCP server that reads one word id per line, and replies with scores and their version."""

    current: tuple[int, PerWorker[Model]]

    def __init__(self, channel: fa.Channel, pool: Executor) -> None:
        self.channel, self.pool = channel, pool
        self.waiting: asyncio.Queue[tuple[int, asyncio.Future[str]]] = asyncio.Queue()
        self.ready = asyncio.Event()

    async def swap_weights(self) -> None:
        async for number, weights in self.channel.follow():
            self.current = number, fa.per_worker(build, weights)  # for new batches only
            self.ready.set()

    async def run_batches(self) -> None:
        await self.ready.wait()
        while True:
            batch = [await self.waiting.get()]
            while len(batch) < BATCH and not self.waiting.empty():
                batch.append(self.waiting.get_nowait())
            words = np.array([word for word, _ in batch])
            number, model = self.current
            spec = fa.Spec((len(batch), CLASSES))
            scores = await fa.submit(predict, model, words, returns=spec, executor=self.pool)
            for (_, answer), row in zip(batch, scores.tolist(), strict=True):
                answer.set_result(json.dumps({"version": number, "scores": row}))

    async def talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async for line in reader:
            answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            if line.strip().isdigit() and int(line) < WORDS:
                self.waiting.put_nowait((int(line), answer))
            else:
                answer.set_result(json.dumps({"error": f"Send a number below {WORDS}."}))
            writer.write(f"{await answer}\n".encode())
        writer.close()


@lru_cache(maxsize=4)
def trained(version: int) -> dict[str, NDArray]:
    rng = np.random.default_rng(version)
    shapes = {"embed": (WORDS, WIDTH), "head": (WIDTH, CLASSES)}
    return {name: rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}


def memory_mib() -> float:
    """Return the memory of this process and its workers in MiB, counting shared pages once."""
    pids = ["self", *(child.pid for child in multiprocessing.active_children())]
    texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(int(text.split("Pss:")[1].split()[0]) for text in texts) / 1024


async def put_under_load(port: int, channel: fa.Channel, requests: int, swaps: int) -> None:
    numbers, versions, memory = iter(range(requests)), set[int](), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for i in numbers:
            if (version := (i + 1) * (swaps + 1) // (requests + 1)) > i * (swaps + 1) // (
                requests + 1
            ):
                await channel.publish(trained(version), version=version)
                memory.append(memory_mib())
            writer.write(f"{i % WORDS}\n".encode())
            answer = json.loads(await reader.readline())
            expected = build(trained(answer["version"]))(np.array(i % WORDS))
            if not np.allclose(answer["scores"], expected, atol=1e-4):
                raise SystemExit(f"Answer {i} is not from version {answer['version']} alone.")
            versions.add(answer["version"])
        writer.close()

    await channel.publish(trained(0))
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    half = len(memory) // 2
    print(f"{requests} answers, each from one whole version, of {len(versions)} versions")
    print(f"most memory: {max(memory[:half]):.0f} MiB early, {max(memory[half:]):.0f} MiB late")


async def main(requests: int, swaps: int) -> None:
    spawn = multiprocessing.get_context("spawn")  # forked workers would keep old weights alive
    with fa.Channel() as channel, ProcessPoolExecutor(WORKERS, spawn) as pool:
        server = Server(channel, pool)
        listener = await asyncio.start_server(server.talk, "127.0.0.1")
        async with listener, asyncio.TaskGroup() as group:
            loops = [server.swap_weights(), *(server.run_batches() for _ in range(WORKERS))]
            tasks = [group.create_task(loop) for loop in loops]
            await put_under_load(listener.sockets[0].getsockname()[1], channel, requests, swaps)
            for task in tasks:
                task.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--swaps", type=int, default=100, help="at least 2")
    options = parser.parse_args()
    asyncio.run(main(options.requests, max(2, options.swaps)))
