import re

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._jaxpr.control import read

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)

_MATMUL = re.compile(r"stablehlo\.(?:dot_general|convolution).*: \(tensor<(?:\d+x)*(\w+)>")


def matmuls(fn, *args):
    """The operand dtype of each matmul in the lowered `fn`, in order."""
    return _MATMUL.findall(jax.jit(fn).lower(*args).as_text())


def matmul_modules(fn, *args):
    """The module path that each narrow matmul of `fn` is marked with, in order."""
    graph = read(jax.make_jaxpr(fn)(*args))
    return [node.record.module for node, _ in graph.walk() if node.name == "matmul"]


def dtypes(tree):
    """The set of dtype names in `tree`."""
    return {str(leaf.dtype) for leaf in jax.tree.leaves(tree)}


def init(model, *args, **kwargs):
    return jax.jit(lambda: model.init(KEY, *args, **kwargs))()


def abstract_init(model, *args, **kwargs):
    return jax.eval_shape(lambda: model.init(KEY, *args, **kwargs))


def assert_close(actual, expected, tolerance=1e-6):
    """Checks the structure, and the error of each leaf relative to its norm."""
    np.testing.assert_equal(jax.tree.structure(actual), jax.tree.structure(expected))
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) + 1e-7
