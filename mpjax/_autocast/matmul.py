"""The primitive for a narrow product: a matmul, convolution or ragged dot of JAX's, tagged.

A stock dot with narrow operands gets wide cotangents, and a `custom_vjp` forbids forward mode. A
primitive stays narrow under every transformation, and can lower in its own way on each platform.
Its transpose and batching rules are JAX's own, traced, with their products swapped for ours.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from mpjax._autocast.jaxprs import bind, replay, shape_of
from mpjax._autocast.remat import split_product
from mpjax._formats.precision import Precision

matmul_p = core.Primitive("mpjax_matmul")


@dataclasses.dataclass(frozen=True)
class Product:
    """The one parameter of `matmul_p`. Operands may be wide: the lowering rounds them."""

    stock: core.Primitive
    stock_params: tuple[tuple[str, Any], ...]
    precision: Precision
    out_dtype: np.dtype
    gradient_operand: int | None = None  # Which operand is a cotangent. fp8 gives it more range.

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.stock_params)

    @property
    def operand_dtype(self) -> np.dtype:
        return (Precision.BF16 if self.precision.is_scaled else self.precision).jax_dtype

    def bind_stock(self, *operands: Any, **changes: Any) -> jax.Array:
        return self.stock.bind(*operands, **{**self.params, **changes})

    def __call__(self, *operands: Any) -> jax.Array:
        return matmul_p.bind(*operands, product=self)

    def __repr__(self) -> str:
        return f"{self.stock.name}:{self.precision}"


def product_like(eqn: core.JaxprEqn, precision: Precision, out_dtype: np.dtype) -> Product:
    """Our form of the stock product `eqn`."""
    params = {**eqn.params, "precision": None, "preferred_element_type": None}
    return Product(eqn.primitive, tuple(params.items()), precision, np.dtype(out_dtype))


def _in_f32(avals: Sequence[Any]) -> tuple[Any, ...]:
    """JAX's rules see f32 operands, so that they add no casts of their own."""
    factors = [aval.update(dtype=np.dtype(np.float32), weak_type=False) for aval in avals[:2]]
    return (*factors, *avals[2:])


@matmul_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, product: Product) -> tuple[Any, Any]:
    aval, effects = product.stock.abstract_eval(*_in_f32(avals), **product.params)
    return aval.update(dtype=product.out_dtype), effects


@functools.partial(jax.jit, static_argnames="product")
def _compiled(*operands: Any, product: Product) -> jax.Array:
    return product(*operands)


@matmul_p.def_impl
def _impl(*operands: Any, product: Product) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*operands, product=product)


def _jvp(primals: Any, tangents: Any, *, product: Product) -> tuple[jax.Array, jax.Array]:
    # Rounding here keeps a 16-bit copy of a wide weight for the backward pass, while its
    # tangent, and so its gradient, stays wide.
    lhs, rhs = (jnp.asarray(x).astype(product.operand_dtype) for x in primals[:2])
    rest = primals[2:]
    terms = []
    if not isinstance(tangents[0], ad.Zero):
        terms.append(product(tangents[0], rhs, *rest))
    if not isinstance(tangents[1], ad.Zero):
        terms.append(product(lhs, tangents[1], *rest))
    return product(*primals), functools.reduce(ad.add_tangents, terms)


def _transpose(cotangent: Any, *operands: Any, product: Product) -> list[Any]:
    results: list[Any] = [None] * len(operands)
    if isinstance(cotangent, ad.Zero):
        return results
    linear = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval = operands[linear].aval
    known = [x for i, x in enumerate(operands) if i != linear]
    avals = _in_f32([aval if i == linear else jax.typeof(x) for i, x in enumerate(operands)])
    rule = _transposed(product, linear, avals, _in_f32([jax.typeof(cotangent)])[0])
    results[linear] = _run_rule(rule, product, aval.dtype, [cotangent, *known], gradient=0)
    return results


