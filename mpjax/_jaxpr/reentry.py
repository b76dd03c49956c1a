"""Running a loop, branch or call around Python functions, which may close over traced values.

`replay` binds a primitive around new bodies, and those can read nothing but its operands.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._jaxpr import compat
from mpjax._jaxpr.graph import Node
from mpjax._jaxpr.inlining import is_plain_call
from mpjax._jaxpr.replay import in_shard_map

Run = Callable[..., list[Any]]  # Takes a body and its arguments.


def can_reenter(node: Node) -> bool:
    if node.name == "cond":  # Only its own primitive can choose by platform.
        return node.params.get("branches_platforms") is None
    return is_plain_call(node) or node.name in ("scan", "while", "remat2", "shard_map")


def reenter(node: Node, operands: Sequence[Any], run: Run) -> list[Any]:
    """The results of `node`, with `run` in place of its bodies."""
    params, bodies = node.params, [functools.partial(run, body) for body in node.bodies]
    match node.name:
        case "scan":
            start, count = compat.scan_layout(params, node.inputs)

            def step(carry: list[Any], layer: Any) -> tuple[list[Any], list[Any]]:
                results = bodies[0](*operands[:start], *carry, *layer[0])
                return results[:count], results[count:]

            options = {name: params[name] for name in ("length", "reverse", "unroll")}
            carry, layers = list(operands[start : start + count]), list(operands[start + count :])
            # `scan` takes a symbolic length only as the shape of an operand.
            is_symbolic = jax.export.is_symbolic_dim(options["length"])
            ruler = jnp.zeros((options.pop("length"), 0)) if is_symbolic else None
            carry, stacked = lax.scan(step, carry, (layers, ruler), **options)
            return [*carry, *stacked]
        case "while":
            middle = params["cond_nconsts"]
            start = middle + params["body_nconsts"]
            return lax.while_loop(
                lambda carry: bodies[0](*operands[:middle], *carry)[0],
                lambda carry: bodies[1](*operands[middle:start], *carry),
                list(operands[start:]),
            )
        case "cond":
            return lax.switch(operands[0], bodies, *operands[1:])
        case "remat2":
            return compat.bind_checkpoint(
                lambda: bodies[0](*operands),
                prevent_cse=any(jax.tree.leaves(params["prevent_cse"])),
                differentiated=params["differentiated"],
                policy=params["policy"],
            )
        case "shard_map":
            return in_shard_map(node, bodies[0], operands)
    return bodies[0](*operands)
