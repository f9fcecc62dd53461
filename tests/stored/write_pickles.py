"""Pickle one object of every public kind into the folder given, with whichever version is imported.

The folders beside this file were written by running it against each release's source, from
the repository's root, as `python -m tests.stored.write_pickles FOLDER`.
"""

import importlib
import inspect
import pickle
import sys
import tempfile
import time
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

import float_array as fa


def error_of(fn):
    try:
        fn()
    except fa.FloatArrayError as error:
        return error
    raise AssertionError("Nothing was raised.")


def packed_weights():
    header = b'{"q":{"dtype":"F4","shape":[2,2],"data_offsets":[0,2]}}'.ljust(56)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "packed.safetensors")
        path.write_bytes(len(header).to_bytes(8, "little") + header + b"\x12\x34")
        return fa.load(path)


def weights_with_skipped_entry():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        np.savez(Path(folder, "a.npz"), w=np.ones(2), words=np.array(["a"]))
        return fa.load(Path(folder, "a.npz"))


def version():
    with tempfile.TemporaryDirectory() as folder, fa.Channel(folder) as run:
        run.publish({"w": np.float32([1, 2])}).result()
        return run.get()


BATCH = {"input": np.ones((2, 3)), "labels": np.zeros((2, 3))}


def scale(weights, x):
    return x * weights["w"]


def trained_network():
    from tests.stored.write_pickles import scale  # a pickle cannot name a function of __main__

    layer = fa.training.Layer("scale", scale, {"w": np.ones(3)})
    network = fa.training.Network([layer], fa.training.squared_error, fa.training.Adam(0.1))
    network.train(BATCH).wait()
    network.predict(BATCH).wait()
    time.sleep(0.2)  # a call leaves the network's queue just after its result is ready
    return network


def schedule():
    first, second = (fa.training.Task("node", kind) for kind in (0, 1))
    first.add_forward_dep(second)
    return fa.training.Schedule([first, second])


def classes_and_functions():
    modules = [
        importlib.import_module(f"float_array{x}") for x in ("", ".ops", ".training", ".typing")
    ]
    found = {(x.__name__, name): getattr(x, name) for x in modules for name in x.__all__}
    return {key: x for key, x in found.items() if inspect.isfunction(x) or inspect.isclass(x)}


FUNCTIONS = [
    "asarray",
    "load",
    "save",
    "blockwise",
    "average",
    "merge",
    "apply_lora",
    "dequantize",
    "to_torch",
]
MAKERS = {
    "array": lambda: fa.FloatBuffer([1, 2]),
    "weight_map": lambda: fa.WeightMap({"w": np.arange(3).astype(ml_dtypes.bfloat16)}, {"k": "v"}),
    "skipped": weights_with_skipped_entry,
    "packed": packed_weights,
    "spec": lambda: fa.Spec((2,), "bfloat16"),
    "layout": lambda: fa.ChunkLayout((4, 4), 3),
    "level": lambda: fa.StorageLevel.MEMORY,
    "shape_error": lambda: fa.ShapeError("wrong shape"),
    "range_error": lambda: error_of(lambda: fa.cast({"w": np.float32([1e9])}, "float16").data()),
    "gradient_error": lambda: error_of(lambda: fa.ops.grad(*without_gradient())),
    "comparison": lambda: fa.compare({"w": np.ones(1)}, {"w": np.full(1, 3.0)}),
    "sgd": lambda: fa.training.SGD(0.1),
    "adam": lambda: fa.training.Adam(0.1),
    "task_kind": lambda: fa.training.TaskKind.SOLVE,
    "functions": lambda: [getattr(fa, name) for name in FUNCTIONS],
    "channel": lambda: fa.Channel("/runs/example", deltas=True),
    "version": version,
}

# The pickles of these name modules that are not public, so moving one needs an entry in
# _old_pickles.py.
OTHER_MAKERS = {
    "network": trained_network,
    "schedule": schedule,
    "names": classes_and_functions,
}


def without_gradient():
    x = fa.ops.variable(np.ones(2))
    return fa.ops.sum(x.materialize()), [x]


if __name__ == "__main__":
    for name, make in (MAKERS | OTHER_MAKERS).items():
        try:
            Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(make(), 4))
        except Exception as error:  # an older release lacks some kinds
            print(f"{name} was skipped: {error!r}")
