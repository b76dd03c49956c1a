import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mpjax
from mpjax import convert
from tests.devices import make_mesh
from tests.optimizer.helpers import assert_same_bits, full, normal, run, stepper, wide

ADAM, CLIP = optax.adam(1e-3), optax.clip_by_global_norm(100.0)
GRADS = {"w": normal(1, 64, 32)}


@pytest.fixture(scope="module")
def plain_run():
    return run(optax.chain(CLIP, ADAM), {"w": normal(0, 64, 32)}, lambda *_: GRADS, 5)


def test_the_residual_keeps_the_rest_of_1_001():
    tx = mpjax.optimizer(optax.sgd(1.0), "f32/f16")
    params, state = convert({"w": np.array([1.001], np.float32)}, "f32/f16", tx)
    assert_same_bits(params, {"w": np.array([1.001], np.float16)})
    assert convert(params, "f32", opt_state=state) == ({"w": np.float32(1.001)}, None)


@pytest.mark.parametrize("value", [70000, -65600, np.inf, np.nan])
def test_a_weight_that_does_not_fit_is_named_and_nothing_changes(value):
    params = {"a": full(2, 1.001), "head": {"kernel": jnp.array([1.0, value])}}
    before = jax.device_get(params)
    with pytest.raises(ValueError, match=r"params\['head'\]\['kernel'\] holds"):
        convert(params, "f32/f16", mpjax.optimizer(ADAM, "f32/f16"))
    assert_same_bits(params, before)


def test_a_moment_that_does_not_fit_is_named():
    params, tx = full(2, 1), optax.trace(0.9)
    with pytest.raises(ValueError, match=r"opt_state.trace holds a value of size 100000"):
        convert(params, "f32/f16", tx, optax.TraceState(full(2, 1e5)))


def test_a_plain_run_passes_through_bf16_and_back_unchanged(plain_run):
    tx = optax.chain(CLIP, mpjax.optimizer(ADAM, "bf16/bf16"))
    params, state = convert(plain_run[0], "bf16/bf16", tx, plain_run[1])
    assert params["w"].dtype == jnp.bfloat16
    assert_same_bits(convert(params, "f32", optax.chain(CLIP, ADAM), state), plain_run)


@pytest.mark.thorough
def test_a_plain_run_continues_in_8_bits(plain_run):
    plain = optax.chain(CLIP, ADAM)
    tx = mpjax.optimizer(plain, "f16/f16", state="int8")
    converted = convert(plain_run[0], "f16/f16", tx, plain_run[1])
    chex.assert_trees_all_equal_shapes_and_dtypes(
        converted[1], jax.eval_shape(tx.init, converted[0])
    )
    params, state = jax.jit(stepper(tx), donate_argnums=(0, 1))(*converted, GRADS)
    params, state = convert(params, "f32", plain, state)
    expected, _ = stepper(plain)(*plain_run, GRADS)
    assert optax.tree.get(state, "count") == 6
    assert np.abs(params["w"] - expected["w"]).mean() < 0.03 * 1e-3


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (True, True, (2**14, 1)),
        (1, True, (2**15, 1)),
        (True, 8, (8, 1)),
        (False, True, (2**15, 1)),
        (True, False, (1, 1)),
        (False, False, (1, 1)),
    ],
)
def test_only_a_dynamic_scale_carries_over(before, after, expected):
    old, new = (mpjax.optimizer(optax.sgd(1.0), "f32", loss_scale=each) for each in (before, after))
    _, state = run(old, full(1, 1), lambda *_: full(1, np.nan), 1)
    stats = mpjax.stats(convert(full(1, 1), "f32", new, state)[1])
    assert (stats.scale, stats.skipped_total) == expected


def test_loss_scaling_moves_into_optimizer():
    old = optax.chain(mpjax.loss_scaling("f16/f32"), ADAM)
    params, state = run(old, full(1, 1), lambda *_: full(1, np.inf), 1)
    _, state = convert(params, "f16/f16", mpjax.optimizer(ADAM, "f16/f16"), state)
    assert (mpjax.stats(state).scale, optax.tree.get(state, "count")) == (2**14, 1)


