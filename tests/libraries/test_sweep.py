"""What holds for linen, NNX, Equinox and Haiku alike, under every 16-bit policy."""

import functools
import io
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from tests.autocast.checks import error, strict
from tests.marks import slow_but
from tests.modules.helpers import matmuls
from tests.zoo.families import FAMILIES, LAYERS, WEIGHTS, X, Y, reference

NARROW_STORAGE = ("bf16/bf16", "f16/f16", "bf16/f16", "f16/bf16", "f32/bf16", "f32/f16")
POLICIES = slow_but(["f16/f16"], ["bf16/f32", "f16/f32", *NARROW_STORAGE])
STEPS, RATE = 40, 3e-3

pytestmark = pytest.mark.parametrize("family", slow_but(["equinox", "haiku"], FAMILIES))


def budget(policy):
    """For the relative error of a result or a gradient: eight roundings of the coarser part."""
    return 8 * 2.0 ** (-9 if "bf16" in policy else -12)


def squared_error(y):
    return ((y - Y) ** 2).mean()


def step_of(run, tx):
    def step(params, state, opt_state, x):
        def loss_fn(params):
            y, new = run.forward(params, state, x)
            return squared_error(y), new

        (loss, state), grads = mpjax.value_and_grad(loss_fn, opt_state, has_aux=True)(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), state, opt_state), (loss, grads)

    return strict(step)


@functools.cache
def trained(family, policy):
    run, tx = FAMILIES[family](policy), mpjax.optimizer(optax.adam(RATE), policy)
    step, history = step_of(run, tx), []
    first = carry = run.params, run.state, tx.init(run.params)
    for _ in range(STEPS):
        carry, found = step(*carry, X)
        history.append(found)
    return types.SimpleNamespace(run=run, step=step, first=first, last=carry, history=history)


@functools.cache
def trained_in_f32():
    """The first gradient and the losses of plain JAX and optax, with BatchNorm's scale and bias."""

    def loss_fn(params):
        weights, scale, bias = params
        h = X @ weights["first"]
        h = jnp.tanh((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5) * scale + bias)
        return squared_error(jnp.tanh(h @ weights["second"]) @ weights["head"])

    def step(carry, _):
        params, opt_state = carry
        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, opt_state = adam.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), loss

    adam, params = optax.adam(RATE), (WEIGHTS, jnp.ones(X.shape[1]), jnp.zeros(X.shape[1]))
    losses = jax.lax.scan(step, (params, adam.init(params)), length=STEPS)[1]
    return jax.jit(jax.grad(loss_fn))(params)[0], losses


