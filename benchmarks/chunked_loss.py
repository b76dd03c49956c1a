"""The expert's head and cross-entropy, in chunks of tokens, with no logit computed twice."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

CHUNKS = 4
FEWEST_CLASSES = 2**14


def _with_gradients(x: jax.Array, head: Any, labels: jax.Array) -> tuple[jax.Array, Any]:
    """The logits are in the dtype of `x`, and the weights' gradients are summed in f32."""
    narrow = optax.tree.cast(head, x.dtype)

    def step(totals: Any, chunk: Any) -> tuple[Any, jax.Array]:
        rows, own = chunk
        logits = (rows @ narrow["kernel"] + narrow.get("bias", 0)).astype(jnp.float32)
        is_label = own[:, None] == jnp.arange(logits.shape[-1])
        peak = logits.max(-1, keepdims=True)
        total = jnp.exp(logits - peak).sum(-1, keepdims=True)
        loss = (jnp.log(total) + peak).sum() - jnp.where(is_label, logits, 0).sum()
        cotangent = ((jnp.exp(logits - peak) / total - is_label) / labels.size).astype(x.dtype)
        cotangent = jax.lax.optimization_barrier(cotangent)
        of_head = {
            "kernel": jnp.dot(rows.T, cotangent, preferred_element_type=jnp.float32),
            "bias": cotangent.sum(0, jnp.float32),
        }
        terms = loss / labels.size, {name: of_head[name] for name in head}
        return jax.tree.map(jnp.add, totals, terms), cotangent @ narrow["kernel"].T

    zeros = jnp.zeros(()), optax.tree.zeros_like(head)
    chunks = x.reshape(CHUNKS, -1, x.shape[-1]), labels.reshape(CHUNKS, -1)
    (loss, of_head), of_x = jax.lax.scan(step, zeros, chunks)
    return loss, (of_x.reshape(x.shape), of_head)


@jax.custom_vjp
def chunked_loss(x: jax.Array, head: Any, labels: jax.Array) -> jax.Array:
    """The mean loss. `head` holds the parameters of an `nn.Dense`."""
    return _with_gradients(x, head, labels)[0]


def _backward(gradients: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda g: (cotangent * g).astype(g.dtype), gradients), None


chunked_loss.defvjp(_with_gradients, _backward)
