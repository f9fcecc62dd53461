"""The commands under each system's rules for wildcards, encodings, case and the length of paths."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from float_array.system import long_path
from tests.platforms import posix_only, windows_only
from tests.support import PATIENCE, same_weights

NAME = "重み.é.😀"


def in_subprocess(*arguments, encoding="cp1252"):
    """Run a command with pipes in `encoding`. Opening a text file without an encoding fails it."""
    flags = ["-X", "warn_default_encoding", "-m", "float_array"]
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    done = subprocess.run(
        [sys.executable, *flags, *arguments], capture_output=True, env=environment, timeout=PATIENCE
    )
    assert b"encoding" not in done.stderr or "--plot" in arguments  # which imports other libraries
    assert b"\r" not in done.stdout
    return done.returncode, done.stdout.decode(encoding), done.stderr.decode(encoding)


@pytest.fixture
def steps(run):
    for number in (3, 1, 2):
        fa.save({"w": np.float32([number])}, f"runs [a]/step-{number}")


@windows_only("other shells expand wildcards themselves")
def test_wildcards_in_sources_are_expanded_in_order_and_brackets_are_not_wildcards(run, steps):
    full = os.path.abspath("runs [a]")
    for pattern in (r"runs [a]\step-*", "r?ns [a]/STEP-?", rf"{full}\*", rf"\\?\{full}\step-*"):
        assert run("merge --coefficients 100 10 1 -o out --force", pattern).status == 0
        assert fa.load("out")["w"].item() == 123
    assert run("digest *.safetensors") == run("digest b.safetensors")
    assert run("digest", "runs [a]/*").is_error("step-1", "step-3", "only one")
    assert run("digest absent-*").is_error("absent-*")
    assert "h.0.w" in run("inspect a --select *").out


def test_a_command_works_without_standard_streams_as_under_pythonw(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        patch.setattr(sys, "stderr", None)
        assert main(["convert", "a", "out"]) == 0 and main(["digest", "absent"]) == 2
    same_weights(fa.load("out"), fa.load("a"))


@posix_only("a name may contain a star")
def test_a_star_that_the_shell_passes_on_is_part_of_the_name(run):
    assert run("digest *.safetensors").is_error("*.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "shown"),
    [("cp437", r"\u91cd\u307f.é.\U0001f600"), ("cp932", r"重み.\xe9.\U0001f600")],
)
def test_text_that_the_encoding_of_a_pipe_lacks_is_escaped(run, encoding, shown):
    fa.save({NAME: np.ones(1)}, NAME)
    status, out, _ = in_subprocess("inspect", NAME, encoding=encoding)
    assert status == 0 and shown in out


@windows_only("it takes long, and the tests of each command cover other systems")
@pytest.mark.slow
def test_every_command_runs_as_a_process_on_long_paths_that_are_not_ascii(run):
    top = os.path.join(os.getcwd(), *["é重 " + "x" * 60] * 5)
    a, b, c, plot = (os.path.join(top, name) for name in ("a", "b", "c", "plot.svg"))
    fa.save({NAME: np.float32([1, 3])}, a)
    Path(long_path(a), "config.json").write_text('{"label": "重"}', encoding="utf-8")

    def check(*arguments, status=0):
        outcome = in_subprocess(*arguments)
        assert outcome[0] == status, outcome
        return outcome[1] + outcome[2]

    check("convert", a, b, "--dtype", "float16", "--set-config", 'other="é"')
    config = Path(long_path(b), "config.json").read_bytes()
    assert (
        b"\r" not in config and {"label": "重", "other": "é"}.items() <= json.loads(config).items()
    )
    assert "--force" in check("convert", a, b, status=2)
    check("merge", os.path.join(top, "?"), "-o", c, "--coefficients", "1", "2")
    assert json.loads(check("inspect", c, "--json", "--stats"))["tensors"][NAME]["max"] == 9
    check("diff", a, c, "--plot", plot, status=1)
    assert b"\r" not in Path(long_path(plot)).read_bytes()
    assert "intact" in check("verify", c)
    assert check("digest", c) == fa.digest(fa.load(c)) + "\n"


def test_a_conversion_never_removes_its_result_for_the_case_of_a_name(run):
    """The config names the weights in another case than the old file of the destination has."""
    fa.save({"w": np.float32([1])}, "source/Model.safetensors")
    Path("source/config.json").write_text('{"transformers_weights": "Model.safetensors"}')
    assert run("convert source a --force").status == 0
    same_weights(fa.load("a"), {"w": np.float32([1])})
    if os.path.exists("A"):
        assert run("convert a A").is_error("--force")
        assert run("convert a A --force --dtype float16").err == ""
        same_weights(fa.load("a"), {"w": np.float16([1])})
        assert Path("a/vocab.txt").read_text() == "word"
