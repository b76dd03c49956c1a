"""Timing one small transformer's train step."""

import functools
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from mpjax._formats import Precision
from mpjax._formats.devices import runs_natively
from mpjax._modules import wrap
from mpjax._optimizer import optimizer
from mpjax._policy import get_policy
from mpjax._tools.check.numerics import BUDGETS
from mpjax._training import value_and_grad

_ROUNDS = 7


class _Transformer(nn.Module):
    """One causal block, with as many classes as its MLP has features."""

    width: int
    dtype: Any = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        attend = nn.MultiHeadAttention(self.width // 64, dtype=self.dtype)
        x = nn.Embed(4 * self.width, self.width, dtype=self.dtype)(tokens)
        x += attend(norm()(x), mask=nn.make_causal_mask(tokens))
        x += dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x))))
        return dense(4 * self.width)(norm()(x)).astype(jnp.float32)


def sizes() -> tuple[int, int, int]:
    """The width, the batch and the length."""
    return (256, 4, 256) if jax.default_backend() == "cpu" else (1024, 8, 1024)


def time_steps() -> dict[str, tuple[float, int]]:
    """Returns the median seconds of a step, and the bytes of its temporary buffers.

    It times f32, hand-tuned 16 bits, `f32/f16`, and each narrow precision that can gain speed here.
    """
    native = [each for each in BUDGETS if each is not Precision.FP32 and runs_natively(each)]
    is_older = Precision.FP16 in native and Precision.BF16 not in native
    half = Precision.FP16 if is_older else Precision.BF16
    steps = {"f32": _compiled(), f"hand-tuned {half}": _compiled(dtype=half.jax_dtype)}
    steps["f32/f16"] = _compiled("f32/f16")
    steps |= {f"{each}/f32": _compiled(f"{each}/f32") for each in dict.fromkeys([half, *native])}
    rounds = [[timeit.timeit(f, number=1) for f, _ in steps.values()] for _ in range(1 + _ROUNDS)]
    medians = map(statistics.median, zip(*rounds[1:], strict=True))
    return {name: (next(medians), memory) for name, (_, memory) in steps.items()}


def _compiled(policy: str | None = None, dtype: Any = None) -> tuple[Callable[[], None], int]:
    width, *shape = sizes()
    model: Any = _Transformer(width, dtype)
    tokens = jax.random.randint(jax.random.key(0), shape, 0, 4 * width)
    params, tx = _initial_params(width), optax.adamw(1e-3)
    if policy:
        model, tx = wrap(model, policy), optimizer(tx, policy)
        params = get_policy(policy).cast_to_param(params)

    def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[::-1]).mean()

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        differentiate = value_and_grad(loss_fn, state) if policy else jax.value_and_grad(loss_fn)
        updates, state = tx.update(differentiate(params, tokens)[1], state, params)
        return optax.apply_updates(params, updates), state

    carry = jax.jit(lambda params: (params, tx.init(params)))(params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, tokens).compile()

    def advance() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(*carry, tokens))

    memory = compiled.memory_analysis()
    return advance, memory.temp_size_in_bytes if memory else 0


@functools.partial(jax.jit, static_argnums=0)
def _initial_params(width: int) -> Any:
    return _Transformer(width).init(jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
