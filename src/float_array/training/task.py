"""One piece of a node's work, and what it waits for."""

from enum import IntEnum
from operator import index
from typing import Any

from float_array._runtime.messages import quoted
from float_array.errors import DTypeError

CUSTOM_TASK_START = 100


class TaskKind(IntEnum):
    """What a task does in a training step."""

    FORWARD = 0
    BACKWARD = 1
    WEIGHT_GRADIENT = 2
    SOLVE = 3


class Task:
    """A call of `node.execute_task(task)`, as a vertex of a graph.

    `task_id` is the kind's number, or one of the caller's from CUSTOM_TASK_START on. Messages,
    drawings and traces show the node's `name`, or else its class.
    """

    def __init__(self, node: Any, kind: TaskKind | int, task_id: int | None = None) -> None:
        self.node = node
        self.kind = TaskKind(kind)
        self.task_id = index(kind if task_id is None else task_id)
        if self.task_id != self.kind and self.task_id < CUSTOM_TASK_START:
            raise ValueError(
                f"Task id {task_id} is reserved. Count your own from CUSTOM_TASK_START, "
                f"which is {CUSTOM_TASK_START}."
            )
        self.inputs: list[Task] = []
        self.outputs: list[Task] = []
        self.subtasks: list[Task] = []
        self.parent: Task | None = None
        self.min_bin: int | None = None  # both are set by a Schedule
        self.max_bin: int | None = None
        self._followers: set[Task] = set()  # `outputs` again, so that a wide fan is not quadratic

    def add_forward_dep(self, task: "Task | None") -> bool:
        """Make `task` wait for this one. Returns whether the edge is new."""
        if task is None or checked_task(task) in self._followers:
            return False
        self._followers.add(task)
        self.outputs.append(task)
        task.inputs.append(self)
        return True

    def add_backward_dep(self, task: "Task | None") -> bool:
        """Make this one wait for `task`. Returns whether the edge is new."""
        return task is not None and checked_task(task).add_forward_dep(self)

    def create_subtask(self, task_id: int) -> "Task":
        """A task of the same node and kind. It starts after this one's call, and is part of it."""
        subtask = Task(self.node, self.kind, task_id)
        subtask.parent = self
        self.subtasks.append(subtask)
        return subtask

    def invoke(self) -> None:
        """Call `node.execute_task(self)` here and now, with no regard to inputs or subtasks."""
        self.node.execute_task(self)

    def __str__(self) -> str:
        name = getattr(self.node, "name", type(self.node).__name__)
        label = f"{name} {self.kind.name.lower().replace('_', ' ')}"
        return label if self.task_id == self.kind else f"{label} {self.task_id}"

    def __repr__(self) -> str:
        return f"Task({quoted(self)})"


def checked_task(task: object) -> Task:
    if not isinstance(task, Task):
        raise DTypeError(f"Expected a Task, not {type(task).__name__}. Write Task(node, kind).")
    return task
