"""Imports on first use, and the stable import paths that pickles refer to."""

import _imp
import importlib
import sys
from typing import Any, TypeVar

from float_array._runtime.cancel_scope import run_shielded

T = TypeVar("T")


def stable_path(target: T) -> T:
    """Make pickles name a class or function as `float_array.<name>`, wherever it is defined.

    Users store pickles, so a pickle must not name a private module that may move. The package's
    `__init__` must provide the name.
    """
    target.__module__ = "float_array"
    return target


def import_lazily(module: str) -> Any:
    """Import one of the library's own modules on first use, and return it.

    The import is shielded from signals, so a signal handler that needs the same module never finds
    it half initialized.
    """
    if module in sys.modules or _imp.lock_held():  # another thread could deadlock on that lock
        return importlib.import_module(module)
    return run_shielded(importlib.import_module, module)


def require_extra(module: str, extra: str, purpose: str) -> Any:
    """Import and return an optional dependency.

    If it is missing, the ModuleNotFoundError says that `purpose` needs it, and which extra installs
    it.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}, which is not installed. Install float-array's "
            f'"{extra}" extra: pip install ".[{extra}]" in its source folder.',
            name=error.name,
        ) from error
