"""No parameter becomes infinite in its storage dtype, however it is made."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding

import mpjax
from tests.devices import make_mesh
from tests.modules.helpers import KEY, X

POLICY = "f32/f16"
REFUSED = (ValueError, jax.errors.JaxRuntimeError)
ROW = np.linspace(-1, 1, 8, dtype=np.float32)


@pytest.fixture(autouse=True)
def forget_failures():
    """JAX would raise each device's last failure again at the next `effects_barrier`."""
    yield
    for device in jax.local_devices():
        jax.jit(lambda x: jax.debug.callback(lambda _: None, x))(jax.device_put(0, device))


def linen_bias(value):
    layer = nn.Dense(8, bias_init=lambda *_: value)
    return mpjax.wrap(layer, POLICY).init(KEY, X)["params"]["bias"]


def nnx_bias(value):
    return mpjax.wrap(nnx.Dict(bias=nnx.Param(value)), POLICY)["bias"][...]


def haiku_bias(value):
    plain = hk.transform(lambda: hk.get_parameter("bias", (8,), init=lambda *_: value))
    return mpjax.wrap(plain, POLICY).init(KEY)["~"]["bias"]


def equinox_bias(value):
    layer = eqx.tree_at(lambda layer: layer.bias, eqx.nn.LayerNorm(8), value)
    return mpjax.wrap(layer, POLICY).bias


def cast_bias(value):
    return mpjax.get_policy(POLICY).cast_to_param({"bias": value})["bias"]


def assert_checked(make, place=jnp.asarray):
    """65519 is the last whole number that rounds to a finite f16."""
    fitting = 65519 * ROW
    fitting[1:3] = np.inf, np.uint32(2**32 - 1).view(np.float32)  # These are no overflow.
    np.testing.assert_array_equal(make(place(fitting)), place(fitting).astype(np.float16))
    with pytest.raises(REFUSED, match=r"bias'\]? holds a value beyond the range of float16"):
        jax.block_until_ready(make(place(np.minimum(65520 * ROW, 0))))


@pytest.mark.parametrize("make", [linen_bias, nnx_bias, haiku_bias, equinox_bias])
def test_each_library(make):
    assert_checked(make)
    assert_checked(jax.jit(make))


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_a_cast_of_known_values(place):
    assert_checked(cast_bias, place)


def test_a_traced_cast_fills_with_nan_and_never_calls_python():
    cast = jax.jit(cast_bias)
    assert "callback" not in cast.lower(ROW).as_text()
    np.testing.assert_array_equal(cast(65519 * ROW), (65519 * ROW).astype(np.float16))
    assert np.isnan(cast(65520 * ROW)).all()


@pytest.mark.parametrize(
    "transform",
    [jax.vmap, lambda f: jax.jit(jax.vmap(f)), lambda f: jax.jit(lambda x: jax.lax.map(f, x))],
    ids=["vmap", "jitted vmap", "loop"],
)
def test_one_model_among_several(transform):
    assert_checked(transform(linen_bias), lambda row: jnp.stack([ROW, row]))


@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_one_shard_among_several(how):
    mesh = make_mesh((2,), ("d",), (getattr(AxisType, how, AxisType.Auto),))
    sharding = NamedSharding(mesh, P("d"))
    make = nnx_bias
    if how == "shard_map":
        make = jax.shard_map(make, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    with jax.set_mesh(mesh):
        assert_checked(jax.jit(make), lambda row: jax.device_put(row, sharding))
        assert jax.jit(make)(jax.device_put(ROW, sharding)).sharding == sharding


def test_a_sharded_init_fails_on_every_device():
    mesh = make_mesh((2,), ("d",), (AxisType.Auto,))
    layers = [nn.Dense(16, kernel_init=nn.initializers.normal(size)) for size in (1, 1e5, 1)]
    model = mpjax.wrap(nn.Sequential(layers), POLICY)
    with pytest.raises(REFUSED, match="'layers_1/kernel' holds"):
        jax.block_until_ready(
            jax.jit(model.init, out_shardings=NamedSharding(mesh, P("d")))(KEY, X)
        )
    first = jax.jit(lambda: model.init(KEY, X)["params"]["layers_0"])
    assert np.isfinite(first()["kernel"]).all(), "what is not asked for is not computed"


@pytest.mark.parametrize("make", [cast_bias, linen_bias])
def test_the_cast_keeps_its_derivative(make):
    grad = jax.grad(lambda x: make(x).astype(jnp.float32) @ ROW)
    for run in (grad, jax.jit(grad)):
        np.testing.assert_array_equal(run(ROW), ROW.astype(np.float16))


def test_an_init_can_be_exported_or_lowered_for_another_machine():
    init = jax.jit(mpjax.wrap(nn.Dense(8), POLICY).init)
    exported = jax.export.export(init)(KEY, X)
    assert jax.tree.all(jax.tree.map(np.array_equal, exported.call(KEY, X), init(KEY, X)))
    assert "xf16" in init.trace(KEY, X).lower(lowering_platforms=("cuda",)).as_text()
    assert np.isnan(jax.export.export(jax.jit(linen_bias))(ROW).call(1e5 * ROW)).all()


def test_a_constant_is_refused_while_it_is_traced():
    model = mpjax.wrap(nn.Dense(8, bias_init=nn.initializers.constant(-1e5)), POLICY)
    with pytest.raises(ValueError, match="'bias' holds a value beyond"):
        jax.export.export(jax.jit(model.init))(KEY, X)


def test_only_a_program_that_makes_f16_parameters_has_the_check():
    def has_check(fn, *args):
        return "callback" in jax.jit(fn).lower(*args).as_text()

    model = mpjax.wrap(nn.Dense(8), POLICY)
    assert has_check(model.init, KEY, X)
    assert not has_check(lambda key: model.init(key, X)["params"]["bias"], KEY)
    assert not has_check(mpjax.wrap(nn.Dense(8), "bf16/bf16").init, KEY, X)
    assert not has_check(jax.grad(lambda p: model.apply(p, X).sum()), model.init(KEY, X))
