"""Our bitsandbytes decoder against bitsandbytes itself, and a QLoRA adapter that PEFT made."""

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers

import float_array as fa
from tests.makers.tiny_models import (
    TOKENS,
    dequantized,
    logits_after_convert,
    relative_error,
    tiny_gpt2,
    tiny_llama,
)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "size", "storage"),
    [
        ((300, 256), 64, torch.uint8),
        ((64, 96), 64, torch.bfloat16),
        ((40, 512), 256, torch.float32),
        ((6, 50, 128), 32, torch.float16),
        ((33, 7), 64, torch.uint8),
    ],
)
def test_4_bit_weights_are_those_of_bitsandbytes(kind, nested, shape, size, storage):
    torch.manual_seed(0)
    options = {"blocksize": size, "quant_type": kind, "quant_storage": storage}
    packed, state = bnb.functional.quantize_4bit(
        torch.randn(shape), compress_statistics=nested, **options
    )
    tensors = {"weight": packed} | {f"weight.{k}": x for k, x in state.as_dict(True).items()}
    expected = bnb.functional.dequantize_4bit(packed, state)
    torch.testing.assert_close(dequantized(tensors), expected, rtol=2e-7, atol=0)


def test_int8_weights_are_those_of_bitsandbytes():
    codes, scales, _ = bnb.functional.int8_vectorwise_quant(torch.randn(70, 90).half())
    expected = bnb.functional.int8_vectorwise_dequant(codes, scales)
    assert torch.equal(dequantized({"weight": codes, "SCB": scales}), expected)


def quantize(source, out, **options):
    config = transformers.BitsAndBytesConfig(bnb_4bit_compute_dtype=torch.float32, **options)
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(source, quantization_config=config, device_map="cpu").save_pretrained(out)
    return load(out, device_map="cpu")


@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2])
def test_an_int8_model_is_close_to_its_original(make, tmp_path):
    quantize(make(tmp_path / "plain"), tmp_path / "int8", load_in_8bit=True)
    plain, ours = fa.load(tmp_path / "plain"), fa.dequantize(fa.load(tmp_path / "int8"), "float32")
    assert set(ours) == set(plain) and fa.compare(ours, plain, rtol=0, atol=1e-3).ok


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_llama, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        (tiny_llama, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}),
        (tiny_gpt2, {"bnb_4bit_quant_type": "nf4"}),
    ],
)
def test_a_qlora_adapter_folds_into_its_base(make, options, tmp_path):
    plain = make(tmp_path / "plain", torch.float32)
    base = quantize(plain, tmp_path / "base", load_in_4bit=True, **options)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).train()
    assert any(isinstance(x, peft.tuners.lora.Linear4bit) for x in model.modules())
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-2)
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "adapter")
    for module in model.modules():  # in evaluation, bitsandbytes may round its inputs to bfloat16
        module.training = isinstance(module, bnb.nn.Linear4bit)
    with torch.no_grad():
        expected = model(TOKENS).logits
    folded = logits_after_convert(tmp_path / "base", tmp_path / "a", "--lora", tmp_path / "adapter")
    assert relative_error(folded, expected) < 1e-5
    assert relative_error(logits_after_convert(tmp_path / "base", tmp_path / "b"), expected) > 0.1
