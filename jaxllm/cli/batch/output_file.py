"""The output of `generate` and `run-batch`: JSON Lines as they finish, which a rerun adds to."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

import msgspec

from jaxllm.cli.batch.jobs import Job
from jaxllm.cli.printing import write_whole
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError

_OPENING = b'{"line":0,"request_hash":"'  # of each record, but for the number
_UNCHANGED = "It has not been changed."


class _Record(msgspec.Struct):
    line: int
    request_hash: str
    error: Any = None


class OutputFile:
    """A `Writer` with at most one record for each input line. It never deletes an answer."""

    def __init__(self, name: str, hashes: Mapping[int | None, str]) -> None:
        self.answered: set[int | None] = set()
        self._name, self._hashes = name, hashes
        self._path = Path(os.path.realpath(name))
        self._file = self._path.open("a+b", buffering=0)

    @classmethod
    @contextmanager
    def opened(cls, name: str, input_name: str, hashes: Mapping[int | None, str]) -> Iterator[Self]:
        """Open and resume the file. It is refused if its records do not match `hashes`, by line."""
        with _explaining(name):
            _check_name(name, input_name)
            self = cls(name, hashes)
        with closing(self):
            with _explaining(name):
                self._resume()
            if self.answered:
                self._log_progress()
            yield self

    def add(self, job: Job) -> None:
        line = job.entry.line
        self._write(line, job.json_line(request_hash=self._hashes[line]), job.error is None)

    def add_record(self, line: int, record: Mapping[str, Any]) -> None:
        """Write a line's record in another form. It has failed if its `error` is not None."""
        labelled = {"line": line, "request_hash": self._hashes[line], **record}
        self._write(line, msgspec.json.encode(labelled) + b"\n", record["error"] is None)

    def _write(self, line: int | None, record: bytes, is_answer: bool) -> None:
        with _explaining(self._name):
            end = self._file.seek(0, os.SEEK_END)
            try:
                write_whole(self._file, record)
            except OSError:
                self._file.truncate(end)  # what is left stays valid JSON Lines
                raise
        if is_answer:
            self.answered.add(line)

    def flush(self) -> None:
        with _explaining(self._name):
            os.fsync(self._file.fileno())
        self._log_progress()

    def close(self) -> None:
        self._file.close()

    def _log_progress(self) -> None:
        log.info("%s answers %d of %d lines", self._name, len(self.answered), len(self._hashes))

    def _resume(self) -> None:
        """Check the whole file, and only then remove its failed and torn records."""
        self._lock()
        failed: set[int] = set()  # as numbers of this file's lines
        end, last = 0, b"\n"
        for number, text in enumerate(_lines(self._file), 1):
            if _is_torn(text, follows_records=bool(self.answered or failed)):
                break
            end, last = end + len(text), text
            if text.strip() and not self._note_answer(number, text):
                failed.add(number)
        if end < self._file.seek(0, os.SEEK_END):
            log.info("The last line of %s was cut off, so it is run again", self._name)
            self._file.truncate(end)
        if not last.endswith(b"\n"):
            write_whole(self._file, b"\n")
        if failed:
            self._rewrite_without(failed)

    def _note_answer(self, number: int, text: bytes) -> bool:
        """Mark a record's line as answered. Returns False for a failure, which is to be rerun."""
        try:
            record = msgspec.json.decode(text, type=_Record)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise ConfigError(
                f"{self._name} exists, and its line {number} is not one that --output writes. "
                f"{_UNCHANGED} Name another file."
            ) from None
        if record.error is not None:
            return False
        if record.request_hash != self._hashes.get(record.line):
            raise ConfigError(
                f"{self._name} answers another request than line {record.line} of the input: that "
                f"line, the model or a sampling flag is not what it was. {_UNCHANGED} Undo the "
                "change, or name another file."
            )
        self.answered.add(record.line)
        return True

    def _rewrite_without(self, numbers: set[int]) -> None:
        """Replace the file by a copy without these lines, once that is whole, synced and locked."""
        descriptor, copy = tempfile.mkstemp(".jaxllm-partial", dir=self._path.parent)
        old, self._file = self._file, os.fdopen(descriptor, "r+b", buffering=0)
        try:
            _try_to_lock(self._file)
            for number, text in enumerate(_lines(old), 1):
                if number not in numbers:
                    write_whole(self._file, text)
            os.fsync(descriptor)
            shutil.copymode(self._path, copy)
            os.replace(copy, self._path)
        finally:
            old.close()
            Path(copy).unlink(missing_ok=True)

    def _lock(self) -> None:
        # Another run may have replaced the file since it was opened, and so released its lock.
        if not _try_to_lock(self._file) or not os.path.samestat(
            os.fstat(self._file.fileno()), self._path.stat()
        ):
            raise ConfigError(
                f"Another process is writing {self._name}. Wait for it, or name another file."
            )


def _check_name(name: str, input_name: str) -> None:
    if name in ("", "-") or (os.path.exists(name) and not os.path.isfile(name)):
        raise ConfigError(
            f"The output {name!r} must be a regular file. To print, use --json with generate."
        )
    if input_name != "-" and os.path.exists(name) and os.path.samefile(name, input_name):
        raise ConfigError(f"--output {name} is the input. {_UNCHANGED} Name another file.")


def _try_to_lock(file: IO[bytes]) -> bool:
    with suppress(OSError):  # a file system with no locks
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    with open(file.fileno(), "rb", closefd=False) as buffered:
        yield from buffered


def _is_torn(text: bytes, *, follows_records: bool) -> bool:
    """Whether a kill or a power cut, which leaves zeros, has ended a write here."""
    if text.endswith(b"\n"):
        return False
    with suppress(msgspec.MsgspecError, ValueError, RecursionError):
        msgspec.json.decode(text, type=msgspec.Raw)
        return False
    if follows_records:
        return text.startswith((b"{", b"\0"))
    return _OPENING.startswith(re.sub(rb"\d+", b"0", text[:64], count=1)[: len(_OPENING)])


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write {name}: {error.strerror}. Any answers in it are kept, so mend that and "
            "run the same command again."
        ) from None
