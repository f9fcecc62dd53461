"""The side files that a save writes next to the weights: config, tokenizer, licence and so on.

`place` decides which files to copy and what to call the weights file. `stage_side_files` and
`remove_stale` carry out that plan.
"""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from float_array.checkpoints import hf_filenames
from float_array.checkpoints.destination import Destination, refuse_published
from float_array.checkpoints.hf_filenames import CONFIG
from float_array.checkpoints.model_dir import Folder, SideFiles, keep_existing_docs, warn_left_out
from float_array.errors import FormatError
from float_array.storage.file import MemoryFile
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import Store, Transaction
from float_array.storage.writable import CopyWriter


def place(
    destination: Destination, source: str | os.PathLike[str] | None
) -> tuple[Destination, SideFiles]:
    """Choose the name of the weights file, and plan to copy the side files of the model `source`.

    In a model folder, the weights get the name that the model's library looks for. Returns the
    destination with that name, and the planned side files.
    """
    files: SideFiles = {}
    name = None
    if source is not None:
        files, name = side_files_of(source, destination)
        files = keep_existing_docs(files, destination.store)
        refuse_published(destination, files)
    if not destination.is_model_folder:
        return destination, files
    existing = Folder.at_place(destination.folder_location)
    with suppress(FormatError, PermissionError):  # raised later if the config is needed
        name = name or (weights_name(existing) if existing else None)
    name = name or destination.name
    if existing and name != destination.name:  # `load` would prefer the old files to the new
        old = [x for x in existing.files if hf_filenames.checkpoint_of(x) == destination.name]
        files |= dict.fromkeys(existing.paths(old))
    return destination._replace(name=name), files


def side_files_of(
    source: str | os.PathLike[str], destination: Destination
) -> tuple[SideFiles, str | None]:
    """Return the side files to copy from the model `source`, and the name for the weights file."""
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
    skipped = []
    for part in model.parts:
        wanted, others = part.survey(_entry_if_clear(part) if part is model else None)
        if part is not model and hf_filenames.PIPELINE not in model.files:
            wanted, others = part.files, []  # a small module, such as a head, is copied whole
        files |= part.copies(wanted, destination.folder)
        skipped += [os.path.join(part.at, name) for name in others]
    warn_left_out(model, skipped)
    return files, weights_name(model)


def _entry_if_clear(folder: Folder) -> str | None:
    with suppress(FormatError):  # the source's weights are not copied, so they may be incomplete
        return folder.entry
    return None


def weights_name(folder: Folder) -> str | None:
    """Return the safetensors file name that the library of the model in `folder` looks for.

    Returns None if the folder's files do not show which library that is.
    """
    entry = _entry_if_clear(folder) or ""
    entry = "" if entry.endswith(".delta") else entry  # a delta's name identifies no library
    if entry.endswith(".safetensors") and hf_filenames.named_entry(folder.json(CONFIG)):
        return os.path.basename(entry)
    if entry:
        return hf_filenames.library_name(entry) or hf_filenames.MODEL_FILE
    if hf_filenames.ADAPTER_CONFIG in folder.files:
        return hf_filenames.ADAPTER_FILE
    config = folder.json(CONFIG)
    diffusers = isinstance(config, dict) and "_diffusers_version" in config
    return hf_filenames.DIFFUSERS_FILE if diffusers and "model_type" not in config else None


def stage_side_files(stack: ExitStack, store: Store, files: SideFiles) -> Callable[[], None]:
    """Write the side files where no reader sees them, and return a function that commits them."""
    staged: dict[str, tuple[Transaction, list[str]]] = {}
    for path, content in files.items():
        folder, name = os.path.split(path)
        if content is None:
            continue
        if folder not in staged:
            store.target(path)
            staged[folder] = stack.enter_context(store.transaction(folder)), []
        transaction, names = staged[folder]
        file = MemoryFile(content) if isinstance(content, bytes) else content.open()
        transaction.write(name, CopyWriter(file))
        names.append(name)

    def publish() -> None:
        for transaction, names in staged.values():
            transaction.publish(*names)

    return publish


def remove_stale(store: Store, files: SideFiles) -> None:
    """Remove the files that the plan `files` marks for removal."""
    # Remove an index before its shards, so that no reader finds an index with missing shards.
    for path in sorted(files, key=lambda path: not path.endswith(".json")):
        if files[path] is None:
            store.remove(path)
