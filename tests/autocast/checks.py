"""What the tests read from a lowered program, and how they compare numbers."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Relative error in norm. A matmul's rounding costs about 2**-9 in bf16 and 2**-12 in f16.
BUDGET = {"bf16/f32": 2e-2, "f16/f32": 3e-3}

_MATMUL = re.compile(r"(?:dot_general|convolution|ragged_dot).*: \(tensor<(?:[\d?]+x)*(\w+)>")


def matmul_dtypes(text):
    return dict(collections.Counter(_MATMUL.findall(text)))


def matmuls(fn, *args):
    """How many matmuls of the jitted `fn` take each dtype."""
    return matmul_dtypes(jax.jit(fn).lower(*args).as_text())


def error(actual, expected):
    actual, expected = (
        np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def rounded(x, dtype):
    """`x` as f64, after NumPy has rounded it to `dtype`."""
    return np.asarray(x).astype(dtype).astype(np.float64)


W, X = normal(32, 32, scale=32**-0.5), normal(48, 32, seed=1)


def strict(fn):
    """`jit` with every rounding really done. By default the CPU's compiler drops some."""
    return jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})


def _in_a_loop(fn):
    return lambda x: lax.map(fn, x[None])[0]


def _in_a_branch(fn):
    def other(x):
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, x))

    return lambda x: lax.cond(x.ravel()[0] < np.inf, fn, other, x)


# Ways to run a function of one array that change nothing.
AROUND = {"jit": jax.jit, "checkpoint": jax.checkpoint, "scan": _in_a_loop, "cond": _in_a_branch}
