"""Takes a step or skips it, in the way that suits the compiler.

Mostly that is a select, which fuses into each leaf's update. XLA's CPU back end has no kernels with
several results and schedules breadth first, so where a step unscales or widens its arrays, it would
hold every leaf's wide temporaries at once. For the CPU, such a step is therefore cut into one
piece for each large leaf, and each waits for the one before it. Decoding narrow moments takes many
kernels, which only a conditional holds back. The TPU compiler likewise unpacks every 8-bit moment
at once, so there such a step's leaves wait behind barriers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Graph, Var, is_float, shape_of
from mpjax._jaxpr.replay import bind, evaluate, read_values, replay
from mpjax._ops.xla_workarounds import computed_once
from mpjax._optimizer.pieces import Pieces, cut, is_large, open_calls
from mpjax._optimizer.state import Tree, structure_of

# The step is cut up and not rewritten, so its calls keep their own jaxprs.
_evaluate = functools.partial(evaluate, apply=bind)

# Where a leaf's operands hold its program's inputs, and each result's old value.
_Wiring = tuple[tuple[int | None, ...], ...]


def take_or_skip(
    step: Callable[[], tuple[Tree, tuple[Tree, Tree]]],
    old: Tree,
    decide: Callable[[Tree], jax.Array],
    *,
    may_trace: bool,
    in_turn: bool,
    moment_kind: str | None = None,
) -> tuple[Tree, tuple[Tree, Tree]]:
    """`step()`: a verdict, and a pair of updates and a state like `old`.

    Unless `decide(verdict)`, the pair is replaced by no updates and `old`. `in_turn` cuts the
    step for a CPU, and an int8 `moment_kind` for a TPU too.
    """
    if not may_trace:
        verdict, new = step()
        chosen = _select(decide(verdict), jax.tree.leaves(new), _skipped(new, old))
        return verdict, structure_of(new).unflatten(chosen)
    closed, shapes = jax.make_jaxpr(step, return_shape=True)()
    graph = open_calls(read(closed)) if in_turn else read(closed, is_shallow=True)
    count = len(jax.tree.leaves(shapes[0]))
    # Effects must keep their order, so with any, all of the step runs first.
    first = graph if closed.effects else graph.replace(outputs=graph.outputs[:count]).pruned()
    known = _evaluate(first.nodes, dict(graph.consts))
    verdict = structure_of(shapes[0]).unflatten(read_values(known, graph.outputs[:count]))
    rest = graph.replace(
        nodes=tuple(node for node in graph.nodes if node not in first.positions),
        outputs=graph.outputs[count:],
        consts=known,
    ).pruned()
    skipped, go = _skipped(shapes[1], old), decide(verdict)
    chosen = _stage(rest, skipped, go, moment_kind) if in_turn else _select_early(rest, skipped, go)
    return verdict, structure_of(shapes[1]).unflatten(chosen)


def _skipped(new: tuple[Tree, Tree], old: Tree) -> list[Any]:
    """For each leaf of the updates and the state, its value after a skip. An update's is None."""
    return [None] * len(jax.tree.leaves(new[0])) + jax.tree.leaves(old)


def _select_early(graph: Graph, skipped: list[Any], go: jax.Array) -> list[Any]:
    """Lets the updates read the chosen moments, so that a CPU overwrites the old ones in place."""
    pairs = list(zip(graph.outputs, skipped, strict=True))
    olds = {var: old for var, old in pairs if isinstance(var, Var) and old is not None}
    values, chosen = dict(graph.consts), {}
    for node in graph.nodes:
        _evaluate([node], values)
        for var in filter(olds.__contains__, node.outputs):
            values[var] = chosen[var, id(olds[var])] = _choose(go, values[var], olds[var])
    return [
        chosen[atom, id(old)]
        if isinstance(atom, Var) and (atom, id(old)) in chosen
        else _choose(go, read_values(values, [atom])[0], old)
        for atom, old in pairs
    ]


def _stage(graph: Graph, skipped: list[Any], go: jax.Array, moment_kind: str | None) -> list[Any]:
    pieces, known = cut(graph), graph.consts
    if not pieces.leaves:
        return _select(go, replay(graph, [], bind), skipped)

    def whole() -> list[Any]:
        values, run = _evaluate(pieces.before, dict(known)), _once_a_program(_run)
        for program, inputs, results in pieces.leaves:
            values.update(zip(results, run(program)(read_values(values, inputs)), strict=True))
        _evaluate(pieces.after, values)
        return _select(go, read_values(values, graph.outputs), skipped)

    meshes = {jax.typeof(value).sharding.mesh for value in (go, *known.values())}
    ways = {}
    if all(mesh.empty for mesh in meshes):  # On a mesh, a conditional's branches differ in type.
        take = _conditional if moment_kind else _staggered
        ways["cpu"] = lambda: _in_turn(graph, pieces, skipped, go, take)
    if moment_kind == "int8" and all(mesh.empty or mesh.are_all_axes_auto for mesh in meshes):
        ways["tpu"] = lambda: _in_turn(graph, pieces, skipped, go, _between_barriers)
    return jax.lax.platform_dependent(default=whole, **ways) if ways else whole()


