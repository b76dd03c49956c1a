"""A wrapped linen module serves wherever the original did."""

import copy
import dataclasses
import pickle

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import freeze

import mpjax
from tests.modules.helpers import KEY, X, abstract_init, assert_close, dtypes, init, matmuls
from tests.zoo.linen_models import Autoencoder, Block, Noisy, Stack

RNGS = {"dropout": jax.random.key(1)}


def test_parameters_are_the_originals_rounded_once():
    original = init(Autoencoder(), X)
    stored = init(mpjax.wrap(Autoencoder(), "bf16/f16"), X)
    assert dtypes(stored) == {"float16"}
    assert_close(stored, jax.tree.map(lambda p: np.asarray(p, np.float16), original), 0)


def test_the_original_is_left_as_it_was():
    original = nn.Sequential([nn.Dense(16), nn.Dense(16)])
    wrapped = mpjax.wrap(original, "bf16/bf16")
    abstract_init(wrapped, X)
    variables = abstract_init(original, X)
    assert isinstance(wrapped, nn.Sequential) and type(original.layers[0]) is nn.Dense
    assert dtypes(variables) == {"float32"}
    assert matmuls(original.apply, variables, X) == ["f32"] * 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [("bf16/f32", 0.04), pytest.param("f16/f32", 0.01, marks=pytest.mark.slow)],
)
def test_gradients_are_narrow_and_close(policy, tolerance):
    def gradient(model):
        return jax.grad(lambda variables: jnp.mean(model.apply(variables, X) ** 2))

    variables = init(Stack(), X)
    wrapped = gradient(mpjax.wrap(Stack(), policy))
    assert set(matmuls(wrapped, variables)) == {policy.split("/")[0]}
    assert_close(jax.jit(wrapped)(variables), jax.jit(gradient(Stack()))(variables), tolerance)


@pytest.mark.parametrize(
    ("policy", "dtype"),
    [("f16/f16", "float32"), ("f32/f16", "float32"), ("bf16/f32/bf16", "bfloat16")],
)
def test_only_a_third_part_narrows_results(policy, dtype):
    model = mpjax.wrap(Block(), policy)
    variables = abstract_init(model, X)

    def with_loss(module, x):
        return module(x), module(x).sum()

    y, loss = jax.eval_shape(
        lambda v: model.apply(v, X.astype(np.float16), method=with_loss), variables
    )
    assert (str(y.dtype), str(loss.dtype)) == (dtype, "float32")


def test_f64_policies(x64):
    model = mpjax.wrap(Noisy(), "f64/f16")
    variables = abstract_init(model, X, False)

    def step(variables):
        return model.apply(variables, X, rngs=RNGS, mutable="batch_stats")

    y, state = jax.eval_shape(step, variables)
    assert (dtypes(y), dtypes(variables["params"])) == ({"float64"}, {"float16"})
    assert dtypes(state) == dtypes(variables["batch_stats"])
    assert matmuls(step, variables) == ["f64"] * 2


WAYS_TO_CALL = {
    "apply": lambda m, v: m.apply(v, X),
    "frozen variables": lambda m, v: m.apply(freeze(v), X),
    "method by name": lambda m, v: m.apply(v, X, method="encode"),
    "method of the wrapped": lambda m, v: m.apply(v, X, method=m.encode),
    "method of the class": lambda m, v: m.apply(v, X, method=Autoencoder.encode),
    "method of the original": lambda m, v: m.apply(v, X, method=Autoencoder().encode),
    "lambda": lambda m, v: m.apply(v, X, method=lambda m, x: m.encoder(x) @ m.basis),
    "nn.apply": lambda m, v: nn.apply(Autoencoder.encode, m)(v, X),
    "bound": lambda m, v: m.bind(v)(X),
    "bound, twice": lambda m, v: (bound := m.bind(v)).decode(bound.encode(X)),
    "bound, through the class": lambda m, v: Autoencoder.encode(m.bind(v), X),
    "child": lambda m, v: m.bind(v).encoder(X),
    "child in a list": lambda m, v: m.bind(v).decoders[1](X),
    "child from a method": lambda m, v: m.bind(v).get_encoder()(X),
    "unbound child": lambda m, v: nn.Module.apply(*m.bind(v).encoder.unbind(), X),
    "clone": lambda m, v: m.clone().apply(v, X),
    "replace": lambda m, v: dataclasses.replace(m, name="other").apply(v, X),
    "deepcopy": lambda m, v: copy.deepcopy(m).apply(v, X),
    "pickle": lambda m, v: pickle.loads(pickle.dumps(m)).apply(v, X),
}


@pytest.mark.parametrize("call", WAYS_TO_CALL.values(), ids=WAYS_TO_CALL)
def test_no_way_of_calling_runs_in_f32(call):
    model = mpjax.wrap(Autoencoder(), "bf16/f32")
    variables = abstract_init(Autoencoder(), X)
    expected = len(matmuls(lambda v: call(Autoencoder(), v), variables))
    assert matmuls(lambda v: call(model, v), variables) == ["bf16"] * expected


def test_submodules_in_fields_are_covered_on_their_own():
    original = nn.Sequential([nn.Sequential([nn.Dense(16)]), nn.Dense(16)])
    model = mpjax.wrap(original, "bf16/f32", {"layers_1": "f32/f32"})

    def calls(v):
        return (
            model.bind(v).layers[0].layers[0](X),
            model.layers[0].apply({"params": v["params"]["layers_0"]}, X),
            mpjax.wrap(original.bind(v), "bf16/f32").layers[1](X),
            model.bind(v).layers[1](X),
        )

    assert matmuls(calls, abstract_init(model, X)) == ["bf16", "bf16", "bf16", "f32"]


