"""Only a layer or attention goes narrow, and only if its result bears the rounding."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

import mpjax
from tests.autocast.checks import AROUND, W, X, error, matmuls, normal, strict
from tests.autocast.spellings import SPELLINGS, second_difference
from tests.autocast.test_precision_rules import KEY, dtypes_under_wrap, narrow
from tests.zoo.hosts import Model

CENTRE = 3 * normal(1, 32, seed=7)
A, B = (CENTRE + normal(48, 32, seed=seed, scale=0.1) for seed in (8, 9))
EACH_SPELLING = [(name, i) for name, forms in SPELLINGS.items() for i in range(len(forms))]


def dtypes(fn, *args):
    return matmuls(mpjax.autocast(fn, "bf16/f32"), *args)


@pytest.mark.parametrize(("name", "index"), EACH_SPELLING)
def test_each_spelling_keeps_f32s_digits(name, index):
    fn = SPELLINGS[name][index]
    assert error(fn(A, B), SPELLINGS[name][0](A, B)) < 0.01, "it is no equal spelling"
    assert error(narrow(fn)(A, B), strict(fn)(A, B)) < 1e-3  # Rounded, each is off by over 0.1.
    assert set(dtypes(fn, A, B)) == {"f32"}


@pytest.mark.parametrize(("name", "index"), EACH_SPELLING)
def test_each_spelling_is_wide_between_narrow_layers(name, index):
    fn = SPELLINGS[name][index]
    assert dtypes_under_wrap(lambda x: fn(nn.Dense(32)(x), nn.Dense(32)(x)))["bf16"] == 2
    assert dtypes(lambda x, a, b: fn(x @ a, x @ b), X, W, W.T)["bf16"] == 2


@pytest.mark.parametrize("name", ["squared distance", "cosine distance"])
@pytest.mark.parametrize("around", AROUND)
def test_a_distance_to_learned_prototypes_is_wide(name, around):
    class Prototypes(nn.Module):
        @nn.compact
        def __call__(self, x):
            points = self.param("points", nn.initializers.ones, B.shape)
            return AROUND[around](lambda x: SPELLINGS[name][1](x, points))(x)

    step = mpjax.wrap(Prototypes(), "bf16/f32").apply
    assert set(matmuls(step, {"params": {"points": B}}, A)) == {"f32"}


GRID = np.linspace(1, 2, 64) ** 3 / 7
TABLES = {
    "a stencil": second_difference(GRID),
    "a large stencil": second_difference(np.linspace(1, 2, 1200) ** 2),
    "a dense interpolation": np.float32(1 / (1 + 40 * np.subtract.outer(GRID, GRID**1.1) ** 2)),
    "polynomials": np.float32(np.polynomial.legendre.legvander(GRID - 0.6, 23).T),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_a_table_is_no_weight_even_with_a_factor(name, as_array):
    table = as_array(TABLES[name])
    u = normal(8, table.shape[1])
    assert dtypes(lambda u: u @ table.T, u) == {"f32": 1}
    assert dtypes(lambda u, step: u @ (step * table).T, u, np.float32(0.1)) == {"f32": 1}


def test_a_stencil_with_a_learned_coefficient_is_no_layer():
    class Diffusion(nn.Module):
        @nn.compact
        def __call__(self, u):
            rates = self.param("rates", nn.initializers.ones, (62, 1))
            return u @ (rates * TABLES["a stencil"]).T

    model, u = Diffusion(), np.float32(np.sin(np.outer([2, 3, 5], GRID)))
    params = model.init(KEY, u)
    found = strict(mpjax.wrap(model, "bf16/f32").apply)(params, u)
    assert error(found, strict(model.apply)(params, u)) < 1e-3


@pytest.mark.parametrize(
    "build",
    [
        lambda k: jnp.diag(k[1:], 1) + jnp.diag(k[1:], -1) - 2 * jnp.diag(k),
        lambda k: jnp.zeros((64, 64)).at[np.arange(64), np.arange(64)].set(k),
        lambda k: np.float32(np.eye(64, k=1) - np.eye(64)) + jnp.diag(k),
    ],
)
def test_bands_that_are_made_of_an_argument_are_no_weight(build):
    assert dtypes(lambda u, k: u @ build(k), normal(8, 64), normal(64)) == {"f32": 1}


def test_a_stencil_makes_no_layer_of_a_learned_field():
    class Field(nn.Module):
        @nn.compact
        def __call__(self):
            return TABLES["a stencil"] @ self.param("u", nn.initializers.ones, (64, 32))

    assert matmuls(mpjax.wrap(Field(), "bf16/f32").apply, Field().init(KEY)) == {"f32": 1}


def test_a_pruned_weight_that_is_closed_over_is_no_table():
    pruned = normal(64, 64) * (np.random.default_rng(1).random((64, 64)) < 0.2)
    assert dtypes(lambda x: x @ pruned, normal(8, 64)) == {"bf16": 1}


def test_a_cosine_cancels_against_any_scalar():
    def fn(a, b, margin):
        a, b = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
        return jnp.tanh(100 * (margin - a @ b.T))

    assert dtypes(fn, A, B, jnp.float32(1)) == {"f32": 1}
    assert dtypes(lambda a, b: fn(a, b, jnp.float32(1)), A, B) == {"f32": 1}


def test_a_variance_under_attention_keeps_its_digits():
    def fn(x):
        h, weights = 10 + nn.Dense(32)(x), nn.softmax(nn.Dense(48)(x))
        return weights @ (h * h) - (weights @ h) ** 2

    assert dtypes_under_wrap(fn) == {"bf16": 2, "f32": 2}


def test_a_hidden_markov_model_keeps_unlikely_states_under_f16():
    def likelihood(transitions, emitted):
        def step(alpha, emitted):
            alpha = (alpha @ transitions) * emitted
            return alpha / alpha.sum(-1, keepdims=True), jnp.log(alpha.sum(-1))

        return lax.scan(step, emitted[0], emitted[1:])[1].sum(0)

    args = jax.nn.softmax(15 * normal(32, 32)), np.exp(8 * normal(12, 4, 32, seed=1))
    np.testing.assert_allclose(narrow(likelihood, "f16/f32")(*args), likelihood(*args), atol=1e-3)


def inverse_by_doubling(lower):
    inverse, power = jnp.eye(48) - lower, lower
    for _ in range(5):
        power = power @ power
        inverse += inverse @ power
    return inverse


def inverse_by_newton(lower):
    matrix = jnp.eye(48) + lower
    return lax.fori_loop(0, 6, lambda _, x: 2 * x - x @ matrix @ x, jnp.eye(48) - lower)


@pytest.mark.parametrize("invert", [inverse_by_doubling, inverse_by_newton])
def test_an_iterated_inverse_is_wide(invert):
    def of_keys(k):
        return invert(jnp.tril(k @ k.T, -1))

    assert set(dtypes(invert, np.tril(A @ B.T, -1))) == {"f32"}
    assert set(dtypes(of_keys, A)) == {"f32"}
    assert dtypes_under_wrap(lambda x: of_keys(nn.Dense(32)(x)))["bf16"] <= 2


def test_a_square_is_narrow_only_if_it_is_not_multiplied_again():
    assert dtypes(lambda a: a @ a, W) == {"bf16": 1}
    assert dtypes(lambda a: (a @ a) @ (a @ a), W) == {"f32": 3}


@pytest.mark.parametrize(
    "solve",
    [jnp.linalg.cholesky, jnp.linalg.eigvalsh, lambda m: jax.scipy.linalg.solve_triangular(m, m)],
)
def test_what_reaches_a_solver_is_wide(solve):
    def fn(x):
        return solve(nn.Dense(32)(x).T @ nn.Dense(32)(x) + jnp.eye(32))

    variables = jax.eval_shape(Model(fn).init, KEY, X)
    report = mpjax.inspect(
        lambda m, v: m.apply(v, X).sum(), mpjax.wrap(Model(fn), "bf16/f32"), variables
    )
    assert "not known to bear rounding" in str(report.modules[""].wide_reasons)
    assert dtypes_under_wrap(fn)["bf16"] == 2


def test_an_unknown_primitive_keeps_only_the_matmul_before_it_wide():
    primitive = core.Primitive("unheard_of")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, lambda _, x: [x])
    assert dtypes(lambda x, w: primitive.bind(jnp.tanh(x @ w) @ w), X, W) == {"bf16": 1, "f32": 1}


@pytest.mark.parametrize(
    "positions",
    [
        lambda x: jnp.arange(48.0)[:, None] + 0.5,
        lambda x: np.float32(np.indices((6, 8)).reshape(2, 48).T),
        lambda x: x[:, :3],
        lambda x: x[:, :3] + nn.Dense(3)(x),
    ],
)
def test_attention_does_not_round_the_coordinates_that_it_averages(positions):
    def fn(x):
        return nn.softmax(nn.Dense(32)(x) @ nn.Dense(32)(x).T) @ positions(x)

    assert dtypes_under_wrap(fn)["f32"] == 1


@pytest.mark.parametrize(
    "choose",
    [
        lambda z: lax.top_k(z.reshape(-1, 4, 32).mean(1), 2)[1],
        lambda z: jax.nn.softmax(z).reshape(-1, 4, 32).sum(1).argsort(-1),
        lambda z: jax.nn.sigmoid(z).reshape(-1, 8, 4).sum(-1).argmax(-1),
    ],
)
def test_a_router_is_wide_if_its_scores_are_summed_first(choose):
    x = normal(4096, 32, seed=5)
    np.testing.assert_array_equal(narrow(lambda x, w: choose(x @ w))(x, W), choose(x @ W))


LAYERS_WITH_OFFSETS = {
    "a forget gate": lambda x, w: jax.nn.sigmoid(x @ w + 1),
    "a modulation": lambda x, w: (x * (1 + x @ w)) @ w,
    "an offset beside a bias": lambda x, w: x @ w + w[0] - 0.5,
    "a feature map": lambda x, w: jnp.where((h := x @ w) > 0, h + 1, jnp.exp(h)) @ w,
    "a softplus": lambda x, w: jax.nn.softplus(x @ w),
    "a time step": lambda x, w: jax.nn.softplus(jnp.tanh(x @ w) @ w - 4) @ w,
    "a GELU with a power": lambda x, w: (h := x @ w) * jnp.tanh(h + 0.04 * jnp.power(h, 3.0)) @ w,
    "a stream with a metric": lambda x, w: jnp.log(abs((h := x @ w) + jnp.tanh(h) @ w)),
    "noise": lambda x, w: jax.random.normal(KEY, x.shape) @ w + jax.random.normal(KEY, (32,)),
    "the gradient of a norm": jax.grad(lambda x, w: jnp.tanh(jax.nn.standardize(x @ w) @ w).sum()),
    "attention with a shift": lambda x, w: (
        jax.nn.softmax((q := jax.nn.standardize(x @ w)) @ q.T - 8) @ x
    ),
    "padding": lambda x, w: jnp.pad(x, ((1, 1), (0, 0))) @ w,
}


@pytest.mark.parametrize("name", LAYERS_WITH_OFFSETS)
def test_a_constant_inside_a_network_widens_nothing(name):
    assert set(dtypes(LAYERS_WITH_OFFSETS[name], X, W)) == {"bf16"}


@pytest.mark.parametrize("policy", ["bf16/f32", "fp8/f32"])
@pytest.mark.parametrize("combine", [jnp.multiply, lambda w, s: w / s.sum(), jnp.add])
def test_a_weight_that_meets_state_is_still_a_weight(combine, policy):
    class Masked(nn.Module):
        @nn.compact
        def __call__(self, x):
            kernel = self.param("kernel", nn.initializers.ones, (64, 64))
            x = x @ combine(kernel, self.variable("masks", "mask", jnp.ones, (64, 64)).value)
            return nn.Dense(1)(nn.relu(x))

    x = jax.ShapeDtypeStruct((256, 64), jnp.float32)
    variables, model = jax.eval_shape(Masked().init, KEY, x), mpjax.wrap(Masked(), policy)
    report = mpjax.inspect(lambda m, v, x: m.apply(v, x).sum(), model, variables, x)
    assert set(report.modules[""].work) == {policy.split("/")[0]}
