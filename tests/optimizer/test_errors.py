import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from mpjax import LossScale

SGD = optax.sgd(1.0)
F32, F16 = {"w": np.ones(2048, np.float32)}, {"w": np.ones(2048, np.float16)}


def ours(policy="f16/f16", inner=SGD, **options):
    return mpjax.optimizer(inner, policy, **options)


def shapes_of_state(tx, params=F16):
    return jax.eval_shape(tx.init, params)


@pytest.mark.parametrize(
    "settings",
    [
        *({"initial": value} for value in (0, -1, np.nan, np.inf, 2.0**33, 2.0**-33, "8", True)),
        *({"growth": value} for value in (0.5, np.inf, np.nan)),
        *({"backoff": value} for value in (0, 1, 2, np.nan)),
        *({"growth_interval": value} for value in (0, 2.5, 2**31, np.nan, None)),
        {"hysteresis": 0},
        {"minimum": 0},
        {"maximum": 1e39},
    ],
    ids=str,
)
def test_impossible_scale_settings(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        LossScale(**settings)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inner": optax.adam}, TypeError, "Call it first"),
        ({"inner": "f16/f16", "policy": SGD}, TypeError, "first argument must be an optax"),
        ({"policy": "bf16"}, ValueError, "bf16/f32"),
        ({"loss_scale": 0}, ValueError, "DeepSpeed writes as 0, write loss_scale=True"),
        ({"state": "float16"}, ValueError, "not 'float16'.$"),
        ({"loss_scale": "dynamic"}, TypeError, "True or a mpjax.LossScale"),
        ({"loss_scale": LossScale}, TypeError, "True or a mpjax.LossScale"),
        ({"rounding": "stochastc"}, ValueError, "Did you mean 'stochastic'"),
        ({"state": jnp.int8}, ValueError, "None, 'bf16', 'int8'"),
        ({"seed": 1.5}, TypeError, "seed must be"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ours(**options)


@pytest.mark.parametrize(
    ("tx", "params", "error", "message"),
    [
        (ours("f64/f32"), F32, ValueError, "jax_enable_x64"),
        (mpjax.loss_scaling("f32/f16"), F16, ValueError, r'mpjax.optimizer\(.*"f32/f16"\)'),
        (ours(inner=ours()), F16, ValueError, "Remove the inner one"),
        (ours(trainable={"v": True}), F16, ValueError, "shaped like the parameters"),
        (ours(trainable={"w": "frozen"}), F16, TypeError, "True or False"),
        (ours(trainable=False), F16, ValueError, "nothing would be trained"),
        (ours(), {"w": np.ones(1, jnp.float8_e4m3fn)}, TypeError, "freeze it"),
    ],
)
def test_init_refuses(tx, params, error, message):
    with pytest.raises(error, match=message):
        shapes_of_state(tx, params)


@pytest.mark.parametrize(
    ("maker", "made_for", "params", "error", "message"),
    [
        (ours(), F16, None, ValueError, r"tx.update\(grads, opt_state, params\)"),
        (SGD, F16, F16, TypeError, "plain optax run"),
        (ours(), F32, F16, ValueError, r"does not suit the float16 parameter \['w'\]"),
        (ours(), F16, F32, ValueError, "does not suit the float32"),
        (ours(rounding="stochastic"), F16, F16, ValueError, "mpjax.convert"),
        (ours(loss_scale=False), F16, F16, ValueError, "loss scaling off"),
        (ours(inner=optax.trace(0.5), state="int8"), F16, F16, ValueError, "int8"),
    ],
)
def test_update_refuses(maker, made_for, params, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(ours().update, F32, shapes_of_state(maker, made_for), params)


@pytest.mark.parametrize("use", [mpjax.stats, lambda state: mpjax.grad(jnp.sum, state)])
@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "holds no loss scale"),
        (shapes_of_state(SGD), "holds no loss scale"),
        (ours(), "holds no loss scale"),
        (shapes_of_state(optax.partition({0: ours(), 1: ours()}, {"w": 0})), "holds 2 loss scales"),
    ],
)
def test_a_state_must_hold_one_scale(use, state, message):
    with pytest.raises(ValueError, match=message):
        use(state)


@pytest.mark.parametrize(
    ("fn", "has_aux", "message"),
    [
        (lambda w: w, False, "floating scalar, not float32"),
        (lambda w: w.argmax(), False, "floating scalar, not int32"),
        (lambda w: (w.sum(), w), False, "pass has_aux=True"),
        (jnp.sum, True, "must return a pair"),
        (F16, False, "must be the loss function"),
    ],
)
def test_bad_losses(fn, has_aux, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(lambda w: mpjax.grad(fn, ours().init(w), has_aux=has_aux)(w), F16["w"])


def test_bf16_moments_are_refused_where_they_would_be_rounded_to_nearest():
    state = shapes_of_state(ours(inner=optax.adam(1.0), state="bf16"))
    with pytest.raises(ValueError, match="has bf16 moments"):
        jax.eval_shape(ours(inner=optax.adam(1.0)).update, F32, state, F16)
    chosen = ours(inner=optax.adam(1.0, mu_dtype=jnp.bfloat16))
    _, state = jax.eval_shape(chosen.update, F32, shapes_of_state(chosen), F16)
    assert state.inner_state[0].mu["w"].dtype == jnp.bfloat16


def test_state_that_starts_as_an_integer_is_not_truncated():
    def update(grads, state, params):
        return grads, {"norm": optax.tree.norm(grads)}

    tx = ours(inner=optax.GradientTransformation(lambda _: {"norm": 0}, update))
    with pytest.raises(TypeError, match=r"state\['norm'\] is int32"):
        jax.eval_shape(tx.update, F32, shapes_of_state(tx), F16)
