import ast
import re

import float_array as fa
from tests.support import ROOT, run_python

SOURCE = ROOT / "src/float_array"
LAYERS = [
    "errors",
    "_runtime",
    "_upward",
    "kernels",
    "arrays",
    "chunks",
    "workers",
    "ops",
    "checkpoints",
    "models",
    "frameworks",
    "training",
    "cli",
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_down_the_layers_only():
    for path in SOURCE.rglob("*.py"):
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if layer in ("__init__", "__main__", "_former"):
            continue
        below = LAYERS[: LAYERS.index(layer) + 1]
        for name in imported(path):
            package, _, rest = name.partition(".")
            assert package != "float_array" or rest.split(".")[0] in below, f"{path} imports {name}"


def test_the_reference_lists_exactly_the_exported_names():
    sections = re.split(r"^## ", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)[1:]
    listed = {
        section.split("\n")[0].strip("`"): set(re.findall(r"^\| `(\w+)[`(]", section, re.MULTILINE))
        for section in sections
    }
    for module in (fa, fa.ops, fa.training):
        assert listed[module.__name__] == set(module.__all__)
        assert all(hasattr(module, name) for name in module.__all__)


def test_importing_it_imports_nothing_slow():
    loaded = set(run_python("from float_array import *; print(*sys.modules)").stdout.split())
    slow = {"ml_dtypes", "asyncio", "tqdm", "multiprocessing", "torch", "jax", "dask", "gguf"}
    assert not loaded & {*slow, "huggingface_hub", "distributed", "matplotlib", "zipfile"}
