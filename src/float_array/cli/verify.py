"""`float-array verify`."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from float_array._runtime.messages import format_list, printable, quoted
from float_array.checkpoints.damage import damage_in
from float_array.checkpoints.hf_filenames import USUAL_NAMES, AmbiguousFolder
from float_array.checkpoints.load import load_from
from float_array.checkpoints.model_dir import Folder
from float_array.checkpoints.runs import Manifest, Run, check_size, checksums_of, read_manifest
from float_array.cli.output import counted
from float_array.errors import FormatError
from float_array.formats.delta.file import missing_file
from float_array.formats.packed import stored_source
from float_array.formats.registry import read_file
from float_array.models.pipelines import load_parts
from float_array.sources.file import FileTensor
from float_array.sources.scan import ScanItem, scan
from float_array.storage.checksums import checksum_error
from float_array.storage.registry import locate
from float_array.storage.remote.huggingface import fails_its_hash
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import Location, StoreWrapper
from float_array.weights.weight_map import WeightMap


def run(options: Namespace) -> int:
    place, label = locate(options.path), printable(without_secrets(options.path))
    versions = {}
    if place.store.holds_runs and not any(place.child(x).exists() for x in USUAL_NAMES):
        with suppress(NotADirectoryError):
            versions = dict(reversed([*Run(place).manifests()]))
    remarks: list[str] = []
    if versions:
        label += f", {counted(len(versions), 'version')}"
        problems = _in_run(Run(place), versions, remarks)
        if others := [str(n) for n in Run(place).numbered() if n not in versions]:
            remarks.append(
                f"These folders have no manifest, so are no versions: {format_list(others)}."
            )
    else:
        problems = _caught(partial(_in_checkpoint, options.path, remarks))
    count = 0
    for problem in problems:
        print(printable(problem), flush=True)
        count += 1
    print(*dict.fromkeys(remarks), sep="\n", end="\n" if remarks else "")
    print(f"damaged: {label}, {counted(count, 'problem')}" if count else f"intact: {label}")
    return 1 if count else 0


def _caught(problems: Callable[[], Iterator[str]]) -> Iterator[str]:
    try:
        yield from problems()
    except AmbiguousFolder:  # which is no damage
        raise
    except FormatError as error:
        yield str(error)


def _in_run(
    run: Run, versions: dict[int, Manifest | Exception], remarks: list[str]
) -> Iterator[str]:
    damaged = set()
    bases = {x.base for x in versions.values() if isinstance(x, Manifest) and not x.entry}
    for number, manifest in versions.items():
        if isinstance(manifest, PermissionError):
            raise manifest
        if isinstance(manifest, Exception):
            found = [str(manifest)]
        elif found := [*_in_files(run.folder(number), manifest, remarks)]:
            pass
        elif manifest.entry is None and manifest.base in damaged:
            found = [f"It is a delta of version {manifest.base}, which is damaged."]
        elif not manifest.checksums or not (manifest.entry or number in bases):
            # Rebuilding the last delta of a chain tests all the deltas beneath it.
            load = partial(load_from, run.folder(number), False)
            found = [*_caught(lambda load=load: _in_tensors(load()))]  # type: ignore[misc]
        if found and run.identify(number):  # unless it was pruned meanwhile
            damaged.add(number)
            yield from (f"version {number}: {problem}" for problem in found)


def _in_files(folder: Location, manifest: Manifest, remarks: list[str]) -> Iterator[str]:
    if not manifest.checksums and manifest.entry:
        remarks.append("A full version from float-array 0.2.0 has sizes, but no checksums.")
    for name, size in manifest.files.items():
        try:
            check_size(file := folder.child(name).open(), size)
            if (checksums := checksums_of(folder, manifest, name)) is not None:
                yield from (str(checksum_error(file, x)) for x in checksums.damaged_parts(file))
        except FileNotFoundError:
            yield str(missing_file(folder.child(name).path))
        except FormatError as error:
            yield str(error)


def _in_checkpoint(path: str, remarks: list[str]) -> Iterator[str]:
    folder, manifest = Folder.of(path), None
    if folder is not None and folder.place.store.holds_runs:
        store = folder.place.store
        plain = Location(store.inner if isinstance(store, StoreWrapper) else store, folder.path)
        if (manifest := read_manifest(plain)) and (found := [*_in_files(plain, manifest, remarks)]):
            yield from found
            return
    for weights in load_parts(path).values():
        yield from _in_tensors(weights)
        yield from [str(weights.description.config)] * isinstance(
            weights.description.config, FormatError
        )
        if (name := weights._provenance.rank_state) is not None:
            state = folder.place.child(name) if folder else locate(path).sibling(name)
            if state.exists():
                yield from _in_tensors(read_file(state.open()))
            else:
                yield f"{state.path} is missing. It has the values that differ by rank."
        sources = [x for x in map(stored_source, weights.values()) if isinstance(x, FileTensor)]
        for cached in filter(fails_its_hash, dict.fromkeys(x.file.path for x in sources)):
            target = os.path.realpath(cached)
            yield f"{cached} differs from the file on the hub. Delete {target}, and load it again."
        if not (manifest or weights._provenance.unverified):
            remarks.append(
                "Every tensor was read. Values are tested only where a format has checksums."
            )


def _in_tensors(weights: WeightMap) -> Iterator[str]:
    reported = set()
    for names, error in damage_in(weights):
        reported.update(names)
        yield str(error)
    for name in filter(lambda name: name not in reported, weights):
        try:
            scan([ScanItem("", [stored_source(weights[name])])], lambda *_: None)
        except FormatError as error:
            yield str(error) if quoted(name) in str(error) else f"{quoted(name)}: {error}"