@functools.lru_cache(maxsize=4096)
def _transposed(product: Product, linear: int, avals: tuple, cotangent_aval: Any) -> Any:
    def rule(cotangent: Any, *known: Any) -> Any:
        operands = [*known[:linear], ad.UndefinedPrimal(avals[linear]), *known[linear:]]
        transpose = ad.get_primitive_transpose(product.stock)
        return ad.instantiate_zeros(transpose(cotangent, *operands, **product.params)[linear])

    traced = _trace(rule, cotangent_aval, *avals[:linear], *avals[linear + 1 :])
    return _without_final_transpose(traced)


def _without_final_transpose(rule: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Turns `(g @ x).T`, JAX's weight gradient, into one dot. Not every kernel absorbs that."""
    if [eqn.primitive for eqn in rule.eqns] != [lax.dot_general_p, lax.transpose_p]:
        return rule
    dot, transpose = rule.eqns
    contracted, batch = dot.params["dimension_numbers"]
    start, end = len(batch[0]), len(shape_of(transpose.outvars[0]))
    middle = len(shape_of(dot.invars[0])) - len(contracted[0])
    swap = (*range(start), *range(middle, end), *range(start, middle))
    if tuple(transpose.params["permutation"]) != swap:
        return rule
    changes = {
        "dimension_numbers": (contracted[::-1], batch[::-1]),
        "out_sharding": dot.params["out_sharding"] and rule.out_avals[0].sharding,
    }
    return _trace(lambda g, x: bind(dot, [x, g], **changes), *rule.in_avals)


def _batch(axis: Any, operands: Any, dims: Any, *, product: Product) -> tuple[jax.Array, Any]:
    if all(dim is None for dim in dims):
        return product(*operands), None
    out_dims = []

    def rule(*args: Any) -> Any:
        stock_rule = batching.fancy_primitive_batchers[product.stock]
        result, out_dim = stock_rule(axis, args, dims, **product.params)
        out_dims.append(out_dim)
        return result

    traced = _trace(rule, *_in_f32([jax.typeof(x) for x in operands]))
    result = _run_rule(traced, product, product.out_dtype, operands, product.gradient_operand)
    return result, out_dims[0]


def _trace(rule: Callable, *avals: Any) -> core.ClosedJaxpr:
    with jax.default_matmul_precision(None):
        return jax.make_jaxpr(rule)(*avals)


def _run_rule(
    rule: core.ClosedJaxpr, product: Product, out_dtype: Any, args: Any, gradient: int | None
) -> jax.Array:
    """Evaluates a traced rule of JAX's on `args`, of which the one at `gradient` is a cotangent."""
    jaxpr = rule.jaxpr
    cotangents = set() if gradient is None else {jaxpr.invars[gradient]}

    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        marked = [isinstance(v, core.Var) and v in cotangents for v in eqn.invars]
        if any(marked):
            cotangents.update(eqn.outvars)
        if eqn.primitive is not product.stock:
            return bind(eqn, operands)
        swapped = product_like(eqn, product.precision, out_dtype)
        position = marked.index(True) if any(marked) else None
        return [dataclasses.replace(swapped, gradient_operand=position)(*operands)]

    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*rule.consts, *args], strict=True))
    return replay(jaxpr.eqns, values, jaxpr.outvars, apply)[0].astype(out_dtype)


def _is_high(*avals: Any, product: Product) -> bool:
    """JAX 0.12 cannot lower a dot with an unreduced result, and rewrites it beforehand."""
    return product.stock.is_high(*avals, **product.params)


def _to_lojax(lhs: Any, rhs: Any, *, product: Product) -> jax.Array:
    if product.precision.is_scaled or product.precision is Precision.TF32:
        raise NotImplementedError(
            f"A {product.precision} matmul cannot leave its result unreduced. Use bf16 or f16 for "
            "this layer, or drop `reduced` and `unreduced` from its shardings."
        )
    lhs, rhs = (x.astype(product.operand_dtype) for x in (lhs, rhs))
    return product.bind_stock(lhs, rhs, preferred_element_type=product.out_dtype)


matmul_p.is_high = _is_high  # type: ignore[method-assign]
matmul_p.to_lojax = _to_lojax  # type: ignore[method-assign]
pe.partial_eval_jaxpr_custom_rules[matmul_p] = split_product
ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
batching.fancy_primitive_batchers[matmul_p] = _batch
