import ast
import graphlib
import re

import pytest

import float_array as fa
from float_array import system
from tests.support import ROOT, run_python

LAYERS = [
    "errors",
    "system",
    "_runtime",
    "base",
    "kernels",
    "storage",
    "sources",
    "arrays",
    "weights",
    "formats",
    "workers",
    "ops",
    "frameworks",
    "hf",
    "checkpoints",
    "models",
    "channel",
    "training",
    "cli",
    "typing",
    "_old_pickles",
    "__init__",
    "__main__",
]
MODULES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts): ast.parse(path.read_text())
    for path in (ROOT / "src/float_array").rglob("*.py")
}


def named_in(node):
    """What an import statement names, or a string that could be given to `import_module`."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "an import is relative"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and "." in node.value:
        return [name for name in (node.value, f"float_array.{node.value}") if name in MODULES]
    return []


def imports_of(tree):
    """The files of ours that a file imports: at its top, in a function, for types, or by string."""
    found = set()
    for name in (name for node in ast.walk(tree) for name in named_in(node)):
        parent = name.rpartition(".")[0]
        files = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        found.add(next((file for file in files if file in MODULES), None))
    return found - {None}


def test_the_search_for_imports_misses_no_way_of_writing_one():
    code = """
import float_array.errors
from float_array import ops
def late():
    from float_array.cli.main import main
    import_module("float_array.workers.submit")
"""
    names = {"errors", "ops.__init__", "cli.main", "workers.submit"}
    assert imports_of(ast.parse(code)) == {f"float_array.{name}" for name in names}


def test_imports_go_down_the_layers_only():
    for module, tree in MODULES.items():
        below = LAYERS[: LAYERS.index(module.split(".")[1]) + 1]
        for other in imports_of(tree):
            assert other.split(".")[1] in below, f"{module} imports {other}"


def test_no_files_import_each_other_in_a_circle():
    graph = {module: imports_of(tree) - {module} for module, tree in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()
    graph["float_array.errors"] = {"float_array.arrays.base"}
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_only_the_top_of_the_package_builds_the_name_of_a_module():
    for module, tree in MODULES.items():
        built = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
        hidden = [text for text in built if re.match(r"f.(float_array\.|\{__package__)", text)]
        assert not hidden or module.split(".")[1] in ("__init__", "_old_pickles"), (module, hidden)


PLATFORM_MODULES = {
    "fcntl",
    "resource",
    "select",
    "termios",
    "pwd",
    "grp",
    "msvcrt",
    "winreg",
    "_winapi",
}
PLATFORM_CALLS = re.compile(
    r"os\.(p(read|write)v?|posix_\w+|sendfile|copy_file_range|memfd_create|pipe2|uname|sched_\w+"
    r"|open|kill|register_at_fork|fork|fch(own|mod)"
    r"|fdatasync|major|minor|get[eu]+id|sysconf"
    r"|O_(?!RDONLY|WRONLY|RDWR|CREAT|EXCL|TRUNC|APPEND)\w+)$"
    r"|sys\.platform$|os\.name$|platform\.system|.*\.winerror$|ctypes\.([Ww]in|oledll)"
    r"|mmap\.(MAP|PROT|MADV)_|socket\.(AF_UNIX|send_fds|recv_fds)|.*\.madvise$"
)


def platform_uses(tree):
    """The imports, calls, flags and paths in a file that not every operating system has."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in named_in(node):
                if name.partition(".")[0] in PLATFORM_MODULES or PLATFORM_CALLS.match(name):
                    yield name
        elif isinstance(node, ast.Attribute) and PLATFORM_CALLS.match(ast.unparse(node)):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("/proc/"):
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node).startswith("ctypes.CDLL(None"):
            yield "libc"


def test_only_the_system_package_makes_calls_that_differ_by_platform():
    found = {module: set(platform_uses(tree)) for module, tree in MODULES.items()}
    assert {"fcntl", "os.pwrite", "os.O_DSYNC"} <= found["float_array.system.posix"]
    assert {"libc", "/proc/self/mountinfo"} <= found["float_array.system.linux"]
    outside = {name: uses for name, uses in found.items() if uses and ".system." not in name}
    # The build script runs before the package is installed, so it cannot import `system`.
    assert outside == {"float_array.kernels.native.build": {"sys.platform"}}


def test_every_platform_defines_each_system_call_with_the_same_signature():
    def signatures(*files):
        nodes = (node for file in files for node in MODULES[f"float_array.system.{file}"].body)
        return {
            node.name: (ast.unparse(node.args), ast.unparse(node.returns))
            for node in nodes
            if isinstance(node, ast.FunctionDef) and node.name in system.__all__
        }

    linux = signatures("posix", "linux")
    assert {*linux} == {name for name in system.__all__ if name.islower()}
    assert signatures("posix", "macos") == linux == signatures("windows")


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
    at_first = set(run_python("print(*sys.modules)").stdout.split())
    assert not at_first & {"socket", "shutil", "signal", "sysconfig", "subprocess"}
