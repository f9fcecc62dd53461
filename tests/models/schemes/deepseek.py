import ml_dtypes
import numpy as np

from tests.models.schemes import Sample, mxfp4


def experts():
    codes, scales, expected = mxfp4(6, 96)
    tensors = {"q.weight": codes.view(np.int8), "q.scale": scales.view(ml_dtypes.float8_e8m0fnu)}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    bad = [(config | {"expert_dtype": "fp6"}, '"fp6"'), (config, r'"q\.weight" has no scales')]
    config = config | {"expert_dtype": "fp4"}
    return Sample(tensors, config, expected, "MXFP4 (DeepSeek)", "q.scale", bad)


SAMPLES = {"experts": experts}
