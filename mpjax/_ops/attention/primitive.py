"""The primitives for attention: the operation, its derivative, and that one's transpose.

A fused kernel has only a forward and a backward pass, so each is a primitive, which picks its back
end at lowering. Forward mode and all higher derivatives go through the blocks in plain JAX.

The first takes the queries, keys, values and extras. The other two take what it leaves them
(`saved.py`), and last the tangents of the arrays at `moving`, or the result's cotangent.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import name_p
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from mpjax._jaxpr.compat import varying_axes
from mpjax._jaxpr.graph import Graph, Node
from mpjax._jaxpr.tracing import trace_in_place_of, varying
from mpjax._ops import primitives, taylor
from mpjax._ops.attention import lowering, saved
from mpjax._ops.attention.blocks import Blocks
from mpjax._ops.attention.partitioning import lower_plainly
from mpjax._ops.attention.spec import AttentionSpec
from mpjax._ops.matmul import checkable
from mpjax._ops.remat import as_scores, split_like

attention_p = core.Primitive("mpjax_attention")
_tangent_p = core.Primitive("mpjax_attention_tangent")
_gradient_p = core.Primitive("mpjax_attention_gradient")

_F32 = np.dtype(np.float32)


def attention(spec: AttentionSpec, *arrays: jax.Array, is_checked: bool = True) -> jax.Array:
    """The attention `spec` of queries, keys, values and extras."""
    arrays = _varying_alike(arrays)
    queries, keys, values, *extras = avals = [jax.typeof(x) for x in arrays]
    chex.assert_type(avals[:3], [spec.operand_dtype] * 3)
    chex.assert_equal_shape_prefix([keys, values], keys.ndim - 1)
    chex.assert_equal_shape_prefix([queries, keys], keys.ndim - 2)
    chex.assert_equal_shape_suffix([queries, keys], 1)
    chex.assert_equal_rank([queries, *extras])
    own = dataclasses.replace(spec, out_dtype=_F32) if spec.is_scaled else spec
    result, *_ = attention_p.bind(*arrays, spec=own)
    return (checkable(result) if is_checked else result).astype(spec.out_dtype)


def _varying_alike(arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Under `shard_map`, a gradient varies over each axis that any operand does."""
    axes = [varying_axes(jax.typeof(x)) for x in arrays]
    every = frozenset().union(*axes)
    return tuple(
        lax.pcast(x, tuple(every - own), to="varying") if every - own else x
        for x, own in zip(arrays, axes, strict=True)
    )


def _split(primitive: core.Primitive, operands: Sequence[Any], moving: Sequence[int]) -> Any:
    """What a derivative was left by the forward pass, and its linear operands."""
    linear = len(operands) - (len(moving) if primitive is _tangent_p else 1)
    return operands[:linear], operands[linear:]


def _in_one_block(
    primitive: core.Primitive, *operands: Any, spec: AttentionSpec, moving: Any = None
) -> Sequence[jax.Array]:
    if primitive is _tangent_p:
        return _tangent(Blocks(spec), moving, *operands)
    return lowering.by_blocks(Blocks(spec), moving, *operands)


def _tangent(blocks: Blocks, moving: Sequence[int], *operands: Any) -> list[jax.Array]:
    known, linear = _split(_tangent_p, operands, moving)
    arrays, _ = saved.read(blocks.spec, known, is_decoded=True)
    of_moving = varying(lambda *xs: blocks.forward(xs)[0], arrays, moving)
    return [jax.jvp(of_moving, [arrays[i] for i in moving], list(linear))[1]]


def _lower(
    primitive: core.Primitive, context: Any, *operands: Any, platform: str | None, **params: Any
) -> Any:
    if primitive is not _tangent_p:
        return lowering.lower(platform, context, *operands, **params)
    blocks = lowering.exact_blocks(params["spec"], context.avals_in, platform)
    compute = functools.partial(_tangent, blocks, params["moving"])
    return lower_plainly(compute, context, *operands)


