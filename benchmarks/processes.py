"""Runs each engine in a process of its own, with its own interpreter and packages."""

import json
import os
import subprocess
import sys
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.measure import Job

_CACHE_VARIABLES = {"jaxllm": "JAXLLM_CACHE_DIR", "vllm": "VLLM_CACHE_ROOT"}


class Side(NamedTuple):
    """What one column of the table is measured on."""

    name: str
    engine: str
    python: str
    path: list[str]  # its PYTHONPATH
    settings: dict[str, Any]  # its own arguments of LLM
    module: str = "benchmarks.measure"


def link_benchmarks(scratch: Path) -> Path:
    """Returns a folder for PYTHONPATH that holds this package but not jaxllm."""
    (folder := scratch / "path").mkdir()
    (folder / "benchmarks").symlink_to(Path(__file__).resolve().parent)
    return folder


def run(side: Side, job: Job, compile_cache: Path | None) -> Generator[dict[str, Any]]:
    """Runs a job and yields its figures. It ends once all its processes have left the GPU."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(side.path)}
    environment["PYTHONSAFEPATH"] = "1"  # or a jaxllm in the working directory would win
    if compile_cache:
        environment[_CACHE_VARIABLES[side.engine]] = str(compile_cache)
    command = [side.python, "-m", side.module, json.dumps(job._asdict())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stdout or ():
                if line.startswith('{"case"'):
                    yield json.loads(line)
                else:
                    print(line, end="", file=sys.stderr)
        except BaseException:
            _kill_tree(process.pid)
            raise
    if process.returncode:
        yield {"case": ", ".join(job.cases), "error": f"exit status {process.returncode}"}


def _kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
