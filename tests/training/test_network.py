import json
import threading

import numpy as np
import pytest

import float_array as fa
from float_array import ops
from float_array.training import (
    SGD,
    Adam,
    Layer,
    Network,
    activation,
    cross_entropy,
    dense,
    layer_norm,
    squared_error,
)
from tests.platforms import optional, posix_only
from tests.support import PATIENCE, ROOT, run_python, same_bits, same_weights
from tests.training.test_backends import batch
from tests.training.torch_reference import per_example, torch_equivalent

torch = optional("torch")

pytestmark = pytest.mark.slow

SOLVERS = [
    (SGD, {}),
    (SGD, {"momentum": 0.9}),
    (SGD, {"weight_decay": 0.05}),
    (SGD, {"momentum": 0.8, "weight_decay": 0.01, "nesterov": True}),
    (Adam, {}),
    (Adam, {"betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.05}),
]


def follows_torch(layers, loss, solver, settings, batches, tolerance=1e-4):
    model, module = Network(layers, loss, solver(0.02, **settings)), torch_equivalent(layers)
    optimizer = getattr(torch.optim, solver.__name__)(module.parameters(), 0.02, **settings)
    for number, inputs in enumerate(batches):
        if number == 30:
            model.set_learning_rate(0.005)
            optimizer.param_groups[0]["lr"] = 0.005
        ours = model.train(inputs)["loss"]
        optimizer.zero_grad()
        x, labels = map(torch.tensor, inputs.values())
        theirs = per_example[loss](module(x), labels)
        theirs.mean().backward()
        optimizer.step()
        np.testing.assert_allclose(ours.data(), theirs.detach(), 0, tolerance, strict=True)
    weights = model.export_weights()
    assert list(weights) == list(module.state_dict())
    for name, expected in module.state_dict().items():
        np.testing.assert_allclose(weights[name].data(), expected, 0, tolerance, strict=True)


def watcher(name, on_backward):
    """An op that changes nothing, and calls `on_backward` when a gradient passes."""

    def backward(grads, inputs, outputs, needs):
        return (fa.submit(lambda g: on_backward() or g, grads[0], returns=grads[0]),)

    op = ops.Op(name, np.copy, lambda x: x, backward)
    return lambda x: ops.dispatch(op, x)


@pytest.mark.parametrize("loss", [cross_entropy, squared_error])
@pytest.mark.parametrize(("solver", "settings"), SOLVERS)
def test_50_steps_match_torchs_losses_and_weights(solver, settings, loss):
    layers = [
        dense("a", 5, 16, rng=0),
        layer_norm("norm", 16),
        activation("relu"),
        dense("b", 16, 16, rng=1),
        activation("tanh"),
        dense("c", 16, 8, rng=2),
        activation("sigmoid"),
        dense("d", 8, 3, rng=3),
    ]
    batches = [batch(seed, 12) for seed in range(50)]
    if loss is squared_error:
        batches = [{**inputs, "labels": np.sin(inputs["input"][:, :3])} for inputs in batches]
    follows_torch(layers, loss, solver, settings, batches)


@pytest.mark.parametrize(("solver", "settings"), SOLVERS[3:])
def test_large_float64_weights_and_inputs_of_three_axes_match_torch_closely(solver, settings):
    layers = [
        dense("a", 301, 257, rng=0, dtype="float64"),
        activation("relu"),
        layer_norm("norm", 257, dtype="float64"),
        dense("b", 257, 2, rng=1, dtype="float64"),
    ]
    rng = np.random.default_rng(0)
    batches = [{"input": rng.normal(size=(9, 70, 301)), "labels": rng.normal(size=(9, 70, 2))}] * 3
    follows_torch(layers, squared_error, solver, settings, batches, 1e-8)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_keep_their_dtype_and_learn(dtype):
    layers = [dense("a", 5, 8, rng=0, dtype=dtype), layer_norm("n", 8, dtype=dtype)]
    layers += [activation("relu"), dense("b", 8, 3, rng=1, dtype=dtype)]
    model = Network(layers, cross_entropy, Adam(0.02))
    inputs = {**batch(), "input": fa.FloatBuffer(batch()["input"], dtype=dtype)}
    losses = [model.train(inputs)["loss"] for _ in range(30)]
    assert losses[-1].data().mean() < losses[0].data().mean() / 2
    assert {x.data().dtype.name for x in model.export_weights().values()} == {dtype}
    assert model.predict(inputs)["output"].data().dtype.name == dtype


def test_a_trace_shows_just_the_tasks_that_are_needed_with_ops_and_submitted_work(tmp_path):
    def traced(call):
        with fa.trace(tmp_path / "trace.json"):
            x = fa.submit(np.negative, batch()["input"], returns=batch()["input"])
            call({**batch(), "input": x}).wait(PATIENCE)
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        assert {event["cat"] for event in events} == {"task", "op", "submit"}
        return sorted(event["name"] for event in events if event["cat"] == "task")

    layers = [activation("tanh"), dense("a", 5, 4), activation("relu"), dense("b", 4, 3)]
    model = Network(layers, cross_entropy, SGD(0.1))
    forward = ["a forward", "b forward", "relu forward", "tanh forward"]
    backward = ["loss forward", "loss backward", "b backward", "relu backward"]
    updates = ["a weight gradient", "a solve", "b weight gradient", "b solve"]
    assert traced(model.predict) == forward
    assert traced(model.train) == sorted(forward + backward + updates)


def test_an_update_overlaps_the_backward_pass_which_still_sees_the_old_weights():
    solved = threading.Event()

    class Telling(SGD):
        def _update(self, *args):
            try:
                return super()._update(*args)
            finally:
                solved.set()

    def hold():
        assert solved.wait(PATIENCE)

    def product(weights, x):
        """`x * w`, whose gradient for `x` reads `w` only after the update."""
        return held(x * ops.stop_gradient(weights["w"])) + ops.stop_gradient(x) * weights["w"]

    held = watcher("held", hold)
    layers = [
        Layer("a", lambda weights, x: x * weights["w"], {"w": [2.0]}),
        Layer("b", product, {"w": [3.0]}),
    ]
    model = Network(layers, lambda output, labels: output, Telling(1))
    model.train({"input": [1.0], "labels": [0]}).wait(PATIENCE)
    assert [x.item() for x in model.export_weights().values()] == [2 - 3, 3 - 2]


def test_a_failure_after_a_later_layer_was_solved_leaves_weights_and_solver_as_they_were():
    solved, broken = threading.Event(), []

    class Telling(Adam):
        def _update(self, parameter, *args):
            try:
                return super()._update(parameter, *args)
            finally:
                if parameter.values.shape == (3,):  # the last of "b"
                    solved.set()

    def maybe_fail():
        if broken and solved.wait(PATIENCE):
            raise MemoryError("in the backward pass")

    fragile = watcher("fragile", maybe_fail)
    layers = [dense("a", 5, 4), Layer("middle", lambda _, x: fragile(x)), dense("b", 4, 3)]
    model, expected = (Network(layers, cross_entropy, kind(0.1)) for kind in (Telling, Adam))
    model.train(batch(0)).wait(PATIENCE)
    solved.clear()
    broken.append(True)
    with pytest.raises(MemoryError, match="middle backward"):
        model.train(batch(5)).wait(PATIENCE)
    broken.clear()
    model.train(batch(1))
    expected.train(batch(0))
    expected.train(batch(1))
    same_weights(model.export_weights(), expected.export_weights())


def scale(name, fn=lambda weights, x: x * weights["w"], **more):
    return Layer(name, fn, {"w": [2.0, 2.0], **more})


def one_step(*layers, loss=lambda output, labels: ops.sum(output, axis=1)):
    """The weights after one step of rate 1 on the example [1, 3], and the output before it."""
    model = Network(layers, loss, SGD(1))
    inputs = {"input": [[1.0, 3.0]], "labels": [0]}
    start, output = model.export_weights(), model.predict(inputs)["output"]
    model.train(inputs).wait(PATIENCE)
    assert all(x.data().tolist() == [2, 2] for x in start.select("*.w").values())
    weights = model.export_weights().data()
    return {name: x.tolist() for name, x in weights.items()}, output.data().tolist()


def donate_both(weights, x):
    return ops.multiply(x, weights["w"], allow_inplace=(True, True))


@pytest.mark.parametrize(
    ("fn", "a", "b", "output"),
    [
        (lambda weights, x: x, [1, -1], [2, 2], [2, 6]),
        (lambda weights, x: weights["w"][None], [2, 2], [1, 1], [2, 2]),
        (lambda weights, x: np.ones((1, 2), "f4"), [2, 2], [2, 2], [1, 1]),
        (lambda weights, x: x[:, ::-1] * weights.pop("w"), [0, -4], [-4, 0], [12, 4]),
        (lambda weights, x: x * weights["w"] / x.data().max(), [5 / 3, 1], [5 / 3, 1], [2 / 3, 2]),
        (lambda weights, x: x * weights["w"] * np.ones(2), [0, -4], [0, -4], [4, 12]),
        (lambda weights, x: x * fa.chunked(np.ones(2, "f4")), [1, -1], [2, 2], [2, 6]),
        (donate_both, [0, -4], [0, -4], [4, 12]),
    ],
    ids=["input", "weight", "constant", "view", "reads", "widens", "chunked", "in place"],
)
def test_a_layer_may_be_any_function_written_with_ops(fn, a, b, output):
    weights, predicted = one_step(scale("a"), scale("b", fn))
    np.testing.assert_allclose([weights["a.w"], weights["b.w"], *predicted], [a, b, output], 1e-6)


def test_integer_weights_are_kept_and_no_gradient_passes_through_integers():
    rounded = scale("b", lambda weights, x: x.astype("int16") * weights["n"], n=np.int16(2))
    weights, _ = one_step(scale("a"), rounded, activation("relu"), scale("c"))
    assert weights == {"a.w": [2, 2], "b.w": [2, 2], "b.n": 2, "c.w": [-2, -10]}


def test_a_network_without_weights_still_gives_losses():
    assert one_step(activation("relu"), activation("relu")) == ({}, [[1, 3]])


def test_a_gradient_reaches_neither_in_nor_out_of_a_network():
    layer = Layer("a", lambda weights, x: x * weights["w"], {"w": ops.variable(np.ones(2, "f4"))})
    model = Network([layer], squared_error, SGD(1))
    inputs = {"input": ops.variable(np.ones((1, 2), "f4")), "labels": np.zeros((1, 2), "f4")}
    results = {**model.train(inputs), **model.predict(inputs), **model.export_weights()}
    assert not any(array.requires_grad for array in results.values())


def test_a_layer_keeps_the_weights_that_it_was_given_and_networks_can_share_it():
    values, solver = np.ones(2, "f4"), SGD(1, momentum=0.5)
    layer = Layer("a", lambda weights, x: x * weights["w"], {"w": values})
    values[:] = 7
    for _ in range(2):
        model = Network([layer], squared_error, solver)
        model.train({"input": [[1.0, 1.0]], "labels": [[0.0, 0.0]]})
        model.set_learning_rate(0)
        same_bits(model.export_weights()["a.w"], np.zeros(2, "f4"))


@pytest.mark.parametrize(
    ("loss", "error", "words"),
    [
        (lambda output, labels: ops.sum(output), fa.ShapeError, r"shape \(\), not one value"),
        (lambda output, labels: labels, fa.DTypeError, "int64"),
        (lambda output, labels: None, fa.DTypeError, '"loss" returned NoneType'),
    ],
)
def test_a_loss_that_is_not_one_float_per_example_fails_the_step(loss, error, words):
    with pytest.raises(error, match=words):
        one_step(scale("a"), loss=loss)


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: Network([], squared_error, SGD(1)), ValueError, "at least one"),
        (lambda: Network([ops.tanh], squared_error, SGD(1)), fa.DTypeError, "Layer"),
        (lambda: Network([scale("a")], squared_error, SGD), fa.DTypeError, r"SGD\(...\)"),
        (lambda: Network([scale("a")] * 2, squared_error, SGD(1)), fa.ShapeError, '"a.w"'),
        (lambda: Layer(ops.tanh, "a"), fa.DTypeError, "a name and a function"),
        (lambda: activation("swish"), ValueError, '"relu"'),
        (lambda: dense("a", 0, 3), fa.ShapeError, "at least 1"),
        (lambda: layer_norm("a", 3, dtype="int8"), fa.DTypeError, "floating"),
        (lambda: SGD(-1), ValueError, "rate"),
        (lambda: SGD(1, nesterov=True), ValueError, "momentum"),
        (lambda: Adam(1, betas=(0.9, 1)), ValueError, "below 1"),
        (lambda: Adam(1, betas=(0.9,)), ValueError, "pair"),
    ],
)
def test_bad_parts_are_refused_when_they_are_made(build, error, words):
    with pytest.raises(error, match=words):
        build()


