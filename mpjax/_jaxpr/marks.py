"""Marks that a trace leaves on its equations, as entries of JAX's name stack.

They pass through every transformation, so a report reads them off the finished program.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import jax

from mpjax._jaxpr.graph import Node

POLICY = "mpjax.policy="  # A rule's policy for all that is traced inside.
MODULE = "mpjax.module="  # The path of the module that is running.
FROZEN = "mpjax.frozen"  # A layer of another model, whose weights the wrapped one closes over.
FINISHED = (
    "mpjax.autocast="  # The policy of an autocast's output, which one around it leaves alone.
)
WIDE = "mpjax.wide="  # Why a matmul is kept as it is.
NARROW = "mpjax.narrow="  # Why a matmul follows the policy.
HONOURED = "mpjax.honoured="  # What the author wrote to ask for f32, and got it.
OVERRIDDEN = "mpjax.overridden="  # The same, where it was taken for a default.
SCORES = "mpjax.scores"  # The matmul of an attention's queries and keys.
FUSED = "mpjax.fused="  # The back end of the fused attention that a report has opened up.
UNFUSED = "mpjax.unfused="  # Why that attention is not fused.
RECOMPUTED = "rematted_computation"  # JAX's own, on what a backward pass computes again.
UNREAD = "mpjax.unread"  # The code cannot be traced in 16 bits, so its casts to f32 went unseen.


def scope(mark: str, text: object = "") -> AbstractContextManager:
    """Marks all that is traced inside."""
    return jax.named_scope(f"{mark}{text}")


def marked(node: Node, mark: str, text: object = "") -> Node:
    stack = node.source.name_stack.extend(f"{mark}{text}")
    return node.replace(source=node.source.replace(name_stack=stack))


def is_backward(node: Node) -> bool:
    """Whether `node` is part of a backward pass, by the mark that JAX leaves."""
    return any(entry.name == "transpose" for entry in node.source.name_stack.stack)


def read(mark: str, node: Node, around: Iterable[Node] = ()) -> str | None:
    """The text of the innermost such mark on `node`, or on the nodes `around` it."""
    for each in reversed((*around, node)):
        for entry in reversed(each.source.name_stack.stack):
            if entry.name.startswith(mark):
                return entry.name.removeprefix(mark)
    return None
