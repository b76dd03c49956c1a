import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from mpjax._optimizer import grid
from tests.optimizer.helpers import apply, assert_same_bits, full, init, normal, run, stepper, wide

POLICIES = {"f32/bf16": jnp.bfloat16, "f32/f16": jnp.float16}
each_storage = pytest.mark.parametrize(("policy", "dtype"), POLICIES.items(), ids=["bf16", "f16"])
adding = functools.partial(mpjax.optimizer, optax.identity())


def every_value(dtype):
    """Every finite value, but for the bf16 ones whose differences f32 flushes to zero."""
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        size = np.abs(values.astype(np.float32))
    return values[np.isfinite(size) & ((size == 0) | (size > 1e-30))]


def one_step(tx, params, grads):
    return jax.jit(lambda p, g: apply(tx, p, tx.init(p), g))(params, grads)


@each_storage
def test_nearest_agrees_with_numpy_on_every_value_and_tie(policy, dtype):
    old = np.tile(every_value(dtype), 4)
    old = old[np.abs(old) < 0.4 * jnp.finfo(dtype).max]
    spacing = np.spacing(np.abs(old)).astype(np.float32) * (old != 0)
    update = spacing * np.random.default_rng(0).integers(-12, 13, len(old)).astype(np.float32) / 4
    new, _ = one_step(adding(policy, rounding="nearest"), old, update)
    np.testing.assert_array_equal(wide(new), wide((old.astype(np.float32) + update).astype(dtype)))


@each_storage
@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic"}])
def test_a_zero_update_moves_no_value(policy, dtype, options):
    old = every_value(dtype)
    new, _ = one_step(adding(policy, **options), old, np.zeros(len(old), np.float32))
    np.testing.assert_array_equal(wide(new), wide(old))


@each_storage
def test_weight_and_residual_follow_f32(policy, dtype):
    """Exactly, but that f16's subnormals resolve 2**-37."""
    start = (normal(0, 4096) * 10.0 ** np.linspace(-9, 3, 4096, dtype=np.float32)).astype(dtype)
    steps = normal(1, 50, 4096, scale=1e-3) * (np.abs(wide(start)).astype(np.float32) + 1e-7)
    params, state = run(adding(policy), start, lambda _, index: steps[index], 50)
    first = mpjax.master_weights(start, init(adding(policy), start))
    expected = functools.reduce(np.add, np.asarray(steps), np.asarray(first))
    budget = 0 if dtype == jnp.bfloat16 else 50 * 2.0**-37
    np.testing.assert_allclose(grid.join(params, state.residual), expected, rtol=0, atol=budget)
    assert np.all(np.abs(wide(params) - expected) <= wide(np.spacing(np.abs(params))) / 2 + budget)


LOSSLESS = [{}, {"rounding": "stochastic"}, {"state": "int8"}]


@each_storage
@pytest.mark.parametrize("options", LOSSLESS, ids=str)
@pytest.mark.filterwarnings("ignore:state='int8' saves nothing")
def test_small_steps_and_weight_decay_add_up(policy, dtype, options):
    decay = optax.masked(optax.add_decayed_weights(-1e-4), {"grows": False, "decays": True})
    params = {"grows": full(512, 1, dtype), "decays": full(512, 1, dtype)}

    def gradient(_, step):
        return {"grows": jnp.full(512, 1e-4) * (step < 1000), "decays": jnp.zeros(512)}

    params, _ = run(mpjax.optimizer(decay, policy, **options), params, gradient, 5000)
    summary = np.mean if "rounding" in options else np.asarray
    np.testing.assert_allclose(summary(wide(params["grows"])), 1.1, rtol=0.01)
    np.testing.assert_allclose(summary(wide(params["decays"])), 0.607, rtol=0.01)


def test_nearest_loses_small_steps():
    tx = adding("f32/f16", rounding="nearest")
    assert run(tx, full((), 1, np.float16), lambda *_: 1e-4, 1000)[0] == 1


def test_default_adam_on_f16_weights_takes_f32_steps():
    grads, adam = np.array([0, 1e-3, 1], np.float16), optax.adam(1e-3)
    params, _ = run(mpjax.optimizer(adam, "f16/f16"), full(3, 0, np.float16), lambda *_: grads, 5)
    expected, _ = run(adam, full(3, 0), lambda *_: np.float32(grads), 5)
    assert_same_bits(params, expected.astype(np.float16))


