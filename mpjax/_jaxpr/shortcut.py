"""A call with two bodies of the same values. The second runs only if nothing differentiates it.

Reading a jaxpr gives the plain call of the first, so no pass or report meets the shortcut.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mpjax._jaxpr.compat import CheckedPrimitive, mesh_axis_of

shortcut_p = CheckedPrimitive("mpjax_shortcut")
Body = Callable[..., Sequence[Any]]


def with_shortcut(whole: Body, shortcut: Body, operands: Sequence[Any]) -> list[Any]:
    """`whole(*operands)`. Neither function may close over a traced value."""
    bodies = [jax.make_jaxpr(fn)(*operands) for fn in (whole, shortcut)]
    return list(shortcut_p.bind_checked(bodies[1], *operands, whole=bodies[0], shortcut=bodies[1]))


def jvp_of_perturbed(fn: Body, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` in the operands whose tangents are not symbolic zeros.

    A step that reads only the others, such as a callback, then needs no derivative.
    """
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)}

    def of_moving(moved: dict[int, Any]) -> Any:
        return fn(*(moved.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _jvp(primals: Any, tangents: Any, *, whole: Any, **_: Any) -> Any:
    return jvp_of_perturbed(core.jaxpr_as_fun(whole), primals, tangents)


def _batch(axis: Any, operands: Any, dims: Any, **bodies: Any) -> Any:
    if all(dim is None for dim in dims):
        results = shortcut_p.bind(*operands, **bodies)
        return results, [None] * len(results)
    whole, shortcut = (
        jax.vmap(core.jaxpr_as_fun(bodies[name]), tuple(dims), spmd_axis_name=mesh_axis_of(axis))
        for name in ("whole", "shortcut")
    )
    results = with_shortcut(whole, shortcut, operands)
    return results, [0] * len(results)


def _lower(context: Any, *operands: Any, shortcut: Any, **_: Any) -> Any:
    return mlir.lower_fun(core.jaxpr_as_fun(shortcut), multiple_results=True)(context, *operands)


shortcut_p.def_impl(lambda *operands, whole, **_: core.jaxpr_as_fun(whole)(*operands))
shortcut_p.def_abstract_eval(lambda *avals, whole, **_: whole.out_avals)
ad.primitive_jvps[shortcut_p] = _jvp
batching.fancy_primitive_batchers[shortcut_p] = _batch
mlir.register_lowering(shortcut_p, _lower)
