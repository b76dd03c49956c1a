"""What the examples that run under several policies share."""

import argparse
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import rich
from rich.table import Column, Table

import mpjax


def count(text: str) -> int:
    """An argparse type for a number of steps or the like."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def x64_if_needed(precision: Any) -> AbstractContextManager:
    policy = mpjax.get_policy(precision)
    return jax.enable_x64(jnp.float64 in (policy.compute_dtype, policy.param_dtype))


def show(outcomes: Mapping[str, Any], columns: Mapping[str, Callable[[Any], str]]) -> None:
    """Print a row for each outcome."""
    figures = (Column(name, justify="right", overflow="fold", min_width=7) for name in columns)
    table = Table(Column(overflow="fold"), *figures)
    for name, outcome in outcomes.items():
        table.add_row(name, *(read(outcome) for read in columns.values()))
    rich.print(table)
