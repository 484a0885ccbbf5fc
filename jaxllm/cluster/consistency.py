"""Refuses hosts that would not run the same code on the same weights."""

import hashlib
import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import jaxllm
from jaxllm import installation
from jaxllm.config.engine import EngineConfig
from jaxllm.types.errors import ConfigError

TAIL_BYTES = 1 << 16  # of a file, which tell one fine-tune from another of the same size
_COMPARED = (".json", ".safetensors")
# Options that only the first host reads, or that differ by host.
_OWN_OPTIONS = {
    *("node_rank", "master_addr", "download_dir", "trust_remote_code", "max_logprobs"),
    *("tokenizer_mode", "skip_tokenizer_init", "chat_template", "reasoning_config"),
    *("generation_config", "override_generation_config", "scheduling_policy", "kv_events_config"),
    *("allowed_local_media_path", "allowed_media_domains"),
    *("disable_log_stats", "disable_log_requests"),
}

type Facts = dict[str, str]


def facts(folders: list[str]) -> Facts:
    """Describe this host's versions, and the files that it has in the models' folders."""
    found = {
        "Python": ".".join(map(str, sys.version_info[:2])),
        "jaxllm": f"{jaxllm.__version__} with the source {installation.source_digest()[:12]}",
        "JAX": installation.version_of("jax") or "missing",
    }
    for folder in filter(os.path.isdir, folders):
        files = sorted(path for path in Path(folder).iterdir() if path.suffix in _COMPARED)
        found |= {folder: "a folder"} | {str(path): _describe(path) for path in files}
    return found


def weight_folders(config: EngineConfig) -> list[str]:
    models = [each.options for each in (config, config.draft) if each is not None]
    return [m.model for m in models if m.load_format != "dummy" and os.path.isdir(m.model)]


def facts_and_flags(config: EngineConfig) -> Facts:
    """Describe a host that was started by a command of its own."""
    # A classifier may be made from the rows of tokens that its config names.
    own = _OWN_OPTIONS | (set() if config.pooling else {"tokenizer", "tokenizer_revision"})
    names = (each.name for each in fields(config.options) if each.name not in own)
    flags = {f"--{name.replace('_', '-')}": repr(getattr(config.options, name)) for name in names}
    return facts([]) | flags | facts(weight_folders(config))


def probe() -> Any:
    """Return `facts` as a function that is pickled by value, so it runs where jaxllm is missing."""

    def on_a_host(folders: list[str]) -> dict[str, str]:
        import sys

        try:
            from jaxllm.cluster.consistency import facts
        except ImportError as error:
            python = ".".join(map(str, sys.version_info[:2]))
            return {"Python": python, "jaxllm": f"not importable by {sys.executable} ({error})"}
        return facts(folders)

    return on_a_host


def require_alike(here: Facts, there: Facts, host: str) -> None:
    """Raise a ConfigError that names the first fact in which `host` differs from this one."""
    for what, ours in here.items():
        if (theirs := there.get(what, "missing")) != ours:
            cure = "Put the same model at that path on every host"
            if what.startswith("--"):
                cure = "Give every host the same flags"
            elif what in ("Python", "jaxllm", "JAX"):
                cure = "Install the same on every host, and with Ray, run `ray start` from it"
            raise ConfigError(f"On {host}, {what} is {theirs}. Here it is {ours}. {cure}.")


def _describe(path: Path) -> str:
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - TAIL_BYTES))
            return f"{size:,} bytes with the hash {hashlib.sha256(file.read()).hexdigest()[:12]}"
    except OSError as error:
        return f"unreadable ({error.strerror})"
