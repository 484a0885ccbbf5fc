"""Threads for jobs that mostly take less time than it takes to wake a thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any


class BatchingPool(Executor):
    """An executor that queues jobs until `start`, and then runs them in order on one thread.

    Another thread joins in only if a job turns out to be slow, so that those behind it go on.
    """

    def __init__(self, max_threads: int, name: str) -> None:
        self._max_threads = max_threads
        self._threads = ThreadPoolExecutor(max_threads, name)
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    @property
    def num_queued(self) -> int:
        return len(self._jobs)

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.append((future, partial(function, *args, **kwargs)))
        return future

    def start(self) -> None:
        if self._jobs:
            self._threads.submit(self.work)

    def start_all(self) -> None:
        """Start every thread, for jobs that nobody will `wait` for."""
        for _ in range(self._max_threads):
            self.start()

    def wait(self, job: Future[Any], seconds: float) -> bool:
        """Return whether the job ended in time. If no job began meanwhile, start another thread."""
        before = self.num_queued
        try:
            job.exception(seconds)
        except TimeoutError:
            if self.num_queued == before:
                self.start()
            return False
        return True

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            for future, _ in self._jobs.copy():
                future.cancel()
        self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def work(self) -> None:
        """Run the queued jobs on the calling thread."""
        while True:
            try:
                future, job = self._jobs.popleft()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:  # llguidance's panics are no Exceptions
                    future.set_exception(error)
