"""A user's own error is raised as it is, and soon."""

import traceback

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import mpjax
from tests.zoo.hosts import NnxWeighted, weighted

POLICY = "f16/f16"
W = jnp.ones((32, 32), jnp.float16)


def in_linen(fn):
    return lambda x: mpjax.wrap(weighted(fn, W.shape), POLICY).apply({"params": {"w": W}}, x)


def in_nnx(fn):
    model = NnxWeighted(fn, W)
    model.cache = nnx.Cache(W)
    return mpjax.wrap(model, POLICY, {"w": "f16/f16"})


def in_equinox(fn):
    class Model(eqx.Module):
        w: jax.Array

        def __call__(self, x):
            return fn(self.w, x)

    return mpjax.wrap(Model(W), POLICY)


def in_haiku(fn):
    model = hk.transform(lambda x: fn(hk.get_parameter("w", W.shape, init=jnp.ones), x))
    return lambda x: mpjax.wrap(model, POLICY).apply({"~": {"w": W}}, None, x)


def in_function(fn):
    return lambda x: mpjax.autocast(fn, POLICY)(W, x)


def in_two_policies(fn):
    return mpjax.autocast(in_nnx(fn), POLICY)


WAYS = [in_linen, in_nnx, in_equinox, in_haiku, in_function, in_two_policies]
BUGS = {
    "matmul": lambda w, x: x[:, :5] @ w,
    "carry": lambda w, x: jax.lax.scan(lambda x, _: (x[1:] @ w, None), x, length=2)[0],
    "mixed dtypes": lambda w, x: jax.vmap(jnp.add)(x[1:], (x @ w).astype("float32")),
}


@pytest.mark.parametrize("is_differentiated", [False, True])
@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("way", WAYS)
def test_a_shape_bug_is_raised_after_at_most_two_runs(way, bug, is_differentiated):
    runs = []

    def broken(w, x):
        runs.append(None)
        return BUGS[bug](w, x)

    model, state = way(broken), mpjax.optimizer(optax.sgd(1.0), POLICY).init(W)
    step = mpjax.value_and_grad(lambda x: model(x).sum(), state) if is_differentiated else model
    with pytest.raises((TypeError, ValueError), match=r"shape|sizes") as caught:
        jax.eval_shape(lambda x: step(x), W)
    assert len(runs) <= 2 and "same rules" not in str(getattr(caught.value, "__notes__", ""))
    assert "broken" in [frame.name for frame in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize("way", WAYS)
def test_a_leaked_tracer_is_told_its_cure(way):
    log = []
    way(lambda w, x: log.append(x + 1) or x)(W)
    with pytest.raises(jax.errors.UnexpectedTracerError, match=r"mpjax.*jax\.debug\.callback"):
        log[0] * 2


def test_an_assertion_on_a_dtype_is_a_clash_and_no_bug():
    def with_kernel(w, x):
        assert (x @ w).dtype == jnp.float16
        return jax.pure_callback(abs, x, x @ w)

    assert jax.eval_shape(lambda x: in_nnx(with_kernel)(x), W.astype(jnp.float32)).shape == W.shape
