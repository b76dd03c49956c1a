"""`autocast`, and the entry through which `wrap` runs a module."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from mpjax._autocast.context import Context
from mpjax._autocast.interpreter import evaluate
from mpjax._autocast.origins import Origin
from mpjax._autocast.products import ambient_precision
from mpjax._autocast.scopes import finished_scope
from mpjax._autocast.tracing import is_traced, trace
from mpjax._policy.leaves import is_float_array
from mpjax._policy.policy import PolicyLike, PrecisionPolicy, get_policy
from mpjax._policy.roles import Fields, as_fields

Args = ParamSpec("Args")
Result = TypeVar("Result")


def autocast(
    fn: Callable[Args, Result], policy: PolicyLike, *, fields: Fields | None = None
) -> Callable[Args, Result]:
    """Makes a function run its matmuls and convolutions in the policy's compute precision.

    Their operands are rounded, in the backward pass too, and they accumulate in f32. All that
    lies between them is computed wide, so masks, norms and sums behave as in f32. The function
    is traced as by `jax.jit`, except that arguments and results may be any Python values.

    Example:
        >>> import jax.numpy as jnp
        >>> layer = autocast(lambda w, x: jnp.tanh(x @ w), "bf16/f32")
        >>> layer(jnp.ones((4, 4)), jnp.ones((2, 4))).dtype
        dtype('float32')

    Args:
        fn: Any JAX function. For a Flax module, use `wrap`.
        policy: Anything that `get_policy` takes. Of nested autocasts, the innermost wins.
        fields: The roles of named arguments and results. Those with a role are never narrowed.

    Returns:
        A function like `fn`. Its floating results have the policy's output dtype, except
        scalars and fields with a role, which stay wide.
    """
    if not callable(fn):
        raise TypeError(
            f"autocast takes the function first, as in autocast(fn, policy); got {fn!r}."
        )
    roles = as_fields({} if fields is None else fields)
    resolved = get_policy(policy)
    resolved.check_usable()

    def origin(path: Any) -> Origin:
        return Origin.INPUT | Origin.FIELD if roles.keeps_wide(path) else Origin.INPUT

    def finish(path: Any, leaf: Any) -> Any:
        if not is_float_array(leaf):
            return leaf
        stays_wide = leaf.ndim == 0 or roles.keeps_wide(path)
        return _cast(leaf, resolved.wide_dtype(leaf.dtype) if stays_wide else resolved.output_dtype)

    @functools.wraps(fn, updated=())
    def under_policy(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        context = Context(resolved, False, ambient_precision())
        result = _run(lambda args, kwargs: fn(*args, **kwargs), (args, kwargs), origin, context)
        return jax.tree.map_with_path(finish, result)

    return under_policy


def run_under(policy: PrecisionPolicy, fn: Callable, parameters: Any, *args: Any) -> Any:
    """`fn(parameters, *args)` under `policy`, with its results left wide."""

    def origin(path: Any) -> Origin:
        return Origin.PARAMETER if path[0].idx == 0 else Origin.INPUT

    return _run(fn, (parameters, *args), origin, Context(policy, True, ambient_precision()))


def _run(fn: Callable, args: tuple, origin: Callable[[Any], Origin], context: Context) -> Any:
    policy = context.policy
    policy.check_usable()
    leaves, structure = jax.tree.flatten_with_path(args)
    traced = [(path, leaf) for path, leaf in leaves if is_traced(leaf)]

    def on_wide_arrays(*arrays: Any) -> Any:
        wide = (_cast(x, policy.wide_dtype(x.dtype)) if is_float_array(x) else x for x in arrays)
        return fn(*structure.unflatten(next(wide) if is_traced(x) else x for _, x in leaves))

    arrays = [leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for _, leaf in traced]
    jaxpr, rebuild = trace(on_wide_arrays, arrays)
    with finished_scope():
        outputs = evaluate(
            jaxpr, arrays, tuple(origin(path) for path, _ in traced), context, is_outermost=True
        )
        return rebuild([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs])


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)
