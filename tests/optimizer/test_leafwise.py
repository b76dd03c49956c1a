"""The CPU's leaf-by-leaf step: the same numbers as the plain one, in less memory."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from mpjax._optimizer import leafwise
from mpjax._optimizer.leafwise import take_or_skip
from tests.optimizer.helpers import apply, assert_same_bits, normal, stepper

SIZE = 2**14


def tangled(a, b, c, old):
    """Shared norms, calls over several leaves, and repeated, unchanged and fixed outputs."""
    halve = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf / 2, tree))
    a, b = halve(halve((a, b)))
    a = a / (a.max() + b.max())
    c = c * c.min()
    updates = [a, b, c, c, a[:3] + c[:3]]
    return updates, [a + old[0], c, old[2], a.max() + c.max(), 1.0]


@pytest.mark.parametrize(("in_turn", "moments"), [(True, "bf16"), (True, None), (False, None)])
@pytest.mark.parametrize("go", [True, False])
@pytest.mark.cpu
def test_cutting_changes_no_result(go, in_turn, moments):
    leaves = [normal(seed, SIZE) for seed in range(3)]
    old = [*(normal(seed, SIZE) for seed in range(3, 6)), normal(6), normal(7)]

    def staged(leaves, old, go):
        def step():
            return go, tangled(*leaves, old)

        options = {"may_trace": True, "in_turn": in_turn, "moment_kind": moments}
        return take_or_skip(step, old, lambda go: go, **options)[1]

    compiled = jax.jit(staged).lower(leaves, old, go).compile()
    # Two and not three, since `b` is needed whole by `a`.
    assert compiled.as_text().count(" conditional(") == (2 if moments else 0)
    updates, new = jax.jit(tangled)(*leaves, old)
    if go:
        chex.assert_trees_all_close(compiled(leaves, old, go), (updates, new), rtol=1e-6)
    else:
        zeros = [np.full(update.shape, -0.0, np.float32) for update in updates]
        assert_same_bits(compiled(leaves, old, go), (zeros, old))


@pytest.mark.thorough
@pytest.mark.parametrize("gradient", [0.5, np.inf])
@pytest.mark.cpu
def test_the_tpus_barriers_change_no_bit(monkeypatch, gradient):
    tx = mpjax.optimizer(optax.sgd(0.25, momentum=0.5), "bf16/bf16", state="int8", loss_scale=1)
    params = [np.asarray(normal(seed, SIZE), jnp.bfloat16) for seed in range(2)]
    grads = [gradient * np.asarray(normal(seed, SIZE)) for seed in range(2, 4)]
    arguments = (params, jax.jit(tx.init)(params), grads)
    expected = jax.jit(lambda *arguments: apply(tx, *arguments))(*arguments)
    monkeypatch.setattr(leafwise, "_conditional", leafwise._between_barriers)
    step = jax.jit(lambda *arguments: apply(tx, *arguments)).lower(*arguments).compile()
    assert " conditional(" not in step.as_text()
    assert_same_bits(step(*arguments), expected)


@pytest.mark.thorough
def test_leaves_of_one_shape_share_a_trace_and_not_their_random_bits():
    tx = mpjax.optimizer(optax.adamw(1e-3), "f32/f16,state=int8,rounding=stochastic")

    def operations(count):
        params = [jax.ShapeDtypeStruct((128, 128), jnp.float16)] * count
        lowered = stepper(tx).lower(params, jax.eval_shape(tx.init, params), params)
        return len(lowered.as_text().splitlines())

    assert (operations(6) - operations(2)) / 4 < 30  # A leaf's own update has hundreds.
    params, grads = [np.ones(SIZE, np.float16)] * 2, [np.ones(SIZE, np.float32)] * 2
    (first, second), _ = stepper(tx)(params, jax.jit(tx.init)(params), grads)
    assert (first != second).mean() > 0.05


def test_a_state_reset_to_zeros_still_steps():
    tx = mpjax.optimizer(optax.sgd(0.5), "bf16/bf16")
    params = np.ones(SIZE, jnp.bfloat16)
    shapes = jax.eval_shape(tx.init, params)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    new, _ = stepper(tx)(params, state, params)
    assert_same_bits(new, np.full_like(params, 0.5))


def test_a_callback_in_the_inner_optimizer_runs_once():
    seen = []

    def watch(updates, _):
        jax.debug.callback(seen.append, updates[0])
        return updates

    tx = mpjax.optimizer(optax.stateless(watch), "f16/f32")
    jax.jit(lambda p: apply(tx, p, tx.init(p), p))(jnp.ones(SIZE))
    jax.effects_barrier()
    assert seen == [1]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("f16/f32", {}),
        ("bf16/bf16", {"state": "int8"}),
        pytest.param("f16/f16", {}, marks=pytest.mark.slow),
        pytest.param(
            "f16/f16", {"state": "int8", "rounding": "stochastic"}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
@pytest.mark.cpu
def test_no_wide_copy_of_all_the_weights_or_moments_is_alive(policy, options):
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    tx = mpjax.optimizer(inner, policy, **options)
    params = [jax.ShapeDtypeStruct((512, 512), mpjax.get_policy(policy).param_dtype)] * 12
    grads = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 12
    step = jax.jit(lambda *arguments: apply(tx, *arguments), donate_argnums=(0, 1))
    memory = step.lower(params, jax.eval_shape(tx.init, params), grads).compile().memory_analysis()
    assert memory.temp_size_in_bytes / (12 * 512 * 512) < 2


@pytest.mark.parametrize("policy", ["f32/f16", "f32/bf16"])
@pytest.mark.parametrize("count", [1, 6], ids=["one stack", "six matrices"])
@pytest.mark.cpu
def test_a_compensated_update_needs_no_memory_but_its_gradients(policy, count):
    if policy == "f32/f16" and jax.__version_info__ < (0, 12):
        pytest.skip("An older XLA copies the f16 weights, to search the new ones for 65504.")
    tx = mpjax.optimizer(optax.adamw(1e-3), policy)
    params = [jax.ShapeDtypeStruct((512, 512), mpjax.get_policy(policy).param_dtype)] * count
    rows = [jax.ShapeDtypeStruct((8, 512), jnp.float32)] * count

    def step(params, state, rows):
        return apply(tx, params, state, [x.T @ x for x in rows])

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), rows
    )
    spare = 0.01 if jax.__version_info__ >= (0, 12) else 2.01 / count
    assert lowered.compile().memory_analysis().temp_size_in_bytes / (count * 512 * 512) < 4 + spare
