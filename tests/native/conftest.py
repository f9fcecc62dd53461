"""By default the tests use nanobind. `make test-native` sets these variables to test more:

NATIVE_BINDER is "nanobind" or "pybind11", and NATIVE_FLAGS has more flags for the compiler.
"""

import os

import pytest

from float_array.kernels.native import build
from tests.native import compiler

BINDER = os.environ.get("NATIVE_BINDER", "nanobind")
FLAGS = os.environ.get("NATIVE_FLAGS", "").split()


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The folder for compiled files."""
    if not os.path.exists(build.bridge_path()):
        build.build_bridge()
    return tmp_path_factory.mktemp("native")


@pytest.fixture(scope="session")
def probe(built):
    source = compiler.HERE / "probe.cpp"
    return compiler.load(compiler.build_module(built, "probe", BINDER, source, *FLAGS))
