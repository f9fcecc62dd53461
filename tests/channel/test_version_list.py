"""The file that lists a run's versions, which publishers write for static web servers."""

import errno
import os
from unittest.mock import patch

import pytest

import float_array as fa
from float_array.channel.store.backend import StoreBackend
from float_array.checkpoints.version_list import VERSION_LIST, VersionList
from float_array.storage.registry import locate
from tests.channel.samples import publish
from tests.channel.test_runs import as_legacy_format, location  # noqa: F401


def listed(path):
    found = VersionList.parse(locate(str(path)).child(VERSION_LIST).read(), VERSION_LIST)
    assert found.newest_id == fa.Channel(path)._backend.newest().token
    return found.versions, found.pins


def test_the_list_follows_publishes_pruning_and_rollbacks(location):  # noqa: F811
    channel = fa.Channel(location, keep=2)
    publish(channel, 0, pin="best")
    assert listed(location) == ([0], {"best": 0})
    publish(channel, 1, 2, 3)
    assert listed(location) == ([0, 2, 3], {"best": 0})
    publish(channel, 4, pin="last")
    channel.rollback(3)
    assert listed(location) == ([0, 3], {"best": 0})


def test_a_numbered_folder_that_is_not_a_version_is_not_listed(tmp_path):
    (tmp_path / "9").mkdir()
    publish(channel := fa.Channel(tmp_path, keep=1), 0)
    (tmp_path / "0/eval.json").write_text("{}")
    publish(channel, 1, 2)
    assert listed(tmp_path) == ([2], {})
    assert (tmp_path / VERSION_LIST).stat().st_mode == (tmp_path / "2/.channel.json").stat().st_mode


@pytest.mark.parametrize("fault", ["killed", "damaged", "legacy"])
def test_the_next_publish_repairs_the_list(tmp_path, fault):
    publish(channel := fa.Channel(tmp_path, keep=None), 0)
    with patch.object(StoreBackend, "tidy"):  # as if killed just after the commit
        publish(channel, 1, pin="best")
    if fault == "damaged":
        (tmp_path / VERSION_LIST).write_text('{"format": 1, "vers')
    if fault == "legacy":
        as_legacy_format(tmp_path)
        (tmp_path / VERSION_LIST).unlink()
    publish(fa.Channel(tmp_path), 2)
    assert listed(tmp_path) == ([0, 1, 2], {"best": 1})


def test_a_list_that_cannot_be_written_stops_neither_a_publish_nor_pruning(tmp_path, caplog):
    def rename(source, target, real=os.replace):
        if str(target).endswith(VERSION_LIST):
            raise OSError(errno.EACCES, "Permission denied")
        real(source, target)

    with patch.multiple("float_array.storage.local_commit", rename=rename, replace_file=rename):
        assert publish(fa.Channel(tmp_path, keep=1), 0, 1) == [0, 1]
    assert os.listdir(tmp_path) == ["1"] and VERSION_LIST in caplog.text
