"""Small random models for the makers' tools to quantize, and checks of our copies of them."""

import torch
import transformers

import float_array as fa
from float_array.cli.main import main

TOKENS = torch.randint(0, 256, (2, 24), generator=torch.Generator().manual_seed(0))


def tiny_llama(folder, dtype=torch.float16):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.05,
    )
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder)
    return str(folder)


def tiny_gpt2(folder, dtype=torch.float16):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).to(dtype).save_pretrained(folder)
    return str(folder)


def logits_after_convert(source, out, *options):
    """Run `float-array convert`, and return the logits of the result in transformers."""
    assert main(["convert", str(source), str(out), "--dtype", "float32", *map(str, options)]) == 0
    model, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()) and not hasattr(model.config, "quantization_config")
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def dequantized(tensors, config=None, dtype="float32"):
    """Return our weight for one layer's state dict, as a torch tensor."""
    layer = {f"q.{name}": x.contiguous() for name, x in tensors.items()}
    weights = fa.dequantize(layer, dtype, config=config)
    assert set(weights) - {"q.bias"} == {"q.weight"}
    return fa.to_torch(weights["q.weight"])


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())
