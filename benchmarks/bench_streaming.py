"""Checkpoints and arrays that are streamed. Needs 20 GB of free disk, and a few minutes."""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import float_array as fa
from benchmarks.harness import Row, checkpoint, in_fresh_process

OURS = "import float_array as fa, ml_dtypes; from float_array.cli.main import main"
TORCH = "import torch; from safetensors.torch import load_file, save_file"
# Or the small files would be read from the page cache, and the large ones only if they fitted it.
COLD = """
import os
for path in paths:
    os.posix_fadvise(os.open(path, os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
"""
WIDTH = 4096


def noise(rows: int, seed: int, width: int = WIDTH) -> fa.ChunkedFloatArray:
    """Lazy float32 values that are distributed as weights are. They repeat, to be quick to make."""
    period = np.random.default_rng(seed).standard_normal((61, width), np.float32) / 50

    def produce(region: tuple[slice, ...]) -> np.ndarray:
        return period[np.arange(region[0].start, region[0].stop) % len(period), region[1]]

    return fa.from_chunks(produce, (rows, width))


def contest(
    scripts: list[tuple[str, str]], out: Path, *inputs: Path, rounds: int = 3
) -> list[tuple[float, float]]:
    """The median seconds and the peak MiB of each (setup, work). They take turns."""
    results: list[list[tuple[float, float]]] = [[] for _ in scripts]
    for _ in range(rounds):
        for (setup, work), found in zip(scripts, results, strict=True):
            found.append(
                in_fresh_process(f"out, *paths = sys.argv[1:]\n{setup}", work, out, *inputs)
            )
            out.unlink(missing_ok=True)
    return [(statistics.median(t for t, _ in r), max(m for _, m in r)) for r in results]


def commands(scratch: Path) -> Iterator[Row]:
    lines = {
        "convert": "assert main(['convert', paths[0], out, '--dtype', 'bfloat16']) == 0",
        "merge": "assert main(['merge', *paths, '-o', out]) == 0",
        "diff": "assert main(['diff', *paths]) == 1",
    }
    yield from at_two_sizes(scratch, lines, inputs=2, bound=100)


