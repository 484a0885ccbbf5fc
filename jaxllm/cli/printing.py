"""What commands print: answers on standard output, and all else on standard error."""

from __future__ import annotations

import sys
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING

from tqdm import tqdm

from jaxllm.types.errors import GenerationError

if TYPE_CHECKING:
    from jaxllm.frontend import Generation
    from jaxllm.launch import Client


def write(text: str) -> None:
    """Write to standard output at once, in UTF-8 whatever the locale."""
    write_whole(sys.stdout.buffer, text.encode())
    sys.stdout.buffer.flush()


def write_whole(file: IO[bytes], data: bytes) -> None:
    """Write all of `data`. An unbuffered file takes only a part if a signal arrives."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def report(message: str) -> None:
    tqdm.write(message, file=sys.stderr)  # above any progress bar


def report_error(message: str) -> None:
    report(f"jaxllm: error: {message}")


def stream_answer(client: Client, generation: Generation) -> None:
    """Print one answer as it grows, then its speed. Reasoning goes to standard error."""
    from jaxllm.frontend.parsed_generation import ParsedDelta

    speed, in_reasoning = Speedometer(), False
    try:
        with closing(client.stream([generation])) as steps:
            for updates in steps:
                for _, update in updates:
                    if isinstance(update, GenerationError):
                        raise update
                    speed.count(len(update.token_ids))
                    if isinstance(update, ParsedDelta) and update.reasoning:
                        print(update.reasoning, end="", file=sys.stderr, flush=True)
                        in_reasoning = True
                    if in_reasoning and update.text:
                        report("\n")
                        in_reasoning = False
                    write(update.text)
    finally:
        write("\n")
    speed.report()


@dataclass
class Speedometer:
    """Measures tokens a second, leaving out the wait for the first, which may include compiling."""

    start: float = field(default_factory=time.monotonic)
    tokens: int = 0
    first_tokens: int = 0
    first: float = 0.0
    last: float = 0.0

    def count(self, tokens: int) -> None:
        self.last = time.monotonic()
        if not self.tokens:
            self.first, self.first_tokens = self.last, tokens
        self.tokens += tokens

    def report(self) -> None:
        if not self.tokens:
            return
        if self.tokens > self.first_tokens and self.last > self.first:
            rate = (self.tokens - self.first_tokens) / (self.last - self.first)
        else:
            rate = self.tokens / (self.last - self.start)
        report(
            f"{self.tokens} token{'s' * (self.tokens != 1)}, {rate:.1f} tokens/s, "
            f"the first after {self.first - self.start:.2f} s"
        )
