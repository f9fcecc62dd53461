import numpy as np
import pytest

import float_array as fa

pytestmark = pytest.mark.filterwarnings("error")


def tree(value):
    return {"w": np.ones(2), "same": [1, 2], "gains": [value, 1.0], "run": {"step": value}}


def test_plain_values_and_metadata_are_named_only_where_they_differ():
    fa.average([tree(1), tree(1)]).data()
    with pytest.warns(UserWarning, match=r'differs in "gains", "run\.step"\.$') as caught:
        assert fa.average([tree(1), tree(1), tree(2)]).to_nested()["run"] == {"step": 1}
    assert [warning.filename for warning in caught] == [__file__]
    maps = [fa.WeightMap({"w": np.ones(2)}, {"format": x, "epoch": x}) for x in "12"]
    with pytest.warns(UserWarning, match=r'metadata.*differs in "epoch"\.$'):
        fa.average(maps)


def test_integers_that_differ_are_named_once_when_they_are_read():
    maps = [{"ids": np.arange(3), "seen": np.full(1 << 20, count)} for count in (1, 2)]
    mean = fa.average(maps)
    assert mean["ids"].data().tolist() == [0, 1, 2]
    with pytest.warns(UserWarning, match='"seen"'):
        assert (mean["seen"].data() == 1).all()
    mean["seen"][:5].data()


@pytest.mark.parametrize("name", ["q.lora_A.weight", "q.lora_down.weight", "e.lora_embedding_B"])
def test_the_mean_of_an_adapters_factors_says_that_it_is_not_the_mean_update(name):
    with pytest.warns(UserWarning, match="LoRA"):
        fa.average([{name: np.ones(2)}, {name: np.zeros(2)}])


def test_a_count_of_steps_is_never_rounded():
    state = {"state": {0: {"step": np.float32(1001), "exp_avg": np.ones(1, np.float32)}}}
    for result in fa.cast(state, "bfloat16"), fa.average([state, state], dtype="bfloat16"):
        assert result["state.0.step"].item() == 1001
        assert result["state.0.exp_avg"].dtype.name == "bfloat16"
    assert fa.cast(state, "float64")["state.0.step"].dtype == np.float64
