import sys

import pytest

_SMALL = {
    "BLOCK_SIZE": 24,
    "MAX_BLOCK_BYTES": 400,
    "DEFAULT_CHUNK_BYTES": 200,
    "TRANSFER_BYTES": 120,
    "_GOOD_RUN_BYTES": 32,
    "_SHORTEST_RUN_BYTES": 12,
    "_SMALL_GAP": 24,
    "SMALL_SKIP": 6,
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrink every size limit, so that an array of a few hundred elements takes many blocks."""
    unused = set(_SMALL)
    for name, module in list(sys.modules.items()):
        if name.startswith(("float_array.sources.", "float_array.arrays.")):
            for constant in set(_SMALL) & set(vars(module)):
                monkeypatch.setattr(module, constant, _SMALL[constant])
                unused.discard(constant)
    assert not unused
