"""The results whose dtype is not the policy's: caches, accumulators, and a 16-bit model's."""

import dataclasses
from collections.abc import Collection

import jax.numpy as jnp
from jax import lax

from mpjax._autocast.accumulators import find_accumulators, find_caches
from mpjax._autocast.widening import Traceable, Traced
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


def kept_wide(call: Traceable, traced: Traced, *, is_model: bool) -> Collection[int]:
    """The running sums and averages. One that is given in 16 bits counts if its code widens it."""
    policy = call.policy
    if policy.output_dtype.itemsize >= 4 or (is_model and not policy.has_output_part):
        return ()
    provisional = {i for i, x in enumerate(call.arrays) if is_provisional(x)}
    wide, narrow = find_accumulators(traced.graph, call.parameters, provisional)
    dtypes = call.dtypes_as_given(traced) if narrow else {}
    return wide | {p for p in narrow if p in dtypes and dtypes[p].itemsize >= 4}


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
