import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from mpjax import LossScale
from tests.optimizer.helpers import (
    apply,
    assert_same_bits,
    full,
    history,
    init,
    normal,
    run,
    stepper,
)

NAN, INF = np.nan, np.inf


def scaled(loss_scale, inner=None):
    return mpjax.optimizer(inner or optax.sgd(0.0), "f32/f32", loss_scale=loss_scale)


@pytest.mark.parametrize(
    ("policy", "scale"),
    [("f16/f32", 2**15), ("f32/f16", 2**15), ("bf16/bf16", 1), ("f32", 1), ("off", 1)],
)
def test_the_default_follows_the_policy(policy, scale):
    state = mpjax.optimizer(optax.sgd(1.0), policy).init(full(1, 1))
    assert mpjax.stats(state).scale == scale


def reference(settings, finites):
    scale, calm, streak, total = settings.initial, 0, 0, 0
    for finite in finites:
        stalled = not finite and scale == settings.minimum
        calm, streak, total = (calm + 1, 0, total) if finite else (0, streak + 1, total + 1)
        if calm == settings.growth_interval:
            scale, calm = min(scale * settings.growth, settings.maximum), 0
        if streak >= settings.hysteresis:
            scale = max(scale * settings.backoff, settings.minimum)
        yield scale, not finite, total, stalled


@pytest.mark.parametrize(
    "settings",
    [
        LossScale(initial=8, growth_interval=3, minimum=1, maximum=64),
        LossScale(
            initial=4,
            growth_interval=4,
            growth=4,
            backoff=0.25,
            hysteresis=2,
            minimum=0.25,
            maximum=256,
        ),
    ],
)
@pytest.mark.parametrize("make", [scaled, lambda settings: mpjax.loss_scaling("f32", settings)])
def test_the_scale_follows_a_plain_python_model(settings, make):
    finites = np.random.default_rng(0).random(600) > np.repeat([0.05, 0.6, 0.25], 200)
    seen = history(make(settings), np.where(finites, 1, [NAN, INF, -INF] * 200))
    np.testing.assert_array_equal(np.transpose(seen[:4]), list(reference(settings, finites)))
    assert {settings.minimum, settings.maximum} <= set(seen.scale)


def test_the_scale_stops_at_the_ceiling():
    _, state = run(scaled(True), full((), 1), lambda *_: 1.0, 250_000)
    assert mpjax.stats(state).scale == 2.0**32


def test_a_floor_below_one_is_kept():
    seen = history(scaled(LossScale(initial=1, minimum=0.01)), [NAN] * 20)
    assert seen.scale[-1] == np.float32(0.01)
    assert seen.stalled[-1]


@pytest.mark.parametrize("value", [1024, 1024.0, np.float16(1024), jnp.bfloat16, np.int64(1024)])
def test_a_scale_of_any_numeric_type_is_held_in_f32(value):
    value = jnp.bfloat16(1024) if value is jnp.bfloat16 else value
    for loss_scale in (value, LossScale(initial=value)):
        scale = mpjax.stats(scaled(loss_scale).init(full((), 1))).scale
        assert (scale, scale.dtype) == (1024, jnp.float32)
    assert hash(LossScale(initial=value)) == hash(LossScale(initial=1024))


def test_a_static_scale_skips_and_never_moves():
    seen = history(scaled(1), [1, NAN, 1e9, INF])
    assert list(seen.scale) == [1] * 4
    assert list(seen.skipped) == list(seen.stalled) == [False, True, False, True]


def test_a_gradient_whose_square_would_freeze_adam_is_skipped():
    assert list(history(scaled(True, optax.adam(1.0)), [1e19, 1e20]).skipped) == [False, True]


def test_200_nan_steps_show_as_stalled_and_the_next_step_is_right():
    tx, params, good = scaled(True, optax.adam(0.1)), normal(0, 3), normal(1, 3)
    after, state = run(tx, params, lambda *_: good * NAN, 200)
    assert jax.device_get(mpjax.stats(state)) == (1, True, 200, True, False)
    step = stepper(tx)
    after, state = step(after, state, good)
    assert_same_bits(after, step(params, init(tx, params), good)[0])
    assert not mpjax.stats(state).stalled


def through_f16(tx, factors):
    """Each step's gradient and `stats`, where the true gradient `factor` passes through f16."""

    def step(carry, factor):
        gradient = mpjax.grad(
            lambda w: factor * w.astype(jnp.float16).astype(jnp.float32), carry[1]
        )
        gradient = gradient(carry[0])
        carry = apply(tx, *carry, gradient)
        return carry, (gradient, mpjax.stats(carry[1]))

    scan = jax.jit(
        lambda p, factors: jax.lax.scan(step, (p, tx.init(p)), factors)[1],
        compiler_options={"xla_allow_excess_precision": False},
    )
    return jax.device_get(scan(np.float32(1), np.asarray(factors, np.float32)))


