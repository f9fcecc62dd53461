"""Asynchronous training of small models, and the task scheduler that runs a training step."""

from float_array.training.backend import ModelBackend
from float_array.training.layers import Layer, activation, dense, layer_norm
from float_array.training.losses import cross_entropy, squared_error
from float_array.training.network import Network
from float_array.training.optimizers import SGD, Adam
from float_array.training.schedule import Schedule
from float_array.training.task import CUSTOM_TASK_START, Task, TaskKind
from float_array.training.torch_backend import TorchBackend

__all__ = [
    "CUSTOM_TASK_START",
    "SGD",
    "Adam",
    "Layer",
    "ModelBackend",
    "Network",
    "Schedule",
    "Task",
    "TaskKind",
    "TorchBackend",
    "activation",
    "cross_entropy",
    "dense",
    "layer_norm",
    "squared_error",
]

# Users store pickles of these, so the pickles name this public module.
for _pickled in (SGD, Adam, TaskKind):
    _pickled.__module__ = __name__
