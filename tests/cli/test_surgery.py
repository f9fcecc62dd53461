"""Models that are changed by the command or through a plain dict, and loaded by transformers."""

import json
import os
import re
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from tests.models.adapters import PICTURES, WIDER, logits, train
from tests.support import model_folder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The model has no head")]

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DEEP = WIDER | {"num_hidden_layers": 4, "num_key_value_heads": 2}
SLIDING = {"use_sliding_window": True, "sliding_window": 2}
SLIDING["layer_types"] = [f"{x}_attention" for x in ("full", "sliding", "sliding", "full")]
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
EXPERTS |= {"first_k_dense_replace": 2, "moe_intermediate_size": 8, "q_lora_rank": 4}
EXPERTS |= {"kv_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
LLAVA = {
    "text_config": DEEP | {"model_type": "llama"},
    "vision_config": PICTURES | {"model_type": "clip_vision_model", "num_hidden_layers": 3},
    "image_token_index": 39,
}


def build(name, **options):
    import torch
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**json.loads(json.dumps(options))))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 5
    model.save_pretrained("base")
    return model


def loaded(folder, auto=None):
    """In the class that its config names, and with just that class's tensors."""
    import transformers

    cls = getattr(transformers, auto or fa.load(folder).config["architectures"][0])
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def dropping(stack, number):
    def change(weights):
        def moved(name):
            def down(match):
                return f"{match[1]}{int(match[2]) - (int(match[2]) > number)}."

            return re.sub(rf"^(.*{stack}\.)(\d+)\.", down, name)

        return {moved(n): x for n, x in weights.items() if f"{stack}.{number}." not in n}

    return change


def resized(size):
    def change(weights):
        ends = [name for name in (EMBED, HEAD) if name in weights]
        return weights | {name: np.resize(weights[name].data(), (size, 16)) for name in ends}

    return change


def llama(**options):
    return lambda: build("LlamaForCausalLM", **DEEP, **options)


def with_adapter(kind, **options):
    return lambda: train(Path(), kind, **options)


def in_fp8():
    llama()()
    weights = fa.load("base")
    for name in weights.select("*_proj.weight"):
        codes = (weights[name].data() * 64).astype(ml_dtypes.float8_e4m3fn)
        weights |= {name: codes, f"{name}_scale_inv": np.float32([[1 / 64]])}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    fa.save(weights, "base", config={"quantization_config": settings})


Q = {"target_modules": ["q_proj"]}

# How the base is made, the command's options, the change of a dict, and what the config then says.
SURGERIES = {
    "the last layers dropped": (
        llama(),
        "--exclude 'model.layers.{2..3}.*'",
        lambda w: dropping("layers", 2)(dropping("layers", 3)(w)),
        lambda config: config.num_hidden_layers == 2,
    ),
    "a sliding layer dropped": (
        lambda: build("Qwen2ForCausalLM", **DEEP, **SLIDING),
        "--exclude '*.layers.1.*'",
        dropping("layers", 1),
        lambda config: [kind[0] for kind in config.layer_types] == [*"fsf"],
    ),
    "a dense layer of a mixture dropped": (
        lambda: build("DeepseekV3ForCausalLM", **DEEP, **EXPERTS),
        "--exclude '*.layers.0.*'",
        dropping("layers", 0),
        lambda config: (config.num_hidden_layers, config.first_k_dense_replace) == (3, 1),
    ),
    "a layer of gpt2 dropped": (
        lambda: build("GPT2LMHeadModel", vocab_size=40, n_embd=16, n_layer=3, n_head=2),
        "--select '*.h.[02].*' --select '*.w?e.*' --select '*.ln_f.*'",
        dropping("h", 1),
        lambda config: config.n_layer == 2,
    ),
    "a layer of a decoder dropped": (
        lambda: build("T5ForConditionalGeneration", vocab_size=40, d_model=16, d_ff=8, d_kv=2),
        "--exclude 'decoder.block.2.*'",
        dropping("decoder.block", 2),
        lambda config: (config.num_layers, config.num_decoder_layers) == (6, 5),
    ),
    "a layer of a vision tower dropped": (
        lambda: build("LlavaForConditionalGeneration", **LLAVA),
        "--exclude '*encoder.layers.2.*'",
        dropping("encoder.layers", 2),
        lambda c: (c.vision_config.num_hidden_layers, c.text_config.num_hidden_layers) == (2, 4),
    ),
    "a grown vocabulary": (
        with_adapter("llama", tokens=44, **Q),
        "--lora adapter",
        resized(44),
        lambda config: config.vocab_size == 44,
    ),
    "a shrunk and tied vocabulary": (
        with_adapter("tied", tokens=32, **Q),
        "--lora adapter",
        resized(32),
        lambda config: config.vocab_size == 32 and config.tie_word_embeddings,
    ),
    "untied": (
        with_adapter("tied", target_modules=["lm_head"]),
        "--lora adapter",
        lambda w: w | {HEAD: w[EMBED] * 2},
        lambda config: not config.tie_word_embeddings,
    ),
    "tied": (
        llama(),
        "--exclude lm_head.weight",
        lambda w: {name: x for name, x in w.items() if name != HEAD},
        lambda config: config.tie_word_embeddings,
    ),
    "dequantized": (
        in_fp8,
        "--dtype float32",
        lambda w: fa.to_torch(dict(fa.dequantize(w, "float32"))),
        lambda config: not hasattr(config, "quantization_config"),
    ),
    "cast": (
        llama(),
        "--dtype bfloat16",
        lambda w: {name: x.astype("bfloat16") for name, x in w.items()},
        lambda config: str(config.dtype) == "torch.bfloat16",
    ),
}


