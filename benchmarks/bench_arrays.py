"""Views, submit, and the import."""

import compileall
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import float_array as fa
from benchmarks.harness import Row, race


def views(scratch: Path) -> Iterator[Row]:
    values = np.ones((1024, 1024), np.float32)
    fa.save({"x": values}, scratch / "x.safetensors")
    pending, writer = fa.promise(values)
    kinds = {
        "ready": fa.FloatBuffer(values),
        "pending": pending,
        "file": fa.load(scratch / "x.safetensors")["x"],
    }
    takes = {
        "x[8:40]": lambda x: lambda: x[8:40],
        "x[3, ::2]": lambda x: lambda: x[3, ::2],
        "x.reshape(-1, 64)": lambda x: lambda: x.reshape(-1, 64),
        "x.T": lambda x: lambda: x.T,
    }
    for kind, x in kinds.items():
        timed = {name: race(take(x), take(values), calls=20_000) for name, take in takes.items()}
        name, (ours, numpy) = max(timed.items(), key=lambda item: item[1][0] / item[1][1])
        yield Row(f"view of a {kind} array, the worst of four: `{name}`", ours, "NumPy", numpy, 0.1)
    writer.finish()


def round_trips() -> Iterator[Row]:
    values = np.ones(10, np.float32)
    x, spec = fa.FloatBuffer(values), fa.Spec(10)
    many = range(3000)
    with ThreadPoolExecutor() as pool:
        plain, plain_peer, arrays, arrays_peer = race(
            lambda: fa.submit(abs, 1).result(),
            lambda: pool.submit(abs, 1).result(),
            lambda: fa.submit(np.negative, x, returns=spec).data(),
            lambda: pool.submit(np.negative, values).result(),
            calls=3000,
        )
        burst, burst_peer = race(
            lambda: [y.data() for y in [fa.submit(np.negative, x, returns=spec) for _ in many]],
            lambda: [y.result() for y in [pool.submit(np.negative, values) for _ in many]],
        )
    yield Row("`submit` round trip", plain, "`ThreadPoolExecutor`", plain_peer, 1 / 1.5)
    yield Row("the same, an array in and out", arrays, "`ThreadPoolExecutor`", arrays_peer, 0.8)
    yield Row("3,000 of those at once, then read", burst, "`ThreadPoolExecutor`", burst_peer, 0.5)


def import_seconds(statement: str) -> float:
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def rows(scratch: Path) -> Iterator[Row]:
    yield from views(scratch)
    yield from round_trips()
    compileall.compile_dir(Path(fa.__file__).parent, quiet=1)  # as pip did for NumPy
    statements = ("import float_array", "from float_array import *", "import numpy")
    times = [[import_seconds(statement) for statement in statements] for _ in range(15)]
    ours, everything, numpy = np.median(times, axis=0)
    yield Row("`import float_array`", ours, "`import numpy`", numpy, 1 / 1.5)
    yield Row("the same, and every name in it", everything, "`import numpy`", numpy)
