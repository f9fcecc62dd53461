"""The rules that turn a gradient into new weights. They follow torch's formulas.

A solver is only its settings. The network keeps the state, and no update writes to the old
weights or the old state: they may have been exported, and the step may yet fail.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import allocate, as_readonly
from float_array.ops.promotion import accumulator
from float_array.sources.base import InMemory

_BLOCK = 1 << 16  # elements; a block of each array stays in the cache through all its passes


class Parameter(NamedTuple):
    """One weight, and the solver's state for it."""

    values: NDArray  # sealed
    moments: tuple[NDArray, ...] = ()  # flat, and at least float32
    steps: int = 0

    def array(self) -> BaseFloatArray:
        """A new handle on the values, whose memory no op will reuse."""
        return wrap(InMemory(self.values))


def at_least_zero(name: str, value: float, below: float = inf) -> float:
    """`value` as a Python float, which widens no array."""
    if not 0 <= value < below:
        bound = "" if below == inf else f" and below {below}"
        raise ValueError(f"{name} is a finite number, at least 0{bound}, not {value}.")
    return float(value)


class Solver(ABC):
    rate: float
    weight_decay: float

    @property
    @abstractmethod
    def _moments(self) -> int:
        """How many arrays of state each weight has."""

    @abstractmethod
    def _change(
        self, out: NDArray, g: NDArray, old: list[NDArray], new: list[NDArray], rate: float, n: int
    ) -> None:
        """For one block of step `n`, fill the `new` moments, and `out` with what to subtract."""

    def _update(self, parameter: Parameter, gradient: NDArray, rate: float) -> Parameter:
        values, steps = parameter.values, parameter.steps + 1
        weights, gradient = values.reshape(-1), gradient.reshape(-1)
        dtype = accumulator(values.dtype)
        old = parameter.moments or [np.zeros(values.size, dtype) for _ in range(self._moments)]
        new = [np.empty(values.size, dtype) for _ in old]
        result = allocate(weights.shape, dtype)
        with np.errstate(all="ignore"):  # a step that diverges gives inf or NaN, as an op does
            for start in range(0, values.size, _BLOCK):
                block = slice(start, start + _BLOCK)
                w, g = weights[block].astype(dtype, copy=False), gradient[block]
                g, out = g.astype(dtype, copy=False), result[block]
                if self.weight_decay:
                    g = g + self.weight_decay * w
                self._change(out, g, [m[block] for m in old], [m[block] for m in new], rate, steps)
                np.subtract(w, out, out=out)
            result = result.astype(values.dtype, copy=False)
        return Parameter(as_readonly(result.reshape(values.shape), True), tuple(new), steps)

    def _check(self, *names: str) -> None:
        for name in names:
            object.__setattr__(self, name, at_least_zero(name, getattr(self, name)))


@dataclass(frozen=True)
class SGD(Solver):
    """Gradient descent, as `torch.optim.SGD`. Raises ValueError for a setting out of range."""

    rate: float
    momentum: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    def __post_init__(self) -> None:
        self._check("rate", "momentum", "weight_decay")
        if self.nesterov and not self.momentum:
            raise ValueError("Nesterov's method needs a momentum, such as momentum=0.9.")

    @property
    def _moments(self) -> int:
        return 1 if self.momentum else 0

    def _change(
        self, out: NDArray, g: NDArray, old: list[NDArray], new: list[NDArray], rate: float, n: int
    ) -> None:
        if self.momentum:
            velocity = np.multiply(old[0], self.momentum, out=new[0])
            velocity += g
            g = g + self.momentum * velocity if self.nesterov else velocity
        np.multiply(g, rate, out=out)


@dataclass(frozen=True)
class Adam(Solver):
    """Adam, as `torch.optim.Adam`. Raises ValueError for a setting out of range."""

    rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0

    def __post_init__(self) -> None:
        self._check("rate", "eps", "weight_decay")
        if len(self.betas) != 2:
            raise ValueError(f"betas is a pair, such as (0.9, 0.999), not {self.betas}.")
        object.__setattr__(self, "betas", tuple(at_least_zero("A beta", b, 1) for b in self.betas))

    @property
    def _moments(self) -> int:
        return 2

    def _change(
        self, out: NDArray, g: NDArray, old: list[NDArray], new: list[NDArray], rate: float, n: int
    ) -> None:
        (first, second), (mean, square) = self.betas, new
        np.multiply(old[0], first, out=mean)
        mean += np.multiply(g, 1 - first, out=out)
        np.multiply(old[1], second, out=square)
        square += np.multiply(np.square(g, out=out), 1 - second, out=out)
        # The second moment's bias correction is moved out of the root, which saves a pass.
        correction = sqrt(1 - second**n)
        np.sqrt(square, out=out)
        out += self.eps * correction
        np.divide(mean, out, out=out)
        out *= rate * correction / (1 - first**n)
