import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from mpjax import get_policy

POLICY = get_policy("bf16/f32")
VALUES = np.array([[1.00390625, 1.01171875, -3.3, 1e-30]] * 4, np.float32)
ROUNDED = np.array([[1.0, 1.015625, -3.296875, 162 * 2.0**-107]] * 4, np.float32)


def make_mesh(shape, names, kind):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap], ids=["", "jit", "vmap"])
def test_each_cast_has_its_dtype_and_rounds_to_nearest_even(transform):
    policy, tree = get_policy("bf16/f32/f16"), {"a": [jnp.asarray(VALUES)]}
    with jax.numpy_dtype_promotion("strict"):
        narrow = transform(policy.cast_to_compute)(tree)
        assert transform(policy.cast_to_output)(tree)["a"][0].dtype == jnp.float16
        wide = transform(policy.cast_to_param)(narrow)
    assert narrow["a"][0].dtype == jnp.bfloat16
    np.testing.assert_array_equal(wide["a"][0], ROUNDED, strict=True)


def test_other_leaves_and_those_in_the_dtype_are_the_same_objects():
    leaves = [
        *(jnp.zeros(2, dtype) for dtype in (jnp.bfloat16, jnp.int32, bool, jnp.complex64)),
        *(np.zeros(2, dtype) for dtype in (jnp.bfloat16, np.uint8, jax.dtypes.float0, object)),
        *(jax.random.key(0), jax.ShapeDtypeStruct((2,), jnp.float32), np.array(["text"])),
        *(1.5, 3, "text", None, len, jnp.float32),
    ]
    *results, cast = POLICY.cast_to_compute([*leaves, jnp.ones(2)])
    assert all(after is before for after, before in zip(results, leaves, strict=True))
    assert cast.dtype == jnp.bfloat16


def test_numpy_stays_numpy_and_the_input_is_unharmed():
    tree = {"array": VALUES.astype(np.float64), "scalar": np.float64(2), "jax": jnp.asarray(VALUES)}
    result = POLICY.cast_to_compute(tree)
    assert type(result["array"]) is np.ndarray and isinstance(result["scalar"], np.generic)
    assert {leaf.dtype for leaf in result.values()} == {np.dtype(jnp.bfloat16)}
    np.testing.assert_array_equal(result["array"].astype(np.float32), ROUNDED)
    np.testing.assert_array_equal(tree["jax"], VALUES)


def test_f64(x64):
    assert get_policy("f64/f16").cast_to_compute(jnp.ones(2, jnp.float16)).dtype == jnp.float64


def test_gradients_pass_through_in_the_input_dtype():
    constant = jnp.full(2, 3.0)

    def loss(x):
        x, factor = POLICY.cast_to_compute((x, constant))
        return (x * factor).sum().astype(jnp.float32)

    for grad in (jax.grad(loss), jax.jit(jax.grad(loss))):
        np.testing.assert_array_equal(grad(jnp.ones(2)), constant, strict=True)


def test_an_nnx_module_is_cast_as_a_copy():
    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    assert POLICY.cast_to_compute(model).kernel.dtype == jnp.bfloat16
    assert model.kernel.dtype == jnp.float32


def test_a_tree_is_one_compiled_call_that_is_traced_once(monkeypatch):
    tree = [jax.device_put(np.ones((n, 7), np.float32)) for n in range(1, 6)]
    traced, convert = [], jax.lax.convert_element_type

    def spy(array, dtype):
        traced.append(isinstance(array, jax.core.Tracer))
        return convert(array, dtype)

    monkeypatch.setattr(jax.lax, "convert_element_type", spy)
    for _ in range(3):
        chex.assert_type(POLICY.cast_to_compute(tree), jnp.bfloat16)
    assert traced == [True] * len(tree)


@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        lambda: jax.default_device(jax.devices()[3]),
        lambda: jax.set_mesh(make_mesh((4,), ("other",), AxisType.Explicit)),
    ],
    ids=["plain", "default device", "ambient mesh"],
)
def test_leaves_keep_their_devices_sharding_and_commitment(context):
    devices = jax.devices()
    auto = make_mesh((2, 2), ("a", "b"), AxisType.Auto)
    explicit = make_mesh((4,), ("x",), AxisType.Explicit)
    places = [
        None,
        devices[1],
        devices[2],
        NamedSharding(auto, P("a", "b")),
        NamedSharding(auto, P()),
        NamedSharding(auto, P("b"), memory_kind="pinned_host"),
        NamedSharding(explicit, P("x")),
        NamedSharding(jax.sharding.Mesh(np.array(devices[:1:-1]), "x"), P("x")),
    ]
    tree = [jax.device_put(VALUES, place) for place in places]
    with jax.default_device(devices[2]):
        tree.append(jax.device_put(VALUES))
    with context():
        ambient = jax.sharding.get_abstract_mesh()
        results = POLICY.cast_to_compute(tree)
        assert jax.sharding.get_abstract_mesh() == ambient
    for before, after in zip(tree, results, strict=True):
        assert (after.sharding, after.committed) == (before.sharding, before.committed)
        np.testing.assert_array_equal(np.asarray(after).astype(np.float32), ROUNDED)


def test_leaves_that_share_one_sharding_keep_it():
    sharding = NamedSharding(make_mesh((4,), ("x",), AxisType.Auto), P("x"))
    tree = jax.device_put([VALUES, VALUES[:, :0]], sharding)
    assert [leaf.sharding for leaf in POLICY.cast_to_compute(tree)] == [sharding] * 2


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["", "jit"])
def test_cast_to_param_narrows_only_weights_and_widens_everything(transform):
    class Tally(nnx.Variable):
        pass

    x = jnp.full(2, 1e-9)
    tree = {"w": nnx.Param(x), "own": Tally(x), "bn": {"running_var": x}}
    result = transform(get_policy("f16/f16").cast_to_param)(tree)
    assert [leaf.dtype.itemsize for leaf in jax.tree.leaves(result)] == [4, 4, 2]
    chex.assert_type(jax.tree.leaves(POLICY.cast_to_param(POLICY.cast_to_compute(tree))), "f4")


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_cast_to_param_makes_no_weight_infinite(array):
    cast = get_policy("f16/f16").cast_to_param
    assert cast({"w": array([65504, -np.inf], "f4")})["w"][1] == -np.inf
    with pytest.raises(ValueError, match=r"\['w'\] holds a value beyond the range of float16"):
        cast({"w": array([1, 7e4], "f4")})
