"""Heads, tied embeddings and routers are not frozen, unless a rule asks for it."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.frozen.reference import decoded, is_frozen
from tests.modules.helpers import KEY, abstract_init, assert_close, init

TOKENS = np.arange(6).reshape(2, 3)


def plain_matrices(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removeprefix("params/")
        for path, leaf in jax.tree.leaves_with_path(tree, is_frozen)
        if not is_frozen(leaf) and leaf.ndim > 1
    }


def routed(x, choose, expert):
    return x + expert(x) * jax.lax.top_k(choose(x), 2)[0].sum(-1, keepdims=True)


class Block(nn.Module):
    """Its names mislead."""

    @nn.compact
    def __call__(self, x, _):
        choose, expert = (nn.Dense(64, False, name=name) for name in ("pick", "router"))
        return routed(x, choose, expert), None


class Language(nn.Module):
    end: str

    @nn.compact
    def __call__(self, tokens):
        table = nn.Embed(128, 64, name="table")
        stack = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        x, _ = stack(name="blocks")(table(tokens), None)
        if self.end == "trunk":
            return x
        return table.attend(x) if self.end == "tied" else nn.Dense(96, name="last")(x)


ROUTER, TABLE, HEAD = "blocks/pick/kernel", "table/embedding", "last/kernel"


@pytest.mark.parametrize(
    ("end", "rules", "spared"),
    [
        ("tied", None, {ROUTER, TABLE}),
        ("untied", None, {ROUTER, HEAD}),
        ("trunk", None, {ROUTER, TABLE}),
        ("untied", {"last": "bf16/nf4"}, {ROUTER}),
        ("tied", {nn.Embed: "bf16/int8", "**/pick/kernel": "bf16/nf4"}, set()),
        ("tied", {"blocks": "bf16/int8"}, {ROUTER, TABLE}),
    ],
)
def test_linen_goes_by_wiring(end, rules, spared):
    model = mpjax.wrap(Language(end), "bf16/nf4", rules)
    assert plain_matrices(abstract_init(model, TOKENS)) == spared


def test_a_tree_with_a_frozen_head_runs_as_it_is():
    plain, x = nn.Sequential([nn.Dense(64), nn.Dense(64)]), np.ones((2, 64), np.float32)
    variables = init(mpjax.wrap(plain, "f32/int8", {"layers_1": "f32/int8"}), x)
    assert not plain_matrices(variables)
    found = jax.jit(mpjax.wrap(plain, "f32/int8").apply)(variables, x)
    assert_close(found, jax.jit(plain.apply)(decoded(variables), x), 1e-5)


def test_an_init_that_cannot_be_traced_goes_by_name():
    class Eager(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(64, name="head")(nn.Dense(64)(x)) * float(x.sum())

    x = np.ones((2, 64), np.float32)
    assert plain_matrices(abstract_init(mpjax.wrap(Eager(), "bf16/nf4"), x)) == {"head/kernel"}


def test_haiku_goes_by_wiring():
    def forward(x):
        x = routed(x, hk.Linear(64, name="pick"), hk.Linear(64, name="router"))
        return hk.Linear(64, name="last")(x)

    model = mpjax.wrap(hk.without_apply_rng(hk.transform(forward)), "bf16/nf4")
    assert plain_matrices(abstract_init(model, jnp.ones((2, 64)))) == {"pick/w", "last/w"}


@pytest.mark.parametrize("rules", [None, {"router": "bf16/nf4"}])
def test_nnx_and_equinox_go_by_name_and_shape_with_no_call(rules):
    class InNnx(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(128, 64, rngs=nnx.Rngs(0))
            self.router, self.up = (nnx.Linear(64, 64, rngs=nnx.Rngs(0)) for _ in range(2))

    class InEquinox(eqx.Module):
        embed: eqx.Module
        router: eqx.Module
        up: eqx.Module

    def in_equinox():
        linear = eqx.nn.Linear(64, 64, key=KEY)
        model = InEquinox(eqx.nn.Embedding(128, 64, key=KEY), linear, linear)
        return mpjax.wrap(model, "bf16/nf4", rules)

    in_nnx = nnx.to_pure_dict(nnx.state(mpjax.wrap(nnx.eval_shape(InNnx), "bf16/nf4", rules)))
    for tree in (in_nnx, eqx.filter_eval_shape(in_equinox)):
        layers = {path.partition("/")[0] for path in plain_matrices(tree)}
        assert layers == ({"embed"} if rules else {"embed", "router"})
