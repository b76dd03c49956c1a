"""Differentiation under the loss scale."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._jaxpr.compat import is_unreduced, times
from mpjax._ops.identities import FEWEST_NARROW_GRADIENTS
from mpjax._optimizer.arrangements import check_arrangement, check_not_stuck
from mpjax._optimizer.guard import is_inexact
from mpjax._optimizer.state import Tree, find_state, scale_state
from mpjax._optimizer.weights import widen
from mpjax._training.arguments import (
    Argnums,
    differentiated,
    needs_nnx,
    nnx_grad,
    widened,
    without_other_leaves,
)
from mpjax._training.whole_step import run_step


def value_and_grad(
    fn: Callable[..., Any], opt_state: Tree, argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, with the backward pass run under the optimizer's loss scale.

    The loss and the gradients come back unscaled, and the gradients wide, so clipping and logging
    need no care. With scaling on, an overflow comes back as NaN, which clipping cannot hide.
    `fn` is handed widened parameters. NNX objects are treated as by `nnx.value_and_grad`. A leaf
    that is not floating has None for a gradient, and so has a Python float in an Equinox module.

    A gradient from anywhere else, such as `eqx.filter_value_and_grad`, has not been through the
    loss scale. The optimizer takes it as it is, but in f16 its small entries have underflowed.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> params = jnp.ones(2, jnp.float16)
        >>> opt_state = mpjax.optimizer(optax.adam(1e-3), "f32/f16").init(params)
        >>> loss, grads = mpjax.value_and_grad(lambda w: 1e-8 * w.sum(), opt_state)(params)
        >>> grads
        Array([1.e-08, 1.e-08], dtype=float32)

    Args:
        fn: Returns a scalar loss, or with `has_aux` a pair of that and anything else.
        opt_state: Anything that holds the state of one `optimizer` or `loss_scaling`: a chain's
            state, a `TrainState` or an `nnx.Optimizer`. Pass the current step's.
        argnums: The arguments to differentiate, as positions or `nnx.DiffState`s.
        has_aux: Whether `fn` returns a pair.

    Returns:
        A function of `fn`'s arguments that returns `fn`'s result and the gradients.
    """
    if not callable(fn):
        raise TypeError(
            f"The first argument must be the loss function, not a {type(fn).__name__}. "
            "Write mpjax.value_and_grad(loss_fn, opt_state)(params, ...)."
        )
    check_arrangement(opt_state)

    @functools.wraps(fn)
    def value_and_grad_fn(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        check_arrangement(opt_state, differentiated(argnums, args))
        is_stuck = check_not_stuck(opt_state)
        # Read at each call, since an nnx.Optimizer changes in place.
        state = scale_state(find_state(opt_state))
        scale = None if state.skipped is None else jnp.asarray(state.loss_scale)
        is_nnx = needs_nnx(argnums, args, kwargs)
        arrays = jax.tree.leaves((state, args, kwargs))
        is_compiled = any(isinstance(x, jax.core.Tracer) for x in arrays)
        wide = jnp.promote_types(state.wide.dtype, jnp.float32)

        def step(fn: Any, scale: jax.Array | None, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            @functools.wraps(fn)  # NNX reads the signature, to place keyword arguments.
            def scaled_fn(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
                result = fn(*args, **kwargs)
                loss = _loss_of(result, has_aux)
                if scale is not None:
                    loss = widen(loss, scale.dtype)
                    loss = loss * scale.astype(loss.dtype)
                return loss, result

            differentiate: Any = nnx_grad if is_nnx else jax.grad
            loss_fn, moving = (
                (scaled_fn, args) if is_nnx else without_other_leaves(scaled_fn, argnums, args)
            )
            with widened(argnums, tuple(moving), wide, by_reference=is_nnx) as wide_args:
                grads, result = differentiate(loss_fn, argnums=argnums, has_aux=True)(
                    *wide_args, **kwargs
                )
            return rounded(grads), result  # Here, so that a scan can stack them rounded.

        def rounded(grads: Any) -> Any:
            if state.wide.dtype == wide:
                return grads
            return jax.tree.map(lambda g: g.astype(gradient_dtype(g, state.wide.dtype)), grads)

        grads, result = run_step(
            step, fn, scale, (args, kwargs), has_nnx=is_nnx, is_compiled=is_compiled
        )
        if scale is not None:
            grads = rounded(jax.tree.map(lambda leaf: _unscale(leaf, scale), grads))
        if is_stuck is not None:  # A callback that raised would keep the step from being cached.
            loss = jnp.where(is_stuck, jnp.nan, _loss_of(result, has_aux))
            result = (loss, result[1]) if has_aux else loss
        return result, grads

    return value_and_grad_fn


def grad(
    fn: Callable[..., Any], opt_state: Tree, argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`value_and_grad` without the loss.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> params = jnp.ones(2)
        >>> opt_state = mpjax.optimizer(optax.adam(1e-3), "f16/f32").init(params)
        >>> mpjax.grad(lambda w: (w**2).sum(), opt_state)(params)
        Array([2., 2.], dtype=float32)

    Args:
        fn: As for `value_and_grad`.
        opt_state: As for `value_and_grad`.
        argnums: As for `value_and_grad`.
        has_aux: As for `value_and_grad`.

    Returns:
        A function that returns the gradients, or with `has_aux` the pair `(gradients, aux)`.
    """
    value_and_grad_fn = value_and_grad(fn, opt_state, argnums, has_aux)

    @functools.wraps(fn)
    def grad_fn(*args: Any, **kwargs: Any) -> Any:
        result, grads = value_and_grad_fn(*args, **kwargs)
        return (grads, result[1]) if has_aux else grads

    return grad_fn


def _loss_of(result: Any, has_aux: bool) -> Any:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError("With has_aux=True the function must return a pair: (loss, aux).")
    loss = result[0] if has_aux else result
    if not is_inexact(loss) or jnp.ndim(loss) != 0:
        found = jax.typeof(loss).str_short() if hasattr(loss, "dtype") else type(loss).__name__
        hint = " If it returns (loss, aux), pass has_aux=True." if is_pair and not has_aux else ""
        raise TypeError(f"The loss must be a floating scalar, not {found}.{hint}")
    return loss


def gradient_dtype(weight: Any, narrowest: Any) -> Any:
    """The dtype in which `value_and_grad` returns the gradient of `weight`."""
    wide = max(weight.dtype, narrowest, jnp.dtype(jnp.float32), key=lambda dtype: dtype.itemsize)
    is_large = weight.size >= FEWEST_NARROW_GRADIENTS and weight.ndim > 1
    return narrowest if is_large and wide == jnp.float32 else wide


@jax.jit
def _unscale(gradient: jax.Array, scale: jax.Array) -> jax.Array:
    gradient = widen(gradient, scale.dtype)
    inverse = 1 / scale.astype(gradient.dtype)
    gradient = times(gradient, inverse)
    if is_unreduced(jax.typeof(gradient)):  # Only linear steps take it. Infinity times 0 is NaN.
        return gradient + times(gradient, 0 * inverse)
    return jnp.where(jnp.isfinite(gradient), gradient, jnp.nan)
