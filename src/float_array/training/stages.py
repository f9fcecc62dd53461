"""The nodes of a network's graph: one stage for each layer, and one for the loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from float_array import ops
from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, asarray, own, wrap
from float_array.base.dtypes import is_floating
from float_array.errors import DTypeError
from float_array.sources.base import InMemory
from float_array.sources.foreign.protocol import is_array
from float_array.training.backend import check_losses
from float_array.training.layers import Layer
from float_array.training.optimizers import Parameter, Solver
from float_array.training.task import Task, TaskKind
from float_array.weights.weight_map import WeightMap

FORWARD, BACKWARD, WEIGHT_GRADIENT, SOLVE = TaskKind
Arrays = dict[str, BaseFloatArray]


@dataclass
class Pass:
    """What the tasks of one run share. Each takes out what is its own, which frees it early."""

    parameters: dict[str, Parameter]  # the run's own dict, in which solving replaces entries
    labels: BaseFloatArray | None = None  # None for a prediction
    rate: float = 0
    inbox: dict[Task, Any] = field(default_factory=dict)  # the result of each task's one input
    graphs: dict[Task, tuple[BaseFloatArray, Arrays]] = field(default_factory=dict)
    losses: BaseFloatArray | None = None


class LayerStage:
    """Makes a layer's tasks, joins them to those of the stage before, and executes them."""

    call: Pass  # set for the length of a run

    def __init__(self, layer: Layer, solver: Solver, before: "LayerStage | None") -> None:
        self.name, self._fn, self._solver = layer.name, layer.fn, solver
        self.weight_names = {name: f"{layer.name}.{name}" for name in layer.weights}
        self._trained = [name for name, x in layer.weights.items() if is_floating(x.dtype)]
        tasks = self.tasks = {FORWARD: Task(self, FORWARD)}
        if before is not None:
            tasks[FORWARD].add_backward_dep(before.tasks[FORWARD])
            for task in before.gradient_tasks():
                tasks.setdefault(BACKWARD, Task(self, BACKWARD)).add_forward_dep(task)
        if self._trained:
            # Solving makes new arrays, so it need not wait for the backward task to read the old.
            tasks[WEIGHT_GRADIENT], tasks[SOLVE] = Task(self, WEIGHT_GRADIENT), Task(self, SOLVE)
            tasks[WEIGHT_GRADIENT].add_forward_dep(tasks[SOLVE])

    def gradient_tasks(self) -> list[Task]:
        """The tasks that take the gradient which arrives at the output."""
        return [self.tasks[kind] for kind in (BACKWARD, WEIGHT_GRADIENT) if kind in self.tasks]

    def execute_task(self, task: Task) -> None:
        work = (self._forward, self._backward, self._differentiate, self._solve)[task.kind]
        inbox = self.call.inbox
        inbox.update(dict.fromkeys(task.outputs, work(inbox.pop(task))))

    def apply(self, weights: Arrays, x: BaseFloatArray) -> BaseFloatArray:
        """The layer's output, which may be pending."""
        handles = WeightMap({name: _handle(weight) for name, weight in weights.items()})
        return self._checked(self._fn(handles, _handle(x)))

    def _checked(self, y: Any) -> BaseFloatArray:
        if not is_array(y):
            raise DTypeError(f"{quoted(self.name)} returned {type(y).__name__}, not an array.")
        return asarray(y)

    def _forward(self, x: BaseFloatArray) -> BaseFloatArray:
        call = self.call
        weights = {name: call.parameters[full].array() for name, full in self.weight_names.items()}
        if call.labels is None:
            return _settled(self.apply(weights, x))
        trained = {name: ops.variable(weights[name]) for name in self._trained}
        passed = {}
        if BACKWARD in self.tasks and is_floating(x.dtype):
            x = passed["x"] = ops.variable(x)
        y = self.apply(weights | trained, x)
        for task in self.gradient_tasks():
            call.graphs[task] = (y, passed if task.kind == BACKWARD else trained)
        return _settled(y)

    def _backward(self, seed: BaseFloatArray | None) -> BaseFloatArray | None:
        gradient = self._gradients(BACKWARD, seed).get("x")
        return None if gradient is None else _settled(gradient)

    def _differentiate(self, seed: BaseFloatArray | None) -> Arrays:
        return {name: _settled(x) for name, x in self._gradients(WEIGHT_GRADIENT, seed).items()}

    def _gradients(self, kind: TaskKind, seed: BaseFloatArray | None) -> Arrays:
        y, inputs = self.call.graphs.pop(self.tasks[kind])
        if seed is None or not inputs:  # no gradient passes through integers
            return {name: own(np.zeros(x.shape, x.dtype)) for name, x in inputs.items()}
        gradients: Arrays = ops.grad(y, inputs, seed)
        return gradients

    def _solve(self, gradients: Arrays) -> None:
        parameters, rate = self.call.parameters, self.call.rate
        for name in self._trained:
            full, gradient = self.weight_names[name], gradients.pop(name).data()
            parameters[full] = self._solver._update(parameters[full], gradient, rate)


class LossStage(LayerStage):
    """The last stage, where the forward pass turns into the backward pass."""

    def __init__(self, loss: Callable[..., Any], solver: Solver, before: LayerStage) -> None:
        super().__init__(Layer("loss", loss), solver, before)
        self._loss = loss
        self.tasks[FORWARD].add_forward_dep(self.tasks.get(BACKWARD))

    def apply(self, weights: Arrays, x: BaseFloatArray) -> BaseFloatArray:
        labels = self.call.labels
        assert labels is not None
        losses = self._checked(self._loss(_handle(x), _handle(labels)))
        check_losses(losses.shape, len(labels), "Take the mean over every axis but the first.")
        if not is_floating(losses.dtype):
            raise DTypeError(f"The loss function gave {losses.dtype}, which has no gradient.")
        return losses

    def _forward(self, x: BaseFloatArray) -> BaseFloatArray:
        """Keeps the losses, and gives the gradient of their mean."""
        losses = self.call.losses = super()._forward(x)
        return own(np.full(losses.shape, 1 / losses.size, losses.dtype))


def _handle(array: BaseFloatArray) -> BaseFloatArray:
    """Another handle, for a user's function, which may give it up with `allow_inplace`."""
    handle = array.snapshot()
    handle._fa_node = array._fa_node
    return handle


def _settled(array: BaseFloatArray) -> BaseFloatArray:
    """The values, ready, frozen and cut off from the gradient's graph. Waits."""
    return wrap(InMemory(array.snapshot().data()))
