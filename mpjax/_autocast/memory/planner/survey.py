"""What each step's derivative reads, and the copies in which each value may be saved."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mpjax._autocast.context import Context, saved_dtype
from mpjax._autocast.memory.amax import find_frozen, may_be_cut
from mpjax._autocast.precision.demands import written_demands
from mpjax._autocast.precision.facts import Demand, may_be_rounded
from mpjax._autocast.precision.origins import find_activations
from mpjax._autocast.precision.patterns import Norm, Pattern, Softmax
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    dtype_of,
    is_float,
    is_inexact,
    is_narrow,
    shape_of,
    size,
    variables,
)
from mpjax._jaxpr.matching import reached, source
from mpjax._jaxpr.retype import retypable, widening_steps
from mpjax._ops import thresholds
from mpjax._ops.copies import BITS, F16, INT8, Copy
from mpjax._ops.matmul import RESULT
from mpjax._ops.recomputed import FromResult, find_differentiated
from mpjax._policy import PrecisionPolicy

RANDOM = kinds.names(
    "random_bits threefry2x32 rng_bit_generator rng_uniform random_gamma random_poisson"
)
PASSING = kinds.PLACEMENTS - {"name"} | kinds.names("with_gradient_of kept_narrow")
COPYING = kinds.MOVES | kinds.CASTS | kinds.BROADCASTS | PASSING
_SHORTEST_ROW = 16  # The scales of a shorter one take a good part of what its codes save.
HEAD, LARGE_HEAD = 1, 2
Demands = flow.Facts[Demand]


class Saving(NamedTuple):
    """What a policy asks of the planner.

    Attributes:
        dtype: That of narrow copies, if it allows any.
        by_storage: Whether only the storage dtype is that narrow.
        is_lean: Whether it spends traffic to save memory, and so recomputes a matmul's operand.
    """

    dtype: Any
    by_storage: bool
    is_int8: bool
    is_lean: bool


class Offer(NamedTuple):
    """A way to save a value: as `copy`, or else as it is.

    Attributes:
        is_exact: Whether it loses nothing.
        is_rounded: Whether the value is worth only 16 bits' digits, whatever its dtype.
    """

    copy: Copy | None
    is_exact: bool = True
    is_rounded: bool = False


def saving_at(node: Node, context: Context) -> Saving | None:
    """Returns what the policy of `node` asks, or None if JAX is to save what it likes."""
    return _saving(context.policy_at(node), context.policy)


@functools.lru_cache(maxsize=256)
def _saving(policy: PrecisionPolicy, of_model: PrecisionPolicy) -> Saving | None:
    dtype, is_int8 = saved_dtype(policy), policy.options.get("saved") == "int8"
    by_storage = dtype.itemsize < policy.compute_dtype.itemsize
    is_lean = by_storage or is_int8 or "budget" in of_model.options
    narrow = dtype if by_storage or dtype.itemsize < 4 else None
    return Saving(narrow, by_storage, is_int8, is_lean) if is_lean or narrow is not None else None


def elements(atom: Atom) -> int:
    """Returns the size of `atom`, with a guess for a symbolic axis."""
    return math.prod(n if isinstance(n, int) else 1024 for n in shape_of(atom))


def is_large(atom: Atom) -> bool:
    return size(atom) >= thresholds.RECOMPUTED_ELEMENTS


class Survey:
    """The facts of a whole program that a plan rests on."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self.is_differentiated = find_differentiated(graph, [True] * len(graph.inputs), True)
        self._is_frozen = find_frozen(graph)
        self._of_batch = find_activations(graph, context.origins, context.knows_parameters)
        self._is_computed = flow.forward(graph, [False] * len(graph.inputs), False, self._computes)
        self.demands_within = functools.cache(self._find_demands_within)

    @functools.cached_property
    def demands(self) -> Demands:
        return written_demands(self._graph, self._context.demands, self.bears_rounding)

    def _find_demands_within(self, body: Graph) -> Demands:
        """What comes after a checkpoint reads the forward pass's values, and asks nothing of it."""
        return written_demands(body, [Demand.NONE] * len(body.outputs), self.bears_rounding)

    def saving(self, node: Node) -> Saving | None:
        return saving_at(node, self._context)

    def is_activation(self, atom: Atom) -> bool:
        """Whether a plan covers it. In a plain function, so is all that its arguments compute."""
        return self._of_batch[atom] or self._is_computed[atom]

    def is_free(self, atom: Atom) -> bool:
        """Whether it costs nothing to read. A plain function's argument may be no weight."""
        may_be_data = not self._context.knows_parameters and self.is_differentiated[atom]
        return not (self.is_activation(atom) or (may_be_data and is_large(atom)))

    def _computes(self, node: Node, is_computed: flow.Facts[bool]) -> bool:
        is_new = not self._context.knows_parameters and node.name not in COPYING
        is_new = is_new and self.is_differentiated.union(node.outputs)
        return is_new or node.name in RANDOM or is_computed.union(node.inputs)

    def bears_rounding(self, node: Node) -> bool:
        """Whether `node` is a matmul or an attention whose operands the policy lets be rounded."""
        saving, decision = self.saving(node), node.record.decision
        if node.name not in (*kinds.MATMULS, "attention") or not saving:
            return False
        is_narrow_policy = self._context.policy_at(node).compute_dtype.itemsize < 4
        is_allowed = saving.dtype is not None or saving.is_int8
        if is_narrow_policy or node.name == "attention":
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
        is_kind = node is not None and isinstance(node.op, FromResult)
        return is_kind and self._allows_copy(graph, node, self.demands)  # type: ignore[arg-type]

    def _allows_copy(self, graph: Graph, node: Node, demands: Demands) -> bool:
        op = node.op
        is_pattern = isinstance(op, Pattern) and not is_narrow(node.result)
        return is_pattern and op.can_save_narrow(graph, node, demands[node.result])

    def offers(
        self,
        graph: Graph,
        var: Var,
        for_checkpoint: bool,
        demands: Demands,
        is_transient: bool = False,
    ) -> list[Offer]:
        """Returns the ways to save `var`, the smallest first. Its readers have yet to bear them.

        It may be saved `for_checkpoint`, or be `is_transient`, which is to be made by one.
        """
        if dtype_of(var) == np.bool_ and is_large(var) and "budget" in self._context.policy.options:
            shape = shape_of(var)
            is_plain = not (is_transient or var.aval.sharding.mesh.explicit_axes)  # type: ignore
            can_pack = is_plain and isinstance(shape[-1], int) and shape[-1] % 8 == 0
            return [Offer(Copy(shape, (), False, BITS))] * can_pack + [Offer(None)]
        copies = self._copies(graph, var, for_checkpoint, demands, is_transient)
        return [*(copies if is_float(var) and shape_of(var) else ()), Offer(None)]

    def _copies(
        self, graph: Graph, var: Var, for_checkpoint: bool, demands: Demands, is_transient: bool
    ) -> Iterator[Offer]:
        found = reached(graph.users[var], lambda n: graph.readers(n) * (n.name in kinds.PLACEMENTS))
        users, maker = [n for n in found if n.name not in kinds.PLACEMENTS], graph.producer(var)
        norms = [n for n in users if isinstance(n.op, Norm) and size(n.inputs[0]) == size(var)]
        norms = [n for n in norms if self._allows_copy(graph, n, demands)]
        savings = [self.saving(node) for node in norms or users]
        if not (norms or self.is_activation(var)):
            return
        if not savings or None in savings or self.follows_head[var] & LARGE_HEAD:
            return
        saving: Any = savings[0]
        dtype = saving.dtype if len({each.dtype for each in savings if each}) == 1 else None
        matmuls = [n for n in users if n.name in kinds.MATMULS and self.bears_rounding(n)]
        is_result = self.follows_from_result(graph, maker)
        held = _dtype_that_holds(graph, var)
        is_served = may_be_rounded(demands[var])
        is_rounded = held is not None or var in self._states
        layer = graph.producer(source(graph, var, kinds.MOVES | kinds.PLACEMENTS))
        is_rounded |= bool(saving.by_storage and is_served and layer and self.bears_rounding(layer))
        if not (
            norms
            or is_result
            or matmuls
            or is_rounded
            or (is_served and (for_checkpoint or saving.is_lean))
        ):
            return
        if is_transient and not (norms or (is_result and dtype != F16)):
            return
        shape, last = shape_of(var), (len(shape_of(var)) - 1,)
        is_centred = Demand.SUMMED in demands[var] and not (is_rounded or is_result or matmuls)
        form = (shape, last, is_centred)
        if norms:
            form = norms[0].op.shape, norms[0].op.axes, norms[0].op.is_centred
        # A row's mean and scale must not come from values that its readers drop, such as markers.
        is_read_whole = norms or is_rounded or is_result or matmuls
        is_read_whole = is_read_whole or any(map(kinds.is_narrowing, users))
        is_read_whole = is_read_whole or (not is_centred and all(map(_drops_nothing, users)))
        is_int8 = all(each and each.is_int8 for each in savings) and not is_transient
        is_int8 &= not (maker and isinstance(maker.op, Softmax))
        is_int8 &= all(self.weight_of(node) is not None for node in matmuls)
        is_long = len(form[0]) > 1 and isinstance(form[0][-1], int) and form[0][-1] >= _SHORTEST_ROW
        if is_int8 and is_read_whole and is_long and size(var) >= thresholds.INT8_ELEMENTS:
            yield Offer(Copy(*form, INT8), False, is_rounded)
        if dtype is None or dtype.itemsize >= dtype_of(var).itemsize:
            return
        if dtype == F16 and not (norms or is_centred):
            form = shape, _token_axes(graph, var), False
        if held == dtype and not norms:
            yield from [Offer(Copy(*form, dtype))] * (is_large(var) and not is_transient)
        elif is_read_whole and (norms or is_large(var) or (is_result and dtype != F16)):
            yield Offer(Copy(*form, dtype), False, is_rounded)
        if dtype == jnp.bfloat16 and is_large(var) and (form[2] or not is_read_whole):
            yield Offer(Copy(shape, last, False, dtype), False, is_rounded)

    @functools.cached_property
    def follows_head(self) -> flow.Facts[int]:
        """Which values are made from a `HEAD`'s logits, which may never exist whole."""

        def step(node: Node, follows: flow.Facts[int]) -> int:
            if node.name in kinds.MATMULS:
                return HEAD * node.record.is_head | LARGE_HEAD * may_be_cut(node)
            return follows.union(node.inputs)

        return flow.forward(self._graph, [0] * len(self._graph.inputs), 0, step)

    @functools.cached_property
    def _states(self) -> set[Atom]:
        """The carries that start in the storage dtype, which shows that they bear its rounding."""
        found: set[Atom] = set()
        for node, around in retypable(self._graph):
            saving, links = self.saving(node), CONTROL[node.name].links(node)
            carried = {var for _, var in links.repeating}
            for atom, var in links.entering if saving and saving.by_storage else ():
                is_stored = var in carried and _dtype_that_holds(around, atom) == saving.dtype  # type: ignore
                if is_stored or (isinstance(atom, Var) and atom in found):
                    found.add(var)
        return found


