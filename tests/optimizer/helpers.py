import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpjax


def normal(seed, *shape, dtype=np.float32, scale=1.0):
    return jnp.asarray((scale * np.random.default_rng(seed).normal(size=shape)).astype(dtype))


def full(shape, value, dtype=np.float32):
    return jnp.asarray(np.full(shape, value, dtype))


def init(tx, params):
    return jax.jit(tx.init)(params)


def apply(tx, params, state, grads, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def stepper(tx):
    return jax.jit(lambda params, state, grads: apply(tx, params, state, grads))


def run(tx, params, gradient, steps):
    """The parameters and state after `steps` steps on `gradient(params, step)`, in one scan."""

    def step(carry, index):
        return apply(tx, *carry, gradient(carry[0], index)), None

    return jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), jnp.arange(steps))[0])(params)


def history(tx, grads):
    """`stats` after each of the scalar gradients."""

    def step(carry, gradient):
        carry = apply(tx, *carry, gradient)
        return carry, mpjax.stats(carry[1])

    scan = jax.jit(lambda p, grads: jax.lax.scan(step, (p, tx.init(p)), grads)[1])
    return jax.device_get(scan(np.float32(1), np.asarray(grads, np.float32)))


def wide(array):
    return np.asarray(array).astype(np.float64)


def raw(leaf):
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return leaf.dtype, leaf.shape, np.asarray(leaf).tobytes()


def assert_same_bits(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    for (path, a), b in zip(jax.tree.leaves_with_path(left), jax.tree.leaves(right), strict=True):
        assert raw(a) == raw(b), jax.tree_util.keystr(path)


def bytes_of(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
