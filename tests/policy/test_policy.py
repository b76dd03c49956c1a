import copy
import dataclasses
import enum
import functools
import itertools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
import pytest
from flax import nnx

from mpjax import Precision, PrecisionPolicy, get_policy

STORAGE = ("f64", "f32", "bf16", "f16")
EVERY_POLICY = {get_policy("off")} | {
    get_policy(f"{compute}/{store}{output}")
    for compute, store, output in itertools.product(
        set(Precision) - {Precision.NF4}, STORAGE, ("", *(f"/{name}" for name in STORAGE))
    )
}


@pytest.mark.parametrize(
    ("name", "compute", "store", "scaling"),
    [
        ("FP64FP64", jnp.float64, jnp.float64, False),
        ("FP64FP32", jnp.float64, jnp.float32, False),
        ("FP64FP16", jnp.float64, jnp.float16, True),
        ("FP32FP32", jnp.float32, jnp.float32, False),
        ("FP32FP16", jnp.float32, jnp.float16, True),
        ("FP16FP16", jnp.float16, jnp.float16, True),
        ("FP16FP32", jnp.float16, jnp.float32, True),
        ("BF16FP32", jnp.bfloat16, jnp.float32, False),
        ("BF16BF16", jnp.bfloat16, jnp.bfloat16, False),
        ("FP32BF16", jnp.float32, jnp.bfloat16, False),
        ("TF32FP32", jnp.float32, jnp.float32, False),
    ],
)
def test_constants_name_compute_first(name, compute, store, scaling):
    policy = getattr(PrecisionPolicy, name)
    assert policy.name == name == policy.compute_precision.name + policy.store_precision.name
    assert policy.compute_dtype == policy.compute_precision.jax_dtype == compute
    assert policy.param_dtype == policy.output_dtype == store
    assert policy.needs_loss_scaling is scaling


def test_every_policy_comes_back_as_the_same_object():
    assert len({str(policy) for policy in EVERY_POLICY}) == len(EVERY_POLICY)
    for policy in EVERY_POLICY:
        assert get_policy(str(policy)) is get_policy(policy.name) is get_policy(policy) is policy
        assert pickle.loads(pickle.dumps(policy)) is copy.deepcopy(policy) is policy
        assert eval(repr(policy)) is policy
        assert policy.describe().startswith(f"{policy}: computes")


def test_the_class_serves_as_an_enum_of_its_constants():
    constants = {k: v for k, v in vars(PrecisionPolicy).items() if isinstance(v, PrecisionPolicy)}
    theirs = enum.Enum("Theirs", constants)
    assert dict(PrecisionPolicy.__members__) == constants and "FP32FP16" in constants
    assert list(PrecisionPolicy) == [PrecisionPolicy[member.name] for member in theirs]
    assert list(reversed(PrecisionPolicy)) == [member.value for member in reversed(theirs)]
    assert len(PrecisionPolicy) == len(theirs) and PrecisionPolicy.BF16FP32 in PrecisionPolicy
    assert get_policy("bf16/f32/bf16") not in PrecisionPolicy
    with pytest.raises(KeyError):
        PrecisionPolicy["f32/f16"]
    with pytest.raises(TypeError):
        PrecisionPolicy.__members__["NEW"] = PrecisionPolicy.FP32FP16


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.dtype("float16")])
@pytest.mark.parametrize("text", ["p=f32,c=bf16", "p=f16", "p=bf16,c=f32,o=f16"])
def test_with_output_dtype_gives_what_jmps_does(text, dtype):
    theirs = jmp.get_policy(text).with_output_dtype(dtype)
    assert get_policy(text).with_output_dtype(dtype) is get_policy(theirs)


def test_with_output_dtype_keeps_options_and_refuses_what_cannot_be():
    assert str(get_policy("bf16/f32,fuse=off").with_output_dtype("f16")) == "bf16/f32/f16,fuse=off"
    assert get_policy("off").with_output_dtype(jnp.float32).is_off
    with pytest.raises(ValueError, match="Write 'f32/f32/bf16'"):
        get_policy("off").with_output_dtype(jnp.bfloat16)
    with pytest.raises(ValueError, match="Results are float64"):
        get_policy("bf16/f32").with_output_dtype(jnp.int8)


