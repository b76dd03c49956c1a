import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from mpjax import Format

gfloat = pytest.importorskip("gfloat")
oracles = pytest.importorskip("gfloat.formats")

FNUZ = {"has_nz": False, "num_high_nans": 0, "domain": gfloat.Domain.Finite}
ORACLES = {
    Format.FP32: oracles.format_info_binary32,
    Format.TF32: dataclasses.replace(
        oracles.format_info_binary32, k=19, precision=11, num_high_nans=2**10 - 1
    ),
    Format.BF16: oracles.format_info_bfloat16,
    Format.FP16: oracles.format_info_binary16,
    Format.E4M3: oracles.format_info_ocp_e4m3,
    Format.E4M3FNUZ: dataclasses.replace(oracles.format_info_ocp_e4m3, bias=8, **FNUZ),
    Format.E4M3IEEE: dataclasses.replace(
        oracles.format_info_ocp_e5m2, precision=4, bias=7, num_high_nans=7
    ),
    Format.E5M2: oracles.format_info_ocp_e5m2,
    Format.E5M2FNUZ: dataclasses.replace(oracles.format_info_ocp_e5m2, bias=16, **FNUZ),
    Format.E8M0: oracles.format_info_ocp_e8m0,
    Format.FP4: oracles.format_info_ocp_e2m1,
}
WITH_INFINITY = [f for f, oracle in ORACLES.items() if oracle.domain is gfloat.Domain.Extended]


def codes_of(fmt):
    if fmt.bits <= 16:
        return np.arange(2**fmt.bits)
    ends = [0, 1, 2 ** (fmt.bits - 1), ORACLES[fmt].code_of_max, ORACLES[fmt].code_of_posinf]
    return np.concatenate([ends, np.random.default_rng(0).integers(0, 2**fmt.bits, 20_000)])


def decoded(fmt, codes):
    with np.errstate(all="ignore"):
        return gfloat.decode_ndarray(ORACLES[fmt], np.asarray(codes).astype(np.int64))


def hard_cases(fmt, dtype):
    """Each value of the format, each tie above one, their neighbours, and random bits."""
    codes = codes_of(fmt)
    values = decoded(fmt, codes)
    above = decoded(fmt, np.minimum(codes + 1, 2**fmt.bits - 1))
    size = np.dtype(dtype).itemsize
    noise = np.frombuffer(np.random.default_rng(1).bytes(5_000 * size), dtype)
    with np.errstate(all="ignore"):
        last_tie = fmt.max + 2.0 ** np.floor(np.log2(fmt.max)) * fmt.eps / 2
        x = np.concatenate([values, (values + above) / 2, [last_tie, -last_tie]]).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, 2 * x), noise])
        x = x[np.isfinite(x)]
    return x if fmt.is_signed else x[x >= fmt.min]


def assert_same(actual, expected):
    """Equal, down to the sign of zero."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


def check_against_gfloat(fmt, dtype):
    x = hard_cases(fmt, dtype)
    rounded, saturated, bits = jax.jit(
        lambda x: (fmt.round(x), fmt.round(x, saturate=True), fmt.to_bits(x))
    )(x)
    with np.errstate(all="ignore"):
        ties = gfloat.RoundMode.TiesToAway if fmt is Format.E8M0 else gfloat.RoundMode.TiesToEven
        clipped = gfloat.round_ndarray(ORACLES[fmt], x.astype(np.float64), ties, sat=True)
        expected = clipped
        if fmt in WITH_INFINITY:
            expected = gfloat.round_ndarray(ORACLES[fmt], x.astype(np.float64))
    assert rounded.dtype == dtype
    assert_same(rounded, expected)
    assert_same(saturated, clipped)
    assert_same(decoded(fmt, bits), expected)


@pytest.mark.parametrize("fmt", ORACLES)
def test_f32_rounds_and_encodes_as_gfloat_does(fmt):
    check_against_gfloat(fmt, np.float32)


@pytest.mark.parametrize("fmt", ORACLES)
def test_f64_is_rounded_once(fmt, x64):
    check_against_gfloat(fmt, np.float64)


@pytest.mark.parametrize("fmt", ORACLES)
def test_bit_patterns_decode_as_in_gfloat(fmt):
    codes = codes_of(fmt)
    assert_same(jax.jit(fmt.from_bits)(codes.astype(np.uint32)), decoded(fmt, codes))


@pytest.mark.parametrize("fmt", ORACLES)
def test_what_is_not_finite_never_becomes_a_number(fmt):
    all_ones = np.array(0xFFFFFFFF, np.uint32).view(np.float32)
    x = np.array([np.nan, all_ones, np.inf, -np.inf], np.float32)
    expected = x if fmt in WITH_INFINITY else np.full(4, np.nan)
    for result in jax.jit(lambda x: (fmt.round(x, saturate=True), fmt.from_bits(fmt.to_bits(x))))(
        x
    ):
        assert_same(result, expected)


def test_500_zeros_and_nan_into_e4m3():
    x = np.array([500, -500, 0, np.nan], np.float32)
    assert_same(jax.jit(Format.E4M3.round)(x), [448, -448, 0, np.nan])


def test_e8m0_has_no_zero_and_no_sign():
    x = np.array([0, -0.0, 1e-44, -1], np.float32)
    assert_same(jax.jit(Format.E8M0.round)(x), [2.0**-127] * 3 + [np.nan])


def test_e8m0s_ties_go_up_as_in_ml_dtypes():
    ties = np.float32(1.5 * 2.0 ** np.arange(-127, 127))
    assert_same(jax.jit(Format.E8M0.round)(ties), ties.astype(ml_dtypes.float8_e8m0fnu))


def test_f64_bits_are_numpys(x64):
    x = np.array([np.pi, -0.0, 5e-324, -np.inf, 1.7e308])
    np.testing.assert_array_equal(jax.jit(Format.FP64.to_bits)(x), x.view(np.uint64))
    assert_same(jax.jit(Format.FP64.from_bits)(x.view(np.uint64)), x)


def test_a_narrow_input_comes_back_wide():
    rounded = jax.jit(Format.BF16.round)(np.float16(65504))
    assert (rounded.dtype, rounded) == (np.float32, 65536)


def test_from_bits_takes_python_and_signed_integers():
    assert Format.FP32.from_bits(0xBF800000) == -1
    assert Format.FP16.from_bits(np.float16(-2).view(np.int16)) == -2


def test_gradients_pass_straight_through():
    gradient = jax.jit(jax.grad(lambda x: Format.E4M3.round(x) ** 2))(0.3)
    assert gradient == 2 * 0.3125


def test_rounding_holds_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        for fmt in ORACLES:
            assert (
                jax.eval_shape(lambda x, f=fmt: f.from_bits(f.to_bits(x)), 1.0).dtype == "float32"
            )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Format.INT8.round(1.5), TypeError, "i8 is not a float format"),
        (lambda: Format.FP16.round(1j), TypeError, "x.real and x.imag"),
        (lambda: Format.FP16.from_bits(jnp.ones(2)), TypeError, "takes integers"),
        (lambda: Format.FP64.to_bits(1.0), ValueError, "jax_enable_x64"),
        (lambda: Format.FP64.from_bits(1), ValueError, "jax_enable_x64"),
    ],
)
def test_bad_input_says_what_to_do(call, error, message):
    with pytest.raises(error, match=message):
        call()
