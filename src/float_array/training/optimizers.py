"""The optimizers SGD and Adam, which use the same formulas as torch.

An optimizer object holds only its settings, and the network holds the state. An update never
overwrites the old weights or the old state, because the weights may have been exported, and the
step may still fail.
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

_BLOCK = 1 << 16  # in elements: small enough to stay in the CPU cache during an update


class Parameter(NamedTuple):
    """The values of one weight, and the optimizer's state for that weight."""

    values: NDArray  # read-only and frozen
    moments: tuple[NDArray, ...] = ()  # flat, and at least float32
    steps: int = 0

    def array(self) -> BaseFloatArray:
        """Return a new zero-copy array of the values. No op will overwrite their memory."""
        return wrap(InMemory(self.values))


def at_least_zero(name: str, value: float, below: float = inf) -> float:
    """Return `value` as a Python float, or raise ValueError unless `0 <= value < below`.

    Unlike a NumPy float64, a Python float does not widen the arrays that it is combined with.
    """
    if not 0 <= value < below:
        bound = "" if below == inf else f" and below {below}"
        raise ValueError(f"{name} must be a finite number, at least 0{bound}, not {value}.")
    return float(value)


class Solver(ABC):
    """The base class of the optimizers `SGD` and `Adam`, for use in type annotations."""

    rate: float
    weight_decay: float

    @property
    @abstractmethod
    def _moments(self) -> int:
        """The number of state arrays that the optimizer keeps for each weight."""

    @abstractmethod
    def _compute_step(
        self, out: NDArray, g: NDArray, old: list[NDArray], new: list[NDArray], rate: float, n: int
    ) -> None:
        """Compute the optimizer's update for one block of a weight, from its gradient `g`.

        `n` is the step number, counted from 1, and `old` has the optimizer's state, such as the
        momentum. Writes the new state to `new`, and the amount to subtract from the weight to
        `out`.
        """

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
                old_blocks, new_blocks = [m[block] for m in old], [m[block] for m in new]
                self._compute_step(out, g, old_blocks, new_blocks, rate, steps)
                np.subtract(w, out, out=out)
            result = result.astype(values.dtype, copy=False)
        return Parameter(as_readonly(result.reshape(values.shape), True), tuple(new), steps)

    def _check(self, *names: str) -> None:
        for name in names:
            object.__setattr__(self, name, at_least_zero(name, getattr(self, name)))


@dataclass(frozen=True)
class SGD(Solver):
    """Stochastic gradient descent for a `Network`, with the update rule of `torch.optim.SGD`.

    The object is immutable and holds no training state, so several networks can share it.

    Args:
        rate: The initial learning rate.
        momentum: The momentum factor, or 0 for no momentum.
        weight_decay: The L2 penalty. Each weight, multiplied by this factor, is added to its
            gradient.
        nesterov: Whether to use Nesterov momentum.

    Raises:
        ValueError: A number is negative or not finite, or `nesterov` is set without a momentum.
    """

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

    def _compute_step(
        self, out: NDArray, g: NDArray, old: list[NDArray], new: list[NDArray], rate: float, n: int
    ) -> None:
        if self.momentum:
            velocity = np.multiply(old[0], self.momentum, out=new[0])
            velocity += g
            g = g + self.momentum * velocity if self.nesterov else velocity
        np.multiply(g, rate, out=out)


@dataclass(frozen=True)
class Adam(Solver):
    """The Adam optimizer for a `Network`, with the update rule of `torch.optim.Adam`.

    The object is immutable and holds no training state, so several networks can share it.

    Args:
        rate: The initial learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: A small number that is added to the denominator, to avoid a division by zero.
        weight_decay: The L2 penalty. Each weight, multiplied by this factor, is added to its
            gradient. This is not the decoupled decay of AdamW.

    Raises:
        ValueError: A number is negative or not finite, or `betas` is not a pair of numbers below 1.
    """

    rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    _moments = 2

    def __post_init__(self) -> None:
        self._check("rate", "eps", "weight_decay")
        if len(self.betas) != 2:
            raise ValueError(f"betas must be a pair, such as (0.9, 0.999), not {self.betas}.")
        object.__setattr__(self, "betas", tuple(at_least_zero("A beta", b, 1) for b in self.betas))

    def _compute_step(
        self, out: NDArray, g: NDArray, old: list[NDArray], new: list[NDArray], rate: float, n: int
    ) -> None:
        (beta1, beta2), (mean, square) = self.betas, new
        np.multiply(old[0], beta1, out=mean)
        mean += np.multiply(g, 1 - beta1, out=out)
        np.multiply(old[1], beta2, out=square)
        square += np.multiply(np.square(g, out=out), 1 - beta2, out=out)
        # The second moment's bias correction is moved out of the root, which saves a pass.
        correction = sqrt(1 - beta2**n)
        np.sqrt(square, out=out)
        out += self.eps * correction
        np.divide(mean, out, out=out)
        out *= rate * correction / (1 - beta1**n)