def test_the_constructor_gives_the_same_object_and_checks_storage():
    assert PrecisionPolicy(Precision.FP32, Precision.FP16) is PrecisionPolicy.FP32FP16
    with pytest.raises(ValueError, match="storage is f64, f32, bf16 or f16"):
        PrecisionPolicy(Precision.FP32, Precision.FP8)


def test_a_policy_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        PrecisionPolicy.FP32FP16.compute_dtype = jnp.float16
    with pytest.raises(dataclasses.FrozenInstanceError):
        del PrecisionPolicy.FP32FP16._parts


def test_a_third_part_sets_the_results_apart():
    policy = get_policy("bf16/f32/f16")
    assert (policy.param_dtype, policy.output_dtype) == (jnp.float32, jnp.float16)
    assert policy.needs_loss_scaling
    assert "Results are f16" in policy.describe()


@pytest.mark.parametrize(
    ("text", "kept"),
    [("f16/f32/f32", False), ("f32/f64/f64", False), ("f16/f16/f16", True), ("f64/f32/f32", True)],
)
def test_a_third_part_is_dropped_only_if_wide_results_have_its_dtype_too(text, kept):
    assert get_policy(text).has_output_part is kept


@pytest.mark.parametrize("kind", ["fp8", "fp8-row", "int8", "mxfp8", "mxfp4"])
def test_scaled_kinds_are_otherwise_bf16(kind):
    policy = get_policy(f"{kind}/f32")
    assert policy.compute_precision.is_scaled
    assert policy.compute_dtype == jnp.bfloat16
    assert not policy.needs_loss_scaling


def test_off_is_f32_but_not_the_f32_policy():
    off = get_policy("off")
    assert off is not PrecisionPolicy.FP32FP32
    assert off.is_off and not PrecisionPolicy.FP32FP32.is_off
    assert off.compute_dtype == off.param_dtype == off.output_dtype == jnp.float32


def test_describe_cannot_be_read_backwards():
    assert "computes in true f32 and stores parameters in f16" in get_policy("f32/f16").describe()


@pytest.mark.parametrize(
    ("text", "own", "wide"),
    [
        ("f16/f16", jnp.float16, jnp.float32),
        ("bf16/f32", jnp.float64, jnp.float64),
        ("f64/f16", jnp.float16, jnp.float64),
        ("f32/f64", jnp.float8_e4m3fn, jnp.float32),
    ],
)
def test_wide_dtype(text, own, wide):
    assert get_policy(text).wide_dtype(own) == wide


@pytest.mark.parametrize("text", ["f64/f32", "f32/f64", "f32/f32/f64"])
def test_f64_parses_always_and_raises_on_use_without_x64(text):
    policy = get_policy(text)
    for cast in (policy.cast_to_compute, policy.cast_to_param, policy.cast_to_output):
        with pytest.raises(ValueError, match="JAX_ENABLE_X64=1"):
            cast(1.0)
        with jax.enable_x64(True):
            assert cast(1.0) == 1.0


def test_as_a_static_argument_it_traces_once_for_all_spellings():
    traces = []

    @functools.partial(jax.jit, static_argnums=0)
    def cast(policy, x):
        traces.append(policy)
        return policy.cast_to_compute(x)

    for text in ("bf16/f32", "mixed_bfloat16", "BF16FP32"):
        assert cast(get_policy(text), jnp.ones(2)).dtype == jnp.bfloat16
    assert traces == [PrecisionPolicy.BF16FP32]


def test_as_a_module_field():
    class Linen(nn.Module):
        policy: PrecisionPolicy

        def __call__(self, x):
            return self.policy.cast_to_compute(x)

    class Nnx(nnx.Module):
        def __init__(self, policy):
            self.policy = policy

    policy, x = PrecisionPolicy.FP16FP32, jnp.ones(2)
    assert nn.jit(Linen)(policy).apply({}, x).dtype == jnp.float16
    assert nnx.jit(lambda m: m.policy.cast_to_compute(x))(Nnx(policy)).dtype == jnp.float16
