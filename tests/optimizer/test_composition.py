"""optax's optimizers and wrappers, each against its own f32 run."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import contrib

import mpjax
from tests.optimizer.helpers import apply, assert_same_bits, bytes_of, full, init, normal, run, wide

RATE = 1e-2
ALIASES = [
    "adabelief",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "amsgrad",
    "fromage",
    "lamb",
    "lars",
    "lion",
    "nadam",
    "nadamw",
    "novograd",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sign_sgd",
    "sm3",
    "yogi",
]
CONTRIB = [
    "ademamix",
    "adopt",
    "madgrad",
    "muon",
    "schedule_free_adamw",
    "simplified_ademamix",
]
ADAM = optax.adam(RATE)
IS_MATRIX = {"w": True, "v": True, "b": False}
OPTIMIZERS = {
    **{name: getattr(optax, name)(RATE) for name in ALIASES},
    **{name: getattr(contrib, name)(RATE) for name in CONTRIB},
    # Unclipped, a few of its steps are 1000 times the rate, in f32 too, and swamp the distance.
    "acprop": optax.chain(contrib.acprop(RATE), optax.clip(10 * RATE)),
    "adadelta": optax.adadelta(1.0),
    "centred rmsprop": optax.rmsprop(RATE, centered=True, momentum=0.5),
    "dadapt": contrib.dadapt_adamw(estim_lr0=1e-3),
    "prodigy": contrib.prodigy(estim_lr0=1e-3),
    "momentum": optax.sgd(RATE, momentum=0.9, nesterov=True),
    "noisy sgd": optax.noisy_sgd(RATE, key=0),
    "bf16 mu": optax.adam(RATE, mu_dtype=jnp.bfloat16),
    "schedule and clipping": optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.warmup_cosine_decay_schedule(0, RATE, 5, 30), mask=IS_MATRIX),
    ),
    "clipping last": optax.chain(ADAM, optax.clip_by_global_norm(0.5)),
    "multi steps": optax.MultiSteps(ADAM, 3),
    "partition": optax.partition({True: ADAM, False: optax.sgd(RATE)}, IS_MATRIX),
    "masked": optax.chain(optax.masked(optax.scale_by_adam(), IS_MATRIX), optax.sgd(RATE)),
    "ema": optax.chain(ADAM, optax.ema(0.5)),
    "injected": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(RATE, 0, 30)),
    "apply if finite": optax.apply_if_finite(ADAM, 3),
    "conditional": optax.chain(
        optax.conditionally_transform(optax.scale_by_adam(), lambda step: step > 2), optax.sgd(RATE)
    ),
    "flatten": optax.flatten(ADAM),
    "plateau": optax.chain(ADAM, contrib.reduce_on_plateau(patience=1, rtol=0.5, factor=0.9)),
    "polyak": optax.polyak_sgd(0.1),
    "momo": contrib.momo(0.1),
    "momo adam": contrib.momo_adam(RATE),
    "lbfgs": optax.lbfgs(),
    "line search": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
}
QUICK = {"schedule and clipping"}
QUICK_LEAN = {"multi steps"}

# Two leaves are large enough to be updated in turn on the CPU.
SHAPES = {"w": (128, 128), "v": (256, 64), "b": (8,)}


def trees(seed, scale):
    return {name: normal(seed, *shape, scale=scale) for name, shape in SHAPES.items()}


def train(tx, dtype, name):
    """30 donated steps on a noisy quadratic. The scan proves that the state's types are stable."""
    # Noise makes L-BFGS chaotic: two f32 runs end 2% apart.
    goal, noise = trees(1, 1), trees(2, 0 if name == "lbfgs" else 0.3)

    def step(carry, index):
        def loss(params):
            terms = jax.tree.map(lambda p, g, n: p - g + n * jnp.sin(index), params, goal, noise)
            return sum((term**2 * (1 + (term > 0))).sum() for term in terms.values()) / 4

        params, state = carry
        exact = optax.tree.cast(params, jnp.float32)
        value, grads = jax.value_and_grad(loss)(exact)
        return apply(tx, params, state, grads, value=value, grad=grads, value_fn=loss), None

    scan = jax.jit(lambda *carry: jax.lax.scan(step, carry, jnp.arange(30))[0], donate_argnums=1)
    start = optax.tree.cast(optax.tree.cast(trees(0, 0.1), jnp.float16), dtype)
    params, _ = scan(start, init(tx, start))
    return np.concatenate([np.ravel(wide(params[key]) - wide(start[key])) for key in SHAPES])


