"""What `inspect` reports about quantized models."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import float_array as fa
from float_array.sources.file import FileTensor
from tests.formats.test_gguf import blocks, write
from tests.models.schemes.bitsandbytes import four_bit
from tests.models.schemes.gptq import gptq


def save(folder, tensors, settings):
    fa.save(tensors, folder)
    Path(folder, "config.json").write_text(json.dumps({"quantization_config": settings}))


@pytest.fixture(autouse=True)
def no_weights_are_read(monkeypatch):
    def read_into(self, *arguments, original=FileTensor.read_into):
        assert "quant_state" in self.name or self.name.startswith(("h.", "ids"))
        original(self, *arguments)

    monkeypatch.setattr(FileTensor, "read_into", read_into)


def test_a_gguf_tensor_has_its_stored_type_and_size(run):
    tensors = {"h.0.w": blocks(Kind.Q4_K, 4, 1), "h.1.w": blocks(Kind.Q6_K, 4, 1)}
    write("m.gguf", tensors | {"norm": np.ones(4, np.float32)})
    lines = run("inspect m.gguf --fold").out.splitlines()
    assert lines[0].split() == ["name", "shape", "dtype", "stored", "as", "size"]
    assert lines[1].split()[1:] == ["(4,", "256)", "float32", "Q4_K", "576", "B"]
    assert "840 B of Q6_K, 576 B of Q4_K, 16 B of float32" in lines
    assert (
        "quantization: GGUF (Q6_K, Q4_K)" in lines and "3 tensors, 2,052 values, 1.4 KiB" in lines
    )
    report = run("inspect m.gguf --json").json()
    usual = {"shape": [4, 256], "dtype": "float32", "bytes": 4096}
    assert report["tensors"]["h.0.w"] == usual | {"stored_type": "Q4_K", "stored_bytes": 576}
    assert report["totals"] == {"tensors": 3, "values": 2052, "bytes": 8208, "stored_bytes": 1432}


@pytest.mark.parametrize(
    ("make", "codes", "kind"), [(gptq, "q.qweight", "int4"), (four_bit, "q.weight", "nf4")]
)
def test_a_scheme_and_the_type_of_its_codes_are_named(run, make, codes, kind):
    sample = make()
    save("m", sample.tensors, sample.config)
    assert f"quantization: {sample.scheme}\n" in run("inspect m").out
    report = run(f"inspect m --json --select {codes}").json()
    assert report["quantization"] == {"scheme": sample.scheme, "supported": True, "problem": None}
    assert report["tensors"][codes]["stored_type"] == kind
    assert report["tensors"][codes]["stored_bytes"] == sample.tensors[codes].nbytes


@pytest.mark.parametrize(
    ("settings", "scheme", "problem"),
    [
        ({"quant_method": "aqlm\x1b"}, "aqlm\x1b", "supported methods"),
        ({"quant_method": "gptq", "checkpoint_format": "bitblas"}, "gptq", '"bitblas"'),
        (None, "GPTQ or AWQ", "q.qweight"),
    ],
)
def test_an_unsupported_scheme_is_named_with_the_reason(run, settings, scheme, problem):
    save("m", gptq().tensors, settings)
    found = run("inspect m --json").json()["quantization"]
    assert (found["scheme"], found["supported"]) == (scheme, False) and problem in found["problem"]
    status, out, _ = run("inspect m")
    assert status == 0 and f"quantization: {scheme[:4]}" in out and problem in out
    assert out.replace("\n", "").isprintable()


def test_each_part_of_a_pipeline_has_its_own_scheme(run):
    sample = four_bit()
    save("p/transformer", sample.tensors, sample.config)
    save("p/vae", {"w": np.ones(2)}, None)
    parts = {name: ["diffusers", "Model"] for name in ("transformer", "vae")}
    Path("p/model_index.json").write_text(json.dumps(parts))
    assert "quantization of transformer: bitsandbytes" in run("inspect p").out
    report = run("inspect p --json").json()
    assert report["tensors"]["transformer/q.weight"]["stored_type"] == "nf4"
    assert ["quantization" in report["parts"][name] for name in parts] == [True, False]
