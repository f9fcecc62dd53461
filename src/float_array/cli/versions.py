"""`float-array inspect`, of the place of a channel."""

from argparse import Namespace

from float_array._runtime.messages import format_size, format_table, warn
from float_array.channel.backend import holders
from float_array.checkpoints.hf_filenames import USUAL_NAMES
from float_array.checkpoints.runs import Manifest, Run
from float_array.cli.output import print_json
from float_array.storage.registry import locate
from float_array.storage.remote.errors import InvalidKey


def listed_versions(options: Namespace) -> bool:
    """Print the versions, and say so, if the path is a channel's place and no checkpoint itself."""
    place = locate(options.path)
    try:
        found = dict(reversed([*Run(place).manifests()])) if place.store.holds_runs else {}
    except (PermissionError, InvalidKey):  # a bucket may let us read what we cannot list
        return False
    if not found or options.stats or options.select:  # those are about the newest version
        return False
    if any(place.child(name).exists() for name in USUAL_NAMES):
        return False
    manifests = {number: x for number, x in found.items() if isinstance(x, Manifest)}
    for number in found.keys() - manifests.keys():
        warn(f"Version {number} is not listed: {found[number]}")
    pins = {n: pin for pin, n in holders({n: r.pin for n, r in manifests.items()}).items()}
    if options.json:
        versions = [
            {
                "number": number,
                "full": (manifest.entry is not None),
                "base": manifest.base,
                "stored_bytes": sum(manifest.files.values()),
                "bytes": manifest.nbytes,
                "pin": pins.get(number),
            }
            for number, manifest in manifests.items()
        ]
        print_json({"versions": versions})
        return True
    rows: list[tuple[str, ...]] = [("version", "stored as", "stored", "weights", "pin")]
    for number, manifest in manifests.items():
        sizes = map(format_size, (sum(manifest.files.values()), manifest.nbytes))
        rows.append((str(number), _form(manifest), *sizes, pins.get(number, "")))
    stored = format_size(sum(sum(manifest.files.values()) for manifest in manifests.values()))
    print(f"{format_table(rows, right=(0, 2, 3))}\n\n{stored} in all")
    return True


def _form(manifest: Manifest) -> str:
    forms = ["full"] * (manifest.entry is not None) + [f"delta of {manifest.base}"] * (
        manifest.base is not None
    )
    return ", and ".join(forms)
