"""Refs and callbacks act under a policy as they do without one: once, in order, on true values."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax.experimental import io_callback

import mpjax
from tests.autocast.checks import AROUND, BUDGET, W, X, error, matmuls, strict
from tests.devices import make_mesh
from tests.marks import slow_but
from tests.zoo import families
from tests.zoo.hosts import NnxWeighted, weighted


def under(policy, fn):
    return mpjax.autocast(fn, policy) if policy else fn


def value_and_grad(policy, fn):
    if policy is None:
        return jax.value_and_grad(fn)
    scale = 1024 if policy == "f16/f32" else None
    state = mpjax.optimizer(optax.sgd(1.0), policy, loss_scale=scale).init(W)
    return mpjax.value_and_grad(fn, state)


def assert_as_without(program, policy):
    """Each leaf by itself, so that a large one cannot hide a wrong one."""
    found, expected = (jax.tree.leaves(program(each)) for each in (policy, None))
    for actual, wanted in zip(found, expected, strict=True):
        assert np.array_equal(actual, wanted) or error(actual, wanted) < BUDGET[policy]


def layer(w, h):
    return jnp.tanh(h @ w)


def average(w, h, ref):
    h = layer(w, h)
    ref[...] = 0.5 * ref[...] + lax.stop_gradient(h)
    return layer(w, h)


def read_before_and_after_a_write(w, h, ref):
    before = ref[...]
    ref[...] = lax.stop_gradient(layer(w, h))
    return layer(w, h + before) * jnp.cos(ref[...])


def stream(w, h, _):
    own = jax.new_ref(h)
    for _ in range(2):
        own[...] += layer(w, own[...])
    return jax.freeze(own)


def rows_in_a_loop(w, h, _):
    own = jax.new_ref(jnp.zeros_like(h))

    def write(i, rows):
        own[jax.ds(24 * i, 24)] = layer(w, rows)
        return i + 1, None

    lax.scan(write, 0, h.reshape(2, 24, -1))
    return own[...] @ w


@jax.custom_vjp
def stash(ref, h):
    return h


def _stash_and_clip(ref, g):
    ref[...] += 1e3 * g
    return None, g.clip(-1e-3, 1e-3)


stash.defvjp(lambda ref, h: (h, ref), _stash_and_clip)


def stashed_gradient(w, h, ref):
    return layer(w, stash(ref, layer(w, h)))


def stash_in_a_matmuls_rule(w, h, ref):
    def backward(saved, g):
        ref, h, w = saved
        ref[...] += 1e3 * g
        return None, g @ w.T, h.T @ g

    matmul = jax.custom_vjp(lambda ref, h, w: h @ w)
    matmul.defvjp(lambda ref, h, w: (h @ w, (ref, h, w)), backward)
    return layer(w, matmul(ref, layer(w, h), w))


def count_in_a_jvp_rule(w, h, ref):
    def counted(ref, h, w):
        ref[...] += 1
        return h @ w

    matmul = jax.custom_jvp(counted)
    matmul.defjvp(lambda xs, ts: (counted(*xs), ts[1] @ xs[2] + xs[1] @ ts[2]))
    return layer(w, matmul(ref, layer(w, h), w))


USES = {
    fn.__name__: fn
    for fn in (
        average,
        read_before_and_after_a_write,
        stream,
        rows_in_a_loop,
        stashed_gradient,
        stash_in_a_matmuls_rule,
        count_in_a_jvp_rule,
    )
}
PLACES = {"by itself": lambda fn: fn, **AROUND}


def two_steps(policy, model, compile=strict):
    """`model(w, x, ref)` is under the policy."""
    ref = jax.new_ref(jnp.full(X.shape, 0.25))
    step = compile(lambda w, ref: value_and_grad(policy, lambda w: loss(w, ref))(w))

    def loss(w, ref):
        return (model(w, X, ref) ** 2).mean()

    return [(step(W, ref), ref[...]) for _ in range(2)]


@pytest.mark.thorough
@pytest.mark.parametrize("policy", slow_but(["f16/f32"], BUDGET))
@pytest.mark.parametrize("place", slow_but(["scan"], PLACES))
@pytest.mark.parametrize("use", USES)
def test_a_ref_holds_what_it_would_without_a_policy(use, place, policy):
    is_own = use in ("stream", "rows_in_a_loop") and place == "checkpoint"
    if is_own or ("stash" in use and place == "cond" and jax.__version_info__ < (0, 12)):
        pytest.skip("JAX itself cannot differentiate it")

    def model(w, x, ref):
        return PLACES[place](lambda h: USES[use](w, h, ref))(x)

    assert_as_without(lambda policy: two_steps(policy, under(policy, model)), policy)


@pytest.mark.thorough
@pytest.mark.parametrize("use", ["average", "stream", "stash_in_a_matmuls_rule"])
def test_refs_work_outside_jit(use):
    program = lambda policy: two_steps(policy, under(policy, USES[use]), lambda fn: fn)  # noqa: E731
    assert_as_without(program, "f16/f32")


@pytest.mark.parametrize("use", ["average", "stream", "stash_in_a_matmuls_rule"])
@pytest.mark.parametrize("over", ["vmap", "shard_map"])
def test_each_example_and_device_has_its_part_of_a_ref(over, use):
    mesh = make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    def program(policy):
        def step(w, x, start):
            ref = jax.new_ref(start)
            w = lax.pcast(w, "data", to="varying") if over == "shard_map" else w
            model = under(policy, USES[use])
            _, gradient = value_and_grad(policy, lambda w: (model(w, x, ref) ** 2).mean())(w)
            return gradient, ref[...]

        if over == "vmap":
            return strict(jax.vmap(step, (None, 0, 0)))(W, *[X.reshape(2, 24, -1)] * 2)
        specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P("data")}
        return strict(jax.shard_map(step, mesh=mesh, **specs))(W, X, X)

    assert_as_without(program, "f16/f32")


def test_both_passes_through_a_checkpoint_may_write_one_ref():
    """JAX then hands the backward checkpoint that ref twice."""

    def program(policy):
        counts = jax.new_ref(jnp.zeros(2, int))

        def count(position, h):
            counts[position] += 1
            return h

        identity = jax.custom_vjp(lambda h: h)
        identity.defvjp(lambda h: (h, None), lambda _, g: (count(1, g),))

        def loss(w):
            return jax.checkpoint(lambda h: layer(w, identity(count(0, layer(w, h)))))(X).sum()

        return strict(value_and_grad(policy, under(policy, loss)))(W), counts[...]

    assert_as_without(program, "bf16/f32")


def test_the_loss_scale_reaches_f16_behind_a_ref():
    """Unscaled, these cotangents are below f16's least number."""

    def loss(w):
        own = jax.new_ref(jnp.zeros_like(X))
        own[...] = (X @ w).astype(jnp.float16).astype(jnp.float32)
        return 2.0**-26 * own[...].sum()

    _, gradient = strict(value_and_grad("f16/f32", loss))(W)
    assert error(gradient, 2.0**-26 * X.T @ np.ones_like(X)) < 1e-5


