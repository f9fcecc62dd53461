"""Compiles the C files in this folder into shared libraries.

The loops become one library for each CPU instruction set, and bridge.c a library of its own.

`pip install` runs the build, and running this file as a script builds in place. The package's build
hook runs before NumPy is installed, so this file imports only the standard library.
"""

import os
import platform
import sys

SOURCE_DIR = os.path.dirname(os.path.abspath(__file__))
INCLUDE_DIR = os.path.join(os.path.dirname(os.path.dirname(SOURCE_DIR)), "include")

# Each level requires the ones before it. processor.c finds the highest that the CPU supports.
LEVELS: dict[str, str] = {"portable": ""}
if platform.machine() in ("x86_64", "amd64"):
    LEVELS["avx2"] = "-mavx2 -mf16c"
    LEVELS["avx512"] = "-mf16c -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"

# CFLAGS is ignored: -march=native would tie a wheel to one machine, and -ffast-math or a fused
# multiply-add would change the bits.
_FLAGS = "-std=c11 -O3 -shared -fPIC -ffp-contract=off -fno-trapping-math -fopenmp-simd"
_BRIDGE_FLAGS = "-std=c11 -O2 -shared -fPIC -pthread"


def _sources(*suffixes: str) -> list[str]:
    """Return the paths of the loops' files that have one of these suffixes."""
    names = (name for name in os.listdir(SOURCE_DIR) if name.endswith(suffixes))
    kept = (name for name in names if not name.startswith((".", "bridge")))
    return [os.path.join(SOURCE_DIR, name) for name in sorted(kept)]


def _checksum(settings: str, paths: list[str]) -> str:
    from zlib import crc32

    checksum = crc32(f"{settings} {platform.machine()}".encode())
    for path in paths:
        with open(path, "rb") as file:
            checksum = crc32(file.read(), checksum)
    return f"{checksum:08x}"


def library_paths(folder: str = SOURCE_DIR) -> dict[str, str]:
    """Return the path of the compiled C library for each CPU instruction set, such as "avx2".

    Each file name contains a checksum of the C source, so a stale library is never loaded.
    """
    checksum = _checksum(f"{_FLAGS} {LEVELS}", _sources(".c", ".h"))
    return {level: os.path.join(folder, f"loops-{checksum}-{level}.so") for level in LEVELS}


def bridge_path(folder: str = SOURCE_DIR) -> str:
    """Return the path of the compiled bridge.c. Its name contains a checksum of the source."""
    sources = [os.path.join(SOURCE_DIR, "bridge.c"), os.path.join(INCLUDE_DIR, "float_array/abi.h")]
    return os.path.join(folder, f"bridge-{_checksum(_BRIDGE_FLAGS, sources)}.so")


def is_stale() -> bool:
    """Return whether libraries have been built, but from a different version of the C source."""
    built = _sources(".so")
    return bool(built) and library_paths(SOURCE_DIR)["portable"] not in built


def build(folder: str = SOURCE_DIR, more_flags: str = "") -> list[str]:
    """Compile the bridge and the loops for each CPU instruction set, and return the paths.

    It uses $CC or cc, and removes libraries of older builds from `folder`. Raises OSError if there
    is no compiler, or if compilation fails.
    """
    commands = {
        path: [*f"{_FLAGS} {LEVELS[level]} {more_flags}".split(), *_sources(".c")]
        for level, path in library_paths(folder).items()
    }
    _compile(folder, "loops-", commands)
    return [*commands, build_bridge(folder, more_flags)]


def build_bridge(folder: str = SOURCE_DIR, more_flags: str = "") -> str:
    """Compile only the bridge, as `build` does, and return its path."""
    path, flags = bridge_path(folder), f"{_BRIDGE_FLAGS} {more_flags}".split()
    source = os.path.join(SOURCE_DIR, "bridge.c")
    _compile(folder, "bridge-", {path: [*flags, "-I", INCLUDE_DIR, source]})
    return path


def _compile(folder: str, prefix: str, commands: dict[str, list[str]]) -> None:
    """Compile each library with its arguments, and remove other files that start with `prefix`."""
    import shlex
    import subprocess
    import tempfile

    compiler = shlex.split(os.environ.get("CC") or "cc")
    # Build under temporary names: a process may have a library mapped, or be about to load it.
    with tempfile.TemporaryDirectory(prefix=".build-", dir=folder) as scratch:
        staged = {path: os.path.join(scratch, os.path.basename(path)) for path in commands}
        for path, arguments in commands.items():
            if status := subprocess.call([*compiler, *arguments, "-o", staged[path]]):
                raise OSError(f"{compiler[0]} exited with status {status}")
        for path in reversed(commands):  # "portable" last: it marks a complete build
            os.replace(staged[path], path)
    for entry in list(os.scandir(folder)):
        if entry.name.startswith(prefix) and entry.path not in commands:
            os.remove(entry.path)


if __name__ == "__main__":
    try:
        print(*build(), sep="\n")
    except OSError as error:
        sys.exit(f"The kernels were not compiled: {error}. Install gcc or clang, or set CC.")
