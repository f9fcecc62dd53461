"""The MXFP4 experts of gpt-oss, which store each group of 32 values as a block of 16 bytes."""

from collections.abc import Iterator

import numpy as np

from float_array.hf.config import Config
from float_array.models.quant.float4 import MX_GROUP_SIZE, mxfp4_layer, transposed
from float_array.models.quant.layer import Layer, required
from float_array.weights.weight_map import WeightMap


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the stacked experts, in the layout that the code which reads their names expects.

    transformers has the names "X_blocks" and "X_scales", and a weight X of shape (experts, inputs,
    outputs). OpenAI's own files have "X.blocks" and "X.scales", and (experts, outputs, inputs).
    """
    for codes in code_names:
        blocks = weights[codes]
        if codes.endswith(("_blocks", ".blocks")) and blocks.dtype == np.uint8 and blocks.ndim == 4:
            start, (*rows, groups, width) = codes.removesuffix("blocks"), blocks.shape
            if 2 * width == MX_GROUP_SIZE:
                scales = f"{start}scales"
                packed = blocks.reshape(*rows, groups * width)
                tensors = {codes: packed, scales: required(weights, scales, codes)}
                layer = mxfp4_layer(tensors, start[:-1], codes, scales, "gpt-oss")
                yield transposed(layer) if start.endswith("_") else layer
