"""The ends of a program: what the model returns, and the loss that is taken of that."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.random_programs.drawing import BATCH, HIDDEN, WIDTH

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def _picked(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def _smoothed(logits, labels):
    return optax.softmax_cross_entropy(logits, 0.9 * jax.nn.one_hot(labels, HIDDEN) + 0.1 / HIDDEN)


def _ignoring(logits, labels):
    labels = jnp.where(labels % 4 == 0, -100, labels)
    return jnp.where(labels >= 0, _cross_entropy(logits, jnp.maximum(labels, 0)), 0)


def _with_banned_classes(logits, labels):
    return _picked(jnp.where(np.arange(HIDDEN) < HIDDEN - 8, logits, -jnp.inf), labels // 2)


def _distilled(logits, labels):
    teacher = jax.nn.softmax(jax.lax.stop_gradient(logits[..., ::-1]) / 2)
    return optax.softmax_cross_entropy(logits, teacher)


def _flattened(logits, labels):
    rows, labels_in_a_row = logits.reshape(-1, HIDDEN), labels.ravel()
    picked = jax.nn.log_softmax(rows)[jnp.arange(len(rows)), labels_in_a_row]
    return -picked.reshape(labels.shape)


def _with_set_labels(logits, labels):
    targets = jnp.zeros_like(logits).at[*np.indices(labels.shape), labels - 3].set(1)
    total = jnp.einsum("...tv,...tv->...", targets, jax.nn.log_softmax(logits))
    return jnp.broadcast_to(-total[..., None] / labels.shape[-1], labels.shape)


def _joined(logits, labels):
    terms = _picked(jnp.concatenate([logits, -logits]), jnp.concatenate([labels, labels // 2]))
    return terms.reshape(2, *labels.shape).mean(0)


def _in_halves(h, w):
    halves = jax.vmap(lambda x, w: x @ w, -2, -2)(jnp.stack([h, h], -2), w.reshape(WIDTH, 2, -1))
    return halves.reshape(*h.shape[:-1], HIDDEN)


def _convolved(h, w):
    x, layouts = h.reshape(-1, *h.shape[-2:]), ("NWC", "WIO", "NWC")
    logits = jax.lax.conv_general_dilated(x, w[None], (1,), "VALID", dimension_numbers=layouts)
    return logits.reshape(*h.shape[:-1], HIDDEN)


def _with_a_rule(backward):
    """A cross-entropy whose rule maps the logits' gradient for a cotangent of one, and its own."""

    def term(logits, labels):
        fn = jax.custom_vjp(lambda z, y: optax.softmax_cross_entropy(z, y))
        fn.defvjp(
            lambda z, y: (optax.softmax_cross_entropy(z, y), jax.nn.softmax(z) - y),
            lambda slope, g: (backward(slope, g[..., None]), None),
        )
        return fn(logits, jax.nn.one_hot(labels, HIDDEN, dtype=logits.dtype))

    return term


