"""Layers, a loss and a solver as one graph of tasks."""

from collections.abc import Callable, Iterable
from typing import Any

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError, ShapeError
from float_array.training.backend import NoValuesError, OrderedBackend, placeholder
from float_array.training.layers import Layer
from float_array.training.optimizers import Parameter, Solver
from float_array.training.schedule import Schedule
from float_array.training.stages import FORWARD, LayerStage, LossStage, Pass
from float_array.weights.weight_map import WeightMap


class Network(OrderedBackend):
    """Layers in a row, trained to minimize the mean of `loss(output, labels)`.

    Its weights are named `layer.param`. It waits for those that are pending, and changes neither
    the layers nor the solver, so networks can share them.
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
        stages: list[LayerStage] = []
        weights = WeightMap()
        for layer in layers:
            if not isinstance(layer, Layer):
                raise DTypeError(f"Expected a Layer, not {type(layer).__name__}: Layer(name, fn).")
            stages.append(LayerStage(layer, solver, stages[-1] if stages else None))
            for name, full in stages[-1].weight_names.items():
                if full in weights:
                    raise ShapeError(f"Two weights are named {quoted(full)}. Rename one's layer.")
                weights[full] = layer.weights[name]
        if not stages:
            raise ValueError("A Network needs at least one layer.")
        super().__init__({name: as_spec(array) for name, array in weights.items()})
        self._parameters = {name: Parameter(x) for name, x in weights.materialize().data().items()}
        self._rate = solver.rate
        self._stages = [*stages, LossStage(loss, solver, stages[-1])]
        self._prediction = Schedule(stage.tasks[FORWARD] for stage in stages)
        self._step = Schedule(task for stage in self._stages for task in stage.tasks.values())

    def _infer(self, given: Spec) -> Spec | None:
        for stage in self._stages[:-1]:
            names = stage.weight_names.items()
            weights = {name: placeholder(self._specs[full]) for name, full in names}
            try:
                given = as_spec(stage.apply(weights, placeholder(given)))
            except NoValuesError:
                return None
        return given

    def _train(self, x: BaseFloatArray, labels: BaseFloatArray) -> BaseFloatArray:
        call = self._run(self._step, Pass(dict(self._parameters), labels, self._rate), x)
        self._parameters = call.parameters  # only now, so that a failed step changes nothing
        assert call.losses is not None
        return call.losses

    def _predict(self, x: BaseFloatArray) -> BaseFloatArray:
        call = self._run(self._prediction, Pass(self._parameters), x)
        output: BaseFloatArray = call.inbox[self._stages[-1].tasks[FORWARD]]
        return output

    def _export(self) -> dict[str, BaseFloatArray]:
        return {name: parameter.array() for name, parameter in self._parameters.items()}

    def _import(self, weights: WeightMap) -> None:
        new = weights.data()
        self._parameters = {n: old._replace(values=new[n]) for n, old in self._parameters.items()}

    def _set_rate(self, rate: float) -> None:
        self._rate = rate

    def _run(self, schedule: Schedule, call: Pass, x: BaseFloatArray) -> Pass:
        call.inbox[self._stages[0].tasks[FORWARD]] = x
        for stage in self._stages:
            stage.call = call
        try:
            schedule._run_here()
        finally:
            for stage in self._stages:  # they and their tasks form cycles, which must hold no array
                del stage.call
        return call
