"""What its author wrote in f32 runs in f32, unless that is the whole model's default."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.autocast.checks import AROUND, W, X, error, matmuls, strict
from tests.autocast.test_precision_rules import KEY, dtypes_under_wrap
from tests.zoo.hosts import Model

F32 = jnp.float32
TABLE = np.linspace(0, 1, 32, dtype=np.float32)


def trunk(x, **options):
    return nn.Dense(32, **options)(nn.gelu(nn.Dense(32, **options)(x + TABLE)))


def own_matmul(x):
    return x @ nn.Dense(32).parent.param("w", nn.initializers.normal(), (32, 32))


def linear_attention(x, **options):
    q, k, v = (nn.Dense(32, **options)(x + TABLE).astype(F32) for _ in range(3))
    q, k = nn.relu(q), nn.relu(k)
    return nn.Dense(32, **options)(q @ (k.T @ v) / (q @ k.sum(0)[:, None] + 1e-6))


# Each with its number of wide matmuls.
MODELS = {
    "a layer's dtype": (lambda x: nn.Dense(32, dtype=F32)(trunk(x)), 1),
    "a cast before a layer": (lambda x: nn.Dense(32)(trunk(x).astype(F32)), 1),
    "a cast, a step and a weight": (lambda x: own_matmul(nn.relu(trunk(x).astype(F32))), 1),
    "the layer after one in f32": (lambda x: trunk(nn.Dense(32, dtype=F32)(x)), 1),
    "linear attention": (linear_attention, 3),
    "linear attention among defaults": (lambda x: linear_attention(x, dtype=F32), 3),
    "a default": (lambda x: trunk(x, dtype=F32), 0),
    "a default before many classes": (lambda x: nn.Dense(1024)(trunk(x, dtype=F32)), 0),
    "small layers before a large one": (
        lambda x: nn.Dense(32)(nn.Dense(1024)(trunk(trunk(x, dtype=F32), dtype=F32))),
        4,
    ),
    "a default in attention": (lambda x: nn.MultiHeadAttention(2, dtype=F32)(x), 0),
    "a table": (lambda x: own_matmul(trunk(x) * TABLE / np.sqrt(2.0)), 0),
    "a norm in f32": (lambda x: nn.Dense(32)(nn.LayerNorm(dtype=F32)(trunk(x))), 0),
    "a softmax in f32": (lambda x: nn.softmax(((h := trunk(x)) @ h.T).astype(F32)) @ h, 0),
    "a cast that is undone": (lambda x: own_matmul((h := trunk(x)).astype(F32).astype(h.dtype)), 0),
    "a layer after an LSTM": (
        lambda x: nn.Dense(32, dtype=F32)(nn.RNN(nn.LSTMCell(32))(x[None])),
        1,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_linen(name):
    fn, count = MODELS[name]
    assert dtypes_under_wrap(fn).get("f32", 0) == count


def test_nnx():
    def layers(*dtypes):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(*(nnx.Linear(32, 32, dtype=dtype, rngs=rngs) for dtype in dtypes))

    assert matmuls(mpjax.wrap(layers(None, F32, None), "f16/f32").__call__, X) == {
        "f16": 2,
        "f32": 1,
    }
    assert matmuls(mpjax.wrap(layers(F32, F32, None), "f16/f32").__call__, X) == {"f16": 3}


def test_the_dtype_that_nnx_embed_gives_itself_is_no_request():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(8, 32, rngs=rngs)
            self.layers = nnx.Sequential(*(nnx.Linear(32, 32, rngs=rngs) for _ in range(2)))

        def __call__(self, x):
            return self.embed.attend(self.layers(x))

    assert matmuls(mpjax.wrap(Tied(nnx.Rngs(0)), "bf16/f32").__call__, X) == {"bf16": 3}


def test_closed_over_weights_ask_for_nothing():
    model = nn.Sequential([nn.Dense(32), nn.Dense(32)])
    variables = jax.jit(model.init)(KEY, X)
    assert matmuls(mpjax.autocast(lambda x: model.apply(variables, x), "f16/f32"), X) == {"f16": 2}


@pytest.mark.parametrize("around", AROUND)
def test_a_plain_function_in_both_passes(around):
    def fn(x, w):
        guarded = AROUND[around](lambda h: (h.astype(F32) @ w.astype(F32)).astype(h.dtype))
        return (guarded(x @ w) @ w).sum()

    step = jax.value_and_grad(mpjax.autocast(fn, "bf16/f32"), (0, 1))
    found = matmuls(step, X, W)
    assert found["bf16"] == 6
    assert found["f32"] >= 3  # A checkpoint may run it again.


def test_a_cast_guards_against_overflow():
    model, x = Model(linear_attention), 2 * np.tile(X, (128, 1)) + 1
    variables = jax.jit(model.init)(KEY, x)
    result = strict(mpjax.wrap(model, "f16/f32").apply)(variables, x)
    assert error(result, jax.jit(model.apply)(variables, x)) < 0.01


def test_preferred_element_type_leaves_the_result_unrounded():
    def fn(x, w):
        return (jnp.dot(x, w, preferred_element_type=F32) / 1e3).astype(x.dtype) @ (w / 300)

    w = 300 * np.eye(32, dtype=np.float32)
    assert matmuls(mpjax.autocast(fn, "f16/f32"), w, w) == {"f16": 2}
    assert strict(mpjax.autocast(fn, "f16/f32"))(w, w)[0, 0] == 90


def test_code_that_branches_on_its_dtype():
    def fn(x, w):
        h = x @ w[:, :16] @ w[:16] if x.dtype == F32 else x
        return (h @ w).astype(F32) @ w[:, :24]

    assert matmuls(mpjax.autocast(fn, "bf16/f32"), X, W) == {"bf16": 3, "f32": 1}


def test_tracing_again_draws_no_random_numbers():
    class Twice(nn.Module):
        wrap: object

        @nn.compact
        def __call__(self, x):
            layer = self.wrap(Model(lambda x: nn.Dropout(0.5, deterministic=False)(trunk(x))))
            return layer(x) == 0, layer(x) == 0

    variables = jax.jit(Twice(lambda m: m).init)(KEY, X)
    ours, plain = (
        jax.jit(Twice(wrap).apply)(variables, X, rngs={"dropout": KEY})
        for wrap in (lambda m: mpjax.wrap(m, "bf16/f32"), lambda m: m)
    )
    np.testing.assert_array_equal(ours, plain)


@pytest.mark.parametrize("policy", ["f16/f32", "f32/f32"])
def test_a_models_own_dtype_that_defeats_the_policy_is_said_once(policy):
    plain = Model(lambda x: trunk(x, dtype=jnp.bfloat16))
    model, variables = mpjax.wrap(plain, policy), jax.eval_shape(plain.init, KEY, X)
    with pytest.warns(UserWarning, match=f"to bf16 by itself.*{policy}") as seen:
        for rows in (1, 2):
            jax.eval_shape(model.apply, variables, X[:rows])
    assert len(seen) == 1
