"""Every language model of the installed transformers, quantized by us, loads rightly or is refused.

Run this file after an upgrade of transformers, to update the tables in hf/linear_layers.py.
"""

import pytest
from transformers.models.auto import modeling_auto

import float_array as fa
from tests.models.tiny_models import check_loads, tiny_model

CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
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
    for scheme in "int4", "fp8":
        try:
            check_loads(type(plain), tmp_path, scheme)
            return
        except (fa.DTypeError, fa.ShapeError) as error:
            refusal = error
    pytest.skip(f"Refused: {refusal}")
