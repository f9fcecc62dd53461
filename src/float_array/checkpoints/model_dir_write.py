"""Where a save to a model folder puts its weights, and what it puts beside them."""

import errno
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from float_array.checkpoints import hf_filenames
from float_array.checkpoints.destination import Destination, refuse_published
from float_array.checkpoints.hf_filenames import read_json
from float_array.checkpoints.model_dir import Folder, SideFiles, keep_existing_docs, warn_left_out
from float_array.errors import FormatError
from float_array.storage.file import MemoryFile
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import Location, Store, Transaction
from float_array.storage.writable import CopyWriter


def place(
    destination: Destination, source: str | os.PathLike[str] | None
) -> tuple[Destination, SideFiles]:
    """The destination under the name that its library looks for, and the files from `source`."""
    files: SideFiles = {}
    name = None
    if source is not None:
        files, name = side_files_of(source, destination)
        files = keep_existing_docs(files, destination.store)
        refuse_published(destination, files)
    if not destination.is_model_folder:
        return destination, files
    there = Folder.at_place(Location(destination.store, destination.folder))
    with suppress(
        FormatError, PermissionError
    ):  # `agreeing_files` says so, if it needs that config
        name = name or (weights_name(there) if there else None)
    name = name or destination.name
    if there and name != destination.name:  # `load` would go on preferring these
        old = [file for file in there.files if hf_filenames.checkpoint_of(file) == destination.name]
        files |= dict.fromkeys(there.paths(old))
    return destination._replace(name=name), files


def side_files_of(
    source: str | os.PathLike[str], destination: Destination
) -> tuple[SideFiles, str | None]:
    """The files to copy from a model, and the name that its library wants for the weights."""
    if not destination.folder:
        raise FormatError("Side files cannot go into a file object. Save to a folder.")
    files: SideFiles = {}
    # The options of one kind of store mean nothing to another.
    paths = os.fspath(source), destination.folder
    schemes = {path.partition("://")[0] for path in paths if "://" in path}
    model = Folder.of(source, destination.options if len(schemes) == 1 else None)
    if model is None:
        code = errno.ENOTDIR if os.path.isfile(source) else errno.ENOENT
        raise OSError(code, "side_files_from takes a model folder, not", without_secrets(source))
    left = []
    for part in model.parts:
        wanted, others = part.survey(_entry(part) if part is model else None)
        if part is not model and hf_filenames.PIPELINE not in model.files:
            wanted, others = part.files, []  # a small head, which the model needs as it is
        files |= part.copies(wanted, destination.folder)
        left += [os.path.join(part.at, name) for name in others]
    warn_left_out(model, left)
    return files, weights_name(model)


def _entry(folder: Folder) -> str | None:
    with suppress(FormatError):  # its weights are not needed, so they need not be clear or whole
        return folder.entry
    return None


def weights_name(folder: Folder) -> str | None:
    entry = _entry(folder) or ""
    entry = "" if entry.endswith(".delta") else entry  # whose name says nothing of a library
    if entry.endswith(".safetensors") and hf_filenames.named_entry(
        folder.json(hf_filenames.CONFIG)
    ):
        return os.path.basename(entry)
    if entry:
        return hf_filenames.library_name(entry) or hf_filenames.MODEL_FILE
    if hf_filenames.ADAPTER_CONFIG in folder.files:
        return hf_filenames.ADAPTER_FILE
    config = folder.json(hf_filenames.CONFIG)
    diffusers = isinstance(config, dict) and "_diffusers_version" in config
    return hf_filenames.DIFFUSERS_FILE if diffusers and "model_type" not in config else None


def naming_entry(files: SideFiles, folder: Location, entry: str) -> SideFiles:
    """A new config, if the one that `folder` will have names a checkpoint other than `entry`."""
    there = folder.child(hf_filenames.CONFIG)
    content = files.get(there.path)
    if there.path not in files:
        content = Location(folder.store.cached_listing(os.path.join(folder.path, "")), there.path)
    with suppress(FormatError, PermissionError):
        old = json.loads(content) if isinstance(content, bytes) else content and read_json(content)
        if isinstance(old, dict) and old.get(hf_filenames.WEIGHTS_KEY) not in (None, entry):
            return {there.path: hf_filenames.json_bytes(old | {hf_filenames.WEIGHTS_KEY: entry})}
    return {}


def stage_side_files(stack: ExitStack, store: Store, files: SideFiles) -> Callable[[], None]:
    """Write the files out of sight, and return the call that puts them in place."""
    staged: dict[str, tuple[Transaction, list[str]]] = {}
    for path, content in files.items():
        folder, name = os.path.split(path)
        if content is None:
            continue
        if folder not in staged:
            store.target(path)
            staged[folder] = stack.enter_context(store.transaction(folder)), []
        draft, names = staged[folder]
        draft.write(
            name, CopyWriter(MemoryFile(content) if isinstance(content, bytes) else content.open())
        )
        names.append(name)

    def publish() -> None:
        for draft, names in staged.values():
            draft.publish(*names)

    return publish


def remove_stale(store: Store, files: SideFiles) -> None:
    # An index goes before its shards, so that no reader finds it without them.
    for path in sorted(files, key=lambda path: not path.endswith(".json")):
        if files[path] is None:
            store.remove(path)
