"""Views, submit, and the import."""

import compileall
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import float_array as fa
from benchmarks.harness import Row, race
from float_array.kernels.memory import as_readonly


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


def by_hand(pool: ThreadPoolExecutor, values: np.ndarray, spec: fa.Spec) -> Future[np.ndarray]:
    """Do the least that any `submit` with `executor=` must do, which shows the limit of its speed.

    It takes a snapshot, checks the result, makes it read-only, and learns when the call is done. It
    has no pending array, no chaining, and no handling of shared results, forks or Ctrl-C.
    """
    future = pool.submit(checked, np.ndarray(values.shape, values.dtype, values.tobytes()), spec)
    future.add_done_callback(id)
    return future


def checked(values: np.ndarray, spec: fa.Spec) -> np.ndarray:
    result = np.negative(values)
    if result.shape != spec.shape or result.dtype != spec.dtype:
        raise ValueError("The result does not match its Spec.")
    return as_readonly(result, frozen=True)


def round_trips() -> Iterator[Row]:
    values, spec, many = np.ones(10, np.float32), fa.Spec(10), range(3000)
    peer = "`ThreadPoolExecutor`"
    with ThreadPoolExecutor() as pool:
        ours, theirs = race(
            lambda: fa.submit(abs, 1).result(), lambda: pool.submit(abs, 1).result(), calls=3000
        )
        yield Row("`submit` a trivial call, and get its result", ours, peer, theirs, 1 / 1.5)

        # For each way to make the call: how to start it, how to read it, and if it has a target.
        ways = {
            peer: (lambda: pool.submit(np.negative, values), Future.result, False),
            "the default pool": (
                lambda: fa.submit(np.negative, values, returns=spec),
                fa.DeferredFloatArray.data,
                True,
            ),
            "`executor=`": (
                lambda: fa.submit(np.negative, values, returns=spec, executor=pool),
                fa.DeferredFloatArray.data,
                True,
            ),
            "a minimal wrapper by hand": (
                lambda: by_hand(pool, values, spec),
                Future.result,
                False,
            ),
        }
        single = [lambda s=start, r=read: r(s()) for start, read, _ in ways.values()]
        at_once = [
            lambda s=start, r=read: [r(y) for y in [s() for _ in many]]
            for start, read, _ in ways.values()
        ]
        # Many short rounds, because the time to wake a thread drifts from second to second.
        for work, times, target in (
            (
                "a call that takes and returns a small array",
                race(*single, rounds=41, calls=200),
                0.8,
            ),
            ("3,000 small-array calls at once, then read", race(*at_once, rounds=9), 0.5),
        ):
            for name, ours in [*zip(ways, times, strict=True)][1:]:
                yield Row(
                    f"{work}, with {name}", ours, peer, times[0], target if ways[name][2] else None
                )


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
