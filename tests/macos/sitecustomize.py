"""Makes a Python on Linux run the library's macOS code, with the Linux-only calls switched off.

Put this folder on PYTHONPATH, which child processes inherit. Other libraries still see Linux, since
they choose their calls by `sys.platform`. This shows that the macOS code needs only portable calls.
It cannot show how macOS itself behaves.
"""

import importlib
import mmap
import os
import resource
import select
import sys
from importlib.machinery import ModuleSpec, PathFinder

os.environ["FLOAT_ARRAY_TESTS_AS"] = "macos"

_MAX_SOCKET_PATH = 103
_MAX_OPEN_FILES = 256
_LINUX_CALLS = {
    os: "copy_file_range eventfd fdatasync memfd_create pipe2 posix_fadvise posix_fallocate "
    "sched_getaffinity sendfile splice",
    select: "epoll",
}


def _is_library(frame):
    """Return whether a frame is the library's, or belongs to pathlib and was called by it."""
    while frame and (name := str(frame.f_globals.get("__name__"))).startswith("pathlib"):
        frame = frame.f_back
    return frame is not None and name.startswith("float_array")


class _NotForLibrary:
    def __init__(self, function):
        self._function = function

    def __call__(self, *args, **kwargs):
        if _is_library(sys._getframe(1)):
            raise AssertionError(f"macOS has no {self._function.__name__} like that of Linux")
        return self._function(*args, **kwargs)


def _audit(event, args):
    if event in ("open", "os.listdir", "os.scandir"):
        is_linux_only = str(args[0]).startswith(("/proc/", "/sys/", "/dev/shm"))
    elif event in ("socket.bind", "socket.connect") and isinstance(args[1], str | bytes):
        address = os.fsencode(args[1])
        is_linux_only = address.startswith(b"\0") or len(address) > _MAX_SOCKET_PATH
    elif event == "ctypes.dlsym":
        is_linux_only = args[1] in ("memfd_create", "malloc_trim")
        assert not is_linux_only or not _is_library(sys._getframe(3)), f"macOS has no {args[1]}"
        return
    else:
        return
    if is_linux_only and _is_library(sys._getframe(1)):
        raise AssertionError(f"{event}{args} would fail on macOS")


class _Importer:
    """Imports `macos` in place of each `linux` module, and makes spawn the default start method."""

    def find_spec(self, name, path, target=None):
        if name.startswith("float_array.system.") and name.endswith(".linux"):
            return ModuleSpec(name, self)
        if name != "multiprocessing.context":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            module._default_context._default_context = module._concrete_contexts["spawn"]

        spec.loader.exec_module = exec_module
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        name = module.__name__
        sys.modules[name] = importlib.import_module(name.removesuffix("linux") + "macos")


for _module, _names in _LINUX_CALLS.items():
    for _name in set(_names.split()) & set(vars(_module)):
        setattr(_module, _name, _NotForLibrary(getattr(_module, _name)))
for _name in ("MAP_POPULATE", "MADV_HUGEPAGE", "MADV_DONTFORK", "MADV_REMOVE"):
    vars(mmap).pop(_name, None)
_soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(_soft, _MAX_OPEN_FILES), _hard))
sys.addaudithook(_audit)
sys.meta_path.insert(0, _Importer())
