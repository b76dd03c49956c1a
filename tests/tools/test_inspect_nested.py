"""`inspect` inside loops, branches, checkpoints, custom derivatives and meshes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import mpjax
from benchmarks.inspection import cross_entropy, statistics_bytes
from benchmarks.models import WORKLOADS
from mpjax._tools.inspection.ranges import BIAS, CHUNK, count_exponents
from mpjax._tools.inspection.reference import Reference
from mpjax._tools.inspection.subject import Subject
from tests.tools.test_inspect import X, mean_square, variables_of
from tests.zoo.hosts import weighted


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_jvp
def with_jvp(x, w):
    return x @ w


@jax.custom_vjp
def with_vjp(x, w):
    return x @ w


with_jvp.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1] + p[0] @ t[1]))
with_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))


def scanned(x, w):
    return jax.lax.scan(lambda x, _: (jax.checkpoint(layer)(x, w), None), x, length=3)[0]


def looped(x, w):
    def step(carry):
        return carry[0] + 1, layer(carry[1], jax.lax.stop_gradient(w))

    return jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1] * w[0]


def sharded(x, w):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(layer, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))(x, w)


# Each with the number of matmuls that its forward pass runs.
FORMS = {
    "scan of remat": (scanned, 3),
    "while": (looped, 2),
    "cond": (lambda x, w: jax.lax.cond(x[0, 0] < 1e9, jax.jit(layer), with_jvp, x, w), 1),
    "custom_jvp": (with_jvp, 1),
    "custom_vjp": (with_vjp, 1),
    "input gradient": (lambda x, w: jax.grad(lambda x: layer(x, w).sum())(x), 2),
    "shard_map": (sharded, 1),
}


@pytest.mark.thorough
@pytest.mark.parametrize("form", FORMS)
def test_sees_every_matmul_and_gives_it_to_its_module(form):
    first = weighted(lambda w, x: FORMS[form][0](x, w), (16, 16))
    plain = nn.Sequential([first, jnp.tanh, nn.Dense(1)])
    variables = variables_of(plain, X)
    report = mpjax.inspect(mean_square, mpjax.wrap(plain, "f16/f32"), variables, X)
    row = report.modules["layers_0"]
    assert (list(report.modules), list(row.work)) == (["layers_0", "layers_2"], ["f16"])
    assert sum(row.activations.histogram.values()) == 2 * X.size * FORMS[form][1]
    assert (row.gradients is None) == (form == "while")
    assert 1e-5 < report.gradient_error < 0.005


@pytest.mark.thorough
def test_first_overflow_in_a_scan_goes_by_round_and_then_by_order():
    """Values grow 16-fold in `late`, which overflows in round 3, before `early` does in round 4."""

    class Cell(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.Dense(16, use_bias=False, dtype=jnp.float16, name="early")(x)
            return nn.Dense(16, use_bias=False, dtype=jnp.float16, name="late")(x), None

    cells = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False}, length=6)
    model = nn.Sequential([cells(), lambda x, _: x, nn.Dense(16, use_bias=False)])
    eye = np.eye(16, dtype=np.float32)
    cell = {"early": {"kernel": eye}, "late": {"kernel": 16 * eye}}
    report = mpjax.inspect(
        lambda model, params, x: 1e-9 * model.apply({"params": params}, x, None).sum(),
        mpjax.wrap(model, "f16/f32"),
        {"layers_0": cell, "layers_2": {"kernel": eye}},
        np.float16(2 * eye),
    )
    assert report.first_overflow == "layers_0/late"
    assert report.modules["layers_0/early"].overflows
    assert report.modules["layers_0/late"].work == {"f16": 6 * 3 * 2 * 16**3}


@pytest.mark.thorough
def test_takes_a_batch_that_an_explicit_mesh_shards():
    plain = nn.Sequential([nn.Dense(4)])
    variables = variables_of(plain, X)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, P("data"))
        report = mpjax.inspect(mean_square, mpjax.wrap(plain, "f16/f32"), variables, x)
    assert sum(report.modules["layers_0"].activations.histogram.values()) == X.size
    assert report.gradient_error < 0.005


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["transformer", *(pytest.param(n, marks=pytest.mark.slow) for n in ("decoder", "cnn"))]
)
@pytest.mark.parametrize("policy", ["bf16/f32", "f16/f32"])
def test_the_reference_is_the_plain_models_gradient(name, policy):
    """It is the narrow program widened, so any rounding left in it would show here."""
    workload = WORKLOADS["tiny"][name]
    shapes = jax.eval_shape(workload.batch, jax.random.key(0))
    batch = [np.random.default_rng(0).uniform(0, 10, x.shape).astype(x.dtype) for x in shapes]
    variables = variables_of(workload.model, batch[0])
    subject = Subject(cross_entropy, mpjax.wrap(workload.model, policy), (variables, *batch))
    index = subject.index(subject.trace(mpjax.get_policy(policy)))
    found = Reference.run(subject, index, None).gradients
    exact = jax.jit(jax.grad(lambda v: cross_entropy(workload.model, v, *batch)))(variables)
    found, exact = (np.hstack([np.ravel(x) for x in jax.tree.leaves(g)]) for g in (found, exact))
    assert np.linalg.norm(found - exact) < 1e-5 * np.linalg.norm(exact)


@pytest.mark.thorough
def test_no_value_of_a_transformer_has_only_f16s_range():
    workload = WORKLOADS["tiny"]["transformer"]
    batch = workload.batch(jax.random.key(0))
    report = mpjax.inspect(
        lambda *args: 1e9 * cross_entropy(*args),
        mpjax.wrap(workload.model, "f16/f32"),
        variables_of(workload.model, batch[0]),
        *batch,
    )
    rows = [row for row in report.modules.values() if row.work]
    assert any(row.attention for row in rows) and all(list(row.work) == ["f16"] for row in rows)
    formats = {found.format for row in rows for found in (row.activations, row.gradients)}
    assert formats == {mpjax.Format.FP32}
    assert (report.first_overflow, report.loss_scale) == (None, 2**15)
    assert report.gradient_error < 0.002


@pytest.mark.parametrize("shape", [(2 * CHUNK + 5,), (2, 3, 50, CHUNK // 32)])
def test_counts_a_tensor_of_several_chunks_once(shape):
    exponents = np.random.default_rng(0).integers(-126, 128, np.prod(shape) - 3)
    values = np.append(np.ldexp(-1.5, exponents), [0, np.inf, np.nan])
    counts = count_exponents(values.astype(np.float32).reshape(shape))
    expected = np.bincount(exponents + BIAS, minlength=256)
    expected[[0, -1]] = 1, 2
    np.testing.assert_array_equal(counts, expected)


@pytest.mark.parametrize("size", [1e-28, 1.0, 1e30])
def test_measures_gradients_of_any_size_and_blames_a_nan_on_the_policy(size):
    exact = np.full((64, 128), size, np.float32)
    reference = Reference(1.0, [exact, exact], [], None)
    outcome = reference.measure(lambda _: [1.0, 1.25 * exact, np.nan * exact])
    assert outcome.error([0]) == pytest.approx(0.25, rel=1e-4)
    assert outcome.error([1]) == np.inf
    np.testing.assert_allclose(outcome.squares[:, 1], exact.size * size**2, rtol=1e-4)


@pytest.mark.thorough
def test_memory_for_statistics_does_not_grow_with_the_batch():
    model = mpjax.wrap(nn.Sequential([nn.Dense(256), nn.tanh, nn.Dense(256)]), "f16/f32")
    extra = []
    for batch in (2**12, 2**16):
        x = jax.ShapeDtypeStruct((batch, 256), jnp.float32)
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        without, including = statistics_bytes(mean_square, model, variables, x)
        extra.append(including - without)
    assert extra[1] <= extra[0] + 2**20
