"""Tracing a user's function to a graph, and explaining when that cannot be done."""

import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from mpjax._jaxpr.compat import varying_axes
from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Graph, Node, avals_of

NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_LIBRARIES = frozenset(
    {"jax", "flax", "equinox", "haiku", "numpy", "mpjax", *sys.stdlib_module_names}
)
# A leaked tracer fails later, in the user's code. JAX's message then quotes this name.
_NAME_IN_ERRORS = (
    "under_mpjax (which traces as jax.jit does: return an array, or hand it to jax.debug.callback, "
    "rather than store it outside)"
)


def is_traced(leaf: Any) -> bool:
    """Whether `leaf` is an array. NumPy's integer and bool scalars serve as sizes and flags."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        if not jax.dtypes.issubdtype(leaf.dtype, np.inexact):
            return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iub"
        return True
    return isinstance(leaf, jax.Array)


def trace(
    fn: Callable, args: Sequence[Any], *, keeps_ambient_precision: bool = False
) -> tuple[Graph, Callable[[list], Any]]:
    """The graph of `fn(*args)`, and a function that builds the result from the graph's outputs.

    Nothing is cached, so that a function whose closure has changed is never run stale.
    """
    shells = []

    def flat(*args: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(fn(*args))
        shells.append((structure, [None if is_traced(leaf) else leaf for leaf in leaves]))
        return [leaf for leaf in leaves if is_traced(leaf)]

    def rebuild(outputs: list[Any]) -> Any:
        structure, leaves = shells[0]
        arrays = iter(outputs)
        return jax.tree.unflatten(structure, [next(arrays) if x is None else x for x in leaves])

    flat.__name__ = flat.__qualname__ = _NAME_IN_ERRORS
    # An ambient precision would look the same as one that a matmul's author asked for.
    ambient = jax.config.jax_default_matmul_precision if keeps_ambient_precision else None
    with jax.default_matmul_precision(ambient):
        try:
            return read(jax.make_jaxpr(flat)(*args)), rebuild
        except NEEDS_A_VALUE as error:
            if not hasattr(error, "mpjax_advice"):  # An inner trace has explained it.
                advice = vars(error)["mpjax_advice"] = _advice(error)
                error.args = (f"{advice}\n\n{error}",)
            raise


def varying(fn: Callable[..., Any], args: Sequence[Any], moving: Collection[int]) -> Callable:
    """`fn(*args)` as a function of those at `moving` alone."""

    def call(*moved: Any) -> Any:
        changed = dict(zip(moving, moved, strict=True))
        return fn(*(changed.get(i, x) for i, x in enumerate(args)))

    return call


def trace_in_place_of(node: Node, fn: Callable) -> Graph:
    """The graph of `fn` on the operands of `node`, under its settings and inside its mesh."""
    avals: list[Any] = avals_of(node.inputs)
    graphs = []

    def run() -> None:
        with node.context.manager:
            graphs.append(trace(fn, avals)[0].pruned())

    mesh = avals[0].sharding.mesh
    # A `shard_map` that was traced earlier has taken its axes out of scope.
    if axes := set(mesh.manual_axes) - set(jax.sharding.get_abstract_mesh().manual_axes):
        outer = mesh.update_axis_types(dict.fromkeys(axes, jax.sharding.AxisType.Auto))
        options: Any = {"axis_names": axes, "check_vma": any(map(varying_axes, avals))}
        with jax.sharding.use_abstract_mesh(outer):
            jax.eval_shape(jax.shard_map(run, in_specs=(), out_specs=None, **options))
    else:
        run()
    return graphs[0]


def _advice(error: Exception) -> str:
    place = "this function"
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            place = f"{frame.f_code.co_filename}:{line}"
    return (
        f"mpjax traces the function as jax.jit does, so {place} cannot read the value of an array. "
        "Branch with jnp.where or jax.lax.cond, pass sizes and flags as Python values, or move "
        "that line out of the function or module that is under the policy."
    )
