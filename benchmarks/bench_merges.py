"""Merges. Needs 20 GB of free disk, and mergekit, which `make bench` installs."""

import shutil
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import float_array as fa
from benchmarks.bench_streaming import at_two_sizes
from benchmarks.harness import Row, checkpoint, in_fresh_process

OURS = "import ml_dtypes; from float_array.cli.main import main"
THEIRS = "import os, mergekit.merge; from benchmarks.bench_merges import mergekit"
FLAGS = {
    "linear": "",
    "slerp": "",
    "task_arithmetic": "--base",
    "ties": "--density 0.5 --base",
    "dare": "--density 0.5 --base",
    "dare_ties": "--density 0.5 --base",
}


def mergekit(
    method: str,
    paths: Sequence[str],
    out: str,
    coefficients: Sequence[float] = (1, 1),
    density: float = 0.5,
    t: float = 0.5,
    scale: float = 1,
) -> None:
    """Its merge of two models, whose base is the third, in float32."""
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    each = [{"weight": weight} for weight in coefficients]
    base, shared = paths[2], {"lambda": scale}
    if method == "ties":
        each = [{**parameters, "density": density} for parameters in each]
    elif method == "slerp":
        each, base, shared = [{}, {}], paths[0], {"t": t}
    elif method == "linear":
        base, shared = None, {}
    models = [{"model": path, "parameters": x} for path, x in zip(paths, each, strict=False)]
    config = MergeConfiguration(
        merge_method=method, models=models, base_model=base, parameters=shared, dtype="float32"
    )
    run_merge(config, out, MergeOptions(copy_tokenizer=False, quiet=True, write_model_card=False))


def command(method: str) -> str:
    flags = f"{FLAGS[method].split()} + paths[2:]" if FLAGS[method] else "[]"
    return f"assert main(['merge', *paths[:2], '-o', out, '--method', {method!r}] + {flags}) == 0"


def against_mergekit(scratch: Path) -> Iterator[Row]:
    from huggingface_hub import hf_hub_download

    gpt2 = fa.load(checkpoint("openai-community/gpt2"))
    config = hf_hub_download("openai-community/gpt2", "config.json")
    paths, out = [scratch / name for name in ("a", "b", "base")], scratch / "out"
    rng = np.random.default_rng(0)
    for path, size in zip(paths, (0.01, 0.02, 0), strict=True):
        tuned = {
            f"transformer.{name}": x.data() + size * rng.standard_normal(x.shape, np.float32)
            for name, x in gpt2.items()
            if x.ndim < 4
        }
        fa.save(tuned, path)
        shutil.copyfile(config, path / "config.json")
    sync = "for file in os.scandir(out): os.fsync(os.open(file, os.O_RDONLY))"

    def run(setup: str, work: str) -> tuple[float, float]:
        shutil.rmtree(out, ignore_errors=True)
        return in_fresh_process(f"out, *paths = sys.argv[1:]\n{setup}", work, out, *paths)

    for method, rounds, faster, smaller in ("slerp", 3, 1, 10), ("ties", 1, 8, None):
        theirs = f"mergekit({method!r}, paths, out)\n{sync}"
        runs = [(*run(OURS, command(method)), *run(THEIRS, theirs)) for _ in range(rounds)]
        time, peak, their_time, their_peak = map(statistics.median, zip(*runs, strict=True))
        work = f"`{method}` of two gpt2-sized models, folder to folder, synced"
        yield Row(work, time, "mergekit", their_time, faster)
        yield Row(work, peak, "mergekit", their_peak, smaller, "MiB")


def every_method(scratch: Path) -> Iterator[Row]:
    return at_two_sizes(scratch, {name: command(name) for name in FLAGS}, inputs=3, bound=150)


def rows(scratch: Path) -> Iterator[Row]:
    for part in (against_mergekit, every_method):
        folder = scratch / part.__name__
        folder.mkdir()
        yield from part(folder)
        shutil.rmtree(folder)
