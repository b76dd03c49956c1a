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
Shorten = Callable[[core.ClosedJaxpr], Body | None]


def with_shortcut(fn: Body, shorten: Shorten, operands: Sequence[Any]) -> list[Any]:
    """`fn(*operands)`, which may close over no traced value.

    `shorten` gives the second body from the jaxpr of the first, or None. It is asked again under
    `vmap`, which changes the sizes.
    """
    whole = jax.make_jaxpr(fn)(*operands)
    short = shorten(whole)
    shortcut = whole if short is None else jax.make_jaxpr(short)(*operands)
    params = {"whole": whole, "shortcut": shortcut, "shorten": shorten}
    return list(shortcut_p.bind_checked(shortcut, *operands, **params))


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


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = shortcut_p.bind(*operands, **params)
        return results, [None] * len(results)
    whole = core.jaxpr_as_fun(params["whole"])
    mapped = jax.vmap(whole, tuple(dims), spmd_axis_name=mesh_axis_of(axis))
    results = with_shortcut(mapped, params["shorten"], operands)
    return results, [0] * len(results)


def _lower(context: Any, *operands: Any, shortcut: Any, **_: Any) -> Any:
    return mlir.lower_fun(core.jaxpr_as_fun(shortcut), multiple_results=True)(context, *operands)


shortcut_p.def_impl(lambda *operands, whole, **_: core.jaxpr_as_fun(whole)(*operands))
shortcut_p.def_abstract_eval(lambda *avals, whole, **_: whole.out_avals)
ad.primitive_jvps[shortcut_p] = _jvp
batching.fancy_primitive_batchers[shortcut_p] = _batch
mlir.register_lowering(shortcut_p, _lower)
