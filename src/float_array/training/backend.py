"""The protocol of a model, and the part of it that our backends share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from float_array._runtime.cell import Cell
from float_array._runtime.messages import format_list
from float_array._runtime.serial_queue import SerialQueue
from float_array.arrays.base import BaseFloatArray, source_of, wrap
from float_array.arrays.deferred import deferred
from float_array.base.dtypes import DType, Shape, as_dtype
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError, PendingError, ShapeError
from float_array.sources.base import Source, owned
from float_array.training.optimizers import at_least_zero
from float_array.weights.ties import check_alike, pending_of
from float_array.weights.weight_map import WeightMap
from float_array.workers.returns import pending_results

MOST_AHEAD = 8  # unfinished calls that hold a batch, or new weights
_MOST_SPECS = 256  # input shapes whose output shape is remembered


@runtime_checkable
class ModelBackend(Protocol):
    """Maps in, maps out. Results may be pending, and calls take effect in their order."""

    def train(self, inputs: Mapping[str, Any]) -> WeightMap:
        """Take one step on "input" and "labels". Gives the "loss" of each example before it."""

    def predict(self, inputs: Mapping[str, Any]) -> WeightMap:
        """Gives the "output" for "input"."""

    def export_weights(self) -> WeightMap:
        """The weights after the calls so far. Later calls do not change them."""

    def import_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace all the weights, or none."""

    def set_learning_rate(self, rate: float) -> None:
        """Set the rate of the steps that follow."""


class NoValuesError(PendingError):
    """A placeholder was read."""


def placeholder(spec: Spec) -> BaseFloatArray:
    """An array with a shape and a dtype, on which ops do no work, and which raises when read."""
    cell: Cell[Source] = Cell()
    cell.fail(NoValuesError("This array stands for a shape and a dtype, and has no values."))
    assert cell.failure is not None
    cell.failure.read()
    return deferred(cell, spec.shape, spec.dtype)


class OrderedBackend(ABC):
    """Checks each call, and puts it in line. A subclass does the work, one call at a time."""

    def __init__(self, weights: Mapping[str, Spec]) -> None:
        self._specs = dict(weights)
        self._line = SerialQueue()
        self._outputs: dict[Spec, Spec | None] = {}

    def train(self, inputs: Mapping[str, Any]) -> WeightMap:
        """Take one step on "input" and "labels". Gives the pending "loss" of each example.

        Copies what is not frozen, and waits only while 8 earlier calls are unfinished. The loss is
        float32, or float64 if a weight or the batch is. A step that fails changes nothing, and its
        loss raises the error.
        """
        x, labels = _pick(inputs, "train", "input", "labels")
        if not x.shape or not x.shape[0] or x.shape[:1] != labels.shape[:1]:
            raise ShapeError(
                f'"input" has shape {x.shape} and "labels" has shape {labels.shape}. Their first '
                "axis counts the examples, so it must be the same, and at least 1."
            )
        wide = np.float64 in (x.dtype, labels.dtype, *(spec.dtype for spec in self._specs.values()))
        dtype = as_dtype("float64" if wide else "float32")
        self._line.wait_for_capacity(MOST_AHEAD)
        batch = WeightMap({"input": x, "labels": labels}).snapshot()
        cell = self._line.run(self._losses, *batch.values(), dtype, after=pending_of(batch))
        return WeightMap({"loss": deferred(cell, x.shape[:1], dtype)})

    def predict(self, inputs: Mapping[str, Any]) -> WeightMap:
        """Gives the pending "output" for "input". Copies and waits as `train` does.

        The model first runs without values, to find the output's shape. If it cannot, because it
        reads them, this waits for the output.
        """
        (x,) = _pick(inputs, "predict", "input")
        spec = self._output_for(as_spec(x))
        self._line.wait_for_capacity(MOST_AHEAD)
        x = x.snapshot()
        cell = self._line.run(self._output, x, spec, after=x._fa_source.pending)
        output = wrap(cell.result()) if spec is None else deferred(cell, spec.shape, spec.dtype)
        return WeightMap({"output": output})

    def export_weights(self) -> WeightMap:
        """The weights after the calls so far, frozen, and pending while those calls are.

        Never waits or copies.
        """
        cell = self._line.run_quick(lambda: {n: source_of(x) for n, x in self._export().items()})
        weights: WeightMap = pending_results(dict(self._specs), cell)
        return weights

    def import_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace all the weights, and keep the solver's state. Copies and waits as `train` does.

        One ShapeError or DTypeError lists every name, shape and dtype that does not fit. If a
        pending weight fails later, none is replaced.
        """
        new = WeightMap(weights)
        expected = WeightMap({name: placeholder(spec) for name, spec in self._specs.items()})
        check_alike(expected, new, "The new weights do not fit, so nothing was changed")
        self._line.wait_for_capacity(MOST_AHEAD)
        for array in new.values():
            if array.done():
                array.wait()  # raises the error of one that has failed already
        new = new.materialize()
        self._line.run(self._import, new, after=pending_of(new))

    def set_learning_rate(self, rate: float) -> None:
        """Set the rate of the steps that follow, and of none before. Never waits."""
        self._line.run_quick(self._set_rate, at_least_zero("rate", rate))

    def _losses(self, x: BaseFloatArray, labels: BaseFloatArray, dtype: DType) -> Source:
        return owned(self._train(x, labels).data().astype(dtype))

    def _output_for(self, given: Spec) -> Spec | None:
        try:
            return self._outputs[given]
        except KeyError:
            if len(self._outputs) >= _MOST_SPECS:
                self._outputs.clear()
        found = self._outputs[given] = self._infer(given)
        return found

    def _output(self, x: BaseFloatArray, promised: Spec | None) -> Source:
        output = self._predict(x)
        if promised not in (None, as_spec(output)):
            raise ShapeError(
                f"The model gave {as_spec(output)}, but {promised} when it ran without values. "
                "Its output's shape and dtype must follow from those of its input."
            )
        return source_of(output)

    @abstractmethod
    def _infer(self, given: Spec) -> Spec | None:
        """The output for such an input, if that is known without values. Runs out of line."""

    @abstractmethod
    def _train(self, x: BaseFloatArray, labels: BaseFloatArray) -> BaseFloatArray:
        """Take a whole step or none of it, and give the losses."""

    @abstractmethod
    def _predict(self, x: BaseFloatArray) -> BaseFloatArray:
        """The output, frozen and ready."""

    @abstractmethod
    def _export(self) -> dict[str, BaseFloatArray]:
        """The weights, frozen and ready."""

    @abstractmethod
    def _import(self, weights: WeightMap) -> None: ...

    @abstractmethod
    def _set_rate(self, rate: float) -> None: ...


def check_losses(shape: Shape, examples: int, way_out: str) -> None:
    if shape != (examples,):
        raise ShapeError(
            f"The loss function gave shape {shape}, not one value for each of the {examples} "
            f"examples. {way_out}"
        )


def _pick(inputs: Mapping[str, Any], call: str, *names: str) -> list[BaseFloatArray]:
    if not isinstance(inputs, Mapping):
        raise DTypeError(
            f"{call}() takes a map of {format_list(names)}, not {type(inputs).__name__}."
        )
    if missing := [name for name in names if name not in inputs]:
        raise ShapeError(
            f"{call}() needs {format_list(missing)} in its map, which has "
            f"{format_list(inputs) or 'nothing'}."
        )
    return list(WeightMap({name: inputs[name] for name in names}).values())
