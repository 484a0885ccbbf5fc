"""The manifest of what `jaxllm convert` writes. docs/convert.md specifies the format."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

import msgspec

from jaxllm.config.settings import LFS_POINTER, Settings, lfs_pointer_error
from jaxllm.types.errors import ConfigError

MANIFEST = "jaxllm_manifest.json"
WEIGHTS = "weights"  # the folder that is an Orbax checkpoint
FORMAT_VERSION = 1
SAMPLE_BYTES = 4096
MAX_CHECKERS = 16  # on a network file system, each small read is a round trip

_AGAIN = "Copy the whole checkpoint again, or run `jaxllm convert` again."

type _Float = Literal["float8_e4m3fn", "bfloat16", "float16", "float32", "float64"]
type _Integer = Literal["int8", "uint8", "int32", "int64"]
type _Shape = tuple[Annotated[int, msgspec.Meta(gt=0, le=1 << 25)], ...]


class File(msgspec.Struct, frozen=True):
    size: int
    sha256: str

    @classmethod
    def measure(cls, folder: Path, name: str) -> Self:
        """Return a file's size and hash. A shard is only sampled: its chunks have checksums."""
        with (folder / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not _is_shard(name):
                return cls(size, hashlib.file_digest(file, "sha256").hexdigest())
            starts = (size // 2, max(0, size - SAMPLE_BYTES))
            samples = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts)
            return cls(size, hashlib.sha256(samples).hexdigest())


class Array(msgspec.Struct, frozen=True):
    dtype: _Float | _Integer
    shape: _Shape
    shard: _Shape  # what one file holds
    chunk: _Shape  # what is read and checked at a time

    def __post_init__(self) -> None:
        sizes = zip(self.shape, self.shard, self.chunk, strict=True)
        if any(shard % chunk for _, shard, chunk in sizes):
            raise ValueError("a shard must hold whole chunks")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    written_by: str
    arrays: dict[str, Array]
    files: dict[str, File]  # all but the manifest, by path

    def __post_init__(self) -> None:
        for name in (*self.arrays, *self.files):
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or not name.isprintable():
                raise ValueError(f"{name!r} is not in the checkpoint's folder")

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings = Settings.read(folder / MANIFEST)
        version = settings.get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise ConfigError(
                f"{folder} has format version {version}, and this jaxllm reads up to version "
                f"{FORMAT_VERSION}. Upgrade jaxllm, or convert the original model with this one."
            )
        values = dict(settings.values)
        if values.pop("sha256", None) != _digest(values):
            raise damaged(settings.file, "was edited or is damaged: its checksum is wrong")
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise damaged(settings.file, f"is not a valid manifest ({error})") from None

    def write(self, folder: Path) -> None:
        values = msgspec.to_builtins(self)
        (folder / MANIFEST).write_text(json.dumps(values | {"sha256": _digest(values)}) + "\n")

    @property
    def weight_files(self) -> list[str]:
        return [name for name in self.files if name.startswith(f"{WEIGHTS}/")]

    def verify(self, folder: Path, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(MAX_CHECKERS, "jaxllm-verify") as threads:
            list(threads.map(lambda name: self._verify(folder, name), names))

    def _verify(self, folder: Path, name: str) -> None:
        path, expected = folder / name, self.files[name]
        try:
            found = File.measure(folder, name)
        except OSError as error:
            raise unreadable(path, error) from None
        if found == expected:
            return
        if found.size < SAMPLE_BYTES and path.read_bytes().startswith(LFS_POINTER.encode()):
            raise lfs_pointer_error(path)
        if not name.startswith(f"{WEIGHTS}/"):
            raise ConfigError(
                f"{path} was edited or is damaged: it differs from what {MANIFEST} records. "
                f"{_AGAIN} To change a setting, use a flag such as --hf-overrides, "
                "--generation-config, --chat-template or --tokenizer."
            )
        if found.size != expected.size:
            state = "is truncated" if found.size < expected.size else "is too long"
            raise damaged(path, f"{state}: it has {found.size} bytes instead of {expected.size}")
        raise damaged(path, "is damaged, or belongs to another checkpoint: its checksum is wrong")


def is_converted(names: Collection[str], folder: Path) -> bool:
    """Whether a folder with these files is a converted checkpoint. Refuses an incomplete one."""
    if MANIFEST in names:
        return True
    has_others = any(name.endswith(".safetensors") for name in names)
    if not has_others and os.path.exists(folder / WEIGHTS / "_METADATA"):
        raise damaged(folder, f"has Orbax weights but no {MANIFEST}, so it is incomplete")
    return False


def damaged(path: Path, fault: str) -> ConfigError:
    return ConfigError(f"{path} {fault}. {_AGAIN}")


def unreadable(path: Path, error: OSError) -> ConfigError:
    if isinstance(error, FileNotFoundError):
        return damaged(path, "is missing")
    return ConfigError(f"Cannot read {path}: {error.strerror}.")


def _is_shard(name: str) -> bool:
    parts = name.split("/")
    return parts[0] == WEIGHTS and parts[2:3] == ["c"]


def _digest(values: dict[str, Any]) -> str:
    """Hash JSON values in a canonical form, so that white space and encoding do not matter."""
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
