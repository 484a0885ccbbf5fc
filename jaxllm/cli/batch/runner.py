"""Runs the jobs of `generate` together, and loses no finished answer if that is cut short."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import TYPE_CHECKING

from jaxllm.cli.batch.jobs import Job, Writer
from jaxllm.cli.printing import Speedometer
from jaxllm.interrupts import take, winding_down
from jaxllm.progress import bar, interruptible
from jaxllm.types.errors import EngineError, GenerationError

if TYPE_CHECKING:
    from jaxllm.launch import Client
    from jaxllm.launch.exchange import Mail


def run_batch(client: Client, jobs: Sequence[Job], writer: Writer) -> None:
    from jaxllm.launch.router import Mailbox

    # A signal queues behind the engine's outputs, as the engine's death does. So all that has
    # finished is read first, however far a slow reader of the answers has held this thread back.
    inbox: SimpleQueue[Mail | None] = SimpleQueue()
    speed = Speedometer()
    hidden = len(jobs) == 1 or not sys.stderr.isatty()
    with (
        winding_down(lambda: inbox.put(None)),
        closing(client.exchange([job.generation for job in jobs if job.generation])) as exchange,
        interruptible(),
        bar("Generating", len(jobs), unit="prompt", leave=False, disable=hidden) as progress,
    ):
        try:
            exchange.submit(Mailbox(inbox.put))
            while not exchange.finished and (mail := take(inbox)) is not None:
                tokens = 0
                updates = exchange.read(mail)
                for index, update in updates:
                    if isinstance(update, GenerationError):
                        jobs[index].fail(str(update))
                    else:
                        tokens += len(update.token_ids)
                speed.count(tokens)
                for index in dict(updates):
                    if jobs[index].done:
                        writer.add(jobs[index])
                        progress.update()
        except EngineError:
            writer.flush()
            raise
        writer.flush()
    speed.report()
