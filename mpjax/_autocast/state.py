"""Which arguments and results are state, and so keep their dtype whatever the policy's is.

State stays as wide as it came. A result that derives from a wide argument of its own shape is
wide. One that only writes into a 16-bit argument, as a KV cache does, is a buffer, and keeps that
dtype. Every such question is answered from one flow, `find_uses`.
"""

import dataclasses
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._autocast.attempts import Positions, Traceable, Traced
from mpjax._autocast.precision.matmul_rules import DEFAULTS
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import (
    Graph,
    Lifted,
    Node,
    dtype_of,
    is_float,
    is_inexact,
    is_narrow,
    like,
    shape_of,
)
from mpjax._policy.leaves import is_provisional

# In place of a position: any argument that is not followed, and a 16-bit array of one constant.
_OTHERS, _NEW = -1, -2


@dataclasses.dataclass(frozen=True, slots=True)
class Uses:
    """The positions of the arguments that a value derives from, other than as a mask or an index.

    Attributes:
        copied: Those of which it holds some elements.
        unrounded: Those of `copied` whose elements no cast has rounded.
        written: Those of `copied` that it is, after something was written into them.
        computed: Those that reach it by arithmetic, with no matmul.
        multiplied: Those that reach it through a matmul.
    """

    copied: Positions = frozenset()
    unrounded: Positions = frozenset()
    written: Positions = frozenset()
    computed: Positions = frozenset()
    multiplied: Positions = frozenset()

    def __or__(self, other: "Uses") -> "Uses":
        if self is other or _NO_USES is other or _NO_USES is self:
            return other if _NO_USES is self else self
        return Uses(*(getattr(self, name) | getattr(other, name) for name in self.__slots__))

    @property
    def sources(self) -> Positions:
        return self.copied | self.computed | self.multiplied


_NO_USES = Uses()


def find_uses(graph: Graph, arguments: Collection[int]) -> flow.Facts[Uses]:
    """Returns how each value derives from the inputs at these positions, and from the others."""
    followed = (frozenset([i if i in arguments else _OTHERS]) for i in range(len(graph.inputs)))
    return flow.forward(graph, [Uses(own, own) for own in followed], _NO_USES, _of_results)


def is_copy(node: Node) -> bool:
    """Whether its floating results hold elements of its operands, rounded or not."""
    is_copying = kinds.is_copy(node) or node.name in kinds.CASTS or node.name == "select_n"
    return is_copying and any(map(is_float, node.outputs))


def _of_results(node: Node, uses: flow.Facts[Uses]) -> Uses:
    if all(dtype_of(var) == jnp.bool_ for var in node.outputs):
        return _NO_USES
    if not is_copy(node):
        joined = uses.union(node.inputs)
        if node.name in kinds.MATMULS or node.name == "attention":
            return Uses(multiplied=joined.sources)
        return Uses(computed=joined.copied | joined.computed, multiplied=joined.multiplied)
    operands = [x for x in node.inputs if node.name in kinds.CASTS or is_inexact(x)]
    joined = uses.union(operands)
    if node.name in kinds.BROADCASTS and is_narrow(node.result) and not joined.sources:
        return Uses(copied=frozenset([_NEW]))
    if kinds.is_narrowing(node):
        return dataclasses.replace(joined, unrounded=frozenset())
    if node.name in kinds.WRITES:
        return dataclasses.replace(joined, written=_held(uses[operands[0]]))
    if (node.name in kinds.JOINS or node.name == "select_n") and joined.multiplied:
        # A layer's results are written into what they are joined to, but for a mask's zeros.
        others = uses.union(x for x in operands if not uses[x].multiplied)
        return joined | Uses(written=others.copied - {_NEW})
    return joined


def _held(uses: Uses) -> Positions:
    """Returns the arguments that a value still is: it was only moved or written into."""
    return uses.written or (frozenset() if uses.computed or uses.multiplied else uses.copied)


