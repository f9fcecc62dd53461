import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import float_array as fa
from float_array.base.dtypes import DTYPES, as_dtype
from tests.support import run_python, same_weights


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_every_dtype_that_it_has_bit_for_bit(mmap):
    noise, weights = np.random.default_rng(0).integers(0, 256, 480, np.uint8), {}
    for name in (name for name, row in DTYPES.items() if row.torch is not None):
        values = (noise % 2 if name == "bool" else noise).view(as_dtype(name)).reshape(2, 3, -1)
        weights |= {
            name: values.T,
            f"{name}.one": values[0, 0, 0, ...],
            f"{name}.no": values[:, :0],
        }
    fa.save(weights, "x.pt")
    loaded = torch.load("x.pt", weights_only=True, mmap=mmap)
    same_weights(fa.WeightMap(loaded), weights)
    assert all(x.is_contiguous() and x.data_ptr() % 64 == 0 for x in loaded.values())
    same_weights(fa.load("x.pt"), weights)
    assert zipfile.ZipFile("x.pt").testzip() is None


def test_a_tree_comes_back_with_its_plain_values_and_its_metadata():
    plain = {
        7: (None, True, -0.0, float("inf"), -(2**70), 2**31, "\ud800é", b"", b"\xff\0"),
        (1, "a"): [[], (), {}],
    }
    fa.save({"w": [np.ones(2), {"b": np.zeros(1)}], **plain}, "x.ckpt", metadata={"by": "us"})
    loaded = torch.load("x.ckpt", weights_only=True)
    assert loaded.pop("w")[1]["b"].tolist() == [0] and repr(loaded) == repr(plain)
    again = fa.load("x.ckpt")
    assert again.metadata["by"] == "us"
    fa.save(again, "y.ckpt")
    assert Path("x.ckpt").read_bytes() == Path("y.ckpt").read_bytes()


def test_tied_weights_share_one_storage():
    tied = torch.ones(100_000)
    fa.save(fa.cast({"head": tied, "embedding": tied, "other": tied[:1]}, "bfloat16"), "x.bin")
    loaded = torch.load("x.bin", weights_only=True)
    assert loaded["head"].data_ptr() == loaded["embedding"].data_ptr() != loaded["other"].data_ptr()
    assert os.path.getsize("x.bin") < 210_000


@pytest.mark.slow
def test_training_goes_on_from_a_file_that_went_through_safetensors():
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model._version = 3
        return model, torch.optim.Adam(model.parameters())

    def step(model, adam):
        adam.zero_grad()
        model(torch.eye(2))[0].sum().backward()
        adam.step()
        return model.state_dict()

    first, second = build(), build()
    step(*first)
    fa.save({"model": first[0].state_dict(), "adam": first[1].state_dict()}, "x.safetensors")
    fa.save(fa.load("x.safetensors"), "x.pth")
    fa.save(first[0].state_dict(), "flat.pth")
    loaded = torch.load("x.pth", weights_only=True)
    for state in (loaded["model"], torch.load("flat.pth", weights_only=True)):
        assert state._metadata == first[0].state_dict()._metadata
    second[0].load_state_dict(loaded["model"])
    second[1].load_state_dict(loaded["adam"])
    same_weights(fa.WeightMap(step(*second)), fa.WeightMap(step(*first)))


def test_packed_float4_goes_back_as_it_came():
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    torch.save({"w": pairs.view(torch.float4_e2m1fn_x2)}, "x.pt")
    fa.save(fa.load("x.pt"), "y.pt")
    back = torch.load("y.pt", weights_only=True)["w"]
    assert back.dtype == torch.float4_e2m1fn_x2 and torch.equal(back.view(torch.uint8), pairs)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"w": np.ones(1, as_dtype("float8_e3m4"))}, {}, '"w" has dtype float8_e3m4'),
        ({"w": np.ones(1, as_dtype("float4_e2m1fn"))}, {}, "torch lacks"),
        ({"n": 1 << 2039}, {}, "2040 bits"),
        ({"w": np.ones(1)}, {"max_shard_size": 1}, "one stream"),
    ],
)
def test_what_torch_could_not_read_is_refused_before_any_output(tree, options, message):
    with pytest.raises(fa.FloatArrayError, match=message):
        fa.save(tree, "x.pt", **options)
    assert not os.listdir()


@pytest.mark.slow
def test_it_is_streamed_with_no_torch():
    code = """
        fa.save({"x": fa.chunked(np.broadcast_to(np.float32(2), (32 << 20,)))}, "x.pt")
        assert "torch" not in sys.modules
        print(peak_mib())
    """
    assert float(run_python(code).stdout) < 80
    assert torch.load("x.pt", weights_only=True, mmap=True)["x"][-1] == 2


@pytest.mark.slow
def test_transformers_loads_a_folder_whose_weights_are_a_torch_file():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
    model.config.save_pretrained("m")
    fa.save(model.state_dict(), "m/pytorch_model.bin")
    again = GPT2LMHeadModel.from_pretrained("m")
    same_weights(fa.WeightMap(again.state_dict()), fa.WeightMap(model.state_dict()))
