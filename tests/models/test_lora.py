import json
import multiprocessing
import pickle
import re
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from float_array.models.lora.peft import _KNOWN_OPTIONS, _UNSUPPORTED_OPTIONS, _ModulePatterns
from float_array.workers.lazy_pickle import LazyPickle
from tests.models.adapters import by_hand, logits, reloaded, train, update
from tests.models.libraries import skip_without_torch
from tests.platforms import optional
from tests.support import ROOT, model_folder, random_view, run_python, same_bits, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:The adapter has resized")

ENDS = ["embed_tokens", "lm_head"]
Q = {"target_modules": ["q_proj"]}
TOKENS = "trainable_token_indices"
BASE = {"q.weight": np.arange(12, dtype=np.float32).reshape(3, 4), "norm.weight": np.ones(3)}

# The model, the adapter's options, and whether the result is untied.
KINDS = {
    "linear": ("llama", {"target_modules": "all-linear"}, False),
    "rslora": ("llama", Q | {"use_rslora": True}, False),
    "dora": ("llama", {"target_modules": ["q_proj", "up_proj", *ENDS], "use_dora": True}, False),
    "patterns": (
        "llama",
        {
            "target_modules": "all-linear",
            "rank_pattern": {"proj": 7, "self_attn.[qk]_proj": 2, "q_proj": 3},
            "alpha_pattern": {r"^model\.layers\.0\.mlp\..*": 1.5},
        },
        False,
    ),
    "all biases": ("biased", Q | {"bias": "all"}, False),
    "own biases": ("biased", Q | {"bias": "lora_only", "use_dora": True}, False),
    "bias of B": ("biased", Q | {"lora_bias": True}, False),
    "saved norms": ("tied", Q | {"modules_to_save": ["norm", "mlp"]}, False),
    "saved classifier": ("classifier", {"task_type": "SEQ_CLS"}, False),
    "conv1d": ("gpt2", {"target_modules": "all-linear", "use_dora": True}, False),
    "square conv1d and head": ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}, True),
    "linear named like conv1d": ("bigcode", {"target_modules": ["attn.c_proj"]}, False),
    "convolution": ("resnet", {"target_modules": ["convolution"]}, False),
    "dora convolution": ("resnet", {"target_modules": ["convolution"], "use_dora": True}, False),
    "tied embedding": ("tied", {"target_modules": ENDS[:1]}, True),
    "tied head": ("tied", {"target_modules": ENDS[1:]}, True),
    "tied adapters": ("tied", {"target_modules": ENDS, "ensure_weight_tying": True}, True),
    "saved embedding": ("tied", Q | {"modules_to_save": ENDS[:1]}, True),
    "saved head": ("tied", Q | {"modules_to_save": ENDS[1:]}, True),
    "saved ends": ("tied", Q | {"modules_to_save": ENDS}, True),
    "saved tie": ("tied", Q | {"modules_to_save": ENDS, "ensure_weight_tying": True}, False),
    "resized": ("llama", Q | {"tokens": 44}, False),
    "resized tie": ("tied", Q | {"tokens": 44}, False),
    "shrunk tie": ("tied", Q | {"tokens": 32}, False),
    "resized and saved": ("tied", Q | {"tokens": 44, "modules_to_save": ENDS[:1]}, True),
    "resized and adapted": ("tied", {"tokens": 44, "target_modules": ENDS[:1]}, True),
    "resized gpt2": ("gpt2", {"tokens": 44, "target_modules": ["wte"]}, True),
    "resized bert": ("bert", {"tokens": 44}, False),
    "resized bart": ("bart", Q | {"tokens": 44}, False),
    "resized t5": ("t5", {"tokens": 44}, False),
    "resized llava": ("llava", Q | {"tokens": 44, "modules_to_save": ENDS}, False),
    "bert's embedding": ("bert", {"target_modules": ["word_embeddings"]}, True),
    "bert's head": ("bert", {"target_modules": ["decoder"], "bias": "all"}, True),
    "roberta's embedding": ("roberta", {"target_modules": ["word_embeddings"]}, True),
    "distilbert's embedding": ("distilbert", {"target_modules": ["word_embeddings"]}, True),
    "tokens": ("llama", Q | {TOKENS: [9, 3, 4, 39]}, False),
    "tied tokens": ("tied", Q | {TOKENS: [5, 3]}, False),
    "new tokens": ("llama", Q | {TOKENS: [41, 5], "tokens": 44}, False),
    "new tied tokens": ("tied", Q | {TOKENS: [41, 5], "tokens": 44}, False),
    "tokens of both ends": ("tied", Q | {TOKENS: {"embed_tokens": [4], "lm_head": [4]}}, False),
    "tokens of each end": ("tied", Q | {TOKENS: {"embed_tokens": [4], "lm_head": [7]}}, True),
    "tokens of a tied head": ("tied", Q | {TOKENS: {"lm_head": [7]}}, True),
    "tokens and an adapted head": ("tied", {TOKENS: [4], "target_modules": ENDS[1:]}, True),
    "bert's tokens": ("bert", {TOKENS: [4]}, False),
    "t5's tokens": ("t5", {TOKENS: [4]}, False),
    "renamed on loading": ("vit", {"target_modules": "all-linear"}, False),
    "moved on loading": ("llava", {"target_modules": ["q_proj", "linear_1", "lm_head"]}, False),
}


