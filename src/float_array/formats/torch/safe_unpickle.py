"""A safe pickle parser. It records the imports and calls in a pickle, and never performs them.

`pickle.Unpickler` is not safe, even with a strict `find_class`. A few bytes can make it allocate
gigabytes for its memo, or spend exponential time hashing a nested tuple. This parser never hashes,
compares or prints a value from the file, and each opcode costs time in proportion to its length.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

from float_array.errors import FormatError
from float_array.formats.validation import MAX_PICKLE_STEPS, corrupt, over_limit
from float_array.storage.file import RandomAccessFile


@dataclass(slots=True, eq=False, repr=False)
class Global:
    """The dotted name of a class, function or constant that a pickle would import."""

    name: str


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """An object that a pickle would create as `function(*arguments)`, with its state and items."""

    function: Any
    arguments: Any
    state: Any = None
    items: list[Any] = field(default_factory=list)  # alternating keys and values
    members: list[Any] | None = None  # of a set, a deque or a subclass of list


@dataclass(slots=True, eq=False, repr=False)
class Persistent:
    """A persistent ID: a reference to data outside the pickle, such as a tensor's storage."""

    id: Any


def items_of(node: Any) -> list[tuple[Any, Any]]:
    """Return the (key, value) pairs of a dict in a parsed pickle, or [] if `node` is no dict."""
    items = node.items if isinstance(node, Call) else []
    return list(zip(items[::2], items[1::2], strict=True))


def named_items_of(node: Any) -> dict[str, Any]:
    """Return the items with string keys of a dict in a parsed pickle.

    Other keys are skipped, because a malicious file could make them very slow to hash.
    """
    return {key: value for key, value in items_of(node) if type(key) is str}


_DICT, _SET = Global("builtins.dict"), Global("builtins.set")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}

# The opcodes that only push their argument: numbers, strings and bytes.
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg
    and not opcode.stack_before
    and opcode.stack_after not in ([], [pickletools.anyobject])
}
# Each opcode's name and argument reader, by its byte. This is faster than `pickletools.genops`.
_OPCODES = {
    opcode.code.encode("latin-1"): (opcode.name, opcode.arg and opcode.arg.reader)
    for opcode in pickletools.opcodes
}


def read_pickle(
    file: RandomAccessFile, stream: Any, max_steps: int | None = None
) -> tuple[Any, list[Persistent]]:
    """Parse the next pickle in `stream`, and return its value and its persistent IDs.

    The value consists of None, numbers, strings, bytes, lists, tuples, and `Global`, `Call` and
    `Persistent` objects. It may refer to one object many times, or contain itself.

    Raises:
        FormatError: If the pickle is invalid, or has more than `max_steps` opcodes.
    """
    machine, max_steps = _Machine(), max_steps or MAX_PICKLE_STEPS
    try:
        for count in range(max_steps):
            if (code := stream.read(1)) not in _OPCODES:
                raise ValueError(f"{code!r} is not an opcode" if code else "it has no STOP opcode")
            opcode, reader = _OPCODES[code]
            argument = reader and reader(stream)
            if opcode in _LITERALS:
                machine.stack.append(argument)
            elif opcode == "STOP":
                return machine.stack.pop(), machine.references
            else:
                machine.execute(opcode, argument, count)
        raise over_limit(file, "steps in its pickle", max_steps)
    except FormatError:
        raise
    except (ValueError, IndexError, OverflowError, DeprecationWarning) as error:
        raise corrupt(file, f"its pickle is truncated or invalid ({str(error)[:200]})") from None


class _Machine:
    """The stack machine that executes the opcodes of a pickle."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Persistent] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: list[Any] = []

    def execute(self, opcode: str, argument: Any, count: int) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                if not 0 <= index <= count + 255:
                    raise ValueError("a memo number is out of range")
                self._memo += [None] * (index + 1 - len(self._memo))
                self._memo[index] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._outer_stacks.append(stack)
                self.stack = []
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(_TUPLES[opcode])][::-1]))
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[opcode])
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if opcode == "NEWOBJ_EX":
                    stack.pop()
                arguments = stack.pop()
                stack[-1] = Call(stack[-1], arguments)
            case "BINPERSID":
                stack[-1] = Persistent(stack[-1])
                self.references.append(stack[-1])
            case "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                name = stack.pop()
                stack[-1] = _global(stack[-1], name)
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT" | "EMPTY_SET":
                stack.append(Call(_DICT if opcode == "EMPTY_DICT" else _SET, ()))
            case "APPEND":
                self._append([stack.pop()])
            case "SETITEM":
                self._set_items([stack.pop(), stack.pop()][::-1])
            case "BUILD":
                state = stack.pop()
                self._object().state = state
            case "POP" if stack:
                stack.pop()
            case "DUP":
                stack.append(stack[-1])
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(Global(f"extension {argument}"))
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case "PERSID" | "NEXT_BUFFER":
                raise ValueError("it refers to data that a checkpoint cannot hold")
            case _:
                self.stack = self._outer_stacks.pop()
                self._execute_marked(opcode, argument, stack)

    def _execute_marked(self, opcode: str, argument: Any, marked: list[Any]) -> None:
        """Execute an opcode that consumes `marked`, the values pushed since the last MARK."""
        stack = self.stack
        match opcode:
            case "TUPLE":
                stack.append(tuple(marked))
            case "LIST":
                stack.append(marked)
            case "APPENDS" | "ADDITEMS":
                self._append(marked)
            case "SETITEMS" | "DICT":
                if opcode == "DICT":
                    stack.append(Call(_DICT, ()))
                self._set_items(marked)
            case "FROZENSET":
                stack.append(Call(_SET, (marked,)))
            case "OBJ":
                stack.append(Call(marked[0], tuple(marked[1:])))
            case "INST":
                stack.append(Call(_global(*argument.split(" ", 1)), tuple(marked)))

    def _object(self) -> Call:
        target = self.stack[-1]
        if not isinstance(target, Call):
            raise ValueError(f"it fills a {type(target).__name__} as if it were an object")
        return target

    def _append(self, values: list[Any]) -> None:
        if type(self.stack[-1]) is list:
            self.stack[-1] += values
        elif (target := self._object()).members is None:
            target.members = values
        else:
            target.members += values

    def _set_items(self, items: list[Any]) -> None:
        if len(items) % 2:
            raise ValueError("a key has no value")
        self._object().items += items


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str:
        raise ValueError("the name of a class is not text")
    # Shorten both, so that a pickle cannot make many copies of one long string.
    return Global(f"{'builtins' if module == '__builtin__' else module[:200]}.{name[:200]}")
