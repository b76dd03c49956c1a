"""A derivative that reads what was saved for it only once its cotangent is there.

A CPU drops barriers. It would recompute and decode all in the forward pass, and keep the results.
Only a transposition sees the cotangent, so the derivative is a primitive until it is transposed.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from mpjax._jaxpr.compat import mesh_axis_of, split_consts
from mpjax._jaxpr.shortcut import jvp_of_perturbed
from mpjax._jaxpr.tracing import varying
from mpjax._ops import taylor
from mpjax._ops.xla_workarounds import has_a_first_element, wait

_delayed_p = core.Primitive("mpjax_delayed")
_delayed_p.multiple_results = True


def delayed(linear: Callable, known: Sequence[Any], tangents: Any, is_late: Sequence[bool]) -> Any:
    """Returns `linear(known, tangents)`. Transposed, it holds back the arrays that are late."""
    operands = [*known, *jax.tree.leaves(tangents)]
    if not (any(is_late) and all(has_a_first_element(jax.typeof(x)) for x in operands)):
        return linear(known, tangents)
    traced, shapes = jax.make_jaxpr(linear, return_shape=True)(known, tangents)
    jaxpr, consts = split_consts(traced)
    if traced.effects or consts:
        return linear(known, tangents)
    jaxpr, is_read = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    results = _delayed_p.bind(
        *itertools.compress(operands, is_read),
        call=functools.partial(jax.core.eval_jaxpr, jaxpr, ()),
        avals=tuple(traced.out_avals),
        is_late=tuple(itertools.compress(is_late, is_read)),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*operands: Any, call: Callable, **_: Any) -> Any:
    return call(*operands)


def _transpose(cotangents: Any, *operands: Any, call: Callable, is_late: Any, **_: Any) -> Any:
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    if not given:
        return [None] * len(operands)
    real = [x for x in given.values() if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)]
    awaited = sorted(real, key=jnp.size)[-1:]
    known = [
        wait(x, *awaited, on=("cpu",)) if is_so else x
        for x, is_so in itertools.zip_longest(operands, is_late)
    ]
    of_linear = varying(
        lambda *xs: [y for i, y in enumerate(call(*xs)) if i in given], known, linear
    )
    results = jax.linear_transpose(of_linear, *linear.values())([*given.values()])
    return list(map(dict(zip(linear, results, strict=True)).get, range(len(operands))))


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return _delayed_p.bind(*operands, **params), [None] * len(params["avals"])
    call = jax.vmap(params["call"], tuple(dims), spmd_axis_name=mesh_axis_of(axis))
    results = delayed(lambda xs, _: call(*xs), operands, (), params["is_late"])
    return results, [0] * len(results)


_delayed_p.def_impl(_run)
_delayed_p.def_abstract_eval(lambda *_, avals, **__: avals)
ad.primitive_jvps[_delayed_p] = lambda primals, tangents, *, call, **_: jvp_of_perturbed(
    call, primals, tangents
)
ad.primitive_transposes[_delayed_p] = _transpose
batching.fancy_primitive_batchers[_delayed_p] = _batch
mlir.register_lowering(_delayed_p, mlir.lower_fun(_run, multiple_results=True))
taylor.define_as(_delayed_p, _run)
