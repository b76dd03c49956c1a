import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mpjax
from tests.optimizer.helpers import apply, assert_same_bits, full, init, normal, wide


def through_f16(w, factor):
    """A loss whose gradient, `factor`, has to pass through f16."""
    return factor * w.astype(jnp.float16).astype(jnp.float32).sum()


def state_for(params, policy="f32/f16", **options):
    return init(mpjax.optimizer(optax.sgd(1.0), policy, **options), params)


@pytest.mark.parametrize("loss_scale", [None, False])
def test_a_gradient_of_1e_8_survives_f16_storage(loss_scale):
    params = full(3, 1, np.float16)
    state = state_for(params, loss_scale=loss_scale)
    loss, grads = jax.jit(mpjax.value_and_grad(lambda w: 1e-8 * w.sum(), state))(params)
    assert grads.dtype == loss.dtype == jnp.float32
    np.testing.assert_allclose(grads, 1e-8, rtol=1e-6)
    np.testing.assert_allclose(loss, 3e-8, rtol=1e-6)


def test_the_scale_carries_a_gradient_through_f16_compute():
    params = full(3, 1)
    assert not jax.jit(jax.grad(through_f16))(params, 1e-8).any()
    grads = jax.jit(mpjax.grad(through_f16, state_for(params, "f16/f32")))(params, 1e-8)
    np.testing.assert_allclose(grads, 1e-8, rtol=1e-3)


def test_four_gradients_of_300_clip_to_a_half_each():
    params, clip = full(4, 0, np.float16), optax.clip_by_global_norm(1.0)
    inside = mpjax.optimizer(optax.chain(clip, optax.sgd(1.0)), "f32/f16")
    ahead = optax.chain(clip, mpjax.optimizer(optax.sgd(1.0), "f32/f16"))

    @jax.jit
    def both(params):
        state = ahead.init(params)
        grads = mpjax.grad(lambda w: 300 * w.sum(), state)(params)
        return (
            apply(ahead, params, state, grads)[0],
            apply(inside, params, inside.init(params), full(4, 300, np.float16))[0],
        )

    np.testing.assert_array_equal(both(params), np.full((2, 4), -0.5))


def clipped_step(params, clip, loss_scale, factor):
    tx = optax.chain(clip, mpjax.optimizer(optax.sgd(0.1), "f16/f32", loss_scale=loss_scale))
    state = tx.init(params)
    return apply(tx, params, state, mpjax.grad(through_f16, state)(params, factor))


def test_clipping_does_not_depend_on_the_scale():
    step = jax.jit(clipped_step, static_argnums=(1, 2))
    clip = optax.clip_by_global_norm(1.0)
    steps = [step(full(4, 0), clip, scale, 0.125)[0] for scale in (1, 2**15)]
    assert_same_bits(*steps)
    np.testing.assert_allclose(steps[0], -0.0125)


def test_clipping_cannot_hide_an_overflow():
    params, state = jax.jit(clipped_step, static_argnums=(1, 2))(
        full(4, 1), optax.clip(1.0), True, 10.0
    )
    assert mpjax.stats(state).skipped
    np.testing.assert_array_equal(params, 1)


def test_plain_jax_grad_is_correct():
    tx = mpjax.optimizer(optax.sgd(0.125), "f16/f16")
    step = jax.jit(lambda w: apply(tx, w, tx.init(w), jax.grad(lambda w: (w**2).sum())(w))[0])
    np.testing.assert_array_equal(step(full(2, 1, np.float16)), 0.75)


def test_two_losses_keep_a_scale_each():
    tx = mpjax.optimizer(optax.sgd(1.0), "f16/f32")

    @jax.jit
    def scale_after(params, factor):
        state = tx.init(params)
        grads = mpjax.grad(through_f16, state)(params, factor)
        return mpjax.stats(apply(tx, params, state, grads)[1]).scale

    assert [scale_after(full(2, 1), factor) for factor in (1.0, 10.0)] == [2**15, 2**14]


def test_argnums_aux_and_keywords_work_as_in_jax():
    def fn(a, n, b, *, power):
        return (a * b**power).sum() * n, {"a": a}

    a, b = normal(0, 3, dtype=jnp.bfloat16), normal(1, 3, dtype=np.float16)
    state = state_for(b, loss_scale=1000)
    ours = jax.jit(mpjax.value_and_grad(fn, state, (0, -1), True))(a, 2, b, power=2)
    reference = jax.jit(jax.value_and_grad(fn, (0, -1), True))(
        np.float32(a), 2, np.float32(b), power=2
    )
    chex.assert_trees_all_equal_dtypes(ours, reference)
    chex.assert_trees_all_close(ours, reference, rtol=1e-6)
    grads, aux = jax.jit(mpjax.grad(fn, state, has_aux=True))(a, 2, np.float32(b), power=2)
    chex.assert_trees_all_close((grads, aux), (reference[1][0], reference[0][1]), rtol=1e-6)


@pytest.mark.parametrize("policy", ["f64/f64", "f64/f32", "f64/f16"])
def test_f64_policies_give_f64_gradients_and_state(x64, policy):
    params = full(2, 1, mpjax.get_policy(policy).param_dtype)
    tx = mpjax.optimizer(optax.adam(0.125), policy)

    @jax.jit
    def step(params):
        state = tx.init(params)
        grads = mpjax.grad(lambda w: w.sum() / 3, state)(params)
        return grads, *apply(tx, params, state, grads)

    grads, new, state = step(params)
    np.testing.assert_array_equal(grads, np.full(2, 1 / 3))
    assert optax.tree.get(state, "mu").dtype == jnp.float64
    assert mpjax.stats(state).scale.dtype == jnp.float32
    assert new.dtype == params.dtype
    np.testing.assert_allclose(new, 0.875, rtol=1e-6)


