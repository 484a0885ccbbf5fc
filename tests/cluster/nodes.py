"""Real Ray nodes on loopback, with simulated GPUs. As a program, it keeps them until EOF."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.server.harness import ROOT

# Without these, and a home that holds a bootstrap config, Ray contacts the outside world.
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}


class Nodes:
    def __init__(self, process):
        self._process = psutil.Process(process.pid)
        self.address = process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")
        self.env = OFFLINE | {"RAY_ADDRESS": self.address}

    def processes(self):
        return self._process.children(recursive=True)

    def workers(self):
        """Return our worker processes, of every deployment."""
        return [each for each in self.processes() if _title(each).startswith("ray::Worker")]


def _title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


@contextmanager
def ray_nodes(*nodes):
    """Each node is a count of GPUs and the variables that it alone has."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, for the paths of its sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | OFFLINE | {"HOME": home, "RAY_TMPDIR": home}
        for name in ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS"):
            env.pop(name, None)
        command = [sys.executable, "-m", __name__, json.dumps(nodes)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=env, cwd=ROOT, **pipes) as process:
            yield Nodes(process)


def main():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for gpus, variables in json.loads(sys.argv[1]):
        small = {"num_cpus": 0, "object_store_memory": 100 << 20, "include_dashboard": False}
        cluster.add_node(num_gpus=gpus, env_vars=variables, **small)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    main()
