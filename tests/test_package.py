"""What a user installs works outside the checkout, with the required dependencies alone."""

import os
import subprocess
import sys
import venv

import numpy as np
import pytest

import float_array as fa
from tests.support import ROOT
from tests.test_docs import examples

pytestmark = pytest.mark.slow


def run(*command, cwd=None, **settings):
    # Or the checkout, or the caller's choice of kernels, would stand in for what is installed.
    unset = dict.fromkeys(["PYTHONPATH", "FLOAT_ARRAY_KERNELS", "PYTHONDONTWRITEBYTECODE"], "")
    env = os.environ | unset | settings
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=env)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git-without-a-compiler"])
def programs(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    pip = [sys.executable, "-m", "pip"]
    if request.param == "wheel":
        succeed(*pip, "wheel", "--no-deps", "--wheel-dir", home, ROOT)
        (source,) = home.glob("*-py3-none-*.whl")
        assert not source.name.endswith("-any.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv.create(home / "env")
    install = [*pip, "--python", home / "env/bin/python", "install", "--no-compile"]
    succeed(*install, source, CC="no-such-compiler")
    assert list((home / "env").glob("lib/*/site-packages/float_array/py.typed"))
    return home / "env/bin"


def test_the_first_example_and_the_command_line_run(programs, tmp_path):
    (tmp_path / "first.py").write_text(examples(ROOT / "README.md")[0])
    succeed(programs / "python", "first.py", cwd=tmp_path)
    command = programs / "float-array"
    succeed(command, "convert", "model.safetensors", "half", "--dtype", "bfloat16", cwd=tmp_path)
    assert "bfloat16" in succeed(command, "inspect", "half", cwd=tmp_path)
    assert run(command, "diff", "model.safetensors", "half", cwd=tmp_path).returncode == 1


def test_the_kernels_are_compiled_if_they_can_be_and_write_the_same_bytes(programs, tmp_path):
    command = programs / "float-array"
    kernels = "compiled kernels" if "wheel" in programs.parts[-3] else "NumPy kernels"
    assert kernels in succeed(command, "--version", cwd=tmp_path)
    values = np.random.default_rng(0).standard_normal(3_000_000, np.float32)
    fa.save({"w": values}, tmp_path / "a.safetensors")
    succeed(command, "convert", "a.safetensors", "b.safetensors", "--dtype=bfloat16", cwd=tmp_path)
    found = fa.load(tmp_path / "b.safetensors")["w"].data()
    assert found.tobytes() == values.astype(found.dtype).tobytes()


@pytest.mark.parametrize(
    ("call", "extra"),
    [
        ("load('hf://owner/name')", "hub"),
        ("to_torch([1.0])", "torch"),
        ("to_jax([1.0])", "jax"),
        ("to_dask([1.0])", "dask"),
        ("DaskExecutor(None)", "dask"),
    ],
)
def test_a_missing_extra_says_what_to_install(programs, tmp_path, call, extra):
    done = run(programs / "python", "-c", f"import float_array as fa; fa.{call}", cwd=tmp_path)
    assert f'pip install ".[{extra}]"' in done.stderr.splitlines()[-1]
