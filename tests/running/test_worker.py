import os

import pytest

from logitpack import Error
from logitpack.running.worker import Worker


def test_jobs_run_after_pythons_exit_has_ended_the_executors(monkeypatch):
    worker = Worker(inline=False)
    assert worker.run(lambda: 1) == 1
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert list(worker.run_ahead([lambda: 2, lambda: 3])) == [2, 3]


def test_a_forked_child_is_refused_rather_than_left_waiting(monkeypatch):
    worker = Worker(inline=False)
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(Error, match="spawn"):
        worker.wait()
