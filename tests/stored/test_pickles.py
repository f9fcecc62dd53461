"""Pickles that users stored with a release still load, and new ones name only public paths."""

import importlib
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from tests.stored.write_pickles import BATCH, FUNCTIONS, MAKERS


def trains_on(network):
    """Take the second step of Adam, which gives these weights only with the first step's state."""
    network.train(BATCH)
    return np.allclose(network.predict(BATCH)["output"].data(), 0.800412, rtol=0, atol=1e-6)


def knows_its_edges(schedule):
    (first,), (second,) = schedule.bins
    return not first.add_forward_dep(second) and "t0 -> t1" in schedule.to_dot()


STORED = sorted(Path(__file__).parent.glob("*/*.pickle"))
CHECKS = {
    "array": lambda x: x.data().tolist() == [1, 2] and x.frozen,
    "weight_map": lambda x: x["w"].data().tolist() == [0, 1, 2] and x.metadata == {"k": "v"},
    "skipped": lambda x: list(x) == ["w"] and x["w"].data().tolist() == [1, 1],
    "packed": lambda x: x["q"].shape == (2, 2) and x["q"].packed.tobytes() == b"\x12\x34",
    "spec": lambda x: x == fa.Spec((2,), "bfloat16"),
    "layout": lambda x: x.num_chunks == 8,
    "level": lambda x: x is fa.StorageLevel.MEMORY,
    "shape_error": lambda x: type(x) is fa.ShapeError and str(x) == "wrong shape",
    "range_error": lambda x: isinstance(x, OverflowError) and "float16" in str(x),
    "gradient_error": lambda x: isinstance(x, NotImplementedError) and "materialize" in str(x),
    "comparison": lambda x: not x.ok and x.different["w"].absolute == 2,
    "sgd": lambda x: vars(x) == vars(fa.training.SGD(0.1)),
    "adam": lambda x: vars(x) == vars(fa.training.Adam(0.1)),
    "task_kind": lambda x: x is fa.training.TaskKind.SOLVE,
    "functions": lambda x: x == [getattr(fa, name) for name in FUNCTIONS],
    "network": trains_on,
    "schedule": knows_its_edges,
    "names": lambda x: all(
        x[m, name] is getattr(importlib.import_module(m), name) for m, name in x
    ),
    "channel": lambda x: type(x) is fa.Channel and "/runs/example" in repr(x),
    "version": lambda x: x.number == 0 and np.array_equal(x.weights["w"], [1, 2]),
}


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_pickle_of_a_release_loads(path):
    assert CHECKS[path.stem](pickle.loads(path.read_bytes()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["0.1.0/layout", "0.2.0/weight_map", "0.2.0/channel"])
def test_it_loads_in_a_process_that_has_not_imported_the_library(name):
    content = Path(__file__).parent.joinpath(f"{name}.pickle").read_bytes()
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", code], input=content, check=True)


@pytest.mark.parametrize("name", MAKERS)
def test_a_new_pickle_names_only_public_modules(name):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    assert CHECKS[name](Recorder(io.BytesIO(pickle.dumps(MAKERS[name]()))).load())
    ours = {module for module in modules if module.startswith("float_array")}
    assert ours and ours <= {"float_array", "float_array.errors", "float_array.training"}
