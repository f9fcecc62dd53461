"""A pickle read as data: what it would import and call is written down, and never done.

`pickle.Unpickler` is not safe even with a strict `find_class`. A few bytes make it allocate
gigabytes for its memo, or hash a tuple that holds itself twice at each of a hundred levels. Here
nothing from the file is hashed, compared or printed, and each step costs what its bytes do.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

from float_array.errors import FormatError
from float_array.formats.validation import MAX_PICKLE_STEPS, corrupt, over_limit
from float_array.storage.file import RandomAccessFile


@dataclass(slots=True, eq=False, repr=False)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """What `function(*arguments)` would make, and all that would then be put in it."""

    function: Any
    arguments: Any
    state: Any = None
    items: list[Any] = field(default_factory=list)  # keys and values in turn
    members: list[Any] | None = None  # of a set, a deque or a subclass of list


@dataclass(slots=True, eq=False, repr=False)
class Persistent:
    """A reference to something that is stored outside the pickle."""

    id: Any


_DICT, _SET = Global("builtins.dict"), Global("builtins.set")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}

# The steps that only push their argument: numbers, strings and bytes.
_LITERALS = {
    step.name
    for step in pickletools.opcodes
    if step.arg and not step.stack_before and step.stack_after not in ([], [pickletools.anyobject])
}
# By its code: each step's name, and what reads its argument. `pickletools.genops` is slower.
_STEPS = {
    step.code.encode("latin-1"): (step.name, step.arg and step.arg.reader)
    for step in pickletools.opcodes
}


def read_pickle(
    file: RandomAccessFile, stream: Any, most_steps: int | None = None
) -> tuple[Any, list[Persistent]]:
    """The next pickle of a stream: its value, and its references to what lies outside it.

    The value is made of plain values, bytes, lists, tuples and the three classes above. It may
    share its parts, or contain itself.
    """
    machine, most_steps = _Machine(), most_steps or MAX_PICKLE_STEPS
    try:
        for count in range(most_steps):
            if (code := stream.read(1)) not in _STEPS:
                raise ValueError(f"{code!r} is no step" if code else "it ends before its last step")
            step, reader = _STEPS[code]
            argument = reader and reader(stream)
            if step in _LITERALS:
                machine.stack.append(argument)
            elif step == "STOP":
                return machine.stack.pop(), machine.references
            else:
                machine.take(step, argument, count)
        raise over_limit(file, "steps in its pickle", most_steps)
    except FormatError:
        raise
    except (ValueError, IndexError, OverflowError, DeprecationWarning) as error:
        raise corrupt(file, f"its pickle is cut short or invalid ({str(error)[:200]})") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Persistent] = []
        self._outer: list[list[Any]] = []
        self._memo: list[Any] = []

    def take(self, step: str, argument: Any, count: int) -> None:
        stack = self.stack
        match step:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                if not 0 <= index <= count + 255:
                    raise ValueError("a memo number is out of range")
                self._memo += [None] * (index + 1 - len(self._memo))
                self._memo[index] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._outer.append(stack)
                self.stack = []
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(_TUPLES[step])][::-1]))
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[step])
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if step == "NEWOBJ_EX":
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
                stack.append(Call(_DICT if step == "EMPTY_DICT" else _SET, ()))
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
                self.stack = self._outer.pop()
                self._take_marked(step, argument, stack)

    def _take_marked(self, step: str, argument: Any, marked: list[Any]) -> None:
        """A step that takes all that was pushed since the last mark."""
        stack = self.stack
        match step:
            case "TUPLE":
                stack.append(tuple(marked))
            case "LIST":
                stack.append(marked)
            case "APPENDS" | "ADDITEMS":
                self._append(marked)
            case "SETITEMS" | "DICT":
                if step == "DICT":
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
    # Cut, or one long string that is named many times would be copied as often.
    return Global(f"{'builtins' if module == '__builtin__' else module[:200]}.{name[:200]}")
