"""How much a file may ask of its reader."""

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit, and ours for every format's header
MAX_TENSORS = 1_000_000  # in one file

# A pickle may hold whole NumPy arrays, so its bytes say little of the work that it asks for.
MAX_PICKLE_BYTES = 1 << 30
MAX_PICKLE_STEPS = 5_000_000  # a tensor takes about 30

# The metadata of a distributed checkpoint lists each rank's piece of each tensor.
MAX_PIECE_LIST_BYTES = 200_000_000
MAX_PIECE_LIST_STEPS = 60_000_000


def most_unpacked(stored: int) -> int:
    """The bytes of values that a file of `stored` bytes may stand for.

    Deflate reaches 1,032 to 1. The rest is room for the expanded tensors of a small file.
    """
    return 1100 * stored + (256 << 20)
