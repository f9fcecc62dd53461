"""The torch equivalents of our layers and losses, which the tests compare against."""

from collections import OrderedDict

from float_array.training import cross_entropy, squared_error
from tests.platforms import optional

torch = optional("torch")
nn = optional("torch.nn")

per_example = {
    cross_entropy: lambda output, labels: nn.CrossEntropyLoss(reduction="none")(output, labels),
    squared_error: lambda output, labels: ((output - labels) ** 2).reshape(len(output), -1).mean(1),
}

ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh", "sigmoid": "Sigmoid"}


def torch_equivalent(layers):
    """Return a torch module with the same initial weights and weight names as `layers`."""
    parts = OrderedDict()
    for layer in layers:
        weights = {name: torch.tensor(values) for name, values in layer.weights.data().items()}
        if not weights:
            parts[layer.name] = getattr(nn, ACTIVATIONS[layer.name])()
            continue
        shape = weights["weight"].shape
        parts[layer.name] = nn.Linear(*shape[::-1]) if len(shape) == 2 else nn.LayerNorm(shape)
        parts[layer.name].load_state_dict(weights, assign=True)
    return nn.Sequential(parts)