def _dtype_that_holds(graph: Graph, atom: Atom) -> Any:
    """Returns the 16-bit dtype of which a copy of `atom` is exact, if there is one."""
    atom = source(graph, atom, kinds.MOVES | kinds.PLACEMENTS)
    if steps := widening_steps(graph, atom):
        return dtype_of(steps[0].inputs[0])
    matmul = graph.producer(atom, "matmul")
    if matmul and matmul.op.spec.rounded[RESULT]:
        return F16
    return dtype_of(atom) if is_narrow(atom) else None


def _drops_nothing(node: Node) -> bool:
    is_activation = len(node.inputs) == 1 and shape_of(node.inputs[0]) == shape_of(node.outputs[0])
    return (is_activation and is_inexact(node.result)) or node.name == "add"


def _token_axes(graph: Graph, var: Var) -> tuple[int, ...]:
    """Returns the axes that an f16 layer beside `var` writes or sums over, or else its last."""
    for node in filter(None, (graph.producer(var), *graph.users[var])):
        spec, atoms = kinds.matmul_spec(node), [*node.inputs[:2], *node.outputs]
        ranks = [len(shape_of(atom)) for atom in atoms]
        if spec and var in atoms and (axes := spec.features(atoms.index(var), ranks)):
            return axes
    shape = shape_of(var)
    first = len(shape) - 1
    while first > 1 and isinstance(row := math.prod(shape[first:]), int) and row < _SHORTEST_ROW:
        first -= 1
    return tuple(range(first, len(shape)))
