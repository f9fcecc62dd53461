"""How the rest of a tree follows its arrays to their new names.

A container moves if all the arrays in it do so alike, and takes its plain values along.
"""

import json
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from float_array.errors import ShapeError
from float_array.weights.tree import MAX_DEPTH, Flattened, Keys, dotted, is_plain
from float_array.weights.treedef import (
    GONE,
    TREE_KEY,
    VERSIONS_KEY,
    no_place,
    read_structure,
    split_tree,
    versions_in,
)


class Moves:
    """Where everything goes, given the old keys and the new name of each array."""

    def __init__(self, arrays: Iterable[tuple[Keys, str]]) -> None:
        found: dict[Keys, set[Keys]] = {}
        for old, name in arrays:
            new, head, tail = _rekeyed(old, name)
            for i in range(len(old) + 1):
                if i >= len(old) - tail:
                    found.setdefault(old[:i], set()).add(new[: i + len(new) - len(old)])
                elif i <= head or len(new) == len(old):
                    found.setdefault(old[:i], set()).add(new[:i])
        self.targets = {old: new.pop() for old, new in found.items() if len(new) == 1}

    def of(self, keys: Keys) -> Keys:
        for i in range(len(keys), -1, -1):
            if keys[:i] in self.targets:
                return self.targets[keys[:i]] + keys[i:]
        return keys

    def of_name(self, name: str) -> str:
        return dotted(self.of(_parts(name)))


def _parts(name: str) -> Keys:
    return tuple(name.split(".", MAX_DEPTH - 1)) if name else ()


def _rekeyed(old: Keys, name: str) -> tuple[Keys, int, int]:
    """The keys that spell `name`, and how many of the old ones they start and end with."""
    head, tail, rest = 0, 0, f".{name}."
    while tail < len(old) and rest.endswith(end := f".{old[-1 - tail]!s}."):
        tail, rest = tail + 1, rest[: 1 - len(end)]
    most = len(old) - max(tail, 1)  # an array does not become a container
    while head < most and rest.startswith(start := f".{old[head]!s}."):
        if not tail and rest == start:
            break
        head, rest = head + 1, rest[len(start) - 1 :]
    replaced = old[head : len(old) - tail]
    # Keys with dots in them, as a state dict has, are not taken apart.
    dots = len(replaced) - 1 if any("." in str(key) for key in replaced) else MAX_DEPTH - len(old)
    middle: list[Any] = rest[1:-1].split(".", max(dots, 0)) if rest != "." else []
    for i, key in enumerate(replaced if len(replaced) == len(middle) else ()):
        if type(key) is int and middle[i].isdecimal() and str(int(middle[i])) == middle[i]:
            middle[i] = int(middle[i])
    return (*old[:head], *middle, *old[len(old) - tail :]), head, tail


def renamed_entries(
    metadata: Mapping[str, str], names: Mapping[str, str], selected: Container[str]
) -> tuple[dict[str, str], frozenset[str]]:
    """The metadata for the arrays' new `names`, and those of the plain values not `selected`."""
    entries = {}
    if versions := versions_in(metadata):
        moves = Moves((_parts(old), new) for old, new in names.items())
        # Of two modules that end up under one name, as when a wrapper is cut out, the inner counts.
        moved = {moves.of_name(module): notes for module, notes in versions.items()}
        entries[VERSIONS_KEY] = json.dumps(moved, separators=(",", ":"))
    if TREE_KEY not in metadata:
        return entries, frozenset()
    tree = read_structure(metadata, lambda name: ... if name in names else GONE)
    leaves = Flattened(tree).leaves
    named = {keys: dotted(keys) for keys, leaf in leaves if not is_plain(leaf)}
    moves = Moves((keys, names.get(name, name)) for keys, name in named.items())
    root, others = _Branch(), {}
    for keys, leaf in leaves:
        # A list of values and arrays is one value, once its arrays are gone.
        items = ((*keys, i) for i in range(len(leaf) if isinstance(leaf, list | tuple) else 0))
        if keys in named or dotted(keys) in selected or any(dotted(k) in selected for k in items):
            root.put(moves.of(keys), leaf)
        elif keys:
            others[moves.of(keys)] = leaf
    unselected = set()
    for keys, leaf in others.items():
        with suppress(ShapeError):  # what was not asked for makes way
            root.put(keys, leaf)
            unselected.add(dotted(keys))
    kinds = {}
    for keys, _ in leaves:
        for i in range(len(keys)):
            if (kind := type(reduce(getitem, keys[:i], tree))) is not dict:
                kinds[moves.of(keys[:i])] = kind
    entries[TREE_KEY] = split_tree(root.built((), kinds))[1][TREE_KEY]
    return entries, frozenset(unselected)


class _Branch(dict[Any, Any]):
    def put(self, keys: Keys, leaf: Any) -> None:
        node = self
        for key in keys[:-1]:
            if not isinstance(node := node.setdefault(key, _Branch()), _Branch):
                raise no_place(dotted(keys))
        if not keys or keys[-1] in node:
            raise no_place(dotted(keys))
        node[keys[-1]] = leaf

    def built(self, keys: Keys, kinds: Mapping[Keys, type]) -> Any:
        """A list or tuple stays one while its keys are still its positions."""
        items = {
            key: node.built((*keys, key), kinds) if isinstance(node, _Branch) else node
            for key, node in self.items()
        }
        if keys in kinds and items.keys() == set(range(len(items))):
            return kinds[keys](items[i] for i in range(len(items)))
        return items