def cases(quick):
    slow = pytest.mark.slow
    return [pytest.param(name, marks=() if name in quick else slow) for name in OPTIMIZERS]


@functools.cache
def f32_run(name):
    tx = OPTIMIZERS[name]
    is_class = isinstance(tx, optax.MultiSteps)
    return train(tx if is_class else optax.with_extra_args_support(tx), jnp.float32, name)


def error_against_f32(name, **options):
    """The distance from the f32 run's end, over the distance that that run moved."""
    expected = f32_run(name)
    moved = train(mpjax.optimizer(OPTIMIZERS[name], "f32/f16", **options), jnp.float16, name)
    # Storing the end point in f16 at all costs this much, for weights near 0.1.
    rounding = 3e-5 * np.sqrt(expected.size)
    return (np.linalg.norm(moved - expected) - rounding) / np.linalg.norm(expected)


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases(QUICK))
def test_each_optimizer_follows_its_f32_run(name):
    assert error_against_f32(name) < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases(QUICK_LEAN))
@pytest.mark.filterwarnings("ignore:state='int8' saves nothing")
def test_each_optimizer_follows_its_f32_run_in_8_bits(name):
    assert error_against_f32(name, state="int8") < 0.1


def test_lookahead_has_parameters_of_another_shape_than_its_gradients():
    inner = optax.lookahead(optax.sgd(1e-4), 2, 0.5)
    params = optax.LookaheadParams.init_synced(full(2, 1, np.float16))
    params, _ = run(mpjax.optimizer(inner, "f32/f16"), params, lambda *_: full(2, 1), 1000)
    np.testing.assert_allclose(wide(params.slow), 0.95, rtol=1e-3)


def test_optax_can_read_and_set_inside_the_state():
    inner = optax.chain(optax.inject_hyperparams(optax.adam)(0.5), contrib.reduce_on_plateau())
    params = full(2048, 1, np.float16)
    state = init(mpjax.optimizer(inner, "f16/f16", state="int8"), params)
    assert optax.tree.get(optax.tree.set(state, learning_rate=0.25), "learning_rate") == 0.25
    assert optax.tree.get(state, "scale") == 1


@pytest.mark.parametrize(
    ("policy", "options", "copies"),
    [("f16/f32", {}, 2), ("f16/f16", {}, 3), ("f16/f16", {"state": "int8"}, 5)],
)
def test_tree_map_params_reaches_every_copy(policy, options, copies):
    tx = mpjax.optimizer(ADAM, policy, **options)
    state = jax.eval_shape(tx.init, {"w": full((64, 64), 1, mpjax.get_policy(policy).param_dtype)})
    specs = optax.tree.map_params(
        tx, lambda _, spec: spec, state, {"w": "spec"}, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(specs) == ["spec"] * copies


def test_tree_map_params_passes_over_frozen_leaves():
    tx = mpjax.optimizer(ADAM, "f16/f16", trainable={"w": True, "base": False})
    state = jax.eval_shape(tx.init, dict.fromkeys(("w", "base"), np.ones(2, np.float16)))
    marks = optax.tree.map_params(tx, lambda _: "w", state, transform_non_params=lambda _: None)
    assert jax.tree.leaves(marks) == ["w"] * 3


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (jnp.bfloat16, 2048, {"state": "bf16", "rounding": "stochastic"}),
        (jnp.float16, 2**14, {"loss_scale": True}),
    ],
)
def test_a_derivative_passes_through_two_updates(dtype, size, options):
    def end(rate, weights, grads):
        tx = mpjax.optimizer(optax.sgd(rate, momentum=0.5), "bf16/bf16", **options)
        carry = apply(tx, weights, tx.init(weights), grads)
        # It ends at weights - 2.5 * rate * grads.
        return apply(tx, *carry, grads)[0][0].astype(jnp.float32)

    slopes = jax.jit(jax.grad(end, (0, 1, 2)))(0.25, full(size, 1, dtype), full(size, 2))
    assert [wide(slope).sum() for slope in slopes] == [-5, 1, -0.625]


def test_flax_partitioning_metadata_reaches_the_state():
    params = {"w": nn.Partitioned(full((64, 64), 1, np.float16), ("data", None))}
    tx = mpjax.optimizer(ADAM, "f16/f16", state="int8")
    _, state = jax.eval_shape(lambda p: apply(tx, p, tx.init(p), p), params)
    assert jax.tree.leaves(nn.get_partition_spec(state)).count(jax.P("data", None)) == 5


