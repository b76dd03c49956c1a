"""Checkpoints of format 1, read by this release and by a NumPy reader that follows the docs."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import mpjax
from tests.optimizer import stored
from tests.optimizer.helpers import stepper, wide

each_kind = pytest.mark.parametrize("kind", stored.KINDS)


@functools.cache
def adam_in_numpy(name, steps):
    weight, mu, nu = stored.start(np.float64)[name], 0, 0
    for step in range(1, steps + 1):
        gradient = wide(stored.gradient(step - 1)[name])
        mu, nu = 0.9 * mu + 0.1 * gradient, 0.999 * nu + 0.001 * gradient**2
        weight = weight - stored.RATE * mu / (1 - 0.9**step) / (
            np.sqrt(nu / (1 - 0.999**step)) + 1e-8
        )
    return {"weight": weight, "mu": mu, "nu": nu}


def read_weight(weight, residual):
    if residual is None:
        return wide(weight)
    toward = np.where(residual > 0, np.inf, -np.inf).astype(weight.dtype)
    gap = np.abs(wide(np.nextafter(weight, toward)) - wide(weight))
    return wide(weight) + gap * residual / 2.0 ** (8 * residual.itemsize)


def read_moment(moment, name):
    if "codes" not in moment:
        return wide(moment[name])
    codes, exponents = moment["codes"][name], moment["exponents"][name]
    if not isinstance(exponents, np.ndarray):
        return wide(codes)
    units = 2.0 ** (wide(exponents) - 127)
    for axis, length in enumerate(codes.shape):
        units = np.repeat(units, length // exponents.shape[axis], axis)
    return units * (wide(codes) ** 4 if codes.dtype == np.uint8 else wide(codes) * abs(wide(codes)))


def check(checkpoint, kind, steps):
    state, options = checkpoint["opt_state"], stored.KINDS[kind][1]
    adam = state["inner_state"]["0"]
    assert (state["scaling"]["version"], state["rounding_step"], adam["count"]) == (1, steps, steps)
    is_narrow = "state" in options
    for name in ["bias"] if "trainable" in options else ["bias", "kernel"]:
        expected = adam_in_numpy(name, steps)
        weight = read_weight(checkpoint["params"][name], (state["residual"] or {}).get(name))
        budget = 0.04 if "rounding" in options else 3e-4 if is_narrow else 1e-6
        np.testing.assert_allclose(weight, expected["weight"], rtol=0, atol=budget)
        for moment in ("mu", "nu"):
            budget = np.abs(expected[moment]).max() * (0.06 if is_narrow else 1e-4)
            np.testing.assert_allclose(
                read_moment(adam[moment], name), expected[moment], atol=budget
            )


@each_kind
def test_the_documented_layout_decodes_to_the_run(kind):
    check(serialization.msgpack_restore(stored.path_of(kind, 1).read_bytes()), kind, stored.STEPS)


@each_kind
@pytest.mark.cpu
def test_this_release_restores_and_continues_it(kind):
    tx, fresh = stored.template(kind)
    restored = serialization.from_bytes(fresh, stored.path_of(kind, 1).read_bytes())
    assert jax.tree.map(jax.typeof, restored) == jax.tree.map(jax.typeof, fresh)
    params, state = stepper(tx)(
        restored["params"], restored["opt_state"], stored.gradient(stored.STEPS)
    )
    continued = jax.device_get({"params": params, "opt_state": state})
    check(serialization.to_state_dict(continued), kind, stored.STEPS + 1)
    scale = {"f16": 2**14, "f32_static": 128}.get(kind[:3] if kind[:3] == "f16" else kind, 1)
    assert (mpjax.stats(state).scale, mpjax.stats(state).skipped_total) == (scale, scale > 1)


def test_loss_scaling_stores_the_same_scale_as_optimizer():
    saved = serialization.msgpack_restore(stored.path_of("f16_compensated", 1).read_bytes())
    tx = mpjax.loss_scaling("f16/f32")
    state = serialization.from_state_dict(tx.init(None), saved["opt_state"]["scaling"])
    assert tx.update(1.0, state)[1].calm_steps == stored.STEPS - stored.OVERFLOW_AT + 1


def test_a_later_format_is_refused():
    tx, params = mpjax.optimizer(optax.sgd(1.0), "f32"), np.ones(1, np.float32)
    state = optax.tree.set(tx.init(params), version=np.array(2, np.int32))
    for use in (
        lambda: tx.update(params, state, params),
        lambda: mpjax.convert(params, "f32", tx, state),
        lambda: mpjax.stats(state),
    ):
        with pytest.raises(ValueError, match="format version 2"):
            use()
