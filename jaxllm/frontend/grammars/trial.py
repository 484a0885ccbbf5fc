"""Tries each new grammar in a process of its own, of which this file is also the program.

llguidance's fuel does not bound everything. A long chain of rules or `$ref`s overflows its stack,
and a few rules that each double the last take gigabytes. Either would end a server.
"""

import atexit
import json
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from jaxllm.types.vocabulary import Vocabulary, complaint

MAX_SECONDS = 5  # of processor time, for each grammar
MAX_BYTES = 2**30
MAX_WORKERS = 2
FOLLOWED_BYTES = 64
_RETIRING_SECONDS = 0.5  # after more, the memory that a worker keeps could fail the next grammar

type _Worker = subprocess.Popen[bytes]

_worker_slots = threading.Semaphore(MAX_WORKERS)
_idle: list[_Worker] = []


def fault(grammar: str) -> str:
    """Compile a grammar for plain bytes in a worker process, and return its error, or ""."""
    with _worker_slots:
        worker = _idle_worker() or _new_worker()
        try:
            found, seconds = _ask(worker, grammar)
        except BaseException:
            _end(worker)
            raise
        if seconds < _RETIRING_SECONDS:
            _idle.append(worker)
        else:
            _end(worker)
        return found


@atexit.register
def end_idle_workers() -> None:
    while worker := _idle_worker():
        _end(worker)


def _idle_worker() -> _Worker | None:
    with suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _end(worker)
        return worker
    return None


def _new_worker() -> _Worker:
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def _ask(worker: _Worker, grammar: str) -> tuple[str, float]:
    assert worker.stdin and worker.stdout and worker.stderr
    with suppress(BrokenPipeError):
        worker.stdin.write(_line(grammar))
        worker.stdin.flush()
    if answer := worker.stdout.readline():
        found, seconds = json.loads(answer)
        return found, seconds
    stderr = worker.stderr.read().decode(errors="replace")[-500:]
    # Each limit ends it with a signal, though not with one of these.
    if (code := worker.wait()) >= 0 or -code in (signal.SIGTERM, signal.SIGKILL):
        raise RuntimeError(f"A grammar could not be tried (exit code {code}). {stderr}")
    return (
        f"it takes more than {MAX_SECONDS} s or {MAX_BYTES >> 30} GiB to compile, or its "
        "references lead too deep. Simplify it"
    ), MAX_SECONDS


def _end(worker: _Worker) -> None:
    with suppress(BrokenPipeError), worker:  # closes its pipes, and waits
        worker.kill()


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _main() -> None:
    for kind, limit in {resource.RLIMIT_CORE: 0, resource.RLIMIT_AS: MAX_BYTES}.items():
        with suppress(ValueError, OSError):  # it is lower already, or macOS has no such limit
            resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    # Half of what glibc gives the threads that will compile it again.
    threading.stack_size((2**21 if stack == resource.RLIM_INFINITY else min(stack, 2**23)) // 2)
    letters = Vocabulary(definition="byte", size=257, eos_token_ids=[256])
    letters.prepare()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # llguidance's panics would fill the pipe
    thread = ThreadPoolExecutor(1)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        thread.submit(_try, letters, line).add_done_callback(_answer)
    os._exit(0)  # the server is gone, however it ended: no trial is worth finishing


def _try(letters: Vocabulary, line: bytes) -> tuple[str, float]:
    started = time.process_time()
    matcher = letters.matcher(json.loads(line))
    allowed = matcher.compute_logit_bias()
    found = complaint(matcher)
    # llguidance builds its lexer as it goes, so a costly part may hide behind a cheap start.
    draw = random.Random(0)
    for _ in range(FOLLOWED_BYTES):
        if not (choices := [byte for byte in range(256) if allowed[byte]]):
            break
        if not matcher.consume_token(draw.choice(choices)):
            break
        allowed = matcher.compute_logit_bias()
    return found, time.process_time() - started


def _answer(tried: Future[tuple[str, float]]) -> None:
    try:
        sys.stdout.buffer.write(_line(tried.result()))
        sys.stdout.buffer.flush()
    except BaseException:
        os._exit(1)  # or the server would wait for ever


if __name__ == "__main__":
    _main()
