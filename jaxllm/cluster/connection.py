"""This process's one connection to Ray: to a running cluster, or to a local one of its own."""

import logging
import os
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

from jaxllm import environment
from jaxllm.config.engine import EngineConfig
from jaxllm.config.gpus import has_nvidia_gpu
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError

CONNECT_SECONDS = 10
_VISIBLE = "CUDA_VISIBLE_DEVICES"

type Variables = Mapping[str, str | None]  # None removes one


class _Connection:
    """A Ray connection that a process's engines share. It never ends one that the user made."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may close an engine at any time
        self._users = 0
        self._is_ours = False
        self._for_workers: Variables = {}

    @contextmanager
    def __call__(self, config: EngineConfig) -> Iterator[Variables]:
        """Connect for the block, and yield the environment variables that a worker needs."""
        with self._lock:
            if not ray.is_initialized():
                address = _running_cluster()
                self._for_workers = _join(address) if address else _start_local(config)
                self._is_ours = True
            self._users += 1
        try:
            yield self._for_workers
        finally:
            with self._lock:
                self._users -= 1
                if self._is_ours and not self._users:
                    self._is_ours, self._for_workers = False, {}
                    ray.shutdown()


connected = _Connection()


def _running_cluster() -> str | None:
    """Return RAY_ADDRESS, or else the address that `ray start` left on this host, or None."""
    given = os.environ.get("RAY_ADDRESS", "").strip()
    if given == "local":
        return None
    if given not in ("", "auto"):
        return given
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    try:
        return Path(folder, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return given or None


def _join(address: str) -> Variables:
    cure = "Start it with `ray start --head`, or correct RAY_ADDRESS; `local` starts one here."
    if "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS is {address!r}, but jaxllm must run on a node of the cluster. Set it to "
            "the head's address and port, such as 10.0.0.1:6379."
        )
    try:
        if address != "auto":  # Ray would go on trying for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        _init(address=address)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise ConfigError(f"Cannot join a Ray cluster at {address!r}: {error}. {cure}") from None
    log.info("Joined the Ray cluster at %s.", address)
    return {}


def _start_local(config: EngineConfig) -> Variables:
    """Start a Ray cluster on loopback, with its cloud probe and usage report turned off."""
    options, real_home = config.options, os.path.expanduser("~")
    variables: dict[str, str | None] = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "HOME": str(_home_that_names_no_cloud()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    simulated = os.environ.get("JAX_PLATFORMS", "").startswith("cpu") or not has_nvidia_gpu()
    if simulated:
        variables |= {_VISIBLE: None, "JAX_PLATFORMS": "cpu"}
    elif taken := config.replica * options.devices_per_replica:  # by other processes' clusters
        every = ",".join(map(str, range(len(list(Path("/dev").glob("nvidia[0-9]*"))))))
        variables[_VISIBLE] = ",".join(os.environ.get(_VISIBLE, every).split(",")[taken:])
    with ExitStack() as undo:
        undo.callback(set_variables, {name: os.environ.get(name) for name in variables})
        set_variables(variables)
        # Ray has read that variable already.
        undo.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        _init(
            address="local",
            num_cpus=0,  # or it would start an idle process for each core
            num_gpus=options.num_devices if simulated else None,
            include_dashboard=False,
        )
    log.info("No Ray cluster is running, so one was started on this host alone.")
    return {"HOME": real_home}


def set_variables(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _home_that_names_no_cloud() -> Path:
    home = environment.cache_folder().absolute() / "ray"
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
    except OSError as error:
        raise ConfigError(
            f"A local Ray cluster needs the folder {home}: {error.strerror}. Set JAXLLM_CACHE_DIR."
        ) from None
    return home


def _init(**arguments: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **arguments)
    finally:  # Ray's own would exit, with no drain
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
