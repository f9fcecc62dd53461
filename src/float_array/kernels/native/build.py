"""Compiles the C files in this folder into shared libraries.

The loops become one library for each CPU instruction set, and bridge.c a library of its own.

`pip install` runs the build, and `python build.py [TARGET]` builds in place. A target is a system
and a processor, such as "linux-aarch64" or "win-amd64". For a target other than this machine, set
CC to a cross compiler. The package's build hook runs before NumPy is installed, so this file
imports only the standard library.
"""

import os
import platform
import sys
from contextlib import suppress

SOURCE_DIR = os.path.dirname(os.path.abspath(__file__))
INCLUDE_DIR = os.path.join(os.path.dirname(os.path.dirname(SOURCE_DIR)), "include")

# The extension of a library, the default compiler and its extra flags, for each operating system.
_POSIX = (".so", "cc", "-fPIC -pthread")
_SYSTEMS = {
    # MinGW's GCC does not align the AVX registers that it saves on the stack (GCC bug 54412).
    # -static links its runtime into the library, since Python does not ship MinGW's DLLs.
    "win": (".dll", "gcc", "-static -Wa,-muse-unaligned-vector-move -Wl,--export-all-symbols"),
}

# Each level requires the ones before it. processor.c finds the highest that the CPU supports.
_PORTABLE = {"portable": ""}
_X86_LEVELS = _PORTABLE | {
    "avx2": "-mavx2 -mf16c",
    "avx512": "-mf16c -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512",
}

# CFLAGS is ignored: -march=native would tie a wheel to one machine, and -ffast-math or a fused
# multiply-add would change the bits.
_FLAGS = "-std=c11 -O3 -shared -ffp-contract=off -fno-trapping-math -fopenmp-simd"
_BRIDGE_FLAGS = "-std=c11 -O2 -shared"


def _this_target() -> str:
    """Return the target that this Python can load, which under emulation is not the hardware's."""
    if sys.platform == "linux":  # the same answer, without the time that importing sysconfig takes
        return f"linux-{platform.machine()}"
    import sysconfig

    parts = sysconfig.get_platform().split("-")
    # A universal Python on macOS is built for several processors, and runs as one of them.
    return f"{parts[0]}-{platform.machine() if parts[0] == 'macosx' else parts[-1]}"


def _system(target: str) -> tuple[str, str, str]:
    return _SYSTEMS.get(target.partition("-")[0], _POSIX)


def _levels(target: str) -> dict[str, str]:
    return _X86_LEVELS if target.endswith(("-x86_64", "-amd64")) else _PORTABLE


def _suffix(target: str) -> str:
    """Return the end of a library's file name. Builds for several targets can share a folder."""
    return f".{target}{_system(target)[0]}"


THIS_TARGET = _this_target()
LEVELS = _levels(THIS_TARGET)


def _sources(*suffixes: str) -> list[str]:
    """Return the paths of the loops' files that have one of these suffixes."""
    names = (name for name in os.listdir(SOURCE_DIR) if name.endswith(suffixes))
    kept = (name for name in names if not name.startswith((".", "bridge")))
    return [os.path.join(SOURCE_DIR, name) for name in sorted(kept)]


def _checksum(settings: str, paths: list[str]) -> str:
    from zlib import crc32

    checksum = crc32(settings.encode())
    for path in paths:
        with open(path, "rb") as file:  # git may check the file out with Windows' line endings
            checksum = crc32(file.read().replace(b"\r\n", b"\n"), checksum)
    return f"{checksum:08x}"


def library_paths(folder: str = SOURCE_DIR, target: str = THIS_TARGET) -> dict[str, str]:
    """Return the path of the compiled C library for each CPU instruction set, such as "avx2".

    Each file name contains a checksum of the C source, so a stale library is never loaded.
    """
    levels, suffix = _levels(target), _suffix(target)
    checksum = _checksum(f"{_FLAGS} {levels} {_system(target)}", _sources(".c", ".h"))
    return {level: os.path.join(folder, f"loops-{checksum}-{level}{suffix}") for level in levels}


