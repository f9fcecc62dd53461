"""`Network`, a sequence of layers whose training step runs as a graph of parallel tasks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from float_array import ops
from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, asarray, wrap, wrap_owned
from float_array.base.dtypes import is_floating
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError, ShapeError
from float_array.sources.base import InMemory
from float_array.sources.foreign.protocol import is_array
from float_array.training.backend import NoValuesError, OrderedBackend, check_losses, placeholder
from float_array.training.layers import Layer
from float_array.training.optimizers import Parameter, Solver
from float_array.training.schedule import Schedule
from float_array.training.task import Task, TaskKind
from float_array.weights.weight_map import WeightMap

FORWARD, BACKWARD, WEIGHT_GRADIENT, SOLVE = TaskKind
Arrays = dict[str, BaseFloatArray]


@dataclass
class _RunState:
    """The data that the tasks of one training step or prediction share.

    Each task removes its entries when it uses them, so that arrays are freed early.
    """

    parameters: dict[str, Parameter]  # in a training step, a copy in which updates replace entries
    labels: BaseFloatArray | None = None  # None for a prediction
    rate: float = 0
    inbox: dict[Task, Any] = field(default_factory=dict)  # the input value of each task
    graphs: dict[Task, tuple[BaseFloatArray, Arrays]] = field(default_factory=dict)
    losses: BaseFloatArray | None = None


class _LayerStage:
    """One layer of a `Network`, with its forward, backward, weight-gradient and update tasks.

    It creates those tasks, makes them depend on the tasks of the `previous` layer, and executes
    them.
    """

    state: _RunState  # set only while a run is in progress

    def __init__(self, layer: Layer, solver: Solver, previous: "_LayerStage | None") -> None:
        self.name, self._fn, self._solver = layer.name, layer.fn, solver
        self.weight_names = {name: f"{layer.name}.{name}" for name in layer.weights}
        self._trained = [name for name, x in layer.weights.items() if is_floating(x.dtype)]
        tasks = self.tasks = {FORWARD: Task(self, FORWARD)}
        if previous is not None:
            tasks[FORWARD].add_backward_dep(previous.tasks[FORWARD])
            for task in previous.gradient_tasks():
                tasks.setdefault(BACKWARD, Task(self, BACKWARD)).add_forward_dep(task)
        if self._trained:
            # An update makes new arrays, so it can run while the backward task reads the old ones.
            tasks[WEIGHT_GRADIENT], tasks[SOLVE] = Task(self, WEIGHT_GRADIENT), Task(self, SOLVE)
            tasks[WEIGHT_GRADIENT].add_forward_dep(tasks[SOLVE])

    def gradient_tasks(self) -> list[Task]:
        """Return the tasks that need the gradient with respect to this layer's output."""
        return [self.tasks[kind] for kind in (BACKWARD, WEIGHT_GRADIENT) if kind in self.tasks]

    def execute_task(self, task: Task) -> None:
        work = (self._forward, self._backward, self._weight_gradients, self._solve)[task.kind]
        inbox = self.state.inbox
        inbox.update(dict.fromkeys(task.outputs, work(inbox.pop(task))))

    def apply(self, weights: Arrays, x: BaseFloatArray) -> BaseFloatArray:
        """Return the layer's output for `x`, which may be pending."""
        handles = WeightMap({name: _new_handle(weight) for name, weight in weights.items()})
        return self._checked(self._fn(handles, _new_handle(x)))

    def _checked(self, y: Any) -> BaseFloatArray:
        if not is_array(y):
            raise DTypeError(f"{quoted(self.name)} returned {type(y).__name__}, not an array.")
        return asarray(y)

    def _forward(self, x: BaseFloatArray) -> BaseFloatArray:
        state = self.state
        weights = {name: state.parameters[key].array() for name, key in self.weight_names.items()}
        if state.labels is None:
            return _detached(self.apply(weights, x))
        trained = {name: ops.variable(weights[name]) for name in self._trained}
        input_vars = {}
        if BACKWARD in self.tasks and is_floating(x.dtype):
            x = input_vars["x"] = ops.variable(x)
        y = self.apply(weights | trained, x)
        for task in self.gradient_tasks():
            state.graphs[task] = (y, input_vars if task.kind == BACKWARD else trained)
        return _detached(y)

    def _backward(self, output_grad: BaseFloatArray | None) -> BaseFloatArray | None:
        gradient = self._gradients(BACKWARD, output_grad).get("x")
        return None if gradient is None else _detached(gradient)

    def _weight_gradients(self, output_grad: BaseFloatArray | None) -> Arrays:
        gradients = self._gradients(WEIGHT_GRADIENT, output_grad)
        return {name: _detached(x) for name, x in gradients.items()}

    def _gradients(self, kind: TaskKind, output_grad: BaseFloatArray | None) -> Arrays:
        y, inputs = self.state.graphs.pop(self.tasks[kind])
        if output_grad is None or not inputs:  # no gradient passes through integers
            return {name: wrap_owned(np.zeros(x.shape, x.dtype)) for name, x in inputs.items()}
        gradients: Arrays = ops.grad(y, inputs, output_grad)
        return gradients

    def _solve(self, gradients: Arrays) -> None:
        parameters, rate = self.state.parameters, self.state.rate
        for name in self._trained:
            full_name, gradient = self.weight_names[name], gradients.pop(name).data()
            parameters[full_name] = self._solver._update(parameters[full_name], gradient, rate)


