"""Releases that keep their quantization settings in a side file, and not in config.json."""

import json

import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from tests.models.schemes import compressed_tensors, fp8, modelopt
from tests.models.schemes.awq import awq
from tests.models.schemes.gptq import gptq
from tests.models.schemes.mlx import affine
from tests.support import same_bits


def mistral_blocks():
    sample = fp8.blocks()
    codes, scales = sample.tensors.values()
    return sample._replace(tensors={"q.weight": codes, "q.qscale_weight": scales})


BLOCKS = {"qformat_weight": "fp8_e4m3", "block_size_out": 4, "block_size_in": 4}
NVFP4 = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}
packed = compressed_tensors.SAMPLES["nvfp4"]
RELEASES = {
    "gptq": (gptq, "quantize_config.json", {"bits": 4, "group_size": 32}),
    "awq": (awq, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    "modelopt": (modelopt.nvfp4, "hf_quant_config.json", {"quantization": NVFP4}),
    "mistral": (mistral_blocks, "params.json", {"dim": 4, "quantization": BLOCKS}),
    "mistral-nvfp4": (packed, "params.json", {"dim": 4, "quantization_config": packed().config}),
}


def json_files(folder):
    return {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    """A model folder, its weights file, its side file, and the weight of its only layer."""
    (make, name, content), folder = RELEASES[request.param], tmp_path / "in"
    file = folder / ("consolidated.safetensors" if name == "params.json" else "model.safetensors")
    fa.save(make().tensors, file)
    if name != "params.json":
        (folder / "config.json").write_text('{"depth": 1}')
    (folder / name).write_text(json.dumps(content))
    return folder, file, folder / name, make().expected


def test_the_model_needs_no_config_argument(release, tmp_path):
    folder, file, _, expected = release
    for model in fa.load(folder), fa.load(file), fa.load(folder) | {"bias": np.ones(2)}:
        same_bits(fa.dequantize(model, "float32")["q.weight"], expected)
    assert main(["convert", str(folder), str(tmp_path / "out"), "--dtype", "float32"]) == 0
    same_bits(fa.load(tmp_path / "out")["q.weight"], expected)
    assert "quant" not in str(json_files(tmp_path / "out"))


def test_a_copy_has_the_very_configs_of_the_original(release, tmp_path):
    folder, _, _, expected = release
    fa.save(fa.load(folder), tmp_path / "a", side_files_from=folder)
    fa.save(fa.load(folder), tmp_path / "b")
    assert main(["convert", str(folder), str(tmp_path / "c")]) == 0
    for copy in "abc":
        assert json_files(tmp_path / copy) == json_files(folder)
        same_bits(fa.dequantize(fa.load(tmp_path / copy), "float32")["q.weight"], expected)


def test_a_corrupt_side_file_stops_only_dequantizing(release):
    folder, _, side_file, _ = release
    side_file.write_text("{")
    with pytest.warns(match=side_file.name):
        model = fa.load(folder)
    assert model.description.read_config() in (None, {"depth": 1})
    with pytest.raises(fa.FormatError, match=side_file.name):
        fa.dequantize(model)


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (modelopt.nvfp4, {"producer": {"name": "modelopt"}, "quantization": NVFP4}),
        (modelopt.nvfp4, {"quantization_config": {"quantization": NVFP4}}),
        (modelopt.nvfp4, {"quant_method": "modelopt_fp4", **NVFP4}),
        (gptq, {"bits": 4, "group_size": 32, "desc_act": False}),
        (awq, {"w_bit": 4, "q_group_size": 32}),
        (mistral_blocks, BLOCKS),
    ],
)
def test_the_config_argument_may_have_a_makers_own_spelling(make, config):
    sample = make()
    same_bits(fa.dequantize(sample.tensors, "float32", config=config)["q.weight"], sample.expected)


def test_mlx_settings_win_over_those_of_the_model_that_was_converted():
    sample = affine(4, 64, (4, 128))
    config = {"quantization": sample.config, "quantization_config": {"quant_method": "fp8"}}
    same_bits(fa.dequantize(sample.tensors, "float32", config=config)["q.weight"], sample.expected)
