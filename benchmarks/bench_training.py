"""A training step against torch's, the gain from not waiting, and the cost of a task."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.threaded
import numpy as np
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import float_array as fa
from benchmarks.harness import Row, race
from float_array.system import CORES
from float_array.training import (
    SGD,
    Adam,
    Network,
    Schedule,
    Task,
    TaskKind,
    activation,
    cross_entropy,
    dense,
)

TASKS = 10_000
STEPS = 20

rng = np.random.default_rng(0)
BATCH = {"input": rng.random((256, 784), np.float32), "labels": rng.integers(10, size=256)}


def network(solver: SGD | Adam) -> Network:
    layers = [
        dense("0", 784, 1024, rng=0),
        activation("relu"),
        dense("2", 1024, 1024, rng=1),
        activation("relu"),
        dense("4", 1024, 10, rng=2),
    ]
    return Network(layers, cross_entropy, solver)


def step_row(name: str, solver: SGD | Adam, optimize: Callable[..., torch.optim.Optimizer]) -> Row:
    ours, nn = network(solver), torch.nn
    module = nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )
    module.load_state_dict(fa.to_torch(ours.export_weights()))
    optimizer = optimize(module.parameters(), solver.rate)
    x, labels = torch.tensor(BATCH["input"]), torch.tensor(BATCH["labels"])

    def theirs() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x), labels).backward()
        optimizer.step()

    blas = next(pool for pool in threadpool_info() if "numpy" in pool["filepath"])
    kernel = f"{blas['internal_api']} {blas.get('architecture', '')}".strip()
    torch.set_num_threads(blas["num_threads"])
    mine, peer = race(lambda: ours.train(BATCH).wait(), theirs, calls=STEPS)
    work = (
        f"a step of 784-1024-1024-10, batch 256, {name} ({kernel}, {blas['num_threads']} threads)"
    )
    return Row(work, mine, "torch", peer)


def overlap_row(name: str, model: Network, target: float | None) -> Row:
    """The step's products take half the cores, and preparing a batch takes one."""
    values = rng.random(1 << 17)

    def prepare(sorts: int) -> dict[str, np.ndarray]:
        for _ in range(sorts):
            np.sort(values)
        return BATCH

    def loop(sorts: int, wait: bool) -> None:
        for _ in range(STEPS):
            result = model.train(prepare(sorts))
            if wait:
                result.wait()
        result.wait()

    with threadpool_limits(max(CORES // 2, 1), "blas"):
        step, ten_sorts = race(lambda: model.train(BATCH).wait(), partial(prepare, 10), calls=5)
        sorts = round(10 * step / ten_sorts)
        ahead, waiting = race(partial(loop, sorts, False), partial(loop, sorts, True), rounds=5)
    work = f"a step of a loop whose batch takes as long to prepare, {name}"
    return Row(work, ahead / STEPS, "waiting at each step", waiting / STEPS, target)


class Idle:
    def execute_task(self, task: Task) -> None:
        pass


def nothing(*inputs: None) -> None:
    pass


def task_row(shape: str, inputs: list[list[int]]) -> Row:
    """Each side orders a finished graph and runs it, on the same threads."""
    tasks = [Task(Idle(), TaskKind.FORWARD) for _ in inputs]
    for task, sources in zip(tasks, inputs, strict=True):
        for source in sources:
            task.add_backward_dep(tasks[source])
    graph = {f"t{i}": (nothing, *(f"t{j}" for j in sources)) for i, sources in enumerate(inputs)}
    ends = [f"t{i}" for i, task in enumerate(tasks) if not task.outputs]
    with ThreadPoolExecutor(CORES) as pool:
        ours, theirs = race(
            lambda: Schedule(tasks).run(pool).result(),
            lambda: dask.threaded.get(graph, ends, pool=pool),
            rounds=3,
        )
    return Row(f"an empty task, {shape}", ours / TASKS, "dask.threaded", theirs / TASKS, 3)


def rows(scratch: Path) -> Iterator[Row]:
    yield step_row("SGD", SGD(1e-3), torch.optim.SGD)
    yield step_row("momentum", SGD(1e-3, 0.9), partial(torch.optim.SGD, momentum=0.9))
    yield step_row("Adam", Adam(1e-5), torch.optim.Adam)
    # With several layers, weight gradients run beside the backward pass: on two cores, the step
    # then takes both, and leaves less for the preparation.
    yield overlap_row("one layer", Network([dense("0", 784, 2048)], cross_entropy, SGD(1e-4)), 1.7)
    yield overlap_row("three layers", network(SGD(1e-4)), 1.7)
    yield task_row("in a chain", [[i - 1] if i else [] for i in range(TASKS)])
    yield task_row("in a tree", [[(i - 1) // 2] if i else [] for i in range(TASKS)])
