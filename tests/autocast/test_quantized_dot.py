"""The scaled matmul alone, against NumPy. The CPU can run every platform's operations."""

import functools
import math
import re

import gfloat
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
from gfloat.formats import format_info_ocp_e2m1, format_info_ocp_e4m3
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mpjax import Precision
from mpjax._ops.quantized import support
from mpjax._ops.quantized.dot import quantized_dot

KINDS = [p for p in Precision if p.is_scaled]
MATMUL = (((1,), (0,)), ((), ()))
TANGLED = (((3, 0), (1, 2)), ((2,), (3,)))  # Two contracting axes, out of order, and a batch axis.


def dot(kind, numbers=MATMUL, platform="cpu", gradient_operand=None, out_dtype=jnp.float32):
    return functools.partial(
        quantized_dot,
        dimension_numbers=numbers,
        precision=kind,
        gradient_operand=gradient_operand,
        out_dtype=out_dtype,
        platform=platform,
    )


def on_each_platform(kind, lhs, rhs, **options):
    dots = [dot(kind, platform=platform, **options) for platform in ("cpu", "cuda", "tpu")]
    return np.asarray(jax.jit(lambda a, b: jnp.stack([f(a, b) for f in dots]))(lhs, rhs))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def nvfp4(rows):
    """NVIDIA's definition, rounded by gfloat. Each quotient is of exact products, to keep ties."""
    peak, blocks = np.abs(rows).max((1, 2), keepdims=True), []
    for block in np.split(rows, range(16, rows.shape[-1], 16), axis=-1):
        largest = np.abs(block).max(-1, keepdims=True)
        scale = gfloat.round_ndarray(format_info_ocp_e4m3, 448 * largest / peak)
        ratios = 6 * 448 * block / (np.where(scale > 0, scale, 1) * peak)
        blocks.append(gfloat.round_ndarray(format_info_ocp_e2m1, ratios, sat=True) * scale)
    return np.concatenate(blocks, -1) * peak / (6 * 448)


def quantized(rows, kind, is_gradient=False, may_clip=False):
    """What the docs say that a kind makes of (batch, rows, contraction), in f64."""
    rows = rows.astype(ml_dtypes.bfloat16).astype(np.float64)
    if kind is Precision.NVFP4:
        return nvfp4(rows)
    if kind is Precision.INT8:
        largest = np.abs(rows).max(-1, keepdims=True)
        return np.trunc(127 * rows / largest + np.sign(rows) / 2) * largest / 127
    dtype = kind.jax_dtype
    if is_gradient and kind in (Precision.FP8, Precision.FP8_ROW):
        dtype = ml_dtypes.float8_e5m2
    if is_gradient and kind is Precision.MXFP4:
        dtype = ml_dtypes.float8_e4m3fn
    size = 32 if kind in (Precision.MXFP8, Precision.MXFP4) else rows.shape[-1]
    blocks = []
    for block in np.split(rows, range(size, rows.shape[-1], size), axis=-1):
        largest = np.abs(block).max((1, 2) if kind is Precision.FP8 else 2, keepdims=True)
        limit = float(ml_dtypes.finfo(dtype).max)
        scale = 2 ** np.ceil(np.log2(largest / limit))
        whole, clipped = (
            np.clip(block / s, -limit, limit).astype(dtype).astype(np.float64) * s
            for s in (scale, scale / 2)
        )
        errors = [((each - block) ** 2).sum(-1, keepdims=True) for each in (whole, clipped)]
        blocks.append(np.where(may_clip & (errors[1] < errors[0]), clipped, whole))
    return np.concatenate(blocks, -1)


