"""What a type checker sees of the public names."""

import inspect
import json
import operator
import ssl
import subprocess
import sys
import typing
from types import SimpleNamespace

import numpy as np
import pytest

import float_array as fa
import float_array.typing
from tests.support import ROOT

USAGE = "tests/typed_usage.py"
MODULES = [fa, fa.ops, fa.training, float_array.typing]
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]
# Signatures name these in strings, because importing them is slow.
IMPORTED_LATE = {"SSLContext": ssl.SSLContext, "Server": float_array.typing.Server}


def classes_in(hint):
    found = [typing.get_origin(hint) or hint]
    for inner in hint if isinstance(hint, list) else typing.get_args(hint):
        found += classes_in(inner)
    return [kind for kind in found if isinstance(kind, type)]


def signatures_of(thing):
    yield from [thing] * inspect.isfunction(thing)
    yield from typing.get_overloads(thing) if inspect.isfunction(thing) else ()
    for name, member in inspect.getmembers(thing) if isinstance(thing, type) else ():
        if name == "__init__" or not name.startswith("_"):
            yield getattr(member, "fget", member)


def test_every_class_in_a_public_signature_is_public():
    made_by_us = {id(getattr(float_array.typing, name)) for name in float_array.typing.__all__}
    named = {
        kind
        for thing in PUBLIC
        for fn in signatures_of(thing)
        if str(getattr(fn, "__module__", "")).startswith("float_array")
        and hasattr(fn, "__annotations__")
        if not (id(thing) in made_by_us and fn is thing.__init__)
        for hint in typing.get_type_hints(fn, localns=IMPORTED_LATE).values()
        for kind in classes_in(hint)
        if kind.__module__.startswith("float_array")
    }
    assert len(named) > 15 and not [k for k in named if not any(k is x for x in PUBLIC)]


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "lt",
        "le",
        "gt",
        "ge",
    ],
)
def test_an_ndarray_and_an_array_give_an_array_as_the_annotations_say(name):
    values = np.array([[1, 2], [3, 4]])
    result = getattr(operator, name)(values, fa.asarray(values.T))
    assert isinstance(result, fa.BaseFloatArray)
    assert np.array_equal(result.data(), getattr(operator, name)(values, values.T))


def test_an_object_with_only_the_protocol_is_an_instance_of_both_names():
    minimal = SimpleNamespace(shape=(), dtype=np.dtype("f4"), size=1, ndim=0, data=np.float32)
    for protocol in (fa.FloatArray, float_array.typing.SupportsData):
        assert isinstance(minimal, protocol) and not isinstance(np.zeros(1), protocol)


def run_checker(*command):
    return subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True
    )


# mypy reads only the modules that define Tensor and Array, since all of torch takes it a minute.
MYPY_CONFIG = """
[mypy]
strict = True
mypy_path = src
cache_dir = .mypy_cache/usage
follow_imports = silent

[mypy-torch.*,jax.*,dask.*,distributed.*,gguf.*,huggingface_hub.*,matplotlib.*,pyarrow.*]
follow_imports = skip
follow_imports_for_stubs = True

[mypy-torch,torch._tensor,jax,jax._src.basearray]
follow_imports = silent
"""


@pytest.mark.slow
def test_mypy_infers_the_types_that_a_user_expects(tmp_path):
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    done = run_checker("mypy", "--config-file", tmp_path / "mypy.ini", USAGE)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_pyright_infers_the_types_that_a_user_expects():
    # With --outputjson, pyright's launcher does not ask the network for a newer version.
    done = run_checker("pyright", "--outputjson", "--pythonpath", sys.executable, USAGE)
    report = json.loads(done.stdout)
    found = [(d["range"]["start"]["line"] + 1, d["message"]) for d in report["generalDiagnostics"]]
    assert not found and report["summary"]["filesAnalyzed"] == 1, found
