"""The side files of the models of a merge, compared."""

from float_array._runtime.caller import warn
from float_array._runtime.text import listed, printable, quoted
from float_array.checkpoints.folders import CONFIG, read_json
from float_array.checkpoints.side_files import Folder, same_content
from float_array.errors import FormatError, ShapeError
from float_array.hf.config import differing_keys
from float_array.hf.tokenizer import token_numbers


def check_side_files(first: Folder, other: Folder) -> None:
    """Before a merge: refuse vocabularies that clash, and name all else that differs."""
    ours, theirs = (folder.survey(folder.entry)[0] for folder in (first, other))
    found = [f"{quoted(name)} (in only one)" for name in sorted({*ours} ^ {*theirs})]
    for name in filter(theirs.__contains__, ours):
        paths = first.get(name), other.get(name)
        if same_content(*paths):
            continue
        try:
            a, b = map(read_json, paths)
        except FormatError:  # it is some other kind of file
            a = b = None
        if not isinstance(a, dict) or not isinstance(b, dict):
            found += [quoted(name)] if a is None or a != b else []
        elif name == CONFIG and first.entry:
            continue  # the maps know it, and `average` says how it differs
        elif keys := differing_keys(a, b):
            found.append(f"{quoted(name)} ({listed(keys, 5)})")
    if not found:
        return
    a, b = token_numbers(first.read), token_numbers(other.read)
    if moved := [token for token in a if b.get(token, a[token]) != a[token]]:
        raise ShapeError(
            f"{printable(first.label)} and {printable(other.label)} have different vocabularies: "
            f"{listed(moved, 3)} stand at other numbers, so a merge would mix the embeddings of "
            "different tokens. Merge models of one tokenizer, or name their weights files alone."
        )
    warn(
        f"Only the weights are merged, and all else follows {printable(first.label)}. "
        f"{printable(other.label)} differs in {', '.join(found)}."
    )