@pytest.mark.thorough
def test_a_linen_train_state_trains():
    model, x = nn.Dense(1, param_dtype=jnp.float16), normal(0, 32, 4)
    tx = mpjax.optimizer(optax.adam(0.05), "f32/f16")

    def step(state, _):
        def loss(params):
            return ((model.apply(params, x)[:, 0] - x.sum(1)) ** 2).mean()

        return state.apply_gradients(grads=mpjax.grad(loss, state)(state.params)), None

    @jax.jit
    def train():
        params = model.init(jax.random.key(0), x)
        state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        return jax.lax.scan(step, state, length=300)[0]

    kernel = train().params["params"]["kernel"]
    assert kernel.dtype == jnp.float16
    np.testing.assert_allclose(wide(kernel), 1, atol=1e-2)


class Net(nnx.Module):
    def __init__(self, width=4):
        self.kernel = nnx.Param(normal(0, 4, width, dtype=np.float16))
        self.adapter = nnx.LoRAParam(full(width, 1, np.float16))
        self.calls = nnx.BatchStat(full((), 0))

    def __call__(self, x):
        self.calls[...] += 1
        return x @ self.kernel[...] * self.adapter[...]


@pytest.mark.thorough
@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.slow), {"state": "int8"}])
def test_an_nnx_optimizer_trains_and_the_module_keeps_its_changes(options):
    model, x = Net(512), normal(1, 32, 4)
    tx = mpjax.optimizer(optax.adam(0.05), "f32/f16", **options)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = mpjax.value_and_grad(lambda m: (m(x) ** 2).mean(), optimizer)(model)
        assert grads["kernel"].dtype == jnp.float32
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(30)]
    assert losses[-1] < 0.01 * losses[0]
    assert model.kernel.dtype == jnp.float16
    assert model.calls[...] == 30
    assert mpjax.stats(optimizer).scale == 2**15


def test_nnx_filters_new_variables_and_failures():
    model, x = Net(), normal(1, 2, 4)
    state, before = state_for(full(1, 1)), model.adapter[...]

    def loss(model):
        model.seen = nnx.Intermediate(x)
        return 1e-9 * model(x).sum()

    grads = nnx.jit(mpjax.grad(loss, state, nnx.DiffState(0, nnx.LoRAParam)))(model)
    assert list(grads) == ["adapter"]
    expected = 1e-9 * (wide(x) @ wide(model.kernel[...])).sum(0)
    np.testing.assert_allclose(grads["adapter"][...], expected, rtol=1e-5)
    assert_same_bits(model.seen[...], x)

    with pytest.raises(ZeroDivisionError):
        mpjax.grad(lambda model: 1 / 0, state)(model)
    assert_same_bits(model.adapter[...], before)


def test_a_function_made_once_follows_an_nnx_optimizers_scale():
    model = Net()
    optimizer = nnx.Optimizer(model, mpjax.optimizer(optax.sgd(1.0), "f16/f16"), wrt=nnx.Param)
    grad = mpjax.grad(lambda m: through_f16(m.kernel[...], 3.0), optimizer)
    update = nnx.jit(nnx.Optimizer.update)
    for is_skipped in (True, False):
        update(optimizer, model, grad(model))
        assert mpjax.stats(optimizer).skipped == is_skipped


def test_an_eager_loss_may_branch_on_values_under_a_scale():
    state = mpjax.optimizer(optax.sgd(1.0), "f16/f32").init(1.0)
    assert mpjax.grad(lambda w: w * w if w > 0 else -w, state)(3.0) == 6


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("rows", [(4, 64), (1, 256)])
def test_the_gradient_of_a_picked_label_needs_no_scatter_and_is_the_same(rows, mode):
    x, w = jnp.sin(jnp.arange(256 * 32.0)).reshape(*rows, 32), jnp.ones((32, 256)) / 32
    labels = (jnp.arange(256) * 2 - 20).reshape(*rows, 1)  # Some are negative, and some too large.
    state = mpjax.optimizer(optax.sgd(1.0), "bf16/f32").init(w)

    def loss(w):
        picked = jnp.take_along_axis(mpjax.autocast(jnp.matmul, "bf16/f32")(x, w), labels, -1, mode)
        return jnp.nansum(picked)

    step = jax.jit(lambda w, state: mpjax.grad(loss, state)(w))
    assert "stablehlo.scatter" not in step.lower(w, state).as_text()
    np.testing.assert_array_equal(step(w, state), jax.jit(jax.grad(loss))(w))


def test_gradients_accumulate_in_a_scan_into_wide_zeros():
    """In f16, each of these gradients would be 0."""
    params = {"w": full(2, 1, jnp.float16)}
    grad_fn = mpjax.grad(lambda p, factor: through_f16(p["w"], factor), state_for(params))

    def accumulate(zeros):
        def add(total, factor):
            return optax.tree.add(total, grad_fn(params, factor)), None

        return jax.lax.scan(add, zeros, full(100, 1e-8))[0]

    total = accumulate(optax.tree.zeros_like(params, jnp.float32))
    np.testing.assert_allclose(total["w"], 1e-6, rtol=1e-3)
    with pytest.raises(TypeError, match="carry input and carry output must have equal types"):
        accumulate(optax.tree.zeros_like(params))