def bridge_path(folder: str = SOURCE_DIR, target: str = THIS_TARGET) -> str:
    """Return the path of the compiled bridge.c. Its name contains a checksum of the source."""
    sources = [os.path.join(SOURCE_DIR, name) for name in ("bridge.c", "bridge_threads.h")]
    sources.append(os.path.join(INCLUDE_DIR, "float_array", "abi.h"))
    checksum = _checksum(f"{_BRIDGE_FLAGS} {_system(target)}", sources)
    return os.path.join(folder, f"bridge-{checksum}{_suffix(target)}")


def is_stale() -> bool:
    """Return whether libraries have been built, but from a different version of the C source."""
    built = _sources(_suffix(THIS_TARGET))
    return bool(built) and library_paths(SOURCE_DIR)["portable"] not in built


def build(folder: str = SOURCE_DIR, more_flags: str = "", target: str = THIS_TARGET) -> list[str]:
    """Compile the bridge and the loops for each CPU instruction set, and return the paths.

    It uses $CC, or else cc (gcc on Windows), and removes the target's older libraries from
    `folder`. Raises OSError if there is no compiler, or if compilation fails.
    """
    commands = {
        path: [*f"{_FLAGS} {_levels(target)[level]} {more_flags}".split(), *_sources(".c")]
        for level, path in library_paths(folder, target).items()
    }
    _compile(folder, "loops-", target, commands)
    return [*commands, build_bridge(folder, more_flags, target)]


def build_bridge(folder: str = SOURCE_DIR, more_flags: str = "", target: str = THIS_TARGET) -> str:
    """Compile only the bridge, as `build` does, and return its path."""
    path, flags = bridge_path(folder, target), f"{_BRIDGE_FLAGS} {more_flags}".split()
    source = os.path.join(SOURCE_DIR, "bridge.c")
    _compile(folder, "bridge-", target, {path: [*flags, "-I", INCLUDE_DIR, source]})
    return path


def _compile(folder: str, prefix: str, target: str, commands: dict[str, list[str]]) -> None:
    """Compile each library with its arguments, and remove the target's others with `prefix`."""
    import shlex
    import subprocess
    import tempfile

    _, default, flags = _system(target)
    if target != THIS_TARGET and not os.environ.get("CC"):
        raise OSError(f"a build for {target} needs a cross compiler")
    # The separators of a Windows path would be read as escapes.
    compiler = shlex.split((os.environ.get("CC") or default).replace(os.sep, "/")) + flags.split()
    # Build under temporary names: a process may have a library mapped, or be about to load it.
    with tempfile.TemporaryDirectory(prefix=".build-", dir=folder) as scratch:
        staged = {path: os.path.join(scratch, os.path.basename(path)) for path in commands}
        for path, arguments in commands.items():
            try:
                status = subprocess.call([*compiler, *arguments, "-o", staged[path]])
            except FileNotFoundError:  # Windows' message does not name the program
                raise OSError(f"the compiler {compiler[0]} was not found") from None
            if status:
                raise OSError(f"{compiler[0]} exited with status {status}")
        for path in reversed(commands):  # "portable" last: it marks a complete build
            os.replace(staged[path], path)
    for entry in list(os.scandir(folder)):
        is_ours = entry.name.startswith(prefix) and entry.name.endswith(_suffix(target))
        if is_ours and entry.path not in commands:
            with suppress(PermissionError):  # Windows cannot remove a library that is loaded
                os.remove(entry.path)


if __name__ == "__main__":
    try:
        print(*build(target=sys.argv[1] if sys.argv[1:] else THIS_TARGET), sep="\n")
    except OSError as error:
        sys.exit(f"The kernels were not compiled: {error}. Install a C compiler, or set CC.")
