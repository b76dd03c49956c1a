"""`unwrap`, and the policy that a converted model computes by."""

import pickle

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.devices import make_mesh
from tests.frozen.reference import decoded, is_frozen
from tests.modules.helpers import KEY, assert_close, dtypes, init, matmuls
from tests.pickles import objects
from tests.pickles.objects import X


def values_of(model):
    if isinstance(model, nnx.Module):
        return nnx.to_pure_dict(nnx.state(model))
    return {name: {"kernel": getattr(model, name).kernel} for name in ("first", "second", "last")}


def by_hand(values):
    x = np.float64(X)
    for name in ("first", "second", "last"):
        x = np.tanh(x @ values[name]["kernel"])
    return x


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_a_model_that_holds_its_weights_comes_back_plain_and_wide(library):
    model, _ = objects.wrapped(library)
    plain = mpjax.unwrap(model)
    assert type(plain) in (objects.NnxModel, objects.EquinoxModel)
    data = pickle.dumps(plain)
    assert b"mpjax" not in data
    assert dtypes(values_of(plain)) == {"float32"} and is_frozen(
        values_of(model)["first"]["kernel"]
    )
    assert_close(values_of(plain), decoded(values_of(model)))
    with jax.default_matmul_precision("highest"):
        assert_close(pickle.loads(data)(X), by_hand(values_of(plain)), 1e-5)
    assert matmuls(lambda x: model(x), X) == ["bf16", "bf16", "f32"]


def test_16_bit_weights_are_widened_and_nothing_is_shared():
    model = mpjax.wrap(eqx.nn.Conv1d(4, 4, 3, key=KEY), "bf16/bf16", {"bias": "f32/f32"})
    plain = mpjax.unwrap(model)
    assert plain(np.ones((4, 8), np.float32)).dtype == jnp.float32
    np.testing.assert_array_equal(plain.weight, model.weight)
    plain.bias.delete()
    assert not model.bias.is_deleted()


@pytest.mark.thorough
def test_a_wrapped_part_of_a_plain_nnx_model_is_unwrapped_with_its_ties_and_cache():
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(2, 16, decode=True, rngs=rngs)
    attention.init_cache((1, 4, 16))
    part = mpjax.wrap(attention, "bf16/bf16")
    assert part.cached_key.dtype == jnp.bfloat16
    plain = mpjax.unwrap(nnx.Sequential(part, part))
    assert plain.layers[0] is plain.layers[1] and type(plain.layers[0].query) is nnx.LinearGeneral
    assert dtypes(nnx.state(plain)) == {"float32", "int32"}
    assert plain(np.ones((1, 1, 16), np.float32)).dtype == jnp.float32


def test_linen_keeps_its_ties_and_loses_every_policy():
    shared = objects.LinenLayer(0, 64)
    layers = [shared, mpjax.wrap(objects.LinenLayer(1, 64), "f16/f32"), shared]
    model = mpjax.wrap(nn.Sequential(layers), "bf16/f32")
    plain, variables = mpjax.unwrap(model), init(model, X)
    assert type(plain) is nn.Sequential and b"mpjax" not in pickle.dumps(plain)
    assert set(variables["params"]) == {"layers_0", "layers_1"}
    assert matmuls(plain.apply, variables, X) == ["f32"] * 3
    assert matmuls(mpjax.unwrap(model.bind(variables)).__call__, X) == ["f32"] * 3
    assert matmuls(model.apply, variables, X) == ["bf16", "f16", "bf16"]


@pytest.mark.parametrize("transform", [hk.transform, hk.transform_with_state, hk.multi_transform])
def test_haiku_gets_its_own_functions_back(transform):
    def layer(x):
        return hk.Linear(64)(x)

    plain = transform((lambda: (layer, (layer,))) if transform is hk.multi_transform else layer)
    back = mpjax.unwrap(mpjax.wrap(plain, "bf16/f32"))
    assert type(back) is type(plain) and back == plain


@pytest.mark.parametrize(("value", "cure"), [({}, "mpjax.convert"), (len, "__wrapped__")])
def test_what_is_no_model_is_refused_with_the_cure(value, cure):
    with pytest.raises(TypeError, match=cure):
        mpjax.unwrap(value)


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_a_converted_model_computes_by_its_new_policy(library):
    model, _ = objects.wrapped(library)
    wide, _ = mpjax.convert(model, "f32")
    assert_close(wide(X), by_hand(decoded(values_of(model))), 1e-5)
    for source in (model, mpjax.unwrap(model)):
        narrow, _ = mpjax.convert(source, "f16/int8")
        assert matmuls(lambda x, narrow=narrow: narrow(x), X) == ["f16"] * 3
        assert is_frozen(values_of(narrow)["second"]["kernel"])


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_a_plain_model_stays_plain_unless_it_is_frozen(library):
    plain = mpjax.unwrap(objects.wrapped(library)[0])
    narrow, _ = mpjax.convert(plain, "bf16/bf16")
    assert type(narrow) is type(plain)
    assert values_of(narrow)["second"]["kernel"].dtype == "bfloat16"


def test_a_part_that_was_wrapped_by_itself_is_converted_too():
    plain = nnx.Sequential(mpjax.wrap(objects.NnxLayer(0, 64), "bf16/f32"))
    for model in (plain, mpjax.wrap(plain, "f16/f32")):
        wide, _ = mpjax.convert(model, "f32")
        assert matmuls(lambda x, wide=wide: wide(x), X) == ["f32"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_model_stays_sharded(kind):
    mesh = make_mesh((4,), ("x",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    draw = nnx.with_partitioning(nn.initializers.normal(), (None, "x"))
    with jax.set_mesh(mesh):
        plain = nnx.Linear(64, 64, use_bias=False, kernel_init=draw, rngs=nnx.Rngs(0))
        frozen, _ = mpjax.convert(plain, "bf16/int8")
        narrow, _ = mpjax.convert(frozen, "bf16/bf16")
        for model in (frozen, narrow, mpjax.unwrap(frozen), mpjax.unwrap(narrow)):
            assert all(leaf.sharding.spec[1] == "x" for leaf in jax.tree.leaves(nnx.state(model)))
            assert_close(model(X), plain(X), 0.02)
