"""The `ModelBackend` protocol, and the base class that the two built-in backends share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from float_array._runtime.cell import Cell
from float_array._runtime.messages import format_list
from float_array._runtime.serial_queue import SerialQueue
from float_array.arrays.base import BaseFloatArray, source_of, wrap
from float_array.arrays.deferred import make_deferred
from float_array.base.dtypes import DType, Shape, as_dtype
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError, PendingError, ShapeError
from float_array.sources.base import Source, owned
from float_array.training.optimizers import at_least_zero
from float_array.weights.ties import check_same_specs, join_pending
from float_array.weights.weight_map import WeightMap
from float_array.workers.returns import pending_results

MAX_PENDING_CALLS = 8  # each holds a batch or new weights in memory
_MAX_CACHED_SPECS = 256  # the number of input specs whose output spec is cached


@runtime_checkable
class ModelBackend(Protocol):
    """The interface of a trainable model whose inputs and results are maps of named arrays.

    Results may be pending. Calls take effect in the order in which they were made. `Network` and
    `TorchBackend` implement this protocol.
    """

    def train(self, inputs: Mapping[str, Any]) -> WeightMap:
        """Run one training step. The call may return before the step has run.

        Args:
            inputs: A mapping with the arrays "input" and "labels", whose first axis is the batch.

        Returns:
            A WeightMap with "loss": the loss of each example, computed before the weights are
            updated.
        """

    def predict(self, inputs: Mapping[str, Any]) -> WeightMap:
        """Run the model on a batch, without training. The call may return before the model has run.

        Args:
            inputs: A mapping with the array "input".

        Returns:
            A WeightMap with the array "output".
        """

    def export_weights(self) -> WeightMap:
        """Return the model's weights as they are after all earlier calls.

        Returns:
            A WeightMap whose arrays may be pending. Later calls do not change their values.
        """

    def import_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace all the model's weights. If any weight cannot be used, replace none of them.

        Args:
            weights: A mapping with the same names, shapes and dtypes as the exported weights.
        """

    def set_learning_rate(self, rate: float) -> None:
        """Set the learning rate of the training steps that are requested after this call.

        Args:
            rate: The new learning rate.
        """


class NoValuesError(PendingError):
    """The values of a placeholder array were read, although it has only a shape and a dtype."""


def placeholder(spec: Spec) -> BaseFloatArray:
    """Return an array that has only a shape and a dtype, for inferring the shapes of results.

    Ops on the array do no work, and reading it raises NoValuesError.
    """
    cell: Cell[Source] = Cell()
    error = NoValuesError("This array is a placeholder for a shape and a dtype, and has no values.")
    cell.fail(error)
    assert cell.failure is not None
    cell.failure.read()  # marks the failure as seen, so that it is not logged
    return make_deferred(cell, spec.shape, spec.dtype)


