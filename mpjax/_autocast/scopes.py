"""Marks that a trace leaves on its equations, as entries of JAX's name stack."""

from contextlib import AbstractContextManager

import jax
from jax.extend import core

from mpjax._policy import PrecisionPolicy, get_policy

POLICY = "mpjax.policy="
MODULE = "mpjax.module="
WIDE = "mpjax.wide="
FINISHED = "mpjax.autocast"


def policy_scope(policy: PrecisionPolicy) -> AbstractContextManager:
    """Puts all that is traced inside under `policy`. The innermost scope wins."""
    return jax.named_scope(f"{POLICY}{policy}")


def module_scope(path: str) -> AbstractContextManager:
    """Names the module that is running, for reports."""
    return jax.named_scope(MODULE + path)


def wide_scope(reason: str) -> AbstractContextManager:
    """Says why a product stays wide, for reports."""
    return jax.named_scope(WIDE + reason)


def finished_scope() -> AbstractContextManager:
    """Marks the output of an autocast, which an autocast around it leaves alone."""
    return jax.named_scope(FINISHED)


def read_mark(eqn: core.JaxprEqn, prefix: str) -> str | None:
    """What follows `prefix` in the innermost such mark. Marks on enclosing equations are apart."""
    for entry in reversed(eqn.source_info.name_stack.stack):
        if entry.name.startswith(prefix):
            return entry.name.removeprefix(prefix)
    return None


def marked_policy(eqn: core.JaxprEqn) -> PrecisionPolicy | None:
    name = read_mark(eqn, POLICY)
    return None if name is None else get_policy(name)


def is_finished(eqn: core.JaxprEqn) -> bool:
    return read_mark(eqn, FINISHED) is not None
