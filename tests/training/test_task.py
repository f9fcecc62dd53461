import pytest

import float_array as fa
from float_array.training import CUSTOM_TASK_START, Task, TaskKind


class Node:
    def __init__(self):
        self.seen = []

    def execute_task(self, task):
        self.seen.append(task)


def test_a_tasks_id_is_its_kinds_number_unless_it_is_a_custom_one():
    assert [Task(Node(), kind).task_id for kind in TaskKind] == [0, 1, 2, 3]
    assert Task(Node(), 2).kind is TaskKind.WEIGHT_GRADIENT
    assert Task(Node(), TaskKind.SOLVE, CUSTOM_TASK_START).task_id == 100


@pytest.mark.parametrize("task_id", [-1, 1, 99])
def test_ids_below_100_are_reserved(task_id):
    with pytest.raises(ValueError, match="CUSTOM_TASK_START"):
        Task(Node(), TaskKind.FORWARD, task_id)


def test_an_edge_is_recorded_on_both_ends_once_from_whichever_end():
    a, b, c = (Task(Node(), TaskKind.FORWARD) for _ in range(3))
    assert a.add_forward_dep(b) is True
    assert c.add_backward_dep(b) is True
    assert [a.add_forward_dep(b), b.add_backward_dep(a), b.add_forward_dep(c)] == [False] * 3
    assert [a.add_forward_dep(None), a.add_backward_dep(None)] == [False] * 2
    assert [(t.inputs, t.outputs) for t in (a, b, c)] == [([], [b]), ([a], [c]), ([b], [])]


def test_an_edge_to_something_that_is_not_a_task_is_refused_and_leaves_nothing():
    task = Task(Node(), TaskKind.FORWARD)
    for add in (task.add_forward_dep, task.add_backward_dep):
        with pytest.raises(fa.DTypeError, match="not Node"):
            add(Node())
    assert task.inputs == task.outputs == []


def test_a_subtask_shares_node_and_kind_and_the_node_can_tell_it_apart():
    node = Node()
    parent = Task(node, TaskKind.BACKWARD)
    child = parent.create_subtask(101)
    assert (child.node, child.kind, child.parent) == (node, TaskKind.BACKWARD, parent)
    assert parent.subtasks == [child]
    child.invoke()
    parent.invoke()
    assert [task.task_id for task in node.seen] == [101, 1]
    assert repr(child) == 'Task("Node backward 101")'
