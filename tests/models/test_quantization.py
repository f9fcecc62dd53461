import json

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.support import same_bits

FP8 = np.ones((2, 2), ml_dtypes.float8_e4m3fn)
WORDS, BYTES, FLOATS = (np.ones((2, 2), dtype) for dtype in ("int32", "uint8", "float32"))

LAYERS = [
    {"weight": FP8, "weight_scale": FLOATS},
    {"weight": FP8, "weight_scale_inv": FLOATS},
    {"weight": FP8, "scale": BYTES},
    {"weight": FP8, "scale_weight": FLOATS},
    {"weight": BYTES.view("int8"), "weight_scale": FLOATS},
    {"weight_packed": WORDS, "weight_scale": FLOATS},
    {"qweight": WORDS, "qzeros": WORDS, "scales": FLOATS},
    {"weight": BYTES, "weight.absmax": FLOATS},
    {"weight": FLOATS, "weight.quant_state.bitsandbytes__nf4": BYTES},
    {"weight": BYTES.view("int8"), "SCB": FLOATS},
    {"up_blocks": BYTES, "up_scales": BYTES},
    {"weight": WORDS.view("uint32"), "scales": FLOATS, "biases": FLOATS},
    {"W_q": BYTES, "scale": FLOATS},
    {"weight._data": BYTES, "weight._scale": FLOATS},
]


@pytest.mark.parametrize("prefix", ["", "h.0.q."])
@pytest.mark.parametrize("layer", LAYERS, ids="+".join)
def test_codes_that_the_names_show_are_refused_but_can_be_copied(layer, prefix, tmp_path):
    weights = {prefix + name: x for name, x in layer.items()}
    codes = f'quantized.*"{next(iter(weights))}"'
    with pytest.raises(fa.DTypeError, match=codes):
        fa.cast(weights, "bfloat16")
    with pytest.raises(fa.DTypeError, match=codes):
        fa.average([weights, weights])
    fa.save(weights, tmp_path)
    assert fa.digest(fa.load(tmp_path)) == fa.digest(weights)


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"text_config": x}])
@pytest.mark.parametrize("inside", ["", "model.safetensors"])
def test_codes_that_only_the_config_shows_are_refused_through_select_and_rename(
    nest, inside, tmp_path
):
    fa.save({"q.table": WORDS, "q.book": FLOATS}, tmp_path)
    config = nest({"quantization_config": {"quant_method": "novel"}})
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = fa.load(tmp_path / inside)
    with pytest.raises(fa.DTypeError, match=r'"novel".*"Q\.TABLE"'):
        fa.cast(weights.select("*table").rename(str.upper), "float16")
    with pytest.warns(UserWarning, match="none of these tensors holds codes"):
        assert fa.cast(weights.select("*book"), "float16")["q.book"].dtype == np.float16


@pytest.mark.filterwarnings("error")
def test_plain_weights_with_such_names_and_unscaled_float8_are_not_refused():
    weights = {"norm.weight": FLOATS, "norm.scale": FLOATS, "logit": FLOATS, "logit_scale": FLOATS}
    weights |= {"q.weight": FP8, "position_ids": WORDS}
    same_bits(fa.cast(weights, "float32")["q.weight"], FLOATS)
    same_bits(fa.average([weights, weights])["norm.weight"], FLOATS)


@pytest.mark.parametrize("layer", LAYERS, ids="+".join)
def test_scales_are_selected_and_renamed_with_their_codes(layer):
    weights = fa.WeightMap({f"{m}.{name}": x for m in "qk" for name, x in layer.items()})
    weights["q.bias"], codes = FLOATS, next(iter(layer))
    assert list(weights.select(f"q.{codes}")) == [f"q.{name}" for name in layer]
    moved = weights.rename({f"q.{codes}": f"v.{codes}"})
    assert list(moved) == [*(f"{m}.{name}" for m in "vk" for name in layer), "q.bias"]


def test_fused_experts_each_have_their_own_scales_and_a_scale_may_be_renamed_by_itself():
    names = ["e.up", "e.up_scale_inv", "e.up_bias", "e.down", "e.down_scale_inv"]
    weights = fa.WeightMap(zip(names, [FP8, FLOATS, FLOATS, FP8, FLOATS], strict=True))
    assert list(weights.select("e.up")) == names[:2]
    assert list(weights.select("*scale_inv")) == [names[1], names[4]]
    assert list(weights.rename({"e.up": "a", "e.up_scale_inv": "b"}))[:2] == ["a", "b"]
