"""The torch equivalents of our layers and losses, which the tests compare against."""

from collections import OrderedDict

import torch
from torch import nn

from float_array.training import cross_entropy, squared_error

per_example = {
    cross_entropy: nn.CrossEntropyLoss(reduction="none"),
    squared_error: lambda output, labels: ((output - labels) ** 2).reshape(len(output), -1).mean(1),
}

ACTIVATIONS = {
    "relu": nn.ReLU(),
    "tanh": nn.Tanh(),
    "sigmoid": nn.Sigmoid(),
}


def torch_equivalent(layers):
    """Return a torch module with the same initial weights and weight names as `layers`."""
    parts = OrderedDict()
    for layer in layers:
        weights = {name: torch.tensor(values) for name, values in layer.weights.data().items()}
        if not weights:
            parts[layer.name] = ACTIVATIONS[layer.name]
            continue
        shape = weights["weight"].shape
        parts[layer.name] = nn.Linear(*shape[::-1]) if len(shape) == 2 else nn.LayerNorm(shape)
        parts[layer.name].load_state_dict(weights, assign=True)
    return nn.Sequential(parts)
