"""`Task`, a unit of work in a dependency graph that a `Schedule` can run."""

from enum import IntEnum
from operator import index
from typing import Any

from float_array._runtime.messages import quoted
from float_array.errors import DTypeError

CUSTOM_TASK_START = 100


class TaskKind(IntEnum):
    """The role of a task in a training step.

    Attributes:
        FORWARD: Computes a layer's output.
        BACKWARD: Computes the gradient with respect to a layer's input.
        WEIGHT_GRADIENT: Computes the gradients with respect to a layer's weights.
        SOLVE: Applies the optimizer's update to a layer's weights.
    """

    FORWARD = 0
    BACKWARD = 1
    WEIGHT_GRADIENT = 2
    SOLVE = 3


class Task:
    """One call of `node.execute_task(task)`, together with its dependencies on other tasks.

    Args:
        node: Any object that has an `execute_task(task)` method. Errors, drawings and traces show
            its `name` attribute, or else the name of its class.
        kind: The task's role, as a TaskKind or its number.
        task_id: A number by which the node can tell its tasks apart. It defaults to the number of
            `kind`. Any other id must be at least `CUSTOM_TASK_START`.

    Attributes:
        inputs: The tasks that must finish before this task starts.
        outputs: The tasks that wait for this task.
        subtasks: The tasks made by `create_subtask`.
        parent: The task that this is a subtask of, or None.
        min_bin: The earliest round in which the task can run. A Schedule sets it.
        max_bin: The latest round that does not delay the schedule. A Schedule sets it.

    Raises:
        ValueError: `kind` is not a TaskKind, or `task_id` is reserved.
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
        self.min_bin: int | None = None
        self.max_bin: int | None = None
        # `outputs` as a set, to find a duplicate edge quickly. Stored pickles have this name.
        self._followers: set[Task] = set()

    def add_forward_dep(self, task: "Task | None") -> bool:
        """Make another task wait for this task.

        Args:
            task: The task that must run after this task. None is ignored.

        Returns:
            True if a new dependency was added.

        Raises:
            DTypeError: `task` is neither a Task nor None.
        """
        if task is None or checked_task(task) in self._followers:
            return False
        self._followers.add(task)
        self.outputs.append(task)
        task.inputs.append(self)
        return True

    def add_backward_dep(self, task: "Task | None") -> bool:
        """Make this task wait for another task.

        Args:
            task: The task that must run before this task. None is ignored.

        Returns:
            True if a new dependency was added.

        Raises:
            DTypeError: `task` is neither a Task nor None.
        """
        return task is not None and checked_task(task).add_forward_dep(self)

    def create_subtask(self, task_id: int) -> "Task":
        """Create a task with the same node and kind, which runs as a part of this task.

        A subtask starts after this task's own call has returned. The tasks that depend on this task
        also wait for its subtasks. Create subtasks before you create the Schedule.

        Args:
            task_id: The subtask's id, normally `CUSTOM_TASK_START` or higher.

        Returns:
            The new subtask.

        Raises:
            ValueError: `task_id` is reserved.
        """
        subtask = Task(self.node, self.kind, task_id)
        subtask.parent = self
        self.subtasks.append(subtask)
        return subtask

    def invoke(self) -> None:
        """Call `node.execute_task(self)` on this thread, ignoring dependencies and subtasks."""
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
