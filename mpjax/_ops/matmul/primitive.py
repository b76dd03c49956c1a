"""The primitive for a narrow matmul: a dot, convolution or ragged dot of JAX's, tagged.

JAX's dot with narrow operands gets wide cotangents, and a `custom_vjp` forbids forward mode. A
primitive stays narrow under every transformation, and can lower in its own way on each platform.
Its transpose and batching rules are JAX's own, traced, with their matmuls swapped for ours.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from mpjax._formats import Precision
from mpjax._jaxpr import compat, flow
from mpjax._jaxpr.graph import Graph, Lifted, Node, shape_of
from mpjax._jaxpr.replay import bind, replay
from mpjax._jaxpr.tracing import trace
from mpjax._ops import primitives, taylor
from mpjax._ops.copies import F16, Copy
from mpjax._ops.matmul import lowering
from mpjax._ops.matmul.f16 import scaled_product
from mpjax._ops.matmul.spec import RESULT, MatmulSpec, dot_spec, in_f32, spec_of
from mpjax._ops.quantized.steps import amax_type, is_codes, stacked
from mpjax._ops.remat import split_like

matmul_p = core.Primitive("mpjax_matmul")


@dataclasses.dataclass(frozen=True)
class Matmul(Lifted):
    """A narrow matmul. One that was read from a jaxpr has its `checkable` after it already."""

    spec: MatmulSpec
    adds_check: bool = True
    name = "matmul"
    primitive = matmul_p

    @classmethod
    def lift(cls, **params: Any) -> "Matmul":
        return cls(params["spec"], adds_check=False)

    @property
    def params(self) -> dict[str, Any]:
        return {"spec": self.spec}

    def __call__(self, *operands: Any) -> list[jax.Array]:
        result = matmul_p.bind(*operands, spec=self.spec)
        return [checkable(result) if self.adds_check else result]

    def __str__(self) -> str:
        return f"matmul[{self.spec.precision}]"


def dot(
    lhs: jax.Array, rhs: jax.Array, numbers: Any, precision: Precision, dtype: Any, **roles: Any
) -> Any:
    """`lax.dot_general` as a narrow matmul, with a result of `dtype` and a spec's `roles`."""
    spec = dataclasses.replace(dot_spec(lhs, rhs, numbers, precision, dtype), **roles)
    return _bind(spec, lhs, rhs)


def product_and_scale(spec: MatmulSpec, *operands: Any, **options: Any) -> tuple[Any, Any]:
    """An f16 layer's dot as two factors, with no derivative. See `scaled_product`."""
    return scaled_product(_bind, spec, *operands, **options)


def checkable(result: jax.Array) -> jax.Array:
    """`checkify` looks for NaN only in JAX's own arithmetic. XLA drops this multiplication."""
    if compat.is_unreduced(jax.typeof(result)):
        return result
    return lax.mul(result, np.ones((), result.dtype))


def _bind(spec: MatmulSpec, *operands: Any, amaxes: Mapping[int, Any] | None = None) -> jax.Array:
    amaxes = amaxes or {}
    if spec.amaxes != tuple(amaxes):
        spec = dataclasses.replace(spec, amaxes=tuple(amaxes))
    return matmul_p.bind(*operands, *amaxes.values(), spec=spec)


@matmul_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, spec: MatmulSpec) -> tuple[Any, Any]:
    operands, _ = spec.split(avals)
    chex.assert_scalar_in(len(operands), 2, 3)  # A ragged dot's third is its group sizes.
    aval, effects = spec.base.abstract_eval(*in_f32(operands), **spec.params)
    return aval.update(dtype=spec.out_dtype), effects


