import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpjax
from mpjax._optimizer import blocks, moments
from tests.optimizer.helpers import bytes_of, full, normal, run, wide

KEY = np.uint32(7)
each_kind = pytest.mark.parametrize("kind", ["bf16", "int8"])


def round_trip(values, dtype, key=KEY):
    grid = blocks.block_grid(values.shape, values.shape)
    return np.asarray(blocks.decode(*blocks.encode(values, key, grid, dtype)))


@pytest.mark.parametrize(("dtype", "budget"), [(jnp.int8, 2 / 89), (jnp.uint8, 4 / 214)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e30])
def test_codes_are_close_unbiased_and_stable(dtype, budget, scale):
    """The budget is a code's step at the peak, when that is only half of the block's range."""
    block = np.asarray(normal(0, 32, scale=scale))
    block = block if dtype == jnp.int8 else np.abs(block)
    decoded = round_trip(np.tile(block, 1024), dtype)
    step = budget * np.abs(block).max()
    errors = wide(decoded).reshape(-1, 32) - block
    assert np.abs(errors).max() < step
    assert np.abs(errors.mean(0)).max() < 4 * step / 2 / math.sqrt(1024)
    # So waiting in MultiSteps adds no noise. Only a block whose unit halves is rounded again.
    assert np.mean(round_trip(decoded, dtype, np.uint32(8)) == decoded) > 0.99


def test_a_second_moment_is_zero_only_if_it_was_and_never_infinite():
    values = np.zeros(32 * 1024, np.float32)
    values[:3], values[32:34] = (1, 1e-30, 0), (3.4e38, np.inf)
    decoded = round_trip(values, jnp.uint8)
    np.testing.assert_array_equal(decoded > 0, values > 0)
    assert np.isfinite(decoded).all()


@pytest.mark.thorough
@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 6)), min_size=1, max_size=4))
def test_blocks_tile_every_shard(axes):
    shard, shape = tuple(n for n, _ in axes), tuple(n * shards for n, shards in axes)
    grid = blocks.block_grid(shape, shard)
    assert all(length % count == 0 for length, count in zip(shape, grid, strict=True))
    assert all(count % shards == 0 for count, (_, shards) in zip(grid, axes, strict=True))
    assert math.prod(shape) // math.prod(grid) >= min(32, math.prod(shard))


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((4096, 4096), (1024, 512)),
        ((64, 64), (16, 8)),
        ((512, 96), (32, 48)),
        ((1000, 100), (200, 4)),
        ((50257, 768), (50257, 24)),
        ((3, 3, 64, 64), (3, 3, 16, 8)),
        ((4099,), (1,)),
    ],
)
def test_the_block_grid_is_part_of_the_stored_format(shape, grid):
    assert blocks.block_grid(shape, shape) == grid


@pytest.mark.thorough
@each_kind
def test_narrow_moments_grow_and_decay_by_small_steps(kind):
    """A thousandth a step is far under either format's last place. One value pins each block."""
    tx = mpjax.optimizer(optax.scale_by_adam(b1=0.999), "f32", state=kind)
    pinned = np.arange(4096) % 32 == 0

    def gradient(_, step):
        early = jnp.where(pinned, 1.0, 0.5)
        return {"grows": early, "decays": jnp.where((step < 1500) | pinned, early, 0)}

    params = {"grows": full(4096, 0), "decays": full(4096, 0)}
    state = moments.decode(run(tx, params, gradient, 3000)[1].inner_state)
    for name, share in {"grows": 1 - 0.999**3000, "decays": 0.999**1500 - 0.999**3000}.items():
        np.testing.assert_allclose(wide(state.mu[name])[~pinned].mean(), share / 2, rtol=0.01)
        np.testing.assert_allclose(wide(state.nu[name])[~pinned].mean(), share / 4, rtol=0.01)


@each_kind
def test_small_leaves_and_state_that_is_no_moment_stay_exact(kind):
    inner = optax.MultiSteps(optax.chain(optax.ema(0.9), optax.scale_by_rss(), optax.adam(1.0)), 2)
    params = {"large": full((64, 32), 1), "small": full(2047, 1)}
    state = jax.eval_shape(mpjax.optimizer(inner, "f32", state=kind).init, params).inner_state
    narrow = [
        jax.tree_util.keystr(path)
        for path, leaf in jax.tree.leaves_with_path(state)
        if leaf.dtype.itemsize < 4
    ]
    assert len(narrow) == {"bf16": 2, "int8": 4}[kind]
    assert all("large" in name and (".mu" in name or ".nu" in name) for name in narrow)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 12),
        ({"state": "bf16"}, 8.01),
        ({"state": "int8"}, 5.2),
        ({"state": "int8", "rounding": "stochastic"}, 4.2),
    ],
    ids=str,
)
def test_bytes_a_parameter(options, limit):
    shapes = [(256, 1024), (1024,), (1000, 256), (256, 4, 64), (256,)]
    params = [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes]
    state = jax.eval_shape(mpjax.optimizer(optax.adamw(1.0), "f16/f16", **options).init, params)
    held = bytes_of((params, state)) / sum(map(math.prod, shapes))
    assert limit - 0.2 < held < limit + 0.01