@each_storage
def test_stochastic_rounding_is_unbiased(policy, dtype):
    # The last four straddle zero, f16's subnormals, their upper edge and a power of two.
    targets = np.array([1.0003, -77.77, 3e-4, -1e-8, 1.3e-7, 6.1e-5, 1.9999], np.float32)
    count = 2**14
    grads = np.repeat(targets[:, None], count, 1)
    tx = adding(policy, rounding="stochastic")
    new, state = one_step(tx, np.zeros_like(grads, dtype), grads)
    assert state.residual is None
    for target, row in zip(targets, wide(new), strict=True):
        low, high = np.unique(row)
        assert low < target < high == wide(np.nextafter(dtype(low), dtype(np.inf)))
        standard_error = np.sqrt((target - low) * (high - target) / count)
        assert abs(row.mean() - target) < 4 * standard_error


@pytest.mark.thorough
def test_the_random_bits_repeat_and_differ_by_seed_step_leaf_and_neighbour():
    zeros = full((64, 64), 0, np.float16)
    params = {"a": zeros, "b": zeros}
    half_a_place = jax.tree.map(lambda leaf: full(leaf.shape, 2.0**-25), params)

    def coins(seed):
        tx = adding("f32/f16", rounding="stochastic", seed=seed)
        step = stepper(tx)
        first, state = step(params, init(tx, params), half_a_place)
        second, _ = step(params, state, half_a_place)
        return [np.asarray(leaf) > 0 for leaf in (first["a"], first["b"], second["a"])]

    first = coins(0)
    np.testing.assert_array_equal(first, coins(0))
    streams = [*first, *coins(1), np.roll(first[0], 1, 0), np.roll(first[0], 1, 1)]
    correlation = np.corrcoef(np.reshape(streams, (len(streams), -1))) - np.eye(len(streams))
    assert np.abs(correlation).max() < 4 / 64


@pytest.mark.parametrize("rounding", ["compensated", "stochastic", "nearest"])
def test_an_f16_weight_stops_at_the_end_of_its_range_and_says_so(rounding):
    tx = adding("f32/f16", rounding=rounding)
    params, step = jnp.array([65000, -65000, 1], jnp.float16), stepper(tx)
    params, state = step(params, init(tx, params), jnp.array([1e3, -1e18, 1]))
    np.testing.assert_array_equal(params, [65504, -65504, 2])
    assert mpjax.stats(state).saturated
    assert not mpjax.stats(state).skipped
    params, state = step(params, state, jnp.array([-1504.0, 1504, 0]))
    np.testing.assert_array_equal(params, [64000, -64000, 2])
    assert not mpjax.stats(state).saturated


def test_a_bf16_weight_does_not_round_to_infinity():
    largest = jnp.finfo(jnp.bfloat16).max
    tx = adding("bf16/bf16", rounding="stochastic")
    params, _ = one_step(tx, full(256, largest, jnp.bfloat16), full(256, 1e36))
    np.testing.assert_array_equal(wide(params), wide(largest))


def test_each_leaf_is_treated_by_its_own_dtype():
    dtypes = [np.float32, np.float16, jnp.bfloat16, np.complex64, np.int32]
    params = [*(full(2, 1, dtype) for dtype in dtypes), None]
    grads = jax.tree.map(lambda _: full(2, 2.0**-12), params)
    with jax.numpy_rank_promotion("raise"):
        new, state = run(adding("f32/f32", loss_scale=True), params, lambda *_: grads, 64)
    assert [leaf.dtype for leaf in new[:-1]] == dtypes
    assert [complex(leaf[0]) for leaf in new[:-1]] == [1 + 2**-6] * 4 + [1]
    assert len(jax.tree.leaves(state.residual)) == 2


@pytest.mark.parametrize("options", [{}, {"state": "int8"}, {"state": "bf16"}], ids=str)
def test_init_and_update_need_no_implicit_promotion(options):
    tx = mpjax.optimizer(optax.trace(0.9), "f16/f16", **options)

    def step(params):
        state = tx.init(params)
        return tx.update(mpjax.grad(jnp.sum, state)(params), state, params)

    with jax.numpy_dtype_promotion("strict"):
        updates, _ = jax.eval_shape(step, full((128, 128), 1, np.float16))
    assert updates.dtype == jnp.float32
