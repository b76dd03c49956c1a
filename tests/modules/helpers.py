import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mpjax._autocast.matmul import matmul_p
from mpjax._autocast.scopes import MODULE, read_mark

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)

_PRODUCT = re.compile(r"stablehlo\.(?:dot_general|convolution).*: \(tensor<(?:\d+x)*(\w+)>")


def matmuls(fn, *args):
    """The operand dtype of each matmul in the lowered `fn`, in order."""
    return _PRODUCT.findall(jax.jit(fn).lower(*args).as_text())


def matmul_modules(fn, *args):
    """The module path that each narrow matmul of `fn` is marked with, in order."""

    def visit(jaxpr, around):
        for eqn in jaxpr.eqns:
            mark = read_mark(eqn, MODULE)
            path = around if mark is None else mark
            if eqn.primitive is matmul_p:
                yield path
            for inner in core.jaxprs_in_params(eqn.params):
                yield from visit(inner, path)

    return list(visit(jax.make_jaxpr(fn)(*args).jaxpr, None))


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
