"""What the examples share and mpjax has no part in: flags, a progress bar and the closing table."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import rich
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Column, Table

import mpjax
import mpjax.config


class Result(NamedTuple):
    curve: list[float]  # The loss at each step.
    loss: float
    step_seconds: float
    parameters: int
    weight_bytes: int
    optimizer_bytes: int

    @property
    def bytes_a_parameter(self) -> float:
        return (self.weight_bytes + self.optimizer_bytes) / self.parameters


class Log:
    """Shows a training loop's progress, and times its steps."""

    def __init__(self, name: object) -> None:
        self.name = str(name)
        self.curve: list[float] = []
        self.seconds: list[float] = []

    def track(self, batches: Sequence[Any]) -> Iterator[Any]:
        columns = (*Progress.get_default_columns(), TextColumn("{task.fields[status]}"))
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task(f"{self.name:10}", total=len(batches), status="compiling")
            for batch in batches:
                start = time.perf_counter()
                yield batch
                self.seconds.append(time.perf_counter() - start)
                progress.update(task, advance=1, status=f"loss {self.curve[-1]:.3f}")

    def record(self, loss: jax.Array) -> None:
        self.curve.append(float(loss))  # This waits for the step, so its time is the real one.

    def result(self, loss: jax.Array, params: Any, opt_state: Any) -> Result:
        held = (sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) for tree in (params, opt_state))
        seconds = statistics.median(self.seconds)
        return Result(self.curve, float(loss), seconds, optax.tree.size(params), *held)


def peak_bytes(step: jax.stages.Compiled) -> int:
    """All that the compiler plans for a step: arguments, temporaries, and results not donated."""
    memory = step.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def parser(
    description: str | None, precision: str | None, *, trains_all: bool = True
) -> argparse.ArgumentParser:
    """The flags that every example takes."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument(
        "--precision",
        type=mpjax.config.parse_policy,
        default=precision,
        help="compute/storage, such as bf16/f32 or f32/f16",
    )
    if trains_all:  # By default the policy's own state= and rounding= hold.
        flags.add_argument(
            "--state",
            choices=["bf16", "int8"],
            default="policy",
            help="store Adam's moments narrow",
        )
        flags.add_argument(
            "--rounding",
            choices=["compensated", "stochastic", "nearest"],
            default="policy",
            help="how updates reach 16-bit weights",
        )
    flags.add_argument("--quick", action="store_true", help="take only a few steps")
    return flags


def compare_with_f32(train: Callable[..., Result], args: argparse.Namespace, loss: str) -> None:
    """Train as the flags say, then in f32, and print the two side by side."""
    policy = mpjax.get_policy(args.precision)
    rich.print(policy.describe())
    with jax.enable_x64(jnp.float64 in (policy.compute_dtype, policy.param_dtype)):
        chosen = train(policy, state=args.state, rounding=args.rounding)
    f32 = train("f32/f32")

    table = Table("", *(Column(name, justify="right") for name in (str(policy), "f32", "ratio")))
    for name, form, read in [
        (loss, "{:.4f}", lambda run: run.loss),
        ("step time", "{:.2f} ms", lambda run: run.step_seconds * 1000),
        ("weights", "{:,} B", lambda run: run.weight_bytes),
        ("optimizer state", "{:,} B", lambda run: run.optimizer_bytes),
        ("bytes a parameter", "{:.1f}", lambda run: run.bytes_a_parameter),
    ]:
        ours, theirs = read(chosen), read(f32)
        table.add_row(name, form.format(ours), form.format(theirs), f"{ours / theirs:.3f}")
    rich.print(table)
