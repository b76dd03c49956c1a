"""`budget=` trades memory for work, and changes no answer."""

import itertools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.extend import core
from jax.sharding import AxisType

import mpjax
from tests.autocast.checks import BUDGET, error, normal, strict
from tests.devices import make_mesh
from tests.marks import slow_but
from tests.reading import loops
from tests.zoo.layouts import KEY, MODELS, X, saved_bytes, step

POLICIES = jax.checkpoint_policies
TOKENS = normal(512, 32, seed=1)
LAYERS = [
    (normal(32, 128, seed=i, scale=0.2), normal(128, 32, seed=i, scale=0.1)) for i in range(3)
]


def layer(x, up, down):
    return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down


def network(layer):
    def loss(layers, x):
        for weights in layers:
            x = layer(x, *weights)
        return (x**2).mean()

    return loss


def count(name, fn, *args):
    """How often a primitive runs, but for the rounds of a loop."""

    def within(jaxpr):
        own = sum(eqn.primitive.name == name for eqn in jaxpr.eqns)
        return own + sum(map(within, core.subjaxprs(jaxpr)))

    return within(jax.make_jaxpr(fn)(*args).jaxpr)


def kept(fn, *args):
    leaves = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args))
    return [x for x in leaves if x.size >= TOKENS.size // 8 and len(TOKENS) in x.shape]


def total(arrays):
    return sum(x.size * x.dtype.itemsize for x in arrays)


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_a_smaller_budget_saves_no_more_and_zero_much_less(name):
    variables = jax.eval_shape(MODELS[name].init, KEY, X)
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), variables)
    saved = [saved_bytes(MODELS[name], f"bf16/f32,budget={n}", variables) for n in (0, 0.6, 1)]
    assert saved == sorted(saved) and saved[0] < 0.8 * saved[-1]
    assert saved[0] <= saved_bytes(MODELS[name], "bf16/f32", variables)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case",
    slow_but(
        [("attention", "bf16/f32"), ("scanned and checkpointed", "f16/f32")],
        itertools.product(MODELS, ["bf16/f32", "f16/f32"]),
    ),
)
def test_the_loss_is_the_same_and_the_gradient_as_good(case):
    name, policy = case
    variables = jax.jit(MODELS[name].init)(KEY, X)
    (_, exact), (loss, _) = (step(MODELS[name], each, variables) for each in (None, policy))
    same, gradient = step(MODELS[name], f"{policy},budget=0.4", variables)
    assert abs(same / loss - 1) < 1e-6
    assert error(gradient, exact) < BUDGET[policy]


def test_one_opens_the_authors_checkpoints_and_zero_adds_its_own():
    def matmuls(layer, option):
        loss = mpjax.autocast(network(layer), "bf16/f32" + option)
        return count("mpjax_matmul", jax.grad(loss, (0, 1)), LAYERS, TOKENS)

    plain, checkpointed = 3 * 6, 3 * 7
    assert matmuls(layer, "") == matmuls(jax.checkpoint(layer), ",budget=1") == plain
    assert matmuls(jax.checkpoint(layer), "") == checkpointed <= matmuls(layer, ",budget=0")
    with_policy = jax.checkpoint(layer, policy=POLICIES.save_only_these_names("nothing"))
    assert matmuls(with_policy, ",budget=1") == checkpointed


def test_an_authors_checkpoint_stands_if_no_segment_could_cover_it():
    def noting(x, up, down):
        hidden = jax.nn.standardize(x) @ up
        jax.debug.callback(lambda _: None, hidden[0, 0])
        return x + jax.nn.gelu(hidden) @ down

    plain = network(jax.checkpoint(noting))
    least, default = (
        total(kept(mpjax.autocast(plain, f"bf16/f32{option}"), LAYERS, TOKENS))
        for option in (",budget=0", "")
    )
    assert least <= default


