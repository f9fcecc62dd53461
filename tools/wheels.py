"""Builds the source distribution and the wheels into dist/, on Linux x86-64.

The three wheels with kernels are cross-compiled. A pure wheel serves all other platforms. Every
wheel is built from the source distribution, which shows that the source distribution is complete.
"""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from tools.programs import ROOT, WORK, conda_environment, require, run

COMPILERS = {
    "linux-x86_64": "x86_64-linux-gnu-gcc",
    "linux-aarch64": "aarch64-linux-gnu-gcc",
    "win-amd64": "x86_64-w64-mingw32-gcc",
}
_GLIBC = "2.17"
_CONDA_PLATFORMS = {"linux-x86_64": "linux-64", "linux-aarch64": "linux-aarch64"}


def _old_glibc_flags(target: str) -> list[str]:
    """Return the compiler flags that use an old glibc, because a library needs the glibc that it
    was linked against, or a newer one.
    """
    platform = _CONDA_PLATFORMS[target]
    folder = conda_environment(WORK / f"glibc-{target}", platform, f"sysroot_{platform}={_GLIBC}")
    (root,) = folder.glob("*/sysroot")
    # Debian's compilers search their own folders before those of --sysroot.
    libraries = [f"-{flag}{root}/usr/lib64" for flag in "BL"]
    return [f"--sysroot={root}", "-isystem", f"{root}/usr/include", *libraries]


def _build(kind: str, source: Path, folder: Path, **settings: str) -> Path:
    """Build a "wheel" or an "sdist" in the empty `folder`, and return its path."""
    options = ["--no-isolation", f"--{kind}", f"--outdir={folder}"]
    run([sys.executable, "-m", "build", *options, source], **settings)
    (path,) = folder.iterdir()
    return path


def build_wheel(target: str, folder: Path, source: Path = ROOT) -> Path:
    """Build the wheel with kernels for a target into `folder`, and return its path.

    Exits if the kernels do not compile, or if a Linux wheel fails auditwheel's check.
    """
    require(COMPILERS[target])
    is_linux = target in _CONDA_PLATFORMS
    compiler = shlex.join([COMPILERS[target], *(_old_glibc_flags(target) if is_linux else [])])
    with tempfile.TemporaryDirectory() as scratch:
        wheel = _build("wheel", source, Path(scratch, "a"), CC=compiler, FLOAT_ARRAY_TARGET=target)
        if is_linux:
            # auditwheel names the wheel after the oldest manylinux policy that it complies with.
            repair = [sys.executable, "-m", "auditwheel", "repair", "--plat=auto"]
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for patchelf
            run([*repair, f"--wheel-dir={scratch}/b", wheel], PATH=path)
            (wheel,) = Path(scratch, "b").iterdir()
            if f"manylinux_{_GLIBC.replace('.', '_')}_" not in wheel.name:
                sys.exit(f"{wheel.name} needs a newer system than one with glibc {_GLIBC}.")
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, folder))


def main() -> None:
    require(*COMPILERS.values(), "micromamba")
    dist = ROOT / "dist"
    dist.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sdist = _build("sdist", ROOT, scratch / "sdist")
        shutil.unpack_archive(sdist, scratch)
        source = scratch / sdist.name.removesuffix(".tar.gz")
        pure = _build("wheel", source, scratch / "pure", HATCH_BUILD_NO_HOOKS="1")
        wheels = [build_wheel(target, scratch, source) for target in COMPILERS]
        for path in (sdist, pure, *wheels):
            print(shutil.copy(path, dist))


if __name__ == "__main__":
    main()
