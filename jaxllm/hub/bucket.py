"""A model in object storage. Its small files are copied here, and its weights are read in place."""

import hashlib
import os
import threading
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from io import RawIOBase
from pathlib import Path
from typing import Any, Self

from obstore import exceptions
from obstore.store import from_url

from jaxllm import environment
from jaxllm.config.files import MORE_TEMPLATES
from jaxllm.progress import phase
from jaxllm.types.errors import ConfigError

RANGE_BYTES, MAX_RANGES = 8 << 20, 32  # of one request, and requests at once
# A host's devices each take some columns of the same rows, one after another. So a thread keeps its
# last short reads: as many as eight devices' pieces of a weight.
KEPT_BYTES = 576 << 20
_RETRIES: Any = {"max_retries": 5, "retry_timeout": timedelta(seconds=60)}
_ENDPOINTS = {"s3": "AWS_ENDPOINT_URL", "gs": "GOOGLE_BASE_URL"}
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
}

_requests = ThreadPoolExecutor(MAX_RANGES, "jaxllm-bucket")


class Bucket:
    """`names` lists the files under a prefix, and `commit` is a digest of their versions."""

    def __init__(self, url: str, revision: str | None, download_dir: str | None) -> None:
        self.url = url.rstrip("/")
        with self.explained(self.url):
            endpoint = os.environ.get(_ENDPOINTS[url.partition(":")[0]], "")
            options: Any = {"allow_http": True} if endpoint.startswith("http://") else None
            self.store = from_url(self.url, client_options=options, retry_config=_RETRIES)
            top = self.store.list_with_delimiter()
            inner = (name for name in top["common_prefixes"] if _holds_small_files(name))
            listings = [top, *map(self.store.list_with_delimiter, inner)]
        self._objects = {each["path"]: each for listing in listings for each in listing["objects"]}
        if not self._objects:
            raise ConfigError(f"{self.url} holds no files. Name the prefix of config.json.")
        self.names = set(self._objects)
        versions = sorted((name, each["e_tag"]) for name, each in self._objects.items())
        self.commit = hashlib.sha256(repr((self.url, versions)).encode()).hexdigest()[:40]
        if revision not in (None, self.commit):
            raise ConfigError(
                f"{self.url} has no revision {revision!r}. Leave out --revision, which is for the "
                "hub. If you gave none, its files have changed since the start: start again."
            )
        cache = Path(os.path.expanduser(download_dir or environment.cache_folder())).absolute()
        self.folder = BucketPath(cache, "buckets", self.commit, bucket=self)

    def fetch(self, names: Iterable[str], what: str) -> None:
        missing = [n for n in names if not _is_read_in_place(n) and not (self.folder / n).exists()]
        if not missing:
            return
        size = sum(self.describe(name)["size"] for name in missing)
        with phase(f"Downloading the {what} of {self.url}", size, unit="B") as advance:
            for name in missing:
                try:
                    self._download(name, Path(self.folder, name))
                except OSError as error:
                    raise ConfigError(
                        f"Cannot store {name} in {self.folder}: {error.strerror}. Mend that, or "
                        "choose another folder with --download-dir."
                    ) from None
                advance(self.describe(name)["size"])

    def describe(self, name: str) -> Any:
        """Return an object's size and version. One in a folder that was not listed is asked for."""
        if name not in self._objects:
            with self.explained(f"{self.url}/{name}"):
                self._objects[name] = self.store.head(name)
        return self._objects[name]

    def read_into(self, out: memoryview, name: str, offset: int) -> None:
        """Fill `out` from the version of the object that was listed, in several ranges at once."""
        version = self.describe(name)["e_tag"]

        def read(start: int) -> None:
            end = min(start + RANGE_BYTES, len(out))
            options: Any = {"range": (offset + start, offset + end), "if_match": version}
            with self.explained(f"{self.url}/{name}"):
                out[start:end] = memoryview(self.store.get(name, options=options).bytes())

        list(_requests.map(read, range(0, len(out), RANGE_BYTES)))

    @contextmanager
    def explained(self, url: str) -> Iterator[None]:
        try:
            yield
        except exceptions.PreconditionError:
            raise ConfigError(f"{url} has changed while it was read. Start again.") from None
        except FileNotFoundError:
            raise ConfigError(f"{url} is missing. Upload the whole model.") from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            cause = str(error).partition("\n\nDebug source")[0].replace("\n", " ")[:500]
            variables = _CREDENTIALS[url.partition(":")[0]]
            raise ConfigError(
                f"Cannot read {url}: {cause}. Check the spelling, and {variables}."
            ) from None

    def _download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        data, draft = bytearray(self.describe(name)["size"]), path.with_name(f".{uuid.uuid4().hex}")
        self.read_into(memoryview(data), name, 0)
        draft.write_bytes(data)
        draft.replace(path)


class BucketPath(Path):
    """A path in the local copy of a bucket, where the weights seem to be too."""

    def __init__(self, *parts: Any, bucket: Bucket) -> None:
        super().__init__(*parts)
        self._bucket = bucket

    def with_segments(self, *parts: Any) -> Self:
        return type(self)(*parts, bucket=self._bucket)

    def __reduce__(self) -> tuple[Any, ...]:
        """Reach another process as the plain folder. That one lists the bucket for its weights."""
        return Path, self.parts

    def __format__(self, _: str) -> str:
        """Name a file that is read in place by its URL."""
        return f"{self._bucket.url}/{self._key}" if _is_read_in_place(self.name) else str(self)

    def iterdir(self) -> Any:
        return (self / name for name in self._bucket.names if "/" not in name)

    def open(self, *arguments: Any, **options: Any) -> Any:
        if _is_read_in_place(self.name):
            return _Object(self._bucket, self._key)
        return super().open(*arguments, **options)

    @property
    def _key(self) -> str:
        return self.relative_to(self._bucket.folder).as_posix()


class _Kept(threading.local):
    def __init__(self) -> None:
        self.reads: dict[tuple[str, str, int, int], bytes] = {}  # the oldest first
        self.size = 0


_kept = _Kept()


class _Object(RawIOBase):
    """An object as a binary file."""

    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name = bucket, name
        self._size: int = bucket.describe(name)["size"]
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(0, self._size - self._position)]
        key = self._bucket.commit, self._name, self._position, len(out)
        if key in _kept.reads:
            out[:] = _kept.reads[key]
        else:
            self._bucket.read_into(out, self._name, self._position)
            if len(out) <= RANGE_BYTES:
                _kept.reads[key], _kept.size = bytes(out), _kept.size + len(out)
            while _kept.size > KEPT_BYTES:
                _kept.size -= len(_kept.reads.pop(next(iter(_kept.reads))))
        self._position += len(out)
        return len(out)


def _is_read_in_place(name: str) -> bool:
    return name.endswith(".safetensors")


def _holds_small_files(folder: str) -> bool:
    return folder.endswith("Pooling") or f"{folder}/" == MORE_TEMPLATES