@pytest.mark.parametrize(
    ("inner", "size"),
    [(optax.sgd(1.0), 4096), (optax.adam(1.0), 10), (optax.rmsprop(1.0, centered=True), 4096)],
)
def test_with_nothing_to_narrow_it_warns(inner, size):
    with pytest.warns(UserWarning, match="saves nothing"):
        jax.eval_shape(mpjax.optimizer(inner, "f32", state="int8").init, full(size, 1))


def test_every_listed_moment_is_a_field_of_an_optax_state():
    states = {cls.__name__: cls for cls in tuple.__subclasses__() if "optax." in cls.__module__}
    for name, fields in moments._MOMENTS.items():
        assert set(fields) <= set(states[name]._fields)


LEAN = [
    ("bf16/bf16", {"state": "int8"}),
    pytest.param("f16/f16", {"state": "int8", "rounding": "stochastic"}, marks=pytest.mark.slow),
    pytest.param("bf16/bf16", {"state": "int8", "rounding": "stochastic"}, marks=pytest.mark.slow),
    pytest.param("bf16/bf16", {"state": "bf16"}, marks=pytest.mark.slow),
]


def bigram_loss_after_training(tx, dtype):
    """A low-rank bigram model on Zipf-distributed tokens, whose rows' gradients differ widely."""
    frequency = 1 / np.arange(1, 129, dtype=np.float32) ** 1.5
    frequency /= frequency.sum()
    truth = jax.nn.softmax(normal(0, 128, 16) @ normal(1, 16, 128) / 2 + np.log(frequency))
    tokens = jnp.asarray(np.random.default_rng(2).choice(128, (1000, 32), p=frequency))
    params = [
        normal(3, 128, 32, scale=0.3).astype(dtype),
        normal(4, 32, 128, scale=0.1, dtype=dtype),
    ]

    def losses(params, tokens):
        return optax.softmax_cross_entropy(params[0][tokens] @ params[1], truth[tokens])

    def gradient(params, step):
        return jax.grad(lambda p: losses(p, tokens[step]).mean())(
            optax.tree.cast(params, "float32")
        )

    params, _ = run(tx, params, gradient, 1000)
    return losses(optax.tree.cast(params, "float32"), np.arange(128)) @ frequency


@pytest.fixture(scope="module")
def f32_loss():
    return bigram_loss_after_training(optax.adamw(1e-3), np.float32)


@pytest.mark.thorough
@pytest.mark.parametrize(("policy", "options"), LEAN, ids=str)
def test_the_lean_settings_track_f32(f32_loss, policy, options):
    tx = mpjax.optimizer(optax.adamw(1e-3), policy, **options)
    loss = bigram_loss_after_training(tx, mpjax.get_policy(policy).param_dtype)
    np.testing.assert_allclose(loss, f32_loss, rtol=0.003)


@pytest.mark.cpu
def test_init_leaves_the_compiler_no_large_constant_to_fold():
    """Folding the blocks' peaks took XLA seconds for each leaf."""
    tx = mpjax.optimizer(optax.trace(0.9), "f32", state="int8")
    compiled = jax.jit(tx.init).lower(full((256, 256), 1)).compile()
    assert " reduce(" in compiled.as_text()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("spike", "clip", "least", "most"),
    [(1e6, 1e9, 0.85, 1), (1e7, 1e9, 0.1, 0.3), (1e7, 64, 0.9, 1)],
)
def test_the_documented_limit_of_a_spike_in_a_tile(spike, clip, least, most):
    """In f32, Adam moves each weight with a steady gradient by its rate at every step."""
    inner = optax.chain(optax.clip(clip), optax.adam(1e-3))
    tx = mpjax.optimizer(inner, "f32,state=int8")

    def gradient(_, step):
        return jnp.ones((64, 32)).at[0, 0].set(jnp.where(step == 2000, spike, 1))

    before, after = (run(tx, jnp.zeros((64, 32)), gradient, steps)[0] for steps in (2000, 3000))
    slowest = np.sort(np.ravel(before - after)[1:])[:31]
    assert least < slowest.mean() < most
