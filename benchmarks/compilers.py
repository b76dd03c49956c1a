"""Compile for an NVIDIA H100 or a TPU v5e with no device, and read the compiler's figures.

The H100 needs `jax[cuda13]` installed and the v5e `jax[tpu]`. Call `confine_to_cpu` before JAX
starts a back end.
cuDNN's attention needs the release of cuDNN and the stand-in driver that `make compilers` sets up.

```python
confine_to_cpu()
training = build(WORKLOADS["accelerator"]["transformer"], "hand-bf16")
compiled = compile_for("h100", training.step, *training.abstract_arguments())
print(figures("h100", compiled))
```
"""

import functools
import importlib.metadata
import os
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from benchmarks import hlo

# Without the first of these, the TPU library asks a cloud metadata server what it runs on.
_NO_DEVICE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
}

# The JAX extra that brings each target's compiler, and a distribution that shows it is there.
TARGETS = {"h100": ("cuda13", "jax-cuda13-pjrt"), "v5e": ("tpu", "libtpu")}

H100_SXM = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"
}
"""
# Autotuning runs kernels, which takes a device, and Triton's matmuls are chosen by it.
H100_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS",
}


class Figures(NamedTuple):
    """What a compiler says of a program. None of it is a timing."""

    memory: int  # Bytes of temporary buffers.
    cost: int  # H100: bytes that kernels read and write. v5e: estimated cycles.
    matmuls: dict[str, int]  # How many matmuls and convolutions take each operand dtype.


def confine_to_cpu() -> None:
    """Makes this process run on the CPU, and its accelerators' libraries look for no device."""
    os.environ.update(_NO_DEVICE)
    jax.config.update("jax_platforms", "cpu")


def is_installed(target: str) -> bool:
    """Whether this environment has the compiler for "h100" or "v5e"."""
    return any(importlib.metadata.distributions(name=TARGETS[target][1]))


@functools.cache
def devices(target: str, capability: str = "9.0") -> list[Any]:
    """Stand-ins for the devices of "h100" or "v5e", four of each, good only for compiling.

    With another compute `capability`, the H100's figures describe a card of that generation.
    """
    if not is_installed(target):
        raise RuntimeError(
            f"The {target} compiler is not installed. Run `make compilers`, or"
            f" `pip install 'jax[{TARGETS[target][0]}]'`."
        )
    if not _NO_DEVICE.items() <= os.environ.items():
        raise RuntimeError("Call compilers.confine_to_cpu() before JAX starts a back end.")
    jax.devices()  # Registers the plugins.
    if target == "v5e":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    card = H100_SXM
    if capability != "9.0":
        major, minor = map(int, capability.split("."))
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        card = card.replace("major: 9 feature", f"major: {major} minor: {minor} feature")
        card = card.replace("ACCELERATED_FEATURES", features)
        if major != 10:  # A B200 has as much shared memory as an H100.
            card = card.replace("232448", "101376").replace("233472", "102400")
    return topologies.get_topology_desc(
        f"sm{capability}", "cuda", target_config=card, topology="1x1x4"
    ).devices


def compile_for(target: str, fn: Any, *args: Any) -> jax.stages.Compiled:
    """Compile `fn`, jitted or not, for one device. `args` hold arrays or `ShapeDtypeStruct`s."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices(target)[:1], "device"), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    jitted = fn if hasattr(fn, "lower") else jax.jit(fn)
    return jitted.lower(*args).compile(H100_OPTIONS if target == "h100" else None)


def figures(target: str, compiled: jax.stages.Compiled) -> Figures:
    """Read memory, cost and the matmuls' dtypes from what `compile_for` returned."""
    text = compiled.as_text()
    cost = hlo.traffic(text) if target == "h100" else hlo.cycles(text)
    return Figures(compiled.memory_analysis().temp_size_in_bytes, cost, hlo.matmul_dtypes(text))