def unfused(node: Node) -> Graph | None:
    """The matmuls and the steps that `node` stands for, if it is one of these primitives."""
    if node.op not in (attention_p, _tangent_p, _gradient_p):
        return None
    return trace_in_place_of(node, functools.partial(_in_one_block, node.op, **node.params))


def _abstract_eval(
    primitive: core.Primitive, *avals: Any, spec: AttentionSpec, **params: Any
) -> Any:
    operands = [x.update(dtype=spec.operand_dtype, weak_type=False) for x in avals[:3]]
    if primitive is _gradient_p:
        return [(*operands, *avals[3:])[i].update(weak_type=False) for i in params["moving"]]
    queries, values = operands[0], operands[2]
    result = queries.update(shape=(*queries.shape[:-1], values.shape[-1]), dtype=spec.out_dtype)
    if primitive is _tangent_p:
        return [result]
    sharding = queries.sharding.update(spec=jax.P())
    statistics = queries.update(shape=queries.shape[:-1], dtype=_F32, sharding=sharding)
    return [result, statistics, *saved.types(spec, *operands, result)]


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    results = attention_p.bind(*primals, **params)
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    known = saved.for_derivatives(params["spec"], primals, results)
    (tangent,) = _tangent_p.bind(*known, *(tangents[i] for i in moving), moving=moving, **params)
    return results, [tangent, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:])]


def _higher_jvp(primitive: core.Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    """The blocks read neither the result nor the statistics, so this counts every path once."""
    moved = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    compute = varying(functools.partial(_in_one_block, primitive, **params), primals, moved)
    return jax.jvp(compute, [primals[i] for i in moved], [tangents[i] for i in moved])


def _transpose(primitive: core.Primitive, cotangents: Any, *operands: Any, **params: Any) -> Any:
    given, linear = _split(primitive, operands, params["moving"])
    known: list[Any] = [None] * len(given)
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return known + [None] * len(linear)
    other = _gradient_p if primitive is _tangent_p else _tangent_p
    results = other.bind(*given, *map(ad.instantiate_zeros, cotangents), **params)
    return known + [
        checkable(result) if ad.is_undefined_primal(operand) else None
        for result, operand in zip(results, linear, strict=True)
    ]


def _batch(primitive: core.Primitive, axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
    """The mapped axis becomes the first batch axis. An extra with no derivative is not copied."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)
    moving = params.get("moving", ())
    count = len(operands)
    if primitive is not attention_p:
        count = len(_split(primitive, operands, moving)[0]) - saved.count(params["spec"])

    def leading(position: int, x: jax.Array, dim: int | None) -> jax.Array:
        if dim is not None:
            return jnp.moveaxis(x, dim, 0)
        return lax.broadcast(
            x, (1 if 3 <= position < count and position not in moving else axis.size,)
        )

    results = primitive.bind(*map(leading, range(len(operands)), operands, dims), **params)
    return results, [0] * len(results)


def _as_a_dot(eqn: core.JaxprEqn) -> tuple[core.Primitive, Sequence[Any], dict[str, Any]]:
    """What a checkpoint's policy is shown in place of attention."""
    if (mark := eqn.params["spec"].mark) is not None:
        return name_p, (), {"name": mark}
    return as_scores(*(atom.aval for atom in eqn.invars[:2]))


for _primitive in (attention_p, _tangent_p, _gradient_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(functools.partial(_abstract_eval, _primitive))
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    primitives.lower_by_platform(_primitive, functools.partial(_lower, _primitive))
    taylor.define_as(_primitive, functools.partial(_in_one_block, _primitive))
for _primitive in (_tangent_p, _gradient_p):
    ad.primitive_jvps[_primitive] = functools.partial(_higher_jvp, _primitive)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _primitive)
ad.primitive_jvps[attention_p] = _jvp
pe.partial_eval_jaxpr_custom_rules[attention_p] = split_like(_as_a_dot)