class _LossStage(_LayerStage):
    """The loss function as the last layer of a `Network`, where the backward pass starts."""

    def __init__(self, loss: Callable[..., Any], solver: Solver, previous: _LayerStage) -> None:
        super().__init__(Layer("loss", loss), solver, previous)
        self._loss = loss
        self.tasks[FORWARD].add_forward_dep(self.tasks.get(BACKWARD))

    def apply(self, weights: Arrays, x: BaseFloatArray) -> BaseFloatArray:
        labels = self.state.labels
        assert labels is not None
        losses = self._checked(self._loss(_new_handle(x), _new_handle(labels)))
        check_losses(losses.shape, len(labels), "Take the mean over every axis but the first.")
        if not is_floating(losses.dtype):
            raise DTypeError(f"The loss function gave {losses.dtype}, which has no gradient.")
        return losses

    def _forward(self, x: BaseFloatArray) -> BaseFloatArray:
        """Compute and store each example's loss from the network's output `x`.

        Returns the gradient of the mean loss with respect to those losses, which starts the
        backward pass.
        """
        losses = self.state.losses = super()._forward(x)
        return wrap_owned(np.full(losses.shape, 1 / losses.size, losses.dtype))


def _new_handle(array: BaseFloatArray) -> BaseFloatArray:
    """Return a new array object with the values and the gradient-graph node of `array`.

    A user's layer can donate it to an op with `allow_inplace`, and `array` stays readable.
    """
    handle = array.snapshot()
    handle._fa_node = array._fa_node
    return handle


def _detached(array: BaseFloatArray) -> BaseFloatArray:
    """Block until `array` is ready, and return its values frozen and outside the gradient graph."""
    return wrap(InMemory(array.snapshot().data()))


class Network(OrderedBackend):
    """A sequence of layers that is trained to minimize the mean of `loss(output, labels)`.

    Each weight is named `<layer name>.<weight name>`. The constructor blocks until the initial
    weights are ready. Training changes neither the Layer objects nor the optimizer, so several
    networks can share them.

    Args:
        layers: The layers, in the order in which they are applied.
        loss: A function `loss(output, labels)`, written with `fa.ops`, that returns one
            floating-point value for each example.
        solver: The optimizer, either `SGD(...)` or `Adam(...)`.

    Raises:
        DTypeError: An argument has the wrong type.
        ShapeError: Two weights have the same full name.
        ValueError: There are no layers.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        loss: Callable[[BaseFloatArray, BaseFloatArray], Any],
        solver: Solver,
    ) -> None:
        if not callable(loss) or not isinstance(solver, Solver):
            raise DTypeError(
                "After its layers, a Network takes a loss function and SGD(...) or Adam(...), "
                f"not {type(loss).__name__} and {type(solver).__name__}."
            )
        stages: list[_LayerStage] = []
        weights = WeightMap()
        for layer in layers:
            if not isinstance(layer, Layer):
                raise DTypeError(f"Expected a Layer, not {type(layer).__name__}: Layer(name, fn).")
            stages.append(_LayerStage(layer, solver, stages[-1] if stages else None))
            for name, full_name in stages[-1].weight_names.items():
                if full_name in weights:
                    raise ShapeError(f"Two weights are named {quoted(full_name)}. Rename a layer.")
                weights[full_name] = layer.weights[name]
        if not stages:
            raise ValueError("A Network needs at least one layer.")
        super().__init__({name: as_spec(array) for name, array in weights.items()})
        self._parameters = {name: Parameter(x) for name, x in weights.materialize().data().items()}
        self._rate = solver.rate
        self._stages = [*stages, _LossStage(loss, solver, stages[-1])]
        self._prediction = Schedule(stage.tasks[FORWARD] for stage in stages)
        self._step = Schedule(task for stage in self._stages for task in stage.tasks.values())

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"_line": "_queue", "_outputs": "_output_specs"}  # in pickles of release 0.2
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    def _infer(self, spec: Spec) -> Spec | None:
        for stage in self._stages[:-1]:
            names = stage.weight_names.items()
            weights = {name: placeholder(self._specs[full_name]) for name, full_name in names}
            try:
                spec = as_spec(stage.apply(weights, placeholder(spec)))
            except NoValuesError:
                return None
        return spec

    def _train(self, x: BaseFloatArray, labels: BaseFloatArray) -> BaseFloatArray:
        state = self._run(self._step, _RunState(dict(self._parameters), labels, self._rate), x)
        self._parameters = state.parameters  # commit last, so that a failed step changes nothing
        assert state.losses is not None
        return state.losses

    def _predict(self, x: BaseFloatArray) -> BaseFloatArray:
        state = self._run(self._prediction, _RunState(self._parameters), x)
        output: BaseFloatArray = state.inbox[self._stages[-1].tasks[FORWARD]]
        return output

    def _export(self) -> dict[str, BaseFloatArray]:
        return {name: parameter.array() for name, parameter in self._parameters.items()}

    def _import(self, weights: WeightMap) -> None:
        new = weights.data()
        self._parameters = {n: old._replace(values=new[n]) for n, old in self._parameters.items()}

    def _set_rate(self, rate: float) -> None:
        self._rate = rate

    def _run(self, schedule: Schedule, state: _RunState, x: BaseFloatArray) -> _RunState:
        state.inbox[self._stages[0].tasks[FORWARD]] = x
        for stage in self._stages:
            stage.state = state
        try:
            schedule._run_inline()
        finally:
            for stage in self._stages:  # stages and tasks form cycles, which must not hold arrays
                del stage.state
        return state