def test_memory_stays_bounded_when_the_caller_is_far_faster_than_the_steps():
    done = run_python("""
        from float_array.training import SGD, Network, dense, squared_error

        model = Network([dense("a", 4096, 64)], squared_error, SGD(1e-6))
        batch = {"input": np.ones((256, 4096), "f4"), "labels": np.ones((256, 64), "f4")}
        model.train(batch).wait()
        before = peak_mib()
        losses = [model.train(batch) for _ in range(80)]
        losses[-1].wait()
        print(peak_mib() - before)
    """)
    assert float(done.stdout) < 100  # the batches come to 320 MiB


@posix_only("fork")
def test_a_model_goes_on_training_in_a_forked_child():
    run_python("""
        import os
        from float_array.training import SGD, Network, dense, squared_error

        model = Network([dense("a", 2, 2)], squared_error, SGD(0.1))
        batch = {"input": np.ones((1, 2), "f4"), "labels": np.ones((1, 2), "f4")}
        first = model.train(batch)["loss"].item()
        model.export_weights().wait()
        if not os.fork():
            os._exit(0 if model.train(batch).wait(60)["loss"].item() < first else 1)
        assert os.wait()[1] == 0
    """)


def test_the_federated_example_passes_95_percent_and_leaves_its_last_round(tmp_path):
    assert optional("sklearn.datasets").load_digits  # the example's data
    path = tmp_path / "digits.safetensors"
    done = run_python(
        "import subprocess; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))",
        *(ROOT / "examples/federated.py", "--workers", 3, "--rounds", 8, "--checkpoint", path),
    )
    assert float(done.stdout.splitlines()[-1].split(": ")[1].split("%")[0]) > 95
    assert fa.load(path).metadata["round"] == "8"
