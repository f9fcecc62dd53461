"""Conversion of a parsed torch pickle into a weight map, keeping its nesting and plain values."""

from collections import Counter
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring_ascii
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.errors import FormatError, ShapeError
from float_array.formats.npy import UNNAMED
from float_array.formats.torch.safe_unpickle import Call, Global, Persistent, named_items_of
from float_array.formats.torch.tensors import ArrayBuilder, dtype_named_by
from float_array.formats.validation import (
    MAX_HEADER_BYTES,
    corrupt,
    finish_read,
    is_count,
    over_limit,
)
from float_array.storage.file import RandomAccessFile
from float_array.weights.tree import MAX_DEPTH, with_versions
from float_array.weights.treedef import sorted_members
from float_array.weights.weight_map import WeightMap

_DICTS = {"builtins.dict", *(f"collections.{x}" for x in ("OrderedDict", "defaultdict", "Counter"))}
_NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}
_SETS = {"builtins.set", "builtins.frozenset"}

# A call of one of these functions is replaced with its first argument.
_WRAPPERS = {"torch.Size", "torch._utils._rebuild_parameter", "builtins.bytearray"}
_FROM_DEVICES = {
    f"torch._utils._rebuild_{name}"
    for name in ("device_tensor_from_cpu_tensor", "device_tensor_from_numpy", "xla_tensor")
}
_SUBCLASSES = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}

# A small pickle can describe a huge tree by referring to one object many times. So the tree's size
# is limited: strings count as their JSON length, plus these bytes for each value, entry and object.
_VALUE_BYTES, _ENTRY_BYTES, _OBJECT_BYTES = 16, 32, 128
_MAX_BYTES_LENGTH = 16 << 20  # a bytes value is stored in the weight map's metadata
_MAX_COLLISIONS = 64  # many keys with one hash would make building a dict quadratic

_SKIPPED: Any = object()


class Unpickled(NamedTuple):
    """A parsed pickle, together with the object that creates arrays from its storages."""

    root: Any
    arrays: ArrayBuilder
    size: int  # the bytes in the pickle, or in its file if the file is smaller


def weights_from_pickle(
    file: RandomAccessFile, pickle: Unpickled, unread: list[tuple[str, str]]
) -> WeightMap:
    """Convert the parsed pickle of a torch file to a weight map.

    One warning lists the objects that could not be converted, and the parts of the file that the
    caller ignored, which it passes as `unread`.
    """
    builder = _Builder(file, pickle.size)
    tree = builder.build_root(pickle, "")
    if tree is _SKIPPED:
        raise FormatError(
            f"{file.name} holds one {quoted(builder.skipped[0][1])}, which cannot be loaded "
            "without running its code. Load it with torch if you trust it, and save its "
            "state_dict()."
        )
    if isinstance(tree, BaseFloatArray):
        tree = {UNNAMED: tree}
    return finish_read(tree_to_weight_map(file, tree), file, builder.skipped + unread)


