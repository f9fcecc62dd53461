"""`align` converts between a checkpoint and the state dict of the loaded model."""

import pickle
import re

import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from float_array.hf.families import FAMILIES
from tests.models.families import KINDS, OBLONG, SQUARE_DOWN, SQUARE_GATE_UP, saved_model
from tests.models.libraries import skip_without_torch
from tests.platforms import optional

MIXTRAL, QWEN, QWEN_VL = ({"model_type": x} for x in ("mixtral", "qwen3_moe", "qwen3_vl_moe"))
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    assert fa.digest(actual) == fa.digest(expected)


def experts(count=3, hidden=4, width=3, seed=0):
    """Return the separate and the fused form of one layer's experts."""
    rng = np.random.default_rng(seed)
    gate, up = rng.standard_normal((2, count, width, hidden), np.float32)
    down = rng.standard_normal((count, hidden, width), np.float32)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    separate = {f"mlp.experts.{i}.{n}.weight": x[i] for i in range(count) for n, x in parts.items()}
    return separate, {GATE_UP: np.concatenate([gate, up], 1), DOWN: down}


def transposed(fused):
    return {name: x.swapaxes(1, 2).copy() for name, x in fused.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "width"),
    [(kind, SQUARE_DOWN) for kind in KINDS] + [("mixtral", SQUARE_GATE_UP), ("olmoe", OBLONG)],
)
def test_a_folder_and_its_state_dict_align_in_both_directions(kind, width, tmp_path):
    torch = optional("torch")
    model = saved_model(tmp_path, kind, width)
    stored, state = fa.load(tmp_path), model.state_dict()
    assert_same(fa.align(state, stored), stored)
    assert_same(fa.align(stored, {n: x.to("meta") for n, x in state.items()}), state)
    expected = {name: x.clone() for name, x in state.items()}
    for tensor in state.values():
        tensor.zero_()
    fa.to_torch(fa.align(stored, state), out=state)
    assert all(torch.equal(x, expected[name]) for name, x in model.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_types.split()[0])
def test_the_table_of_families_has_the_conversion_rules_of_transformers(family):
    skip_without_torch()
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from float_array.hf.key_mapping import match_names

    for model_type in family.model_types.split():
        rules = get_checkpoint_conversion_mapping(model_type) or []
        if model_type == "qwen3_vl_moe_text":  # its rules are those of the whole model
            continue
        found = {}
        for rule in rules:
            steps = [
                (type(x).__name__, getattr(x, "dim", None)) for x in getattr(rule, "operations", ())
            ]
            if steps:
                sources = [re.sub(r".*\*\.|\.weight", "", x) for x in rule.source_patterns]
                found[rule.target_patterns[0].rpartition(".")[2]] = sources, steps
        stack = [("MergeModulelist", 0)]
        if family.axes == "either":
            assert [steps for _, steps in found.values()] == [[("Transpose", None)]] * 2
        elif family.projections:
            assert found == {
                "gate_up_proj": ([*family.projections[:2]], [*stack, ("Concatenate", 1)]),
                "down_proj": ([*family.projections[2:]], stack),
            }
        else:
            assert not found
        renames = [rule for rule in rules if not hasattr(rule, "operations")]
        for rule in renames:  # make up a stored name that the rule applies to
            text = re.sub(r"[\\^]", "", rule.source_patterns[0]).replace("(.+)", "norm.weight")
            text = {".gate.weight": "block_sparse_moe.gate.weight"}.get(text, text).strip(".")
            stored = loaded = text if text.startswith("model.") else f"model.layers.0.{text}"
            stored = loaded = stored + ".x" * stored.endswith("_moe")
            for step in renames:
                loaded = step.rename_source_key(loaded)[0]
            assert loaded != stored
            assert match_names([loaded], [stored], family) == ({loaded: stored}, "", False)


@pytest.mark.parametrize("seed", range(8))
def test_experts_are_fused_separated_and_transposed_as_numpy_does_it(seed):
    count, hidden, width = np.random.default_rng(seed).choice([1, 2, 4, 12], 3)
    separate, fused = experts(count, hidden, width, seed)
    shuffled = {name: separate[name] for name in sorted(separate)}
    layouts = [shuffled, fused, *[transposed(fused)] * int(hidden not in (width, 2 * width))]
    for source in layouts:
        for target in layouts:
            specs = {name: fa.Spec(x.shape) for name, x in target.items()}
            aligned = fa.align(source, specs, config=QWEN_VL)
            assert_same(pickle.loads(pickle.dumps(aligned)), target)


@pytest.mark.parametrize("width", [2, 4])
def test_a_square_tensor_that_releases_of_transformers_read_differently_is_refused(width):
    separate, fused = experts(width=width)
    old = transposed(fused)
    assert_same(fa.align(old, old, config=QWEN_VL), old)
    for pair in (old, fused), (fused, old), (old, separate), (separate, old):
        with pytest.raises(fa.ShapeError, match=r"square.*swapaxes"):
            fa.align(*pair, config=QWEN_VL)


