"""No bad step under any policy, and no change to a good one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from optax import contrib

import mpjax
from tests.optimizer import stored
from tests.optimizer.helpers import apply, assert_same_bits, full, init, normal, stepper

LARGE = 2**14
each_size = pytest.mark.parametrize("size", [8, LARGE], ids=["read in full", "by stand-ins"])


@pytest.mark.parametrize("policy", ["off", "bf16/f32", "bf16/bf16,grads=bf16", "f16/f32"])
def test_a_bad_gradient_is_skipped_and_counted(policy):
    tx = mpjax.optimizer(optax.adamw(optax.linear_schedule(0.1, 0, 9)), policy)
    dtype = mpjax.get_policy(policy).param_dtype
    params = [normal(0, LARGE, dtype=dtype).at[0].set(-0.0), normal(1, 3, dtype=dtype)]
    good, step, state = [normal(2, LARGE), normal(3, 3)], stepper(tx), init(tx, params)
    expected = step(params, state, good)
    for count, bad in enumerate((np.nan, np.inf, -np.inf), 1):
        after, new = step(params, state, [good[0].at[77].set(bad), good[1]])
        assert_same_bits((after, new[1:]), (params, state[1:]))
        state = new
        assert mpjax.stats(state)[1:3] == (True, count)
    params, state = step(params, state, good)
    assert_same_bits((params, state[1:]), (expected[0], expected[1][1:]))
    assert mpjax.stats(state)[:4] == (2**12 if policy == "f16/f32" else 1, False, 3, False)


def mapping(fn):
    return optax.stateless(lambda updates, _: jax.tree.map(fn, updates))


# Each is finite on gradients of 1, and not where one entry has the given value.
BAD_UPDATES = {
    "overflow": (optax.sgd(1e30), 1e10),
    "a second moment overflows": (optax.adam(1.0), 1e21),
    "no epsilon": (optax.adam(1.0, eps=0.0), 0.0),
    "an injected epsilon": (optax.inject_hyperparams(optax.adam)(1.0, eps=0.0), 0.0),
    "a root": (mapping(jnp.sqrt), -1.0),
    "a pole": (mapping(lambda g: 1 / (g - 0.5)), 0.5),
    "a choice": (mapping(lambda g: jnp.where(g == 0.5, jnp.nan, g)), 0.5),
    "a scalar": (mapping(lambda g: g * jnp.log(g.min())), -1.0),
    "accumulated": (optax.MultiSteps(optax.sgd(1e30), 1), 1e10),
    "a sum that Adam would square": (optax.MultiSteps(optax.adam(1.0), 2), 1e21),
}


@each_size
@pytest.mark.parametrize("name", BAD_UPDATES)
def test_a_bad_update_of_a_finite_gradient_is_skipped(name, size):
    inner, value = BAD_UPDATES[name]
    tx, params = mpjax.optimizer(inner, "bf16/f32"), normal(0, size)
    step, state = stepper(tx), init(tx, params)
    assert not mpjax.stats(step(params, state, full(size, 1))[1]).skipped
    after, new = step(params, state, full(size, 1).at[5].set(value))
    assert mpjax.stats(new).skipped
    assert_same_bits((after, new[1:]), (params, state[1:]))


@each_size
@pytest.mark.parametrize("gradient", [0.0, 1e-30, 1e25])
def test_an_extreme_step_that_is_finite_is_taken(size, gradient):
    inner = optax.chain(
        optax.clip(1.0), optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=1e-30)
    )
    tx, params = mpjax.optimizer(inner, "f32"), full(size, 1).at[0].set(-np.inf)
    after, state = stepper(tx)(params, init(tx, params), full(size, gradient))
    assert not mpjax.stats(state).skipped
    assert after[0] == -np.inf and 0 < after[1] < 1


@pytest.mark.parametrize("first", [optax.identity(), optax.clip_by_global_norm(1.0)])
def test_adamw_reads_a_large_leaf_only_for_its_gradients_range(first):
    tx, params = mpjax.optimizer(optax.chain(first, optax.adamw(1e-3)), "bf16/f32"), full(LARGE, 1)
    text = stepper(tx).lower(params, init(tx, params), params).as_text()
    assert not [line for line in text.splitlines() if "is_finite" in line and str(LARGE) in line]


@pytest.mark.parametrize("policy", ["bf16/f32", "f16/f16"])
def test_a_bad_entry_in_any_small_leaf_beside_a_large_one_is_skipped(policy):
    tx, dtype = mpjax.optimizer(optax.adam(0.1), policy), mpjax.get_policy(policy).param_dtype
    shapes = [(LARGE,), (3,), (), (0,), (70, 100)]
    params = [np.ones(shape, dtype) for shape in shapes]
    step, state = stepper(tx), init(tx, params)
    for leaf in (1, 2, 4):
        for value in (np.nan, np.inf, -np.inf, -1e21, 1e15):  # The last one's square is finite.
            grads = [np.ones(shape, np.float32) for shape in shapes]
            grads[leaf].flat[-1] = value
            assert mpjax.stats(step(params, state, grads)[1]).skipped == (value != 1e15)


@pytest.mark.cpu
def test_the_check_adds_little_code_for_each_leaf():
    def lines(tx):
        params = [jax.ShapeDtypeStruct((size,), jnp.float32) for size in [LARGE, 64] * 16]
        lowered = stepper(tx).lower(params, jax.eval_shape(tx.init, params), params)
        return lowered.compile().as_text().count("\n")

    inner = optax.adamw(1e-3)
    assert lines(mpjax.optimizer(inner, "bf16/f32")) < 2.5 * lines(inner)


@pytest.mark.parametrize("policy", ["f16/f32", "bf16/bf16"])
def test_an_overflow_in_sams_second_gradient_is_skipped(policy):
    inner = contrib.sam(optax.adam(0.1), optax.sgd(1.0), opaque_mode=True)
    tx, counter = mpjax.optimizer(inner, policy), nnx.Variable(jnp.int32(0))
    params = full(LARGE, 1, mpjax.get_policy(policy).param_dtype)

    @nnx.jit
    def step(counter, params, state, second):
        def grad_fn(params, _):
            counter[...] += 1
            return second * jnp.ones_like(params)

        return apply(tx, params, state, full(LARGE, 1), grad_fn=grad_fn)

    after, state = step(counter, params, init(tx, params), np.nan)
    assert_same_bits(after, params)
    assert mpjax.stats(state)[:2] == (2**14 if policy == "f16/f32" else 1, True)
    assert step(counter, params, state, 1.0)[0][0] == pytest.approx(0.9, abs=0.01)
    assert counter[...] == 2


@pytest.mark.parametrize(
    "inner",
    [
        optax.sgd(0.013, momentum=0.9),
        optax.adam(1e-3),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0, 9))),
    ],
    ids=["sgd", "adam", "adamw"],
)
@pytest.mark.cpu
def test_f32_changes_no_bit_of_a_finite_step(inner):
    def train(tx):
        params = [normal(0, LARGE), normal(1, 128, 8)]
        step, state = stepper(tx), init(tx, params)
        for seed in range(2, 5):
            params, state = step(params, state, [normal(seed, LARGE), normal(seed, 128, 8)])
        return params

    assert_same_bits(train(mpjax.optimizer(inner, "f32/f32")), train(inner))


def test_loss_scaling_zeroes_a_bad_gradient_with_scaling_off():
    tx = mpjax.loss_scaling("bf16/f32")
    updates, state = jax.jit(tx.update)(jnp.array([1, np.nan]), tx.init(None))
    assert not updates.any() and mpjax.stats(state)[:3] == (1, True, 1)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["f32_unscaled", "bf16_compensated"])
def test_a_stored_state_with_no_field_for_skips_restores_by_orbax_and_counts(tmp_path, kind):
    tx, fresh = stored.template(kind)
    saved = serialization.msgpack_restore(stored.path_of(kind, 1).read_bytes())
    saved["opt_state"]["inner_state"] = [saved["opt_state"]["inner_state"]["0"], None]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", saved)
        checkpointer.wait_until_finished()
        run = checkpointer.restore(tmp_path / "old", fresh)
    assert mpjax.stats(run["opt_state"])[:3] == (1, False, 0)
    bad = optax.tree.scale(np.nan, stored.gradient(0))
    _, state = stepper(tx)(run["params"], run["opt_state"], bad)
    state = serialization.from_bytes(fresh["opt_state"], serialization.to_bytes(state))
    assert (*mpjax.stats(state)[:3], state.rounding_step) == (1, True, 1, stored.STEPS)


FROZEN = optax.partition({"t": optax.sgd(0.5), "f": optax.set_to_zero()}, ["t", "f"])
ZEROED = optax.chain(optax.zero_nans(), optax.sgd(0.5))
CLIPPED = optax.chain(optax.clip(1.0), optax.sgd(0.5))


@each_size
@pytest.mark.parametrize(
    ("inner", "policy", "bad", "is_taken"),
    [
        (FROZEN, "bf16/f32", np.nan, True),
        (FROZEN, "f16/f32", np.nan, True),
        (ZEROED, "f32", np.nan, True),
        (ZEROED, "f32", np.inf, False),
        (ZEROED, "f16/f32", np.nan, False),
        (CLIPPED, "bf16/f32", -np.inf, True),
        (CLIPPED, "bf16/f32", np.nan, False),
        (CLIPPED, "f16/f32", np.inf, False),
        (mapping(lambda g: jnp.minimum(g, 1)), "f32", -np.inf, False),
    ],
)
def test_a_bad_gradient_may_be_absorbed_unless_a_scale_must_know(
    inner, policy, bad, is_taken, size
):
    tx, params = mpjax.optimizer(inner, policy), [full(size, 1), full(size, 1)]
    grads = [full(size, 1), full(size, 1).at[5].set(bad)]
    expected = apply(inner, params, inner.init(params), grads)[0] if is_taken else params
    runs = [stepper(tx)(params, tx.init(params), grads)]
    if policy != "f16/f32":
        runs.append(apply(tx, params, tx.init(params), grads))
    for after, state in runs:
        assert mpjax.stats(state).skipped != is_taken
        assert_same_bits(after, expected)
