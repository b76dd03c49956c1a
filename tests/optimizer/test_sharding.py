import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import mpjax
from tests.devices import make_mesh
from tests.optimizer.helpers import apply, assert_same_bits, full, init, normal, stepper, wide
from tests.processes import in_two_processes

COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
# Blocks chosen from the shape alone would cross the shards of "odd".
LAYOUT = {
    "tiles": ((128, 128), P("x", "y")),
    "odd": ((20, 108), P(None, ("x", "y"))),
    "bias": ((6,), P()),
}


def mesh_of(shape, names, kind=AxisType.Auto):
    return make_mesh(shape, names, axis_types=(kind,) * len(shape))


def tree(seed, dtype, mesh=None, names=tuple(LAYOUT)):
    leaves = {name: normal(seed, *LAYOUT[name][0], dtype=dtype) for name in names}
    if mesh is None:
        return leaves
    return jax.device_put(leaves, {name: NamedSharding(mesh, LAYOUT[name][1]) for name in names})


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "state"),
    [
        (AxisType.Auto, "int8"),
        (AxisType.Explicit, "int8"),
        (AxisType.Auto, None),
        pytest.param(AxisType.Explicit, "bf16", marks=pytest.mark.slow),
    ],
)
def test_state_follows_the_parameters_and_only_scalars_travel(kind, state):
    mesh = mesh_of((2, 2), ("x", "y"), kind)
    tx = mpjax.optimizer(optax.adam(1e-2), "f16/f16", state=state)
    params, grads = tree(0, np.float16, mesh), tree(1, np.float32, mesh)
    with jax.set_mesh(mesh):
        before = tx.init(params)
        step = stepper(tx).lower(params, before, grads).compile()
        new, after = step(params, before, grads)
    for each in (before, after):
        for path, leaf in jax.tree.leaves_with_path(each):
            spec = LAYOUT[path[-1].key][1] if leaf.ndim else P()
            assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, spec), leaf.ndim), path
    results = COLLECTIVE.findall(step.as_text())
    assert results
    assert not any(re.search(r"\[\d", result) for result in results)
    expected = wide(params["odd"]) - 1e-2 * np.sign(wide(grads["odd"]))
    np.testing.assert_allclose(wide(new["odd"]), expected, rtol=1e-3, atol=1e-4)


def test_stochastic_rounding_does_not_depend_on_the_mesh():
    tx = mpjax.optimizer(optax.trace(0.5), "bf16/bf16", state="int8", rounding="stochastic")
    step = jax.jit(lambda params, grads: apply(tx, params, tx.init(params), grads))
    one, four = (
        step(tree(0, jnp.bfloat16, mesh, ["tiles"]), tree(1, np.float32, mesh, ["tiles"]))
        for mesh in (None, mesh_of((2, 2), ("x", "y")))
    )
    assert_same_bits(one, four)


def data_parallel_step(tx, params, state, x):
    grads = mpjax.grad(lambda w: (w.astype(jnp.float16) * x).astype(jnp.float32).mean(), state)
    return apply(tx, params, state, jax.lax.pmean(grads(params), "x"))


def batches():
    """Gradients whose mean over four shards is 2.5e-4 a weight; then one shard overflows."""
    good = np.repeat(np.arange(1, 5, dtype=np.float16)[:, None] * 0.0512, 512, 1)
    return good, good * np.array([[1], [1], [1e5], [1]], np.float32).clip(0, 6e4).astype(np.float16)


@pytest.mark.thorough
@pytest.mark.cpu
def test_pmap_replicas_round_alike_and_skip_together():
    tx = mpjax.optimizer(optax.sgd(1.0), "f16/f16", rounding="stochastic")
    params = np.ones((4, 512), np.float16)
    step = jax.pmap(functools.partial(data_parallel_step, tx), "x")
    good, bad = batches()
    params, state = step(params, jax.pmap(tx.init)(params), good)
    first = np.asarray(params)
    assert (first == first[0]).all()
    np.testing.assert_allclose(1 - wide(first).mean(), 2.5e-4, rtol=0.15)
    params, state = step(params, state, bad)
    np.testing.assert_array_equal(params, first)
    np.testing.assert_array_equal(mpjax.stats(state).scale, [2**14] * 4)