def test_a_ref_in_a_rule_leaves_its_matmuls_narrow():
    model = mpjax.autocast(stash_in_a_matmuls_rule, "bf16/f32")
    ref = jax.new_ref(jnp.zeros_like(X))
    assert matmuls(jax.grad(lambda w: model(w, X, ref).sum()), W).keys() == {"bf16"}


def in_linen(fn, wrap):
    return lambda w, *args: wrap(weighted(fn, W.shape)).apply({"params": {"w": w}}, *args)


def in_nnx(fn, wrap):
    return lambda w, *args: wrap(NnxWeighted(fn, w))(*args)


def in_equinox(fn, wrap):
    class Model(eqx.Module):
        w: jax.Array
        ref: jax.Ref

        def __call__(self, x):
            return fn(self.w, x, self.ref)

    return lambda w, x, ref: wrap(Model(w, ref))(x)


def in_haiku(fn, wrap):
    model = hk.transform(lambda *args: fn(hk.get_parameter("w", W.shape, init=jnp.zeros), *args))
    return lambda w, *args: wrap(model).apply({"~": {"w": w}}, None, *args)


LIBRARIES = [in_linen, in_nnx, in_equinox, in_haiku]


@pytest.mark.thorough
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("use", ["average", "stash_in_a_matmuls_rule"])
def test_a_wrapped_model_may_be_given_a_ref(use, library):
    def program(policy):
        wrap = functools.partial(mpjax.wrap, policy=policy) if policy else lambda model: model
        return two_steps(policy, library(USES[use], wrap))

    assert_as_without(program, "f16/f32")


