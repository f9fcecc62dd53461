import sys

import pytest


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than working."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
