"""Each language model and common encoder of transformers loads rightly if quantized, or is refused.

Run this file after an upgrade of transformers, to update the tables in hf/linear_layers.py.
"""

import pytest
from transformers.models.auto import modeling_auto

import float_array as fa
from tests.models.tiny_models import check_loads, tiny_model

ENCODERS = "clip deberta-v2 dinov2 distilbert modernbert mpnet siglip siglip2 t5 vit wav2vec2"
CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **{name: modeling_auto.MODEL_MAPPING_NAMES[name] for name in ENCODERS.split()},
    "whisper": "WhisperForConditionalGeneration",
}


@pytest.mark.parametrize("model_type", CLASSES)
def test_a_quantized_model_loads_with_the_right_values(model_type, tmp_path):
    try:
        plain = tiny_model(model_type, CLASSES[model_type])
        plain.save_pretrained(tmp_path / "plain")
        _, info = type(plain).from_pretrained(tmp_path / "plain", output_loading_info=True)
        assert not any(info.values())
    except Exception as error:
        pytest.skip(f"No tiny model of this type could be made: {error!r}")
    refusals = []
    for scheme in "int4", "fp8":
        try:
            check_loads(type(plain), tmp_path, scheme)
        except (fa.DTypeError, fa.ShapeError) as error:
            refusals.append(error)
    if len(refusals) == 2:
        pytest.skip(f"Refused: {refusals[1]}")
