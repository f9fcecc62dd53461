import argparse
import dataclasses
import enum
import random
import re
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from tests.models.libraries import skip_without_torch
from tests.platforms import optional

torch = optional("torch")

ONE = np.ones(1)


@pytest.fixture
def stored(tmp_path):
    def through_a_file(tree):
        fa.save(tree, tmp_path / "a.safetensors")
        return fa.load(tmp_path / "a.safetensors")

    return through_a_file


def outline(node):
    """Return the tree with "*" in place of each array."""
    if isinstance(node, dict):
        return {key: outline(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(map(outline, node))
    return "*" if hasattr(node, "shape") else node


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Run:
    mode: Mode
    mean: object


def test_bytes_and_keys_of_any_plain_kind_come_back(stored):
    tree = {"id": b"\0\xff" * 4, np.int64(3): ONE, (0, ("a",)): [b"", ONE], b"k": None}
    assert outline(stored(tree).to_nested()) == outline(tree)
    skip_without_torch()
    assert fa.to_torch(tree)["id"] == tree["id"]
    with pytest.raises(fa.ShapeError, match="Two keys"):
        stored({Path("a"): 1, "a": 2})
    with pytest.raises(fa.DTypeError, match="Keys must be"):
        stored({object(): ONE})


def test_settings_are_stored_as_plain_values_and_pass_through_to_torch(stored):
    args = argparse.Namespace(out=Path("a/b"), seen={10, 9}, on=torch.device("cpu"))
    tree = {"args": args, "types": (torch.half, np.dtype("i1"), np.float32), "w": ONE}
    assert outline(stored(tree | {"run": Run(Mode.FAST, ONE)}).to_nested()) == {
        "args": {"out": "a/b", "seen": [9, 10], "on": "cpu"},
        "types": ("torch.float16", "int8", "float32"),
        "w": "*",
        "run": {"mode": "fast", "mean": "*"},
    }
    assert fa.to_torch(tree)["args"] is args
    with pytest.raises(fa.DTypeError, match="Run is not an array"):
        fa.to_torch({"run": Run(Mode.FAST, ONE)})


def test_a_map_inside_a_tree_brings_its_plain_values(stored):
    inner = {"state": {0: ONE}, "step": 4}
    assert outline(stored({"opt": stored(inner)}).to_nested()) == {"opt": outline(inner)}


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["ours", "torch"])
def test_the_versions_of_modules_survive_a_file_and_a_rename(writer, stored, tmp_path):
    class Doubling(torch.nn.Linear):
        """A layer whose checkpoints held half of its weight before module version 3."""

        _version = 3

        def _load_from_state_dict(self, state, prefix, notes, *rest):
            if notes.get("version") != 3:
                state[prefix + "weight"] = state[prefix + "weight"] * 2
            super()._load_from_state_dict(state, prefix, notes, *rest)

    def loaded(tree):
        torch.save(tree, tmp_path / "a.pt")
        return stored(tree if writer == "ours" else fa.load(tmp_path / "a.pt"))

    old = torch.nn.Sequential(Doubling(2, 2))
    run = loaded({"net": old.state_dict(), "step": 1})
    cut = run.select("net.*").rename(lambda name: name.removeprefix("net."))
    flat = loaded(old.state_dict())
    assert list(flat) == ["0.bias", "0.weight"]
    assert type(fa.to_jax(flat)) is dict
    for weights in (flat, flat.snapshot(), run.to_nested()["net"], cut):
        (new := torch.nn.Sequential(Doubling(2, 2))).load_state_dict(fa.to_torch(weights))
        assert torch.equal(new[0].weight, old[0].weight)


def test_default_module_versions_are_not_stored(stored):
    state = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)).state_dict()
    assert stored(state).metadata == {}


TREE = {
    "net": {"h.0.w": ONE, "step": ONE},
    "opt": {"state": {0: {"m": ONE, "n": 5}}, "groups": [{"lr": 0.1}]},
    "pair": (ONE, "x"),
    "step": 3,
}


@pytest.mark.parametrize(
    ("pattern", "new", "changes"),
    [
        (r"^opt\.", "adam.", {"opt": None, "adam": TREE["opt"]}),
        (r"^pair\.", "a.b.", {"pair": None, "a": {"b": TREE["pair"]}}),
        (r"\.h\.", ".blocks.", {"net": {"blocks.0.w": ONE, "step": ONE}}),
        (r"0\.m$", "7.mean", {"opt": TREE["opt"] | {"state": {7: {"mean": ONE, "n": 5}}}}),
        ("^", "run.", dict.fromkeys(TREE) | {"run": TREE}),
    ],
)
def test_a_rename_moves_the_structure_with_the_arrays(pattern, new, changes, stored):
    renamed = stored(TREE).rename(lambda name: re.sub(pattern, new, name))
    expected = {key: node for key, node in (TREE | changes).items() if node is not None}
    assert outline(stored(renamed).to_nested()) == outline(expected)


def test_a_renamed_array_replaces_a_plain_value_only_if_that_was_not_selected(stored):
    def strip(name):
        return name.removeprefix("net.")

    with pytest.raises(fa.ShapeError, match='"step" has no place'):
        stored(TREE).rename(strip)
    assert fa.compare(stored(TREE).select("net.*").rename(strip), TREE["net"]).ok


def test_any_rename_keeps_every_name_and_value_of_any_tree():
    rng, numbers = random.Random(0), iter(range(10**6))

    def grow(depth):
        kind = rng.choice([ONE, None] + [dict, dict, list, tuple] * (depth > 0))
        if kind is dict:
            return {key: grow(depth - 1) for key in rng.sample(["a", "b", "c.d", 0, 1], 3)}
        if kind is list or kind is tuple:
            return kind(grow(depth - 1) for _ in range(2))
        return f"value {next(numbers)}" if kind is None else ONE

    def values(weights):
        return sorted(re.findall(r"value \d+", weights.metadata["float_array.tree"]))

    for _ in range(300):
        weights = fa.WeightMap.from_nested({"root": grow(3)})
        old, new = rng.choice(["a", "0", "c.d", "root.", ".b"]), rng.choice(["x", "x.y", "7"])
        new = new.join(re.fullmatch(r"(\.?).*?(\.?)", old).groups())
        renamed = weights.rename({name: name.replace(old, new) for name in weights})
        assert set(fa.WeightMap.from_nested(renamed.to_nested())) == set(renamed)
        assert values(renamed) == values(weights)


def test_filling_tensors_warns_about_plain_values_that_out_lacks(stored):
    out = {
        "w": torch.zeros(1, dtype=torch.float64),
    }
    with pytest.warns(UserWarning, match='values "step"\\.'):
        fa.to_torch(stored({"w": ONE, "step": 9}), out=out)
    assert out["w"].item() == 1


def test_one_long_key_over_many_values_is_refused():
    weights = fa.WeightMap.from_nested({"k" * 100_000: dict.fromkeys(range(20_000))})
    with pytest.raises(fa.FormatError, match="too long"):
        fa.compare(weights, weights)
