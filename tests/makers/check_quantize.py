"""SmolLM2, quantized by us and by llmcompressor. `make test-makers` runs this file.

Both choose the same scales. llmcompressor rounds each quotient of a value and its scale to bfloat16
before it rounds it to a code, so some of its codes are not the nearest ones.
"""

from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import float_array as fa
from float_array.cli.main import main
from float_array.models.quant.quantize import SCHEMES
from tests.makers import llmcompressor_peer as peer
from tests.support import model_folder, same_bits

pytestmark = pytest.mark.timeout(900)

WINDOWS, LENGTH = 16, 128


@pytest.fixture(scope="module", params=SCHEMES)
def quantized(request, tmp_path_factory):
    """The scheme, and the folders of the source, of our result and of llmcompressor's."""
    scheme, source = request.param, model_folder(peer.MODEL)
    folder = tmp_path_factory.mktemp(scheme)
    assert main(peer.command(source, folder / "ours", scheme)) == 0
    peer.model_free_ptq(source, folder / "theirs", scheme)
    return scheme, source, folder / "ours", folder / "theirs"


def losses(folder):
    """Return the mean loss on each of some passages of Python's language reference."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("\n".join(topics.values()), return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, LENGTH, LENGTH)
    windows = windows[:: len(windows) // WINDOWS][:WINDOWS]
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    with torch.no_grad():
        pairs = zip(model(windows).logits, windows, strict=True)
        return np.array([torch.nn.functional.cross_entropy(x[:-1], y[1:]).item() for x, y in pairs])


def test_the_scales_are_llmcompressors_and_the_error_is_no_larger(quantized):
    scheme, source, *folders = quantized
    ours, theirs = map(fa.load, folders)
    for name in ours.select("*_scale"):
        same_bits(ours[name], theirs[name])
    assert peer.squared_error(source, folders[0]) <= peer.squared_error(source, folders[1])
    if scheme == "int4":
        name = "model.layers.7.mlp.up_proj.weight"
        scales = ours[f"{name}_scale"].data().astype(np.float32).repeat(peer.GROUP_SIZE, axis=1)
        quotients = fa.load(source)[name].data().astype(np.float32) / scales
        for weights, dtype in (ours, np.float32), (theirs, ml_dtypes.bfloat16):
            codes = np.rint(quotients.astype(dtype).astype(np.float32)).clip(-8, 7)
            assert (fa.dequantize(weights, "float32")[name].data() == codes * scales).all()


def test_the_perplexity_is_within_a_percent_of_llmcompressors_or_within_its_noise(quantized):
    scheme, _, *folders = quantized
    ours, theirs = map(losses, folders)
    gap, noise = (ours - theirs).mean(), (ours - theirs).std(ddof=1) / WINDOWS**0.5
    print(f"{scheme}: {np.exp(ours.mean()):.3f}, {np.exp(theirs.mean()):.3f} +- {noise:.2%}")
    # The codes that differ change a passage's perplexity in either direction, by about 9% for int4
    # and 2.5% for fp8. This little text therefore cannot show a gap of a percent for those two.
    assert abs(gap) <= max(np.log(1.01), 2 * noise)
