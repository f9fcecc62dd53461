"""What every quantization scheme must do. The samples are in the folder `schemes`."""

import json
import pickle
import re
from importlib import import_module
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.kernels.native import loader
from float_array.models.quant.schemes import DECODERS, find_layers
from float_array.workers.lazy_pickle import LazyPickle
from stress.kernels import using
from tests.support import random_view, same_bits, same_weights


def samples_of(decoder):
    module = f"tests.models.schemes.{re.sub(r'[- ]', '_', decoder.name.lower())}"
    return import_module(module).SAMPLES if find_spec(module) else {}


CASES = {f"{x.name}-{name}": make for x in DECODERS for name, make in samples_of(x).items()}


@pytest.fixture(params=CASES)
def sample(request):
    return CASES[request.param]()


@pytest.fixture
def folder(sample, tmp_path):
    """A model folder with the sample's layer and a tensor that is not quantized."""
    fa.save(sample.tensors | {"norm.weight": np.ones(3, np.float32)}, tmp_path / "in")
    config = {"depth": 1} | ({"quantization_config": sample.config} if sample.config else {})
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    return tmp_path / "in"


def opened(sample, tensors=None, dtype="float32"):
    return fa.dequantize(tensors or sample.tensors, dtype, config=sample.config)


@pytest.mark.parametrize("decoder", DECODERS, ids=lambda x: x.name)
def test_every_scheme_has_a_sample_that_its_own_decoder_finds(decoder, monkeypatch):
    samples = [make() for make in samples_of(decoder).values()]
    assert samples, "add a module to tests/models/schemes"
    monkeypatch.setattr("float_array.models.quant.schemes.DECODERS", [decoder])
    for sample in samples:
        assert list(opened(sample)) == [sample.name]


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
def test_every_kernel_and_its_twin_give_the_weight_rounded_once(sample, dtype):
    for level in (loader.NUMPY_FALLBACK, *loader.levels()):
        with using(level):
            same_weights(opened(sample, dtype=dtype), {sample.name: sample.expected.astype(dtype)})


def test_a_region_or_view_has_the_values_of_the_whole(sample, folder):
    weight, rng = fa.dequantize(fa.load(folder), "float32")[sample.name], np.random.default_rng(0)
    for _ in range(15):
        view = random_view(rng, weight.shape)
        same_bits(view(weight), view(sample.expected))
        region = tuple(slice(*sorted(rng.integers(n + 1, size=2).tolist())) for n in weight.shape)
        same_bits(weight[region], sample.expected[region])


def test_a_layer_tells_its_scheme_and_shape(sample, folder):
    (layer,) = find_layers(fa.load(folder))
    assert (layer.name, layer.scheme) == (sample.name, sample.scheme)
    assert layer.shape == sample.expected.shape and sample.scales in layer.stored


def test_codes_and_scales_are_not_read_until_the_weight_is(sample, folder):
    (layer,) = find_layers(fa.load(folder))
    reads = []

    def watched(values):
        return fa.from_chunks(lambda at: reads.append(at) or values[at], values.shape, values.dtype)

    lazy = {name: watched(sample.tensors[name]) for name in (layer.stored[0], sample.scales)}
    weight = opened(sample, sample.tensors | lazy)[sample.name]
    assert not reads
    same_bits(weight, sample.expected)
    assert reads


def test_tied_layers_stay_tied(sample):
    tensors = {name: fa.FloatBuffer(x, dtype=x.dtype) for name, x in sample.tensors.items()}
    found = opened(sample, tensors | {f"k{name[1:]}": x for name, x in tensors.items()})
    assert len(found) == 2 and found[sample.name] is found[f"k{sample.name[1:]}"]


def test_the_result_can_be_sent_to_another_process_by_reference(sample, folder):
    weights = fa.dequantize(fa.load(folder), "float32")
    received = pickle.loads(pickle.dumps(LazyPickle(weights))).open()
    same_bits(received[sample.name], sample.expected)
    assert received[sample.name]._fa_source.cached is None


@pytest.mark.filterwarnings("error")
def test_a_saved_result_has_no_trace_of_quantization(sample, folder, tmp_path):
    for name in ("hf_quant_config.json", "quantize_config.json") if sample.config else ():
        (folder / name).write_text("{}")
    fa.save(fa.dequantize(fa.load(folder), "float32"), tmp_path / "out", side_files_from=folder)
    assert {x.name for x in (tmp_path / "out").iterdir()} == {"config.json", "model.safetensors"}
    assert "quant" not in (tmp_path / "out/config.json").read_text()
    expected = {sample.name: sample.expected, "norm.weight": np.ones(3, np.float32)}
    same_weights(fa.load(tmp_path / "out"), expected)


def test_the_stored_tensors_are_kept_together_and_are_not_cast(sample, folder):
    model = fa.load(folder)
    (layer,) = find_layers(model)
    same_bits(fa.dequantize(model.select(layer.stored[0]), "float32")[sample.name], sample.expected)
    with pytest.raises(fa.DTypeError, match="quantized"):
        fa.cast(model, "float16")


@pytest.mark.parametrize("damage", ["missing", "longer", "flatter", "empty"])
def test_missing_or_misshapen_scales_are_an_error_that_names_the_layer(sample, damage):
    tensors = dict(sample.tensors)
    scales = tensors.pop(sample.scales)
    shape = {
        "longer": (*scales.shape[:-1], (scales.shape or (3,))[-1] + 4),
        "flatter": (scales.size + 101,),
        "empty": (0,),
    }
    if damage != "missing":
        tensors[sample.scales] = np.resize(scales, shape[damage])
    with pytest.raises(fa.FloatArrayError, match=r'"q[."]'):
        opened(sample, tensors)


def test_a_bad_config_is_an_error_that_says_what_is_wrong(sample):
    for config, pattern in [*sample.bad_configs, ({"quant_method": "novel"}, '"novel"')]:
        with pytest.raises(fa.FloatArrayError, match=pattern):
            fa.dequantize(sample.tensors, config=config)


def with_one_entry_replaced(config, value):
    for key, old in config.items():
        yield config | {key: value}
        for inner in with_one_entry_replaced(old, value) if isinstance(old, dict) else ():
            yield config | {key: inner}


def test_a_config_entry_of_the_wrong_type_is_ignored_or_is_a_clear_error(sample):
    for value in (None, "x", -3, 1 << 70, 0.5, [[]], {"x": []}):
        for config in with_one_entry_replaced(sample.config or {}, value):
            try:
                found = fa.dequantize(sample.tensors, "float32", config=config)
            except fa.FloatArrayError:
                continue
            assert found[sample.name].data().shape == sample.expected.shape, config
