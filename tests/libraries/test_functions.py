"""Plain functions: rules over named scopes and source lines, and `inspect` and `tune` by them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.autocast.checks import AROUND, BUDGET, error, normal, strict
from tests.marks import slow_but
from tests.modules.helpers import matmuls

X = normal(16, 64, seed=9)
PARAMS = {
    name: {"w": normal(64, 64, seed=seed, scale=1 / 8), "b": normal(64, seed=seed)}
    for seed, name in enumerate("abc")
}


def layer(own, x):
    h = jnp.einsum("bi,io->bo", x, own["w"]) + own["b"]
    return jnp.tanh(h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True)))


def scoped(params, x):
    with jax.named_scope("encoder"):
        x = jax.named_scope("first")(layer)(params["a"], x)
        x = jax.named_scope("second")(layer)(params["b"], x)
    with jax.named_scope("head"):
        return x @ params["c"]["w"]


def unscoped(params, x):
    h = x @ params["a"]["w"]
    h = jnp.tanh(h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True)))
    return h @ params["b"]["w"]


FIRST_LINE = f"test_functions.py:{inspect.getsourcelines(unscoped)[1] + 1}"
SECOND_LINE = f"test_functions.py:{inspect.getsourcelines(unscoped)[1] + 3}"
PLANTED = [(scoped, "encoder/second"), (unscoped, SECOND_LINE)]
# A dead unit's outgoing weights are so large that they flush the others under their f16 scale.
SIZES = np.float32([2**50] + 63 * [1])
OUTLIERS = {
    **PARAMS,
    "a": {name: x * (SIZES == 1) for name, x in PARAMS["a"].items()},
    "b": {**PARAMS["b"], "w": PARAMS["b"]["w"] * SIZES[:, None]},
}


def loss_fn(fn, params, x):
    return ((fn(params, x) - X) ** 2).mean()


def gradient(fn, x, params=PARAMS):
    return strict(jax.grad(lambda params: loss_fn(fn, params, x)))(params)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"encoder": "f32"}, ["f32", "f32", "bf16"]),
        ({"**/second": "f32", "head": "f32"}, ["bf16", "f32", "f32"]),
        ({"encoder": "f32", "encoder/s*": "bf16/f32"}, ["f32", "bf16", "bf16"]),
    ],
)
def test_a_rule_governs_its_scope_in_both_passes(rules, expected):
    narrow = mpjax.autocast(scoped, "bf16/f32", rules=rules)
    with jax.named_scope("head"):  # What is around the function is no part of its paths.
        assert matmuls(narrow, PARAMS, X) == expected
    both = matmuls(jax.grad(lambda p, x: loss_fn(narrow, p, x), (0, 1)), PARAMS, X)
    assert sorted(both) == sorted(3 * expected)


INSIDE = AROUND | {"fori": lambda fn: lambda x: jax.lax.fori_loop(0, 1, lambda _, x: fn(x), x)}


@pytest.mark.parametrize("name", slow_but(["jit", "fori"], INSIDE))
@pytest.mark.parametrize(("fn", "path"), PLANTED)
def test_a_rule_reaches_into_calls_loops_and_branches(fn, path, name):
    def around(params, x):
        return INSIDE[name](lambda x: fn(params, x))(x)

    narrow = mpjax.autocast(around, "f16/f32", rules={path: "f32"})
    found = matmuls(narrow, PARAMS, X)
    assert found.pop(1) == "f32" and set(found) == {"f16"}


def test_one_jitted_function_follows_each_scope_that_calls_it():
    shared = jax.jit(layer)

    def fn(params, x):
        return jax.named_scope("b")(shared)(
            params["b"], jax.named_scope("a")(shared)(params["a"], x)
        )

    for name, expected in (("a", ["f32", "bf16"]), ("b", ["bf16", "f32"])):
        assert matmuls(mpjax.autocast(fn, "bf16/f32", rules={name: "f32"}), PARAMS, X) == expected


@jax.custom_vjp
def by_rule(x, w):
    return x @ w


by_rule.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


def test_a_rule_governs_a_custom_derivative():
    def fn(params, x):
        return jax.named_scope("own")(by_rule)(x, params["a"]["w"])

    narrow = mpjax.autocast(fn, "bf16/f32", rules={"own": "f32"})
    assert error(gradient(narrow, X), gradient(fn, X)) < 1e-6


@pytest.mark.parametrize(
    ("fn", "rules", "kind", "words"),
    [
        (scoped, {"first": "f32"}, ValueError, r"no scope.*Write '\*\*/first'"),
        (unscoped, {"test_functions.py:1": "f32"}, ValueError, f"nearest paths.*{FIRST_LINE}"),
        (scoped, {"h*": "f32", "*d": "bf16/f32"}, ValueError, "tie"),
        (scoped, {dict: "f32"}, TypeError, "path of scopes"),
    ],
)
def test_bad_rules(fn, rules, kind, words):
    with pytest.raises(kind, match=words):
        mpjax.autocast(fn, "bf16/f32", rules=rules)(PARAMS, X)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fn", "path"), [pytest.param(*PLANTED[0], marks=pytest.mark.slow), PLANTED[1]]
)
def test_inspect_names_a_planted_underflow_and_its_line_cures_it(fn, path):
    report = mpjax.inspect(loss_fn, mpjax.autocast(fn, "f16/f32"), OUTLIERS, X)
    assert report.advice.rules == {path: "f32/f32"}
    names = {"mpjax": mpjax, "fn": fn}
    exec(next(line for line in report.advice.text if "autocast" in line).strip(), names)
    cured = mpjax.inspect(loss_fn, names["model"], OUTLIERS, X)
    found = error(gradient(names["model"], X, OUTLIERS), gradient(fn, X, OUTLIERS))
    assert cured.first_overflow is None and cured.modules[path].work.keys() == {"f32"}
    assert found < BUDGET["f16/f32"] and cured.gradient_error == pytest.approx(found, rel=0.3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fn", "path"), [PLANTED[0], pytest.param(*PLANTED[1], marks=pytest.mark.slow)]
)
def test_tune_finds_and_cures_a_planted_underflow(fn, path):
    tuning = mpjax.tune(loss_fn, fn, OUTLIERS, X, policy="f16/f32", progress=False)
    assert tuning.met and tuning.rules == {path: "f32/f32"}
    assert "model = mpjax.autocast(fn, " in str(tuning)


@pytest.mark.slow
def test_tune_judges_what_autocast_does_and_so_no_storage():
    def fn(params, x):  # A result of the shape of `x` would stay wide.
        return unscoped(params, x)[None]

    tuning = mpjax.tune(loss_fn, fn, PARAMS, X, policy="f32/bf16", progress=False)
    found = error(gradient(mpjax.autocast(fn, "f32/bf16"), X), gradient(fn, X))
    assert found > 1e-4 and tuning.error == pytest.approx(found, rel=0.3)


def test_a_parameter_belongs_to_the_scope_that_uses_it():
    report = mpjax.inspect(
        loss_fn, mpjax.autocast(scoped, "bf16/f32"), PARAMS, jax.ShapeDtypeStruct(X.shape, X.dtype)
    )
    matrix, bias = 4 * 64 * 64, 4 * 64
    assert {path: row.storage["f32"] for path, row in report.modules.items()} == {
        "encoder/first": matrix + bias,
        "encoder/second": matrix + bias,
        "head": matrix,
        "(loss)": bias,  # The function never reads it.
    }
    assert report.modules["head"].work == {"bf16": 3 * 2 * 16 * 64 * 64}


@pytest.mark.thorough
def test_inspect_keeps_a_functions_fields():
    def fn(params, batch):
        return (unscoped(params, batch["y"]) * SIZES) @ (params["c"]["w"] / SIZES[:, None])

    narrow = mpjax.autocast(fn, "f16/f32", fields=mpjax.Fields(y=mpjax.Field(target=True)))
    report = mpjax.inspect(loss_fn, narrow, PARAMS, {"y": X})
    assert list(report.modules[FIRST_LINE].wide_reasons) == ["an operand is a field with a role"]
    assert any(line.endswith(", fields=fields)") for line in report.advice.text)


def test_wrong_calls_say_what_to_write():
    narrow = mpjax.autocast(scoped, "f16/f32")
    for kind, words, arguments in [
        (TypeError, r"mpjax.autocast\(fn", (loss_fn, scoped, PARAMS, X)),
        (TypeError, "no jit around it", (loss_fn, jax.jit(narrow), PARAMS, X)),
        (TypeError, "a function and then", (narrow, loss_fn, PARAMS, X)),
        (TypeError, "a function and then", (loss_fn, PARAMS, X)),
        (TypeError, "what is differentiated", (loss_fn, narrow)),
        (ValueError, "did not call", (lambda _, p: loss_fn(narrow, p, X), narrow, PARAMS)),
        (ValueError, "no floating parameters", (loss_fn, narrow, np.arange(3), X)),
    ]:
        with pytest.raises(kind, match=words):
            mpjax.inspect(*arguments)
    with pytest.raises(TypeError, match="before wrap or autocast"):
        mpjax.tune(loss_fn, narrow, PARAMS, X, policy="f16/f32")
    with pytest.raises(ValueError, match="Tune 'bf16/bf16'"):
        mpjax.tune(loss_fn, scoped, PARAMS, X, policy="bf16/nf4")


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("transform", [lambda fn: fn, nnx.jit], ids=["eager", "jit"])
def test_what_a_function_does_to_an_nnx_argument_is_kept(transform, is_wrapped):
    def network():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    def call(batch, *, model):
        return model(batch["x"])[:, :16], model

    plain, batch = network(), {"x": np.random.default_rng(0).normal(size=(8, 32)).astype("f")}
    ours = mpjax.wrap(network(), "bf16/f32") if is_wrapped else network()
    narrow = mpjax.autocast(call, "bf16/bf16")
    step = transform(lambda model: narrow(batch, model=model)[0])
    for _ in range(2):
        y = step(ours)
        assert y.dtype == jnp.bfloat16
        np.testing.assert_allclose(y.astype("f"), call(batch, model=plain)[0], atol=0.08)
    np.testing.assert_allclose(ours.layers[1].var[...], plain.layers[1].var[...], atol=5e-4)
    assert narrow(batch, model=ours)[1] is ours
