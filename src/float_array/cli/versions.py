"""`float-array inspect`, of the place of a channel."""

from argparse import Namespace

from float_array._runtime.text import size_text, table
from float_array.channel.racks import RACKS
from float_array.channel.records import Record, records_in
from float_array.channel.shelf import holders
from float_array.checkpoints.folders import USUAL_NAMES
from float_array.cli.output import print_json
from float_array.storage.schemes import locate


def listed_versions(options: Namespace) -> bool:
    """Print the versions, and say so, if the path is a channel's place and no checkpoint itself."""
    place = locate(options.path)
    try:
        records = records_in(place) if type(place.store) in RACKS else {}
    except PermissionError:  # a bucket may let us read what we may not list
        return False
    if not records:
        return False
    if any(place.child(name).exists() for name in USUAL_NAMES):
        return False
    if options.stats:
        raise ValueError(f"--stats is for one version, such as {options.path}/{max(records)}.")
    pins = {n: pin for pin, n in holders({n: r.pin for n, r in records.items()}).items()}
    if options.json:
        versions = [
            {
                "number": number,
                "full": record.is_full,
                "base": record.base,
                "stored_bytes": sum(record.files.values()),
                "bytes": record.nbytes,
                "pin": pins.get(number),
            }
            for number, record in records.items()
        ]
        print_json({"versions": versions})
        return True
    rows: list[tuple[str, ...]] = [("version", "stored as", "stored", "weights", "pin")]
    for number, record in records.items():
        sizes = map(size_text, (sum(record.files.values()), record.nbytes))
        rows.append((str(number), _form(record), *sizes, pins.get(number, "")))
    stored = size_text(sum(sum(record.files.values()) for record in records.values()))
    print(f"{table(rows, right=(0, 2, 3))}\n\n{stored} in all")
    return True


def _form(record: Record) -> str:
    forms = ["full"] * record.is_full + [f"delta of {record.base}"] * (record.base is not None)
    return ", and ".join(forms)
