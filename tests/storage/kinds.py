"""Finds the implementations of a contract, so that its suite cannot miss a new one."""

import ast

from tests.support import ROOT

# The source is parsed, because many of the library's modules are imported only when first used.
_BASES = [
    (node.name, {ast.unparse(base).rpartition(".")[2] for base in node.bases})
    for path in (ROOT / "src/float_array").rglob("*.py")
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.ClassDef)
]


def kinds_of(base):
    """Return the names of all the library's classes that derive from the class named `base`."""
    direct = {name for name, bases in _BASES if base in bases}
    return direct.union(*map(kinds_of, direct))
