"""The jobs of `generate`, one for each prompt, and how their answers are printed."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from tqdm import tqdm

from jaxllm.cli.inputs import Entry
from jaxllm.cli.printing import report, report_error, write

if TYPE_CHECKING:
    from jaxllm.frontend import Generation
    from jaxllm.types.requests import AdapterRef


@dataclass
class Job:
    """One input entry and its generation, or the error that it failed with."""

    entry: Entry
    generation: Generation | None = None
    has_text: bool = True  # or only token ids
    error: str | None = None

    @property
    def done(self) -> bool:
        return self.generation is None or self.generation.finished

    @property
    def single_text(self) -> Generation | None:
        """The generation, if it is one answer in text, which can be printed as it grows."""
        is_single = self.generation and len(self.generation.requests) == 1
        return self.generation if is_single and self.has_text else None

    def use_adapter(self, adapter: AdapterRef | None) -> None:
        if self.generation:
            self.generation.use_adapter(adapter)

    def fail(self, error: str) -> None:
        self.generation, self.error = None, error
        report_error(error if self.entry.line is None else f"line {self.entry.line}: {error}")

    def json_line(self, **more_labels: Any) -> bytes:
        labels = {"line": self.entry.line, **more_labels, "id": self.entry.id}
        record: dict[str, Any] = {key: value for key, value in labels.items() if value is not None}
        if self.generation is None:
            record["error"] = self.error
        else:
            record |= vars(self.generation.result())
            del record["request_id"], record["finished"]
        return msgspec.json.encode(record) + b"\n"


class Writer(Protocol):
    """A destination for finished jobs."""

    def add(self, job: Job) -> None:
        """Take a job that is done. Each comes once, in any order."""

    def flush(self) -> None:
        """Write all that was added, since no more will be. The process may be killed next."""


class OrderedPrinter:
    """Prints in input order, each answer as soon as that order allows."""

    def __init__(self, entries: Sequence[Entry], *, as_json: bool) -> None:
        self._unprinted = deque(entry.line for entry in entries)
        self._waiting: dict[int | None, Job] = {}
        self._as_json = as_json
        self._separator = ""

    def add(self, job: Job) -> None:
        self._waiting[job.entry.line] = job
        while self._unprinted and self._unprinted[0] in self._waiting:
            self._print(self._waiting.pop(self._unprinted.popleft()))

    def flush(self) -> None:
        if self._waiting and not self._as_json:  # paragraphs do not say which line they answer
            gaps = [list(run) for done, run in groupby(self._unprinted, self._is_done) if not done]
            spans = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in gaps)
            report(f"These lines did not finish, and are left out: {', '.join(spans)}.")
        for line in filter(self._is_done, self._unprinted):
            self._print(self._waiting.pop(line))

    def _is_done(self, line: int | None) -> bool:
        return line in self._waiting

    def _print(self, job: Job) -> None:
        with tqdm.external_write_mode():
            write(job.json_line().decode() if self._as_json else self._paragraphs(job))

    def _paragraphs(self, job: Job) -> str:
        from jaxllm.frontend.parsed_generation import ParsedOutput

        text = ""
        for output in job.generation.result().outputs if job.generation else ():
            if isinstance(output, ParsedOutput) and output.reasoning:
                print(output.reasoning, file=sys.stderr)
            answer = output.text if job.has_text else " ".join(map(str, output.token_ids))
            text += f"{self._separator}{answer}\n"
            self._separator = "\n"
        return text
