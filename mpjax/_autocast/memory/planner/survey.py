"""What a plan rests on: what the policy asks, and what each step's derivative reads."""

import functools
import math
from typing import Any, NamedTuple

from mpjax._autocast.context import Context, saved_dtype
from mpjax._autocast.memory.amax import find_frozen, may_be_cut
from mpjax._autocast.precision.demands import written_demands
from mpjax._autocast.precision.facts import Demand
from mpjax._autocast.precision.origins import find_activations
from mpjax._autocast.precision.patterns import Pattern
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    dtype_of,
    is_narrow,
    shape_of,
    size,
    variables,
)
from mpjax._jaxpr.matching import source
from mpjax._jaxpr.retype import widening_steps
from mpjax._ops import thresholds
from mpjax._ops.copies import F16
from mpjax._ops.matmul import RESULT
from mpjax._ops.recomputed import FromResult, find_differentiated
from mpjax._policy import PrecisionPolicy

RANDOM = kinds.names(
    "random_bits threefry2x32 rng_bit_generator rng_uniform random_gamma random_poisson"
)
PASSING = kinds.PLACEMENTS - {"name"} | kinds.names("with_gradient_of kept_narrow")
COPYING = kinds.MOVES | kinds.CASTS | kinds.BROADCASTS | PASSING
HEAD, LARGE_HEAD = 1, 2
Demands = flow.Facts[Demand]


class Saving(NamedTuple):
    """What a policy asks of the planner.

    Attributes:
        dtype: That of narrow copies, if it allows any.
        by_storage: Whether only the storage dtype is that narrow.
        is_wide: Whether the forward pass rounds nothing.
        is_lean: Whether it spends traffic to save memory, and so recomputes a matmul's operand.
    """

    dtype: Any
    by_storage: bool
    is_wide: bool
    is_int8: bool
    is_lean: bool


def saving_at(node: Node, context: Context) -> Saving | None:
    """Returns what the policy of `node` asks, or None if JAX is to save what it likes."""
    return _saving(context.policy_at(node), context.policy)


@functools.lru_cache(maxsize=256)
def _saving(policy: PrecisionPolicy, of_model: PrecisionPolicy) -> Saving | None:
    dtype, is_int8 = saved_dtype(policy), policy.options.get("saved") == "int8"
    by_storage = dtype.itemsize < policy.compute_dtype.itemsize
    is_lean = by_storage or is_int8 or "budget" in of_model.options
    narrow = dtype if by_storage or dtype.itemsize < 4 else None
    is_wide = policy.compute_dtype.itemsize >= 4
    return Saving(narrow, by_storage, is_wide, is_int8, is_lean) if is_lean or not is_wide else None


def elements(atom: Atom) -> int:
    """Returns the size of `atom`, with a guess for a symbolic axis."""
    return math.prod(n if isinstance(n, int) else 1024 for n in shape_of(atom))


def is_large(atom: Atom) -> bool:
    return size(atom) >= thresholds.RECOMPUTED_ELEMENTS


def has_authors_rule(node: Node) -> bool:
    return has_rule(node) and not kinds.jax_rule(node)


