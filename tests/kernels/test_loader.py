import os
import shutil
import subprocess
from pathlib import Path

import pytest

from float_array.cli.main import main
from float_array.kernels.native import build, loader
from stress.kernels import using
from tests.platforms import posix_only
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


def test_windows_line_endings_do_not_make_a_library_stale(tmp_path, monkeypatch):
    copy, before = shutil.copytree(build.SOURCE_DIR, tmp_path / "kernels"), build.library_paths()
    monkeypatch.setattr(build, "SOURCE_DIR", str(copy))
    (copy / "floats.c").write_text((copy / "floats.c").read_text(), newline="\r\n")
    assert build.library_paths() == before


def test_a_build_removes_only_the_older_libraries_of_its_own_target(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cross-compiler")
    monkeypatch.setattr(subprocess, "call", lambda command: Path(command[-1]).touch())
    (tmp_path / "loops-00000000-avx2.win-amd64.dll").touch()
    targets = ("linux-x86_64", "win-amd64", "linux-aarch64", "macosx-arm64")
    built = [build.build(str(tmp_path), target=target) for target in targets]
    assert list(map(len, built)) == [4, 4, 2, 2]
    assert sorted(map(str, tmp_path.iterdir())) == sorted(path for paths in built for path in paths)


def test_a_build_for_another_target_does_not_use_this_machines_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(OSError, match="needs a cross compiler"):
        build.build(str(tmp_path), target="linux-s390x")


@pytest.mark.parametrize(
    "compiler", [pytest.param("false", marks=posix_only("runs `false`")), "no-such-compiler"]
)
def test_a_failed_build_leaves_nothing(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(OSError, match=compiler):
        build.build(str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_importing_the_package_loads_no_library():
    run_python("assert not fa.kernels.native.loader.levels.cache_info().currsize")
