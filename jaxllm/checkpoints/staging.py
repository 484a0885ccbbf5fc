"""Makes a folder appear whole and on the disk, or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxllm.interrupts import deferred_signals
from jaxllm.progress import log, phase
from jaxllm.types.errors import ConfigError

SUFFIX = ".jaxllm-partial"


@contextmanager
def staged(name: str) -> Iterator[Path]:
    """Yield an empty folder, which takes this name if the block ends well."""
    out = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        _require_vacant(out, name)
        with _work_folder(out) as folder:
            yield folder
            with phase("Syncing to the disk"):
                for path in (*folder.rglob("*"), folder):
                    _sync(path)
            _require_vacant(out, name)
            folder.rename(out)  # which can replace nothing but an empty folder
            _sync(out.parent)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {out}: {error.strerror or error}. Mend that, or name another folder."
        ) from None


def _require_vacant(out: Path, name: str) -> None:
    if not name or "://" in name:
        raise ConfigError(f"{name!r} is not a path. Name a new folder on a mounted file system.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(
            f"{out} exists already, and is never overwritten. Name a new folder, or delete it."
        )
    if os.path.ismount(out) or (out.exists() and out.samefile(".")):
        raise ConfigError(
            f"{out} is a mount point or the current folder, so the finished checkpoint cannot "
            "take its place. Name a new folder inside it."
        )


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    """Yield a locked, empty folder beside `out`: only a rename within a file system is atomic."""
    outer = out.with_name(out.name + SUFFIX)
    outer.mkdir(parents=True, exist_ok=True)
    folder = outer / "unfinished"
    with (outer / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"Another process is writing {out}. Wait for it, or name another folder."
            ) from None
        except OSError:  # a file system with no locks
            if folder.exists():
                raise ConfigError(
                    f"{outer} is from a conversion that may still be running. If not, delete it."
                ) from None
        try:
            if folder.exists():
                log.info("Deleting what an interrupted conversion left in %s.", outer)
                shutil.rmtree(folder)
            folder.mkdir()
            yield folder
        finally:
            with deferred_signals():
                shutil.rmtree(folder, ignore_errors=True)
                lock.close()  # NFS cannot delete an open file
                with suppress(OSError):  # whatever else is in there is not ours to delete
                    (outer / "lock").unlink()
                    outer.rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
