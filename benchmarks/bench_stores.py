"""An S3 server on loopback (moto), behind a proxy that holds each request back for 30 ms."""

import asyncio
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import obstore
from obstore.store import S3Store

import float_array as fa
from benchmarks.harness import Row, checkpoint, in_fresh_process, race
from tests.storage.servers import Server

DELAY = 0.03
SIZES = (0.5, 5)  # GB


def by_obstore(store: S3Store, key: str, part: int, at_once: int, joined: bool = False) -> object:
    """All of an object, as ranges in obstore's own buffers, or `joined` in one array."""

    async def download() -> None:
        size, places = (await obstore.head_async(store, key))["size"], asyncio.Semaphore(at_once)
        whole = np.empty(size * joined, np.uint8)

        async def get(start: int) -> object:
            async with places:
                content = await obstore.get_range_async(store, key, start=start, length=part)
                if joined:
                    whole[start : start + part] = np.frombuffer(content, np.uint8)
                return whole if joined else content

        got.extend(await asyncio.gather(*map(get, range(0, size, part))))

    got: list[object] = []
    asyncio.run(download())
    return got


def opening(server: Server, gpt2: fa.WeightMap) -> Iterator[Row]:
    fa.save(gpt2, url := "s3://bucket/shards", max_shard_size="62MB")
    server.ask("PUT", "/bucket/shards/config.json", b"{}")
    server.set(DELAY)
    fa.load(url)
    requests = server.requests()
    shards = sum(".safetensors bytes" in request["line"] for request in requests)
    work = f"open gpt2 in {shards} shards"
    trips = max(request["depth"] for request in requests)
    yield Row(work, trips, "the target", 4, 1, "round trips")
    sent = sum(request["bytes"] for request in requests)
    yield Row(work, sent / 1024, "1% of its bytes", gpt2.nbytes / 100 / 1024, 1, "KiB")


def reading(server: Server, gpt2: fa.WeightMap) -> Iterator[Row]:
    fa.save(gpt2, url := "s3://bucket/gpt2.safetensors")
    store = S3Store("bucket", client_options={"allow_http": True}, **server.options)
    settings = [(4, 16), (4, 64), (16, 12), (16, 32), (64, 9)]
    server.set(DELAY)
    download = partial(by_obstore, store, "gpt2.safetensors")
    peers = [partial(download, mib << 20, n, j) for j in (False, True) for mib, n in settings]
    ours, *theirs = race(lambda: fa.load(url).data(), *peers, rounds=5)
    server.set()
    for form, target in ("in pieces", 1 / 1.2), ("joined", None):
        best, (mib, count) = min(zip(theirs, settings, strict=False))
        peer = f"obstore's best, {form}: {count} x {mib} MiB"
        yield Row("open and read gpt2", ours, peer, best, target)
        del theirs[: len(settings)]


def converting(server: Server, gigabytes: float) -> Iterator[Row]:
    layer = np.random.default_rng(0).random((3125, 4000), np.float32)  # 50 MB
    weights = {
        f"h.{i}.weight": fa.chunked(layer, frozen=True) + i for i in range(round(gigabytes * 20))
    }
    source, target = (f"s3://bucket/{name}-{gigabytes}/" for name in ("wide", "narrow"))
    fa.save(weights, source, max_shard_size="500MB")
    server.set(DELAY)
    _, peak = in_fresh_process(
        "from float_array.cli.main import main",
        "assert main(sys.argv[1:]) == 0",
        *["convert", source, target, "--dtype", "bfloat16", "--max-shard-size", "500MB"],
    )
    server.set()
    name, last = weights.popitem()
    assert np.array_equal(fa.load(target)[name].data(), last.astype("bfloat16").data())
    yield Row(f"`convert` {gigabytes} GB from store to store", peak, "the target", 300, 1, "MiB")


def rows(scratch: Path) -> Iterator[Row]:
    gpt2 = fa.load(checkpoint("openai-community/gpt2"))
    others = {name: x for name, x in os.environ.items() if not name.startswith("AWS_")}
    with Server() as server, patch.dict(os.environ, others | server.environment, clear=True):
        yield from opening(server, gpt2)
        yield from reading(server, gpt2)
        for gigabytes in SIZES:
            yield from converting(server, gigabytes)