def test_shard_map_gives_the_gradient_that_jax_gives():
    mesh, tx = mesh_of((4,), ("x",)), mpjax.optimizer(optax.sgd(1.0), "f16/f32")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P())
    def step(params, state, x):
        grads = mpjax.grad(lambda w: jax.lax.pmean((w * x).mean(), "x"), state)(params)
        return apply(tx, params, state, grads)

    params = full(512, 0)
    np.testing.assert_allclose(step(params, init(tx, params), batches()[0])[0], -2.5e-4, rtol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(("check_vma", "axis_name"), [(True, None), (False, None), (False, "x")])
def test_all_shards_skip_when_one_overflows(check_vma, axis_name):
    mesh = mesh_of((4,), ("x",))
    tx = mpjax.optimizer(optax.sgd(1.0, 0.9), "f16/f16", state="int8", axis_name=axis_name)
    params = full((64, 64), 1, np.float16)
    state = init(tx, params)
    specs = P("x"), jax.tree.map(lambda leaf: P("x") if leaf.ndim else P(), state)
    mapped = jax.shard_map(
        functools.partial(apply, tx),
        mesh=mesh,
        in_specs=(*specs, P("x")),
        out_specs=specs,
        check_vma=check_vma,
    )
    step, grads = jax.jit(mapped), np.full((64, 64), 0.5, np.float32)

    def on_each_device(value):
        return [shard.data.item() for shard in value.addressable_shards]

    grads[40, 0] = np.inf
    after, skipped = step(params, state, grads)
    assert_same_bits((after, skipped[1:]), (params, state[1:]))
    assert on_each_device(skipped.scaling.loss_scale) == [2**14] * 4
    grads[40, 0] = -1e6
    after, taken = step(params, state, grads)
    assert np.asarray(after)[0, 0] == 0.5
    assert on_each_device(taken.saturated) == [True] * 4


@pytest.mark.cpu
@pytest.mark.parametrize("policy", ["f16/f32", "bf16/f32"])
@pytest.mark.parametrize(("axis_name", "skipped"), [(None, [1, 1, 1, 1]), ((), [0, 0, 1, 0])])
def test_pmap_skips_together_unless_its_runs_are_separate(policy, axis_name, skipped):
    tx = mpjax.optimizer(optax.sgd(1.0), policy, axis_name=axis_name)
    step = jax.pmap(lambda params, grads: apply(tx, params, tx.init(params), grads))
    params, state = step(np.zeros(4, np.float32), np.array([1, 1, np.nan, 1], np.float32))
    np.testing.assert_array_equal(params, np.array(skipped) - 1)
    np.testing.assert_array_equal(mpjax.stats(state).skipped_total, skipped)


@pytest.mark.parametrize("is_manual", [True, False], ids=["shard_map", "explicit"])
@pytest.mark.parametrize(
    ("inner", "bad"),
    [(optax.MultiSteps(optax.adam(0.5), 1), 1e21), (optax.adam(0.5, eps=0.0), 0.0)],
    ids=["by stand-ins", "read in full"],
)
def test_one_shards_bad_update_is_skipped_by_all(inner, bad, is_manual):
    tx, mesh = mpjax.optimizer(inner, "bf16/f32"), mesh_of((4,), ("x",), AxisType.Explicit)

    def step(grads):
        params = jnp.zeros_like(grads)
        return apply(tx, params, tx.init(params), grads)[0]

    with jax.set_mesh(mesh):
        step = jax.jit(jax.shard_map(step, out_specs=P("x")) if is_manual else step)
        grads = np.ones(2**16, np.float32)
        np.testing.assert_allclose(step(jax.device_put(grads, P("x"))), -0.5, rtol=1e-4)
        grads = np.where(np.arange(2**16) == 5, np.float32(bad), grads)
        np.testing.assert_array_equal(step(jax.device_put(grads, P("x"))), 0)


@pytest.mark.parametrize("check_vma", [True, False])
def test_restored_scales_that_differ_are_joined_before_a_step_is_taken(check_vma):
    """Each device holds a part of the weight, so its gradient is a sum over all their scales."""
    tx = mpjax.optimizer(optax.sgd(1.0), "f16/f32")

    def run(scale):
        def step(carry, _):
            gradient = mpjax.grad(lambda w: jax.lax.all_gather(w, "x").sum(), carry[1])(carry[0])
            return apply(tx, *carry, gradient), None

        params = 0 * scale
        state = optax.tree.set(tx.init(params), loss_scale=scale[0])
        state = jax.tree.map(lambda x: x + jnp.zeros_like(scale[0], x.dtype), state)
        params, state = jax.lax.scan(step, (params, state), length=2)[0]
        return params, mpjax.stats(state).scale[None]

    specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": check_vma}
    mapped = jax.jit(jax.shard_map(run, mesh=mesh_of((4,), ("x",)), **specs))
    np.testing.assert_array_equal(mapped(np.float32([8, 2, 8, 4])), [[-4] * 4, [2] * 4])


@pytest.mark.slow
def test_two_processes_agree():
    reports = in_two_processes("tests.optimizer.worker")
    assert reports[0] == reports[1]
    scale, skipped, replicated_mean, sharded_mean, _ = reports[0].split()
    assert (float(scale), int(skipped)) == (2**14, 1)
    np.testing.assert_allclose([float(replicated_mean), float(sharded_mean)], 0.9991, atol=5e-5)
