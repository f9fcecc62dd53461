"""From what a pickle describes to a weight map: arrays and plain values, in their nesting."""

from collections import Counter
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring_ascii
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.errors import FormatError, ShapeError
from float_array.formats.npy import UNNAMED
from float_array.formats.torch.safe_unpickle import Call, Global, Persistent
from float_array.formats.torch.tensors import Arrays, dtype_named_by
from float_array.formats.validation import (
    MAX_HEADER_BYTES,
    corrupt,
    finish_read,
    is_count,
    over_limit,
)
from float_array.storage.file import RandomAccessFile
from float_array.weights.tree import MAX_DEPTH, with_versions
from float_array.weights.treedef import in_order
from float_array.weights.weight_map import WeightMap

_DICTS = {f"collections.{name}" for name in ("OrderedDict", "defaultdict", "Counter")}
_DICTS.add("builtins.dict")

_NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}
_SETS = {"builtins.set", "builtins.frozenset"}

# Each of these stands for its first argument.
_WRAPPERS = {"torch.Size", "torch._utils._rebuild_parameter", "builtins.bytearray"}
_FROM_DEVICES = {
    f"torch._utils._rebuild_{name}"
    for name in ("device_tensor_from_cpu_tensor", "device_tensor_from_numpy", "xla_tensor")
}
_SUBCLASSES = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}

# A pickle may name one part many times, so the tree that it stands for is measured as it is
# built: the text in it as JSON has it, and about this many bytes for each value, entry and object.
_VALUE_BYTES, _ENTRY_BYTES, _OBJECT_BYTES = 16, 32, 128
_LONGEST_BYTES = 16 << 20  # they go into the metadata
_MOST_ALIKE = 64  # keys can be chosen to have one hash, which makes a dict quadratic

_SKIPPED: Any = object()


class Unpickled(NamedTuple):
    root: Any
    arrays: Arrays
    size: int  # of the pickle, or of its file if that is less


def weights_of(
    file: RandomAccessFile, pickle: Unpickled, unread: list[tuple[str, str]]
) -> WeightMap:
    """Warns of what it leaves out, and of the `unread` parts of the file."""
    builder = _Builder(file, pickle.size)
    tree = builder.build_root(pickle, "")
    if tree is _SKIPPED:
        raise FormatError(
            f"{file.name} holds one {quoted(builder.skipped[0][1])}, and only running its code "
            "would rebuild that. Load it with torch if you trust it, and save its state_dict()."
        )
    if isinstance(tree, BaseFloatArray):
        tree = {UNNAMED: tree}
    return finish_read(as_map(file, tree), file, builder.skipped + unread)


