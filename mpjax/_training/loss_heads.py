"""Putting a head that the loss multiplies by itself under the policy of the model that feeds it.

Such a loss takes the model's features and the head's weight apart, often to chunk the logits by
hand. Only that matmul changes, and the rules that judge a model's own head judge it.
"""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from mpjax._autocast.context import Context
from mpjax._autocast.normalize import normalize
from mpjax._autocast.passes import run_passes
from mpjax._autocast.precision import custom_rules
from mpjax._autocast.precision.assignment import assign_precision, matmul_roles
from mpjax._autocast.precision.facts import RETURNED, Origin
from mpjax._autocast.rewrites.heads.tails import reopened
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node, Var, is_float, map_bodies, map_nodes, shape_of, size
from mpjax._jaxpr.record import Reason, Role
from mpjax._ops import thresholds
from mpjax._policy import PrecisionPolicy

Policies = frozenset[PrecisionPolicy]


class _Product(NamedTuple):
    """A matmul of the loss's own, between a model's result and something that no model made.

    Attributes:
        weight: The position of that other operand.
        policy: The model's.
        is_exponentiated: Whether its result is used as logits are.
    """

    node: Node
    weight: int
    policy: PrecisionPolicy
    is_exponentiated: bool


def may_have_own_head(step: Graph) -> bool:
    """Whether `with_own_heads` may change the loss of which `step` is the gradient."""
    own = (node for node, _ in step.walk() if _is_own_matmul(node))
    gradients = {size(node.result) for node in own if node.record.is_gradient}
    return any(
        each.is_exponentiated or size(each.node.inputs[each.weight]) in gradients
        for each in _products(step)
    )


def with_own_heads(loss: Graph, is_parameter: Callable[[Any], bool]) -> Graph:
    """`loss`, which is yet to be differentiated, with its own heads under their models' policies.

    A head's weight is made from an array that `is_parameter`. A frozen one cannot be told from
    data, so it counts only if it has many classes and gives logits.
    """
    products, arrays = _products(loss), list(loss.consts)
    if not products:
        return loss
    bits = {var: 1 << position for position, var in enumerate(arrays)}
    opened = loss.replace(inputs=(*arrays, *loss.inputs), consts={})
    seeds = [bits.get(var, 0) for var in opened.inputs]
    sources = flow.forward(opened, seeds, 0, lambda node, found: found.union(node.inputs))

    def weights_of(product: _Product) -> set[Var]:
        own, other = (sources[product.node.inputs[i]] for i in (product.weight, 1 - product.weight))
        # A tied embedding feeds both operands, and so may the batch's tokens.
        found = {v for v in arrays if bits[v] & own and (is_float(v) or not bits[v] & other)}
        longest = max((n for v in found for n in shape_of(v) if isinstance(n, int)), default=0)
        is_frozen_head = product.is_exponentiated and longest >= thresholds.CHUNKED_CLASSES
        is_trained = any(is_parameter(loss.consts[var]) for var in found)
        return found if is_trained or is_frozen_head else set()

    for policy in dict.fromkeys(each.policy for each in products):
        heads = {x.node.result: weights_of(x) for x in products if x.policy == policy}
        weights: set[Var] = functools.reduce(operator.or_, heads.values())
        origins = tuple(Origin.PARAMETER if v in weights else Origin.INPUT for v in opened.inputs)
        demands = (RETURNED,) * len(loss.outputs)
        context = Context(policy, origins, demands, run_passes, knows_parameters=True)
        opened = _narrowed(opened, {var for var in heads if heads[var]}, context)
    return opened.replace(inputs=loss.inputs, consts={**loss.consts, **opened.consts})


def _is_own_matmul(node: Node) -> bool:
    return node.name in kinds.MATMULS and not node.record.written_under


def _products(graph: Graph) -> list[_Product]:
    own = [n for n, _ in graph.walk() if _is_own_matmul(n) and not n.record.is_backward]
    if not own:
        return []

    def models_before(node: Node, found: flow.Facts[Policies]) -> Policies:
        policy = node.record.written_under if node.name in kinds.MATMULS else None
        return frozenset([policy]) if policy else found.union(filter(is_float, node.inputs))

    def exponential_after(node: Node, found: flow.Facts[bool]) -> bool:
        if node.name in kinds.MATMULS:
            return False
        return node.name in (*kinds.EXPONENTIALS, "logistic") or found.union(node.outputs)

    none: Policies = frozenset()
    models = flow.forward(graph, [none] * len(graph.inputs), none, models_before)
    is_logits = flow.backward(graph, [False] * len(graph.outputs), False, exponential_after)
    return [
        _Product(node, weight, policy, is_logits[node.result])
        for node in own
        for weight in (0, 1)
        if not models[node.inputs[weight]] and len(models[node.inputs[1 - weight]]) == 1
        for policy in models[node.inputs[1 - weight]]
        if policy.compute_dtype.itemsize < 4 and not policy.is_off
    ]


def _narrowed(loss: Graph, candidates: Collection[Var], context: Context) -> Graph:
    """Gives their precision to the matmuls with these results that have a head's role."""
    if not candidates:
        return loss
    graph = normalize(loss.splice(_unclaimed), context)
    roles = matmul_roles(graph, context).items()
    heads = {n.result for n, (role, _) in roles if role is Role.HEAD and n.result in candidates}
    if not heads:
        return loss
    originals = {node.outputs: node for node, _ in graph.walk()}

    def marked(node: Node) -> Node:
        if not (node.name in kinds.MATMULS or custom_rules.may_multiply(node)):
            return node
        if _holds(node, heads):
            return node.noting(written_under=context.policy)
        return node.noting(wide_reason=Reason.OUTSIDE)

    def restored(node: Node, around: Graph) -> list[Node] | None:
        is_marked = node.record.wide_reason is Reason.OUTSIDE
        return [originals[node.outputs]] if is_marked else reopened(node, around)

    graph = graph.replace(nodes=tuple(map_nodes(node, marked) for node in graph.nodes))
    return _as_rewritten(assign_precision(graph, context).splice(restored), heads)


def _unclaimed(node: Node, _: Graph) -> list[Node] | None:
    """A weight that a model's method only moves or casts on its way out is still a weight."""
    is_copy = kinds.is_copy(node) or node.name in kinds.CASTS
    return [node.noting(written_under=None)] if is_copy and node.record.written_under else None


def _holds(node: Node, heads: Collection[Var]) -> bool:
    inner = (each for body in node.bodies for each, _ in body.walk())
    return any(var in heads for each in (node, *inner) for var in each.outputs)


def _as_rewritten(graph: Graph, heads: Collection[Var]) -> Graph:
    """Parts each body around a head from the jaxpr that it was read from, which would be run."""
    change = functools.partial(_as_rewritten, heads=heads)
    nodes = (map_bodies(node, change) if _holds(node, heads) else node for node in graph.nodes)
    return graph.replace(nodes=tuple(nodes), origin=None)
