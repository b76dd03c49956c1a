"""Runs a traced mixed-precision program with f32 in place of every 16-bit float.

That is the f32 reference, and it has the very products of the real program. So what one of them
would round can be looked at, or its rounding switched back on, with no second trace to match up.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mpjax._autocast.compat import scan_layout, split_consts
from mpjax._autocast.jaxprs import bind, cached_on_jaxpr, replay
from mpjax._autocast.matmul import matmul_p
from mpjax._autocast.operations import BODIES, PRODUCTS, bodies, is_cheap
from mpjax._tools.inspection.census import Address

Multiply = Callable[[Address, core.JaxprEqn, list[Any]], jax.Array]

_NARROW = (np.dtype(jnp.float16), np.dtype(jnp.bfloat16))
_HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
# Like the cheap operations, these take any floating dtype.
_GENERIC = (
    {"dynamic_slice", "dynamic_update_slice", "gather", "sort", "top_k"}
    | {"all_gather", "psum", "psum_invariant", "reshard", "sharding_constraint"}
    | {"device_put", "layout_constraint", "name", "optimization_barrier"}
)


def run(body: Any, args: Sequence[Any], multiply: Multiply, address: Address = ()) -> list[Any]:
    """Evaluates the jaxpr `body` wide, and leaves each of its products to `multiply`."""
    jaxpr, consts = split_consts(body)
    indices = {id(eqn): index for index, eqn in enumerate(jaxpr.eqns)}

    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        here, operands = (*address, indices[id(eqn)]), _widen(operands)
        if _is_product(eqn):
            return _widen([multiply(here, eqn, operands)])
        if not _changes(eqn):
            return bind(eqn, operands)
        if bodies(eqn) and eqn.primitive.name != "custom_linear_solve":
            return _run_nested(eqn, operands, multiply, here)
        return _widen(_run_simple(eqn, operands))

    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    return _widen(replay(jaxpr.eqns, values, jaxpr.outvars, apply))


def exact_product(eqn: Any, operands: list[Any]) -> jax.Array:
    """The product `eqn` of wide operands, in true f32 or wider."""
    if eqn.primitive is matmul_p:
        dtype = jnp.result_type(np.float32, *operands[:2])
        factors = [jnp.asarray(x).astype(dtype) for x in operands[:2]]
        result = eqn.params["product"].bind_stock(*factors, *operands[2:], precision=_HIGHEST)
        return result.astype(jnp.promote_types(eqn.outvars[0].aval.dtype, np.float32))
    written = eqn.params["preferred_element_type"]
    written = np.dtype(np.float32) if _is_narrow(eqn.outvars[0].aval) else written
    return bind(eqn, operands, precision=_HIGHEST, preferred_element_type=written)[0]


def rounded_product(eqn: core.JaxprEqn, operands: list[Any]) -> jax.Array:
    """The product `eqn` of wide operands, rounded as in the real program."""
    return _widen(bind(eqn, _as_traced(eqn, operands)))[0]


def _run_simple(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name == "convert_element_type" and _is_narrow(eqn.outvars[0].aval):
        return bind(eqn, operands, new_dtype=np.dtype(np.float32))
    if is_cheap(eqn) or name in _GENERIC or name.startswith("mpjax_"):
        return bind(eqn, operands)
    return bind(eqn, _as_traced(eqn, operands))  # Such as a kernel that is written for 16 bits.


def _run_nested(
    eqn: core.JaxprEqn, args: list[Any], multiply: Multiply, address: Address
) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    held = params["branches"] if name == "cond" else [params[key] for key in BODIES[name]]

    def call(number: int, *args: Any) -> list[Any]:
        return run(held[number], args, multiply, (*address, number))

    if name == "cond":
        branches = [lambda *args, n=n: call(n, *args) for n in range(len(held))]
        return lax.switch(args[0], branches, *args[1:])
    if name == "scan":
        start, count = scan_layout(eqn)

        def step(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            results = call(0, *args[:start], *carry, *items)
            return results[:count], results[count:]

        carry, items = args[start : start + count], args[start + count :]
        carry, stacked = lax.scan(step, carry, items, params["length"], params["reverse"])
        return [*carry, *stacked]
    if name == "while":
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]
        if params["cond_jaxpr"].out_avals[0].ndim:  # Under vmap, which `lax.while_loop` cannot say.
            return _widen(bind(eqn, _as_traced(eqn, args)))
        return lax.while_loop(
            lambda carry: call(0, *args[:middle], *carry)[0],
            lambda carry: call(1, *args[middle:end], *carry),
            args[end:],
        )
    if name == "shard_map":
        specs = {key: tuple(params[key]) for key in ("in_specs", "out_specs")}
        options = {"mesh": params["mesh"], "check_vma": params["check_vma"], **specs}
        axes = params["newly_manual_axes"]
        return list(
            jax.shard_map(lambda *xs: tuple(call(0, *xs)), axis_names=axes, **options)(*args)
        )
    is_recomputation = name == "remat2" and params["differentiated"] and params["prevent_cse"]
    if is_recomputation and not eqn.effects and not jax.sharding.get_abstract_mesh().manual_axes:
        args = lax.optimization_barrier(args)  # Or the memory that remat saves would be spent.
    return call(0, *args)


def _is_product(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is matmul_p or eqn.primitive.name in PRODUCTS


def _is_narrow(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype in _NARROW


def _changes(eqn: core.JaxprEqn) -> bool:
    if _is_product(eqn) or any(_is_narrow(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return True
    return any(map(_body_changes, bodies(eqn)))


@cached_on_jaxpr
def _body_changes(jaxpr: core.Jaxpr) -> bool:
    return any(map(_changes, jaxpr.eqns))


def _widen(values: Sequence[Any]) -> list[Any]:
    return [jnp.asarray(x).astype(np.float32) if _is_narrow(x) else x for x in values]


def _as_traced(eqn: Any, operands: list[Any]) -> list[Any]:
    return [
        jnp.asarray(x).astype(atom.aval.dtype) if _is_narrow(atom.aval) else x
        for atom, x in zip(eqn.invars, operands, strict=True)
    ]
