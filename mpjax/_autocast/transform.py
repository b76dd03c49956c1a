"""`autocast`, and the entry through which `wrap` runs a module."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import chex
import jax
import jax.numpy as jnp

from mpjax._autocast.compat import warn_of_previews
from mpjax._autocast.context import Context
from mpjax._autocast.interpreter import evaluate
from mpjax._autocast.origins import Origin, Origins
from mpjax._autocast.products import ambient_precision
from mpjax._autocast.scopes import finished_scope
from mpjax._autocast.tracing import is_traced, trace
from mpjax._policy.leaves import is_float_array
from mpjax._policy.policy import PolicyLike, PrecisionPolicy, get_policy
from mpjax._policy.roles import Fields, as_fields

Args = ParamSpec("Args")
Result = TypeVar("Result")

# How JAX words a mismatch of dtypes: in an operation, and in a loop or a branch.
_DTYPE_CLASHES = ("same dtype", "equal types", "equal output types")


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


def run_under(policy: PrecisionPolicy, fn: Callable, parameters: chex.ArrayTree, *args: Any) -> Any:
    """`fn(parameters, *args)` under `policy`, with its results left wide."""

    def origin(path: Any) -> Origin:
        return Origin.PARAMETER if path[0].idx == 0 else Origin.INPUT

    return _run(fn, (parameters, *args), origin, Context(policy, True, ambient_precision()))


def _run(fn: Callable, args: tuple, origin: Callable[[Any], Origin], context: Context) -> Any:
    policy = context.policy
    policy.check_usable()
    warn_of_previews()
    leaves, structure = jax.tree.flatten_with_path(args)
    traced = [(path, leaf) for path, leaf in leaves if is_traced(leaf)]
    origins = tuple(origin(path) for path, _ in traced)
    arrays = [leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for _, leaf in traced]

    def on_arrays(arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        given = [next(remaining) if is_traced(leaf) else leaf for _, leaf in leaves]
        return fn(*jax.tree.unflatten(structure, given))

    jaxpr, rebuild = _trace_wide(on_arrays, arrays, origins, policy)
    with finished_scope():
        outputs = evaluate(jaxpr, arrays, origins, context, is_outermost=True)
        return rebuild([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs])


def _trace_wide(fn: Callable, arrays: list[Any], origins: Origins, policy: PrecisionPolicy) -> Any:
    """Traces `fn(arrays)` with as many of them wide as the dtypes written into it allow."""

    def widening(positions: frozenset[int]) -> Any:
        def widen(i: int, x: Any) -> Any:
            return x.astype(policy.wide_dtype(x.dtype)) if i in positions else x

        return trace(lambda *arrays: fn(itertools.starmap(widen, enumerate(arrays))), arrays)

    narrow = frozenset(
        i
        for i, x in enumerate(arrays)
        if is_float_array(x) and x.dtype != policy.wide_dtype(x.dtype)
    )
    try:
        return widening(narrow)
    except TypeError as error:
        if not any(words in str(error) for words in _DTYPE_CLASHES):
            raise
        parameters = frozenset(i for i in narrow if Origin.PARAMETER in origins[i])
        for fewer in [s for s in dict.fromkeys([parameters, frozenset()]) if s != narrow]:
            with contextlib.suppress(TypeError):
                traced = widening(fewer)
                warnings.warn(
                    f"Under '{policy}', the code fixes a dtype that clashes with wide inputs, so "
                    "some keep their own. Its matmuls follow the policy, but other work on those "
                    "inputs is not widened. Take that dtype from an input to avoid this. The "
                    f"clash: {str(error).splitlines()[0]}",
                    stacklevel=4,
                )
                return traced
        raise


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)
