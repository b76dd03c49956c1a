"""Refusing a Flax that this JAX cannot import, which no requirement of a package can express."""

import importlib.metadata
import re

import jax


def check_flax(jax_release: tuple[int, ...], flax_version: str) -> None:
    flax_release = tuple(map(int, re.findall(r"\d+", flax_version)[:3]))
    if jax_release >= (0, 11, 2) and flax_release < (0, 12, 10):
        raise ImportError(
            f"Flax {flax_version} cannot be imported under JAX 0.11.2 or newer. "
            "Run: pip install --upgrade 'flax>=0.12.10'"
        )
    if jax_release >= (0, 12, 2) and flax_release <= (0, 12, 12):
        raise ImportError(
            f"Flax {flax_version} cannot be imported under JAX 0.12.2 or newer. "
            "Run: pip install 'jax<0.12.2'"
        )


for _flax in list(importlib.metadata.distributions(name="flax"))[:1]:
    check_flax(jax.__version_info__, _flax.version)
