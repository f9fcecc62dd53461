"""Optional dependencies, imported on first use."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or raise an ImportError that says which extra `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}, which is not installed. Install float-array's "
            f'"{extra}" extra: pip install ".[{extra}]" in its source folder.',
            name=error.name,
        ) from error
