"""The commands that check a checkpoint's integrity: `float-array verify` and `float-array digest`.

Each `_check_*` function yields one line for each problem that it finds. It appends to `remarks`
anything else that the user should know, such as what could not be checked.
"""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from float_array._runtime.messages import format_list, printable, quoted
from float_array.checkpoints.filenames import USUAL_NAMES, AmbiguousFolder
from float_array.checkpoints.load import find_damage, load_from, verified
from float_array.checkpoints.model_folder import ModelFolder
from float_array.checkpoints.runs import Manifest, Run, check_size, checksums_of, read_manifest
from float_array.cli.output import counted
from float_array.errors import FormatError
from float_array.formats.delta import missing_file_error
from float_array.formats.packed import stored_source
from float_array.formats.registry import read_file
from float_array.models.digest import digest
from float_array.models.pipelines import join_parts, load_parts, with_part_prefix
from float_array.sources.file import FileTensor
from float_array.sources.scan import ScanItem, scan
from float_array.storage.checksums import checksum_error
from float_array.storage.registry import locate
from float_array.storage.remote.huggingface import is_corrupt_in_hub_cache
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import LATEST, Location, StoreWrapper
from float_array.system import real_path
from float_array.weights.weight_map import WeightMap


def run_verify(options: Namespace) -> int:
    location, label = locate(options.path), printable(without_secrets(options.path))
    versions = {}
    if location.store.holds_runs and not any(location.child(x).exists() for x in USUAL_NAMES):
        with suppress(NotADirectoryError):
            versions = dict(reversed([*Run(location).manifests()]))
    remarks: list[str] = []
    if versions:
        label += f", {counted(len(versions), 'version')}"
        problems = _check_run(Run(location), versions, remarks)
        if others := [str(n) for n in Run(location).numbered() if n not in versions]:
            remarks.append(f"Not versions, because they have no manifest: {format_list(others)}.")
    else:
        problems = _catch_format_error(_check_checkpoint(options.path, remarks))
    count = 0
    for problem in problems:
        print(printable(problem), flush=True)
        count += 1
    print(*dict.fromkeys(remarks), sep="\n", end="\n" if remarks else "")
    print(f"damaged: {label}, {counted(count, 'problem')}" if count else f"intact: {label}")
    return 1 if count else 0


def _catch_format_error(problems: Iterator[str]) -> Iterator[str]:
    """Yield the lines of `problems`. If that raises FormatError, yield the error as a last line."""
    try:
        yield from problems
    except AmbiguousFolder:  # a usage error, not corruption
        raise
    except FormatError as error:
        yield str(error)


def _check_run(
    run: Run, versions: dict[int, Manifest | Exception], remarks: list[str]
) -> Iterator[str]:
    """Yield the problems in all the versions in a channel's folder."""
    damaged = set()
    bases = {x.base for x in versions.values() if isinstance(x, Manifest) and not x.entry}
    for number, manifest in versions.items():
        if isinstance(manifest, PermissionError):
            raise manifest
        if isinstance(manifest, Exception):
            found = [str(manifest)]
        elif found := [*_check_files(run.folder(number), manifest, remarks)]:
            pass
        elif manifest.entry is None and manifest.base in damaged:
            found = [f"It is a delta of version {manifest.base}, which is damaged."]
        elif not manifest.checksums or not (manifest.entry or number in bases):
            # Rebuilding the last delta of a chain also verifies all the earlier ones.
            found = [*_catch_format_error(_check_version(run.folder(number)))]
        if found and run.identify(number):  # unless it was pruned meanwhile
            damaged.add(number)
            yield from (f"version {number}: {problem}" for problem in found)
    is_mirror = any(isinstance(x, Manifest) and x.linked for x in versions.values())
    linked = run.linked() if is_mirror else None
    if linked is not None and run.identify(linked) is None and run.linked() == linked:
        yield f'The link "{LATEST}" points to version {linked}, which is missing.'


def _check_version(folder: Location) -> Iterator[str]:
    yield from _check_tensors(load_from(folder, mmap=False))


def _check_files(folder: Location, manifest: Manifest, remarks: list[str]) -> Iterator[str]:
    """Yield a message for each missing or corrupt file in the folder of a channel's version."""
    if not manifest.checksums and manifest.entry:
        remarks.append("A full version from float-array 0.2.0 has sizes, but no checksums.")
    for name, size in manifest.files.items():
        try:
            check_size(file := folder.child(name).open(), size)
            if (checksums := checksums_of(folder, manifest, name)) is not None:
                yield from (str(checksum_error(file, x)) for x in checksums.damaged_parts(file))
        except FileNotFoundError:
            yield str(missing_file_error(folder.child(name).path))
        except FormatError as error:
            yield str(error)


def _check_checkpoint(path: str, remarks: list[str]) -> Iterator[str]:
    """Yield a message for each missing or corrupt tensor, file or config of the model at `path`."""
    folder, manifest = ModelFolder.of(path), None
    if folder is not None and folder.location.store.holds_runs:
        store = folder.location.store
        unwrapped = Location(store.inner if isinstance(store, StoreWrapper) else store, folder.path)
        manifest = read_manifest(unwrapped)
        if manifest and (found := [*_check_files(unwrapped, manifest, remarks)]):
            yield from found
            return
    for weights in load_parts(path).values():
        yield from _check_tensors(weights)
        if isinstance(config := weights.description.config, FormatError):
            yield str(config)
        if (name := weights._provenance.rank_state) is not None:
            state = folder.location.child(name) if folder else locate(path).sibling(name)
            if state.exists():
                yield from _check_tensors(read_file(state.open()))
            else:
                yield f"{state.path} is missing. It has the values that differ by rank."
        sources = [x for x in map(stored_source, weights.values()) if isinstance(x, FileTensor)]
        for cached in filter(is_corrupt_in_hub_cache, dict.fromkeys(x.file.path for x in sources)):
            target = real_path(cached)
            yield f"{cached} differs from the file on the hub. Delete {target}, and load it again."
        if not (manifest or weights._provenance.unverified):
            remarks.append(
                "Every tensor was read. Values are verified only if the format has checksums."
            )


def _check_tensors(weights: WeightMap) -> Iterator[str]:
    """Verify the checksums of a weight map and read each tensor, and yield the problems."""
    reported = set()
    for names, error in find_damage(weights):
        reported.update(names)
        yield str(error)
    for name in filter(lambda name: name not in reported, weights):
        try:
            scan([ScanItem("", [stored_source(weights[name])])], lambda *_: None)
        except FormatError as error:
            yield str(error) if quoted(name) in str(error) else f"{quoted(name)}: {error}"


def run_digest(options: Namespace) -> int:
    loaded = load_parts(options.path).items()
    parts = {subfolder: with_part_prefix(subfolder, verified(x)) for subfolder, x in loaded}
    print(digest(join_parts(parts)))
    return 0
