"""Two JAX processes on this machine, which talk over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest


def in_two_processes(module):
    """Runs `python -m module PORT RANK` for each rank, and returns the last line of each."""
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Gloo listens where the host's name resolves, and that is not loopback here")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Gloo can hang where one process loads a program from the cache and the other compiles it.
    env = {**os.environ, "no_proxy": "127.0.0.1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", module, str(port), str(rank)],
            cwd=Path(__file__).parents[1],
            env={**env, "PYTHONHASHSEED": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert [worker.returncode for worker in workers] == [0, 0]
    return [output.splitlines()[-1] for output in outputs]


def join(port, rank):
    """Makes this process one of the two."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