def floats(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


@pytest.mark.thorough
@pytest.mark.parametrize("policy", POLICIES)
def test_training_follows_f32(family, policy):
    found, (gradient, losses) = trained(family, policy), trained_in_f32()
    assert 1e-5 < error(found.run.matrices(found.history[0][1]), gradient) < budget(policy)
    assert losses[-1] < losses[0] / 10
    np.testing.assert_allclose([loss for loss, _ in found.history], losses, rtol=2 * budget(policy))
    params, state, _ = found.last
    assert {x.dtype for x in floats(params)} == {mpjax.get_policy(policy).param_dtype}
    assert {x.dtype for x in floats(state)} == {np.dtype(np.float32)}


@pytest.mark.parametrize("policy", POLICIES)
def test_rules_set_compute_and_storage(family, policy):
    run = FAMILIES[family](policy, {"sec*": "f32/f32"})
    compute, storage = policy.split("/")
    assert matmuls(run.forward, run.params, run.state, X) == [compute, "f32", compute]
    stored = [str(mpjax.get_format(x.dtype)) for x in run.matrices(run.params).values()]
    assert stored == [storage, "f32", storage]
    y, _ = strict(run.forward)(run.params, run.state, X)
    assert y.dtype == jnp.float32 and error(y, reference(WEIGHTS, X)) < budget(policy)


@pytest.mark.parametrize("policy", POLICIES)
def test_batch_norm_comes_through_an_overflow(family, policy):
    found = trained(family, policy)
    too_large = np.full_like(X, np.inf)
    after, (loss, _) = found.step(*found.last, too_large)
    assert not np.isfinite(loss)
    if mpjax.get_policy(policy).needs_loss_scaling:
        assert mpjax.stats(after[2]).skipped
    else:  # With no loss scale, only the statistics are guarded.
        after = found.last[0], after[1], found.last[2]
    jax.tree.map(np.testing.assert_array_equal, after[:2], found.last[:2])
    (_, state, _), (loss, _) = found.step(*after, X + 1)
    assert np.isfinite(loss) and 0 < error(floats(state), floats(after[1])) < np.inf


@pytest.mark.thorough
@pytest.mark.parametrize("policy", POLICIES)
def test_a_checkpoint_continues_bit_for_bit(family, policy):
    found, file = trained(family, policy), io.BytesIO()
    np.savez(file, *(np.frombuffer(x.tobytes(), np.uint8) for x in jax.tree.leaves(found.last)))
    run = FAMILIES[family](policy)  # A new model must have the old one's structure.
    blank = run.params, run.state, mpjax.optimizer(optax.adam(RATE), policy).init(run.params)
    leaves, structure = jax.tree.flatten(blank)
    saved = np.load(io.BytesIO(file.getvalue())).values()
    restored = structure.unflatten(
        jnp.asarray(raw.view(x.dtype).reshape(x.shape))
        for raw, x in zip(saved, leaves, strict=True)
    )
    jax.tree.map(
        np.testing.assert_array_equal, found.step(*restored, X), found.step(*found.last, X)
    )


@pytest.mark.parametrize("policy", POLICIES)
def test_convert_brings_an_f32_run_over(family, policy):
    plain, run = FAMILIES[family](None), FAMILIES[family](policy, {"head": "f32/f32"})
    tx = mpjax.optimizer(optax.adam(RATE), policy, rounding="compensated")
    params, opt_state = mpjax.convert(
        plain.params, run.params, tx, optax.adam(RATE).init(plain.params)
    )
    assert jax.tree.structure(opt_state) == jax.tree.structure(tx.init(run.params))
    jax.tree.map(lambda a, b: np.testing.assert_equal(a.dtype, b.dtype), params, run.params)
    assert error(run.matrices(mpjax.master_weights(params, opt_state)), WEIGHTS) < 1e-6


@pytest.fixture
def raw(monkeypatch):
    """An input whose first feature is far larger than the rest, and weights that undo that."""
    sizes = np.where(np.arange(X.shape[1]) == 0, np.float32(2**40), np.float32(1))
    monkeypatch.setitem(WEIGHTS, "first", WEIGHTS["first"] / sizes[:, None])
    return X * sizes


@pytest.mark.thorough
@pytest.mark.parametrize("policy", POLICIES)
def test_tune_finds_and_cures_a_planted_underflow(family, policy, raw):
    plain, x = FAMILIES[family](None), raw
    arguments = (*plain.variables, x)
    tuning = mpjax.tune(
        plain.loss_fn, plain.model, *arguments, policy=policy, tolerance=0.03, progress=False
    )
    assert tuning.met and tuning.rules == (
        {"first": "f32/f32"} if "f16" in policy.split("/") else {}
    )
    after = FAMILIES[family](policy, tuning.rules)
    y, _ = strict(after.forward)(after.params, after.state, x)
    assert error(y, reference(WEIGHTS, x)) < budget(policy)


@pytest.mark.thorough
def test_inspect_names_the_underflow(family, raw):
    run = FAMILIES[family]("f16/bf16")
    report = mpjax.inspect(run.loss_fn, run.model, *run.variables, raw)
    assert list(report.modules) == ["first", "norm", "second", "head"]
    assert report.first_overflow is None and report.advice.rules == {"first": "f32/f32"}
    assert report.modules["head"].storage == {"bf16": 2 * WEIGHTS["head"].size}


def frozen_but_for_the_head(family, storage):
    name = {"equinox": "weight", "haiku": "w"}.get(family, "kernel")
    return FAMILIES[family](f"bf16/{storage}", {f"head/{name}": "bf16/f32"})


def test_inspect_gives_a_frozen_matrix_to_its_module_and_no_gradient(family):
    run = frozen_but_for_the_head(family, "int8")
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    report = mpjax.inspect(run.loss_fn, run.model, *run.variables, shape)
    assert list(report.modules) == ["first", "norm", "second", "head"]
    assert report.modules["first"].storage["i8"] == WEIGHTS["first"].size
    assert report.memory.gradients == 4 * (WEIGHTS["head"].size + 2 * X.shape[1])


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "tolerance"), [("int8", 0.02), ("nf4", 0.2)])
def test_frozen_matrices_stay_while_a_named_parameter_trains(family, storage, tolerance):
    run = frozen_but_for_the_head(family, storage)
    tx = mpjax.optimizer(optax.adam(RATE), f"bf16/{storage}")
    (params, _, _), (_, grads) = step_of(run, tx)(run.params, run.state, tx.init(run.params), X)
    old, new, thawed = map(run.matrices, (run.params, params, mpjax.master_weights(run.params)))
    for layer in LAYERS[:2]:
        assert set(old[layer]) == {f"{storage}_v1_codes", f"{storage}_v1_scales"}
        jax.tree.map(np.testing.assert_array_equal, new[layer], old[layer])
    assert 0 < error(thawed, WEIGHTS) < tolerance and (new["head"] != old["head"]).any()
    exact = jax.grad(lambda w: squared_error(reference(w, X)))(thawed)["head"]
    assert error(run.matrices(grads)["head"], exact) < budget("bf16")
