"""A model that is built once in each worker, and rows picked from a large file."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import float_array as fa
from benchmarks.harness import Row, checkpoint, in_fresh_process, race

REPO = "sentence-transformers/all-MiniLM-L6-v2"
BATCHES = 200

_model: Any = None


def build(weights: Any) -> Any:
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(REPO))
    model.load_state_dict(fa.to_torch(weights), assign=True, strict=False)
    return model.eval()


def embed(model: Any, ids: np.ndarray) -> np.ndarray:
    import torch

    with torch.no_grad():
        return model(torch.tensor(ids)).last_hidden_state.mean(1).numpy()


def initialize() -> None:
    import torch
    import transformers

    global _model
    torch.set_num_threads(1)
    _model = transformers.AutoModel.from_pretrained(REPO).eval()


def embed_by_hand(ids: np.ndarray) -> np.ndarray:
    return embed(_model, ids)


def share_of_weights(model: Any) -> tuple[int, float]:
    """This process, and the MiB of the parameters' mappings that count against it."""
    addresses, total, inside = [p.data_ptr() for p in model.parameters()], 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, second, *_ = line.split()
        if "-" in first:
            start, stop = (int(end, 16) for end in first.split("-"))
            inside = any(start <= address < stop for address in addresses)
        elif first == "Pss:" and inside:
            total += int(second)
    return os.getpid(), total / 1024


def batches() -> Iterator[Row]:
    spawn, spec = multiprocessing.get_context("spawn"), fa.Spec((4, 384))
    ids = np.random.default_rng(0).integers(1000, 30_000, (BATCHES, 4, 16))
    weights = fa.load(checkpoint(REPO)).materialize()
    model = fa.per_worker(build, weights)

    def ours(pool: Executor) -> object:
        outs = [fa.submit(embed, model, x, returns=spec, executor=pool) for x in ids]
        return [out.data() for out in outs]

    with ProcessPoolExecutor(2, spawn) as pool, ProcessPoolExecutor(2, spawn, initialize) as peer:
        times = race(lambda: ours(pool), lambda: list(peer.map(embed_by_hand, ids)), rounds=3)
        shares: dict[int, float] = {}
        while len(shares) < 2:
            calls = [fa.submit(share_of_weights, model, executor=pool) for _ in range(4)]
            shares.update(call.result() for call in calls)
    work = f"{BATCHES} batches through MiniLM on two processes, with `per_worker`"
    yield Row(work, times[0], "a pool with an initializer", times[1], 1 / 1.1)
    size = weights.nbytes / 2**20
    yield Row("its weights in both workers", sum(shares.values()), "one copy", size, 0.95, "MiB")


def gather(scratch: Path) -> Iterator[Row]:
    shape, path = (5 * 10**9 // 4096, 1024), scratch / "table.safetensors"

    def row_numbers(box: Any) -> np.ndarray:
        numbers = np.arange(box[0].start, box[0].stop, dtype=np.float32)[:, None]
        return np.broadcast_to(numbers, (len(numbers), box[1].stop - box[1].start))

    fa.save({"table": fa.from_chunks(row_numbers, shape)}, path)
    work = f"""
        ids = np.random.default_rng(0).integers({shape[0]}, size=1000)
        assert (fa.load(sys.argv[1])["table"][ids].data() == ids[:, None]).all()
    """
    _, peak = in_fresh_process("import numpy as np, float_array as fa", work, path)
    yield Row("gather 1,000 rows from a 5 GB file", peak, "the bound", 100, 1, "MiB")


def rows(scratch: Path) -> Iterator[Row]:
    yield from batches()
    yield from gather(scratch)