def values_of_pickles(
    file: RandomAccessFile, pickles: Mapping[str, Unpickled]
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """Convert several parsed pickles from `file` to trees of arrays and Python values.

    Returns the trees by name, and the name and type of each object that had to be skipped. The
    limit on the size of a tree applies to all the trees together.
    """
    builder = _Builder(file, sum(pickle.size for pickle in pickles.values()))
    built = {name: builder.build_root(pickle, name) for name, pickle in pickles.items()}
    return {name: value for name, value in built.items() if value is not _SKIPPED}, builder.skipped


def tree_to_weight_map(file: RandomAccessFile, tree: Any) -> WeightMap:
    """Return a tree that was read from `file` as a weight map with dotted names."""
    flat = isinstance(tree, dict) and all(
        isinstance(name, str) and isinstance(value, BaseFloatArray) for name, value in tree.items()
    )
    try:
        return WeightMap(tree) if flat else WeightMap.from_nested(tree)
    except ShapeError as error:
        raise FormatError(f"{file.name} cannot be given dotted names. {error}") from None


class _Builder:
    """Builds a tree of arrays and plain values from a parsed pickle, within a size limit."""

    def __init__(self, file: RandomAccessFile, pickle_bytes: int) -> None:
        self.skipped: list[tuple[str, str]] = []
        self._file = file
        self._budget = self._left = min(64 * pickle_bytes + (4 << 20), 2 * MAX_HEADER_BYTES)
        self._ancestors: set[int] = set()

    def build_root(self, pickle: Unpickled, name: str) -> Any:
        self._arrays: ArrayBuilder = pickle.arrays
        return self.build(pickle.root, name, 0)

    def build(self, node: Any, name: str, depth: int) -> Any:
        """Convert `node` of a parsed pickle to an array, a Python value or a container of them.

        `name` is the node's dotted path in the state dict. Returns `_SKIPPED` for an unsupported
        object.
        """
        if _is_plain(node):
            self._spend(_VALUE_BYTES + _text_bytes(node))
            return node
        self._spend(_OBJECT_BYTES)  # `_build_entry` has already counted the name
        if depth > MAX_DEPTH:
            raise over_limit(self._file, "levels of nesting", MAX_DEPTH)
        if id(node) in self._ancestors:
            return self._skip(name, "a container inside itself")
        self._ancestors.add(id(node))
        try:
            return self._build_object(node, name, depth + 1)
        finally:
            self._ancestors.remove(id(node))

    def _build_object(self, node: Any, name: str, depth: int) -> Any:
        match node:  # nearly every object is a tensor, so check for that first
            case Call(Global("torch._utils._rebuild_tensor_v2")):
                return self._or_skip(self._arrays.make(node, name or UNNAMED), name, node)
        if (plain := self._plain_form(node)) is not None:
            self._spend(_text_bytes(plain))
            return plain
        match node:
            case list() | tuple():
                return type(node)(self._build_items(node, name, depth))
            case Call(Global(function), ([*members],) | (*members,)) if function in _SETS:
                members += node.members or ()
                return sorted_members(self._build_items(members, name, depth))
            case Call(Global("collections.deque"), () | ((), _)) | Call(members=list()):
                return self._build_items(node.members or [], name, depth)
            case Call(Global(function), (inner, *_)) if function in _WRAPPERS:
                return self.build(inner, name, depth)
            case Call(Global("torch._utils._rebuild_parameter_with_state"), (inner, *_, state)):
                self._skip_attributes(state, name, None)
                return self.build(inner, name, depth)
            case Call(Global(function), (inner, _, arguments, state)) if function in _SUBCLASSES:
                self._skip_attributes(state, name, None)
                return self.build(Call(inner, arguments), name, depth)
            case Call(Global(function), (inner, dtype, *_)) if function in _FROM_DEVICES:
                if not isinstance(array := self.build(inner, name, depth), BaseFloatArray):
                    return array
                return self._or_skip(self._arrays.converted(array, dtype), name, node)
            case Call(Global(function), _, state) if function in _NAMESPACES:
                return {} if state is None else self.build(state, name, depth - 1)
            case Call(Global(function), _, state) if function in _DICTS or node.items:
                built = self._build_dict(self._pairs(node), name, depth)
                self._skip_attributes(state, name, built)
                versions = named_items_of(state).get("_metadata")
                versions = self.build(versions, _child_name(name, "_metadata"), depth)
                return with_versions(built, versions)
            case Call(Global("copyreg._reconstructor" | "copy_reg._reconstructor"), (kind, *_)):
                return self._skip(name, _kind_of(kind))
            case Call():
                return self._or_skip(self._arrays.make(node, name or UNNAMED), name, node)
        return self._skip(name, _kind_of(node))

    def _plain_form(self, node: Any) -> str | bytes | None:
        """Convert a pickled path, device or dtype to a string, and pickled bytes to bytes.

        Returns None for any other kind of `node`.
        """
        match node:
            case Call(Global(kind), tuple(parts)) if kind.startswith("pathlib."):
                if not all(type(part) is str for part in parts):
                    return None
                self._spend(sum(_VALUE_BYTES + 8 * len(part) for part in parts))
                return str((PureWindowsPath if "Windows" in kind else PurePosixPath)(*parts))
            case Call(Global("torch.device"), (str(kind),)):
                return kind
            case Call(Global("torch.device"), (str(kind), int(index))) if is_count(index):
                return f"{kind}:{index}"
        pickled = self._arrays.bytes_in(node)
        if pickled is not None and pickled.size <= _MAX_BYTES_LENGTH:
            return pickled.content
        return dtype_named_by(node)

    def _build_items(self, nodes: Any, name: str, depth: int) -> list[Any]:
        if all(map(_is_plain, nodes)):  # they need no names, and there may be millions
            return [self.build(node, "", depth) for node in nodes]
        items = [self._build_entry(node, name, i, depth) for i, node in enumerate(nodes)]
        return [None if item is _SKIPPED else item for item in items]

    def _build_entry(self, node: Any, name: str, key: Any, depth: int) -> Any:
        name = _child_name(name, key)
        self._spend(_ENTRY_BYTES + _text_bytes(name) + 8 * depth)
        return self.build(node, name, depth)

    def _skip_attributes(self, state: Any, name: str, entries: dict[Any, Any] | None) -> None:
        """Record as skipped the attributes of a pickled dict or tensor whose loss could matter.

        For a dict, these are the attributes that are not also among its `entries`. For a tensor,
        `entries` is None, and these are the attributes that are tensors themselves.
        """
        self._spend(_VALUE_BYTES * len(getattr(state, "items", ())))
        for key, value in named_items_of(state).items():
            if entries is None:
                lost = _kind_of(value).startswith(("torch._utils._rebuild", *_SUBCLASSES))
            else:
                lost = value is not None and key != "_metadata" and key not in entries
            if lost:
                self._spend(_OBJECT_BYTES + _text_bytes(name) + _text_bytes(key))
                self._skip(_child_name(name, key), "an attribute")

    def _pairs(self, node: Call) -> Iterable[Any]:
        match node.function, node.arguments:
            case Global("collections.Counter"), (Call(items=items),):
                yield from zip(items[::2], items[1::2], strict=True)
            case Global("collections.OrderedDict"), (list(pairs),):  # as Python 2 wrote it
                yield from pairs
        yield from zip(node.items[::2], node.items[1::2], strict=True)

    def _build_dict(self, pairs: Iterable[Any], name: str, depth: int) -> dict[Any, Any]:
        built: dict[Any, Any] = {}
        hashes: Counter[int] = Counter()
        for i, pair in enumerate(pairs):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise corrupt(self._file, f"{quoted(name)} is not made of keys and values")
            if type(key := pair[0]) is not str:
                key = self._build_key(key, name, depth)
                hashes[hash(key)] += 1
                if key is not _SKIPPED and hashes[hash(key)] > _MAX_COLLISIONS:
                    raise over_limit(self._file, "keys with one hash", _MAX_COLLISIONS)
            if key is _SKIPPED or key in built:  # keep the value under a placeholder key
                key = f"<key {i}>"
                self._skip(_child_name(name, key), f"only its key, a {_kind_of(pair[0])}")
            if (value := self._build_entry(pair[1], name, key, depth)) is not _SKIPPED:
                built[key] = value
        return built

    def _build_key(self, node: Any, name: str, depth: int) -> Any:
        count = len(self.skipped)
        key = _hashable(self.build(node, name, depth))
        is_complete = len(self.skipped) == count
        del self.skipped[count:]
        return key if is_complete else _SKIPPED

    def _or_skip(self, found: BaseFloatArray | str | None, name: str, node: Call) -> Any:
        if isinstance(found, BaseFloatArray):
            return found
        return self._skip(name, found or _kind_of(node.function))

    def _skip(self, name: str, kind: str) -> Any:
        self.skipped.append((name, kind))
        return _SKIPPED

    def _spend(self, count: int) -> None:
        """Add `count` bytes to the estimated size of the state dict that is being built.

        Raises FormatError above a limit, so that a small malicious pickle cannot exhaust memory.
        """
        self._left -= count
        if self._left < 0:
            raise over_limit(self._file, "bytes of names and plain values", self._budget)


def _is_plain(node: Any) -> bool:
    """Return whether `node` is None, a string, a bool, or a number that can be printed."""
    if type(node) is int:
        return node.bit_length() <= 2048  # Python refuses to print much longer ones
    return node is None or type(node) in (str, float, bool)


def _text_bytes(node: Any) -> int:
    """Estimate the length of a string, bytes or an integer in JSON. Other values count as 0."""
    if type(node) is str:
        return len(encode_basestring_ascii(node))  # up to 12 for a character
    if type(node) is bytes:
        return 2 * len(node)
    return node.bit_length() // 3 if type(node) is int else 0


def _hashable(key: Any) -> Any:
    """Return a dict key with NumPy scalars as Python numbers, or _SKIPPED if it is unsupported."""
    if type(key) is tuple:
        parts = tuple(map(_hashable, key))
        return _SKIPPED if any(part is _SKIPPED for part in parts) else parts
    if isinstance(key, BaseFloatArray) and not key.shape and key.dtype.kind in "iubf":
        key = key.item()
    return key if _is_plain(key) or type(key) is bytes else _SKIPPED


def _child_name(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _kind_of(node: Any) -> str:
    """Return the name of a pickled object's type, for the warning about skipped objects."""
    match node:
        case Call(kind) | Persistent(("module", kind, *_)):  # a module's class, in a legacy file
            node = kind
    if isinstance(node, Global):
        return "bytes" if node.name == "_codecs.encode" else node.name.removeprefix("builtins.")
    return {"Persistent": "storage", "Call": "object"}.get(kind := type(node).__name__, kind)
