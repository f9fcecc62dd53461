"""The files that go with a model's weights: its config, tokenizer and the like."""

import errno
import os

from float_array.checkpoints import hub

_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".py")


def _is_side_file(name: str) -> bool:
    return name.endswith(_SUFFIXES) and not name.endswith(".index.json") and name[0] != "."


def find_side_files(source: str | os.PathLike[str]) -> dict[str, str]:
    """The path of each side file, by name, in a model folder or `hf://owner/name`."""
    if hub.is_hub(source):
        repo = hub.HubPath.parse(str(source))
        names = filter(_is_side_file, repo.names(repo.inside))
        paths = {name: repo.get(os.path.join(repo.inside, name)) for name in names}
        return {name: path for name, path in paths.items() if path is not None}
    folder = os.path.abspath(os.path.expanduser(source))
    if os.path.isfile(folder):
        raise NotADirectoryError(errno.ENOTDIR, "side_files_from takes a model folder, not", folder)
    with os.scandir(folder) as entries:
        return {e.name: e.path for e in entries if _is_side_file(e.name) and e.is_file()}
