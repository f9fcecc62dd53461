"""One suite over every backend."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import float_array as fa
from float_array.training import (
    Adam,
    ModelBackend,
    Network,
    TorchBackend,
    activation,
    cross_entropy,
    dense,
)
from float_array.training.backend import MAX_PENDING_CALLS
from tests.models.libraries import skip_without_torch
from tests.platforms import optional
from tests.support import PATIENCE, ROOT, eventually, run_python, same_bits, same_weights
from tests.training.torch_reference import per_example, torch_equivalent

torch = optional("torch")

LAYERS = [dense("a", 5, 8, rng=0), activation("tanh"), dense("b", 8, 3, rng=1)]


def network():
    return Network(LAYERS, cross_entropy, Adam(0.01))


def torch_backend():
    module = torch_equivalent(LAYERS)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    return TorchBackend(module, per_example[cross_entropy], optimizer)


@pytest.fixture(params=[network, torch_backend])
def make(request):
    return request.param


def batch(seed=0, size=6):
    rng = np.random.default_rng(seed)
    return {"input": rng.normal(size=(size, 5)).astype("f4"), "labels": rng.integers(3, size=size)}


def start_pending_step(model, seed=0):
    """Queue a step whose input is pending. Return its loss and the writer of the input."""
    x, writer = fa.promise(batch(seed)["input"])
    writer.buffer[...] = batch(seed)["input"]
    return model.train({**batch(seed), "input": x})["loss"], writer


def weights_after(make, *seeds):
    """Return the weights of a model that is trained on `seeds`, blocking after each step."""
    model = make()
    for seed in seeds:
        model.train(batch(seed)).wait(PATIENCE)
    return model.export_weights().wait(PATIENCE)


@pytest.mark.slow
def test_training_gives_a_loss_per_example_and_lowers_it(make):
    model = make()
    assert isinstance(model, ModelBackend)
    results = [model.train(batch()) for _ in range(40)]
    assert list(results[0]) == ["loss"]
    first, last = results[0]["loss"].data(), results[-1]["loss"].data()
    assert (first.shape, first.dtype) == ((6,), np.float32)
    assert last.mean() < first.mean() / 2


def test_a_loss_is_that_of_the_prediction_before_the_step(make):
    model, inputs = make(), batch()
    output = model.predict(inputs)["output"]
    loss = model.train(inputs)["loss"]
    np.testing.assert_allclose(loss.data(), cross_entropy(output, inputs["labels"]).data(), 1e-5)


def test_no_call_waits_for_those_before_it_and_each_knows_its_shapes(make):
    model = make()
    loss, writer = start_pending_step(model)
    model.set_learning_rate(0.5)
    output, weights = model.predict(batch(size=4))["output"], model.export_weights()
    model.import_weights(weights)
    assert (loss.shape, output.shape, output.dtype) == ((6,), (4, 3), np.float32)
    shapes = {"a.weight": (8, 5), "a.bias": (8,), "b.weight": (3, 8), "b.bias": (3,)}
    assert {name: array.shape for name, array in weights.items()} == shapes
    assert not any(array.done() for array in [loss, output, *weights.values()])
    writer.finish()
    output.wait(PATIENCE)


def test_calls_take_effect_in_order_even_if_a_later_one_is_ready_first(make):
    def script(model, wait):
        first, writer = start_pending_step(model)
        results = [first]
        if wait:
            writer.finish()
        for call in (
            lambda: model.set_learning_rate(0.3),
            lambda: model.train(batch(1))["loss"],
            lambda: model.predict(batch(2))["output"],
            lambda: model.export_weights()["a.weight"],
            lambda: model.import_weights(start),
            lambda: model.set_learning_rate(0.001),
            lambda: model.train(batch(3))["loss"],
            lambda: model.export_weights()["a.weight"],
        ):
            if wait:
                model.export_weights().wait(PATIENCE)
            results.append(call())
        if not wait:
            writer.finish()
        return [result for result in results if result is not None]

    start = weights_after(make, 9)
    for ahead, waited in zip(script(make(), False), script(make(), True), strict=True):
        same_bits(ahead, waited)


def test_a_new_rate_reaches_the_steps_after_it_and_none_before(make):
    model = make()
    _, writer = start_pending_step(model)
    model.set_learning_rate(0)
    model.train(batch(1))
    writer.finish()
    same_weights(model.export_weights(), weights_after(make, 0))


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf")])
def test_a_rate_out_of_range_is_refused_at_the_call(make, rate):
    with pytest.raises(ValueError, match="rate"):
        make().set_learning_rate(rate)


def test_the_caller_may_overwrite_whatever_it_passed_as_soon_as_the_call_returns(make):
    model, inputs, expected = make(), batch(1), make()
    weights = {name: values.copy() for name, values in weights_after(make, 9).data().items()}
    _, writer = start_pending_step(model)
    start_pending_step(expected)[1].finish()
    outputs = []
    for each in (expected, model):
        each.import_weights(weights)
        each.train(inputs)
        outputs.append(each.predict(inputs)["output"])
    outputs[0].wait(PATIENCE)
    for values in (*inputs.values(), *weights.values()):
        values[...] = 0
    writer.finish()
    same_bits(*outputs)


def test_a_caller_that_runs_far_ahead_is_blocked_but_never_for_an_export(make):
    model = make()
    _, writer = start_pending_step(model)
    for _ in range(MAX_PENDING_CALLS - 1):
        model.train(batch())
    for _ in range(2000):  # which also shows that a long queue needs no recursion
        model.set_learning_rate(0.01)
    weights = model.export_weights()
    with ThreadPoolExecutor(3) as callers:
        calls = [
            callers.submit(model.train, batch()),
            callers.submit(model.predict, batch()),
            callers.submit(model.import_weights, weights),
        ]
        try:
            for call in calls:
                with pytest.raises(TimeoutError):
                    call.result(0.05)
        finally:
            writer.finish()
        for call in calls:
            call.result(PATIENCE)
    same_weights(weights, weights_after(make, *[0] * MAX_PENDING_CALLS))


@pytest.mark.parametrize("label", [0, 3], ids=["good", "failed"])
def test_a_batch_is_freed_after_its_step_though_the_loss_is_kept(make, label):
    model, x = make(), batch()["input"]
    gone = weakref.ref(x)
    loss = model.train({"input": fa.FloatBuffer.adopt(x), "labels": np.full(6, label)})["loss"]
    del x
    assert (loss.future.exception(PATIENCE) is None) == (label == 0)
    eventually(lambda: gone() is None)


def test_a_dropped_model_frees_its_weights_without_the_collector(make):
    model = make()
    model.train(batch()).wait(PATIENCE)
    model.predict(batch()).wait(PATIENCE)
    gone = weakref.ref(model)
    gc.disable()
    try:
        del model
        eventually(lambda: gone() is None)
    finally:
        gc.enable()


def test_exports_share_memory_and_nothing_later_changes_them(make):
    model = make()
    model.train(batch())
    first, second = model.export_weights(), model.export_weights()
    assert all(np.shares_memory(first[name].data(), second[name].data()) for name in first)
    assert all(array.frozen for array in first.values())
    with pytest.raises(IndexError):
        model.train({**batch(), "labels": np.full(6, 7)}).wait(PATIENCE)
    model.import_weights(weights_after(make, 9))
    model.train(batch(1)).wait(PATIENCE)
    same_weights(first, weights_after(make, 0))


def test_training_does_not_write_to_imported_weights(make, tmp_path):
    fa.save(weights_after(make, 9), tmp_path / "w.safetensors")
    model = make()
    for weights in (fa.load(tmp_path / "w.safetensors"), weights_after(make, 9)):
        model.import_weights(weights)
        same_weights(model.export_weights(), weights)
        model.train(batch()).wait(PATIENCE)
        same_weights(weights, weights_after(make, 9))


def test_an_import_is_checked_whole_before_anything_changes(make):
    model, weights = make(), dict(weights_after(make, 9))
    del weights["a.bias"]
    weights |= {"c": 1.0, "b.weight": np.zeros((8, 3), "f4"), "b.bias": np.zeros(3)}
    with pytest.raises(fa.ShapeError, match=r'(?s)"a.bias".*"c".*"b.weight".*"b.bias"'):
        model.import_weights(weights)
    same_weights(model.export_weights(), weights_after(make))


def test_an_import_with_one_weight_that_fails_replaces_none(make):
    model, weights = make(), weights_after(make, 9)
    weights["b.bias"], writer = fa.promise(weights["b.bias"])
    model.import_weights(weights)
    writer.fail(OSError("lost"))
    with pytest.raises(OSError, match="lost"):
        model.import_weights(weights)
    same_weights(model.export_weights(), weights_after(make))


def test_a_failed_step_reports_its_error_and_training_goes_on_as_if_it_had_not_been(make):
    model = make()
    model.train(batch(0))
    failed = model.train({**batch(), "labels": np.full(6, 3)})
    model.train(batch(1))
    with pytest.raises(IndexError, match="3"):
        failed.wait(PATIENCE)
    same_weights(model.export_weights(), weights_after(make, 0, 1))


def test_a_step_that_fails_or_is_cancelled_does_not_let_the_next_overtake(make):
    model = make()
    _, writer = start_pending_step(model, 0)
    failed, failing = start_pending_step(model)
    cancelled, last = model.train(batch(5))["loss"], model.train(batch(1))
    failing.fail(OSError("no batch"))
    assert cancelled.cancel()
    with pytest.raises(OSError, match="no batch"):
        failed.wait(PATIENCE)
    with pytest.raises(CancelledError):
        cancelled.wait(PATIENCE)
    with pytest.raises(TimeoutError):
        last.wait(0.05)
    writer.finish()
    same_weights(model.export_weights(), weights_after(make, 0, 1))


@pytest.mark.slow
def test_a_failed_step_that_nobody_reads_is_logged(make, caplog):
    def logged():
        gc.collect()
        return "nobody read" in caplog.text and "77" in str(caplog.records[-1].exc_info[1])

    make().train({**batch(), "labels": np.full(6, 77)})
    eventually(logged)


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        (np.zeros((6, 5)), fa.DTypeError, "not ndarray"),
        ({"input": np.zeros((6, 5)), "label": 0}, fa.ShapeError, 'needs "labels".*"label"'),
        ({**batch(), "labels": np.zeros(5, int)}, fa.ShapeError, r"\(6, 5\).*\(5,\)"),
        (batch(size=0), fa.ShapeError, "at least 1"),
        ({"input": 1.0, "labels": 1}, fa.ShapeError, "first axis"),
        ({**batch(), "input": np.array(["a"])}, fa.DTypeError, '"input"'),
    ],
)
def test_a_malformed_batch_is_refused_at_the_call(make, inputs, error, words):
    with pytest.raises(error, match=words):
        make().train(inputs)


def test_an_input_that_does_not_fit_the_model_fails_a_prediction_at_the_call(make):
    with pytest.raises((fa.ShapeError, RuntimeError), match="7"):
        make().predict({"input": np.zeros((2, 7), "f4")})


def test_threads_that_share_a_model_lose_no_step(make):
    model = make()
    start = threading.Barrier(4)

    def work(_):
        start.wait(PATIENCE)
        for _ in range(10):
            model.train(batch())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    same_weights(model.export_weights(), weights_after(make, *[0] * 40))


def test_results_can_be_awaited_and_backpressure_never_deadlocks_the_event_loop(make):
    async def main():
        model, x = make(), asyncio.get_running_loop().create_future()
        model.train({**batch(), "input": fa.DeferredFloatArray(x, (6, 5))})
        for _ in range(MAX_PENDING_CALLS - 1):
            model.train(batch())
        with pytest.raises(fa.FloatArrayError, match="await"):
            model.train(batch())
        x.set_result(batch()["input"])
        return await model.export_weights()

    same_weights(asyncio.run(main()), weights_after(make, *[0] * MAX_PENDING_CALLS))


@pytest.mark.slow
def test_steps_in_flight_at_exit_all_run_and_the_process_ends(tmp_path):
    skip_without_torch()
    run_python(
        """
        from tests.training.test_backends import batch, network, torch_backend

        for make in (network, torch_backend):
            model = make()
            for seed in range(6):
                model.train(batch(seed))
            fa.save_async(model.export_weights(), f"{sys.argv[1]}/{make.__name__}.safetensors")
        """,
        tmp_path,
        cwd=ROOT,
    )
    for make in (network, torch_backend):
        same_weights(
            fa.load(tmp_path / f"{make.__name__}.safetensors"), weights_after(make, *range(6))
        )
