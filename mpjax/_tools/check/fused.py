"""The checks of fused attention and of the chunked loss, at sizes that reach each back end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend import core

from mpjax._formats import Precision
from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Node
from mpjax._modules import autocast
from mpjax._ops.attention import attention_p, describe_back_end
from mpjax._ops.chunked.primitive import chunk_count, chunked_p
from mpjax._optimizer import optimizer
from mpjax._tools.check.comparison import Outcome, error, errors, normal
from mpjax._tools.check.matmuls import BUDGETS
from mpjax._training import value_and_grad

_DEPTH = 64
# Several roundings follow one another.
_SLACK = 2.5


def _causal(scores: jax.Array) -> jax.Array:
    return jnp.where(jnp.tri(len(scores), dtype=bool), scores, -1e9)


def _windowed(scores: jax.Array) -> jax.Array:
    return jnp.where(jnp.tri(len(scores), k=-100, dtype=bool), -1e9, _causal(scores))


def _biased(scores: jax.Array, bias: jax.Array) -> jax.Array:
    return scores + bias + jnp.where(jnp.arange(len(scores)) < len(scores) - 9, 0, -1e9)


def _capped(scores: jax.Array) -> jax.Array:
    return _causal(5 * jnp.tanh(scores / 5))


STEPS: dict[str, Callable[..., jax.Array]] = {
    "causal": _causal,
    "windowed": _windowed,
    "biased": _biased,
    "soft-capped": _capped,
}


def attention(kind: str, precision: Precision) -> Outcome:
    def head(q: jax.Array, k: jax.Array, v: jax.Array, *bias: jax.Array) -> jax.Array:
        return jax.nn.softmax(STEPS[kind](q @ k.T / _DEPTH**0.5, *bias)) @ v

    def head_by_head(*arrays: jax.Array) -> jax.Array:
        return lax.map(jax.checkpoint(lambda arrays: head(*arrays)), arrays)

    heads, length = (4, 512) if _platform() == "cpu" else (16, 4096)
    shapes = [(heads, length, _DEPTH)] * 3
    if kind == "biased":  # At an odd length, which cuDNN needs padded.
        shapes = [*[(4, 197, _DEPTH)] * 3, (4, 197, 197)]
    arrays, ours = normal(*shapes), autocast(jax.vmap(head), f"{precision}/f32")
    node = _find(attention_p, ours, *arrays)
    avals = [atom.aval for atom in node.inputs]
    back_end = describe_back_end(node.params["spec"], avals, _platform()).partition(",")[0]
    least, most = BUDGETS[precision]
    return Outcome(back_end, *errors(ours, head_by_head, arrays), _SLACK * most, least)


def chunked_loss(precision: Precision) -> Outcome:
    tokens, classes = (1024, 4096) if _platform() == "cpu" else (4096, 32768)
    x, w = normal((tokens, _DEPTH), (_DEPTH, classes))
    arrays, policy = (x, w / _DEPTH**0.5), f"{precision}/f32"
    labels = np.arange(tokens) * 7 % classes

    def loss_fn(head: Callable[..., Any], arrays: Any) -> tuple[jax.Array, jax.Array]:
        losses = optax.softmax_cross_entropy_with_integer_labels(head(*arrays), labels)
        return losses.mean(), losses

    def ours(arrays: Any) -> Any:
        state = optimizer(optax.sgd(1.0), policy).init(arrays)
        narrow = functools.partial(loss_fn, autocast(jnp.matmul, policy))
        return value_and_grad(narrow, state, has_aux=True)(arrays)

    count = chunk_count(_find(chunked_p, ours, arrays).params["loop"], _platform())
    wide = functools.partial(loss_fn, functools.partial(jnp.matmul, precision="highest"))
    (_, losses), gradients = jax.jit(jax.value_and_grad(wide, has_aux=True))(arrays)
    (_, our_losses), our_gradients = jax.jit(ours)(arrays)
    found = error(our_losses, losses), error(our_gradients, gradients)
    return Outcome(f"{count} chunks", *found, _SLACK * BUDGETS[precision][1])


def _find(primitive: core.Primitive, fn: Callable[..., Any], *args: Any) -> Node:
    for node, _ in read(jax.make_jaxpr(fn)(*args)).walk():
        if node.op is primitive:
            return node
    raise LookupError(f"The program holds no {primitive}, so it was not fused.")


def _platform() -> str:
    client = jax.local_devices()[0].client
    return next(
        (name for name in ("cuda", "rocm") if name in client.platform_version), client.platform
    )
