import os
import threading
import time
from functools import partial

import pytest

from lightning_bandits.experiments import workers
from lightning_bandits.experiments.workers import Stopped, run_in_processes

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def workers_start_at_once(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_ALONE", 0)


def meeting(folder, in_worker):
    """Work whose first task, in this process, lasts until a worker has begun another."""
    here = os.getpid()

    def work(task):
        if os.getpid() != here:
            (folder / "begun").touch()
            in_worker()
        deadline = time.monotonic() + 120
        while not (folder / "begun").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return task, os.getpid() == here

    return work


def test_results_are_in_order_and_some_tasks_stay_here(tmp_path):
    results = run_in_processes(meeting(tmp_path, int), "abc", 2, stays_here=lambda task: task < "c")
    assert results == [("a", True), ("b", True), ("c", False)]


def test_the_task_of_a_worker_that_dies_is_done_here(tmp_path):
    work = meeting(tmp_path, partial(os._exit, 1))
    assert run_in_processes(work, "ab", 2, lambda task: task == "a") == [("a", True), ("b", True)]


def test_a_worker_that_holds_much_memory_goes_on(tmp_path):
    here, held = os.getpid(), []

    def work(task):
        if os.getpid() != here:
            held.append(b"x" * 200_000_000)
            time.sleep(1.1)  # Loky looks at the memory once a second.
            (tmp_path / task).touch()
        deadline = time.monotonic() + 60
        while os.getpid() == here and not (tmp_path / "d").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return len(held)

    assert run_in_processes(work, "abcd", 2, lambda task: task == "a") == [0, 1, 2, 3]


def test_a_workers_signal_stops_the_work(tmp_path):
    def stop():
        raise Stopped(15)

    with pytest.raises(Stopped):
        run_in_processes(meeting(tmp_path, stop), "ab", 2, lambda task: task == "a")


def test_work_that_cannot_be_sent_is_done_here():
    lock = threading.Lock()

    def work(task):
        time.sleep(0.2)
        return task, lock.locked()

    assert run_in_processes(work, "ab", 2, lambda task: False) == [("a", False), ("b", False)]