@pytest.mark.thorough
def test_init_with_output_gives_what_apply_gives():
    model = mpjax.wrap(Block(), "bf16/bf16")
    y, variables = jax.jit(model.init_with_output)(KEY, X)
    assert_close(variables, init(model, X), 0)
    assert_close(y, jax.jit(model.apply)(variables, X))


def test_lazy_init():
    model = mpjax.wrap(nn.Dense(2), "f16/f16")
    assert dtypes(model.lazy_init(KEY, jax.ShapeDtypeStruct((1, 2), jnp.float32))) == {"float16"}


@pytest.mark.thorough
def test_dropout_statistics_and_intermediates_match_the_original():
    def run(model):
        variables = model.init({"params": KEY, **RNGS}, X)
        bound = model.bind(variables, rngs=RNGS, mutable=True)
        captured = model.apply(variables, X, rngs=RNGS, mutable=True, capture_intermediates=True)
        return variables, bound(X), bound(X), bound.variables, captured

    wrapped = mpjax.wrap(Noisy(), "f32/f32")
    assert_close(jax.jit(lambda: run(wrapped))(), jax.jit(lambda: run(Noisy()))(), 1e-4)


def test_immutable_state_stays_immutable():
    model = mpjax.wrap(Noisy(), "bf16/f32")
    with pytest.raises(flax.errors.ModifyScopeVariableError):
        jax.eval_shape(lambda v: model.apply(v, X, rngs=RNGS), abstract_init(model, X, False))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_decode_cache(dtype):
    attention = nn.MultiHeadDotProductAttention(2, decode=True, dtype=dtype)
    tokens = X[None, :3]

    def decode(model):
        variables = model.init(KEY, tokens)

        def step(cache, token):
            y, state = model.apply({**variables, "cache": cache}, token, mutable="cache")
            return state["cache"], y

        return jax.lax.scan(step, variables["cache"], tokens[0, :, None, None])

    cache, ys = jax.jit(lambda: decode(mpjax.wrap(attention, "bf16/bf16")))()
    expected = jax.jit(lambda: decode(attention))()
    assert dtypes(cache) == {"bfloat16", "int32"}
    assert_close((cache, ys), expected, 0.03)


class Tied(nn.Module):
    first: nn.Module
    second: nn.Module

    def __call__(self, x):
        return self.second(self.first(x))


def test_tied_weights_stay_tied():
    shared = nn.Dense(16)
    original = Tied(shared, nn.Sequential([shared]))
    model = mpjax.wrap(original, "bf16/bf16")
    variables = abstract_init(model, X)
    assert jax.tree.structure(variables) == jax.tree.structure(abstract_init(original, X))
    assert matmuls(model.apply, variables, X) == ["bf16"] * 2


def test_partitioning_metadata_is_kept():
    kernel_init = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
    original = nn.Dense(16, kernel_init=kernel_init)
    model = mpjax.wrap(original, "bf16/bf16")
    variables = abstract_init(model, X)
    assert nn.get_partition_spec(variables) == nn.get_partition_spec(abstract_init(original, X))
    assert dtypes(variables) == {"bfloat16"}
    assert matmuls(model.apply, variables, X) == ["bf16"]


def test_tabulate_lists_the_originals_modules():
    model = mpjax.wrap(Stack(), "bf16/bf16")
    assert model.module_paths(KEY, X).keys() == Stack().module_paths(KEY, X).keys()
    table = model.tabulate(KEY, X, console_kwargs={"width": 200})
    assert "blocks_1/router" in table and "bfloat16" in table


def test_perturbations_get_gradients():
    class Probed(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sum(self.perturb("hidden", nn.Dense(2)(x)) * 3)

    model = mpjax.wrap(Probed(), "bf16/bf16")
    gradients = jax.jit(lambda: jax.grad(model.apply)(model.init(KEY, X), X))()
    assert_close(gradients["perturbations"]["hidden"], np.full((4, 2), 3.0))


def test_it_is_a_static_argument_that_tells_policies_apart():
    model, same, other = (mpjax.wrap(Stack(), p) for p in ("bf16/f32", "bf16-mixed", "f16/f32"))
    assert model == same == pickle.loads(pickle.dumps(model)) and hash(model) == hash(same)
    assert model != other and model != Stack()


def test_wrapping_again_replaces_policy_and_rules():
    first = mpjax.wrap(nn.Sequential([nn.Dense(16), nn.Dense(16)]), "f16/f16", {"layers_0": "f32"})
    model = mpjax.wrap(first, "bf16/f32")
    variables = abstract_init(model, X)
    assert dtypes(variables) == {"float32"}
    assert matmuls(model.apply, variables, X) == ["bf16"] * 2


class Mixin:
    def project(self, x):
        return x @ self.get_variable("params", "kernel")


class Unusual(Mixin, nn.Module, kw_only=True):
    width: int
    features: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.features = 2 * self.width
        super().__post_init__()

    @nn.nowrap
    def init(self, seed):
        return super().init(jax.random.key(seed), X)

    @nn.compact_name_scope
    def inner(self, x):
        return nn.Dense(self.features)(x)

    @nn.compact
    def __call__(self, x):
        return self.inner(x @ self.param("kernel", nn.initializers.normal(), (16, 16)))


def test_unusual_classes():
    model = mpjax.wrap(Unusual(width=2), "bf16/bf16")
    variables = jax.eval_shape(lambda: model.init(0))
    assert dtypes(variables) == {"bfloat16"}
    assert matmuls(model.apply, variables, X) == ["bf16"] * 2
    assert matmuls(lambda v: model.bind(v).project(X), variables) == ["bf16"]
    assert matmuls(lambda v: model.bind(v).inner(X), variables) == ["bf16"]
