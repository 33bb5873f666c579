"""A background thread that yields the interpreter to tracking."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_PAUSE_S = 0.05  # a paused job may hold a lock that tracking needs
_RESUME_DELAY_S = 0.003  # in which the caller publishes its pose
_MAX_PAUSABLE_JOB_COUNT = 20  # with a longer queue, jobs compete with tracking


class BackgroundWorker:
    """Runs jobs in order, and suspends them inside `pause`.

    Otherwise tracking would wait for the global interpreter lock after each of its kernels, for up
    to the switch interval of 5 ms. A profiling hook suspends the job at its next function call.
    """

    def __init__(self, is_threaded: bool = True) -> None:
        """Without `is_threaded`, each job runs at once in the caller's thread."""
        self._is_threaded = is_threaded
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="corr_ros_slam")
        self._futures: deque[Future[Any]] = deque()
        self._resumed = Event()
        self._resumed.set()

    def count_pending_jobs(self) -> int:
        """Return the number of unfinished jobs. Re-raise the exception of a job that failed."""
        while self._futures and self._futures[0].done():
            self._futures.popleft().result()
        return len(self._futures)

    def submit(self, job: Callable[[], object]) -> None:
        """Queue `job`."""
        if self._is_threaded:
            self._futures.append(self._executor.submit(self._run_pausable, job))
        else:
            job()

    def call(self, job: Callable[[], T]) -> T:
        """Return the result of `job`, which runs after the queued ones."""
        return (
            self._executor.submit(self._run_pausable, job).result() if self._is_threaded else job()
        )

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Suspend the current job while the block runs."""
        if len(self._futures) <= _MAX_PAUSABLE_JOB_COUNT:
            self._resumed.clear()
        try:
            yield
        finally:
            self._resumed.set()

    def _run_pausable(self, job: Callable[[], T]) -> T:
        def wait_while_paused(*_: object) -> None:
            if not resumed.is_set():
                if not resumed.wait(_MAX_PAUSE_S):
                    resumed.set()
                time.sleep(_RESUME_DELAY_S)

        resumed = self._resumed
        sys.setprofile(wait_while_paused)
        try:
            return job()
        finally:
            sys.setprofile(None)
