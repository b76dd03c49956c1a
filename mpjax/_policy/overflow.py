"""Refusing a parameter that its storage dtype would make infinite, under `jit` too."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from mpjax._jaxpr.compat import takes_callbacks
from mpjax._jaxpr.fills import find_fills
from mpjax._policy.leaves import is_float_array

# Passes on its flags, and raises if one is set. It has no effect that JAX knows of, so parameters
# that nothing reads are still never computed, as when `init` is called for a cache alone.
refuse_p = core.Primitive("mpjax_refuse")


def without_overflow(
    convert: Callable[[Any], Any], tree: Any, name: Callable[[Any], str], may_call_python: bool
) -> Any:
    """`convert(tree)`, which must make no value infinite. `name` names a leaf by its key path.

    It is a `ValueError` where the value is known, and otherwise the compiled program fails.
    One that may not call Python, or cannot, as an exported one, fills the parameter with NaN.
    """
    given, structure = jax.tree.flatten(tree)
    with np.errstate(over="ignore"):
        cast = jax.tree.leaves(convert(tree))
    paths = jax.tree.leaves_with_path(tree)

    def error(i: int) -> str:
        return (
            f"{name(paths[i][0])} holds a value beyond the range of {cast[i].dtype}. Store it "
            "wider, with a rule or a policy such as 'f32/f32'."
        )

    at_risk = [i for i, pair in enumerate(zip(given, cast, strict=True)) if _loses_range(*pair)]
    traced = [i for i in at_risk if isinstance(given[i], jax.core.Tracer)]
    fills = dict(zip(traced, find_fills([given[i] for i in traced]), strict=True))
    unknown = [i for i in traced if None in fills[i]]
    with jax.core.eval_context():
        for i in sorted({*at_risk} - {*unknown}):
            known = np.array(list(fills[i])) if i in fills else given[i]
            check = _any_overflows if isinstance(known, jax.Array) else _overflows
            _refuse(check(known, cast[i].dtype), errors=(error(i),))
    if unknown:
        marked = [_marked(given[i], cast[i].dtype) for i in unknown]
        flags = [(~_bits(x) == 0).any() for x in marked]
        if may_call_python:
            flags = refuse_p.bind(*flags, errors=tuple(map(error, unknown)))
        for i, leaf, flag in zip(unknown, marked, flags, strict=True):
            cast[i] = jnp.where(flag, jnp.nan, leaf)  # This keeps the check in the program.
    return jax.tree.unflatten(structure, cast)


def _loses_range(old: Any, new: Any) -> bool:
    are_floats = is_float_array(old) and is_float_array(new)
    return are_floats and jnp.finfo(new.dtype).nexp < jnp.finfo(old.dtype).nexp


def _overflows(x: Any, dtype: np.dtype) -> Any:
    with np.errstate(over="ignore"):
        return (abs(x) < np.inf) & (abs(x.astype(dtype)) == np.inf)


@functools.partial(jax.jit, static_argnums=1)
def _any_overflows(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return _overflows(x, dtype).any()


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _marked(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x` in `dtype`, with the NaN whose bits are all set wherever it overflows, and only there.

    If the check read `x` itself, XLA would write out all the wide parameters at once.
    """
    bits = _bits(x.astype(dtype))
    ones = ~np.zeros((), bits.dtype)
    bits = jnp.where(_overflows(x, dtype), ones, jnp.minimum(bits, ones - 1))
    return lax.bitcast_convert_type(lax.optimization_barrier(bits), dtype)


_marked.defjvp(lambda dtype, xs, dxs: (_marked(*xs, dtype), dxs[0].astype(dtype)))


def _refuse(*flags: Any, errors: Sequence[str]) -> Sequence[Any]:
    for flag, error in zip(flags, errors, strict=True):
        if flag.any():
            raise ValueError(error)
    return flags


def _lower(context: Any, *flags: Any, errors: Sequence[str]) -> Sequence[Any]:
    """Every device calls the host: `pure_callback` would fail on one, and hang the others."""
    if not takes_callbacks(context):
        return flags
    refuse, avals = functools.partial(_refuse, errors=errors), context.avals_in
    options: Any = {"has_side_effect": False, "returns_token": False}
    return mlir.emit_python_callback(context, refuse, None, flags, avals, avals, **options)[0]


def _pass_on(flags: Any, tangents_or_dims: Any, **params: Any) -> Any:
    return refuse_p.bind(*flags, **params), tangents_or_dims


def _without_unused(used: list[bool], *others: Any) -> Any:
    eqn = others[-1]  # JAX 0.12 passes which operands are live before it.
    flags, results, errors = (
        list(itertools.compress(each, used))
        for each in (eqn.invars, eqn.outvars, eqn.params["errors"])
    )
    kept = eqn.replace(invars=flags, outvars=results, params={"errors": tuple(errors)})
    return used, kept if flags else None


refuse_p.multiple_results = True
refuse_p.def_impl(_refuse)
refuse_p.def_abstract_eval(lambda *avals, **_: avals)
ad.primitive_jvps[refuse_p] = batching.primitive_batchers[refuse_p] = _pass_on
partial_eval.dce_rules[refuse_p] = _without_unused
mlir.register_lowering(refuse_p, _lower, cacheable=False)
