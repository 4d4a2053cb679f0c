"""Sharing tasks between this process and others that it starts.

A worker takes seconds to import torch. So this process begins alone, and a worker takes tasks only
once it is ready. Short work is then no slower than it would be without workers.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import loky

Task = TypeVar("Task")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)
_SECONDS_ALONE = 1.0
# Loky would take a large data set for a memory leak, and replace the worker by an unprepared one.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
_LIBRARY = __name__.partition(".")[0]

_work_of_this_worker: Callable[[Any], Any]


class Stopped(Exception):
    """A signal has ended a task early."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def count_cores() -> int:
    """Return how many physical cores this process may use, within a container's quota."""
    return loky.cpu_count(only_physical_cores=True)


def run_in_processes(
    work: Callable[[Task], Result],
    tasks: Sequence[Task],
    processes: int,
    stays_here: Callable[[Task], bool],
) -> list[Result]:
    """Return each task's result, in order. A task that a worker cannot do is done here.

    Args:
        work: Does a task. Each worker gets a copy.
        tasks: They are begun in order.
        processes: How many work at once, with this one.
        stays_here: Whether a task must be done in this process.
    """
    queue = _Queue[Task, Result](tasks, stays_here)
    workers = [_Worker(work, queue) for _ in range(processes - 1)]
    try:
        queue.work_through(work)
        queue.is_closed.set()
        for worker in workers:
            worker.finish()
        queue.work_through(work)
    finally:
        queue.is_closed.set()
        for worker in workers:
            worker.stop()
    return [queue.results[position] for position in range(len(tasks))]


class _Queue(Generic[Task, Result]):
    """The tasks that nobody has begun, and the results of those that are done."""

    def __init__(self, tasks: Sequence[Task], stays_here: Callable[[Task], bool]) -> None:
        self.tasks = tasks
        self.results: dict[int, Result] = {}
        self.is_closed = threading.Event()
        """Once it is set, workers take no more."""
        self.stopped: Stopped | None = None
        self._stays_here = stays_here
        self._waiting = list(range(len(tasks)))
        self._lock = threading.Lock()

    def take(self, for_worker: bool) -> int | None:
        """Return the position of the next task, if there is one."""
        with self._lock:
            if self.stopped or (for_worker and self.is_closed.is_set()):
                return None
            for position in self._waiting:
                if not (for_worker and self._stays_here(self.tasks[position])):
                    self._waiting.remove(position)
                    return position
            return None

    def put_back(self, position: int) -> None:
        with self._lock:
            self._waiting.append(position)

    def work_through(self, work: Callable[[Task], Result]) -> None:
        """Do the waiting tasks in this process."""
        for position in iter(lambda: self.take(for_worker=False), None):
            self.results[position] = work(self.tasks[position])
        if self.stopped:
            raise self.stopped


class _Worker:
    """Another process, and the thread of this one that feeds it."""

    def __init__(self, work: Callable[[Any], Any], queue: _Queue[Any, Any]) -> None:
        self._queue = queue
        self._executor: Any = None
        self._starting = threading.Lock()
        self._pid: int | None = None
        self._thread = threading.Thread(target=self._feed, args=(work,), daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait for its task, if it has one."""
        if self._pid is not None:
            self._thread.join()

    def stop(self) -> None:
        """End the process. A run that it is playing saves its checkpoint first."""
        if self._pid is not None and self._thread.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)
            self._thread.join()
        with self._starting:
            if self._executor is not None:
                self._executor.shutdown(kill_workers=True)

    def _feed(self, work: Callable[[Any], Any]) -> None:
        queue = self._queue
        queue.is_closed.wait(_SECONDS_ALONE)
        position = None
        try:
            with self._starting:
                if queue.is_closed.is_set():
                    return
                self._executor = loky.ProcessPoolExecutor(1, env=_ENVIRONMENT)
                level = logging.getLogger(_LIBRARY).getEffectiveLevel()
                ready = self._executor.submit(_prepare_worker, work, level)
            self._pid = ready.result()
            for position in iter(lambda: queue.take(for_worker=True), None):
                queue.results[position] = self._executor.submit(_do, queue.tasks[position]).result()
        except Stopped as stopped:
            queue.stopped = stopped
        except BaseException as error:
            # The work may not be picklable, and the process may be killed or interrupted.
            if position is not None:
                queue.put_back(position)
            if not queue.is_closed.is_set():
                _log.warning(f"A worker failed, so the others take its share: {error!r}")


def _prepare_worker(work: Callable[[Any], Any], level: int) -> int:
    global _work_of_this_worker
    _work_of_this_worker = work
    logger = logging.getLogger(_LIBRARY)
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(level)
    logger.propagate = False
    return os.getpid()


def _do(task: Any) -> Any:
    return _work_of_this_worker(task)
