"""`lax.ragged_dot` in tiles, against one NumPy matmul for each expert."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpjax
from mpjax._ops.tiling import Problem, Tiling
from tests.autocast.checks import error, normal, strict
from tests.devices import make_mesh

slow = pytest.mark.slow
X, W, G = normal(96, 32), normal(8, 32, 48, seed=1), normal(96, 48, seed=2)
ROUTINGS = {
    "uneven": [1, 17, 8, 9, 30, 7, 16, 8],
    "most padding": [9, 9, 9, 9, 9, 9, 9, 33],
    "empty groups": [0, 0, 50, 0, 1, 0, 45, 0],
    "one takes all": [0, 0, 0, 96, 0, 0, 0, 0],
    "unused rows": [3, 0, 20, 5, 0, 0, 11, 2],
    "no rows used": [0] * 8,
    "more than there are": [40, 0, 40, 0, 0, 40, 0, 5],
}
UNEVEN = np.int32(ROUTINGS["uneven"])
# Relative error in norm: one rounding of each operand, or f32's sums.
BUDGETS = {"bf16/f32": 5e-3, "f16/f32": 6e-4, "tf32/f32": 6e-4, "f32/f16/f32": 1e-6}


# For 96 rows in 8 groups, with as few tiles as the worst routing needs.
TILINGS = {
    "one round": Tiling(8, True, 1, 11),
    "a loop": Tiling(16, True, 3, 2),
    "only copies": Tiling(8, False, 5, 4),
    "only in place": Tiling(96, True),
}


@pytest.fixture
def force(monkeypatch):
    """`force(tiling)` has every ragged dot run so. None is the dense way."""
    yield lambda tiling: monkeypatch.setattr(Problem, "tiling", lambda _: tiling)
    jax.clear_caches()


def with_gradients(fn):
    def run(x, w, g, sizes):
        y, pull_back = jax.vjp(lambda x, w: fn(x, w, sizes), x, w)
        return y, *pull_back(g)

    return run


def experts(policy):
    return with_gradients(mpjax.autocast(lax.ragged_dot, policy))


def assert_right(results, x, w, g, sizes, budget):
    x, w, g = (np.float64(each) for each in (x, w, g))
    y, dx, dw = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    for expert, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[expert], end)
        y[rows], dx[rows] = x[rows] @ w[expert], g[rows] @ w[expert].T
        dw[expert] = x[rows].T @ g[rows]
    for ours, exact in zip(results, (y, dx, dw), strict=True):
        is_finite = np.isfinite(exact)
        np.testing.assert_array_equal(np.isfinite(ours), is_finite)
        assert not np.asarray(ours)[exact == 0].any()
        assert not exact.any() or error(np.asarray(ours)[is_finite], exact[is_finite]) < budget


def assert_right_for_any_routing(run, budget):
    for sizes in ROUTINGS.values():
        assert_right(run(X, W, G, np.int32(sizes)), X, W, G, sizes, budget)
    x, w, g, sizes = X.copy(), W.copy(), G.copy(), ROUTINGS["unused rows"]
    x[41:], g[41:] = np.nan, np.inf  # The unused rows.
    w[1], w[3, 0, 0], x[0, 0] = np.nan, np.nan, np.nan  # An idle expert, and two busy ones.
    assert_right(run(x, w, g, np.int32(sizes)), x, w, g, sizes, budget)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("policy", "way"),
    [
        ("bf16/f32", "a loop"),
        *(pytest.param("bf16/f32", way, marks=slow) for way in TILINGS if way != "a loop"),
        *(pytest.param(p, "one round", marks=slow) for p in BUDGETS if p != "bf16/f32"),
    ],
)
def test_each_row_meets_only_its_own_expert(policy, way, force):
    force(TILINGS[way])
    assert_right_for_any_routing(strict(experts(policy)), BUDGETS[policy])


@pytest.mark.parametrize("policy", ["bf16/f32", pytest.param("f16/f32", marks=slow)])
def test_the_dense_way_is_right_for_any_routing(policy, force):
    force(None)
    run = strict(experts(policy))
    for sizes in ROUTINGS.values():
        assert_right(run(X, W, G, np.int32(sizes)), X, W, G, sizes, BUDGETS[policy])


@pytest.mark.parametrize("rows", [1, 7, 16, 97, 1000, 4096])
@pytest.mark.parametrize("groups", [1, 3, 128])
def test_every_tiling_has_tiles_enough(rows, groups):
    problem = Problem(rows, groups, 64, 64, 2, 2, 2, False, False, False, "cpu")
    for length, starts_in_place, rounds, tiles in problem._candidates(2**16):
        for busy in range(1, min(groups, rows) + 1):  # All but one of them have a single row.
            sizes = np.array([1] * (busy - 1) + [rows - busy + 1])
            assert rounds * tiles >= (np.ceil(sizes / length) - starts_in_place).sum()


@slow
@pytest.mark.parametrize("way", [None, "a loop"])
def test_stored_weights_get_their_gradient_rounded_once(way, force):
    force(TILINGS.get(way))
    x, w, g = (each.astype(jnp.bfloat16) for each in (X, W, G))
    results = strict(experts("bf16/bf16"))(x, w, g, UNEVEN)
    assert_right([np.float32(each) for each in results], x, w, g, UNEVEN, 2.5e-3)


@slow
@pytest.mark.parametrize("policy", ["bf16/f32", "int8/f32"])
@pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")
def test_sharded_experts_stay_on_their_devices(policy, force):
    force(Tiling(16, True))
    mesh = make_mesh((4,), ("experts",), axis_types=(jax.sharding.AxisType.Auto,))
    whole, cut = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("experts")))
    step = jax.jit(
        experts(policy), in_shardings=(whole, cut, whole, whole), out_shardings=(whole, whole, cut)
    )
    compiled = step.lower(X, W, G, UNEVEN).compile({"xla_allow_excess_precision": False})
    if policy in BUDGETS:
        assert_right_for_any_routing(compiled, BUDGETS[policy])
    assert_right(compiled(X, W, G, UNEVEN), X, W, G, UNEVEN, BUDGETS.get(policy, 2e-2))
    assert "[8,32,48]" not in compiled.as_text()


@slow
@pytest.mark.parametrize(("shape", "way"), [((4, 1), "only copies"), ((2, 2), "a loop")])
def test_experts_inside_a_shard_map(shape, way, force):
    force(TILINGS[way])
    mesh = make_mesh(shape, ("experts", "other"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    cut = jax.P("experts")
    local = jax.shard_map(
        lax.ragged_dot, mesh=mesh, in_specs=cut, out_specs=cut, axis_names={"experts"}
    )
    x, w, g, sizes = (np.concatenate([each] * shape[0]) for each in (X, W, G, UNEVEN))
    results = strict(with_gradients(mpjax.autocast(local, "bf16/f32")))(x, w, g, sizes)
    assert_right(results, x, w, g, sizes, BUDGETS["bf16/f32"])


@slow
def test_vmap_gives_each_example_its_own_routing(force):
    force(TILINGS["a loop"])
    examples = [(X, W, G, UNEVEN), (-X, W[::-1], G, np.int32(ROUTINGS["unused rows"]))]
    results = strict(jax.vmap(experts("bf16/f32")))(*map(np.stack, zip(*examples, strict=True)))
    for i, example in enumerate(examples):
        assert_right([result[i] for result in results], *example, BUDGETS["bf16/f32"])


@slow
@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "numbers"),
    [
        ((2, 9, 16), (3, 16, 5), [[2, 0, 6], [4, 4, 1]], ((((2,), (1,)), ((), ())), [1], [0])),
        ((9, 2, 16), (5, 16, 3), [2, 0, 6], ((((2,), (1,)), ((), ())), [0], [2])),
        ((2, 9, 4), (2, 9, 5), [[2, 0, 6], [4, 4, 1]], ((((0, 1), (0, 1)), ((), ())), [1], [])),
        ((2, 9, 4), (9, 2, 5), [[2, 0, 6], [4, 4, 1]], ((((1,), (0,)), ((0,), (1,))), [1], [])),
    ],
)
def test_other_arrangements_of_the_axes(lhs, rhs, sizes, numbers):
    def dot(x, w):
        arrangement = lax.RaggedDotDimensionNumbers(*numbers)
        return lax.ragged_dot_general(x, w, np.int32(sizes), arrangement, "highest")

    x, w = normal(*lhs), normal(*rhs, seed=1)
    assert error(strict(mpjax.autocast(dot, "bf16/f32"))(x, w), jax.jit(dot)(x, w)) < 1e-6


@pytest.mark.cpu
@pytest.mark.parametrize("policy", ["bf16/f32", "f32/f16/f32", "fp8/f32"])
@pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")
def test_the_work_does_not_grow_with_the_experts(policy):
    shapes = [(4096, 512), (32, 512, 512), (4096, 512)]
    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    sizes = jax.ShapeDtypeStruct((32,), np.int32)
    flops = jax.jit(experts(policy)).lower(*arrays, sizes).cost_analysis()["flops"]
    assert flops < 2.5 * 3 * 2 * 4096 * 512 * 512


WRITTEN = {
    "cast to bf16": ("f16/f32", jnp.bfloat16, None, 5e-3),
    "cast to f16": ("bf16/f32", np.float16, None, 6e-4),
    "cast, with a precision": ("bf16/f32", jnp.bfloat16, "highest", 5e-3),
    "high": ("bf16/f32", np.float32, "high", 6e-4),
}


@pytest.mark.parametrize(
    "name", [n if n == "high" else pytest.param(n, marks=slow) for n in WRITTEN]
)
def test_a_cast_or_a_precision_keeps_the_tiles(name, force):
    """Only tiles keep a NaN in one expert from the others' rows."""
    policy, dtype, precision, budget = WRITTEN[name]

    def dot(x, w, sizes):
        return lax.ragged_dot(x.astype(dtype), w.astype(dtype), sizes, precision).astype(x.dtype)

    force(TILINGS["one round"])
    run = strict(with_gradients(mpjax.autocast(dot, policy)))
    assert_right_for_any_routing(run, budget)
    if name == "high":
        assert run.lower(X, W, G, UNEVEN).as_text().count("precision = [HIGH, HIGH]") == 6


@pytest.mark.parametrize(("policy", "platform"), [("bf16/f32", "tpu"), ("f32/f32", "cuda")])
def test_a_tpu_and_a_plain_policy_keep_xlas_own(policy, platform):
    exported = jax.export.export(jax.jit(experts(policy)), platforms=[platform])(X, W, G, UNEVEN)
    assert "chlo.ragged_dot" in exported.mlir_module()