def _jvp(primals: Any, tangents: Any, *, spec: MatmulSpec) -> tuple[jax.Array, Any]:
    # Rounding here keeps a 16-bit copy of a wide weight for the backward pass, while its
    # tangent, and so its gradient, stays wide.
    lhs, rhs = (_as_operand(jnp.asarray(x), spec) for x in primals[:2])
    (_, _, *rest), amaxes = spec.split(primals)
    terms = [
        _bind(
            spec.with_exact(None) if spec.exact == slot else spec,
            *pair,
            *rest,
            amaxes={i: amax for i, amax in amaxes.items() if i != slot},
        )
        for slot, pair in enumerate([(tangents[0], rhs), (lhs, tangents[1])])
        if not isinstance(tangents[slot], ad.Zero)
    ]
    # With one rounding for both passes, a sharded weight is gathered once.
    factors = primals[:2] if spec.precision.is_scaled else (lhs, rhs)
    result = _bind(spec, *factors, *rest, amaxes=amaxes)
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(ad.add_tangents, terms, zero)


def _as_operand(x: jax.Array, spec: MatmulSpec) -> jax.Array:
    is_exact = spec.precision is Precision.FP16 and x.dtype == np.float16
    return x if is_exact else x.astype(spec.operand_dtype)


def _transpose(cotangent: Any, *args: Any, spec: MatmulSpec) -> list[Any]:
    results: list[Any] = [None] * len(args)
    if isinstance(cotangent, ad.Zero):
        return results
    operands, amaxes = spec.split(args)
    linear = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval = operands[linear].aval
    known = [x for i, x in enumerate(operands) if i != linear]
    avals = in_f32([aval if i == linear else jax.typeof(x) for i, x in enumerate(operands)])
    rule = _transposed(spec, linear, avals, in_f32([jax.typeof(cotangent)])[0])
    given = [(operands[slot], amax) for slot, amax in amaxes.items() if slot != linear]
    spec = spec.rearranged((RESULT, 1 - linear, linear))
    results[linear] = checkable(_run_rule(rule, spec, aval.dtype, [cotangent, *known], 0, given))
    return results


@functools.lru_cache(maxsize=4096)
def _transposed(spec: MatmulSpec, linear: int, avals: tuple, cotangent_aval: Any) -> Graph:
    def rule(cotangent: Any, *known: Any) -> Any:
        operands = [*known[:linear], ad.UndefinedPrimal(avals[linear]), *known[linear:]]
        transpose = ad.get_primitive_transpose(spec.base)
        return ad.instantiate_zeros(transpose(cotangent, *operands, **spec.params)[linear])

    graph, _ = trace(rule, [cotangent_aval, *avals[:linear], *avals[linear + 1 :]])
    return _without_final_transpose(graph)


def _without_final_transpose(rule: Graph) -> Graph:
    """Turns `(g @ x).T`, JAX's weight gradient, into one dot. Not every kernel absorbs that."""
    if [node.name for node in rule.nodes] != ["dot_general", "transpose"]:
        return rule
    dot, transpose = rule.nodes
    contracted, batch = dot.params["dimension_numbers"]
    start, end = len(batch[0]), len(shape_of(transpose.result))
    middle = len(shape_of(dot.inputs[0])) - len(contracted[0])
    swap = (*range(start), *range(middle, end), *range(start, middle))
    if tuple(transpose.params["permutation"]) != swap:
        return rule
    aval: Any = transpose.result.aval
    params = {
        **dot.params,
        "dimension_numbers": (contracted[::-1], batch[::-1]),
        "out_sharding": dot.params["out_sharding"] and aval.sharding,
    }
    swapped = dot.replace(inputs=dot.inputs[::-1], outputs=transpose.outputs, params=params)
    return rule.replace(nodes=(swapped,))


def _batch(axis: Any, args: Any, arg_dims: Any, *, spec: MatmulSpec) -> tuple[jax.Array, Any]:
    (operands, amaxes), (dims, amax_dims) = spec.split(args), spec.split(arg_dims)
    given, out_dims = [], []
    for slot, amax in amaxes.items():
        pair, pair_dims = (operands[slot], amax), (dims[slot], amax_dims[slot])
        if pair_dims == (None, None):
            given.append(pair)
        elif is_codes(pair[0]):  # Any other operand has one amax found for its whole batch.
            given.append(stacked(axis, pair, pair_dims))
            operands[slot], dims[slot] = given[-1][0], 0
    if all(dim is None for dim in dims):
        unmapped = {slot: amax for slot, amax in amaxes.items() if amax_dims[slot] is None}
        return _bind(spec, *operands, amaxes=unmapped), None

    def rule(*args: Any) -> Any:
        base_rule = batching.fancy_primitive_batchers[spec.base]
        result, out_dim = base_rule(axis, args, tuple(dims), **spec.params)
        out_dims.append(out_dim)
        return result

    graph, _ = trace(rule, in_f32([jax.typeof(x) for x in operands]))
    if spec.weight is not None and not _keeps_weights_apart(spec, dims):
        spec = dataclasses.replace(spec, weight=None)
    result = _run_rule(graph, spec, spec.out_dtype, operands, spec.gradient_operand, given)
    return result, out_dims[0]