@pytest.mark.parametrize("make", [scaled, lambda _: mpjax.loss_scaling("f16/f32")])
@pytest.mark.parametrize(
    ("factors", "most_skipped"),
    [
        ([1e9] * 200, 45),
        ([NAN] * 10 + [1e-3] * 190, 0),
        ([NAN] * 40 + [1e-3] * 160, 1),
        ([NAN] * 100 + [1e-3] * 100, 0),
        ([NAN] * 102 + [1e-3] * 98, 1),
        ([NAN] * 100 + [1e9] * 100, 35),
        ([NAN, 1e-3] * 100, 25),
    ],
    ids=["large", "short run", "run", "stall", "stall at the floor", "stall, large", "every other"],
)
def test_each_step_that_is_taken_has_the_true_gradient(make, factors, most_skipped):
    gradients, seen = through_f16(make(True), factors)
    factors, taken = np.array(factors), ~seen.skipped
    np.testing.assert_allclose(gradients[taken], factors[taken], rtol=1e-3)
    assert (seen.skipped & np.isfinite(factors)).sum() <= most_skipped


def test_a_scale_that_nothing_stops_keeps_a_large_gradient():
    tx = scaled(LossScale(growth_interval=1), optax.sgd(2.0**-100))

    def step(carry, _):
        carry = apply(tx, *carry, mpjax.grad(lambda w: 2.0**100 * w, carry[1])(carry[0]))
        return carry, mpjax.stats(carry[1]).skipped

    (end, _), skipped = jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=40))(0.0)
    assert -end == (~skipped).sum() > 20  # From 2**28 on, the scaled gradient overflows f32.


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2048, 2**14], ids=["selected", "leaf by leaf"])
@pytest.mark.parametrize("options", [{}, {"state": "int8"}], ids=str)
def test_an_overflow_during_warm_up_moves_nothing(options, size):
    inner = optax.chain(optax.add_noise(0.1, 0.5, 0), optax.adamw(optax.linear_schedule(0, 1, 9)))
    tx = mpjax.optimizer(inner, "f16/f16", **options)
    params = {"large": normal(0, size, dtype=np.float16), "small": normal(1, 2)}
    grads = {"large": normal(2, size), "small": normal(3, 2)}
    step, state = stepper(tx), init(tx, params)
    for _ in range(3):
        params, state = step(params, state, grads)
    params = jax.tree.map(lambda leaf: leaf.at[0].set(-0.0), params)

    after, skipped = step(params, state, {**grads, "small": jnp.array([1, INF])})
    assert_same_bits((after, skipped[1:]), (params, state[1:]))
    assert mpjax.stats(skipped).scale == 2**14


def test_an_infinite_micro_batch_inside_is_dropped():
    tx = scaled(True, optax.MultiSteps(optax.sgd(1.0), 2))
    grads = jnp.array([1, INF, 3, 5, 7])
    assert run(tx, full((), 0), lambda _, step: grads[step], 5)[0] == -(2 + 6)


def test_a_partition_shares_one_scale_and_one_decision():
    inner = optax.partition({"a": optax.sgd(1.0), "b": optax.adam(1.0)}, ["a", "b"])
    params = [full(2, 1), full(2, 1)]
    after, state = run(scaled(True, inner), params, lambda *_: [full(2, 1), full(2, NAN)], 1)
    assert_same_bits(after, params)
    assert mpjax.stats(state).scale == 2**14


def test_loss_scaling_zeroes_an_overflow_and_momentum_moves_on():
    tx = optax.chain(mpjax.loss_scaling("f16/f32"), optax.sgd(1.0, momentum=0.5))
    grads = jnp.array([[1, 1], [1, NAN]])
    params, state = run(tx, full(2, 0), lambda _, step: grads[step], 2)
    np.testing.assert_array_equal(params, -1.5)
    assert jax.device_get(mpjax.stats(state)) == (2**14, True, 1, False, False)


@pytest.mark.thorough
def test_it_works_without_jit_and_stats_outlive_donation():
    tx, params = mpjax.optimizer(optax.sgd(0.5), "f16/f16"), full(2, 1, np.float16)
    params, state = apply(tx, params, tx.init(params), full(2, NAN))
    params, state = apply(tx, params, state, full(2, 1))
    np.testing.assert_array_equal(params, 0.5)
    seen = mpjax.stats(state)
    jax.jit(lambda p, s: apply(tx, p, s, p), donate_argnums=(0, 1))(params, state)
    assert (seen.scale, seen.skipped_total) == (2**14, 1)
