"""Regular expressions from a file, under limits that keep them from hanging a start."""

import math
import reprlib
import time
from collections.abc import Callable
from pathlib import Path

import regex

from jaxllm.types.errors import ConfigError

MAX_PATTERN_LENGTH = 10_000
MAX_PATTERN_REPEATS = 1000  # counted repeats are unrolled when a pattern is compiled
MAX_PATTERN_SECONDS = 5.0  # of processor time, for all of a file's patterns


class Patterns:
    def __init__(self, file: Path, keys: str) -> None:
        """`keys` says where in the file the patterns are."""
        self._file, self._keys = file, keys
        self._deadline = time.thread_time() + MAX_PATTERN_SECONDS

    def compile(
        self, text: str, key: str, frame: str = "{}", *, whole: bool = False
    ) -> Callable[[str], bool]:
        """Return a test of whether `text`, set in `frame`, matches a name's start or `whole`."""
        self._seconds_left()
        try:
            if len(text) > MAX_PATTERN_LENGTH:
                raise ValueError(f"over {MAX_PATTERN_LENGTH} characters")
            counts = [max(1, int(count)) for count in regex.findall(r"\{\s*(\d+)", text)]
            if math.prod(counts) > MAX_PATTERN_REPEATS:
                raise ValueError(f"over {MAX_PATTERN_REPEATS} repeats")
            pattern = regex.compile(frame.format(text), cache_pattern=False)
        except (regex.error, ValueError, OverflowError, RecursionError) as error:
            raise ConfigError(
                f"{self._file}: {reprlib.repr(text)} in {key} is not a usable regular "
                f"expression ({getattr(error, 'msg', error)}). Correct it."
            ) from None
        return lambda name: self._matches(pattern.fullmatch if whole else pattern.match, name)

    def _matches(self, match: Callable[..., object], name: str) -> bool:
        """Match under the time limit. With `re`, backtracking could hold the GIL for hours."""
        try:
            return bool(match(name, concurrent=True, timeout=self._seconds_left()))
        except TimeoutError:
            raise self._too_slow() from None

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - time.thread_time()) <= 0:
            raise self._too_slow()
        return seconds

    def _too_slow(self) -> ConfigError:
        return ConfigError(
            f"{self._file}: its regular expressions take over {MAX_PATTERN_SECONDS:g} s "
            f"to match. Simplify those in {self._keys}."
        )
