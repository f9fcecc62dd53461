"""Tiny random transformers models of any type, and a check that a quantized one loads rightly."""

import warnings

import torch
import transformers

import float_array as fa

SIZES = {
    "hidden_size d_model n_embd embed_dim out_hidden_size": 128,
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff "
    "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp shared_intermediate_size "
    "dense_intermediate_size ffn_hidden_size expert_ffn_hidden_size": 256,
    "num_attention_heads num_key_value_heads n_head num_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_key_heads linear_num_value_heads index_n_heads": 4,
    "head_dim d_kv v_head_dim qk_nope_head_dim qk_rope_head_dim kv_lora_rank q_lora_rank": 32,
    "num_experts n_routed_experts num_local_experts moe_num_experts num_experts_per_tok": 2,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers": 4,
    "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id": 1,
    "vocab_size vocab_size_per_layer_input": 160,
}
SIZES = {key: size for keys, size in SIZES.items() for key in keys.split()}
MAX_PARAMETERS = 30_000_000


def shrunk(config):
    """Return the entries of a config with small sizes, and with per-layer lists to match."""
    entries = {}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            entries[key] = type(value)(**shrunk(value))
        elif key in SIZES and (type(value) is int or (value is None and "head" in key)):
            entries[key] = SIZES[key]
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", 0):
            entries[key] = value[:4] if "layer_types" in key else value
    return entries


def tiny_model(model_type, class_name):
    config = transformers.AutoConfig.for_model(model_type)
    config, kind = type(config)(**shrunk(config)), getattr(transformers, class_name)
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"The model still has {count} parameters.")
    torch.manual_seed(0)
    return kind(config).to(torch.bfloat16)


def load_decompressed(kind, folder):
    """Load a quantized folder as a user would, and decompress it as the first call would."""
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), {key: sorted(x)[:3] for key, x in info.items()}
    model.hf_quantizer.compressor.decompress_model(model)
    return model


def check_loads(kind, folder, scheme, **options):
    """Quantize `folder`/plain. transformers must get the values that dequantizing it gives."""
    with warnings.catch_warnings(action="ignore"):
        quantized = fa.quantize(fa.load(folder / "plain"), scheme, group_size=32, **options)
    fa.save(quantized, folder / "quantized")
    fa.save(fa.dequantize(fa.load(folder / "quantized")), folder / "expected")
    actual = load_decompressed(kind, folder / "quantized").state_dict()
    for name, expected in kind.from_pretrained(folder / "expected").state_dict().items():
        assert torch.equal(actual[name].to(expected.dtype), expected), name
    return quantized
