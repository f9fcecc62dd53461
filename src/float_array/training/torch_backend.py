"""`TorchBackend`, which trains a torch module through the `ModelBackend` interface."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from float_array._runtime.imports import require_extra
from float_array.arrays.base import BaseFloatArray, asarray
from float_array.arrays.in_memory import ExternalFloatArray
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError
from float_array.frameworks.torch.api import to_torch
from float_array.training.backend import OrderedBackend, check_losses
from float_array.weights.weight_map import WeightMap


class TorchBackend(OrderedBackend):
    """A backend that trains a torch module on a background thread.

    The backend's weights are the tensors of the module's `state_dict()`. It takes ownership of the
    module and the optimizer: do not modify them, and read them only when all calls have finished.
    Each step works on a copy of the weights and of the optimizer's state, so that a failed step can
    be rolled back.

    Args:
        module: A `torch.nn.Module` that takes one tensor and returns one tensor.
        loss: A function `loss(output, labels)` that returns one value for each example, such as a
            torch loss with `reduction="none"`.
        optimizer: A `torch.optim.Optimizer` over the module's parameters.

    Raises:
        DTypeError: An argument has the wrong type.
        ModuleNotFoundError: torch is not installed.
    """

    def __init__(self, module: Any, loss: Callable[[Any, Any], Any], optimizer: Any) -> None:
        self._torch = torch = require_extra("torch", "torch", "TorchBackend")
        if not (
            isinstance(module, torch.nn.Module)
            and callable(loss)
            and isinstance(optimizer, torch.optim.Optimizer)
        ):
            types = ", ".join(type(part).__name__ for part in (module, loss, optimizer))
            raise DTypeError(
                f"TorchBackend takes a torch module, a loss function and an optimizer, not {types}."
            )
        self._module, self._loss, self._optimizer = module, loss, optimizer
        if not module.training:  # if it is training, submodules in eval mode stay so
            module.train()
        super().__init__({name: as_spec(tensor) for name, tensor in self._state().items()})
        self._device = next((tensor.device for tensor in self._tensors()), None)
        self._meta_module = self._copy_to_meta()
        self._exported = False  # whether exported arrays share the module's current memory

    def train(self, inputs: Mapping[str, Any]) -> WeightMap:
        self._threads = self._torch.get_num_threads()
        return super().train(inputs)

    def predict(self, inputs: Mapping[str, Any]) -> WeightMap:
        self._threads = self._torch.get_num_threads()
        return super().predict(inputs)

    def _match_thread_count(self) -> None:
        """Make this thread use as many torch threads as the caller's thread did.

        A thread that has used torch keeps its own count, even if another thread sets a new one.
        """
        if self._torch.get_num_threads() != self._threads:
            self._torch.set_num_threads(self._threads)

    def _infer(self, spec: Spec) -> Spec | None:
        torch = self._torch
        try:
            x = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype.name), device="meta")
            with torch.no_grad():
                return as_spec(self._meta_module(x))
        except Exception:  # a real error is raised again when the module runs with values
            return None

    def _train(self, x: BaseFloatArray, labels: BaseFloatArray) -> BaseFloatArray:
        self._match_thread_count()
        torch, optimizer = self._torch, self._optimizer
        results: list[BaseFloatArray] = []
        # Not a closure: a failed step's traceback would keep it alive, and the batch with it.
        evaluate = partial(self._evaluate, x, labels, results)
        with self._rollback_on_error(), torch.enable_grad():
            try:
                if isinstance(optimizer, torch.optim.LBFGS):  # it evaluates several times a step
                    optimizer.step(evaluate)
                else:
                    evaluate()
                    optimizer.step()
            finally:
                optimizer.zero_grad()
        return results[0]

    def _evaluate(
        self, x: BaseFloatArray, labels: BaseFloatArray, results: list[BaseFloatArray]
    ) -> Any:
        """Run the forward and backward pass on a batch, and return the mean loss.

        The array of each example's loss is appended to `results`.
        """
        self._optimizer.zero_grad()
        losses = self._loss(self._module(self._tensor(x)), self._tensor(labels))
        self._require_tensor(losses, "loss function")
        advice = 'Pass reduction="none", and take the mean over every axis but the first.'
        check_losses(tuple(losses.shape), len(x), advice)
        results.append(_host_array(losses.detach().cpu().double()))
        mean = losses.mean()
        mean.backward()
        return mean

    def _predict(self, x: BaseFloatArray) -> BaseFloatArray:
        self._match_thread_count()
        if self._exported:  # some modules write to their weights even in eval mode
            self._move_to_new_memory()
        modes = [(part, part.training) for part in self._module.modules()]
        try:
            self._module.eval()
            with self._torch.no_grad():
                output = self._module(self._tensor(x))
        finally:
            for part, training in modes:
                part.training = training
        self._require_tensor(output, "module")
        return _host_array(output.detach().clone())  # it may be a view of a weight

    def _export(self) -> dict[str, BaseFloatArray]:
        self._exported = True
        return {name: _host_array(tensor) for name, tensor in self._state().items()}

    def _import(self, weights: WeightMap) -> None:
        with self._rollback_on_error():
            self._module.load_state_dict({**self._module.state_dict(), **to_torch(weights)})

    def _set_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            is_tensor = isinstance(group.get("lr"), self._torch.Tensor)
            group["lr"] = self._torch.full_like(group["lr"], rate) if is_tensor else rate

    def _tensor(self, array: BaseFloatArray) -> Any:
        return to_torch(array, device=self._device)

    def _require_tensor(self, result: object, producer: str) -> None:
        if not isinstance(result, self._torch.Tensor):
            raise DTypeError(
                f"The {producer} gave {type(result).__name__}, not one tensor. "
                "Wrap it so that it returns only the tensor that you want."
            )

    def _state(self) -> dict[str, Any]:
        state = self._module.state_dict()
        return {name: x for name, x in state.items() if isinstance(x, self._torch.Tensor)}

    def _tensors(self) -> list[Any]:
        """Return every tensor that a training step may write to, without duplicates."""
        trained = (group["params"] for group in self._optimizer.param_groups)
        tensors = chain(self._module.parameters(), self._module.buffers(), *trained)
        return list({id(tensor): tensor for tensor in tensors}.values())

    def _copy_to_meta(self) -> Any:
        """Return a copy of the module on torch's meta device, for inferring output shapes.

        Returns None if the module cannot be copied.
        """
        try:
            meta_tensors = {id(tensor): self._meta_tensor(tensor) for tensor in self._tensors()}
            return copy.deepcopy(self._module, meta_tensors).eval()
        except Exception:  # not every module can be copied; `predict` then waits
            return None

    def _meta_tensor(self, tensor: Any) -> Any:
        meta, parameter = tensor.detach().to("meta"), self._torch.nn.Parameter
        return parameter(meta, requires_grad=False) if isinstance(tensor, parameter) else meta

    def _move_to_new_memory(self) -> list[tuple[Any, Any]]:
        """Point each parameter and buffer at a new copy, and return each with its old data.

        Later writes then leave the old data unchanged, as exported weights and rollbacks require.
        """
        tensors = self._tensors()
        old = [tensor.data for tensor in tensors]
        # Unlike `clone`, one `deepcopy` keeps tensors that share memory sharing it.
        for tensor, new in zip(tensors, copy.deepcopy(old), strict=True):
            tensor.data = new
        self._exported = False
        return list(zip(tensors, old, strict=True))

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Restore the weights, the buffers and the optimizer's state if the block raises."""
        optimizer, exported = self._optimizer, self._exported
        state = dict(zip(optimizer.state, copy.deepcopy([*optimizer.state.values()]), strict=True))
        tables = [*optimizer.param_groups, *(part._buffers for part in self._module.modules())]
        saved = [(optimizer.state, state), *((table, dict(table)) for table in tables)]
        memories = self._move_to_new_memory()
        try:
            yield
        except BaseException:
            for tensor, memory in memories:
                tensor.data = memory
            for table, entries in saved:
                table.clear()
                table.update(entries)
            self._exported = exported
            raise


def _host_array(tensor: Any) -> BaseFloatArray:
    """Wrap a tensor that will never be written again as a frozen array. Copies only from a GPU."""
    return ExternalFloatArray(asarray(tensor.cpu()).data(), frozen=True)
