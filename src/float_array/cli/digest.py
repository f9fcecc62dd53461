"""`float-array digest`."""

from argparse import Namespace

from float_array.checkpoints.damage import verified
from float_array.models.digest import digest
from float_array.models.pipelines import joined_parts, load_parts, named_in_whole


def run(options: Namespace) -> int:
    parts = load_parts(options.path).items()
    print(digest(joined_parts({at: named_in_whole(at, verified(x)) for at, x in parts})))
    return 0
