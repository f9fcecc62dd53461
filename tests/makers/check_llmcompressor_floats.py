"""Models that llm-compressor quantized to MX and NVFP4 formats, against compressed-tensors."""

import numpy as np
import pytest
import torch
import transformers
from llmcompressor import model_free_ptq

import float_array as fa
from float_array.models.quant.schemes import find_layers


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "MXFP8A16"])
def test_the_weights_are_those_that_transformers_decompresses(scheme, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "plain")
    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(tmp_path / "plain", tmp_path / "small", scheme, ignore=ignore, device="cpu")
    small = fa.load(tmp_path / "small")
    assert {x.scheme for x in find_layers(small)} == {f"{scheme[:5]} (compressed-tensors)"}
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "small", dtype="bfloat16")
    model(torch.arange(6)[None])  # the first call decompresses the weights
    found, theirs = fa.dequantize(small), model.state_dict()
    assert sorted(found) == sorted(fa.load(tmp_path / "plain"))
    for name, x in found.items():
        np.testing.assert_array_equal(x.data().astype("f4"), theirs[name].float().numpy())