def _select(go: jax.Array, taken: Sequence[Any], skipped: Sequence[Any]) -> list[Any]:
    return [_choose(go, *pair) for pair in zip(taken, skipped, strict=True)]


def _choose(go: jax.Array, taken: Any, skipped: Any) -> jax.Array:
    if taken is skipped:
        return taken
    return _unless_skipped(go, taken) if skipped is None else jnp.where(go, taken, skipped)


@jax.jit
def _unless_skipped(go: jax.Array, update: jax.Array) -> jax.Array:
    return jnp.where(go, update, _no_update(jax.typeof(update)))


def _no_update(aval: Any) -> jax.Array:
    """A scalar that changes no bit of a weight: adding +0.0 would turn -0.0 into +0.0."""
    return jnp.full((), -0.0, aval.dtype)


def _wired(operands: list[Any], wiring: _Wiring) -> list[list[Any]]:
    return [[None if place is None else operands[place] for place in part] for part in wiring]


def _run(program: Graph, inputs: list[Any]) -> list[Any]:
    return replay(program, inputs, bind)


def _once_a_program(fn: Callable, **options: Any) -> Callable[[Graph], Callable]:
    """Leaves that share a program then share its trace, and its lowering."""
    return functools.cache(lambda program: jax.jit(functools.partial(fn, program), **options))


def _in_turn(
    graph: Graph, pieces: Pieces, skipped: list[Any], go: jax.Array, take: Callable
) -> list[Any]:
    outputs, values = graph.outputs, _evaluate(pieces.before, dict(graph.consts))
    # The first output that each variable is. Any other is selected, which is right but slower.
    first = {
        atom: index for index, atom in reversed(list(enumerate(outputs))) if isinstance(atom, Var)
    }
    decided: set[int] = set()
    turn, shared = go, _once_a_program(take, static_argnums=2)
    for program, inputs, results in pieces.leaves:
        olds = [skipped[first[var]] if var in first else None for var in results]
        parts = read_values(values, inputs), olds
        # An old value that is also an input goes in once, or it would be copied.
        operands = {id(x): x for part in parts for x in part if x is not None}
        places = {key: place for place, key in enumerate(operands)}
        wiring = tuple(tuple(places.get(id(x)) for x in part) for part in parts)
        turn, chosen = shared(program)(turn, list(operands.values()), wiring)
        values.update(zip(results, chosen, strict=True))
        decided.update(first[var] for var in results if var in first and is_large(var))
    _evaluate(pieces.after, values)
    return [
        value if index in decided else _choose(go, value, skipped[index])
        for index, value in enumerate(read_values(values, outputs))
    ]


def _conditional(
    program: Graph, go: jax.Array, operands: list[Any], wiring: _Wiring
) -> tuple[jax.Array, list[Any]]:
    """Runs `program` if `go`. Also returns `go`, as a value that is ready only afterwards."""
    inputs, olds = _wired(operands, wiring)

    def skip() -> tuple[bool, list[Any]]:
        return False, [
            jnp.broadcast_to(_no_update(var.aval), shape_of(var)) if old is None else old
            for var, old in zip(program.outputs, olds, strict=True)
        ]

    return jax.lax.cond(go, lambda: (True, _run(program, inputs)), skip)


def _staggered(
    program: Graph, go: jax.Array, operands: list[Any], wiring: _Wiring
) -> tuple[jax.Array, list[Any]]:
    """As `_conditional`, with selects. The `go` that it returns is ready one kernel later.

    A conditional holds its operands to its end and writes out its results. Here the wide weight
    takes its gradient's memory, and the update is never written.
    """
    inputs, olds = _wired(operands, wiring)
    values = {
        var: jnp.where(go, x, 0) if is_large(var) and is_float(var) else x  # It waits its turn.
        for var, x in zip(program.inputs, inputs, strict=True)
    }
    return computed_once(go), _select_early(program.replace(inputs=(), consts=values), olds, go)


def _between_barriers(
    program: Graph, go: jax.Array, operands: list[Any], wiring: _Wiring
) -> tuple[jax.Array, list[Any]]:
    """As `_conditional`, with a select in place of the branch."""
    go, held = jax.lax.optimization_barrier((go, operands))
    inputs, olds = _wired(held, wiring)
    return jax.lax.optimization_barrier((go, _select(go, _run(program, inputs), olds)))
