from functools import partial

import numpy as np

from tests.models.schemes import Sample
from tests.models.schemes.words import pack, random_codes, random_scales


def gptq(bits=4, size=32, version="gptq", order="plain", rows=40, columns=160):
    """`order` is "plain", "shuffled", or None for a layer without a g_idx."""
    groups = np.arange(columns, dtype=np.int32) // (columns if size == -1 else size)
    groups = np.random.default_rng(0).permutation(groups) if order == "shuffled" else groups
    codes, zeros = random_codes(bits, rows, columns), random_codes(bits, groups.max() + 1, rows)
    scales, stored = random_scales(*zeros.shape), pack(zeros, bits)
    if version == "gptq" and bits == 3:
        stored = pack(zeros - 1 & 7, bits)
    elif version == "gptq":
        stored = stored - pack(np.ones_like(zeros), bits)
    tensors = {"q.qweight": pack(codes, bits).T.copy(), "q.qzeros": stored, "q.scales": scales}
    config = {"quant_method": "gptq", "bits": bits, "group_size": size}
    config |= {"checkpoint_format": version, "desc_act": order == "shuffled"}
    bad = [
        (config | {"checkpoint_format": "marlin"}, '"marlin"'),
        (config | {"checkpoint_format": "gptq_p"}, '"gptq_p"'),
        (config | {"is_marlin_format": True}, '"marlin"'),
        (config | {"pack_dtype": "int16"}, '"int16"'),
        (config | {"rotation": "hadamard"}, '"rotation"'),
        (config | {"bits": 5}, "5 bits"),
        (config | {"bits": 2 if bits > 2 else 4}, "No bits and group_size"),
        (config | {"group_size": 8}, "No bits and group_size"),
        *([] if order else [(config | {"desc_act": True}, '"q.g_idx", which is missing')]),
    ]
    expected = (codes.astype("f4") - zeros[groups].T) * scales[groups].T
    return Sample(
        tensors | ({"q.g_idx": groups} if order else {}), config, expected, "GPTQ", "q.scales", bad
    )


SAMPLES = {
    "4-bit": gptq,
    "2-bit-v2": partial(gptq, 2, -1, "gptq_v2", None),
    "3-bit-shuffled": partial(gptq, 3, 64, order="shuffled"),
    "8-bit": partial(gptq, 8, 128),
}