def factors(kind, lhs, rhs, gradient=None, last_axis=None):
    """Both operands, each (batch, rows, contraction), as a kind multiplies them."""
    length = lhs.shape[-1]
    if kind is Precision.NVFP4 and gradient is not None:
        kind = Precision.MXFP8
    is_forward_fp4 = kind is Precision.MXFP4 and gradient is None
    block = math.gcd(last_axis or length, 32) if is_forward_fp4 else 1
    if block > 1:
        rotation = np.kron(np.eye(length // block), scipy.linalg.hadamard(block)) / 8
        lhs, rhs = (x.astype(ml_dtypes.bfloat16).astype(np.float64) @ rotation for x in (lhs, rhs))
        lhs = lhs * 64 / block
    return [quantized(x, kind, gradient == i, is_forward_fp4) for i, x in enumerate((lhs, rhs))]


def product(kind, lhs, rhs, gradient=None):
    left, right = factors(kind, lhs[None], rhs.T[None], gradient)
    return left[0] @ right[0].T


@pytest.mark.parametrize(
    ("kind", "gradient_operand"),
    [(kind, 0) for kind in KINDS]
    + [(Precision.FP8, 1), (Precision.MXFP4, None), (Precision.NVFP4, None)],
)
def test_every_platform_gives_the_documented_numbers(kind, gradient_operand):
    # Heavy tails reach the subnormals, and 5 x 9 terms leave a block part full.
    lhs, rhs = 1e-6 * normal(5, 7, 2, 9) ** 5, 1e3 * normal(3, 9, 5, 2, 4) ** 3
    rows = (
        lhs.transpose(2, 1, 3, 0).reshape(2, 7, 45),
        rhs.transpose(3, 0, 4, 1, 2).reshape(2, 12, 45),
    )
    left, right = factors(kind, *rows, gradient_operand, last_axis=5)
    results = on_each_platform(kind, lhs, rhs, numbers=TANGLED, gradient_operand=gradient_operand)
    assert results.shape == (3, 2, 7, 3, 4)
    error = results.reshape(3, 2, 7, 12) - left @ right.mT
    assert (np.abs(error) <= 1e-6 * np.abs(left) @ np.abs(right).mT).all()  # f32's summation.


def test_nvfp4_rounds_ties_and_small_blocks_as_gfloat_does():
    rng = np.random.default_rng(0)
    x = rng.integers(-24, 25, (512, 64)) * 2.0 ** rng.integers(-20, 1, (512, 1))
    x[::2] *= rng.uniform(0.5, 1, (256, 64))
    x = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    x[0, 0] = 28
    results = on_each_platform(Precision.NVFP4, x, np.eye(64, dtype=np.float32))
    expected = nvfp4(np.float64(x[None]))
    np.testing.assert_allclose(results, np.broadcast_to(expected, results.shape), rtol=1e-6)


@pytest.mark.parametrize("length", [32, 12])
def test_every_platform_rotates_alike(length):
    kind = Precision.MXFP4
    lhs, rhs = normal(length, 7, 2, 3) ** 3, normal(3, 3, length, 2, 4)
    rows = (
        lhs.transpose(2, 1, 3, 0).reshape(2, 7, -1),
        rhs.transpose(3, 0, 4, 1, 2).reshape(2, 12, -1),
    )
    left, right = factors(kind, *rows, last_axis=length)
    error = on_each_platform(kind, lhs, rhs, numbers=TANGLED).reshape(3, 2, 7, 12) - left @ right.mT
    assert (np.abs(error) <= 1e-6 * np.abs(left) @ np.abs(right).mT).all()


def test_rotating_cuts_mxfp4s_error_beside_an_outlier():
    lhs, rhs = normal(256, 32), normal(32, 64)
    lhs[:, 0], rhs[0] = 12 * lhs[:, 0], rhs[0] * 4

    def error(result):
        return np.linalg.norm(result - lhs @ rhs) / np.linalg.norm(lhs @ rhs)

    kind = Precision.MXFP4
    unrotated = quantized(lhs[None], kind)[0] @ quantized(rhs.T[None], kind)[0].T
    assert error(jax.jit(dot(kind))(lhs, rhs)) < 0.75 * error(unrotated)


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_extremes_and_non_finite_values(kind):
    lhs, rhs = normal(5, 64), normal(64, 8)
    run = jax.jit(lambda a, b: jnp.stack([dot(kind, platform=p)(a, b) for p in ("cpu", "cuda")]))
    plain = np.asarray(run(lhs, rhs))

    assert not np.asarray(run(0 * lhs, rhs)).any()
    np.testing.assert_allclose(run(2.0**90 * lhs, 2.0**-100 * rhs), plain / 2**10, rtol=1e-5)

    lhs[0, 3], lhs[1, 40], lhs[2, 63], rhs[5, 7] = np.nan, np.inf, -np.inf, np.nan
    spoiled = np.asarray(run(lhs, rhs))
    assert not np.isfinite(spoiled[:, :3]).any()
    assert not np.isfinite(spoiled[:, :, 7]).any()
    np.testing.assert_allclose(spoiled[:, 3:, :7], plain[:, 3:, :7], atol=1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_empty_operands_and_vectors(kind):
    for platform in ("cpu", "cuda"):
        f = dot(kind, platform=platform, out_dtype=jnp.bfloat16)
        assert jax.eval_shape(f, normal(0, 32), normal(32, 8)).shape == (0, 8)
        vector = jax.eval_shape(f, normal(8, 32), normal(32))
        assert (vector.shape, vector.dtype) == ((8,), jnp.bfloat16)
    no_tokens = jax.jit(dot(kind))(normal(4, 0), normal(0, 8))
    np.testing.assert_array_equal(no_tokens, np.zeros((4, 8)))


@pytest.mark.parametrize("kind", KINDS)
def test_jaxs_strict_modes_and_x64_change_nothing(kind, x64):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for platform in ("cpu", "cuda"):
            traced = jax.make_jaxpr(dot(kind, platform=platform))(normal(8, 32), normal(32, 8))
            assert not {"f64", "i64"} & set(re.findall(r"(\w+)\[", str(traced)))


def test_a_long_int8_sum_does_not_wrap_around():
    ones = np.ones((2, 300_001), np.float32)
    np.testing.assert_allclose(on_each_platform(Precision.INT8, ones, -ones.T), -300_001, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_sharding_does_not_change_the_numbers(kind):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    lhs, rhs = normal(8, 128) ** 3, normal(128, 32)
    result = jax.jit(dot(kind))(
        jax.device_put(lhs, NamedSharding(mesh, P("data", "model"))),
        jax.device_put(rhs, NamedSharding(mesh, P("model"))),
    )
    expected = product(kind, lhs, rhs)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    assert result.sharding.spec[0] == "data"


def test_emulation_warns_once():
    support.warn_if_emulated.cache_clear()
    with pytest.warns(UserWarning, match="mxfp4 matmuls are emulated.*not be faster") as caught:
        for platform in ("cpu", "cpu", "rocm"):
            support.warn_if_emulated(Precision.MXFP4, platform)
    assert len(caught) == 1