# Each gives a term for each token.
TERMS = {
    "integer labels": _cross_entropy,
    "picked": _picked,
    "smoothed": _smoothed,
    "labels in a dot": lambda z, y: jnp.vecdot(jax.nn.one_hot(y, HIDDEN), -jax.nn.log_softmax(z)),
    "rows of an identity": lambda z, y: optax.softmax_cross_entropy(z, jnp.eye(HIDDEN)[y - 3]),
    "stacked": lambda z, y: _cross_entropy(jnp.stack([z, -z]), jnp.stack([y, y // 2])).mean(0),
    "joined": _joined,
    "labels that are set": _with_set_labels,
    "codebooks": lambda z, y: sum(_picked(part, y // 4) for part in jnp.split(z, 4, -1)) / 4,
    "ignored labels": _ignoring,
    "banned classes": _with_banned_classes,
    "labels from the end": lambda z, y: _picked(z, y - HIDDEN),
    "shifted": lambda z, y: _cross_entropy(z[..., :-1, :], y[..., 1:]),
    "z-loss": lambda z, y: _cross_entropy(z, y) + 0.1 * jax.nn.logsumexp(z, -1) ** 2,
    "soft cap": lambda z, y: _cross_entropy(2 * jnp.tanh(z / 2), y),
    "focal": lambda z, y: (1 - jnp.exp(-(t := _picked(z, y)))) ** 2 * t,
    "entropy": lambda z, y: (jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1),
    "sigmoid": lambda z, y: jax.nn.softplus(z).mean(-1) - (z * jax.nn.one_hot(y, HIDDEN)).sum(-1),
    "centred over tokens": lambda z, y: _cross_entropy(z - z.mean(-2, keepdims=True), y),
    "softmax over tokens": lambda z, y: (jax.nn.log_softmax(z, -2) * jax.nn.one_hot(y, HIDDEN)).sum(
        -1
    ),
    "distilled": _distilled,
    "flattened": _flattened,
    "labels out of range": lambda z, y: jnp.where(y < 100, _picked(z, y + 200 * (y >= 100)), 0),
    "margin": lambda z, y: _picked(z, y) * jax.lax.stop_gradient(z.max(-1) - z.min(-1)) / 4,
    "against the next token": lambda z, y: _picked(z + jnp.roll(z, 1, -2) / 2, y),
    "summed along tokens": lambda z, y: _cross_entropy(z.cumsum(z.ndim - 2) / 4, y),
}
WITH_A_BACKWARD_RULE = {
    "a rule that doubles": _with_a_rule(lambda slope, g: 2 * slope * g),
    "a rule with a term of its own": _with_a_rule(lambda slope, g: slope * (g + 1 / 32)),
}
PRODUCTS = {
    "a matmul": jnp.matmul,
    "a batch of weights": _in_halves,
    "a 1x1 convolution": _convolved,
}
TOTALS = {
    "mean": lambda t: t.mean(),
    "weighted": lambda t: (t * (w := np.arange(t.shape[1]) % 3)).sum() / (2 * w.sum()),
    "preference": lambda t: jax.nn.softplus(t[0].mean() - t[1].mean()),
    "squared": lambda t: (t * t).mean() / 8,
}


class Ending(NamedTuple):
    """Each maps what the one before gives, and the last layer's arrays.

    Attributes:
        head: The model's last step.
        terms: Of the loss, for each example by itself. They are compared too.
        total: The loss.
    """

    head: Callable
    terms: Callable
    total: Callable


def projection(draw):
    cotangent = draw.input(draw.normal(BATCH, draw.length, WIDTH) / 32)
    return Ending(lambda h, _: h, lambda h, _: h, lambda h, a: (h * a[cotangent]).sum())


def head(draw, is_contained):
    """Logits that leave a container, or a model that only scores, are never chunked."""
    w, bias = draw.weight(WIDTH, HIDDEN), draw.weight(HIDDEN)
    has_bias, is_turned = draw.chance("bias"), draw.chance("transposed", 0.3)
    if is_turned:
        draw.weights[w] = draw.weights[w].T
    labels = draw.input(draw.rng.integers(HIDDEN, size=(BATCH, draw.length), dtype=np.int32))
    term = draw.choice("term", TERMS if "jvp" in draw.traits else TERMS | WITH_A_BACKWARD_RULE)
    total, has_outer_loss = draw.choice("total", TOTALS), "autocast" in draw.traits
    should_be_inside = is_contained or ("none" in draw.traits and not has_outer_loss)
    is_inside = draw.chance("terms inside the model", 0.85 if should_be_inside else 0.3)

    product = draw.choice("product", PRODUCTS)

    def last_step(h, a):
        logits = product(h, a[w].T if is_turned else a[w])
        logits = logits + a[bias] if has_bias else logits
        return term(logits, a[labels]) if is_inside else logits

    def terms(result, a):
        return result if is_inside else term(result, a[labels])

    return Ending(last_step, terms, lambda terms, _: total(terms))