def in_blocks(layer):
    def run(x, up, down):
        block = jax.checkpoint(lambda x, _: (lax.scan(step, x, length=4)[0], None))
        step = lambda x, _: (layer(x, up, down), None)  # noqa: E731
        return lax.scan(block, x, length=4)[0]

    return run


def with_a_rule(x, up, down):
    activation = jax.custom_vjp(jnp.tanh)
    activation.defvjp(lambda h: (jnp.tanh(h), h), lambda h, g: (g / jnp.cosh(h) ** 2,))
    return x + activation(x @ up) @ down


def pairwise(x, up, down):
    return layer(x, up, down) + jax.checkpoint(
        lambda x: jnp.sort(x[:, :, None] * x[:, None]).mean(-1)
    )(x)


@pytest.mark.parametrize(
    ("layer", "share"), [(in_blocks(layer), 1), (pairwise, 1), (with_a_rule, 0.3)]
)
def test_zero_saves_no_more_than_no_budget(layer, share):
    least, default = (
        total(kept(mpjax.autocast(network(layer), f"bf16/f32{option}"), LAYERS, TOKENS))
        for option in (",budget=0", "")
    )
    assert least <= share * default


@pytest.mark.thorough
def test_frozen_matrices_stay_codes_inside_a_segment():
    plain = nn.Sequential([nn.Dense(64), nn.gelu] * 6)
    x, frozen = normal(512, 64), mpjax.wrap(plain, "bf16/int8")
    variables = jax.jit(frozen.init)(KEY, x)
    found, expected = (
        strict(jax.grad(lambda x, model=model: model.apply(variables, x).sum()))(x)
        for model in (mpjax.wrap(plain, "bf16/int8,budget=0"), frozen)
    )
    assert error(found, expected) < 0.02


@pytest.mark.thorough
def test_under_f32_it_rounds_nothing():
    loss = network(layer)
    found = strict(jax.grad(mpjax.autocast(loss, "f32/f32,budget=0")))(LAYERS, TOKENS)
    assert error(found, jax.grad(loss)(LAYERS, TOKENS)) < 1e-6


@pytest.mark.thorough
def test_random_bits_are_drawn_once_and_their_mask_is_saved_in_bits():
    def dropping(x, up, down):
        mask = jax.random.bernoulli(KEY, 0.5, (len(x), 128))
        return x + jnp.where(mask, jax.nn.gelu(jax.nn.standardize(x) @ up), 0) @ down

    plain = network(jax.checkpoint(dropping))
    loss = mpjax.autocast(plain, "bf16/f32,budget=0")
    assert count("random_bits", jax.grad(loss), LAYERS, TOKENS) == len(LAYERS)
    assert [x.shape for x in kept(loss, LAYERS, TOKENS) if x.dtype == np.uint8] == [(512, 16)] * 3
    assert error(strict(jax.grad(loss))(LAYERS, TOKENS), jax.grad(plain)(LAYERS, TOKENS)) < 0.02


@pytest.mark.parametrize("kind", ["io_callback", "debug", "pure_callback", "in a rule"])
def test_a_callback_runs_once(kind):
    calls = []

    def note(x):
        calls.append(x)
        return np.float32(1)

    def noting(x, up, down):
        hidden, one = jax.nn.standardize(x) @ up, jax.ShapeDtypeStruct((), np.float32)
        seen = lax.stop_gradient(hidden[0, 0])
        if kind == "debug":
            jax.debug.callback(note, seen)
        elif kind == "in a rule":
            noted = jax.custom_vjp(lambda h: h)
            noted.defvjp(lambda h: (h * io_callback(note, one, h[0, 0]), None), lambda _, g: (g,))
            hidden = noted(hidden)
        else:
            hidden *= (io_callback if kind == "io_callback" else jax.pure_callback)(note, one, seen)
        return x + jax.nn.gelu(hidden) @ down

    loss = mpjax.autocast(network(noting), "bf16/f32,budget=0")
    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(LAYERS, TOKENS))
    jax.effects_barrier()
    assert len(calls) == len(LAYERS)


