import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn

import float_array as fa
from float_array.training import TorchBackend
from tests.support import PATIENCE, same_bits, same_weights
from tests.training.test_backends import batch

LOSS = nn.CrossEntropyLoss(reduction="none")


class Counting(nn.Module):
    """A module that replaces its buffer, unlike batch norm, which writes into its buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + self.training
        return x


class Fragile(torch.optim.AdamW):
    broken = False

    def step(self):
        super().step()
        if self.broken:
            self.param_groups[0]["lr"] = 9
            raise MemoryError("after the update")


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), Counting(), nn.Linear(8, 3))


def backend(module, loss=LOSS):
    return TorchBackend(module, loss, torch.optim.SGD(module.parameters(), 0.1))


def plain_steps(module, optimizer, seeds):
    for seed in seeds:

        def evaluate(given=batch(seed)):  # noqa: B008
            optimizer.zero_grad()
            loss = LOSS(module(torch.tensor(given["input"])), torch.tensor(given["labels"])).mean()
            loss.backward()
            return loss

        optimizer.step(evaluate)
    return fa.WeightMap(module.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.LBFGS])
def test_it_gives_the_bits_of_a_plain_torch_loop(optimizer):
    ours, theirs = model(), model()
    trained = TorchBackend(ours, LOSS, optimizer(ours.parameters(), 0.01))
    for seed in range(3):
        trained.train(batch(seed))
    expected = plain_steps(theirs, optimizer(theirs.parameters(), 0.01), range(3))
    same_weights(trained.export_weights(), expected)


@pytest.mark.parametrize("before", [0, 2])
def test_an_optimizer_that_fails_after_writing_leaves_weights_buffers_and_state(before):
    ours, theirs = model(), model()
    optimizer = Fragile(ours.parameters(), 0.01)
    trained = TorchBackend(ours, LOSS, optimizer)
    for seed in range(before):
        trained.train(batch(seed)).wait(PATIENCE)
    optimizer.broken = True
    with pytest.raises(MemoryError):
        trained.train(batch(7)).wait(PATIENCE)
    optimizer.broken = False
    trained.train(batch(before))
    expected = plain_steps(theirs, torch.optim.AdamW(theirs.parameters(), 0.01), range(before + 1))
    same_weights(trained.export_weights(), expected)


def test_the_work_uses_as_many_threads_as_the_caller_has_set():
    seen, before = [], torch.get_num_threads()
    trained = backend(model(), lambda *args: seen.append(torch.get_num_threads()) or LOSS(*args))
    counts = [2] * 12 + [3] * 12  # enough to meet the same pool thread on both sides
    try:
        for count in counts:
            torch.set_num_threads(count)
            trained.train(batch(0)).wait(PATIENCE)
    finally:
        torch.set_num_threads(before)
    assert seen == counts


def test_the_work_runs_on_another_thread():
    threads = []

    def loss(output, labels):
        threads.append(threading.current_thread())
        return LOSS(output, labels)

    with torch.no_grad():
        backend(model(), loss).train(batch()).wait(PATIENCE)
    assert threads != [threading.current_thread()]


def test_prediction_is_in_eval_mode_and_a_part_put_in_eval_mode_stays_so():
    module = model()
    module[1].eval()
    expected = copy.deepcopy(module).eval()(torch.tensor(batch()["input"])).detach().numpy()
    trained = backend(module)
    same_bits(trained.predict(batch())["output"], expected)
    trained.train(batch())
    weights = trained.export_weights()
    assert (weights["1.num_batches_tracked"].item(), weights["2.calls"].item()) == (0, 1)


def test_a_module_that_comes_in_eval_mode_is_trained_in_training_mode():
    trained = backend(model().eval())
    trained.train(batch())
    assert trained.export_weights()["1.num_batches_tracked"].item() == 1


def test_a_module_that_writes_to_its_weights_or_input_changes_no_export_and_no_batch():
    torch.manual_seed(0)
    trained = backend(nn.Embedding(4, 3, max_norm=0.1))
    weights = trained.export_weights()
    expected = weights["weight"].data().copy()
    trained.predict({"input": np.arange(4)}).wait(PATIENCE)
    same_bits(weights["weight"], expected)

    x = fa.FloatBuffer(batch()["input"])
    backend(nn.Sequential(nn.ReLU(inplace=True), model())).train({**batch(), "input": x}).wait()
    same_bits(x, batch()["input"])


def test_weights_that_share_memory_go_on_sharing_it():
    module = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 5), nn.Linear(5, 3))
    module[1].weight.data = module[0].weight.data.T
    module[2].weight = module[0].weight
    trained = backend(module)
    trained.train(batch())
    trained.import_weights(trained.export_weights())
    trained.train(batch())
    weights = trained.export_weights()
    same_bits(weights["0.weight"], weights["1.weight"].T)
    same_bits(weights["0.weight"], weights["2.weight"])


def test_a_module_whose_shape_depends_on_values_still_predicts():
    class Positive(nn.Linear):
        def forward(self, x):
            return x[x > 0]

    trained = backend(Positive(1, 1))
    assert trained.predict({"input": [1.0, -1.0, 2.0]})["output"].shape == (2,)
    assert trained.predict({"input": [1.0, -1.0, -2.0]})["output"].shape == (1,)


def test_a_module_that_cannot_be_copied_still_predicts():
    module = model()
    module.lock = threading.Lock()
    assert backend(module).predict(batch())["output"].shape == (6, 3)


def test_a_module_that_gives_several_tensors_is_told_to_pick_one():
    with pytest.raises(fa.DTypeError, match="gave tuple"):
        backend(nn.GRU(5, 3)).predict(batch())


def test_bfloat16_weights_and_outputs_keep_their_dtype():
    trained = backend(model().bfloat16())
    given = {**batch(), "input": torch.tensor(batch()["input"]).bfloat16()}
    assert trained.train(given)["loss"].data().dtype == np.float32
    assert trained.predict(given)["output"].data().dtype.name == "bfloat16"
    assert trained.export_weights()["0.weight"].data().dtype.name == "bfloat16"


def test_a_loss_that_is_already_reduced_is_refused_with_advice():
    with pytest.raises(fa.ShapeError, match='reduction="none"'):
        backend(model(), nn.CrossEntropyLoss()).train(batch()).wait(PATIENCE)


def test_arguments_in_the_wrong_order_are_refused():
    module = model()
    with pytest.raises(fa.DTypeError, match="not Sequential, SGD, CrossEntropyLoss"):
        TorchBackend(module, torch.optim.SGD(module.parameters(), 0.1), LOSS)
