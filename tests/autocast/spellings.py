"""Arithmetic that is no layer, each in several equal spellings.

Each takes two matrices of one width, which may be close to a common centre, and then cancels.
"""

import jax
import jax.numpy as jnp
import numpy as np


def _length(x):
    return jnp.linalg.norm(x, axis=-1, keepdims=True)


def _unit(x):
    return x / _length(x)


def _squares(x):
    return (x * x).sum(-1, keepdims=True)


def _mean(x):
    return x.mean(-2, keepdims=True)


def _from_gram(both, count):
    gram = both @ both.mT
    diagonal = jnp.diagonal(gram, axis1=-2, axis2=-1)
    return (diagonal[..., None] + diagonal[..., None, :] - 2 * gram)[..., :count, count:]


def _shifted_exp(x):
    return jnp.exp(x - x.max(-1, keepdims=True))


SPELLINGS = {
    "squared distance": [
        lambda a, b: _squares(a) + _squares(b).mT - 2 * a @ b.mT,
        lambda a, b: -2 * (a @ b.mT) + _length(a) ** 2 + _length(b).mT ** 2,
        lambda a, b: (
            2 * ((0.5 * a * a).sum(-1)[..., None] + (b * (b / 2)).sum(-1)[..., None, :] - a @ b.mT)
        ),
        lambda a, b: (
            a @ (-2 * b).mT + jnp.einsum("...d,...d->...", b, b)[..., None, :] + _squares(a)
        ),
        lambda a, b: (
            a.shape[-1] * (jnp.square(a).mean(-1)[..., None] + (b**2.0).mean(-1)[..., None, :])
            - (a + a) @ b.mT
        ),
        lambda a, b: (a * a) @ jnp.ones((32, 1)) + _squares(b).mT - 2 * a @ b.mT,
        lambda a, b: (a[..., :32] * a[..., :32]).sum(-1)[..., None] + _squares(b).mT - 2 * a @ b.mT,
        lambda a, b: _from_gram(jnp.concatenate([a, b], -2), a.shape[-2]),
    ],
    "cosine distance": [
        lambda a, b: 1 - _unit(a) @ _unit(b).mT,
        lambda a, b: 1 - a @ b.mT / (_length(a) * _length(b).mT),
        lambda a, b: -(_unit(a) @ _unit(b).mT + -1),
        lambda a, b: a @ -b.mT * jax.lax.rsqrt(_squares(a)) * jax.lax.rsqrt(_squares(b)).mT + 1,
        lambda a, b: 1 - (_unit(a) @ _unit(b).mT)[..., None].max(-1),
        lambda a, b: jnp.ones(()) - jnp.clip(_unit(a) @ _unit(b).mT, -1, 1),
        lambda a, b: ((n := _length(a) * _length(b).mT) - a @ b.mT) / n,
        lambda a, b: 1 - jnp.cos(jnp.arccos(jnp.minimum(_unit(a) @ _unit(b).mT, 1))),
    ],
    "covariance": [
        lambda a, b: a.mT @ b / a.shape[-2] - _mean(a).mT * _mean(b),
        lambda a, b: (a.mT / a.shape[-2]) @ b + -_mean(a).mT * _mean(b),
        lambda a, b: a.mT @ b / a.shape[-2] - _mean(a).mT @ _mean(b),
        lambda a, b: (
            a.mT @ b / a.shape[-2] - jnp.einsum("...i,...j->...ij", a.mean(-2), b.mean(-2))
        ),
    ],
    "product of exponentials": [
        lambda a, b: (
            jnp.log(_shifted_exp(a) @ _shifted_exp(b).mT)
            + a.max(-1)[..., None]
            + b.max(-1)[..., None, :]
        ),
        lambda a, b: jnp.log(jnp.exp(a) @ jnp.exp(b).mT),
        lambda a, b: (
            jnp.log(jax.nn.softmax(a) @ jax.nn.softmax(b).mT)
            + jax.nn.logsumexp(a, -1)[..., None]
            + jax.nn.logsumexp(b, -1)[..., None, :]
        ),
    ],
}


def second_difference(grid):
    """The stencil for points that are spaced unevenly, so that no two of its rows are alike."""
    left, right = np.diff(grid)[:-1], np.diff(grid)[1:]
    bands = 2 / (left * (left + right)), -2 / (left * right), 2 / (right * (left + right))
    eye = np.eye(len(grid))
    return np.float32(sum(band[:, None] * eye[i : len(band) + i] for i, band in enumerate(bands)))
