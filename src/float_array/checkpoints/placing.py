"""Where a save to a model folder puts its weights, and what it puts beside them."""

import errno
import json
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import BytesIO

from float_array.checkpoints import folders, hub
from float_array.checkpoints.commit import remove
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.side_files import Folder, SideFiles, sparing_papers, warn_left_out
from float_array.checkpoints.staging import Stage, sync_file
from float_array.errors import FormatError


def place(
    destination: Destination, source: str | os.PathLike[str] | None
) -> tuple[Destination, SideFiles]:
    """The destination under the name that its library looks for, and the files from `source`."""
    files: SideFiles = {}
    name = None
    if source is not None:
        model = Folder.of(source)
        if model is None:
            code = errno.ENOTDIR if os.path.isfile(source) else errno.ENOENT
            raise OSError(code, "side_files_from takes a model folder, not", os.fspath(source))
        left = []
        for part in model.parts:
            wanted, others = part.survey(_entry(part) if part is model else None)
            if part is not model and folders.PIPELINE not in model.files:
                wanted, others = part.files, []  # a small head, which the model needs as it is
            files |= part.copies(wanted, destination.folder)
            left += [os.path.join(part.at, name) for name in others]
        warn_left_out(model, left)
        files = sparing_papers(files)
        name = _weights_name(model)
    if not destination.is_model_folder:
        return destination, files
    there = Folder.of(destination.folder)
    name = name or (there and _weights_name(there)) or destination.name
    if there and name != destination.name:  # `load` would go on preferring these
        old = [file for file in there.files if folders.checkpoint_of(file) == destination.name]
        files |= dict.fromkeys(map(there.get, old))
    return destination._replace(name=name), files


def _entry(folder: Folder) -> str | None:
    with suppress(FormatError):  # its weights are not needed, so they need not be clear or whole
        return folder.entry
    return None


def _weights_name(folder: Folder) -> str | None:
    entry = _entry(folder) or ""
    if entry.endswith(".safetensors") and folders.named_entry(folder.json(folders.CONFIG)):
        return os.path.basename(entry)
    if entry:
        return folders.library_name(entry) or folders.MODEL_FILE
    if folders.ADAPTER_CONFIG in folder.files:
        return folders.ADAPTER_FILE
    config = folder.json(folders.CONFIG)
    diffusers = isinstance(config, dict) and "_diffusers_version" in config
    return folders.DIFFUSERS_FILE if diffusers and "model_type" not in config else None


def naming(files: SideFiles, folder: str, entry: str) -> SideFiles:
    """A config that names `entry`, if the one that `folder` will have names another checkpoint."""
    path = os.path.join(folder, folders.CONFIG)
    content = files.get(path, path)
    config = json.loads(content) if isinstance(content, bytes) else folders.read_json(content)
    if not isinstance(config, dict) or config.get(folders.WEIGHTS_KEY) in (None, entry):
        return {}
    return {path: folders.json_bytes(config | {folders.WEIGHTS_KEY: entry})}


def stage_side_files(stack: ExitStack, files: SideFiles) -> Callable[[], None]:
    """Write the files out of sight, and return the call that puts them in place."""
    staged: dict[str, tuple[Stage, list[str]]] = {}
    for path, content in files.items():
        folder, name = os.path.split(path)
        if content is None:
            continue
        if folder not in staged:
            hub.refuse_cache(os.path.join(os.path.realpath(folder), name))
            staged[folder] = stack.enter_context(Stage(folder)), []
        stage, names = staged[folder]
        with BytesIO(content) if isinstance(content, bytes) else open(content, "rb") as source:
            file = stage.create(name)
            with open(file.fd, "wb", closefd=False) as stream:
                shutil.copyfileobj(source, stream)
        sync_file(file.fd)
        names.append(name)

    def publish() -> None:
        for stage, names in staged.values():
            stage.publish(*names)

    return publish


def remove_stale(files: SideFiles) -> None:
    # An index goes before its shards, so that no reader finds it without them.
    for path in sorted(files, key=lambda path: not path.endswith(".json")):
        if files[path] is None:
            remove(*os.path.split(path))