def trace_with_state(call: Traceable) -> tuple[Traceable, Traced]:
    """Traces `call` wide, but for buffers and the provisional caches that it only multiplies."""
    dtypes = {i: call.arrays[i].dtype for i in call.state if is_provisional(call.arrays[i])}
    while True:
        arrays = [
            lax.convert_element_type(x, dtypes.get(i, jnp.float32))
            if i in call.state and is_provisional(x)
            else x
            for i, x in enumerate(call.arrays)
        ]
        tried = dataclasses.replace(call, arrays=arrays)
        traced = _with_buffers(tried, tried.trace_wide())
        if not dtypes:
            return tried, traced
        caches = _find_caches(traced.graph, dtypes)
        if caches.keys() == dtypes.keys():
            break
        dtypes = {i: dtypes[i] for i in caches}

    # Rounded inside the graph, so that the passes see that.
    graph, outputs, casts = traced.graph, list(traced.graph.outputs), []
    for i, position in ((i, p) for i, held in caches.items() for p in held):
        if (node := graph.producer(outputs[position])) and not is_narrow(outputs[position]):
            casts.append(node.cast(outputs[position], like(outputs[position], dtypes[i])))
            outputs[position] = casts[-1].result
    graph = graph.replace(nodes=(*graph.nodes, *casts), outputs=tuple(outputs))
    return tried, traced._replace(graph=graph)


def _find_caches(graph: Graph, arguments: Collection[int]) -> dict[int, list[int]]:
    """Returns those `arguments` whose rounding is a matmul's, each with its output if it has one.

    They are only written into, and either matmuls alone read them, or they take a layer's results.
    A second output that holds one is a result, of which the caller may read every digit.
    """
    uses, caches = find_uses(graph, arguments), {}
    readers = [node for node, _ in graph.walk() if not (is_copy(node) or node.bodies)]
    read = uses.union(x for node in readers for x in node.inputs).copied
    read_wide = uses.union(x for node in readers if not _rounds(node) for x in node.inputs).copied
    for i in (i for i in arguments if i not in read_wide):
        held = [p for p, atom in enumerate(graph.outputs) if i in uses[atom].copied]
        alike = (atom for atom in graph.outputs if shape_of(atom) == shape_of(graph.inputs[i]))
        is_recurrent = not held and i in uses.union(alike).sources
        written = [graph.outputs[p] for p in held if graph.producer(graph.outputs[p])]
        is_for_later = written and not uses.union(written).multiplied and i not in read
        if len(held) <= 1 and not (is_recurrent or is_for_later):
            caches[i] = held
    return caches


def _rounds(node: Node) -> bool:
    """Whether it takes its operands in 16 bits under a narrow policy."""
    if node.name in kinds.MATMULS:
        return node.params.get("precision") in DEFAULTS or all(map(is_narrow, node.inputs[:2]))
    return isinstance(node.op, Lifted) or kinds.is_kernel(node)


def _with_buffers(call: Traceable, traced: Traced) -> Traced:
    """Notes the dtype of each buffer, and traces again with their arguments left in 16 bits."""
    most, narrow, parameters, nothing = call.widenings
    arguments = {
        i for i in narrow - call.parameters - call.state if call.arrays[i].dtype.itemsize < 4
    }
    found = _find_buffers(traced.graph, arguments)

    def keeping_dtype(graph: Graph) -> dict[int, Positions]:
        dtypes = dict(enumerate(map(dtype_of, graph.outputs)))
        return {
            position: own
            for position, own in found.items()
            if all(call.arrays[i].dtype == dtypes.get(position) for i in own)
        }

    # One counts only if it comes back in its arguments' dtype when nothing widens them.
    if keeping_dtype(traced.graph) != found:
        as_given = call.retraced(traced, nothing) or call.retraced(traced, parameters)
        found = keeping_dtype(as_given.graph) if as_given else found
    # A buffer that stays narrow is written in place, and may have been the only clash.
    if any(found.values()):
        traced = call.retraced(traced, most.difference(*found.values())) or traced
    outputs = traced.graph.outputs
    dtypes = {
        p: call.arrays[min(own)].dtype if own else dtype_of(outputs[p]) for p, own in found.items()
    }
    return traced._replace(buffers=dtypes)


