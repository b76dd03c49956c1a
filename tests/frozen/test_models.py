"""Wrapped models on frozen matrices, against the plain model on the decoded ones."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mpjax
from tests.devices import make_mesh
from tests.frozen.reference import decoded, is_frozen, size
from tests.modules.helpers import KEY, abstract_init, assert_close, dtypes, init
from tests.optimizer.helpers import assert_same_bits

TOKENS = np.random.default_rng(0).integers(0, 101, (2, 6))
ADAPTERS = {"**/lora_*": "bf16/f32"}
each_format = pytest.mark.parametrize("storage", ["int8", "nf4"])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        width = x.shape[-1]
        a = self.param("lora_a", nn.initializers.normal(0.1), (width, 2))
        b = self.param("lora_b", nn.initializers.normal(0.1), (2, width))
        return x + jnp.tanh(nn.Dense(width)(nn.RMSNorm()(x)) + x @ a @ b), None


def stack(block, length, axis=0):
    return nn.scan(
        block, variable_axes={"params": axis}, split_rngs={"params": True}, length=length
    )


class Language(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        table = nn.Embed(101, 64)
        x, _ = stack(nn.remat(Block), 2)(name="blocks")(table(tokens), None)
        return table.attend(x + nn.MultiHeadAttention(4)(x))


class Layers(nn.Module):
    form: str
    depth = 12

    @nn.compact
    def __call__(self, x):
        if self.form in ("scan", "second axis"):
            return stack(Block, self.depth, int(self.form != "scan"))()(x, None)[0]
        if self.form in ("unrolled", "remat"):
            for _ in range(self.depth):
                x, _ = (nn.remat(Block) if self.form == "remat" else Block)()(x)
            return x
        w = self.param("w", nn.initializers.normal(0.05), (self.depth, x.shape[-1], x.shape[-1]))
        if self.form == "indexed":
            return jax.lax.fori_loop(0, self.depth, lambda i, x: jnp.tanh(x @ w[i]), x)
        for layer in w:
            x = jax.lax.cond(
                x.sum() > -1e9, lambda x, w: jnp.tanh(x @ w.T), lambda x, _: x, x, layer
            )
        return x


def loss_of(model):
    def loss(params):
        logits = model.apply({"params": params}, TOKENS)
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[::-1]).mean()

    return loss


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("policy", "budget"),
    [
        ("f32/nf4,saved=wide", 1e-4),
        ("f32/nf4", 0.01),  # Activations are saved in bf16, as all that is not frozen is.
        pytest.param("bf16/int8", 0.05, marks=pytest.mark.slow),
        pytest.param("int8/int8", 0.1, marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients(policy, budget):
    model = mpjax.wrap(Language(), policy, {**ADAPTERS, nn.Embed: policy})
    params = init(model, TOKENS)["params"]
    assert sum(map(is_frozen, jax.tree.leaves(params, is_frozen))) == 6
    state = mpjax.optimizer(optax.sgd(1.0), policy).init(params)
    loss, grads = jax.jit(mpjax.value_and_grad(loss_of(model), state))(params)
    expected, reference = jax.jit(jax.value_and_grad(loss_of(Language())))(decoded(params))
    np.testing.assert_allclose(loss, expected, rtol=budget / 10)
    assert jax.tree.leaves(grads["Embed_0"]) == []
    for name in ("lora_a", "lora_b", "RMSNorm_0"):
        assert_close(grads["blocks"][name], reference["blocks"][name], budget)


@pytest.mark.slow
def test_a_train_state_trains_all_but_the_matrices():
    model = mpjax.wrap(Language(), "bf16/nf4", {**ADAPTERS, nn.Embed: "bf16/nf4"})
    params = init(model, TOKENS)["params"]
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, weight_decay=0.1))
    state = TrainState.create(apply_fn=None, params=params, tx=mpjax.optimizer(inner, "bf16/nf4"))

    def step(state, _):
        loss, grads = mpjax.value_and_grad(loss_of(model), state)(state.params)
        return state.apply_gradients(grads=grads), loss

    state, losses = jax.jit(lambda state: jax.lax.scan(step, state, length=20))(state)
    assert losses[-1] < 0.8 * losses[0]
    assert dtypes(params["blocks"]["lora_a"]) == {"float32"}
    assert dtypes(params["blocks"]["RMSNorm_0"]) == {"bfloat16"}
    assert max(leaf.size for leaf in jax.tree.leaves(state.opt_state)) == 2 * 64 * 2
    before, after = (
        list(filter(is_frozen, jax.tree.leaves(p, is_frozen))) for p in (params, state.params)
    )
    assert_same_bits(after, before)


@pytest.mark.parametrize(
    ("form", "policy"),
    [
        ("scan", "bf16/nf4"),
        ("second axis", "bf16/int8"),
        ("unrolled", "bf16/int8"),
        ("indexed", "f32/nf4"),
        pytest.param("unrolled", "int8/int8", marks=pytest.mark.slow),
        pytest.param("remat", "bf16/nf4", marks=pytest.mark.slow),
        pytest.param("branches", "bf16/int8", marks=pytest.mark.slow),
    ],
)
@pytest.mark.cpu
def test_one_layer_is_wide_at_a_time(form, policy):
    model, x = mpjax.wrap(Layers(form), policy), jax.ShapeDtypeStruct((2, 512), jnp.float32)
    variables = jax.eval_shape(model.init, KEY, x)
    backward = jax.jit(jax.grad(lambda x, variables: model.apply(variables, x).sum()))
    lowered = backward.lower(x, variables)
    assert not re.search(r"(12x512|512x12)x512x(f32|bf16)", lowered.as_text())
    if form not in ("branches", "second axis"):  # XLA copies the codes of these.
        # All 12 layers would take 24 bytes in bf16. JAX 0.10 needs more beside the layer in use.
        most = 11 if jax.__version_info__ >= (0, 11) else 13
        assert lowered.compile().memory_analysis().temp_size_in_bytes / 512**2 < most


@each_format
def test_an_embedding_is_dequantized_only_where_it_is_read(storage):
    model = mpjax.wrap(nn.Embed(1001, 128), f"bf16/{storage}")
    variables, tokens = init(model, TOKENS), np.array([[3, 1000, -1, 1001]])
    np.testing.assert_allclose(
        jax.jit(model.apply)(variables, tokens),
        nn.Embed(1001, 128).apply(jax.device_put(decoded(variables)), tokens),
        atol=1e-6,
    )
    assert "1001x128xf32" not in jax.jit(model.apply).lower(variables, tokens).as_text()


def test_int8_codes_go_straight_into_an_int8_matmul():
    model, x = mpjax.wrap(nn.Dense(96), "int8/int8"), np.ones((8, 128), np.float32)
    both = jax.jit(jax.value_and_grad(lambda x, variables: (model.apply(variables, x) ** 2).sum()))
    text = both.trace(x, abstract_init(model, x)).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.dot_general") == 2
    assert "128x96xf32" not in text and "128x96xbf16" not in text


@pytest.mark.thorough
def test_transformations_around_a_frozen_model():
    plain, x = nn.Sequential([nn.Dense(65), jnp.tanh, nn.Dense(64)]), np.ones((3, 64), np.float32)
    model = mpjax.wrap(plain, "f32/nf4")
    variables = init(model, x)

    def derivatives(model, variables):
        def energy(row):
            return (model.apply(variables, row) ** 2).sum()

        penalty = jax.grad(lambda row: (jax.grad(energy)(row) ** 2).sum())
        return jax.vmap(penalty)(x), jax.jacfwd(jax.checkpoint(energy))(x[0])

    ours, theirs = jax.jit(
        lambda: (derivatives(model, variables), derivatives(plain, decoded(variables)))
    )()
    assert_close(ours, theirs, 1e-4)
    assert_close(model.apply(variables, x), plain.apply(decoded(variables), x), 1e-5)


def test_a_base_that_was_wrapped_by_itself_keeps_nothing_wide():
    base = mpjax.wrap(nn.Dense(256), "bf16/nf4")
    model, x = mpjax.wrap(nn.Sequential([base, nn.Dense(2)]), "bf16/f32"), np.ones((1, 256), "f4")
    variables = abstract_init(model, x)
    saved = jax.eval_shape(lambda v: jax.vjp(lambda x: model.apply(v, x), x)[1], variables)
    assert size(saved) <= size(variables) < 0.65 * 256 * 256


class NnxLanguage(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(101, 64, rngs=rngs)
        self.tied = self.table.embedding
        build = nnx.vmap(lambda key: nnx.LoRALinear(64, 64, lora_rank=2, rngs=nnx.Rngs(key)))
        self.blocks = build(jax.random.split(rngs(), 3))

    def __call__(self, tokens):
        layer = nnx.remat(lambda block, x: x + jnp.tanh(block(x)))
        run = nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return run(self.blocks, self.table(tokens)) @ self.tied[...].T


def nnx_loss(model):
    return optax.softmax_cross_entropy_with_integer_labels(model(TOKENS), TOKENS[::-1]).mean()


@pytest.fixture(scope="module")
def nnx_original():
    return nnx.jit(lambda: NnxLanguage(nnx.Rngs(0)))()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("storage", "wrt"),
    [pytest.param("int8", nnx.Param, marks=pytest.mark.slow), ("nf4", nnx.LoRAParam)],
)
def test_nnx_lora(nnx_original, storage, wrt):
    policy = f"bf16/{storage}"
    model = mpjax.wrap(nnx_original, policy, {nnx.LoRAParam: "bf16/f32", "tied": policy})
    assert model.tied is model.table.embedding and not isinstance(model.tied, nnx.Param)
    assert dtypes(nnx.state(model, nnx.LoRAParam)) == {"float32"}
    reference = nnx.clone(nnx_original)
    nnx.update(reference, decoded(nnx.to_pure_dict(nnx.state(model))))
    frozen = jax.device_get(nnx.state(model.blocks.kernel))
    optimizer = nnx.Optimizer(model, mpjax.optimizer(optax.adamw(1e-2), "bf16/nf4"), wrt=wrt)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = mpjax.value_and_grad(nnx_loss, optimizer)(model)
        optimizer.update(model, grads)
        return loss, grads["blocks"]["lora"]

    losses, grads = zip(*(step(model, optimizer) for _ in range(10)), strict=True)
    expected, expected_grads = nnx.jit(nnx.value_and_grad(nnx_loss))(reference)
    np.testing.assert_allclose(losses[0], expected, rtol=5e-3)
    assert_close(grads[0], expected_grads["blocks"]["lora"], 0.03)
    assert losses[-1] < 0.95 * losses[0]
    assert_same_bits(nnx.state(model.blocks.kernel), frozen)
    assert "3x64x64xf32" not in step.lower(model, optimizer).as_text()


def test_nnx_wraps_again_and_takes_an_adapter_later():
    x, linear = np.ones((1, 64), np.float32), nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    frozen = mpjax.wrap(linear, "f32/nf4")
    abstract = mpjax.wrap(nnx.eval_shape(lambda: linear), "f32/nf4")
    assert jax.tree.map(jax.typeof, nnx.state(abstract)) == jax.tree.map(
        jax.typeof, nnx.state(frozen)
    )
    thawed = mpjax.wrap(frozen, "f32/f32")
    assert isinstance(thawed.kernel, nnx.Param) and isinstance(linear.kernel, nnx.Param)
    adapted = nnx.LoRA(64, 2, 64, base_module=frozen, rngs=nnx.Rngs(1))
    for model in (thawed, adapted, mpjax.wrap(frozen, "f32/nf4")):
        assert_close(model(x), frozen(x), 1e-5)
    grads = nnx.grad(lambda m: m(x).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(adapted)
    assert np.asarray(grads["lora_b"][...]).any()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("storage", "kind"),
    [
        ("int8", "Auto"),
        ("nf4", "Explicit"),
        pytest.param("nf4", "Auto", marks=pytest.mark.slow),
        pytest.param("int8", "Explicit", marks=pytest.mark.slow),
    ],
)
def test_sharding_metadata_reaches_codes_and_scales(storage, kind):
    mesh = make_mesh((2, 2), ("x", "y"), axis_types=(getattr(jax.sharding.AxisType, kind),) * 2)
    names = ("x", "y") if kind == "Auto" else (None, "y")
    draw, x = nn.initializers.normal(), np.ones((4, 128), np.float32)
    dense = mpjax.wrap(
        nn.Dense(64, False, kernel_init=nn.with_partitioning(draw, names)), f"f32/{storage}"
    )
    variables = init(dense, x)
    placed = jax.device_put(nn.unbox(variables), nn.get_sharding(variables, mesh))
    with jax.set_mesh(mesh):
        rngs, draw = nnx.Rngs(0), nnx.with_partitioning(draw, names)
        linear = mpjax.wrap(
            nnx.Linear(128, 64, use_bias=False, kernel_init=draw, rngs=rngs), f"f32/{storage}"
        )
        graph, state = nnx.split(linear)
        again = jax.device_put(state, nnx.get_named_sharding(state, mesh))
        assert jax.tree.map(
            lambda a, b: a.sharding.is_equivalent_to(b.sharding, 2), state, again
        ) == jax.tree.map(lambda _: True, state)
        for tree, call in ((placed, dense.apply), (state, lambda s, x: nnx.merge(graph, s)(x))):
            assert all(leaf.sharding.spec[1] == "y" for leaf in jax.tree.leaves(tree))
            (kernel,) = jax.tree.leaves(decoded(tree))
            y, dx = jax.jit(
                jax.value_and_grad(lambda x, tree, call=call: (call(tree, x) ** 2).sum())
            )(x, tree)
            assert_close((y, dx), (((x @ kernel) ** 2).sum(), 2 * x @ kernel @ kernel.T), 1e-4)


def test_under_shard_map():
    mesh = make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    model, x = mpjax.wrap(nn.Dense(64), "f32/nf4"), np.ones((4, 64), np.float32)
    variables = init(model, x)
    slope = jax.grad(lambda x, variables: (model.apply(variables, x) ** 2).sum())
    mapped = jax.shard_map(slope, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    assert_close(jax.jit(mapped)(x, variables), jax.jit(slope)(x, variables), 1e-5)
