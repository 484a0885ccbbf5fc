"""One commit of a model on the Hugging Face hub, kept in the hub's standard cache."""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id
from tqdm import tqdm

from jaxllm.hub.deadline import within
from jaxllm.progress import log, phase
from jaxllm.types.errors import ConfigError

# How long the hub may take to name its newest commit, with and without a copy to fall back on.
WAIT_IF_CACHED_SECONDS = 3.0
WAIT_SECONDS = 60.0

_COMMIT = re.compile("[0-9a-f]{40}")
_LISTINGS = "jaxllm-listings"
_ELSEWHERE = "choose another folder with --download-dir or HF_HOME"
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


class Snapshot:
    """`names` lists the commit's files; `fetch` brings some of them into `folder`."""

    def __init__(self, repo: str, revision: str | None, download_dir: str | None) -> None:
        self._repo = repo
        self._revision = revision or "main"
        self._cache = Path(os.path.expanduser(download_dir or constants.HF_HUB_CACHE)).absolute()
        self._storage = self._cache / f"models--{repo.replace('/', '--')}"
        with self._explained():
            self.commit = self._choose_commit()
            self.folder = self._storage / "snapshots" / self.commit
            # Other programs fill the cache without a listing. Offline, their files must do.
            self.names = self._cached_listing(self.commit) or {
                file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*")
            }

    def fetch(self, names: Iterable[str], what: str) -> None:
        with self._explained():
            missing = [name for name in names if not (self.folder / name).exists()]
            if not missing:
                return
            size = self._bytes_to_download(missing)
            self._require_space(size)
            title = f"Downloading the {what} of {self._repo} ({_size_text(size)})"
            with phase(title, size, unit="B") as advance:
                for name in missing:
                    hub.hf_hub_download(
                        self._repo,
                        name,
                        revision=self.commit,
                        cache_dir=self._cache,
                        tqdm_class=_hidden_bar(advance),
                    )

    def _choose_commit(self) -> str:
        cached = self._cached_commit()
        if cached is None:
            return self._newest_commit(WAIT_SECONDS)
        settled = cached == self._revision and self._cached_listing(cached)
        if settled or constants.HF_HUB_OFFLINE or not os.access(self._storage, os.W_OK):
            return cached
        try:
            return self._newest_commit(WAIT_IF_CACHED_SECONDS)
        except Exception as error:
            log.info(
                "Using the cached copy of %s, as looking for a newer one failed (%s).",
                self._repo,
                type(error).__name__,
            )
            return cached

    def _cached_commit(self) -> str | None:
        commit = self._revision
        if os.path.isfile(ref := self._storage / "refs" / commit):
            commit = ref.read_text(errors="replace").strip()
        present = _COMMIT.fullmatch(commit) and os.path.isdir(self._storage / "snapshots" / commit)
        return commit if present else None

    def _newest_commit(self, seconds: float) -> str:
        """Ask where the revision points, and note that and the commit's listing in the cache."""
        ask = partial(hub.HfApi().model_info, self._repo, revision=self._revision, timeout=seconds)
        info = within(seconds, ask)
        commit = info.sha
        if commit is None or not _COMMIT.fullmatch(commit):
            raise ValueError("its answer names no commit")
        if commit != self._cached_commit() or not self._cached_listing(commit):
            self._storage.mkdir(parents=True, exist_ok=True)
            try:
                # From version 2, `snapshot_download` hides a missing tree, so ask for it first.
                next(iter(hub.HfApi().list_repo_tree(self._repo, revision=commit)), None)
                return self._store_tree()
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 404 or not info.siblings:
                    raise
            # Some mirrors serve a commit's files but not its tree. Their answer names them too.
            self._store_names(commit, [file.rfilename for file in info.siblings])
        return commit

    def _store_tree(self) -> str:
        """Have the client store the revision's commit and its listing. Return that commit."""
        folder = hub.snapshot_download(
            self._repo,
            revision=self._revision,
            cache_dir=self._cache,
            allow_patterns=[],
            tqdm_class=_hidden_bar(lambda _: None),
        )
        commit = Path(folder).name
        if not self._cached_listing(commit):  # the client hides a failure to write it
            self._require_space(1)
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return commit

    def _store_names(self, commit: str, names: list[str]) -> None:
        listing = self._storage / _LISTINGS / commit
        listing.parent.mkdir(exist_ok=True)
        draft = listing.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(names))
        draft.replace(listing)
        # This stores where the revision points, for a start without the mirror.
        hub.HfApi().resolve_revision(self._repo, revision=self._revision, cache_dir=self._cache)

    def _stored_names(self, commit: str) -> set[str]:
        try:
            return set(json.loads((self._storage / _LISTINGS / commit).read_bytes()))
        except (OSError, ValueError, TypeError):  # absent or damaged
            return set()

    def _cached_listing(self, commit: str) -> set[str]:
        try:
            listed = hub.get_cached_repo_tree(self._repo, revision=commit, cache_dir=self._cache)
        except errors.CachedRepoTreeNotFoundError:
            return self._stored_names(commit)
        return {file.path for file in listed}

    def _bytes_to_download(self, names: list[str]) -> int:
        """Return the bytes not yet cached. Unlike a download, it fails at once if unreachable."""
        urls = [hub.hf_hub_url(self._repo, name, revision=self.commit) for name in names]
        files = [hub.get_hf_file_metadata(url) for url in urls]
        blobs = self._storage / "blobs"  # those that an earlier commit brought are only linked
        return sum(file.size or 0 for file in files if not (blobs / str(file.etag)).exists())

    def _require_space(self, size: int) -> None:
        free = shutil.disk_usage(self._storage).free
        # Another start may be part of the way through the same files.
        if size > free and (free == 0 or not any(self._storage.glob("blobs/*.incomplete"))):
            raise ConfigError(
                f"{self._repo} needs {_size_text(size)} more in {self._cache}, whose disk has "
                f"{_size_text(free)} free. Free some space, or {_ELSEWHERE}."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:  # the client's HTTP library, and its errors, vary by version
            raise ConfigError(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        repo = self._repo
        match error:
            case errors.GatedRepoError():
                return (
                    f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, "
                    f"then {_LOG_IN}."
                )
            case errors.RepositoryNotFoundError():
                return (
                    f"{repo!r} is neither a folder in {Path.cwd()} nor a model on the hub. "
                    f"Check the spelling. If the model is private, {_LOG_IN}."
                )
            case errors.RevisionNotFoundError():
                return (
                    f"{repo} has no branch, tag or commit {self._revision!r}. "
                    "Correct --revision, or leave it out."
                )
            case errors.RemoteEntryNotFoundError():
                file = error.response.url.path.rpartition("/")[2]
                return f"{repo} lacks its file {file!r}. Try another --revision."
            case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
                return (
                    f"The hub refused access to {repo} (HTTP {error.response.status_code}). "
                    f"Check the spelling. If the model is gated or private, {_LOG_IN}."
                )
            case errors.OfflineModeIsEnabled():
                return (
                    f"{repo!r} is not a folder, {self._cache} has no complete copy of its "
                    f"revision {self._revision!r}, and HF_HUB_OFFLINE forbids a download. "
                    "Unset it, or pass the model's folder."
                )
        # The Xet downloader reports the operating system's errors as text.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR):
            if (cause := os.strerror(code)) in str(error):
                return f"Cannot store {repo} in {self._cache}: {cause}. Mend that, or {_ELSEWHERE}."
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return (
            f"{repo!r} is not a folder, and downloading it from {constants.ENDPOINT} failed: "
            f"{cause.rstrip('.')}. Check the connection and run again; finished files are kept."
        )


def _hidden_bar(advance: Callable[[int], object]) -> Any:
    """Return a tqdm class that hands the client's progress to `advance` and draws nothing."""

    class HiddenBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, *arguments: Any, **options: Any) -> None:
            """Without this, a Xet download counts each byte twice: received, then written."""

        set_transfer_postfix_str = update_transfer

    return HiddenBar


def _size_text(size: int) -> str:
    return tqdm.format_sizeof(size, "B")
