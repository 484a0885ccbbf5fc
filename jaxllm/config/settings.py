"""A JSON object from a model's files, read with checks that name the file and the key."""

import json
import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jaxllm.config.text import read_text
from jaxllm.types.errors import ConfigError

LFS_POINTER = "version https://git-lfs"
MAX_FILE_BYTES = 128 << 20  # the weight index of a trillion-parameter model has about 25 MiB

type PairsHook = Callable[[list[tuple[str, Any]]], dict[str, Any]]


@dataclass(frozen=True)
class Settings:
    """A JSON object with typed getters. An absent or null key takes the default, or raises."""

    values: dict[str, Any]
    file: Path

    @classmethod
    def read(cls, file: Path, object_pairs_hook: PairsHook | None = None) -> Self:
        if file.is_file() and file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB, so it is damaged.")
        text = read_text(file)
        if text.startswith(LFS_POINTER):
            raise lfs_pointer_error(file)
        way_out = "Correct it, or download it again."
        try:
            values = json.loads(text, object_pairs_hook=object_pairs_hook)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{file} is not valid JSON ({error}). {way_out}") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{file} must hold a JSON object. {way_out}")
        return cls(values, file)

    @classmethod
    def read_optional(cls, file: Path) -> Self:
        """Read the file, or return no settings if it does not exist."""
        return cls.read(file) if file.exists() else cls({}, file)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"an integer from {least} to {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def names(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise self.invalid(key, "a list of strings")
        return value

    def integers(self, key: str) -> list[int]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(each, int) for each in value):
            raise self.invalid(key, "a list of integers")
        return value

    def token_ids(self, key: str) -> tuple[int, ...]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise self.invalid(key, "a token id or a list of them")
        return tuple(dict.fromkeys(ids))

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "a JSON object")
        return Settings(value, self.file)

    def updated(self, values: dict[str, Any]) -> "Settings":
        return Settings(self.values | values, self.file)

    def invalid(self, key: str, wanted: str) -> ConfigError:
        value = self.get(key)
        found = "missing" if value is None else reprlib.repr(value)
        return ConfigError(f"{self.file}: {key} is {found}, but must be {wanted}.")

    def unsupported(self, what: str, way_out: str) -> ConfigError:
        return ConfigError(f"{self.file} describes {what}, which jaxllm does not run. {way_out}")


def lfs_pointer_error(file: Path) -> ConfigError:
    return ConfigError(
        f"{file} is a Git LFS pointer, not the file itself. "
        f"Install git-lfs and run `git lfs pull` in {file.parent}."
    )