def at_two_sizes(scratch: Path, lines: dict[str, str], inputs: int, bound: int) -> Iterator[Row]:
    """The peak MiB of each command, and whether its time is linear."""
    paths, seconds = [scratch / f"input-{i}.safetensors" for i in range(inputs)], {}
    for gigabytes in (0.5, 5):
        rows = int(gigabytes * 1e9) // (4 * WIDTH)
        for seed, path in enumerate(paths):
            layers = {f"layer.{i}": noise(rows // 100, seed) for i in range(40)}
            path.unlink(missing_ok=True)
            fa.save({"huge": noise(rows * 6 // 10, seed), **layers}, path)
        scripts = [(OURS + COLD, line) for line in lines.values()]
        results = contest(
            scripts, scratch / "out.safetensors", *paths, rounds=3 if gigabytes < 1 else 1
        )
        for name, (seconds[name, gigabytes], peak) in zip(lines, results, strict=True):
            work = f"`{name}`, {gigabytes} GB, 60% of it in one tensor"
            yield Row(work, peak, "the bound", bound, 1, "MiB")
    for name in lines:
        # Linear time gives a ratio of 1; the target leaves a third for a disk's moods.
        yield Row(
            f"`{name}`, 5 GB, from the disk",
            seconds[name, 5],
            "10 times 0.5 GB",
            10 * seconds[name, 0.5],
            2 / 3,
        )


def transposes(scratch: Path) -> Iterator[Row]:
    path = scratch / "matrix.safetensors"
    copy = "shutil.copyfile(paths[0], out); os.fsync(os.open(out, os.O_RDWR))"
    transpose = "fa.save({'x': fa.load(paths[0])['x'].T}, out)"
    for rows, width in ((16384, 16384), (262144, 1024)):
        fa.save({"x": noise(rows, 0, width)}, path)
        scripts = [(OURS, transpose), ("import os, shutil", copy)]
        (ours, peak), (plain, _) = contest(scripts, scratch / "out.safetensors", path)
        work = f"transpose {rows} x {width} float32, file to file"
        yield Row(work, ours, "a copy, also synced", plain, 1 / 4)
        yield Row(work, peak, "the bound", 200, 1, "MiB")


def averages(scratch: Path) -> Iterator[Row]:
    gpt2 = fa.load(checkpoint("openai-community/gpt2"))
    paths = [scratch / f"{i}.safetensors" for i in range(3)]
    for path, scale in zip(paths, (1, 1.01, 0.98), strict=True):
        fa.save(fa.average([gpt2], [scale]), path)
    usual = """
        models = [load_file(path) for path in paths]
        save_file({name: sum(m[name] for m in models) / 3 for name in models[0]}, out)
    """
    careful = """
        total = load_file(paths[0])
        for path in paths[1:]:
            for name, tensor in load_file(path).items():
                total[name].add_(tensor)
        for tensor in total.values():
            tensor.div_(3)
        save_file(total, out)
    """
    scripts = [
        (OURS, "fa.save(fa.average(map(fa.load, paths)), out)"),
        (TORCH, usual),
        (TORCH, careful),
    ]
    ours, plain, in_place = contest(scripts, scratch / "out.safetensors", *paths, rounds=5)
    work = "average three gpt2 files to a file, synced"
    yield Row(work, ours[0], "torch, `sum(...) / 3`, not synced", plain[0], 3)
    yield Row(work, ours[0], "torch, in place, not synced", in_place[0], 1.5)
    yield Row(work, ours[1], "torch, in place", in_place[1], None, "MiB")


def on_disk(scratch: Path) -> Iterator[Row]:
    rows = 2 * 10**9 // (4 * WIDTH)
    paths = [scratch / f"{i}.safetensors" for i in range(3)]
    for seed, path in enumerate(paths):
        fa.save({"x": noise(rows, seed)}, path)
    ours = """
        inputs = [fa.load(path)["x"] for path in paths]
        fa.save({"x": fa.blockwise(lambda a, b, c: .5 * a + .3 * b + .2 * c, *inputs)}, out)
    """
    # Plain reads and writes: from memmaps, dask would be charged for every page that it touched.
    dask = f"""
        shape, row = ({rows}, {WIDTH}), {4 * WIDTH}
        class File:
            shape, dtype, ndim = shape, np.dtype("f4"), 2
            def __init__(self, path, flags=os.O_RDONLY):
                self.fd = os.open(path, flags)
                self.start = max(0, os.path.getsize(path) - shape[0] * row)
            def __getitem__(self, key):
                start, stop, _ = key[0].indices(shape[0])
                values = np.empty((stop - start, shape[1]), "f4")
                os.preadv(self.fd, [values], self.start + start * row)
                return values[:, key[1]]
            def __setitem__(self, key, values):
                os.pwrite(self.fd, values, key[0].start * row)
        a, b, c = (da.from_array(File(path), ("auto", -1), name=False) for path in paths)
        target = File(out, os.O_WRONLY | os.O_CREAT)
        da.store(.5 * a + .3 * b + .2 * c, target, lock=False)
        os.fsync(target.fd)
    """
    scripts = [(OURS, ours), ("import os, numpy as np, dask.array as da", dask)]
    mine, theirs = contest(scripts, scratch / "out.safetensors", *paths)
    work = "`blockwise` of `.5*a + .3*b + .2*c` over three 2 GB files, to a file"
    yield Row(work, mine[0], "dask.array, also synced", theirs[0], 2)
    yield Row(work, mine[1], "dask.array", theirs[1], 4, "MiB")


def rows(scratch: Path) -> Iterator[Row]:
    for part in (averages, transposes, on_disk, commands):
        folder = scratch / part.__name__
        folder.mkdir()
        yield from part(folder)
        shutil.rmtree(folder)