def test_the_config_of_another_family_is_named_as_a_cause():
    with pytest.raises(fa.ShapeError, match=r"no place for.*model_type of this model"):
        fa.align(*experts(), config=MIXTRAL)


def test_aligning_neither_reads_nor_waits():
    separate, fused = experts()
    promises = {name: fa.promise(x) for name, x in separate.items()}
    pending = {name: array for name, (array, _) in promises.items()}
    aligned = fa.align(pending, {name: x.shape for name, x in fused.items()}, config=QWEN)
    assert not aligned.done()
    for name, (_, writer) in promises.items():
        with writer as out:
            out[...] = separate[name]
    assert_same(aligned, fused)


def test_an_unknown_family_gets_only_what_names_and_shapes_settle():
    separate, fused = experts()
    down = fa.WeightMap(separate).select("*.down_proj.*")
    for like in fused, transposed(fused):
        assert_same(fa.align(down, like), {DOWN: like[DOWN]})
    assert_same(fa.align(fused, transposed(fused)), transposed(fused))
    for pair in (separate, fused), (fused, separate):
        with pytest.raises(fa.ShapeError, match=r"no place for.*gate_.*model_type"):
            fa.align(*pair, config={"model_type": "novel"})
    separate, fused = experts(width=4)
    for pair in (fa.WeightMap(separate).select("*.down_proj.*"), fused), (fused, transposed(fused)):
        with pytest.raises(fa.ShapeError, match=r"down_proj.*square"):
            fa.align(*pair)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extra.weight": np.ones(2)}, 'no place for "extra.weight"'),
        ({"mlp.experts.1.up_proj.weight": None}, '"mlp.experts.1.up_proj.weight" is missing'),
        ({"mlp.experts.2.down_proj.weight": None}, r"shape \(3, 4, 3\).*\(2, 4, 3\)"),
        ({"mlp.experts.999999999.down_proj.weight": np.ones((4, 3))}, "experts.3.*is missing"),
        ({"mlp.experts.1.up_proj.weight": np.ones((2, 4), np.float32)}, "one shape"),
        ({"mlp.experts.1.up_proj.weight": np.ones((3, 4))}, "one dtype"),
        ({"mlp.experts.1.up_proj.bias": np.ones(3)}, "no place for.*bias"),
        ({"norm.weight": np.ones(5)}, r"norm.weight.*\(5,\), not \(4,\)"),
    ],
)
def test_a_tensor_that_does_not_fit_is_an_error(change, cause):
    separate, fused = experts()
    weights = {name: x for name, x in (separate | change).items() if x is not None}
    with pytest.raises(fa.FloatArrayError, match=cause):
        fa.align(weights, fused | {"norm.weight": (4,)}, config=QWEN)


def test_arguments_of_the_wrong_type_are_refused():
    for like, config in ([], None), ({"a": {"b": (1,)}}, None), ({}, "mixtral"):
        with pytest.raises(fa.DTypeError, match=r"state_dict|to_dict"):
            fa.align({}, like, config=config)


def test_quantized_experts_are_renamed_with_their_scales_but_never_fused():
    stem = "layers.0.block_sparse_moe.experts.0"
    weights = {f"{stem}.w2.weight": fa.FloatBuffer(np.ones((4, 3)), dtype="float8_e4m3fn")}
    weights[f"{stem}.w2.weight_scale_inv"] = np.ones((1, 1), np.float32)
    renamed = {name.replace("block_sparse_moe", "mlp"): x for name, x in weights.items()}
    assert_same(fa.align(weights, renamed, config=MIXTRAL), renamed)
    with pytest.raises(fa.DTypeError, match=r"w2.weight.*dequantize"):
        fa.align(weights, {f"layers.0.{DOWN}": (1, 4, 3)}, config=MIXTRAL)


def test_a_head_is_filled_or_dropped_only_if_it_is_tied():
    torch = optional("torch")
    embedding = torch.ones(5, 2)
    stored = {"model.embed_tokens.weight": embedding}
    tied, untied = (stored | {"lm_head.weight": x} for x in (embedding.detach(), 2 * embedding))
    assert list(fa.align(stored, tied)) == list(tied)
    assert list(fa.align(stored, untied)) == list(stored)
    assert list(fa.align(stored, untied, config={"tie_word_embeddings": False})) == list(stored)
    assert list(fa.align(stored | {"lm_head.weight": embedding.clone()}, stored)) == list(stored)
    with pytest.raises(fa.ShapeError, match=r'no place for "lm_head\.weight"'):
        fa.align(untied, stored)


def test_a_config_that_names_only_the_family_does_not_tie_the_head():
    stored = fa.WeightMap({"model.embed_tokens.weight": np.ones((5, 2))})
    like = dict.fromkeys([*stored, "lm_head.weight"], (5, 2))
    assert list(fa.align(stored, like, config=MIXTRAL)) == list(stored)
    assert list(fa.align(stored, like, config={"tie_word_embeddings": True})) == list(like)
    for saved, expected in ({"tie_word_embeddings": False}, stored), ({"model_type": "gpt2"}, like):
        stored.config = saved
        assert list(fa.align(stored, like, config=MIXTRAL)) == list(expected)


