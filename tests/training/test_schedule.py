import asyncio
import sys
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from itertools import pairwise

import numpy as np
import pytest

import float_array as fa
from float_array.training import Schedule, Task, TaskKind
from tests.support import PATIENCE, run_python


class Node:
    def __init__(self, name, log, action):
        self.name, self.log, self.action = name, log, action

    def execute_task(self, task):
        if self.action:
            self.action(task)
        self.log.append(self.name if task.parent is None else task.task_id)


def graph(*paths, **actions):
    """Tasks named by letters, with an edge between neighbours in each path."""
    log, tasks = [], {}
    for path in paths:
        for name in path:
            tasks.setdefault(name, Task(Node(name, log, actions.get(name)), TaskKind.FORWARD))
        for a, b in pairwise(path):
            tasks[a].add_forward_dep(tasks[b])
    return tasks, log


def fail(task):
    raise KeyError(task.node.name)


class Inline(Executor):
    def submit(self, fn, *args):
        future = Future()
        future.set_result(fn(*args))
        return future


def test_bins_are_the_earliest_and_the_latest_round_of_each_task():
    tasks, _ = graph("abcd", "axd", "y")
    schedule = Schedule(tasks.values())
    found = {name: (task.min_bin, task.max_bin) for name, task in tasks.items()}
    assert found == dict(a=(0, 0), b=(1, 1), c=(2, 2), d=(3, 3), x=(1, 2), y=(0, 3))  # noqa: C408
    assert ["".join(t.node.name for t in tasks) for tasks in schedule.bins] == [
        "ay",
        "bx",
        "c",
        "d",
    ]


@pytest.mark.parametrize("seed", range(10))
def test_a_random_graph_runs_each_task_once_after_its_inputs_and_within_its_bins(seed):
    rng = np.random.default_rng(seed)
    names = [chr(200 + i) for i in rng.permutation(60)]
    edges = [names[a] + names[b] for a, b in np.sort(rng.integers(60, size=(120, 2))) if a != b]
    tasks, log = graph(*sorted(names), *edges)
    schedule = Schedule(tasks.values())
    for task in tasks.values():
        assert task.min_bin == max((t.min_bin + 1 for t in task.inputs), default=0)
        assert (
            task.max_bin == min((t.max_bin for t in task.outputs), default=len(schedule.bins)) - 1
        )
    for _ in range(5):
        log.clear()
        schedule.run().result(PATIENCE)
        assert sorted(log) == sorted(names)
        assert all(log.index(a) < log.index(b) for a, b in edges)


def test_a_schedule_includes_what_its_tasks_wait_for_and_not_what_waits_for_them():
    tasks, log = graph("abc")
    Schedule([tasks["b"], tasks["b"]]).run().result(PATIENCE)
    assert log == ["a", "b"]


def test_an_empty_schedule_is_done_at_once():
    assert Schedule([]).bins == []
    assert Schedule([]).run().done()


def test_a_cycle_is_printed_in_the_direction_of_its_edges_and_without_other_tasks():
    tasks, _ = graph("z", "xabca", "cz")
    with pytest.raises(
        ValueError, match='"c forward" -> "a forward" -> "b forward" -> "c forward"'
    ):
        Schedule(tasks.values())


def test_a_subtask_that_waits_for_its_parent_is_a_cycle():
    tasks, _ = graph("a")
    tasks["a"].create_subtask(100).add_backward_dep(tasks["a"])
    with pytest.raises(ValueError, match=r'cycle.*"a forward 100"'):
        Schedule(tasks.values())


def test_a_long_cycle_gives_a_short_message():
    names = "".join(chr(200 + i) for i in range(5000))
    with pytest.raises(ValueError, match="4,960 more") as caught:
        Schedule(graph(names + names[0])[0].values())
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize("executor", [lambda: ThreadPoolExecutor(1), Inline])
def test_one_thread_takes_the_least_slack_first_even_if_it_was_ready_last(executor):
    tasks, log = graph("z", "xy", "abcd")
    with executor() as pool:
        Schedule(tasks.values()).run(pool).result(PATIENCE)
    assert "".join(log) == "abcdxyz"


def test_a_task_starts_when_its_own_inputs_end_and_not_with_its_bin():
    reached = threading.Event()
    tasks, log = graph("abc", "x", x=lambda _: reached.wait(PATIENCE), c=lambda _: reached.set())
    Schedule(tasks.values()).run().result(PATIENCE)
    assert log.index("b") < log.index("x")


def test_ready_tasks_fill_the_given_executor():
    together, threads = threading.Barrier(9), set()

    def meet(_):
        threads.add(threading.current_thread().name)
        together.wait(PATIENCE)

    tasks, _ = graph(*("a" + name for name in "123456789"), **dict.fromkeys("123456789", meet))
    with ThreadPoolExecutor(9, "mine") as pool:
        Schedule(tasks.values()).run(pool).result(PATIENCE)
    assert len(threads) == 9
    assert all(name.startswith("mine") for name in threads)