def _keeps_weights_apart(spec: MatmulSpec, dims: Sequence[Any]) -> bool:
    """Whether each mapped weight, or weight's gradient, would still have a scale of its own."""
    is_mapped = [dim is not None for dim in dims[:2]]
    is_shared = spec.weight is not None and not (*is_mapped, True)[spec.weight]
    return is_shared or (all(is_mapped) and spec.base is lax.dot_general_p)


def _run_rule(
    rule: Graph, spec: MatmulSpec, out_dtype: Any, args: Any, gradient: int | None, amaxes: Any
) -> jax.Array:
    """Runs a traced rule of JAX's on `args`, of which the one at `gradient` is a cotangent.

    `amaxes` has pairs of an argument and its amax, which is kept if the same values share a scale.
    """
    is_cotangent = flow.derived(rule, [position == gradient for position in range(len(args))])

    def swap(node: Node, operands: list[Any]) -> Sequence[Any]:
        if node.op is not spec.base:
            return bind(node, operands)
        marked = is_cotangent.of(node.inputs)
        position = marked.index(True) if any(marked) else None
        roles = spec if position == gradient else spec.rearranged((1, 0, RESULT))
        params = spec_of(node, spec.precision, out_dtype).base_params
        swapped = dataclasses.replace(
            roles, base_params=params, out_dtype=np.dtype(out_dtype), gradient_operand=position
        )
        kept = {
            slot: amax
            for slot, axes in swapped.scaled_axes([jnp.ndim(x) for x in operands]).items()
            for x, amax in amaxes
            if x is operands[slot]
            and (is_codes(x) or jnp.shape(amax) == amax_type(jax.typeof(x), axes).shape)
        }
        return [_bind(swapped, *operands, amaxes=kept)]

    return replay(rule, args, swap)[0].astype(out_dtype)


def _wide_term(*operands: Any, spec: MatmulSpec) -> jax.Array:
    dtype = spec.out_dtype if spec.is_wide else np.dtype(np.float32)
    wide = dataclasses.replace(spec, out_dtype=dtype, rounded=(False,) * 3, splitting=None)
    return _bind(wide, *spec.split(operands)[0])


def _as_jaxs_own(eqn: core.JaxprEqn) -> tuple[core.Primitive, Sequence[Any], dict[str, Any]]:
    spec = eqn.params["spec"]
    return spec.base, spec.split([atom.aval for atom in eqn.invars])[0], spec.params


def _copy_of_result(eqn: Any) -> Copy | None:
    """A rounded result of an f16 layer is wide, but its codes lose nothing."""
    spec, shape = eqn.params["spec"], eqn.outvars[0].aval.shape
    axes = spec.features(RESULT, [*(atom.aval.ndim for atom in eqn.invars[:2]), len(shape)])
    return Copy(shape, axes, False, F16) if axes and spec.rounded[RESULT] else None


def _is_high(*avals: Any, spec: MatmulSpec) -> bool:
    """JAX 0.12 cannot lower a dot with an unreduced result, and rewrites it beforehand."""
    return spec.base.is_high(*spec.split(avals)[0], **spec.params)


matmul_p.is_high = _is_high  # type: ignore[method-assign]
matmul_p.to_lojax = lowering.unreduced  # type: ignore[method-assign]
pe.partial_eval_jaxpr_custom_rules[matmul_p] = split_like(_as_jaxs_own, _copy_of_result)
ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
batching.fancy_primitive_batchers[matmul_p] = _batch
primitives.lower_by_platform(matmul_p, lowering.lower)
taylor.define_bilinear(matmul_p, _wide_term)
