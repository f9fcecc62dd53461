"""Kernels give infinities and NaN in silence.

A warning would otherwise depend on which thread an op happened to run on.
"""

from collections.abc import Callable
from contextvars import Context
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# NumPy keeps its error state in a context variable. Entering a copy of a context that is set
# already costs a tenth of what np.errstate does.
QUIET = Context()
QUIET.run(np.seterr, all="ignore")


def quietly(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return QUIET.copy().run(fn, *args, **kwargs)
