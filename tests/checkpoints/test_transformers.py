import pytest
import torch
import transformers

import float_array as fa
from tests.support import same_weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=8, n_positions=8, vocab_size=32)
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("limit", [None, "2kB"])
def test_we_load_what_transformers_saves_and_it_loads_what_we_save(model, limit, tmp_path):
    model.save_pretrained(theirs := tmp_path / "theirs", max_shard_size="3KB")
    weights, state = fa.load(theirs), model.state_dict()
    same_weights(
        weights, {name: x.numpy() for name, x in state.items() if name != "lm_head.weight"}
    )
    fa.save(weights, ours := tmp_path / "ours", max_shard_size=limit, side_files_from=theirs)
    again, tokens = transformers.AutoModelForCausalLM.from_pretrained(ours), torch.arange(8)[None]
    assert torch.equal(again(tokens).logits, model(tokens).logits)
