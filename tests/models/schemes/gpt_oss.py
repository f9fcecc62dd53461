from functools import partial

from tests.models.schemes import Sample, mxfp4


def experts(separator):
    codes, scales, expected = mxfp4(3, 10, 96)
    names = [f"q.up{separator}{part}" for part in ("blocks", "scales")]
    tensors = dict(zip(names, [codes.reshape(3, 10, 3, 16), scales], strict=True))
    expected = expected.swapaxes(1, 2) if separator == "_" else expected
    config = {"quant_method": "mxfp4"}
    return Sample(tensors, config, expected, "MXFP4 (gpt-oss)", names[1], name="q.up")


SAMPLES = {"transformers": partial(experts, "_"), "original": partial(experts, ".")}
