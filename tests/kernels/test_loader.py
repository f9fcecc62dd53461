import os
import shutil

import pytest

from float_array.cli.main import main
from float_array.kernels.native import build, loader
from stress.kernels import using
from tests.support import run_python


def test_the_version_says_which_kernels_are_in_use(level, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    output = capsys.readouterr().out
    assert ("NumPy kernels" if level == "numpy" else f"compiled kernels ({level})") in output
    assert (loader.compiled() is None) == (level == "numpy")


def test_an_unknown_level_is_refused(built):
    with pytest.raises(ValueError, match=r"'fast'.*numpy, portable"), using("fast"):
        pass


@pytest.mark.parametrize("name", ["floats.c", "loops.h"])
def test_a_stale_library_is_not_used_and_gives_a_warning(built, tmp_path, monkeypatch, name):
    copy = shutil.copytree(build.SOURCE_DIR, tmp_path / "kernels")
    monkeypatch.setattr(build, "SOURCE_DIR", str(copy))
    assert all(map(os.path.exists, build.library_paths(str(copy)).values()))
    assert not build.is_stale()
    (copy / name).write_text((copy / name).read_text() + "\n")
    monkeypatch.setattr(loader, "levels", dict)
    monkeypatch.delenv(loader.ENV_VAR, raising=False)
    with pytest.warns(UserWarning, match=r"source has changed.*build\.py"):
        assert loader.level.__wrapped__() == "numpy"
    assert not any(map(os.path.exists, build.library_paths(str(copy)).values()))


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_a_failed_build_leaves_nothing(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(OSError, match=compiler):
        build.build(str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_importing_the_package_loads_no_library():
    run_python("assert not fa.kernels.native.loader.levels.cache_info().currsize")