def test_a_task_has_finished_only_when_its_subtasks_and_theirs_have():
    tasks, log = graph("abc")
    first, second = tasks["b"].create_subtask(100), tasks["b"].create_subtask(101)
    first.add_backward_dep(second)
    second.create_subtask(102)
    Schedule(tasks.values()).run().result(PATIENCE)
    assert log == ["a", "b", 101, 102, 100, "c"]
    assert (second.min_bin, tasks["c"].min_bin) == (2, 5)


def test_a_subtask_made_during_a_run_is_an_error_and_not_silently_skipped():
    tasks, _ = graph("a", a=lambda task: task.create_subtask(100))
    with pytest.raises(RuntimeError, match="before Schedule"):
        Schedule(tasks.values()).run().result(PATIENCE)


def test_a_failure_stops_only_what_depends_on_it_and_the_next_run_starts_afresh():
    tasks, log = graph("abc", "axy", b=fail)
    schedule = Schedule(tasks.values())
    with pytest.raises(KeyError, match='Raised by the task "b forward"'):
        schedule.run().result(PATIENCE)
    assert log == ["a", "x", "y"]
    tasks["b"].node.action = None
    schedule.run().result(PATIENCE)
    assert sorted(log[3:]) == list("abcxy")


def test_a_failed_subtask_stops_what_waits_for_its_parent():
    tasks, log = graph("ab", a=lambda task: task.parent and fail(task))
    tasks["a"].create_subtask(100)
    assert isinstance(Schedule(tasks.values()).run().exception(PATIENCE), KeyError)
    assert log == ["a"]


def test_a_failed_run_ends_only_after_its_other_tasks_and_names_every_failure():
    failed, go = threading.Event(), threading.Event()
    tasks, _ = graph(
        "a", "b", a=lambda t: failed.set() or fail(t), b=lambda t: go.wait(PATIENCE) and sys.exit(3)
    )
    run = Schedule(tasks.values()).run()
    assert failed.wait(PATIENCE)
    assert not wait([run], timeout=0.05).done
    go.set()
    with pytest.raises(KeyError, match=r'"b forward" failed too: "SystemExit\(3\)"'):
        run.result(PATIENCE)


def test_an_executor_that_has_shut_down_fails_the_run():
    pool = ThreadPoolExecutor(1)
    pool.shutdown()
    with pytest.raises(RuntimeError, match="shutdown"):
        Schedule(graph("a")[0].values()).run(pool).result(PATIENCE)


def test_a_run_survives_the_shutdown_of_its_executor(caplog):
    pool = ThreadPoolExecutor(2)
    tasks, log = graph("ab", "ac", "ad", a=lambda _: pool.shutdown(wait=False))
    Schedule(tasks.values()).run(pool).result(PATIENCE)
    assert sorted(log) == list("abcd")
    assert not caplog.records


def test_a_process_pool_is_refused_with_the_reason():
    with ProcessPoolExecutor(1) as pool, pytest.raises(fa.DTypeError, match="thread pool"):
        Schedule(graph("a")[0].values()).run(pool).result(PATIENCE)


def test_a_run_can_be_awaited():
    tasks, log = graph("ab")

    async def main():
        await Schedule(tasks.values()).run()

    asyncio.run(main())
    assert log == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["chain", "fan"])
def test_100000_tasks_need_no_recursion_and_no_search_of_the_edges(shape):
    log = []
    node = Node("n", log, None)
    tasks = [Task(node, TaskKind.FORWARD) for _ in range(100_000)]
    for before, task in pairwise(tasks):
        task.add_backward_dep(before if shape == "chain" else tasks[0])
    schedule = Schedule(tasks)
    schedule.run(Inline()).result(PATIENCE)
    assert len(log) == 100_000
    assert len(schedule.bins) == (100_000 if shape == "chain" else 2)


@pytest.mark.slow
def test_a_run_in_flight_at_exit_goes_on_to_its_end():
    done = run_python("""
        import threading
        from float_array.training import Schedule, Task

        class Node:
            def execute_task(self, task):
                threading.main_thread().join(0.2)
                print(task.task_id, flush=True)

        first, second = Task(Node(), 0, 100), Task(Node(), 0, 101)
        first.add_forward_dep(second)
        Schedule([second]).run()
    """)
    assert done.stdout.split() == ["100", "101"]


def test_the_drawing_has_each_task_and_edge_and_keeps_names_as_text():
    tasks, _ = graph("abc")
    tasks["a"].node.name = 'x"]; \\ &lt;\n'
    tasks["b"].create_subtask(100)
    assert Schedule([tasks["a"], tasks["b"]]).to_dot().splitlines()[3:] == [
        r'  t0 [label="x\"]; \\ &amp;lt;\\n forward"];',
        '  t1 [label="b forward"];',
        "  t0 -> t1;",
        '  t2 [label="b forward 100"];',
        "  t1 -> t2 [style=dashed];",
        "}",
    ]
