"""Wrapped Haiku functions, most of them of Haiku's own layers."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.autocast.checks import BUDGET, error, normal, strict
from tests.marks import slow_but
from tests.modules.helpers import KEY, dtypes, matmul_modules, matmuls
from tests.reading import is_fused, static_report
from tests.zoo.families import haiku_net

X = normal(16, 64, seed=1)
INIT = hk.initializers.VarianceScaling()


def mlp(x):
    return hk.nets.MLP([64, 64], activation=jnp.tanh)(x)


def value_and_grad(model, params, state, x):
    def loss(params):
        y, new = model.apply(params, state, KEY, x)
        return (y * normal(*y.shape, seed=9)).sum(), (y, new)

    grads, (y, new) = strict(jax.grad(loss, has_aux=True))(params)
    return (y, new), grads


def attention(x):
    mask = np.tri(x.shape[-2], dtype=bool).reshape(*[1] * (x.ndim - 1), x.shape[-2], -1)
    return hk.MultiHeadAttention(2, 64, w_init=INIT)(x, x, x, mask)


def _recurrent(x):
    core = hk.LSTM(64)
    return hk.dynamic_unroll(core, x, core.initial_state(None))[0]


def _stacked(x):
    return hk.Linear(64, name="head")(hk.layer_stack(2, name="stack")(mlp)(x))


def _lifted(x):
    inner = hk.transform(mlp)
    rng = hk.next_rng_key() if hk.running_init() else None
    a, b = (hk.lift(inner.init, name=name)(rng, x) for name in "ab")
    return inner.apply(b, None, inner.apply(a, None, x))


FUNCTIONS = {
    "attention": attention,
    "lstm": _recurrent,
    "dropout": lambda x: hk.nets.MLP([64, 64], activation=jnp.tanh)(x, 0.5, hk.next_rng_key()),
    "remat": lambda x: hk.remat(haiku_net)(x),
    "vmap": lambda x: hk.vmap(mlp, split_rng=False)(x),
    "layer_stack": _stacked,
    "lift": _lifted,
    "no_module": lambda x: x @ hk.get_parameter("w", (64, 64), init=INIT),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(["layer_stack", "no_module"], FUNCTIONS))
def test_haikus_layers_go_narrow_and_keep_their_values(name):
    plain = hk.transform_with_state(FUNCTIONS[name])
    model = mpjax.wrap(plain, "f16/f32")
    variables = jax.jit(model.init)(KEY, X)
    jax.tree.map(np.testing.assert_array_equal, variables, jax.jit(plain.init)(KEY, X))
    assert set(matmuls(model.apply, *variables, KEY, X)) == {"f16"}
    pairs = zip(*(value_and_grad(each, *variables, X) for each in (model, plain)), strict=True)
    for found, exact in pairs:
        assert 1e-5 < error(found, exact) < BUDGET["f16/f32"]


@pytest.mark.slow
def test_a_resnet():
    def resnet(x):
        return hk.nets.ResNet((1, 1, 1, 1), 10, channels_per_group=(16,) * 4, logits_config={})(
            x, True
        )

    plain, x = hk.transform_with_state(resnet), normal(8, 64, 64, 3)
    model = mpjax.wrap(plain, "f16/f32", {"res_net/~/logits": "f32/f32"})
    params, state = jax.jit(model.init)(KEY, x)
    params = jax.tree.map(lambda p: p + normal(*p.shape, scale=0.1), params)  # Some start at zero.
    *convolutions, logits = matmuls(model.apply, params, state, KEY, x)
    assert set(convolutions) == {"f16"} and logits == "f32"
    found, exact = (value_and_grad(each, params, state, x) for each in (model, plain))
    # Rounding flips a few ReLUs, each of which is all of one term of the gradient.
    assert error(found[0], exact[0]) < BUDGET["f16/f32"] and error(found[1], exact[1]) < 0.1


@pytest.mark.parametrize(
    ("fn", "rule", "wide"),
    [
        (mlp, "mlp/~/linear_1", [False, True]),
        (_stacked, hk.nets.MLP, [True, True, False]),
        (_stacked, "stack", [True, True, False]),
        (_stacked, "stack/mlp/~/linear_0", [True, False, False]),
        (_lifted, "a", [True, True, False, False]),
        (lambda x: hk.layer_stack(2, name="s")(hk.nets.MLP([64]).__call__)(x), "s/mlp", [True]),
    ],
)
def test_a_rule_governs_the_compute_and_the_storage_of_one_path(fn, rule, wide):
    model = mpjax.wrap(hk.transform(fn), "bf16/bf16", {rule: "f32/f32"})
    params = jax.eval_shape(model.init, KEY, X)
    # A loop's matmuls come before or after the others, by the release of JAX.
    assert sorted(name == "f32" for name in matmuls(model.apply, params, KEY, X)) == sorted(wide)
    narrow = {name for name, own in params.items() if dtypes(own) == {"bfloat16"}}
    assert set(matmul_modules(model.apply, params, KEY, X)) == narrow


def test_rules_name_parameters():
    def fn(x):
        return mlp(x) * hk.get_parameter("gain", (), init=jnp.ones)

    model = mpjax.wrap(hk.transform(fn), "bf16/bf16", {"gain": "f32", "**/b": "bf16/f32"})
    params = jax.eval_shape(model.init, KEY, X)
    layer = params["mlp/~/linear_0"]
    assert dtypes((params["~"], layer["b"])) == {"float32"} and layer["w"].dtype == jnp.bfloat16


def test_bad_rules_are_raised_at_init():
    def scoped(x):
        with hk.name_scope("own"):
            return x @ hk.get_parameter("w", (64, 64), init=INIT)

    def init(fn, rules):
        return jax.eval_shape(mpjax.wrap(hk.transform(fn), "bf16/bf16", rules).init, KEY, X)

    with pytest.raises(ValueError, match="nearest paths are 'mlp/~/linear_1'"):
        init(mlp, {"mlp/linear_1": "f32"})
    with pytest.raises(TypeError, match=r"subclass of haiku\.Module"):
        init(mlp, {dict: "f32"})
    with pytest.raises(ValueError, match=r"no module of that name is called.*'own/\*'"):
        init(scoped, {"own": "f32"})
    assert dtypes(init(scoped, {"own/*": "f32"})) == {"float32"}


def test_another_model_inside_is_narrowed_but_not_ruled():
    teacher = hk.transform(mlp)
    frozen = jax.jit(teacher.init)(KEY, X)
    model = hk.transform(lambda x: mlp(x) + teacher.apply(frozen, None, x))
    model = mpjax.wrap(model, "bf16/f32", {"mlp": "f32/f32"})
    params = jax.eval_shape(model.init, KEY, X)
    assert matmuls(model.apply, params, KEY, X) == ["f32", "f32", "bf16", "bf16"]


def test_each_kind_comes_back_as_itself():
    def methods():
        encoder, decoder = hk.Linear(64, name="encoder"), hk.Linear(64, name="decoder")
        return lambda x: decoder(encoder(x)), {"encode": encoder, "decode": decoder}

    multi = mpjax.wrap(hk.multi_transform(methods), "bf16/f32", {"decoder": "f32/f32"})
    params = jax.eval_shape(multi.init, KEY, X)
    assert type(multi) is hk.MultiTransformed
    assert [matmuls(multi.apply[name], params, None, X) for name in ("encode", "decode")] == [
        ["bf16"],
        ["f32"],
    ]
    model = mpjax.wrap(mpjax.wrap(hk.transform(mlp), "f16/f16"), "bf16/f32")
    params = jax.eval_shape(model.init, KEY, X)
    assert type(model) is hk.Transformed and dtypes(params) == {"float32"}
    assert matmuls(lambda p: model.apply(params=p, rng=7, x=X), params) == ["bf16"] * 2
    assert matmuls(hk.without_apply_rng(model).apply, params, X) == ["bf16"] * 2
    assert "mlp/~/linear_0" in hk.experimental.tabulate(model)(X)


def test_wrong_calls_say_what_to_write():
    model = hk.transform(mlp)
    with pytest.raises(TypeError, match="Call wrap last"):
        mpjax.wrap(hk.without_apply_rng(mpjax.wrap(model, "f16/f32")), "bf16/f32")
    with pytest.raises(TypeError, match=r"mpjax.wrap\(model, policy\)"):
        mpjax.autocast(model, "bf16/f32")
    with pytest.raises(TypeError, match=r"mpjax.wrap\(hk.transform\(fn\)"):
        hk.transform(lambda: mpjax.wrap(hk.Linear(1), "bf16/f32")).init(KEY)
    with pytest.raises(TypeError, match="apply takes params first"):
        mpjax.wrap(model, "bf16/f32").apply(rng=KEY, x=X)


def test_narrow_inputs_at_init_make_no_narrow_variables():
    model = mpjax.wrap(hk.transform_with_state(haiku_net), "bf16/f32")
    assert dtypes(jax.eval_shape(model.init, KEY, X.astype(jnp.bfloat16))) == {"float32", "int32"}


@pytest.mark.parametrize("by_autocast", [False, True])
@pytest.mark.parametrize("policy", slow_but(["p=f32,c=f16"], ["p=f32,c=bf16", "p=f32,c=f16"]))
def test_a_running_mean_arrives_and_outlives_an_overflow(policy, by_autocast):
    def fn(x):
        layer = hk.Linear(64, w_init=hk.initializers.Identity())
        return hk.BatchNorm(True, True, 0.999)(layer(x), is_training=True)

    def run(apply, batches):
        return jax.lax.scan(lambda s, x: (apply(params, s, x)[1], None), state, batches)[0]

    plain = hk.without_apply_rng(hk.transform_with_state(fn))
    apply = mpjax.autocast(plain.apply, policy) if by_autocast else mpjax.wrap(plain, policy).apply
    params, state = jax.jit(plain.init)(KEY, X)
    batches = np.stack([3 + X - X.mean(0)] * 1000)
    found = run(apply, np.insert(batches, 5, np.inf, axis=0))
    np.testing.assert_allclose(found["batch_norm/~/mean_ema"]["average"], 3, rtol=3e-3)
    assert found["batch_norm/~/mean_ema"]["counter"] == 1000
    assert error(found, run(plain.apply, batches)) < 1e-3


@pytest.mark.thorough
def test_a_kv_cache_is_held_in_16_bits_and_changes_no_value():
    def decode(x, position):
        q, k, v = (hk.Linear(64, name=name)(x) for name in "qkv")
        held = []
        for name, new in (("cached_key", k), ("cached_value", v)):
            old = hk.get_state(name, (16, 64), x.dtype, jnp.zeros)
            held.append(jax.lax.dynamic_update_slice(old, new, (position, 0)))
            hk.set_state(name, held[-1])
        return jax.nn.softmax(q @ held[0].T / 8) @ held[1]

    def run(state):
        def step(state, position):
            return model.apply(params, state, jnp.asarray(X)[position][None], position)[::-1]

        return strict(lambda state: jax.lax.scan(step, state, jnp.arange(16)))(state)

    model = mpjax.wrap(hk.without_apply_rng(hk.transform_with_state(decode)), "bf16/f32")
    params, state = jax.jit(model.init)(KEY, X[:1], 0)
    narrow, wide = run(state), run(jax.tree.map(jnp.float32, state))
    assert dtypes(narrow[0]) == {"bfloat16"} and dtypes(wide[0]) == {"float32"}
    np.testing.assert_allclose(narrow[1], wide[1], atol=1e-6)


@pytest.mark.slow
def test_attention_is_fused():
    plain, x = hk.transform_with_state(attention), normal(2, 1024, 128)
    model, variables = mpjax.wrap(plain, "bf16/f32"), jax.jit(plain.init)(KEY, x)
    assert is_fused(static_report(lambda m, *v: m.apply(*v, KEY, x)[0].sum(), model, *variables))
    found, exact = (value_and_grad(each, *variables, x) for each in (model, plain))
    assert error(found, exact) < BUDGET["bf16/f32"]