def merge_and_save(folder, base="base"):
    merged = fa.apply_lora(fa.load(folder / base), folder / "adapter")
    fa.save(merged, folder / "out", side_files_from=folder / "base")
    return folder / "out"


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("case", KINDS)
def test_transformers_loads_the_result_with_the_logits_of_the_unmerged_model(case, tmp_path):
    kind, options, untied = KINDS[case]
    expected = logits(train(tmp_path, kind, **options))
    close(logits(reloaded(kind, merge_and_save(tmp_path))), expected)
    plain = logits(reloaded(kind, tmp_path / "base"))
    assert plain.shape != expected.shape or np.abs(plain - expected).max() > 1e-2
    before, after = (
        json.loads((tmp_path / x / "config.json").read_text()) for x in ("base", "out")
    )
    assert (before.get("tie_word_embeddings") != after.get("tie_word_embeddings")) == untied
    assert untied or list(fa.load(tmp_path / "out")) == list(fa.load(tmp_path / "base"))


@pytest.mark.slow
@pytest.mark.parametrize("as_file", [False, True], ids=["one tensor", "two copies"])
def test_a_tie_that_has_both_its_names_is_resized_and_untied(as_file, tmp_path):
    expected = logits(train(tmp_path, "tied", tokens=44, target_modules=ENDS[:1]))
    base = fa.load(tmp_path / "base")
    base["lm_head.weight"] = base["model.embed_tokens.weight"]
    if as_file:
        fa.save(base, tmp_path / "base")
        base = fa.load(tmp_path / "base")
    merged = pickle.loads(pickle.dumps(fa.apply_lora(base, fa.load(tmp_path / "adapter"))))
    fa.save(merged.select("*").rename(str), tmp_path / "base")  # over its old config
    close(logits(reloaded("tied", tmp_path / "base")), expected)


@pytest.mark.slow
def test_the_example_merges_into_the_published_gpt2_with_no_torch_in_little_memory(tmp_path):
    skip_without_torch()
    peft = optional("peft")
    torch = optional("torch")
    base = model_folder(
        "openai-community/gpt2"
    )  # it has no prefix, no head, and no tie in its config
    options = peft.LoraConfig(target_modules=["c_proj", "lm_head"], init_lora_weights=False)
    torch.manual_seed(0)
    with pytest.warns(UserWarning):
        model = peft.get_peft_model(reloaded("gpt2", base), options)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    code = f"""
        import runpy
        runpy.run_path({str(ROOT / "examples" / "lora.py")!r}, run_name="__main__")
        assert "torch" not in sys.modules
        print(peak_mib())
    """
    done = run_python(code, base, tmp_path / "adapter", tmp_path / "out")
    assert float(done.stdout.split()[-1]) < 140  # the head alone is 147
    close(logits(reloaded("gpt2", tmp_path / "out")), logits(model))
    (tmp_path / "out" / "model.safetensors").unlink()


@pytest.mark.slow
def test_the_attention_of_torch_itself_is_merged_as_peft_merges_it(tmp_path):
    peft = optional("peft")
    torch = optional("torch")
    model = torch.nn.TransformerEncoderLayer(8, 2, 12)
    base = fa.WeightMap(model.state_dict()).snapshot()
    options = peft.LoraConfig(target_modules=["self_attn"], init_lora_weights=False)
    model = peft.get_peft_model(model, options)
    model.save_pretrained(tmp_path, safe_serialization=False)
    merged = fa.apply_lora(base, tmp_path)
    assert fa.compare(merged, model.merge_and_unload().state_dict(), atol=1e-6).ok
    assert len(fa.compare(merged, base).different) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("llama", Q | {"init_lora_weights": "pissa"}, '"pissa".*rewritten'),
        ("llama", Q | {"init_lora_weights": "olora"}, '"olora".*rewritten'),
        ("llama", {"target_modules": ENDS[:1], "tokens": 44}, '44 tokens.*40.*"lm_head.weight"'),
        ("t5", {"target_modules": ["lm_head"]}, "cannot be saved with them untied"),
        ("bart", {"target_modules": ["embed_tokens"]}, "cannot be saved with them untied"),
    ],
)
def test_what_peft_saves_and_cannot_be_merged_is_refused(kind, options, cause, tmp_path):
    train(tmp_path, kind, **options)
    with pytest.raises(fa.FloatArrayError, match=cause):
        fa.apply_lora(fa.load(tmp_path / "base"), tmp_path / "adapter")