class OrderedBackend(ABC):
    """A base class for backends, which validates each call and queues it in call order.

    A subclass implements the abstract methods. Except for `_infer`, they run one at a time.
    """

    def __init__(self, weights: Mapping[str, Spec]) -> None:
        self._specs = dict(weights)
        self._queue = SerialQueue()
        self._output_specs: dict[Spec, Spec | None] = {}

    def train(self, inputs: Mapping[str, Any]) -> WeightMap:
        """Queue one training step, and return its pending losses.

        The call copies the inputs that are not frozen, so you can overwrite them afterwards. It
        blocks only for backpressure, while 8 earlier calls are unfinished. If the step fails, the
        model stays unchanged, and reading the loss raises the error.

        Args:
            inputs: A mapping with the arrays "input" and "labels", whose first axis is the batch.
                They may be pending.

        Returns:
            A WeightMap with "loss": the loss of each example, computed before the weights are
            updated. It is float32, or float64 if a weight or an input is float64.

        Raises:
            ShapeError: An array is missing, the batch is empty, or the two batch sizes differ.
            DTypeError: `inputs` is not a mapping of numeric arrays.
        """
        x, labels = _pick(inputs, "train", "input", "labels")
        if not x.shape or not x.shape[0] or x.shape[:1] != labels.shape[:1]:
            raise ShapeError(
                f'"input" has shape {x.shape} and "labels" has shape {labels.shape}. Their first '
                "axis counts the examples, so it must be the same, and at least 1."
            )
        wide = np.float64 in (x.dtype, labels.dtype, *(spec.dtype for spec in self._specs.values()))
        dtype = as_dtype("float64" if wide else "float32")
        self._queue.wait_for_capacity(MAX_PENDING_CALLS)
        batch = WeightMap({"input": x, "labels": labels}).snapshot()
        cell = self._queue.run(self._losses, *batch.values(), dtype, after=join_pending(batch))
        return WeightMap({"loss": make_deferred(cell, x.shape[:1], dtype)})

    def predict(self, inputs: Mapping[str, Any]) -> WeightMap:
        """Queue a forward pass, and return its pending output.

        The call copies the input unless it is frozen, and blocks while 8 earlier calls are
        unfinished. To infer the output's shape, it first runs the model on placeholders that have
        no values. If the model needs real values, the call blocks until the output is ready.

        Args:
            inputs: A mapping with the array "input", which may be pending.

        Returns:
            A WeightMap with the array "output".

        Raises:
            ShapeError: "input" is missing, or a built-in layer does not accept its shape.
            DTypeError: `inputs` is not a mapping of numeric arrays.
        """
        (x,) = _pick(inputs, "predict", "input")
        spec = self._output_spec(as_spec(x))
        self._queue.wait_for_capacity(MAX_PENDING_CALLS)
        x = x.snapshot()
        cell = self._queue.run(self._output, x, spec, after=x._fa_source.pending)
        if spec is None:
            return WeightMap({"output": wrap(cell.result())})
        return WeightMap({"output": make_deferred(cell, spec.shape, spec.dtype)})

    def export_weights(self) -> WeightMap:
        """Return the weights as they will be after all earlier calls. This never blocks or copies.

        Returns:
            A WeightMap of frozen arrays, which are pending until the earlier calls have finished.
        """
        cell = self._queue.run_quick(lambda: {n: source_of(x) for n, x in self._export().items()})
        weights: WeightMap = pending_results(dict(self._specs), cell)
        return weights

    def import_weights(self, weights: Mapping[str, Any]) -> None:
        """Queue a replacement of all the weights. The optimizer's state is kept.

        The call copies the weights that are not frozen, and blocks while 8 earlier calls are
        unfinished. If a pending weight fails later, no weight is replaced.

        Args:
            weights: A mapping with the same names, shapes and dtypes as the exported weights.

        Raises:
            ShapeError: A name or a shape differs. The message lists every mismatch.
            DTypeError: Only dtypes differ.
        """
        new = WeightMap(weights)
        expected = WeightMap({name: placeholder(spec) for name, spec in self._specs.items()})
        check_same_specs(expected, new, "The new weights do not fit, so nothing was changed")
        self._queue.wait_for_capacity(MAX_PENDING_CALLS)
        for array in new.values():
            if array.done():
                array.wait()  # raises now if this weight has already failed
        new = new.materialize()
        self._queue.run(self._import, new, after=join_pending(new))

    def set_learning_rate(self, rate: float) -> None:
        """Set the learning rate of later training steps. This never blocks.

        Steps that are already queued keep their old rate.

        Args:
            rate: The new learning rate.

        Raises:
            ValueError: `rate` is negative or not finite.
        """
        self._queue.run_quick(self._set_rate, at_least_zero("rate", rate))

    def _losses(self, x: BaseFloatArray, labels: BaseFloatArray, dtype: DType) -> Source:
        return owned(self._train(x, labels).data().astype(dtype))

    def _output_spec(self, input_spec: Spec) -> Spec | None:
        try:
            return self._output_specs[input_spec]
        except KeyError:
            if len(self._output_specs) >= _MAX_CACHED_SPECS:
                self._output_specs.clear()
        found = self._output_specs[input_spec] = self._infer(input_spec)
        return found

    def _output(self, x: BaseFloatArray, promised: Spec | None) -> Source:
        output = self._predict(x)
        if promised not in (None, as_spec(output)):
            raise ShapeError(
                f"The model returned {as_spec(output)}, but {promised} when it ran without values. "
                "Its output's shape and dtype must follow from those of its input."
            )
        return source_of(output)

    @abstractmethod
    def _infer(self, input_spec: Spec) -> Spec | None:
        """Return the shape and dtype of the model's output, given those of its input.

        Returns None if the model cannot run without real values. This runs on the caller's thread,
        possibly while a queued call is running.
        """

    @abstractmethod
    def _train(self, x: BaseFloatArray, labels: BaseFloatArray) -> BaseFloatArray:
        """Run one training step and return the losses. A step that fails must change nothing."""

    @abstractmethod
    def _predict(self, x: BaseFloatArray) -> BaseFloatArray:
        """Return the model's output for `x`, as a frozen array that is ready."""

    @abstractmethod
    def _export(self) -> dict[str, BaseFloatArray]:
        """Return the weights, as frozen arrays that are ready."""

    @abstractmethod
    def _import(self, weights: WeightMap) -> None: ...

    @abstractmethod
    def _set_rate(self, rate: float) -> None: ...


def check_losses(shape: Shape, examples: int, advice: str) -> None:
    """Raise a ShapeError that ends with `advice`, unless there is one loss for each example."""
    if shape != (examples,):
        raise ShapeError(
            f"The loss function gave shape {shape}, not one value for each of the {examples} "
            f"examples. {advice}"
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