@pytest.mark.thorough
@pytest.mark.parametrize("budget", [0, 1])
def test_a_checkpoint_with_effects_has_those_that_jax_gives_it(budget):
    def count_under(policy):
        counter = jax.new_ref(jnp.zeros(()))

        def counting(*args):
            counter[...] += 1
            return layer(*args)

        jax.jit(jax.grad(mpjax.autocast(network(jax.checkpoint(counting)), policy)))(LAYERS, TOKENS)
        return counter[...]

    assert count_under(f"bf16/f32,budget={budget}") == count_under("f32/f32")


@pytest.mark.parametrize("options", ["", ",saved=int8", ",budget=0.5"])
def test_jax_prints_a_step_with_checkpoints_and_what_it_saves(options, capsys):
    plain = network(jax.checkpoint(layer, policy=POLICIES.dots_saveable if not options else None))
    loss = mpjax.autocast(plain, f"bf16/f32{options}")
    assert "name=mpjax_0" in str(jax.make_jaxpr(loss)(LAYERS, TOKENS))
    assert "mpjax_matmul" in str(jax.make_jaxpr(jax.grad(loss))(LAYERS, TOKENS))
    jax.ad_checkpoint.print_saved_residuals(loss, LAYERS, TOKENS)
    assert "[512," in capsys.readouterr().out


@pytest.mark.thorough
def test_a_bf16_stream_is_saved_in_int8_inside_a_shard_map():
    mesh = make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    plain = network(
        jax.shard_map(layer, mesh=mesh, in_specs=(P("batch"), P(), P()), out_specs=P("batch"))
    )
    loss = mpjax.autocast(plain, "bf16/f32,saved=int8,stream=bf16")
    assert error(strict(jax.grad(loss))(LAYERS, TOKENS), jax.grad(plain)(LAYERS, TOKENS)) < 0.04


@pytest.mark.thorough
def test_a_callback_in_a_backward_rule_runs_no_more_often_in_a_second_derivative():
    def calls_under(policy):
        calls, noted = [], jax.custom_vjp(lambda h: h)
        noted.defvjp(
            lambda h: (h, None), lambda _, g: (jax.debug.callback(calls.append, g[0, 0]), (g,))[1]
        )
        plain = network(lambda x, up, down: x + jax.nn.gelu(noted(x @ up)) @ down)
        slope = jax.grad(mpjax.autocast(plain, policy), 1)
        penalty = jax.grad(lambda layers: jnp.square(slope(layers, TOKENS)).sum())
        jax.block_until_ready(jax.jit(penalty)(LAYERS[:2]))
        jax.effects_barrier()
        return len(calls)

    assert calls_under("bf16/f32,budget=0") == calls_under("f32/f32")


@pytest.mark.thorough
@pytest.mark.parametrize("policy", ["fp8/f32", "int8/f32", "f16/f32,budget=0"])
@pytest.mark.parametrize("inside", ["both", "the loop", "neither"])
def test_a_while_loop_of_scaled_matmuls_runs_in_a_checkpoint(policy, inside):
    def loss_under(policy):
        def cast(fn, when):
            return mpjax.autocast(fn, policy) if inside == when else fn

        def settling(x, up, down):  # Only its last round is differentiated.
            start, *weights = lax.stop_gradient((x, up, down))
            once = cast(lambda *args: layer(*args) / 2, "neither")
            rounds = lambda s: (s[0] + 1, once(s[1], *weights))  # noqa: E731
            return once(lax.while_loop(lambda s: s[0] < 2, rounds, (0, start))[1] + x, up, down)

        return cast(network(jax.checkpoint(cast(settling, "the loop"))), "both")

    found, expected = (strict(jax.grad(loss_under(p)))(LAYERS[:1], TOKENS) for p in (policy, "f32"))
    assert error(found, expected) < (0.005 if policy.startswith("f16") else 0.15)


