"""The orientation of a dequantized linear layer.

Quantization tools replace transformers' Conv1D, whose weight has the shape (in, out), by a linear
layer of shape (out, in). The unquantized model needs the weight transposed back.
"""

from float_array.hf.config import model_setting
from float_array.hf.conv1d import CONV1D_LAYERS, CONV1D_MODELS
from float_array.models.quant.float4 import transposed
from float_array.models.quant.layer import Layer
from float_array.weights.weight_map import WeightMap


def in_model_layout(weights: WeightMap, layer: Layer) -> Layer:
    """Return a quantized linear layer, transposed if the model in `weights` has a Conv1D there."""
    module = layer.name.removesuffix(".weight").rpartition(".")[2]
    is_conv1d = module in CONV1D_LAYERS and model_setting(weights, "model_type") in CONV1D_MODELS
    return transposed(layer) if is_conv1d else layer
