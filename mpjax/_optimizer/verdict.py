"""Runs the inner optimizer, and judges whether its step may be taken."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_float, shape_of, variables
from mpjax._jaxpr.inlining import extract, free_variables, inline, is_plain_call
from mpjax._jaxpr.matching import reached
from mpjax._jaxpr.replay import Values, as_function, bind, evaluate, read_values, replaying
from mpjax._optimizer import guard, moments
from mpjax._optimizer.pieces import SMALLEST_LARGE, is_large
from mpjax._optimizer.stand_ins import Sign, StandIn, is_elementwise, never_absorbed, stand_ins
from mpjax._optimizer.state import Tree, structure_of
from mpjax._policy.leaves import names_on


class Judged(NamedTuple):
    """The inner optimizer's step.

    Attributes:
        steps: The updates, each without its factor.
        factors: For each leaf of `steps`, the scalar that it was last multiplied by, or None. A
            compiler fuses that product with the addition to the weight and rounds once, so a skip
            that came between the two would change the last bit of a finite step.
        state: The new state.
        faults: Flags for the gradient, the updates and the moments, set where they are not finite.
    """

    steps: Tree
    factors: list[Any]
    state: Tree
    faults: list[jax.Array]


def judged_update(
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]],
    grads: Tree,
    state: Tree,
    weights: Tree,
    *,
    may_trace: bool,
    is_scaled: bool,
) -> Judged:
    """`update(grads, state, weights)`, all of which are wide.

    A loss scale must learn of every overflow, so with one, a gradient that is read must be finite.
    Without, `update` may absorb an inf or a NaN, as clipping and `zero_nans` do.
    """
    leaves = jax.tree.leaves(grads)
    if may_trace:
        closed, shapes = jax.make_jaxpr(update, return_shape=True)(grads, state, weights)
        graph = inline(read(closed), _opened)
        arguments = zip(graph.inputs, jax.tree.leaves((grads, state, weights)), strict=True)
        values = _InCalls(graph, dict(arguments))
        steps, new = structure_of(shapes).unflatten(read_values(values, graph.outputs))
        pairs = zip(graph.outputs, _olds(steps, state, weights), strict=True)
        judged = graph.replace(outputs=tuple(x for x, old in pairs if old is not None))
        decisive = graph.pruned().users if is_scaled else never_absorbed(judged)
        counts = [var in decisive for var in graph.inputs[: len(leaves)]]
        amax = guard.amax(list(itertools.compress(leaves, counts)))
        found = {}
        if not _is_tiny(leaves):
            found = stand_ins(graph, values, _first_stand_ins(graph, amax, counts, state))
        scalars = [
            found.get(x) if isinstance(x, Var) and shape_of(x) else None for x in graph.outputs
        ]
        unknown = tuple(
            x for x, each in zip(graph.outputs, scalars, strict=True) if not each and is_large(x)
        )
        again = _computed_again(graph.replace(outputs=unknown).pruned(), values)
        results = read_values(again, graph.outputs)
        split = [_split(graph, values, x) for x in graph.outputs[: len(jax.tree.leaves(steps))]]
    else:
        steps, new = update(grads, state, weights)
        counts, amax = [is_scaled], guard.amax(leaves if is_scaled else [])
        results = jax.tree.leaves((steps, new))
        scalars = [None] * len(results)
        split = [(step, None) for step in jax.tree.leaves(steps)]

    # What `MultiSteps` has summed cannot be taken out again when its square overflows.
    sums = [x for path, x in jax.tree.leaves_with_path(new) if "acc_grads" in names_on(path)]
    faults = {id(amax): ~jnp.isfinite(amax**2 if sums else amax)}
    if sums and not (is_scaled or all(counts)):
        faults[id(sums)] = ~jnp.isfinite(guard.amax(sums) ** 2)
    for result, old, scalar in zip(results, _olds(steps, state, weights), scalars, strict=True):
        if old is None or not guard.is_inexact(result):
            continue
        if scalar is None:
            faults[id(result)] = _spoils(result, old)
        elif id(scalar.value) not in faults:
            faults[id(scalar.value)] = ~jnp.isfinite(scalar.value)
    rests = structure_of(steps).unflatten(rest for rest, _ in split)
    return Judged(rests, [factor for _, factor in split], new, list(faults.values()))


def _is_tiny(leaves: list[Any]) -> bool:
    """Whether all of a step costs next to nothing to read, and so needs no stand-ins."""
    size = sum(map(jnp.size, leaves))
    return isinstance(size, int) and size < SMALLEST_LARGE


class _InCalls(dict[Var, Any]):
    """The values of a graph. Each chain of elementwise steps runs as one call, once it is read.

    Leaves that are treated alike share that call's trace and its lowering, so the traces around
    this one handle a few equations for each leaf and not a few dozen.
    """

    def __init__(self, graph: Graph, arguments: Values) -> None:
        super().__init__({**graph.consts, **arguments})
        self._graph = graph
        self._calls: dict[Hashable, Callable] = {}
        for node in graph.nodes:
            if node.has_effects or not (is_elementwise(node) and shape_of(node.result)):
                evaluate([node], self, bind)
            elif None in graph.users[node.result]:  # The updates then read the new moments.
                self.__missing__(node.result)

    def __missing__(self, var: Var) -> Any:
        def unknown(node: Node) -> list[Node | None]:
            return [graph.producer(x) for x in variables(node.inputs) if x not in self]

        graph = self._graph
        nodes = sorted(reached([graph.producer(var)], unknown), key=graph.positions.__getitem__)
        inputs = free_variables(nodes)
        places = {x: i for i, x in enumerate((*inputs, *(node.result for node in nodes)))}

        def operand(x: Atom) -> Hashable:
            return places[x] if isinstance(x, Var) else (x.aval, np.asarray(x.val).tobytes())

        key = tuple((n.op, n.context, *n.params.values(), *map(operand, n.inputs)) for n in nodes)
        if key not in self._calls:
            self._calls[key] = jax.jit(as_function(extract(nodes, inputs, [var]), bind))
        (self[var],) = self._calls[key](*read_values(self, inputs))
        return self[var]


def _opened(node: Node) -> Graph | None:
    """The body of a call, or the branch that is always taken, as that of `MultiSteps` is."""
    if node.name == "cond" and not isinstance(index := node.inputs[0], Var):
        branch = node.bodies[int(index.val)]
        return branch.replace(inputs=(Var(index.aval), *branch.inputs))
    return node.bodies[0] if is_plain_call(node) else None


def _first_stand_ins(
    graph: Graph, amax: jax.Array, counts: list[bool], state: Tree
) -> dict[Var, StandIn]:
    """`amax` is that of the gradients that it counts. Weights and moments passed earlier checks."""
    one, inputs = jnp.ones(()), iter(graph.inputs)
    counted = itertools.compress([next(inputs) for _ in counts], counts)
    first = dict.fromkeys(counted, StandIn(amax, Sign.ANY))
    for is_unsigned in moments.are_unsigned(state):
        first[next(inputs)] = StandIn(one, Sign.NOT_NEGATIVE if is_unsigned else Sign.ANY)
    first.update(dict.fromkeys(inputs, StandIn(one, Sign.ANY)))
    return {var: each for var, each in first.items() if is_float(var)}


def _computed_again(graph: Graph, values: Values) -> Values:
    """`values`, with the large elementwise results of `graph` made a second time, for the check.

    A compiler would keep one result in memory from the check to the update. It cannot tell that
    these are the same, since their scalars come through a barrier.
    """
    again: Any = collections.ChainMap({}, values)
    for node in graph.nodes:
        if is_elementwise(node) and is_large(node.result):
            operands = read_values(again, node.inputs)
            hidden = [x if jnp.ndim(x) else jax.lax.optimization_barrier(x) for x in operands]
            with replaying(node):
                (again[node.result],) = bind(node, hidden)
    return again


def _olds(steps: Tree, state: Tree, weights: Tree) -> Iterator[Any]:
    """What each update is added to and each moment replaces, and None for the rest of the state.

    That may hold an inf on purpose, as a line search's does.
    """
    yield from structure_of(steps).flatten_up_to(weights)
    shapes = set(map(jnp.shape, jax.tree.leaves(weights))) - {()}
    for path, leaf in jax.tree.leaves_with_path(state):
        is_named = not moments.MOMENT_NAMES.isdisjoint(names_on(path))
        yield leaf if is_named or jnp.shape(leaf) in shapes else None


@jax.jit
def _spoils(result: jax.Array, old: jax.Array) -> jax.Array:
    """An infinite weight, such as a forbidden transition's, is no fault of this step."""
    return (~jnp.isfinite(result) & ~jnp.isinf(old)).any()


def _split(graph: Graph, values: Values, update: Atom) -> tuple[Any, Any]:
    """An update as an array and the scalar that multiplies it, if it ends in such a product."""
    if node := graph.producer(update, "mul"):
        factor, rest = sorted(node.inputs, key=lambda atom: len(shape_of(atom)))
        if not shape_of(factor) and rest.aval == update.aval:
            array, scalar = read_values(values, [rest, factor])
            if not isinstance(factor, Var) and abs(scalar) == 1:  # The compiler looks past a sign.
                array, inner = _split(graph, values, rest)
                scalar = scalar if inner is None else scalar * inner
            return array, jnp.asarray(scalar, dtype_of(update))
    return read_values(values, [update])[0], None


def with_factors(steps: Tree, factors: list[Any], taken: jax.Array, positive: jax.Array) -> Tree:
    """The whole updates, given `steps` that are -0.0 unless `taken`.

    `positive` is a scalar unknown to the compiler, which would merge the two choices of a constant.
    """
    return structure_of(steps).unflatten(
        step if factor is None else jnp.where(taken, factor, positive.astype(factor.dtype)) * step
        for step, factor in zip(jax.tree.leaves(steps), factors, strict=True)
    )
