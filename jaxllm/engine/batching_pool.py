"""Threads for jobs that mostly take less time than it takes to wake a thread."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Job[T]:
    """Part of a `Future`, with no lock. A step has one for each mask, and locks would cost more."""

    def __init__(self, function: Callable[..., T], args: tuple[Any, ...]) -> None:
        self._function, self._args = function, args
        self._is_done = self._is_cancelled = False
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Any], object]] = []

    def run(self) -> None:
        function = self._function
        del self._function  # whose owner may hold this job
        if self._is_cancelled:
            return
        try:
            self._value = function(*self._args)
        except BaseException as error:  # llguidance's panics are no Exceptions
            self._error = error
        self._is_done = True
        for callback in self._callbacks:
            callback(self)

    def cancel(self) -> None:
        """Skip it, unless it has begun."""
        self._is_cancelled = True

    def done(self) -> bool:
        return self._is_done

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        """Call back when it is done, on any thread. If it ends just now, that may happen twice."""
        self._callbacks.append(callback)
        if self._is_done:
            callback(self)

    def result(self) -> T:
        """Return its value or raise its error, once it is done."""
        if self._error is not None:
            raise self._error
        return self._value


class BatchingPool:
    """An executor that queues jobs until `start`, and then runs them in order on one thread.

    Another thread joins in only if a job turns out to be slow, so that those behind it go on.
    """

    def __init__(self, max_threads: int, name: str) -> None:
        self._max_threads = max_threads
        self._threads = ThreadPoolExecutor(max_threads, name)
        self._jobs: deque[Job[Any]] = deque()

    @property
    def num_queued(self) -> int:
        return len(self._jobs)

    def submit[T](self, function: Callable[..., T], /, *args: Any) -> Job[T]:
        self._jobs.append(job := Job(function, args))
        return job

    def start(self) -> None:
        if self._jobs:
            self._threads.submit(self.work)

    def start_all(self) -> None:
        """Start every thread, for jobs that nobody will `wait` for."""
        for _ in range(self._max_threads):
            self.start()

    def wait(self, job: Job[Any] | Future[Any], seconds: float) -> bool:
        """Return whether the job ended in time. If no job began meanwhile, start another thread."""
        if job.done():
            return True
        before, ended = self.num_queued, threading.Event()
        job.add_done_callback(lambda _: ended.set())
        if not ended.wait(seconds) and self.num_queued == before:
            self.start()
        return job.done()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            for job in self._jobs.copy():
                job.cancel()
        self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def work(self) -> None:
        """Run the queued jobs on the calling thread."""
        while True:
            try:
                job = self._jobs.popleft()
            except IndexError:
                return
            job.run()
