"""Compiles the C files in this folder into one shared library for each CPU instruction set.

`pip install` runs the build, and running this file as a script builds in place. The package's build
hook runs before NumPy is installed, so this file imports only the standard library.
"""

import os
import platform
import sys

SOURCE_DIR = os.path.dirname(os.path.abspath(__file__))

# Each level requires the ones before it. processor.c finds the highest that the CPU supports.
LEVELS: dict[str, str] = {"portable": ""}
if platform.machine() in ("x86_64", "amd64"):
    LEVELS["avx2"] = "-mavx2 -mf16c"
    LEVELS["avx512"] = "-mf16c -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"

# CFLAGS is ignored: -march=native would tie a wheel to one machine, and -ffast-math or a fused
# multiply-add would change the bits.
_FLAGS = "-std=c11 -O3 -shared -fPIC -ffp-contract=off -fno-trapping-math -fopenmp-simd"


def _sources(*suffixes: str) -> list[str]:
    names = (name for name in os.listdir(SOURCE_DIR) if name.endswith(suffixes) and name[0] != ".")
    return [os.path.join(SOURCE_DIR, name) for name in sorted(names)]


def library_paths(folder: str = SOURCE_DIR) -> dict[str, str]:
    """Return the path of the compiled C library for each CPU instruction set, such as "avx2".

    Each file name contains a checksum of the C source, so a stale library is never loaded.
    """
    from zlib import crc32

    checksum = crc32(f"{_FLAGS} {LEVELS} {platform.machine()}".encode())
    for path in _sources(".c", ".h"):
        with open(path, "rb") as file:
            checksum = crc32(file.read(), checksum)
    return {level: os.path.join(folder, f"loops-{checksum:08x}-{level}.so") for level in LEVELS}


def is_stale() -> bool:
    """Return whether libraries have been built, but from a different version of the C source."""
    built = _sources(".so")
    return bool(built) and library_paths(SOURCE_DIR)["portable"] not in built


def build(folder: str = SOURCE_DIR, more_flags: str = "") -> list[str]:
    """Compile the C kernels into one shared library per CPU instruction set, and return the paths.

    It uses $CC or cc, and removes libraries of older builds from `folder`. Raises OSError if there
    is no compiler, or if compilation fails.
    """
    import shlex
    import subprocess
    import tempfile

    paths = library_paths(folder)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # Build under temporary names: a process may have a library mapped, or be about to load it.
    with tempfile.TemporaryDirectory(prefix=".build-", dir=folder) as scratch:
        for level, flags in LEVELS.items():
            options = f"{_FLAGS} {flags} {more_flags}".split()
            command = [*compiler, *options, *_sources(".c"), "-o", os.path.join(scratch, level)]
            if status := subprocess.call(command):
                raise OSError(f"{compiler[0]} exited with status {status}")
        for level, path in reversed(paths.items()):  # "portable" last: it marks a complete build
            os.replace(os.path.join(scratch, level), path)
    for entry in list(os.scandir(folder)):
        if entry.name.startswith("loops-") and entry.path not in paths.values():
            os.remove(entry.path)
    return list(paths.values())


if __name__ == "__main__":
    try:
        print(*build(), sep="\n")
    except OSError as error:
        sys.exit(f"The kernels were not compiled: {error}. Install gcc or clang, or set CC.")
