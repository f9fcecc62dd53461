"""From what a pickle describes to a weight map: arrays and plain values, in their nesting."""

from collections.abc import Iterable
from typing import Any

from float_array._runtime.text import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.nested import MAX_DEPTH
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.formats.limits import MAX_HEADER_BYTES
from float_array.checkpoints.formats.npy import UNNAMED
from float_array.checkpoints.formats.pickled_arrays import Arrays
from float_array.checkpoints.formats.pickles import Call, Global, Persistent
from float_array.checkpoints.formats.problems import corrupt, lacking, over_limit
from float_array.chunks.files import OpenFile
from float_array.errors import FormatError, ShapeError

_DICTS = {f"collections.{name}" for name in ("OrderedDict", "defaultdict", "Counter")}
_DICTS.add("builtins.dict")

# Each of these gives its first argument, with something added that is no concern of ours.
_WRAPPERS = {
    f"torch._utils._rebuild_{name}"
    for name in (
        "parameter",
        "parameter_with_state",
        "device_tensor_from_cpu_tensor",
        "device_tensor_from_numpy",
        "xla_tensor",
    )
}
_SUBCLASSES = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}

# A pickle may name one part many times, so the tree that it stands for is measured as it is
# built: the text in it, and about this many bytes for each value and for each object.
_VALUE_BYTES, _OBJECT_BYTES = 16, 128

_SKIPPED: Any = object()


def weights_of(file: OpenFile, root: Any, arrays: Arrays, pickle_bytes: int) -> WeightMap:
    """Warns of what it leaves out."""
    builder = _Builder(file, arrays, min(64 * pickle_bytes + (4 << 20), 2 * MAX_HEADER_BYTES))
    tree = builder.build(root, "", 0)
    if tree is _SKIPPED:
        raise FormatError(
            f"{file.name} holds one {quoted(builder.skipped[0][1])}, and only running its code "
            "would rebuild that. Load it with torch if you trust it, and save its state_dict()."
        )
    if isinstance(tree, BaseFloatArray):
        tree = {UNNAMED: tree}
    flat = isinstance(tree, dict) and all(
        isinstance(name, str) and isinstance(value, BaseFloatArray) for name, value in tree.items()
    )
    try:
        weights = WeightMap(tree) if flat else WeightMap.from_nested(tree)
    except ShapeError as error:
        raise FormatError(f"{file.name} cannot be given dotted names. {error}") from None
    return lacking(weights, file, builder.skipped)


class _Builder:
    def __init__(self, file: OpenFile, arrays: Arrays, budget: int) -> None:
        self.skipped: list[tuple[str, str]] = []
        self._file, self._arrays = file, arrays
        self._budget = self._left = budget
        self._open: set[int] = set()

    def build(self, node: Any, name: str, depth: int) -> Any:
        """The value called `name`, or _SKIPPED."""
        if _is_plain(node):
            self._spend(_VALUE_BYTES + _text_bytes(node))
            return node
        self._spend(_OBJECT_BYTES + len(name))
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
        match node:
            case list() | tuple():
                # A plain value needs no name, and a list may hold millions of them.
                items = [
                    self.build(item, "" if _is_plain(item) else _inside(name, i), depth)
                    for i, item in enumerate(node)
                ]
                return type(node)([None if item is _SKIPPED else item for item in items])
            case Call(Global(function), (inner, *_)) if function in _WRAPPERS or (
                function == "torch.Size"
            ):
                return self.build(inner, name, depth)
            case Call(Global(function), (inner, _, arguments, _)) if function in _SUBCLASSES:
                return self.build(Call(inner, arguments), name, depth)
            case Call(Global(function)) if function in _DICTS or node.items:
                return self._build_dict(self._pairs(node), name, depth)
            case Call(Global("copyreg._reconstructor" | "copy_reg._reconstructor"), (kind, *_)):
                return self._skip(name, _kind_of(kind))
            case Call(function):
                found = self._arrays.make(node, name or UNNAMED)
                if isinstance(found, BaseFloatArray):
                    return found
                return self._skip(name, found or _kind_of(function))
        return self._skip(name, _kind_of(node))

    def _pairs(self, node: Call) -> Iterable[Any]:
        match node.function, node.arguments:
            case Global("collections.Counter"), (Call(items=items),):
                yield from zip(items[::2], items[1::2], strict=True)
            case Global("collections.OrderedDict"), (list(pairs),):  # as Python 2 wrote it
                yield from pairs
        yield from zip(node.items[::2], node.items[1::2], strict=True)

    def _build_dict(self, pairs: Iterable[Any], name: str, depth: int) -> dict[Any, Any]:
        built = {}
        for pair in pairs:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise corrupt(self._file, f"{quoted(name)} is not made of keys and values")
            key, node = pair
            self._spend(_VALUE_BYTES + _text_bytes(key))
            # Longer numbers can be chosen to have one hash, which makes a dict quadratic.
            if not _is_plain(key) or (type(key) is int and key.bit_length() > 64):
                self._spend(_OBJECT_BYTES)
                self._skip(name, f"an entry whose key is a {_kind_of(key)}")
                continue
            value = self.build(node, "" if _is_plain(node) else _inside(name, key), depth)
            if value is not _SKIPPED:
                built[key] = value
        return built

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
        return len(node)
    return node.bit_length() // 3 if type(node) is int else 0


def _inside(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _kind_of(node: Any) -> str:
    match node:
        case Call(kind) | Persistent(("module", kind, *_)):  # a module's class, in a legacy file
            node = kind
    if isinstance(node, Global):
        return "bytes" if node.name == "_codecs.encode" else node.name.removeprefix("builtins.")
    return {"Persistent": "storage", "Call": "object"}.get(kind := type(node).__name__, kind)
