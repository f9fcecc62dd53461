"""The longer checks of the native headers, which `make test-native` runs."""

import os
import re
import shutil
import subprocess
import sys
import venv

import pytest

import float_array as fa
from float_array.kernels.native import build
from tests.native import compiler
from tests.support import ROOT
from tests.test_package import succeed

pytestmark = pytest.mark.timeout(900)


def run_python_tests(root, *options, **settings):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "tests/native"]
    succeed(*command, *options, cwd=ROOT, PYTHONPATH=str(root), **settings)


def test_the_tests_pass_with_pybind11_and_an_optimizing_compiler():
    run_python_tests(ROOT / "src", NATIVE_BINDER="pybind11", NATIVE_FLAGS="-O2")


def test_the_manuals_example_builds_with_the_manuals_command(tmp_path):
    page = (ROOT / "docs/native.md").read_text()
    source, command = (re.search(f"```{x}\n(.*?)```", page, re.DOTALL)[1] for x in ("cpp", "sh"))
    (tmp_path / "scaling.cpp").write_text(source)
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    succeed("sh", "-c", command, cwd=tmp_path, PATH=path, PYTHONPATH=str(ROOT / "src"))
    assert compiler.load(tmp_path / "scaling.so").scale(fa.FloatScalar(3), 2).item() == 6


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_headers_pass_under_a_sanitizer(tmp_path, sanitizer):
    flags = ("-g", "-O2", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all")
    assert "All passed." in succeed(compiler.build_header_tests(tmp_path, *flags))


@pytest.mark.parametrize(("sanitizer", "runtime"), [("thread", "tsan"), ("address", "asan")])
def test_the_bridge_and_the_casters_pass_under_a_sanitizer(tmp_path, sanitizer, runtime):
    package = shutil.copytree(ROOT / "src/float_array", tmp_path / "float_array")
    build.build_bridge(str(package / "kernels/native"), f"-g -fsanitize={sanitizer}")
    # Python is not instrumented, so the runtime must be loaded first, and C++'s with it.
    names = (f"lib{runtime}.so", "libstdc++.so")
    preload = [succeed(os.environ.get("CXX", "c++"), f"-print-file-name={x}") for x in names]
    run_python_tests(
        tmp_path,
        "-k",
        "not cpp_header and not dlpack_header and not torch",
        NATIVE_FLAGS=f"-g1 -fsanitize={sanitizer}",
        LD_PRELOAD=" ".join(map(str.strip, preload)),
        ASAN_OPTIONS="detect_leaks=0",  # Python frees little at exit
        TSAN_OPTIONS="halt_on_error=1 report_thread_leaks=0",
    )


def test_the_examples_build_against_the_installed_wheel_with_both_binders(tmp_path):
    pip, python = [sys.executable, "-m", "pip"], tmp_path / "env/bin/python"
    succeed(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    venv.create(tmp_path / "env")
    packages = [*tmp_path.glob("*.whl"), "pybind11", "nanobind"]
    succeed(*pip, "--python", python, "install", "--no-compile", *packages)
    examples = shutil.copytree(compiler.EXAMPLES, tmp_path / "examples")
    options = [f"-DPython_EXECUTABLE={python}", "-DCMAKE_BUILD_TYPE=Debug"]
    succeed("cmake", "-S", examples, "-B", "build", *options, cwd=tmp_path)
    succeed("cmake", "--build", "build", cwd=tmp_path)
    output = succeed(python, examples / "run.py", cwd=tmp_path, PYTHONPATH=str(tmp_path / "build"))
    assert output.count("matches NumPy") == 3


@pytest.mark.parametrize("name", ["clang++", "x86_64-w64-mingw32-g++"])
def test_the_cpp_header_compiles_with_other_compilers(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    windows = ["-include", "windows.h"] if "mingw" in name else []
    options = ["-std=c++17", "-fsyntax-only", *compiler.WARNINGS, "-I", build.INCLUDE_DIR, *windows]
    subprocess.run([name, *options, compiler.HERE / "test_array.cpp"], check=True)