def _find_buffers(graph: Graph, arguments: Collection[int]) -> dict[int, Positions]:
    """Returns, for each output that only writes into some of `arguments`, their positions.

    One that the function fills with a constant has none. A buffer that is not written counts only
    beside one that is, or where making buffers is all that the function does.
    """
    if not (arguments or any(map(is_narrow, graph.outputs))):
        return {}
    uses = find_uses(graph, arguments).of(graph.outputs)
    buffers = {
        position: _held(own) - {_NEW}
        for position, own in enumerate(uses)
        # `total.at[i].set(total[i] + x)` does more than write.
        if _held(own) and _held(own).isdisjoint((own.computed - {_NEW}) | {_OTHERS})
    }
    floats = (own for own, atom in zip(uses, graph.outputs, strict=True) if is_float(atom))
    is_maker = all(own.sources <= {_NEW} and own.sources == _held(own) for own in floats)
    return buffers if is_maker or any(uses[position].written for position in buffers) else {}


def state_dtypes(call: Traceable, traced: Traced, *, is_model: bool) -> dict[int, np.dtype]:
    """Returns the dtype of each output that derives from a wide argument of its own shape.

    Such an output may be passed in again, and rounding it at each step would lose small changes.
    """
    policy, graph = call.policy, traced.graph
    if is_model and not (policy.has_output_part or traced.buffers):
        return {}  # Its results are wide anyway.
    arrays = {p: atom for p, atom in enumerate(graph.outputs) if is_float(atom) and shape_of(atom)}
    shapes = set(map(shape_of, arrays.values()))
    given = {
        i: np.dtype(np.float32) if is_provisional(x) else x.dtype  # Nobody chose its 16 bits.
        for i, x in enumerate(call.arrays)
        if is_float(graph.inputs[i]) and x.shape in shapes and i not in call.parameters
    }
    is_kept = all(dtype.itemsize <= policy.output_dtype.itemsize >= 4 for dtype in given.values())
    if not given or (is_kept and not traced.buffers):  # Beside a buffer it would be weakly typed.
        return {}
    found = find_uses(graph, given)
    uses = {p: found[atom] for p, atom in arrays.items()}

    def is_state(p: int, i: int) -> bool:
        if call.arrays[i].shape != shape_of(arrays[p]):
            return False
        if not policy.has_output_part:
            return True
        # A third part asks for the layers' results, and for all of a residual model's one result.
        is_trunk = is_model and len(arrays) == 1 and i in uses[p].multiplied
        return i in uses[p].copied | uses[p].computed and not is_trunk

    dtypes, statistics = {}, []
    for p in (p for p, atom in arrays.items() if not is_narrow(atom)):
        state = [i for i in uses[p].sources & given.keys() if is_state(p, i)]
        if wide := [given[i] for i in state if given[i].itemsize >= 4]:
            dtypes[p] = max(wide, key=lambda dtype: dtype.itemsize)
        elif policy.output_dtype.itemsize < 4 and any(_is_statistic(p, i, uses) for i in state):
            statistics.append(p)
    as_given = call.dtypes_as_given(traced) if statistics else {}
    return dtypes | {
        p: as_given[p] for p in statistics if p in as_given and as_given[p].itemsize >= 4
    }


def _is_statistic(position: int, argument: int, uses: Mapping[int, Uses]) -> bool:
    """Whether an output adds up what another is made of, in an argument that no other reads.

    If it comes in 16 bits and the function's own code promotes it, it stays promoted. A field of a
    simulation, which its constants may promote too, is rounded.
    """
    others = frozenset().union(*(own.sources for p, own in uses.items() if p != position)) - {_NEW}
    return argument not in others and not others.isdisjoint(uses[position].sources)


def weakly_typed_outputs(call: Traceable, traced: Traced, *, is_model: bool) -> Collection[int]:
    """Returns the outputs that the code gives in the compute dtype, and all of a decoding step's.

    The caller of such a step keeps 16-bit buffers too, such as one for logits.
    """
    outputs, narrow = traced.graph.outputs, call.policy.compute_dtype
    if traced.buffers:
        return range(len(outputs))
    arrays = [p for p, atom in enumerate(outputs) if is_float(atom) and shape_of(atom)]
    if narrow.itemsize >= 4 or not arrays:
        return ()
    dtypes = call.dtypes_as_given(traced) if is_model else dict(enumerate(map(dtype_of, outputs)))
    return [p for p in arrays if dtypes.get(p) == narrow]
