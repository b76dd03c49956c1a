"""Random bits for stochastic rounding.

They are a hash of the seed, the step, the leaf and the element's index, so they need no key from
the user, agree on every replica and mesh, and fuse into the update. Threefry would cost more than
the optimizer does.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_GOLDEN_RATIO = 0x9E3779B9
_WORD = 2**32


def _mix(word: Any) -> Any:
    """MurmurHash3's finalizer: each input bit flips each output bit about half the time."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _mix_constant(number: int) -> np.uint32:
    return _mix(np.array([(number + 1) * _GOLDEN_RATIO % _WORD], np.uint32))[0]


def step_key(seed: int, step: jax.Array) -> jax.Array:
    return _mix(_mix(jnp.asarray(step)) + _mix_constant(seed))


def fork(key: jax.Array, number: int) -> jax.Array:
    """The key of the `number`th consumer of `key`."""
    word = _mix_constant(number)
    return _fork(key, np.array([word, word ^ np.uint32(1)]))


@jax.jit
def _fork(key: jax.Array, words: jax.Array) -> jax.Array:
    """`_mix(key ^ words[0])`, read from memory by an index that the compiler does not know.

    It would put a plain constant into the kernels, and so compile each leaf's anew.
    """
    odd = key & 1
    return _mix(key ^ jax.lax.dynamic_index_in_dim(words, odd, keepdims=False) ^ odd)


def random_bits(key: jax.Array, shape: tuple[int, ...], count: int) -> jax.Array:
    """Uniform int32 values below `2**count`."""
    word = key
    for axis in range(len(shape)):
        stride = math.prod(shape[axis + 1 :]) * _GOLDEN_RATIO % _WORD
        word = word + jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
    return (_mix(word) >> (32 - count)).astype(jnp.int32)
