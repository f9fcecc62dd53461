"""What a type checker sees of the public names."""

import inspect
import subprocess
import sys
import typing

import pytest

import float_array as fa
import float_array.typing
from tests.support import ROOT

MODULES = [fa, fa.ops, fa.training, float_array.typing]
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]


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
        for hint in typing.get_type_hints(fn).values()
        for kind in classes_in(hint)
        if kind.__module__.startswith("float_array")
    }
    assert len(named) > 15 and not [k for k in named if not any(k is x for x in PUBLIC)]


@pytest.mark.slow
def test_submit_is_typed_by_what_it_returns(tmp_path):
    (tmp_path / "user.py").write_text("""
from typing import assert_type
import numpy as np
import float_array as fa
from float_array.typing import CellFuture

spec = fa.Spec(3)
Array = fa.DeferredFloatArray
assert_type(fa.submit(len, "ab"), CellFuture[int])
assert_type(fa.submit(print, returns=spec), fa.DeferredFloatArray)
assert_type(fa.submit(print, returns=fa.FloatBuffer([1])), fa.DeferredFloatArray)
assert_type(fa.submit(print, returns={"a": spec}), fa.WeightMap)
assert_type(fa.submit(print, returns=(spec, spec)), tuple[Array, Array])
assert_type(fa.submit(print, returns=spec).argmax(axis=0).mT + 1, fa.BaseFloatArray)
""")
    command = [sys.executable, "-m", "mypy", "src/float_array/__init__.py", tmp_path / "user.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
