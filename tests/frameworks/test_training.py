"""The example's loop, and real models."""

import copy
import threading

import numpy as np
import pytest
import torch

import float_array as fa
from examples.train import Run, train
from float_array.checkpoints.save_plan import SavePlan
from tests.frameworks.test_gpu import needs_gpu
from tests.support import PATIENCE, model_folder, same_weights

pytestmark = pytest.mark.slow

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def same_state(weights, state):
    expected = fa.WeightMap.from_nested(state)
    same_weights(weights, expected)
    assert expected.metadata.items() <= weights.metadata.items()


def states_of_an_unbroken_run(device, steps):
    run, states = Run(device, width=16), {}
    while run.step < steps:
        run.advance()
        states[run.step] = copy.deepcopy(run.state())
    return states


@pytest.mark.parametrize("device", DEVICES)
def test_each_file_holds_its_own_step_though_training_has_gone_on(device, tmp_path, monkeypatch):
    states, run = states_of_an_unbroken_run(device, 13), Run(device, width=16)
    stepped, write, advance = threading.Condition(), SavePlan.run, run.advance

    def write_after_another_step(saving):
        step = saving._weights.to_nested()["step"]
        with stepped:
            assert stepped.wait_for(lambda: run.step > step, PATIENCE)
        write(saving)

    def advance_and_tell():
        loss = advance()
        with stepped:
            stepped.notify_all()
        return loss

    monkeypatch.setattr(SavePlan, "run", write_after_another_step)
    monkeypatch.setattr(run, "advance", advance_and_tell)
    train(run, tmp_path, steps=13, every=3)
    files = sorted(tmp_path.glob("step-*"))
    for step, path in zip((3, 6, 9, 12), files, strict=True):
        same_state(fa.load(path), states[step])


@pytest.mark.parametrize("device", DEVICES)
def test_resuming_continues_bit_for_bit(device, tmp_path):
    states = states_of_an_unbroken_run(device, 12)
    train(Run(device, width=16), tmp_path, steps=7, every=4)
    first = (tmp_path / "step-00000004.safetensors").read_bytes()
    run, lines = Run(device, width=16), []
    train(run, tmp_path, steps=12, every=4, report=lines.append)
    assert len(lines) == 3 and "resumed" in lines[0]
    same_state(fa.WeightMap.from_nested(run.state()), states[12])
    same_state(fa.load(tmp_path / "step-00000008.safetensors"), states[8])
    assert (tmp_path / "step-00000004.safetensors").read_bytes() == first


@pytest.mark.parametrize(
    ("repo", "prefix", "dtype"),
    [
        ("openai-community/gpt2", "transformer.", torch.float32),
        ("HuggingFaceTB/SmolLM2-135M", "", torch.bfloat16),
    ],
)
def test_a_real_model_gives_the_logits_that_it_does_when_transformers_loads_it(repo, prefix, dtype):
    from transformers import AutoModelForCausalLM

    folder = model_folder(repo)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
    tokens = torch.tensor([[464, 3139, 286, 4881, 318]])
    with torch.no_grad():
        expected = model(tokens).logits
    weights = fa.load(folder).rename(lambda name: prefix + name)
    state = model.state_dict()
    weights = weights.select(*state)  # gpt2's file holds its attention masks too
    fresh = fa.to_torch(weights)
    fresh["lm_head.weight"] = fresh[
        next(name for name in fresh if "wte" in name or "embed" in name)
    ]
    model.load_state_dict(fresh, assign=True)
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, expected)
        for parameter in model.parameters():
            parameter.fill_(np.nan)
        fa.to_torch(weights, out=model.state_dict())
        assert torch.equal(model(tokens).logits, expected)