def test_an_nnx_model_may_keep_its_statistics_in_refs():
    def program(policy):
        model = nnx.with_vars(families.NnxNet(nnx.Rngs(0)), ref=True, only=nnx.BatchStat)
        model = mpjax.wrap(model, policy) if policy else model
        return strict(lambda model: model(families.X))(model), model.norm.var[...] - 0.9

    assert_as_without(program, "bf16/f32")


@pytest.mark.parametrize("policy", ["bf16/f32", "bf16/bf16"])
def test_a_closed_over_ref_is_written_once_by_each_call(policy):
    calls = jax.new_ref(jnp.zeros(32))

    def fn(w, x):
        calls[...] += 1
        return layer(w, x * calls[...])

    model = mpjax.autocast(fn, policy)
    for count, run in enumerate([model, jax.jit(model), model], 1):
        assert error(run(W, X), np.tanh(count * X @ W)) < BUDGET["bf16/f32"]
        np.testing.assert_array_equal(calls[...], count)


@pytest.mark.thorough
def test_inspect_leaves_the_callers_refs_as_they_were():
    closed_over, given = (jax.new_ref(jnp.ones_like(X)) for _ in range(2))

    def loss(fn, w, ref):
        h = jax.jit(lambda w: read_before_and_after_a_write(w, X, closed_over))(w)
        return (fn(w, h, ref) ** 2).mean()

    report = mpjax.inspect(
        loss, mpjax.autocast(read_before_and_after_a_write, "bf16/f32"), W, given
    )
    assert report.gradient_error < BUDGET["bf16/f32"]
    np.testing.assert_array_equal([closed_over[...], given[...]], 1)


CALLBACKS = {
    "debug": lambda fn, x: jax.debug.callback(fn, x, ordered=True),
    "io": lambda fn, x: io_callback(fn, None, lax.stop_gradient(x), ordered=True),
    "io, in f16": lambda fn, x: io_callback(fn, None, lax.stop_gradient(jnp.float16(x))),
}


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["by itself", "scan"])
@pytest.mark.parametrize("kind", CALLBACKS)
def test_callbacks_see_true_values_once_and_in_order(kind, place):
    def program(policy):
        seen = []

        def tap(name, x):
            CALLBACKS[kind](lambda x: seen.append((name, np.array(x))), x)
            return x

        def tapped(name):
            fn = jax.custom_vjp(lambda x: x)
            fn.defvjp(lambda x: (x, None), lambda _, g: (tap(-name, g),))
            return lambda x: fn(tap(name, x))

        def model(w, x):
            return PLACES[place](lambda h: tapped(2)(layer(w, tapped(1)(layer(w, h)))))(x)

        step = value_and_grad(policy, lambda w: (under(policy, model)(w, X) ** 2).sum())
        jax.block_until_ready(strict(step)(W))
        jax.effects_barrier()
        return sorted(seen, key=lambda each: each[0]) if "f16" in kind else seen

    assert_as_without(program, "f16/f32")
