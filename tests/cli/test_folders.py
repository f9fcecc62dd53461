"""What convert and merge make of a model folder."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from tests.checkpoints.samples import version
from tests.checkpoints.test_folders import UNET, files_in, fill
from tests.models.libraries import skip_without_torch
from tests.platforms import optional
from tests.support import same_weights

PIPELINE = {
    "model_index.json": {"unet": ["d", "U"], "vae": ["d", "V"], "scheduler": ["d", "S"]},
    "scheduler/scheduler_config.json": {},
    f"unet/{UNET}": 1,
    f"vae/{UNET}": 2,
}


@pytest.mark.parametrize(
    ("source", "options", "written"),
    [
        ("adapter_model.bin", "", "adapter_model.safetensors"),
        ("adapter_model.safetensors", "--max-shard-size 1", "adapter_model.safetensors"),
        ("pytorch_model.fp16.bin", "", "model.fp16.safetensors"),
        ("model.fp16.safetensors", "--dtype float16", "model.fp16.safetensors"),
        ("model.fp16.safetensors", "--dtype float32", "model.safetensors"),
        ("pytorch_lora_weights.safetensors", "", "pytorch_lora_weights.safetensors"),
        ("last.ckpt", "", "model.safetensors"),
    ],
)
def test_the_weights_get_the_name_that_their_library_looks_for(run, source, options, written):
    fill("m", {source: 1})
    assert run(f"convert m out {options}").status == 0
    assert files_in("out") == {written}
    assert run(f"convert m m --force {options}").status == 0
    assert files_in("m") - {"last.ckpt"} == {written}


def test_another_models_files_are_removed_or_named_and_only_with_force(run):
    old = {"pytorch_model.bin": 1, "tokenizer.json": {}, "generation_config.json": {}}
    fill("out", old | {"notes.md": "", "head.safetensors": 1})
    assert run("convert a out").is_error("exists")
    removed, kept = run("convert a out --force").err.splitlines()
    assert files_in("out") == files_in("a") | {"notes.md", "head.safetensors"}
    assert all(name in removed for name in old) and "notes.md" in kept and "head" in kept


def test_the_destinations_own_readme_is_replaced_only_with_force(run):
    fill(".", {"a/README.md": "theirs", "out/README.md": "mine"})
    outcome = run("convert a out")
    assert outcome.status == 0 and "README.md" in outcome.err
    with pytest.warns(UserWarning, match="README.md"):
        fa.save(version(1), "out", side_files_from="a")
    assert "mine" in Path("out/README.md").read_text()
    run("convert a out --force")
    assert "theirs" in Path("out/README.md").read_text()


def test_nothing_of_a_model_shadows_the_pipeline_that_replaces_it_or_the_reverse(run):
    fill("p", PIPELINE)
    run("convert a out")
    assert run("convert p out --force").status == 0 and "model.safetensors" not in files_in("out")
    assert '"unet/"' in run("convert a out --force").err and "model_index.json" not in files_in(
        "out"
    )


def test_a_tokenizer_stays_if_the_source_has_none(run):
    fill("m", {"model.safetensors": 1})
    assert "vocab.txt" in run("convert m a --force").err and "vocab.txt" in files_in("a")


@pytest.mark.parametrize("line", ["convert a out", "convert a out.npz", "merge b a -o out"])
def test_a_second_file_of_weights_is_named(run, line):
    run("convert a b")
    fill("a", {"value_head.safetensors": 1})
    assert "value_head.safetensors" in run(line).err


def test_an_adapters_config_does_not_come_without_its_weights(run):
    fill("a", {"adapter_model.safetensors": 1, "adapter_config.json": {}})
    assert "adapter_config.json" in run("convert a out").err
    assert files_in("out") == {"model.safetensors", "config.json", "vocab.txt"}


def test_a_pipeline_is_written_whole_or_not_at_all(run):
    fill("p", PIPELINE)
    assert run("merge p p -o out --coefficients 1 1").status == 0
    assert files_in("out") == set(PIPELINE)
    doubled = {name: 2 * x for name, x in version(1).items()}
    same_weights(fa.load("out/unet"), doubled)
    fa.save({"w": np.float32([1e9])}, "p/vae")
    for target in ("new/out", "out"):
        assert run(f"convert p {target} --force --dtype float16").is_error("overflows")
    assert not os.path.exists("new") and files_in("out") == set(PIPELINE)
    same_weights(fa.load("out/unet"), doubled)
    assert run("convert p x.safetensors").is_error("pipeline", '"unet"')
    assert run("convert p new --select w").is_error("one part")
    assert run("merge p a -o new").is_error("has weights in", '"vae"')


def test_a_merge_names_what_it_takes_from_the_first_and_refuses_another_vocabulary(run):
    fa.save(dict(fa.load("a")) | {"ids": np.arange(3)[::-1]}, "b", side_files_from="a")
    fill("b", {"config.json": {"torch_dtype": "float16", "rope_theta": 5}})
    fill("a", {"generation_config.json": {"top_k": 1}})
    fill("b", {"generation_config.json": {"top_k": 2}})
    config, integers, files = run("merge a b -o out").err.splitlines()
    assert '"rope_theta".' in config and '"ids"' in integers and '.json" ("top_k")' in files
    Path("b/vocab.txt").write_text("other\nword")
    for new in ("new", "new.safetensors"):
        assert "different vocabularies" in run(f"merge a b -o {new}").err
        assert not os.path.exists(new)


def test_int8_weights_of_bitsandbytes_are_dequantized_with_the_maximum_of_each_row(run):
    fa.save({"q.weight": np.int8([[127, -1], [3, -127]]), "q.SCB": np.float32([254, 63.5])}, "q")
    assert run("convert q out --dtype float32").status == 0
    out = fa.load("out")
    assert list(out) == ["q.weight"]
    np.testing.assert_allclose(out["q.weight"].data(), [[254, -2], [1.5, -63.5]], rtol=1e-6)


def test_weights_that_cannot_be_dequantized_are_only_copied(run):
    layer = {"q.weight": np.ones((2, 2), np.int8), "q.SCB": np.float32([2, 2])}
    fa.save(layer | {"q.weight_format": np.array(2, np.uint8)}, "q")  # a GPU's tiled layout
    for line in ("convert q out --dtype float32", "convert q out --dtype half --select *t"):
        assert run(line).is_error("quantized", '"q.weight"')
    assert run("merge q q -o out").is_error("quantized")
    assert run("convert q scales --dtype half --select *SCB").status == 0
    assert run("convert q out").status == run("diff q out").status == 0


def test_a_file_is_not_converted_without_its_model_but_is_without_a_setting(run):
    torch = optional("torch")
    rest = {"w": torch.ones(2), "loss": torch.nn.MSELoss()}
    for content in {"it": torch.nn.PReLU()}, rest | {"it": torch.nn.Linear(2, 2)}:
        torch.save(content, "m.pt")
        for line in ("convert m.pt out", "merge m.pt m.pt -o out"):
            outcome = run(line)
            assert outcome.status == 2 and "state_dict" in outcome.err and not os.path.exists("out")
    assert run("convert m.pt out --select w").status == 0
    torch.save(rest, "m.pt")
    outcome = run("convert m.pt new")
    assert outcome.status == 0 and '"loss"' in outcome.err


def test_a_corrupt_npz_file_is_not_converted(run):
    np.savez("m.npz", w=np.zeros(1 << 18))
    with open("m.npz", "r+b") as file:
        file.seek(1 << 20)
        file.write(b"x")
    assert run("convert m.npz out").is_error("checksum")


# In the libraries themselves


def gpt2():
    torch = optional("torch")
    transformers = optional("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, n_positions=8, vocab_size=32)
    return transformers.GPT2LMHeadModel(config).eval()


def same_outputs(ours, theirs):
    torch = optional("torch")
    tokens = torch.arange(8)[None]
    assert torch.equal(ours(tokens).logits, theirs(tokens).logits)


@pytest.mark.slow
def test_transformers_loads_a_sharded_variant_and_a_checkpoint_that_the_config_names(run):
    (model := gpt2()).save_pretrained("m", variant="ema", max_shard_size="2KB")
    assert run("merge m m -o out --max-shard-size 1kB").status == 0
    same_outputs(type(model).from_pretrained("out", variant="ema"), model)
    model.save_pretrained("n")
    os.rename("n/model.safetensors", "n/own.safetensors")
    config = json.loads(Path("n/config.json").read_text())
    fill("n", {"config.json": config | {"transformers_weights": "own.safetensors"}})
    assert run("convert n n --force --max-shard-size 1kB").status == 0
    same_outputs(type(model).from_pretrained("n"), model)


@pytest.mark.slow
def test_peft_loads_a_converted_and_a_merged_adapter(run):
    peft = optional("peft")
    options = {"target_modules": ["c_attn"], "init_lora_weights": False, "fan_in_fan_out": True}
    model = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, **options)).eval()
    model.save_pretrained("m", safe_serialization=False)
    assert run("convert m one --max-shard-size 1").status == 0
    assert "LoRA" in run("merge m one -o two").err
    for folder in ("one", "two"):
        same_outputs(peft.PeftModel.from_pretrained(gpt2(), folder), model)


@pytest.mark.slow
def test_diffusers_loads_a_converted_pipeline(run):
    diffusers = optional("diffusers")
    torch = optional("torch")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipeline.save_pretrained("m", safe_serialization=False)
    pipeline.save_pretrained("v", variant="ema")
    for source, variant in ("m", None), ("v", "ema"):
        assert run(f"convert {source} {source}2 --dtype float16 --max-shard-size 9kB").status == 0
        ours = type(pipeline).from_pretrained(f"{source}2", variant=variant).unet.state_dict()
        for name, tensor in unet.state_dict().items():
            assert torch.equal(ours[name].float(), tensor.half().float())


@pytest.mark.slow
def test_sentence_transformers_loads_a_converted_and_a_merged_model_with_its_head(run):
    skip_without_torch()
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "word"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained("bert")
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("bert")
    model = SentenceTransformer(modules=[Transformer("bert"), Pooling(8), Dense(8, 4)])
    model.save("m", create_model_card=False)
    assert run("convert m half --dtype float16 --max-shard-size 50").status == 0
    assert run("merge m half -o mean").status == 0
    assert fa.load("half/2_Dense")["linear.weight"].dtype == np.float16
    for folder in ("half", "mean"):
        ours = SentenceTransformer(folder).encode("a word")
        np.testing.assert_allclose(ours, model.encode("a word"), atol=1e-2)