def test_vmap_gives_each_member_its_own_decision():
    tx = mpjax.optimizer(optax.sgd(0.5), "f16/f16")
    params, grads = full((2, 2**14), 1, np.float16), full((2, 2**14), 1).at[1, 5].set(np.nan)
    params, state = jax.jit(jax.vmap(lambda p, g: apply(tx, p, tx.init(p), g)))(params, grads)
    np.testing.assert_array_equal(params[:, 0], [0.5, 1])
    np.testing.assert_array_equal(mpjax.stats(state).scale, [2**15, 2**14])


@pytest.mark.parametrize(
    "trainable",
    [{"base": False, "adapter": True}, lambda params: {name: name != "base" for name in params}],
    ids=["prefix", "function"],
)
def test_a_frozen_base_is_neither_kept_nor_changed_nor_checked(trainable):
    base = {"w": normal(0, 256, 256, dtype=np.float16).at[0, 0].set(-0.0)}
    params = {"base": base, "adapter": [full(4, 1, np.float16)]}
    grads = {"base": {"w": full((256, 256), np.nan)}, "adapter": [full(4, 1)]}
    tx = mpjax.optimizer(optax.adamw(RATE), "f16/f16", trainable=trainable)
    new, state = run(tx, params, lambda *_: grads, 10)
    assert_same_bits(new["base"], base)
    np.testing.assert_allclose(wide(new["adapter"]), 0.9, rtol=1e-3)
    assert bytes_of(state) < 100
    assert jax.eval_shape(tx.update, grads, state, params)[0]["base"]["w"].dtype == jnp.float16


def test_an_nnx_mask_serves_both_init_and_update():
    model = nnx.Linear(2, 2, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    mask = jax.tree.map(lambda leaf: leaf.ndim == 1, nnx.state(model))
    tx = mpjax.optimizer(optax.sgd(0.5), "f16/f16", trainable=mask)
    optimizer, kernel = nnx.Optimizer(model, tx, wrt=nnx.Param), model.kernel[...]
    nnx.jit(nnx.Optimizer.update)(optimizer, model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_same_bits(model.kernel[...], kernel)
    np.testing.assert_array_equal(model.bias[...], -0.5)


def test_an_equinox_model_can_be_its_own_mask():
    model = eqx.nn.Linear(2, 2, dtype=jnp.float16, key=jax.random.key(0))
    mask = jax.tree.map(lambda leaf: leaf.ndim == 1, model)
    tx = mpjax.optimizer(optax.sgd(0.5), "f16/f16", trainable=mask)
    new, _ = run(tx, model, lambda model, _: jax.tree.map(jnp.ones_like, model), 1)
    assert_same_bits(new.weight, model.weight)
    np.testing.assert_allclose(wide(new.bias), wide(model.bias) - 0.5, atol=1e-3)


@pytest.mark.parametrize(
    "choose",
    [
        lambda path, leaf: "bias" in jax.tree_util.keystr(path),
        lambda path, leaf: path[-1].key == "bias",
        lambda path, leaf: path[-1] == jax.tree_util.DictKey("bias"),
        lambda path, leaf: path[-2].key == "bias",
    ],
    ids=["either", "bare, or raises", "bare, or no match", "variables"],
)
def test_a_trainable_function_under_an_nnx_optimizer(choose):
    model = nnx.Linear(2, 2, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    trainable = functools.partial(jax.tree.map_with_path, choose)
    tx = mpjax.optimizer(optax.sgd(0.5), "f16/f16", trainable=trainable)
    optimizer, kernel = nnx.Optimizer(model, tx, wrt=nnx.Param), model.kernel[...]
    nnx.jit(nnx.Optimizer.update)(optimizer, model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_same_bits(model.kernel[...], kernel)
    np.testing.assert_array_equal(model.bias[...], -0.5)


@pytest.mark.parametrize("policy", ["bf16/bf16", "f16/f16,rounding=stochastic"])
def test_a_weight_of_minus_infinity_stays_so_under_weight_decay(policy):
    tx = mpjax.optimizer(optax.adamw(RATE), policy)
    start, _ = mpjax.convert(np.array([0, -np.inf], np.float32), policy)
    params, state = run(tx, start, lambda *_: jnp.array([1.0, 0.0]), 10)
    np.testing.assert_allclose(mpjax.master_weights(params, state), [-0.1, -np.inf], rtol=0.01)
    assert not mpjax.stats(state).saturated and not mpjax.stats(state).skipped_total
