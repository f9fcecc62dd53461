"""What a user installs works outside the checkout, with the required dependencies alone."""

import subprocess
import sys
import venv

import pytest

from tests.support import ROOT
from tests.test_docs import examples

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, **options
    )


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def programs(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    pip = [sys.executable, "-m", "pip"]
    if request.param == "wheel":
        succeed(*pip, "wheel", "--no-deps", "--wheel-dir", home, ROOT)
        (source,) = home.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv.create(home / "env")
    succeed(*pip, "--python", home / "env/bin/python", "install", "--no-compile", source)
    assert list((home / "env").glob("lib/*/site-packages/float_array/py.typed"))
    return home / "env/bin"


def test_the_first_example_and_the_command_line_run(programs, tmp_path):
    (tmp_path / "first.py").write_text(examples(ROOT / "README.md")[0])
    succeed(programs / "python", "first.py", cwd=tmp_path)
    command = programs / "float-array"
    succeed(command, "convert", "model.safetensors", "half", "--dtype", "bfloat16", cwd=tmp_path)
    assert "bfloat16" in succeed(command, "inspect", "half", cwd=tmp_path)
    assert run(command, "diff", "model.safetensors", "half", cwd=tmp_path).returncode == 1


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
