"""The results whose dtype is not the policy's: caches, state, and a 16-bit model's."""

import dataclasses
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._autocast.attempts import Traceable, Traced
from mpjax._autocast.uses import Use, Uses, find_caches, find_uses, sources
from mpjax._jaxpr.graph import dtype_of, is_float, is_narrow, like, shape_of
from mpjax._policy.leaves import is_provisional


def trace_with_caches(call: Traceable) -> tuple[Traceable, Traced]:
    """Keeps a provisional cache in 16 bits if the call only fills and multiplies it."""
    dtypes = {i: call.arrays[i].dtype for i in call.state if is_provisional(call.arrays[i])}
    while True:
        arrays = [
            lax.convert_element_type(x, dtypes.get(i, jnp.float32))
            if i in call.state and is_provisional(x)
            else x
            for i, x in enumerate(call.arrays)
        ]
        tried = dataclasses.replace(call, arrays=arrays)
        traced = tried.trace_wide()
        if not dtypes:
            return tried, traced
        caches = find_caches(traced.graph, dtypes)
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


def state_dtypes(call: Traceable, traced: Traced, *, is_model: bool) -> dict[int, np.dtype]:
    """The dtype of each output that derives from a wide argument of its own shape: that argument's.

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
        ways = {use for source, use in uses[p] if source == i}
        is_trunk = is_model and len(arrays) == 1 and Use.MULTIPLIED in ways
        return ways != {Use.MULTIPLIED} and not is_trunk

    dtypes, statistics = {}, []
    for p in (p for p, atom in arrays.items() if not is_narrow(atom)):
        state = [i for i in sources(uses[p]) & given.keys() if is_state(p, i)]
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
    others = sources(frozenset().union(*(own for p, own in uses.items() if p != position)))
    return argument not in others and not others.isdisjoint(sources(uses[position]))


def weakly_typed_outputs(call: Traceable, traced: Traced, *, is_model: bool) -> Collection[int]:
    """Those that the code itself gives in the compute dtype, and all of a decoding step's.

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