@pytest.mark.parametrize("surgery", SURGERIES)
def test_transformers_loads_the_result_of_the_command_and_of_a_dict(surgery, run):
    make, options, change, holds = SURGERIES[surgery]
    make()
    assert main(["convert", "base", "by-command", *shlex.split(options)]) == 0
    fa.save(change(dict(fa.load("base"))), "by-dict", side_files_from="base")
    for folder in ("by-command", "by-dict"):
        assert holds(loaded(folder).config)
    if "--lora" not in options:
        assert fa.digest(fa.load("by-command")) == fa.digest(fa.load("by-dict"))
        assert fa.load("by-command").config == fa.load("by-dict").config


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("DeepseekV3ForCausalLM", DEEP | EXPERTS, "bfloat16"),
        ("T5ForConditionalGeneration", {"vocab_size": 40, "d_model": 8, "d_ff": 8}, "float16"),
        ("T5ForConditionalGeneration", {"vocab_size": 40, "d_model": 8, "d_ff": 8}, "bfloat16"),
    ],
)
def test_a_cast_gives_the_tensors_that_transformers_makes_of_the_original(
    name, options, dtype, run
):
    expected = type(build(name, **options)).from_pretrained("base", dtype=dtype).state_dict()
    keeps = any(x.element_size() == 4 for x in expected.values())
    for line in ("convert base", "merge base base -o"):
        assert ("Kept in float32" in run(f"{line} out --force --dtype {dtype}").err) == keeps
        assert fa.digest(loaded("out").state_dict()) == fa.digest(expected)
        assert "Kept" not in run(f"{line} all --force --dtype {dtype} --cast-all").err
        assert {x.dtype.name for x in fa.load("all").values()} == {dtype}


TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    None: "AutoModelForImageClassification",
}
ENCODER = WIDER | {"hidden_dim": 24}


@pytest.mark.parametrize(
    ("name", "options", "task", "module"),
    [
        ("LlamaForCausalLM", WIDER | {"pad_token_id": 0}, "SEQ_CLS", "q_proj"),
        ("GPT2Model", WIDER | {"pad_token_id": 0}, "SEQ_CLS", "c_attn"),
        ("BertForPreTraining", ENCODER, "SEQ_CLS", "query"),
        ("BertForPreTraining", ENCODER, "TOKEN_CLS", "query"),
        ("BertForMaskedLM", ENCODER, "SEQ_CLS", "query"),
        ("RobertaModel", ENCODER, "SEQ_CLS", "query"),
        ("DistilBertForMaskedLM", ENCODER, "SEQ_CLS", "q_lin"),
        ("ViTForImageClassification", PICTURES | {"num_labels": 7}, None, "q_proj"),
    ],
)
def test_a_classifier_gets_the_head_that_its_base_lacks(name, options, task, module, run):
    import peft
    import transformers

    build(name, **options)
    auto = getattr(transformers, TASKS[task])
    model = auto.from_pretrained("base", num_labels=3, ignore_mismatched_sizes=True)
    saved = {"ViTForImageClassification": ["classifier"], "BertForMaskedLM": ["pooler"]}.get(name)
    options = {"target_modules": [module], "init_lora_weights": False, "modules_to_save": saved}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **options))
    model.save_pretrained("adapter")
    assert run("convert base out --lora adapter").status == 0
    np.testing.assert_allclose(logits(loaded("out")), logits(model), atol=1e-4)
    assert type(loaded("out", TASKS[task])) is type(loaded("out"))
    fa.save(dict(fa.load("out")), "by-dict", side_files_from="base")
    if "LM" in name or task is None:
        np.testing.assert_allclose(logits(loaded("by-dict", TASKS[task])), logits(model), atol=1e-4)


def test_a_trainers_checkpoint_with_a_new_stop_token_generates_as_it_was_trained_to(run):
    import peft
    import torch
    import transformers

    base = str(model_folder("HuggingFaceTB/SmolLM2-135M"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<|done|>", "pad_token": "<empty_output>"})
    stop, prompt = tokenizer.eos_token_id, tokenizer("Is it late?", return_tensors="pt")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"target_modules": ["down_proj"], "layers_to_transform": [28, 29]}
    options |= {"task_type": "CAUSAL_LM", "trainable_token_indices": [stop]}
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    tokens = tokenizer("Is it late? Yes, very<|done|>").input_ids
    steps = {"max_steps": 8, "save_steps": 8, "learning_rate": 0.02, "save_only_model": True}
    transformers.Trainer(
        model,
        transformers.TrainingArguments("run", **steps, report_to=[], use_cpu=True),
        train_dataset=[{"input_ids": tokens, "labels": tokens}],
        processing_class=tokenizer,
    ).train()
    trained = model.eval().generate(**prompt, max_new_tokens=12, do_sample=False).tolist()
    assert trained[0][-1] == stop and len(trained[0]) < prompt.input_ids.numel() + 12

    assert run(f"convert {base} out --lora run/checkpoint-8 --dtype float32").status == 0
    generated = loaded("out").generate(**prompt, max_new_tokens=12, do_sample=False)
    assert generated.tolist() == trained
    assert transformers.AutoTokenizer.from_pretrained("out").eos_token_id == stop
    assert fa.load("out").config["eos_token_id"] == stop
    assert "trainer_state.json" not in os.listdir("out")
    for path in [*Path().rglob("*.safetensors")]:
        path.unlink()  # they are large
