"""A matrix is frozen only if a layer reads it as its weight, and along the axes that it sums."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.frozen.reference import decode, decoded, is_frozen
from tests.modules.helpers import KEY, abstract_init, assert_close

X = np.ones((2, 16, 128), np.float32)
# No name here says what a parameter is for. Each has the axes that its layer sums, if it has one.
PARAMETERS = {
    "offsets": ((64, 128), None),
    "heads": ((128, 2, 4, 32), {0}),  # Layers are stacked on the second axis.
    "joined": ((4, 2, 32, 128), {0, 2}),
    "factors": ((64, 128), None),
    "rates": ((128, 64), None),
    "fused": ((2, 64, 128), {2}),
    "experts": ((3, 128, 64), {2}),
    "rows": ((96, 128), {1}),
    "last": ((96, 80), None),
}


def network(p, x):
    def layer(x, weights):
        h = jnp.tanh(jnp.einsum("btd,dhs->bths", x, weights[0]))
        return x + jnp.einsum("bths,hsd->btd", h, weights[1]), None

    stacks = jnp.moveaxis(p["heads"], 1, 0), jnp.moveaxis(p["joined"], 1, 0)
    x, _ = jax.lax.scan(jax.checkpoint(layer), x + p["offsets"][: x.shape[1]], stacks)
    x = jax.lax.fori_loop(0, 64, lambda i, x: x * p["factors"][i], x)
    x = (x[..., None] * jnp.exp(-jnp.exp(p["rates"]))).mean(-1)
    gate, up = jnp.split(x @ (0.5 * p["fused"].reshape(128, 128)).T, 2, -1)
    x = jnp.einsum("bte,btde->btd", gate * up, p["experts"][(x[..., 0] > 0).astype(int)])
    return jnp.tanh(x @ p["rows"].T) @ p["last"]


def shapes():
    return {name: jax.ShapeDtypeStruct(s, jnp.float32) for name, (s, _) in PARAMETERS.items()}


def in_linen(policy):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            ones = nn.initializers.ones
            return network({k: self.param(k, ones, v.shape) for k, v in shapes().items()}, x)

    return abstract_init(mpjax.wrap(Model(), policy), X)["params"]


def in_haiku(policy):
    def forward(x):
        p = {k: hk.get_parameter(k, v.shape, init=jnp.ones) for k, v in shapes().items()}
        return network(p, x)

    return abstract_init(mpjax.wrap(hk.transform(forward), policy), X)["~"]


class InNnx(nnx.Module):
    def __init__(self, values):
        for name, value in values.items():
            setattr(self, name, nnx.Param(value))

    def __call__(self, x, mask, *, train: bool):
        return network({name: getattr(self, name)[...] for name in PARAMETERS}, x)


def in_nnx(policy):
    return nnx.to_pure_dict(nnx.state(mpjax.wrap(InNnx(shapes()), policy)))


class InEquinox(eqx.Module):
    values: dict

    def __call__(self, x, *, key=None):
        return eqx.nn.Dropout(0.5)(network(self.values, x), key=key)


def in_equinox(policy):
    return mpjax.wrap(InEquinox(shapes()), policy).values


def summed_axes(matrix):
    """Those along which an int8 matrix has one scale."""
    if not is_frozen(matrix):
        return None
    return {axis for axis, n in enumerate(matrix["int8_v1_scales"].shape) if n == 1}


def all_summed_axes(tree):
    tree = nnx.to_pure_dict(nnx.state(tree, nnx.Param)) if isinstance(tree, nnx.Module) else tree
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): summed_axes(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree, is_frozen)
        if is_frozen(leaf)
    }


@pytest.mark.parametrize("stored", [in_linen, in_haiku, in_nnx, in_equinox])
def test_each_library_goes_by_the_trace(stored):
    found = {name: summed_axes(matrix) for name, matrix in stored("bf16/int8").items()}
    assert found == {name: axes for name, (_, axes) in PARAMETERS.items()}


@pytest.mark.slow
def test_the_frozen_model_computes_with_the_decoded_matrices():
    rng = np.random.default_rng(0)
    values = {k: rng.normal(k == "factors", 0.05, v.shape).astype("f") for k, v in shapes().items()}
    model, x = mpjax.wrap(InNnx(values), "f32/nf4"), rng.normal(size=X.shape).astype("f")
    stored = decoded(nnx.to_pure_dict(nnx.state(model)))
    found = nnx.jit(lambda model: model(x, None, train=False))(model)
    assert_close(found, jax.jit(network)(stored, x), 1e-5)
    assert_close(stored, values, 0.11)


class Mixer(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Param(jnp.ones((64, 64)))
        self.turned = nnx.Param(jnp.ones((96, 64)))

    def __call__(self, x):
        return (x[..., None] * jnp.exp(self.table[...])).sum(-1) @ self.turned[...].T


def test_a_model_that_takes_no_guessed_input_is_traced_in_its_parts():
    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.one, self.other = Mixer(rngs), Mixer(rngs)
            self.stack = nnx.vmap(lambda _: Mixer(nnx.Rngs(0)))(jnp.arange(80))
            self.lm_head = nnx.Linear(96, 128, rngs=rngs)
            self.own = nnx.Param(jnp.ones((64, 64)))

        def __call__(self, batch):
            return batch["features"]

    model = mpjax.wrap(nnx.eval_shape(Model), "bf16/int8")
    expected = {"one/turned": {1}, "other/turned": {1}, "stack/turned": {2}, "own": {0}}
    assert all_summed_axes(model) == expected


def test_a_tied_table_and_a_router_are_found_in_equinox():
    class Model(eqx.Module):
        words: eqx.nn.Embedding
        places: eqx.nn.Embedding
        pick: eqx.nn.Linear
        router: eqx.nn.Linear

        def __call__(self, tokens):
            def one(token, place):
                x = self.words(token) + self.places(place)
                x += self.router(x) * jax.lax.top_k(self.pick(x), 2)[0].sum()
                return self.words.weight @ x

            return jax.vmap(one)(tokens, jnp.arange(len(tokens)))

    def make():
        tables = (eqx.nn.Embedding(n, 64, key=KEY) for n in (100, 128))
        return Model(*tables, *[eqx.nn.Linear(64, 64, key=KEY)] * 2)

    model = mpjax.wrap(eqx.filter_eval_shape(make), "bf16/int8")
    assert all_summed_axes(model) == {"places/weight": {1}, "router/weight": {1}}


def test_a_matrix_that_other_code_multiplies_goes_by_its_name():
    inner = mpjax.autocast(jnp.matmul, "bf16/f32")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return inner(x, self.param("kernel", nn.initializers.ones, (128, 64)))

    stored = abstract_init(mpjax.wrap(Model(), "bf16/int8"), X)
    assert all_summed_axes(stored) == {"params/kernel": {0}}


def test_no_tile_of_an_equinox_convolution_spans_two_filters():
    plain = eqx.nn.Conv2d(64, 64, 3, key=KEY)
    strengths = np.logspace(-3, 3, 64, dtype=np.float32)[:, None, None, None]
    model = mpjax.wrap(eqx.tree_at(lambda m: m.weight, plain, plain.weight * strengths), "f32/nf4")
    assert_close(decode(model.weight) / strengths, plain.weight, 0.11)


@jax.tree_util.register_pytree_node_class
class Named:
    def __init__(self, array):
        self.array = array

    def tree_flatten(self):
        return [self.array], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_names_alone_see_through_named_arrays_and_a_second_axis_of_layers():
    def ones(*shape):
        return Named(np.ones(shape, np.float32))

    tree = {
        "norm": {"weight": ones(80, 64)},
        "lm_head": {"weight": ones(96, 64)},
        "up": {"weight": ones(128, 64)},
        "query": {"kernel": ones(64, 2, 4, 16)},
        "out": {"kernel": ones(4, 2, 16, 64)},
    }
    found = all_summed_axes(mpjax.convert(tree, "bf16/int8")[0])
    assert found == {"up/weight/0": {1}, "query/kernel/0": {0}, "out/kernel/0": {0, 2}}


def test_what_was_frozen_by_name_goes_into_a_traced_model():
    """Earlier releases froze both matrices, and took the last axis of each for its outputs."""
    rng, x, plain = np.random.default_rng(0), np.ones((2, 64), np.float32), Mixer(None)
    values = {"table": rng.normal(0, 0.1, (64, 64)), "turned": rng.normal(size=(96, 64))}
    nnx.update(plain, jax.tree.map(np.float32, values))
    old, _ = mpjax.convert(nnx.state(plain), "f32/int8")
    assert all_summed_axes(nnx.to_pure_dict(old)) == {"table": {0}, "turned": {0}}
    model = mpjax.wrap(Mixer(None), "f32/int8")
    nnx.update(model, mpjax.convert(old, nnx.state(model))[0])
    assert_close(model(x), plain(x), 0.03)
