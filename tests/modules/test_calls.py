"""Arguments, results and errors, in both families."""

import dataclasses
import traceback

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.modules.helpers import KEY, X, abstract_init, assert_close
from tests.zoo import linen_models, nnx_models


class LinenCaller(nn.Module):
    def __call__(self, fn, *args, **kwargs):
        return fn(*args, **kwargs)


class NnxCaller(nnx.Module):
    def __call__(self, fn, *args, **kwargs):
        return fn(*args, **kwargs)


@pytest.fixture(params=["linen", "nnx"])
def call(request):
    """Calls a function inside a wrapped module."""
    if request.param == "linen":
        return mpjax.wrap(LinenCaller(), "bf16/f32").bind({})
    return mpjax.wrap(NnxCaller(), "bf16/f32")


def test_python_values_pass_through(call):
    values = (True, "relu", 3, 0.5, None, object(), jnp.float16)
    assert call(lambda *args: args, *values) == values


def test_dicts_keep_their_order(call):
    features = {"z": X, 1: X, "a": {"y": X, "b": X}}
    seen, result = call(lambda f, **kwargs: ([*f, *f["a"], *kwargs], f), features, k=1, c=2)
    assert seen == ["z", 1, "a", "y", "b", "k", "c"] and list(result) == ["z", 1, "a"]


def test_lists_and_dicts_changed_in_place_are_kept(call):
    def remember(x, cache, outputs):
        cache["layer"]["key"] = x + 1
        del cache["stale"]
        outputs.append(x * 2)

    layer = {}
    cache, outputs = {"layer": layer, "stale": 1, "kept": X}, [X]
    call(remember, X, cache, outputs=outputs)
    assert list(cache) == ["layer", "kept"] and cache["layer"] is layer
    assert cache["kept"] is X and outputs[0] is X
    assert_close((layer, outputs), ({"key": X + 1}, [X, X * 2]))


class Gaussian:
    def __init__(self, mean):
        self.mean = mean


@dataclasses.dataclass(frozen=True)
class Output:
    posterior: Gaussian
    extras: dict


def test_results_that_are_plain_objects(call):
    def loss(x):
        output = call(lambda x: Output(Gaussian(x * 2), {"sum": x.sum()}), x)
        return output.posterior.mean.sum() + output.extras["sum"]

    assert_close(jax.jit(jax.grad(loss))(X), np.full_like(X, 3))


def test_an_error_in_the_model_keeps_its_type_and_traceback(call):
    def broken(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        call(broken, X)
    assert "broken" in [frame.name for frame in traceback.extract_tb(caught.tb)]


def test_what_cannot_be_traced_names_the_line_and_the_way_out(call):
    with pytest.raises(
        jax.errors.TracerBoolConversionError, match=r"test_calls\.py:\d+.*jnp\.where"
    ):
        call(lambda x: x if x.sum() > 0 else -x, X)


def test_eager_calls_compile_only_once(caplog):
    linen_model = mpjax.wrap(linen_models.Stack(nn.jit(linen_models.Block)), "bf16/bf16")
    variables = jax.tree.map(lambda s: np.ones(s.shape, s.dtype), abstract_init(linen_model, X))
    nnx_model = mpjax.wrap(nnx_models.concrete(nnx_models.Block), "bf16/bf16")
    compilations = []
    for _ in range(2):
        caplog.clear()
        with jax.log_compiles():
            linen_model.apply(variables, X[:3]), nnx_model(X[:3])
        compilations.append(sum("Compiling" in message for message in caplog.messages))
    assert compilations[0] > 0 and compilations[1] == 0


@pytest.mark.parametrize(
    ("thing", "advice"),
    [
        (nn.Dense, r"wrap\(Dense\(\.\.\.\), policy\)"),
        (nnx.Linear, r"wrap\(Linear\(\.\.\.\), policy\)"),
        (jnp.tanh, r"mpjax\.autocast"),
        ({"params": {}}, "cast_to_param"),
        ("bf16/f32", r"wrap\(MyModel"),
    ],
)
def test_what_is_no_module_is_refused(thing, advice):
    with pytest.raises(TypeError, match=advice):
        mpjax.wrap(thing, "bf16/f32")


@pytest.mark.parametrize(
    ("policy", "rules", "error", "advice"),
    [
        ("bf16", None, ValueError, "bf16/f32"),
        ("f64/f64", None, ValueError, "jax_enable_x64"),
        ("f32", {"head": "f64"}, ValueError, "'head'.*jax_enable_x64"),
        ("f32", {"head": "f23/f32"}, ValueError, "'head'.*f32/f32"),
        ("f32", ["head"], TypeError, "must map"),
        ("f32", {("a", "b"): "f32"}, TypeError, "module path"),
        ("f32", {nnx.Linear: "f32"}, TypeError, r"flax\.linen\.Module"),
        ("f32", {"/head/": "f32"}, ValueError, "Write 'head'"),
        ("f32", {"b_[3-0]": "f32"}, ValueError, "no valid glob"),
    ],
)
def test_bad_policies_and_rules_are_refused_at_once(policy, rules, error, advice):
    with pytest.raises(error, match=advice):
        mpjax.wrap(nn.Dense(1), policy, rules)


def test_a_parameter_that_overflows_its_storage_is_named():
    large = nn.initializers.constant(7e4)
    with pytest.raises(ValueError, match=r"'bias'.*float16.*rule"):
        mpjax.wrap(nnx.Linear(16, 16, bias_init=large, rngs=nnx.Rngs(0)), "f32/f16")
    with pytest.raises(ValueError, match=r"'bias'.*float16.*rule"):
        mpjax.wrap(nn.Dense(16, bias_init=large), "f32/f16").init(KEY, X)


def test_reference_variables_are_refused_with_a_remedy_that_works():
    model = nnx.with_vars(nnx_models.concrete(nnx_models.linear), ref=True)
    with pytest.raises(TypeError, match=r"nnx\.with_vars\(model, hijax=False, ref=False\)"):
        mpjax.wrap(model, "bf16/f32")
    wrapped = mpjax.wrap(nnx.with_vars(model, hijax=False, ref=False), "bf16/f32")
    assert jax.eval_shape(lambda m: m(X), wrapped).shape == X.shape


class Residual(nn.Module):
    dtype: object

    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(16, dtype=self.dtype)(x)


@pytest.mark.parametrize("policy", ["bf16/f32", "bf16/bf16"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, None])
@pytest.mark.parametrize("trunk", [lambda dtype: nn.Dense(16, dtype=dtype), Residual])
def test_a_head_outside_the_model_multiplies_as_it_did_unwrapped(trunk, dtype, policy):
    x, head = X.astype(jnp.bfloat16), jnp.ones((16, 64), jnp.bfloat16)

    def dtypes(model):
        def features_and_logits(variables):
            features = model.apply(variables, x)
            return features, features @ head

        return [y.dtype for y in jax.eval_shape(features_and_logits, abstract_init(model, x))]

    assert dtypes(mpjax.wrap(trunk(dtype), policy)) == [jnp.float32, dtypes(trunk(dtype))[1]]
