"""Takes a step or skips it, in the way that suits the compiler.

On an accelerator that is a select, which fuses into each leaf's update. XLA's CPU back end has no
kernels with several results and schedules breadth first, so there a select makes it copy the whole
state and hold every leaf's wide temporaries at once. For the CPU, the traced step is therefore cut
into one conditional for each large leaf, and each waits for the one before it. The TPU compiler
likewise unpacks every 8-bit moment at once, so there such a step's leaves wait behind barriers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Var, variables
from mpjax._jaxpr.replay import Values, bind, evaluate, read_values, replay
from mpjax._optimizer.pieces import Pieces, cut, is_large, open_calls
from mpjax._optimizer.state import Tree, structure_of

# The step is cut up and not rewritten, so its calls keep their own jaxprs.
_evaluate = functools.partial(evaluate, apply=bind)


def take_or_skip(
    step: Callable[[], tuple[Tree, Tree]], old: Tree, go: jax.Array, *, has_blocks: bool = False
) -> Tree:
    """`step()`, a pair of updates and a state like `old`; unless `go`, no updates and `old`."""
    return _stage(step, old, go, lambda new: _select(go, new, old), has_blocks)


def take_in_turn(
    step: Callable[[], tuple[Tree, Tree]], old: Tree, always: jax.Array, *, has_blocks: bool = False
) -> Tree:
    """`step()`, for the sake of the CPU's memory. `always` is True, unknown to the compiler."""
    return _stage(step, old, always, lambda new: new, has_blocks)


def _stage(
    step: Callable[[], Tree], old: Tree, go: jax.Array, finish: Callable, has_blocks: bool
) -> Tree:
    if not isinstance(go, jax.core.Tracer):
        return finish(step())
    closed, shapes = jax.make_jaxpr(step, return_shape=True)()
    graph, structure = open_calls(read(closed)), structure_of(shapes)
    known = graph.consts
    skipped = [None] * len(jax.tree.leaves(shapes[0])) + jax.tree.leaves(old)

    def whole() -> Tree:
        return finish(structure.unflatten(replay(graph, [], bind)))

    pieces = cut(graph.nodes)
    if not pieces.leaves or closed.effects:  # Effects must keep their order.
        return whole()

    def leaf_by_leaf(take: Callable) -> Callable[[], Tree]:
        return lambda: structure.unflatten(
            _in_turn(pieces, dict(known), graph.outputs, skipped, go, take)
        )

    meshes = {jax.typeof(value).sharding.mesh for value in (go, *known.values())}
    ways = {}
    if all(mesh.empty for mesh in meshes):  # On a mesh, a conditional's branches differ in type.
        ways["cpu"] = leaf_by_leaf(_conditional)
    if has_blocks and all(mesh.empty or mesh.are_all_axes_auto for mesh in meshes):
        ways["tpu"] = leaf_by_leaf(_between_barriers)
    return jax.lax.platform_dependent(default=whole, **ways) if ways else whole()


def _select(go: jax.Array, new: tuple[Tree, Tree], old: Tree) -> tuple[Tree, Tree]:
    return (
        jax.tree.map(lambda update: _choose(go, update, None), new[0]),
        jax.tree.map(lambda *pair: _choose(go, *pair), new[1], old),
    )


def _choose(go: jax.Array, taken: Any, skipped: Any) -> jax.Array:
    return jnp.where(go, taken, _no_update(jax.typeof(taken)) if skipped is None else skipped)


def _no_update(aval: Any) -> jax.Array:
    """A scalar that changes no bit of a weight: adding +0.0 would turn -0.0 into +0.0."""
    return jnp.full((), -0.0, aval.dtype)


def _in_turn(
    pieces: Pieces,
    values: Values,
    outputs: Sequence[Any],
    skipped: list[Any],
    go: jax.Array,
    take: Callable,
) -> list[Any]:
    # The first output that each variable is. Any other is selected, which is right but slower.
    first = {
        atom: index for index, atom in reversed(list(enumerate(outputs))) if isinstance(atom, Var)
    }
    wanted = {*first, *(var for node in pieces.after for var in variables(node.inputs))}
    decided: set[int] = set()
    _evaluate(pieces.before, values)
    turn = go
    for nodes in pieces.leaves:
        results = [var for node in nodes for var in node.outputs if var in wanted]
        others = [skipped[first[var]] if var in first else None for var in results]
        operands = (var for node in nodes for var in variables(node.inputs))
        inputs = {var: values[var] for var in operands if var in values}
        turn, chosen = take(turn, nodes, inputs, results, others)
        values.update(zip(results, chosen, strict=True))
        decided.update(first[var] for var in results if var in first and is_large(var))
    _evaluate(pieces.after, values)
    return [
        value if index in decided else _choose(go, value, skipped[index])
        for index, value in enumerate(read_values(values, outputs))
    ]


def _conditional(
    go: jax.Array, nodes: list[Any], inputs: Values, results: list[Any], skipped: list[Any]
) -> tuple[jax.Array, list[Any]]:
    """Evaluates `nodes` if `go`. Also returns `go`, as a value that is ready only afterwards."""

    def skip() -> tuple[bool, list[Any]]:
        return False, [
            jnp.broadcast_to(_no_update(var.aval), var.aval.shape) if old is None else old
            for var, old in zip(results, skipped, strict=True)
        ]

    return jax.lax.cond(
        go, lambda: (True, read_values(_evaluate(nodes, dict(inputs)), results)), skip
    )


def _between_barriers(
    go: jax.Array, nodes: list[Any], inputs: Values, results: list[Any], skipped: list[Any]
) -> tuple[jax.Array, list[Any]]:
    """As `_conditional`, with a select in place of the branch."""
    go, held = jax.lax.optimization_barrier((go, list(inputs.values())))
    taken = read_values(_evaluate(nodes, dict(zip(inputs, held, strict=True))), results)
    # An old value that is also an input is read after the barrier too, or it would be copied.
    behind = dict(zip(map(id, inputs.values()), held, strict=True))
    olds = [behind.get(id(old), old) for old in skipped]
    chosen = [_choose(go, new, old) for new, old in zip(taken, olds, strict=True)]
    return jax.lax.optimization_barrier((go, chosen))