class Survey:
    """The facts of a whole program."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self.is_differentiated = find_differentiated(graph, [True] * len(graph.inputs), True)
        self._is_frozen = find_frozen(graph)
        self._of_batch = find_activations(graph, context.origins, context.knows_parameters)
        self._is_computed = flow.forward(graph, [False] * len(graph.inputs), False, self._computes)
        self._demands_within: dict[Graph, Demands] = {}

    @functools.cached_property
    def demands(self) -> Demands:
        return written_demands(self._graph, self._context.demands, self.bears_rounding)

    def demands_within(self, body: Graph) -> Demands:
        """What comes after a checkpoint reads the forward pass's values, and asks nothing of it."""
        if body not in self._demands_within:
            nothing = [Demand.NONE] * len(body.outputs)
            self._demands_within[body] = written_demands(body, nothing, self.bears_rounding)
        return self._demands_within[body]

    def saving(self, node: Node) -> Saving | None:
        return saving_at(node, self._context)

    def is_activation(self, atom: Atom) -> bool:
        """Whether a plan covers it. In a plain function, so is all that its arguments compute."""
        return self._of_batch[atom] or self._is_computed[atom]

    def is_free(self, atom: Atom) -> bool:
        """Whether it costs nothing to read. A plain function's argument may be no weight."""
        may_be_data = not self._context.knows_parameters and self.is_differentiated[atom]
        return not (self.is_activation(atom) or may_be_data)

    def _computes(self, node: Node, is_computed: flow.Facts[bool]) -> bool:
        is_new = not self._context.knows_parameters and node.name not in COPYING
        is_new = is_new and self.is_differentiated.union(node.outputs)
        return is_new or node.name in RANDOM or is_computed.union(node.inputs)

    def bears_rounding(self, node: Node) -> bool:
        """Whether `node` is a matmul or an attention whose operands the policy lets be rounded."""
        saving, decision = self.saving(node), node.record.decision
        if node.name not in (*kinds.MATMULS, "attention") or not saving:
            return False
        is_allowed = saving.dtype is not None or saving.is_int8
        if not saving.is_wide or node.name == "attention":
            return is_allowed and node.name in ("matmul", "attention")
        return is_allowed and decision is not None and decision.could_go_narrow

    def weight_of(self, node: Node) -> Atom | None:
        decision = node.record.decision if node.name in kinds.MATMULS else None
        weight = (
            None if decision is None or decision.weight is None else node.inputs[decision.weight]
        )
        return None if weight is None or self._of_batch[weight] else weight

    def is_left_alone(self, matmul: Node) -> bool:
        """Whether later passes must find it: a head to chunk, or a frozen matrix to decode."""
        return may_be_cut(matmul) or self._is_frozen.union(matmul.inputs)

    def reads(self, node: Node) -> list[Var]:
        """Returns the operands that the derivative of `node` reads."""
        inputs, moves = node.inputs, self.is_differentiated
        if node.name in kinds.LINEAR or node.name in PASSING or not moves.union(node.outputs):
            return []
        if node.name == "mul" or node.name in kinds.MATMULS:
            has_gradient = [moves[x] and not self._is_frozen[x] for x in inputs[:2]]
            return variables(inputs[i] for i in (0, 1) if has_gradient[1 - i])
        if node.name == "div" and not moves[inputs[1]]:
            return variables(inputs[1:])
        return variables(inputs[:1] if node.name in ("select_n", "name") else inputs)

    def follows_from_result(self, graph: Graph, node: Node | None) -> bool:
        """Whether the derivative of `node` may be taken from a copy of its result."""
        if node is None or not isinstance(node.op, FromResult):
            return False
        return self.allows_copy(graph, node, self.demands)

    def allows_copy(self, graph: Graph, node: Node, demands: Demands) -> bool:
        """Whether 16 bits serve the derivative of this pattern."""
        op: Pattern = node.op
        return not is_narrow(node.result) and op.can_save_narrow(graph, node, demands[node.result])

    @functools.cached_property
    def follows_head(self) -> flow.Facts[int]:
        """Which values are made from a `HEAD`'s logits, which may never exist whole."""

        def step(node: Node, follows: flow.Facts[int]) -> int:
            if node.name in kinds.MATMULS:
                return HEAD * node.record.is_head | LARGE_HEAD * may_be_cut(node)
            return follows.union(node.inputs)

        return flow.forward(self._graph, [0] * len(self._graph.inputs), 0, step)


def dtype_that_holds(graph: Graph, atom: Atom) -> Any:
    """Returns the 16-bit dtype of which a copy of `atom` is exact, if there is one."""
    atom = source(graph, atom, kinds.MOVES | kinds.PLACEMENTS)
    if steps := widening_steps(graph, atom):
        return dtype_of(steps[0].inputs[0])
    matmul = graph.producer(atom, "matmul")
    if matmul and matmul.op.spec.rounded[RESULT]:
        return F16
    return dtype_of(atom) if is_narrow(atom) else None
