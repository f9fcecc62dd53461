"""Compiles the extension modules and programs of the tests and the benchmark."""

import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import float_array as fa

HERE = Path(__file__).parent
EXAMPLES = HERE.parent.parent / "examples/native"
WARNINGS = ("-Wall", "-Wextra", "-Werror")


def run_compiler(output, *arguments, language="c++"):
    compiler = os.environ.get("CXX", "c++") if language == "c++" else os.environ.get("CC", "cc")
    standard = "-std=c++17" if language == "c++" else "-std=c11"
    includes = ["-I", fa.get_include(), "-isystem", sysconfig.get_paths()["include"]]
    options = [standard, "-pthread", "-fPIC", "-fvisibility=hidden", *includes]
    command = [*compiler.split(), *map(str, [*options, *arguments, "-o", output])]
    # A sanitizer that is preloaded for Python would also slow the compiler down.
    subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})
    return output


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build_module(folder, name, binder, source, *flags):
    """Compile `source` with "pybind11" or "nanobind" into a module, and return its path."""
    root = Path(importlib.import_module(binder).__file__).parent
    options = [*flags, "-isystem", root / "include"]
    if binder == "nanobind":
        library = folder / "nanobind.o"
        if not library.exists():
            more = ["-isystem", root / "ext/robin_map/include", "-fno-strict-aliasing"]
            run_compiler(library, *options, *more, "-c", root / "src/nb_combined.cpp")
        options += [library, "-DUSE_NANOBIND"]
    return run_compiler(folder / f"{name}.so", "-shared", *WARNINGS, source, *options)


def build_ramp(folder, *flags):
    sources = [EXAMPLES / "ramp.c", EXAMPLES / "ramp_module.c"]
    return run_compiler(folder / "ramp.so", "-shared", "-Wall", *flags, *sources, language="c")


def build_header_tests(folder, *flags):
    ramp = run_compiler(
        folder / "ramp.o", "-c", "-pedantic", *WARNINGS, *flags, EXAMPLES / "ramp.c", language="c"
    )
    options = ["-pedantic", "-Wshadow", *WARNINGS, *flags]
    return run_compiler(folder / "test_array", *options, HERE / "test_array.cpp", ramp)
