import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


def test_killed_saves_leave_whole_versions_and_later_saves_clear_the_debris():
    done = run_python("from stress import kills; print(kills.run(40, 1))", cwd=ROOT)
    assert done.stdout.startswith("40 saves killed")


def test_the_run_catches_a_save_that_removes_the_old_version_first():
    code = """
        from float_array.checkpoints import commit, save_plan
        from stress import kills

        def careless(transaction, name, *rest):
            transaction.store.remove(transaction.final(name))
            old, _ = commit._old_files(commit.Location(transaction.store, transaction.final(name)))
            transaction.store.remove(*old.values())
            commit.commit_shards(transaction, name, *rest)

        save_plan.commit_shards = careless
        kills.run(1000, 1)
    """
    done = run_python(code, cwd=ROOT, check=False)
    assert "AssertionError" in done.stderr or "FormatError" in done.stderr


@pytest.mark.slow
def test_a_killed_save_to_a_bucket_leaves_a_whole_version():
    done = run_python("from stress import store_kills; print(store_kills.run(5, 1))", cwd=ROOT)
    assert "5 saves killed" in done.stdout
