"""SmolLM2, quantized by us and by llmcompressor. `make test-makers` runs this file."""

import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from float_array.cli.main import main
from float_array.models.quant.quantize import SCHEMES
from tests.makers.llmcompressor_peer import MODEL, command, model_free_ptq, squared_error
from tests.support import model_folder

TEXT = Path(__file__).parents[2] / "docs" / "architecture.md"
WINDOWS, LENGTH = 4, 512


def perplexity(folder):
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT.read_text(), return_tensors="pt").input_ids
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        windows = tokens[0, : WINDOWS * LENGTH].reshape(WINDOWS, 1, LENGTH)
        return math.exp(sum(model(x, labels=x).loss.item() for x in windows) / WINDOWS)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_perplexity_is_at_most_a_percent_above_llmcompressors(scheme, tmp_path):
    source, folders = model_folder(MODEL), [tmp_path / "ours", tmp_path / "theirs"]
    assert main(command(source, folders[0], scheme)) == 0
    model_free_ptq(source, folders[1], scheme)
    errors, (ours, theirs) = [squared_error(source, x) for x in folders], map(perplexity, folders)
    print(
        f"{scheme}: perplexity {ours:.3f} and {theirs:.3f}, errors {errors[0]:.1f} {errors[1]:.1f}"
    )
    assert errors[0] <= errors[1]
    assert ours <= 1.01 * theirs  # with int4, ours is lower by more than a percent