def test_a_prefix_and_old_buffers_are_removed():
    like = {"model.language_model.norm.weight": np.ones(2), "lm_head.weight": np.ones((3, 2))}
    weights = {f"module._orig_mod.{name}": x for name, x in like.items()}
    assert_same(fa.align(weights | {"module.rotary_emb.inv_freq": np.ones(1)}, like), like)


def test_a_prefix_is_not_inferred_from_one_stray_tensor():
    like = dict.fromkeys(["a.weight", "b.weight", "norm.weight"], np.ones(2))
    weights = dict.fromkeys(["a.weight", "b.weight", "draft.norm.weight"], np.ones(2))
    with pytest.raises(fa.ShapeError, match=r'no place for "draft\.norm\.weight"'):
        fa.align(weights, like)
    assert list(fa.align({"model.a.weight": np.ones(2)}, like)) == ["a.weight"]


def test_a_square_tensor_is_refused_alone_if_its_family_has_both_layouts():
    fused = experts(width=4)[1]
    with pytest.raises(fa.ShapeError, match=r"square.*other fused tensor"):
        fa.align({DOWN: fused[DOWN]}, fused, config=QWEN_VL)


@pytest.mark.filterwarnings("ignore:Names aligned")
def test_diff_and_merge_match_separate_experts_with_fused_experts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    separate, fused = experts()
    tripled = {name: 3 * x for name, x in fused.items()}
    for name, arrays in ("a", separate), ("b", fused), ("c", tripled):
        fa.save(arrays, name, config=QWEN)
    assert main(["diff", "a", "b"]) == main(["diff", "b", "a"]) == 0
    assert "experts of b are converted" in capsys.readouterr().out
    assert main(["diff", "a", "c"]) == 1
    assert main(["merge", "a", "c", "-o", "mean"]) == 0
    assert fa.compare(fa.load("mean"), {name: 2 * x for name, x in separate.items()}, atol=1e-6)


def test_merge_refuses_experts_that_it_cannot_convert_and_diff_reports_them(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    fused = experts(width=4)[1]
    fa.save(fused, "a")
    fa.save(transposed(fused), "b")
    assert main(["merge", "a", "b", "-o", "mean"]) == 2
    assert re.search(r"b cannot be aligned with a.*down_proj.*square", capsys.readouterr().err)
    assert not (tmp_path / "mean").exists()
    assert main(["diff", "a", "b"]) == 1
    assert "experts are not converted" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Names aligned")
def test_a_merge_of_both_layouts_loads_in_transformers_and_fills_a_live_model(tmp_path, capsys):
    model = saved_model(tmp_path / "separate", "mixtral", SQUARE_DOWN, num_local_experts=12)
    state = model.state_dict()
    expected = {name: 2 * x for name, x in state.items()}
    fa.save({n: 3 * x for n, x in state.items()}, tmp_path / "fused", config=model.config.to_dict())
    folders = [str(tmp_path / name) for name in ("separate", "fused")]
    assert main(["diff", *folders]) == 1
    assert "block_sparse_moe.experts.down_proj" not in capsys.readouterr().out  # no such tensor
    channel = fa.Channel(tmp_path / "channel")
    for first, second in folders, folders[::-1]:
        assert main(["merge", first, second, "-o", f"{first}-mean"]) == 0
        loaded = type(model).from_pretrained(f"{first}-mean")
        assert fa.compare(loaded.state_dict(), expected, atol=1e-6)
        channel.publish(fa.load(first)).result()
        live = loaded.state_dict()
        fa.to_torch(fa.align(channel.get()[1], live, config=loaded.config.to_dict()), out=live)
        factor = 1 if first == folders[0] else 3
        assert fa.compare(loaded.state_dict(), {name: factor * x for name, x in state.items()})


@pytest.mark.parametrize(
    "sections", [1, 3, np.array(2), [], np.array([2]), [1, 1, 9], [4, 2], [-2]]
)
@pytest.mark.parametrize("axis", [0, -1])
def test_split_gives_the_parts_that_numpy_gives(sections, axis):
    values = np.arange(72.0).reshape(6, 12)
    parts = fa.split(fa.from_chunks(values.__getitem__, values.shape, "float64"), sections, axis)
    for part, expected in zip(parts, np.split(values, sections, axis), strict=True):
        np.testing.assert_array_equal(part.data(), expected, strict=True)


@pytest.mark.parametrize(
    ("sections", "axis"),
    [(4, 0), (0, 0), (-2, 0), (1.5, 0), ([[1], [1, 2]], 0), ([0.5], 0), (2, 1)],
)
def test_split_refuses_parts_that_do_not_fit(sections, axis):
    with pytest.raises(fa.ShapeError):
        fa.split(np.ones(6), sections, axis)