@pytest.mark.thorough
@pytest.mark.parametrize("options", ["bf16/f32,grads=bf16", "f16/f32", "f32/f32"])
def test_at_zero_a_wide_layer_runs_in_chunks_of_tokens(options):
    x, plain = normal(2, 4096, 32, seed=1), network(layer)
    loss = mpjax.autocast(plain, f"{options},budget=0")
    assert [eqn.params["length"] for eqn in loops(loss, LAYERS[:1], x)] == [4]
    value, gradient = strict(jax.value_and_grad(loss))(LAYERS[:1], x)
    assert abs(value / strict(mpjax.autocast(plain, options))(LAYERS[:1], x) - 1) < 1e-6
    assert error(gradient, jax.grad(plain)(LAYERS[:1], x)) < (0.01 if "bf16" in options else 1e-3)


@pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")
def test_a_layer_with_one_scale_for_all_its_tokens_is_not_cut():
    loss = mpjax.autocast(network(layer), "fp8/f32,budget=0")
    assert not loops(loss, LAYERS, normal(2, 4096, 32))


@pytest.mark.thorough
@pytest.mark.cpu
def test_a_cpu_needs_less_memory_under_plain_grad():
    def temporary(option):
        gradient = jax.jit(jax.grad(mpjax.autocast(network(layer), "bf16/f32" + option)))
        compiled = gradient.lower(LAYERS * 4, normal(1500, 32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(",budget=0") < 0.5 * temporary("")


@pytest.mark.thorough
def test_vmap_inside_and_outside_of_the_gradient():
    plain, batch = network(layer), np.stack([TOKENS, 3 * TOKENS[::-1]])

    def both(loss):
        summed = jax.grad(lambda layers: jax.vmap(loss, (None, 0))(layers, batch).sum())
        return summed(LAYERS[:2]), jax.vmap(jax.grad(loss), (None, 0))(LAYERS[:2], batch)

    loss = mpjax.autocast(plain, "bf16/f32,budget=0.4")
    assert error(strict(lambda: both(loss))(), jax.jit(lambda: both(plain))()) < 0.02


@pytest.mark.thorough
def test_forward_mode_and_a_second_derivative():
    def derivatives(loss):
        penalty = jax.grad(lambda w: (jax.grad(loss, 1)(w, TOKENS) ** 2).sum())
        return jax.jvp(lambda w: loss(w, TOKENS), [LAYERS[:2]], [LAYERS[1:]])[1], penalty(
            LAYERS[:2]
        )

    loss = mpjax.autocast(network(layer), "f32/f32,budget=0")
    found, expected = (jax.jit(lambda f=f: derivatives(f))() for f in (loss, network(layer)))
    assert max(map(error, found, expected)) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shape", [(4, 4096), (16384,)])
def test_a_sharded_batch_is_not_gathered(axis_type, shape):
    x, plain = normal(*shape, 32, seed=1), network(layer)
    gradient = strict(jax.grad(mpjax.autocast(plain, "bf16/f32,budget=0")))
    expected = jax.grad(plain)(LAYERS[:1], x)
    with jax.set_mesh(make_mesh((4,), ("data",), axis_types=(axis_type,))):
        args = jax.device_put(LAYERS[:1], P()), jax.device_put(x, P("data"))
        compiled = gradient.lower(*args).compile()
        assert error(compiled(*args), expected) < 0.02
    assert "all-gather" not in compiled.as_text()


def of_nnx(policy):
    layers = (step for _ in range(9) for step in (nnx.Linear(32, 32, rngs=nnx.Rngs(0)), nnx.gelu))
    graph, params = nnx.split(mpjax.wrap(nnx.Sequential(*layers), policy))
    return lambda params: nnx.merge(graph, params)(TOKENS), params


def of_equinox(policy):
    model = mpjax.wrap(eqx.nn.MLP(32, 32, 32, 8, jax.nn.gelu, key=KEY), policy)
    params, rest = eqx.partition(model, eqx.is_array)
    return lambda params: jax.vmap(eqx.combine(params, rest))(TOKENS), params


def of_haiku(policy):
    model = hk.transform(lambda x: hk.nets.MLP([32] * 9, activation=jax.nn.gelu)(x))
    model = mpjax.wrap(model, policy)
    return lambda params: model.apply(params, None, TOKENS), jax.eval_shape(model.init, KEY, TOKENS)


@pytest.mark.parametrize("build", [of_nnx, of_equinox, of_haiku])
def test_each_library_saves_less_at_zero(build):
    least, most = (total(kept(*build(f"bf16/f32,budget={n}"))) for n in (0, 1))
    assert least < 0.7 * most


@pytest.mark.thorough
def test_attention_is_kept_only_with_the_very_scores_that_it_normalized():
    """Beside statistics from other scores, logits of this size would overflow."""

    class Attending(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(32)(x)
            for _ in range(2):
                x = x + nn.MultiHeadAttention(1)(60 * nn.LayerNorm()(x)) / 60
            return x

    x, model = TOKENS[None], Attending()
    variables = jax.jit(model.init)(KEY, x)
    wrapped = mpjax.wrap(model, "bf16/f32,saved=int8,budget=0.6")
    gradient = jax.grad(lambda variables: (wrapped.apply(variables, x) ** 2).mean())
    assert (
        count("mpjax_attention", gradient, variables)
        < 4
        < count("mpjax_matmul", gradient, variables)
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(strict(gradient)(variables)))


def test_a_rule_cannot_set_a_budget():
    with pytest.raises(ValueError, match="whole model"):
        mpjax.wrap(nn.Dense(2), "bf16/f32", {"**": "bf16/f32,budget=0"})


def named(x, up, down):
    x = checkpoint_name(x, "input")
    return x + jax.nn.gelu(checkpoint_name(jax.nn.standardize(x) @ up, "hidden")) @ down


def offloading(*names):
    places = {"offload_src": "device", "offload_dst": "pinned_host"}
    return POLICIES.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=names, **places
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("policy", "width"), [("bf16/f32", 2), ("f32/f16", 2), ("bf16/f32,saved=int8", 1)]
)
@pytest.mark.parametrize(
    "saves",
    [
        POLICIES.dots_saveable,
        POLICIES.save_only_these_names("hidden"),
        offloading("input", "hidden"),
    ],
    ids=["dots", "names", "offloaded"],
)
def test_what_an_authors_policy_saves_is_narrow(saves, policy, width):
    def plain(layers, x):
        return network(jax.checkpoint(named, policy=saves))(layers[1:], x @ layers[0][0][:, :32])

    loss = mpjax.autocast(plain, policy)
    arrays = [x for x in kept(lambda w: loss(w, TOKENS), LAYERS) if x.size >= TOKENS.size]
    assert [x.dtype.itemsize for x in arrays if x.shape[-1] == 128] == [width] * 2
    # The first matmul's operand and the loss's may be wide.
    assert sum(x.dtype.itemsize > width for x in arrays) <= 2
    expected = jax.grad(lambda w: network(layer)(w[1:], TOKENS @ w[0][0][:, :32]))(LAYERS)
    assert error(strict(jax.grad(loss))(LAYERS, TOKENS), expected) < 0.03


def test_an_outer_checkpoint_saves_none_of_the_inner_ones_copies():
    def twice(x, up, down):
        inner = jax.checkpoint(layer)
        return inner(inner(x, up, down), up, down)

    loss = mpjax.autocast(
        lambda w: network(jax.checkpoint(twice))(w, TOKENS @ w[0][0][:, :32]), "bf16/f32"
    )
    assert (
        sum(x.dtype == jnp.bfloat16 and x.size == TOKENS.size for x in kept(loss, LAYERS)) == 1 + 3
    )
