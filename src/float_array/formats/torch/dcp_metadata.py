"""A parser for the `.metadata` file of a torch distributed checkpoint, which lists its shards."""

import io
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from float_array._runtime.messages import quoted
from float_array.base.dtypes import Shape
from float_array.errors import FormatError
from float_array.formats.torch.safe_unpickle import (
    Call,
    Global,
    items_of,
    named_items_of,
    read_pickle,
)
from float_array.formats.torch.tensors import sizes_in
from float_array.formats.validation import (
    MAX_DCP_METADATA_BYTES,
    MAX_DCP_METADATA_STEPS,
    checked_shape,
    corrupt,
    is_count,
    over_limit,
)
from float_array.storage.file import RandomAccessFile
from float_array.weights.tree import MAX_DEPTH, Keys, dotted


class Extent(NamedTuple):
    """The file name and byte range of one shard or value of a distributed checkpoint."""

    file: str
    offset: int
    length: int


@dataclass
class Item:
    """One entry of a distributed checkpoint: a tensor, or any other value if `dtype` is None.

    Attributes:
        keys: The path of the entry in the nested state dict.
        dtype: The name of the tensor's dtype in torch.
        shards: Where each shard is stored, by the shard's offsets in the tensor and its shape.
    """

    keys: Keys
    dtype: str | None = None
    shape: Shape = ()
    shards: dict[tuple[Shape, Shape], Extent] = field(default_factory=dict)


def read_items(file: RandomAccessFile) -> dict[str, Item]:
    """Return the entries in a `.metadata` file by their flat names, in state dict order."""
    if file.size > MAX_DCP_METADATA_BYTES:
        raise over_limit(file, "bytes in its list of shards", MAX_DCP_METADATA_BYTES)
    root, _ = read_pickle(file, io.BytesIO(file.head(file.size)), MAX_DCP_METADATA_STEPS)
    fields = _fields(root)
    if _class_of(root) != "Metadata" or not isinstance(fields.get("state_dict_metadata"), Call):
        raise corrupt(file, "it does not list the contents of a distributed checkpoint")
    parser = _ItemParser(file, fields.get("storage_data"))
    paths = named_items_of(fields.get("planner_data"))
    entries = named_items_of(fields["state_dict_metadata"])
    if 2 * len(entries) != len(fields["state_dict_metadata"].items):
        raise corrupt(file, "its names are not all different strings")
    names = [name for name in paths | entries if name in entries]
    return {name: parser.item(name, entries[name], paths.get(name, (name,))) for name in names}


class _ItemParser:
    """Validates and converts the entries of a distributed checkpoint's pickled `.metadata`."""

    def __init__(self, file: RandomAccessFile, storage: Any) -> None:
        self._file = file
        # An entry is removed when it is used, so that repeating one in a pickle adds no work.
        self._stored: dict[tuple[str, Shape], Any] = {}
        for index, info in items_of(storage):
            fields = _fields(index)
            if type(name := fields.get("fqn")) is not str:
                raise corrupt(file, "a shard has no name")
            offsets = () if fields.get("offset") is None else self._sizes(name, fields["offset"])
            self._stored[name, offsets] = info

    def _sizes(self, name: str, node: Any) -> Shape:
        return checked_shape(self._file, name, sizes_in(node))

    def item(self, name: str, entry: Any, path: Any) -> Item:
        file, fields = self._file, _fields(entry)
        usable = type(path) is tuple and 0 < len(path) <= MAX_DEPTH and type(path[0]) is str
        if not usable or not all(is_count(k) or (type(k) is str and k in name) for k in path):
            raise corrupt(file, f"{quoted(name)} has no valid path in the state dict")
        item = Item(path if dotted(path) == name else (name,))
        if _class_of(entry) == "BytesStorageMetadata":
            item.shards[(), ()] = self._extent(name, ())
            return item
        match fields.get("properties"), fields.get("chunks"):
            case Call(state=(Global(kind), *_)), list(chunks):
                item.dtype = kind.removeprefix("torch.")
            case _:
                raise corrupt(file, f"{quoted(name)} lacks a dtype or a list of shards")
        item.shape = self._sizes(name, fields.get("size"))
        for chunk in map(_fields, chunks):
            offsets, sizes = (self._sizes(name, chunk.get(key)) for key in ("offsets", "sizes"))
            if not len(offsets) == len(sizes) == len(item.shape):
                raise corrupt(file, f"a shard of {quoted(name)} has the wrong number of axes")
            if 0 not in sizes:
                item.shards[offsets, sizes] = self._extent(name, offsets)
        chunks.clear()  # so that a list which many tensors share is processed only once
        return item

    def _extent(self, name: str, offsets: Shape) -> Extent:
        fields = _fields(self._stored.pop((name, offsets), None))
        if fields.get("transform_descriptors"):
            raise FormatError(
                f"{self._file.name} has {quoted(name)} compressed or transformed by an extension, "
                "such as ZStandard. Save it without `_extensions`, or join it with "
                "torch.distributed.checkpoint.format_utils.dcp_to_torch_save."
            )
        path, offset, length = map(fields.get, ("relative_path", "offset", "length"))
        if type(path) is not str or not is_count(offset) or not is_count(length):
            raise corrupt(self._file, f"it does not say where a shard of {quoted(name)} is stored")
        if len(path) > 255 or not path.isprintable() or "/" in path or path in ("", ".", ".."):
            cause = f"it puts {quoted(name)} in {quoted(path)}, in another folder"
            raise corrupt(self._file, cause)
        return Extent(path, fields["offset"], fields["length"])


def _fields(node: Any) -> dict[str, Any]:
    """Return the attributes of an object in a parsed pickle, by name.

    The result is empty if there are over 32, which no object in a valid `.metadata` file has.
    """
    state = node.state if isinstance(node, Call) else None
    return named_items_of(state) if isinstance(state, Call) and len(state.items) <= 32 else {}


def _class_of(node: Any) -> str | None:
    match node:
        case Call(Global(name)):
            return name.rpartition(".")[2]
    return None