def test_a_template_gives_each_leaf_its_dtype_and_sharding():
    mesh = make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    params = {"body": np.full(8, 1.001, np.float32), "head": full(1, 7e4), "ids": np.arange(2)}
    like = {**params, "body": jax.ShapeDtypeStruct((8,), jnp.float16, sharding=sharding)}
    new, state = convert(params, like, mpjax.optimizer(ADAM, "f16/f16"))
    assert (new["body"].dtype, new["head"].dtype) == (jnp.float16, jnp.float32)
    assert new["ids"] is params["ids"]
    assert new["body"].sharding == state.residual["body"].sharding == sharding
    assert np.asarray(state.residual["body"]).all()


@pytest.mark.thorough
def test_nnx_objects_come_back_new():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))

    model = build()
    old = nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (m(normal(0, 4, 2)) ** 3).sum())(model))

    step(model, old)
    wrapped = mpjax.wrap(build(), "f32/bf16")
    fresh = nnx.Optimizer(wrapped, mpjax.optimizer(ADAM, "f32/bf16"), wrt=nnx.Param)
    narrow, new = convert(model, wrapped, fresh, old)
    assert type(narrow) is type(wrapped)
    assert narrow.layers[0].kernel.dtype == jnp.bfloat16
    assert (new.step[...], fresh.step[...]) == (1, 0)
    back, again = convert(narrow, build(), old, new)
    assert_same_bits(nnx.state((back, again)), nnx.state((model, old)))
    step(narrow, new)
    assert wide(narrow.layers[1].mean[...]).any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p, s: convert(p, "f16"), ValueError, "f16/f32"),
        (lambda p, s: convert(p, "f64"), ValueError, "jax_enable_x64"),
        (lambda p, s: convert(p, {"v": p["w"]}), ValueError, "absent in `to`"),
        (lambda p, s: convert(p, "f32", s), TypeError, "optax transformation"),
        (lambda p, s: convert(p, "f32", optax.lion(1.0), s), ValueError, "no place for nu/w"),
        (lambda p, s: convert(p, "f32", optax.amsgrad(1.0), s), ValueError, "lacks nu_max/w"),
        (lambda p, s: convert({"w": full(2, 1)}, "f32", ADAM, s), ValueError, "has the shape"),
        (lambda p, s: convert({"params": p, "opt_state": s}, "f32/f16"), TypeError, "TrainState"),
        (lambda p, s: jax.jit(lambda p: convert(p, "f32"))(p), TypeError, "outside jit"),
    ],
)
def test_bad_input(plain_run, call, error, message):
    with pytest.raises(error, match=message):
        call(*plain_run)


def test_a_table_among_the_parameters_keeps_its_digits_whatever_the_target_holds():
    params = {"betas": full(2, 1.001), "kernel": full(2, 1.001)}
    new, _ = convert(params, optax.tree.cast(params, jnp.bfloat16))
    assert (new["betas"] == params["betas"]).all() and new["kernel"].dtype == jnp.bfloat16


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: (x, x), lambda x: {"a": x, "b": [x]}])
@pytest.mark.parametrize("kind", [nnx.BatchStat, nnx.Variable])
def test_an_nnx_variable_that_is_no_parameter_keeps_its_digits_whatever_it_holds(kind, hold):
    value = jnp.array([1.001])
    state = nnx.State({"w": nnx.Param(hold(value)), "seen": kind(hold(value))})
    like = jax.tree.map(lambda x: x.astype(jnp.bfloat16), state)
    cast = mpjax.get_policy("bf16/bf16").cast_to_param(state)
    for new in (mpjax.convert(state, "bf16/bf16")[0], mpjax.convert(state, like)[0], cast):
        assert {x.dtype.name for x in jax.tree.leaves(new["w"])} == {"bfloat16"}
        for leaf in jax.tree.leaves(new["seen"]):
            np.testing.assert_array_equal(leaf, value, strict=True)
