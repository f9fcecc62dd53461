"""Run a model backend in C++ and a producer in C, and check their results against NumPy.

CMakeLists.txt in this folder says how to build them.
"""

import tempfile
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import float_array as fa


class Ramp:
    """A pending array from ramp.c. Its one method makes it an array for float-array."""

    def __init__(self, length: int, step: float) -> None:
        self._capsule = import_module("ramp").start(length, step)

    def __float_array__(self) -> Any:
        return self._capsule


def check_backend(backend: Any, folder: Path) -> None:
    """Predict and train with the class `backend`, on weights that are mapped from a file."""
    rng = np.random.default_rng(0)
    initial = {}
    for layer, (inputs, outputs) in enumerate(pairwise([8, 32, 4])):
        initial[f"{layer}.weight"] = rng.standard_normal((outputs, inputs), np.float32) / 4
        initial[f"{layer}.bias"] = rng.standard_normal(outputs, np.float32) / 4
    fa.save(initial, folder / "mlp.safetensors")
    weights = fa.load(folder / "mlp.safetensors")
    model = backend(weights)
    assert isinstance(model, fa.training.ModelBackend)
    for name, exported in model.export_weights().items():
        assert np.shares_memory(exported.data(), weights[name].data())  # C++ reads the file's pages

    batch, writer = fa.promise(fa.Spec((16, 8)))
    output = model.predict({"input": batch})["output"]
    assert not output.done()  # the call has returned, although its input has no values yet
    writer.buffer[...] = x = rng.standard_normal((16, 8), np.float32)
    writer.finish()
    hidden = np.maximum(x @ initial["0.weight"].T + initial["0.bias"], 0)
    expected = hidden @ initial["1.weight"].T + initial["1.bias"]
    np.testing.assert_allclose(output.data(), expected, atol=1e-5)

    model.set_learning_rate(0.1)
    losses = [model.train({"input": x, "labels": x[:, :4]})["loss"] for _ in range(200)]
    first, last = (float(loss.data().mean()) for loss in (losses[0], losses[-1]))
    assert last < first / 10
    print(f"{backend.__module__}: matches NumPy, and the loss fell from {first:.3f} to {last:.3f}")


def main() -> None:
    for name in ("mlp_pybind11", "mlp_nanobind"):
        with tempfile.TemporaryDirectory() as folder:
            check_backend(import_module(name).Mlp, Path(folder))
    doubled = fa.asarray(Ramp(1_000_000, 0.5)) * 2
    np.testing.assert_array_equal(doubled.data(), np.arange(1_000_000))
    print("ramp: matches NumPy")


if __name__ == "__main__":
    main()