KEY = "base_model.model.q.lora_"
ONES = np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        ({}, {"peft_type": "IA3"}, '"IA3"'),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({}, {"alora_invocation_tokens": [1]}, "after certain tokens"),
        ({}, {"use_qalora": True}, '"use_qalora" is set'),
        ({KEY + "novelty": ONES}, {"use_novelty": True}, '"q.lora_novelty"'),
        ({}, {"r": 3}, 'rank 2 for "q".*rank "3"'),
        ({}, {"lora_alpha": "4"}, "alpha"),
        ({}, {"rank_pattern": {"(": 1}}, "rank_pattern"),
        ({}, {"use_dora": True}, "lacks.*magnitude"),
        ({KEY + "magnitude_vector": ONES[:, 0]}, {}, "has.*magnitude"),
        ({KEY + "B.weight": None}, {}, 'lacks "q.lora_B.weight"'),
        ({KEY + "A.weight": None, KEY + "B.weight": None}, {}, "no factors"),
        ({KEY + "B.weight": ONES[:2]}, {}, r"\(2, 2\).*\(3, 4\)"),
        ({KEY + "B.weight": ONES.astype("int8")}, {}, "int8"),
        ({KEY + "B.bias": ONES[:, 0]}, {"lora_bias": True}, '"q.bias", which the base does not'),
        ({KEY + "E": ONES}, {}, '"q.lora_E", which the base does not'),
        ({"base_model.model.norm.weight": np.ones(4)}, {}, r"\(4,\), and the base in \(3,\)"),
        ({"base_model.model.extra.weight": ONES}, {"modules_to_save": ["extra"]}, "extra.weight"),
        ({KEY[:-5] + "token_adapter.trainable_tokens_delta": ONES}, {}, "trainable_token_indices"),
    ],
)
def test_an_adapter_that_is_not_fully_understood_is_refused(tensors, options, cause):
    adapter, config = by_hand(BASE)
    adapter = {name: x for name, x in (adapter | tensors).items() if x is not None}
    with pytest.raises(fa.FloatArrayError, match=cause):
        fa.apply_lora(BASE, adapter, config=config | options)


def test_a_map_needs_its_config_and_unused_options_do_no_harm():
    adapter, config = by_hand(BASE, novelty=None, use_novelty=False, qalora_group_size=16)
    with pytest.raises(fa.FormatError, match=r"adapter_config\.json.*config="):
        fa.apply_lora(BASE, adapter)
    merged = fa.apply_lora(BASE, adapter, config=config, scale=-0.5)
    close(merged["q.weight"].data(), BASE["q.weight"] - update(adapter, "q") / 2)
    same_bits(merged["norm.weight"], BASE["norm.weight"])


def test_the_adapter_is_found_beside_a_whole_model_and_by_its_file(tmp_path):
    adapter, config = by_hand(BASE, folder=tmp_path / "both")
    fa.save(BASE, tmp_path / "both" / "model.safetensors")
    for path in (tmp_path / "both", tmp_path / "both" / "adapter_model.safetensors"):
        same_weights(fa.apply_lora(BASE, path), fa.apply_lora(BASE, adapter, config=config))


def test_either_side_may_lack_the_prefix_but_it_is_never_guessed():
    def under(*prefixes):
        return {f"{prefix}q.weight": BASE["q.weight"] for prefix in prefixes}

    for ours, theirs in ("", "model."), ("model.", ""):
        adapter, config = by_hand(under(theirs))
        merged = fa.apply_lora(under(ours), adapter, config=config)
        close(merged[f"{ours}q.weight"].data(), BASE["q.weight"] + update(adapter, f"{theirs}q"))
    for base, trained in [
        (under("encoder.", "decoder."), under("")),
        (under(""), under("encoder.", "decoder.")),
        (under("roberta."), under("bert.")),
        (under(""), under("", "model.")),
    ]:
        adapter, config = by_hand(trained)
        with pytest.raises(fa.ShapeError, match=r"q\.weight"):
            fa.apply_lora(base, adapter, config=config)


