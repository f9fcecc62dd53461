"""Compile the C files here, into one plain shared library for each level of instructions.

`pip install` does it, and running this file does it in place. The package's build hook runs it
before NumPy is installed, so it imports the standard library alone.
"""

import os
import platform
import sys

HERE = os.path.dirname(os.path.abspath(__file__))

# Each needs all that those before it need; processor.c tells how far a processor gets.
LEVELS: dict[str, str] = {"portable": ""}
if platform.machine() in ("x86_64", "amd64"):
    LEVELS["avx2"] = "-mavx2 -mf16c"
    LEVELS["avx512"] = "-mf16c -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"

# CFLAGS is ignored: -march=native would tie a wheel to one machine, and -ffast-math or a fused
# multiply-add would change the bits.
_FLAGS = "-std=c11 -O3 -shared -fPIC -ffp-contract=off -fno-trapping-math -fopenmp-simd"


def _sources(*suffixes: str) -> list[str]:
    names = (name for name in os.listdir(HERE) if name.endswith(suffixes) and name[0] != ".")
    return [os.path.join(HERE, name) for name in sorted(names)]


def library_paths(folder: str = HERE) -> dict[str, str]:
    """By level. The names hold a checksum of the source, so a stale library is never found."""
    from zlib import crc32

    checksum = crc32(f"{_FLAGS} {LEVELS} {platform.machine()}".encode())
    for path in _sources(".c", ".h"):
        with open(path, "rb") as file:
            checksum = crc32(file.read(), checksum)
    return {level: os.path.join(folder, f"loops-{checksum:08x}-{level}.so") for level in LEVELS}


def is_stale() -> bool:
    """Whether there are libraries here, but of another source."""
    built = _sources(".so")
    return bool(built) and library_paths(HERE)["portable"] not in built


def build(folder: str = HERE, more_flags: str = "") -> list[str]:
    """Compile with $CC or cc, remove stale libraries, and return the paths of the new ones.

    Raises OSError if there is no compiler, or it fails.
    """
    import shlex
    import subprocess
    import tempfile

    paths = library_paths(folder)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # By way of another name: a process may have the library mapped, or be about to load it.
    with tempfile.TemporaryDirectory(prefix=".build-", dir=folder) as scratch:
        for level, flags in LEVELS.items():
            options = f"{_FLAGS} {flags} {more_flags}".split()
            command = [*compiler, *options, *_sources(".c"), "-o", os.path.join(scratch, level)]
            if status := subprocess.call(command):
                raise OSError(f"{compiler[0]} ended with status {status}")
        for level, path in reversed(paths.items()):  # the first is the sign that all are there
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
