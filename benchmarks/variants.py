"""One donated AdamW step of a workload, written in each of the ways that are compared.

```python
training = build(WORKLOADS["cpu"]["transformer"], "bf16/f32")
state, batch = training.arguments()
state, loss = training.step(state, batch)
```
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.dynamic_scale import DynamicScale

import mpjax
from benchmarks.chunked_loss import FEWEST_CLASSES, chunked_loss
from benchmarks.models import AttentionModel, Workload

PEERS = ("f32", "hand-bf16", "hand-f16", "expert", "expert-fp8", "jmp", "flax-fp8")
FP8_SCALES = "_overwrite_with_gradient"  # Flax's fp8 layers return new scales as their gradients.


class State(NamedTuple):
    params: Any
    others: dict[str, Any]  # The other collections, such as running statistics.
    opt_state: Any
    scale: DynamicScale | None = None


@dataclasses.dataclass(frozen=True)
class Training:
    """A jitted `step(state, batch) -> (state, loss)` that donates `state`, and its arguments."""

    step: Any
    initialise: Callable[[jax.Array], tuple[State, Any]]

    def arguments(self) -> tuple[State, Any]:
        return jax.jit(self.initialise)(jax.random.key(0))

    def abstract_arguments(self) -> tuple[State, Any]:
        return jax.eval_shape(self.initialise, jax.random.key(0))


def build(
    workload: Workload, variant: str, has_cudnn: bool | None = None, **options: Any
) -> Training:
    """The step for one of `PEERS`, or for mpjax if `variant` is a policy such as "bf16/f32".

    The expert is hand-tuned bf16 with JAX's own attention, through cuDNN on an NVIDIA GPU or if
    `has_cudnn`, and with a chunked loss for a large vocabulary. In fp8 it has Flax's layers, with
    delayed scaling. `options` go to `mpjax.optimizer`.
    """
    model, tx, scale = workload.model, optax.adamw(1e-3), None
    update = _plain_update
    if workload.clips:
        tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    if variant in ("expert-fp8", "flax-fp8"):
        model, update = model.clone(dot_general_cls=nn.Fp8DirectDotGeneralOp), _flax_fp8_update
    if variant in ("hand-bf16", "flax-fp8"):
        model = model.clone(dtype=jnp.bfloat16)
    elif variant in ("expert", "expert-fp8"):
        model = model.clone(dtype=jnp.bfloat16)
        if isinstance(model, AttentionModel):
            is_nvidia = "cuda" in jax.devices()[0].client.platform_version
            model = model.clone(
                kernel="cudnn" if (is_nvidia if has_cudnn is None else has_cudnn) else "xla",
                returns_head=len(workload.shape) == 2 and model.classes >= FEWEST_CLASSES,
            )
    elif variant == "hand-f16":
        model, update = model.clone(dtype=jnp.float16), _dynamic_scale_update
        scale = DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(2**15))
    elif variant == "jmp":
        update = _jmp_update
    elif variant != "f32":
        model, tx = mpjax.wrap(model, variant), mpjax.optimizer(tx, variant, **options)
        update = _mpjax_update

    def initialise(key: jax.Array) -> tuple[State, Any]:
        batch = workload.batch(key)
        others = dict(model.init(key, batch[0]))
        params = others.pop("params")
        return State(params, others, tx.init(params), scale), batch

    def loss_fn(params: Any, others: dict[str, Any], batch: Any) -> tuple[jax.Array, Any]:
        inputs, labels = batch
        logits, changed = model.apply({"params": params, **others}, inputs, mutable="batch_stats")
        if isinstance(logits, tuple):
            return chunked_loss(*logits, labels), others
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
        return losses.mean(), {**others, **changed}

    def step(state: State, batch: Any) -> tuple[State, jax.Array]:
        return update(loss_fn, tx, state, batch)

    return Training(jax.jit(step, donate_argnums=0), initialise)


def _apply(tx: Any, state: State, grads: Any, others: dict[str, Any]) -> State:
    updates, opt_state = tx.update(grads, state.opt_state, state.params)
    return State(optax.apply_updates(state.params, updates), others, opt_state)


def _plain_update(loss_fn: Callable, tx: Any, state: State, batch: Any) -> tuple[State, jax.Array]:
    differentiate = jax.value_and_grad(loss_fn, has_aux=True)
    (loss, others), grads = differentiate(state.params, state.others, batch)
    return _apply(tx, state, grads, others), loss


def _mpjax_update(loss_fn: Callable, tx: Any, state: State, batch: Any) -> tuple[State, jax.Array]:
    differentiate = mpjax.value_and_grad(loss_fn, state.opt_state, has_aux=True)
    (loss, others), grads = differentiate(state.params, state.others, batch)
    return _apply(tx, state, grads, others), loss


def _jmp_update(loss_fn: Callable, tx: Any, state: State, batch: Any) -> tuple[State, jax.Array]:
    import jmp

    cast = jmp.get_policy("params=float32,compute=bfloat16,output=float32").cast_to_compute
    return _plain_update(lambda p, others, b: loss_fn(cast(p), others, cast(b)), tx, state, batch)


def _dynamic_scale_update(
    loss_fn: Callable, tx: Any, state: State, batch: Any
) -> tuple[State, jax.Array]:
    differentiate = state.scale.value_and_grad(loss_fn, has_aux=True)
    scale, finite, (loss, others), grads = differentiate(state.params, state.others, batch)
    new = _apply(tx, state, grads, others)
    params, opt_state = optax.tree.where(
        finite, (new.params, new.opt_state), (state.params, state.opt_state)
    )
    return State(params, others, opt_state, scale), loss


def _flax_fp8_update(
    loss_fn: Callable, tx: Any, state: State, batch: Any
) -> tuple[State, jax.Array]:
    differentiate = jax.value_and_grad(loss_fn, argnums=(0, 1), has_aux=True)
    (loss, others), (grads, other_grads) = differentiate(state.params, state.others, batch)
    return _apply(tx, state, grads, {**others, FP8_SCALES: other_grads[FP8_SCALES]}), loss