def test_a_tie_is_found_by_the_config_whatever_its_one_name_is(tmp_path):
    config = {"vocab_size": 3, "tie_word_embeddings": True, "architectures": ["NewForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def merged_model(name):
        base = {f"{name}.weight": BASE["q.weight"]}
        fa.save(base, tmp_path)
        adapter, options = by_hand(base)
        return fa.apply_lora(fa.load(tmp_path), adapter, config=options)

    same_bits(merged_model("text_embed")["lm_head.weight"], BASE["q.weight"])
    with pytest.raises(fa.FormatError, match="untied"):
        merged_model("lm_head")


def test_a_resized_vocabulary_warns_about_the_tokenizer():
    adapter, config = by_hand(BASE)
    adapter["base_model.model.wte.weight"] = np.ones((5, 2))
    with pytest.warns(UserWarning, match="to 5 tokens.*tokenizer"):
        fa.apply_lora(BASE | {"wte.weight": ONES}, adapter, config=config)


def test_a_square_layer_that_may_be_transposed_is_refused_without_a_model_type():
    base = {"attn.c_proj.weight": np.ones((3, 3), np.float32)}
    adapter, config = by_hand(base)
    with pytest.raises(fa.ShapeError, match="Linear or a Conv1D"):
        fa.apply_lora(base, adapter, config=config)
    merged = fa.apply_lora(base, adapter, config=config | {"fan_in_fan_out": True})
    close(merged["attn.c_proj.weight"].data(), 1 + update(adapter, "attn.c_proj").T)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("shape", [(70, 4200), (4200, 70)])
def test_the_values_are_numpys_and_the_same_in_any_view(shape, flipped, dora):
    rng = np.random.default_rng(1)
    weight = rng.standard_normal(shape, np.float32)
    adapter, config = by_hand({"q.weight": weight}, 24, use_dora=dora)
    expected = weight + update(adapter, "q")
    if dora:
        expected *= (adapter[KEY + "magnitude_vector"] / np.linalg.norm(expected, axis=1))[:, None]
    base = {"q.weight": weight.T if flipped else weight}
    merged = fa.apply_lora(base, adapter, config=config)["q.weight"]
    values = merged.data()
    close(values, expected.T if flipped else expected)
    for view in [random_view(rng, merged.shape) for _ in range(10)]:
        same_bits(view(merged), view(values))


def test_it_reads_nothing_and_takes_a_snapshot():
    weight = BASE["q.weight"].copy()
    adapter, config = by_hand(BASE, use_dora=True)
    unread = fa.from_chunks(lambda region: pytest.fail("it was read"), (3, 4), ml_dtypes.bfloat16)
    assert fa.apply_lora({"q.weight": unread}, adapter, config=config).nbytes == 24
    expected = fa.apply_lora(BASE, adapter, config=config)["q.weight"].data()
    merged = fa.apply_lora({"q.weight": weight}, adapter, config=config)
    weight[:] = adapter[KEY + "A.weight"][:] = 0
    same_bits(merged["q.weight"], expected)


def test_a_sum_that_its_dtype_cannot_hold_is_an_error():
    adapter, config = by_hand(BASE)
    merged = fa.apply_lora(fa.cast(BASE, "float16"), adapter, config=config, scale=1e6)
    with pytest.raises(OverflowError, match=r"q\.weight"):
        merged.data()


def test_replacing_what_an_earlier_adapter_changed_is_named():
    adapter, config = by_hand(BASE)
    once = fa.apply_lora(BASE, adapter, config=config)
    adapter["base_model.model.q.base_layer.weight"] = BASE["q.weight"]
    with pytest.warns(UserWarning, match=r'replaces "q\.weight"'):
        fa.apply_lora(once, adapter, config=config)


@pytest.mark.slow
def test_a_merge_into_a_quantized_base_is_pickled_lazily(tmp_path):
    codes = np.random.default_rng(0).standard_normal((512, 600)).astype(ml_dtypes.float8_e4m3fn)
    fa.save({"q.weight": codes, "q.weight_scale_inv": np.full((4, 5), 2, np.float32)}, tmp_path)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"dtype": "float32", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    adapter, options = by_hand({"q.weight": codes}, folder=tmp_path / "adapter", use_dora=True)
    merged = fa.apply_lora(fa.load(tmp_path), tmp_path / "adapter")
    assert len(pickle.dumps(LazyPickle(merged))) < 5000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fa.save(merged, tmp_path / "out", executor=pool)
    plain = {"q.weight": 2 * codes.astype(np.float32)}
    same_weights(fa.load(tmp_path / "out"), fa.apply_lora(plain, adapter, config=options))


@pytest.mark.slow
def test_base_adapter_and_result_may_all_be_stored_in_a_bucket(bucket, tmp_path):
    adapter, _ = by_hand(BASE, folder=tmp_path / "adapter")
    assert main(["convert", str(tmp_path / "adapter"), f"{bucket}/adapter"]) == 0
    fa.save(BASE, f"{bucket}/base")
    assert main(["convert", f"{bucket}/base", f"{bucket}/out", "--lora", f"{bucket}/adapter"]) == 0
    merged_model = fa.load(f"{bucket}/out")
    np.testing.assert_allclose(
        merged_model["q.weight"], BASE["q.weight"] + update(adapter, "q"), 1e-5
    )
    same_weights(fa.apply_lora(BASE, f"{bucket}/adapter"), merged_model)


def test_module_patterns_match_as_pefts_regular_expressions_do():
    rng, words = np.random.default_rng(0), ["a", "b_a", "ab", "0", "a.b"]
    for _ in range(200):
        modules = [".".join(rng.choice(words, rng.integers(1, 4))) for _ in range(12)]
        forms = [
            str,
            re.escape,
            "^{}".format,
            "{}$".format,
            lambda x: x.replace("_", "."),
            ".*{}".format,
        ]
        patterns = {forms[rng.integers(6)](module): i for i, module in enumerate(modules[:6])}
        for module in modules:
            first = (x for p, x in patterns.items() if re.match(rf"(.*\.)?({p})$", module))
            assert _ModulePatterns(patterns).get(module, None) == next(first, None)
    assert not _ModulePatterns({f"h.{i}.q": 1 for i in range(99)})._expressions


def test_an_unknown_option_is_ignored_with_a_warning():
    adapter, config = by_hand(BASE, alpha=64)
    with pytest.warns(UserWarning, match='"alpha".*ignored'):
        merged = fa.apply_lora(BASE, adapter, config=config)
    close(merged["q.weight"].data(), BASE["q.weight"] + update(adapter, "q"))


@pytest.mark.slow
def test_no_option_that_peft_knows_is_reported_as_unknown():
    peft = optional("peft")
    options = peft.LoraConfig().to_dict()
    assert [
        key
        for key in options
        if not _KNOWN_OPTIONS.fullmatch(key) and key not in _UNSUPPORTED_OPTIONS
    ] == []


@pytest.mark.parametrize("tied", [True, None])
def test_a_head_that_is_a_copy_of_the_embedding_follows_it_and_another_does_not(tied):
    old, new = np.zeros((5, 2), np.float32), np.ones((5, 2), np.float32)
    adapter, config = by_hand(BASE)
    adapter["base_model.model.model.embed_tokens.weight"] = new
    for head, expected in [(old.copy(), new), (old + 2, old + 2)]:
        base = fa.WeightMap(BASE | {"model.embed_tokens.weight": old, "lm_head.weight": head})
        base.config = {"vocab_size": 5, "tie_word_embeddings": tied}
        same_bits(fa.apply_lora(base, adapter, config=config)["lm_head.weight"], expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Adapter .* was saved with PEFT")
@pytest.mark.parametrize("version", [None, "0.19.1.dev0", "0.21.2", "0.21.1.dev0@abc", "0.22.0"])
def test_multihead_attention_is_merged_as_peft_loads_an_adapter_of_each_release(version, tmp_path):
    peft = optional("peft")
    torch = optional("torch")
    torch.manual_seed(0)
    base = torch.nn.ModuleDict({"attn": torch.nn.MultiheadAttention(8, 2)})
    options = peft.LoraConfig(r=2, target_modules=["attn"], init_lora_weights=False)
    peft.get_peft_model(deepcopy(base), options).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    del config["peft_version"]
    path.write_text(json.dumps(config | ({"peft_version": version} if version else {})))
    trained, x = peft.PeftModel.from_pretrained(deepcopy(base), tmp_path), torch.randn(3, 8)
    fa.to_torch(fa.apply_lora(base.state_dict(), tmp_path), out=base.state_dict())
    torch.testing.assert_close(base.attn(x, x, x), trained.attn(x, x, x), atol=1e-5, rtol=1e-4)
