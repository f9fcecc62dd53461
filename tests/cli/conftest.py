import json
from typing import NamedTuple

import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def is_error(self, *parts):
        assert (self.status, self.out) == (2, "")
        assert self.err.startswith("float-array: error: ") and self.err.count("\n") == 1
        return all(part in self.err for part in parts)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that has the model "a", and "b.safetensors", its double."""
    monkeypatch.chdir(tmp_path)
    weights = {
        "h.0.w": np.float32([[1, 2], [3, 4]]),
        "h.1.w": np.float32([-1]),
        "ids": np.arange(3),
    }
    fa.save(weights, "a")
    fa.save(fa.average([weights], [2]), "b.safetensors")
    (tmp_path / "a" / "config.json").write_text('{"torch_dtype": "float32"}')
    (tmp_path / "a" / "vocab.txt").write_text("word")

    def run(line, *more):
        return Outcome(main([*line.split(), *more]), *capsys.readouterr())

    return run