def values_of_pickles(
    file: RandomAccessFile, pickles: Mapping[str, Unpickled]
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """The value of each, within one limit for them all, and what was skipped."""
    builder = _Builder(file, sum(pickle.size for pickle in pickles.values()))
    built = {name: builder.build_root(pickle, name) for name, pickle in pickles.items()}
    return {name: value for name, value in built.items() if value is not _SKIPPED}, builder.skipped


def as_map(file: RandomAccessFile, tree: Any) -> WeightMap:
    flat = isinstance(tree, dict) and all(
        isinstance(name, str) and isinstance(value, BaseFloatArray) for name, value in tree.items()
    )
    try:
        return WeightMap(tree) if flat else WeightMap.from_nested(tree)
    except ShapeError as error:
        raise FormatError(f"{file.name} cannot be given dotted names. {error}") from None


class _Builder:
    def __init__(self, file: RandomAccessFile, pickle_bytes: int) -> None:
        self.skipped: list[tuple[str, str]] = []
        self._file = file
        self._budget = self._left = min(64 * pickle_bytes + (4 << 20), 2 * MAX_HEADER_BYTES)
        self._open: set[int] = set()

    def build_root(self, pickle: Unpickled, name: str) -> Any:
        self._arrays: Arrays = pickle.arrays
        return self.build(pickle.root, name, 0)

    def build(self, node: Any, name: str, depth: int) -> Any:
        """The value called `name`, or _SKIPPED."""
        if _is_plain(node):
            self._spend(_VALUE_BYTES + _text_bytes(node))
            return node
        self._spend(_OBJECT_BYTES)  # its entry has paid for the name
        if depth > MAX_DEPTH:
            raise over_limit(self._file, "levels of nesting", MAX_DEPTH)
        if id(node) in self._open:
            return self._skip(name, "a container inside itself")
        self._open.add(id(node))
        try:
            return self._build_object(node, name, depth + 1)
        finally:
            self._open.remove(id(node))

    def _build_object(self, node: Any, name: str, depth: int) -> Any:
        match node:  # first, what nearly every object is
            case Call(Global("torch._utils._rebuild_tensor_v2")):
                return self._or_skip(self._arrays.make(node, name or UNNAMED), name, node)
        if (setting := self._setting(node)) is not None:
            self._spend(_text_bytes(setting))
            return setting
        match node:
            case list() | tuple():
                return type(node)(self._build_items(node, name, depth))
            case Call(Global(function), ([*members],) | (*members,)) if function in _SETS:
                return in_order(self._build_items([*members, *(node.members or ())], name, depth))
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
                versions = _attributes(state).get("_metadata")
                return with_versions(built, self.build(versions, _inside(name, "_metadata"), depth))
            case Call(Global("copyreg._reconstructor" | "copy_reg._reconstructor"), (kind, *_)):
                return self._skip(name, _kind_of(kind))
            case Call():
                return self._or_skip(self._arrays.make(node, name or UNNAMED), name, node)
        return self._skip(name, _kind_of(node))

    def _setting(self, node: Any) -> str | bytes | None:
        """What a tree stores for bytes, a path, a device or a dtype."""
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
        if (held := self._arrays.bytes_in(node)) is not None and held.size <= _LONGEST_BYTES:
            return held.content
        return dtype_named_by(node)

    def _build_items(self, nodes: Any, name: str, depth: int) -> list[Any]:
        if all(map(_is_plain, nodes)):  # they need no names, and there may be millions
            return [self.build(node, "", depth) for node in nodes]
        items = [self._build_entry(node, name, i, depth) for i, node in enumerate(nodes)]
        return [None if item is _SKIPPED else item for item in items]

    def _build_entry(self, node: Any, name: str, key: Any, depth: int) -> Any:
        name = _inside(name, key)
        self._spend(_ENTRY_BYTES + _text_bytes(name) + 8 * depth)
        return self.build(node, name, depth)

    def _skip_attributes(self, state: Any, name: str, entries: dict[Any, Any] | None) -> None:
        """Those of a dict that are not its `entries` again; those of a tensor that are tensors."""
        self._spend(_VALUE_BYTES * len(getattr(state, "items", ())))
        for key, value in _attributes(state).items():
            if entries is None:
                lost = _kind_of(value).startswith(("torch._utils._rebuild", *_SUBCLASSES))
            else:
                lost = value is not None and key != "_metadata" and key not in entries
            if lost:
                self._spend(_OBJECT_BYTES + _text_bytes(name) + _text_bytes(key))
                self._skip(_inside(name, key), "an attribute")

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
                if key is not _SKIPPED and hashes[hash(key)] > _MOST_ALIKE:
                    raise over_limit(self._file, "keys with one hash", _MOST_ALIKE)
            if key is _SKIPPED or key in built:  # its value is kept all the same
                key = f"<key {i}>"
                self._skip(_inside(name, key), f"only its key, a {_kind_of(pair[0])}")
            if (value := self._build_entry(pair[1], name, key, depth)) is not _SKIPPED:
                built[key] = value
        return built

    def _build_key(self, node: Any, name: str, depth: int) -> Any:
        count = len(self.skipped)
        key = _hashable(self.build(node, name, depth))
        whole = len(self.skipped) == count
        del self.skipped[count:]
        return key if whole else _SKIPPED

    def _or_skip(self, found: BaseFloatArray | str | None, name: str, node: Call) -> Any:
        if isinstance(found, BaseFloatArray):
            return found
        return self._skip(name, found or _kind_of(node.function))

    def _skip(self, name: str, kind: str) -> Any:
        self.skipped.append((name, kind))
        return _SKIPPED

    def _spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise over_limit(self._file, "bytes of names and plain values", self._budget)


def _is_plain(node: Any) -> bool:
    if type(node) is int:
        return node.bit_length() <= 2048  # Python refuses to print much longer ones
    return node is None or type(node) in (str, float, bool)


def _text_bytes(node: Any) -> int:
    if type(node) is str:
        return len(encode_basestring_ascii(node))  # up to 12 for a character
    if type(node) is bytes:
        return 2 * len(node)
    return node.bit_length() // 3 if type(node) is int else 0


def _hashable(key: Any) -> Any:
    """The key with Python's numbers in place of NumPy's, or _SKIPPED."""
    if type(key) is tuple:
        parts = tuple(map(_hashable, key))
        return _SKIPPED if any(part is _SKIPPED for part in parts) else parts
    if isinstance(key, BaseFloatArray) and not key.shape and key.dtype.kind in "iubf":
        key = key.item()
    return key if _is_plain(key) or type(key) is bytes else _SKIPPED


def _attributes(state: Any) -> dict[str, Any]:
    items = state.items if isinstance(state, Call) else []
    return {k: v for k, v in zip(items[::2], items[1::2], strict=True) if type(k) is str}


def _inside(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _kind_of(node: Any) -> str:
    match node:
        case Call(kind) | Persistent(("module", kind, *_)):  # a module's class, in a legacy file
            node = kind
    if isinstance(node, Global):
        return "bytes" if node.name == "_codecs.encode" else node.name.removeprefix("builtins.")
    return {"Persistent": "storage", "Call": "object"}.get(kind := type(node).__name__, kind)
