"""Measure compilation, and time steps in turns so that the machine's drift hits all alike."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from benchmarks.variants import Training


class Compilation(NamedTuple):
    step: jax.stages.Compiled
    trace_seconds: float  # Tracing and lowering.
    seconds: float  # That, and compiling.


def compile_step(training: Training) -> Compilation:
    """Compile from cold caches, so that no variant gains from the one before it."""
    arguments = training.abstract_arguments()
    jax.clear_caches()
    start = time.perf_counter()
    lowered = training.step.lower(*arguments)
    traced = time.perf_counter()
    compiled = lowered.compile()
    return Compilation(compiled, traced - start, time.perf_counter() - start)


def stepper(step: Callable, state: Any, batch: Any) -> Callable[[], jax.Array]:
    """A call that takes the next step, keeps the new state and returns the loss when done."""

    def advance() -> jax.Array:
        nonlocal state
        state, loss = jax.block_until_ready(step(state, batch))
        return loss

    return advance


def interleave(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Each call's seconds in each round, after a round to warm up. The order rotates."""
    names = list(calls)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for offset in range(len(names)):
            name = names[(turn + offset) % len(names)]
            start = time.perf_counter()
            jax.block_until_ready(calls[name]())
            seconds[name].append(time.perf_counter() - start)
            # A step's buffers are freed after its result is ready, which would slow the next call.
            time.sleep(seconds[name][-1] / 10)
    return {name: times[1:] for name, times in seconds.items()}
