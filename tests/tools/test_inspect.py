import json
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import pallas as pl

import mpjax
from benchmarks.inspection import compilations, planted

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((8, 16), np.float32)


def variables_of(model, *inputs):
    def fill(leaf):
        values = np.random.default_rng(leaf.size).standard_normal(leaf.shape) / 4
        return values.astype(leaf.dtype)

    return jax.tree.map(fill, jax.eval_shape(model.init, jax.random.key(0), *inputs))


def mean_square(model, variables, x):
    return (model.apply(variables, x) ** 2).mean()


def run_advice(report, **names):
    """Pastes the code that the report prints, however it was broken into lines."""
    code = "\n".join(
        line[4:] for line in str(report).split("\n\n")[-1].splitlines() if line[0] == " "
    )
    names["mpjax"] = mpjax
    exec(code, names)
    return names


@pytest.fixture(scope="module", params=["linen", "nnx"])
def overflowing(request):
    loss_fn, model, args, path = planted(request.param, depth=2, layer=1, dtype=jnp.float16)
    model = mpjax.wrap(model, "f16/f32")
    return mpjax.inspect(loss_fn, model, *args), (loss_fn, model, args, path)


@pytest.mark.thorough
def test_names_the_layer_that_overflows(overflowing):
    report, (_, _, _, path) = overflowing
    assert report.first_overflow == path
    assert [name for name, row in report.modules.items() if row.overflows] == [path]
    assert report.gradient_error == math.inf
    assert math.isfinite(report.reference_loss)
    assert report.advice.rules is None
    assert f"No rule widens {path!r}. Remove the cast to f16" in report.advice.text[1]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("size", "factor", "loss_scale"), [(1e9, 1e9, None), (1e-9, 1e-12, False), (1, 1e12, 2**15)]
)
def test_finds_no_fault_in_values_that_scales_bring_into_range(size, factor, loss_scale):
    plain = nn.Sequential([nn.Dense(32, use_bias=False), nn.relu, nn.Dense(16, use_bias=False)])
    report = mpjax.inspect(
        lambda *args: factor / size * mean_square(*args),
        mpjax.wrap(plain, "f16/f32"),
        variables_of(plain, X),
        size * X,
        loss_scale=loss_scale,
    )
    assert report.gradient_error < 0.002
    assert report.first_overflow is report.advice.rules is report.advice.loss_scale is None
    assert report.loss_scale == (1 if loss_scale is False else 2**15)
    for row in report.modules.values():
        assert list(row.work) == ["f16"]
        for found in (row.activations, row.weights, row.gradients):
            assert (found.format, found.overflow, found.underflow) == (mpjax.Format.FP32, 0, 0)
        assert not -14 < row.gradients.exponents[1] < 16


def with_raw_feature(variables, x, name):
    """The same function, of an input whose first feature is 2**50 times as large as the others."""
    sizes = np.where(np.arange(x.shape[-1]) == 0, np.float32(2**50), np.float32(1))
    variables["params"][name]["kernel"] /= sizes[:, None]
    return variables, x * sizes


@pytest.mark.thorough
@pytest.mark.parametrize("rules", [{}, {nn.LayerNorm: "f32/f32"}])
def test_pasted_advice_cures_values_flushed_beside_a_larger_one(rules, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    plain = nn.Sequential([nn.Dense(16), nn.LayerNorm(), nn.Dense(16)])
    args = with_raw_feature(variables_of(plain, X), X, "layers_0")
    report = mpjax.inspect(mean_square, mpjax.wrap(plain, "f16/f32", rules), *args)
    first = report.modules["layers_0"]
    assert first.activations.underflow * sum(first.activations.histogram.values()) == 8 * 15
    assert first.weights.underflow == 1 / 16
    assert report.gradient_error > 0.1 and report.first_overflow is None
    assert report.advice.rules == {**rules, "layers_0": "f32/f32"}
    model = run_advice(report, model=plain, LayerNorm=nn.LayerNorm)["model"]
    cured = mpjax.inspect(mean_square, model, *args)
    assert cured.gradient_error < 0.005 and cured.advice.rules is None
    row = cured.modules["layers_0"]
    assert row.wide_reasons == {"its policy is wide": row.work["f32"]}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Dense(16), (4, 4096, 32)), (nn.Conv(16, (3,)), (256, 64, 32))]
)
def test_estimates_what_is_flushed_in_a_large_activation(layer, shape):
    x = np.ones(shape, np.float32)
    x[: len(x) // 4, ..., 0] = 2.0**45
    report = mpjax.inspect(
        lambda model, v, x: model.apply(v, x).mean(),
        mpjax.wrap(layer, "f16/f32"),
        variables_of(layer, x),
        x,
    )
    row = report.modules[""]
    flushed = row.activations.underflow * sum(row.activations.histogram.values())
    assert flushed == pytest.approx(x.size / 4 * 31 / 32, rel=0.05)
    assert row.gradients.underflow == 0


@pytest.mark.thorough
def test_names_the_weights_that_overflowed_their_f16_storage():
    plain = nn.Sequential([nn.Dense(16), nn.Dense(4)])
    variables = jax.tree.map(np.float16, variables_of(plain, X))
    variables["params"]["layers_1"]["bias"][0] = np.inf
    report = mpjax.inspect(mean_square, mpjax.wrap(plain, "f16/f16"), variables, X)
    assert report.first_overflow == "layers_1"
    assert report.modules["layers_1"].weights.overflow == 1 / (16 * 4 + 4)
    assert report.advice.rules == {"layers_1": "f32/f32"}


@pytest.mark.thorough
def test_finds_an_overflow_in_a_cast_that_no_matmul_reads():
    class Squeeze(nn.Module):
        def __call__(self, x):
            return x.astype(jnp.float16).astype(jnp.float32) / 1e6

    plain = nn.Sequential([nn.Dense(16), Squeeze(), nn.Dense(4)])
    report = mpjax.inspect(
        mean_square, mpjax.wrap(plain, "f16/f32"), variables_of(plain, X), 1e6 * X
    )
    assert [path for path, row in report.modules.items() if row.overflows] == ["layers_1"]
    assert (report.first_overflow, report.advice.rules) == ("layers_1", None)


def test_prints_in_80_columns_and_as_html_and_json(overflowing, monkeypatch):
    report, (_, _, _, path) = overflowing
    monkeypatch.setenv("COLUMNS", "80")
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= 80
    assert f"first overflow: {path}" in lines
    assert all(any(line.startswith(name) for line in lines) for name in report.modules)
    assert f"first overflow: {path}" in report._repr_html_()
    flat = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert flat["first_overflow"] == path
    assert flat[f"modules/{path}/activations/overflow"] == report.modules[path].activations.overflow
    assert not any(isinstance(value, dict | list) for value in flat.values())


def test_plots_each_layer(overflowing):
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib import pyplot

    report, (_, _, _, path) = overflowing
    figure = report.plot()
    pyplot.close(figure)
    ticks = {
        tick.get_text().split()[0]: tick.get_fontweight()
        for tick in figure.axes[0].get_yticklabels()
    }
    assert list(ticks) == [name for name, row in report.modules.items() if row.work]
    assert [name for name, weight in ticks.items() if weight == "bold"] == [path]


def test_ranges_and_shares_match_numpy():
    """The loss is linear, so the gradient of the cast is `slopes` times the scale."""
    x = np.ldexp(X, RANDOM.integers(-34, 20, X.shape)).astype(np.float32)
    x[0, :4] = [0, 65504, 65519, 65520]
    slopes = np.ldexp(X, RANDOM.integers(-45, 0, X.shape)).astype(np.float32)

    class Cast(nn.Module):
        @nn.compact
        def __call__(self, x):
            return (x * self.param("one", nn.initializers.ones, ())).astype(jnp.float16)

    model, variables = mpjax.wrap(Cast(), "f16/f32"), {"params": {"one": np.float32(1)}}
    report = mpjax.inspect(
        lambda model, v, x: (model.apply(v, x) * slopes).sum(), model, variables, x, loss_scale=1000
    )
    rows = report.modules.values()
    (activations,) = (row.activations for row in rows if row.activations)
    (gradients,) = (row.gradients for row in rows if row.gradients)
    for found, values in (activations, x), (gradients, 1000 * slopes):
        values = values[values != 0]
        with np.errstate(over="ignore"):
            rounded = values.astype(np.float16)
        assert found.overflow == np.isinf(rounded).mean()
        assert found.underflow == (rounded == 0).mean() > 0
        assert sum(found.histogram.values()) == values.size
        low, high = np.log2([abs(values).min(), abs(values).max()])
        assert found.exponents == (math.floor(low), math.ceil(high))
    assert (report.first_overflow, report.loss_scale) == ("", 1000)


@pytest.mark.thorough
@pytest.mark.parametrize("policy", ["bf16/f32", "f16/f32", "f16/f32,saved=int8"])
def test_errors_match_plain_gradients(policy):
    plain = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(4)])
    x = RANDOM.standard_normal((1024, 16), np.float32)
    model, variables = mpjax.wrap(plain, policy), variables_of(plain, x)
    report = mpjax.inspect(mean_square, model, variables, x, loss_scale=False)
    (loss, exact), (_, rounded) = (
        jax.jit(jax.value_and_grad(lambda v, m=m: mean_square(m, v, x)))(variables)
        for m in (plain, model)
    )

    def error(pick):
        a, b = (
            np.hstack([np.ravel(x) for x in jax.tree.leaves(pick(g))]) for g in (rounded, exact)
        )
        return np.linalg.norm(a - b) / np.linalg.norm(b)

    assert report.reference_loss == pytest.approx(float(loss), rel=1e-6)
    assert report.gradient_error == pytest.approx(error(lambda g: g), rel=0.02)
    last = error(lambda g: g["params"]["layers_2"])
    assert report.modules["layers_2"].gradient_error == pytest.approx(last, rel=0.02)
    assert report.loss_scale == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("factor", "given", "finding"),
    [(2.0**-24, False, "Raise it"), (2.0**10, 2**15, "Lower it"), (2.0**10, None, "Start lower")],
)
def test_advised_loss_scale_cures_the_gradients(factor, given, finding):
    def loss_fn(model, variables, x):
        return factor * (model.apply(variables, x).astype(jnp.float32) ** 2).mean()

    plain = nn.Dense(4)
    model, variables = mpjax.wrap(plain, "f16/f32/f16"), variables_of(plain, X)
    report = mpjax.inspect(loss_fn, model, variables, X, loss_scale=given)
    assert finding in report.advice.text[0]
    assert report.advice.rules is None
    # A dynamic scale backs off by itself, so its overflow is no fault of the model's.
    assert report.first_overflow == ("(loss)" if finding == "Lower it" else None)
    assert (report.gradient_error > 0.5) == (given is not None)

    state = run_advice(report, inner=optax.sgd(1))["tx"].init(variables)
    cured = jax.jit(mpjax.grad(lambda v: loss_fn(model, v, X), state))(variables)
    exact = jax.jit(jax.grad(lambda v: loss_fn(plain, v, X)))(variables)
    a, b = cured["params"]["kernel"], exact["params"]["kernel"]
    assert np.linalg.norm(a - b) < 0.002 * np.linalg.norm(b)


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(8, (3, 3), name="conv")(images).reshape(len(images), -1)
        x = nn.Dense(32, precision="highest", name="exact")(x)
        return nn.Dense(2, use_bias=False, name="head")(x)


def test_abstract_arguments_give_storage_and_work_without_compiling():
    model = mpjax.wrap(Mixed(), "bf16/bf16", {"head": "f32/f32"})
    images = jax.ShapeDtypeStruct((2, 5, 5, 3), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), images)

    def loss_fn(model, variables, images):
        y = model.apply(variables, images)
        return (y.T @ y).sum()

    with compilations() as compiled:
        report = mpjax.inspect(loss_fn, model, variables, images)
    assert not compiled
    rows = report.modules
    assert list(rows) == ["conv", "exact", "head", "(loss)"]
    assert rows["conv"].storage == {"bf16": 2 * (3 * 3 * 3 * 8 + 8)}
    assert rows["head"].storage == {"f32": 4 * 32 * 2}
    # The images have no gradient, so the convolution runs twice and the others three times.
    assert rows["conv"].work == {"bf16": 2 * 2 * (2 * 5 * 5 * 8) * (3 * 3 * 3)}
    assert rows["exact"].wide_reasons == {"its author asked for a precision": 3 * 2 * 2 * 200 * 32}
    assert list(rows["(loss)"].wide_reasons) == ["it is outside the wrapped model"]
    assert report.loss is report.first_overflow is rows["conv"].activations is None
    assert "Remove `precision=`" in report.advice.text[0]
    assert re.search(r"exact .* \(\w\) \d+% f32", str(report))


@pytest.mark.thorough
def test_a_long_table_folds_all_but_what_overflows():
    loss_fn, model, args, _ = planted("nnx", depth=12, layer=0)
    abstract = nnx.eval_shape(
        lambda model: mpjax.wrap(model, "f16/f32", {"blocks/3/up": "f32"}), model
    )
    report = mpjax.inspect(loss_fn, abstract, *args)
    names = re.findall(r"^(blocks\S*(?: x\d+)?)  ", str(report), re.MULTILINE)
    assert names == ["blocks/*/up x11", "blocks/*/norm x12", "blocks/*/down x12", "blocks/3/up"]
    assert len(report.modules) == 36


@pytest.mark.thorough
def test_blames_no_policy_for_what_is_not_finite_in_f32():
    plain = nn.Sequential([nn.Dense(4), lambda x: jnp.log(x - 100), nn.Dense(4)])
    report = mpjax.inspect(mean_square, mpjax.wrap(plain, "f16/f32"), variables_of(plain, X), X)
    assert report.first_overflow is report.advice.rules is None
    assert re.search("not finite in f32 either.*'layers_2'", report.advice.text[0])


@pytest.mark.thorough
def test_finds_activations_too_small_for_an_authors_f16():
    first = nn.Dense(4, use_bias=False, dtype=jnp.float16)
    plain = nn.Sequential([first, lambda x: x.astype(jnp.float32) * 1e8, nn.LayerNorm()])
    report = mpjax.inspect(
        mean_square, mpjax.wrap(plain, "f16/f32"), variables_of(plain, X), X * 1e-8
    )
    assert report.modules["layers_0"].activations.underflow > 0.9
    assert any(
        line.startswith("Underflow: a whole tensor in 'layers_0'") for line in report.advice.text
    )
    assert report.advice.rules is None


def test_an_overflow_in_an_authors_cast_gets_no_useless_rule():
    plain = nn.Sequential([nn.Dense(4, dtype=jnp.float16)])
    model = mpjax.wrap(plain, "bf16/f32")
    report = mpjax.inspect(mean_square, model, variables_of(plain, X), X * 1e5)
    assert report.first_overflow == "layers_0"
    assert report.advice.rules is None
    assert "Remove the cast to f16" in report.advice.text[1]


@pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")
@pytest.mark.parametrize(("policy", "lost"), [("int8", 31), ("fp8", 0), ("mxfp4", 0)])
def test_counts_what_a_scaled_kind_flushes_beside_an_outlier(policy, lost):
    x = np.ones((32, 32), np.float32)
    x[0, 0] = 1000
    model = mpjax.wrap(nn.Dense(32, use_bias=False), f"{policy}/f32")
    report = mpjax.inspect(mean_square, model, {"params": {"kernel": np.ones_like(x)}}, x)
    assert list(report.modules[""].work) == [policy]
    assert report.modules[""].activations.underflow == lost / x.size


@pytest.mark.slow
def test_leaves_an_nnx_model_and_its_arguments_as_they_were():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(16, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5)
    model = mpjax.wrap(nnx.Sequential(*layers), "f16/f16")

    def snapshot():
        return [np.array(model.layers[1].mean[...]), np.array(rngs.default.count[...])]

    def loss_fn(model, x, rngs, mode):
        return getattr(model(x, rngs=rngs) ** 3, mode)()

    before = snapshot()
    report = mpjax.inspect(loss_fn, model, X, rngs, "mean")
    np.testing.assert_equal(snapshot(), before)
    assert report.modules["layers/0"].storage == {"f16": 2 * (16 * 4 + 4)}
    assert report.gradient_error < 0.01  # So both runs dropped the same units.


def test_points_at_a_third_part_when_only_the_loss_overflows():
    model = mpjax.wrap(nn.Dense(4), "f16/f32/f16")
    report = mpjax.inspect(mean_square, model, variables_of(model, X), 300 * X)
    assert (report.loss, report.first_overflow) == (math.inf, "(loss)")
    assert "make the policy's third part f32" in report.advice.text[1]


def test_explains_bad_input():
    plain = nn.Dense(4)
    model, variables = mpjax.wrap(plain, "f16/f32"), variables_of(plain, X)
    for error, message, arguments in [
        (TypeError, "the model that wrap returned", (mean_square, plain, variables, X)),
        (TypeError, "a function and then", (model, mean_square, variables, X)),
        (TypeError, "must be its variables", (mean_square, model, X, variables)),
        (TypeError, r"scalar, not float32\[8,4\]", (lambda m, v: m.apply(v, X), model, variables)),
        (TypeError, "Drop all but", (lambda m, v: (1.0, 2.0), model, variables)),
        (ValueError, "did not call", (lambda _, v: mean_square(plain, v, X), model, variables)),
        (ValueError, "no floating parameters", (mean_square, model, {}, X)),
    ]:
        with pytest.raises(error, match=message):
            mpjax.inspect(*arguments)
    with pytest.raises(TypeError, match="cannot run under"):
        jax.jit(lambda x: mpjax.inspect(mean_square, model, variables, x))(X)


def test_gives_every_matmuls_reason_each_requests_fate_and_the_opaque_kernels():
    def double(x, out):
        out[...] = 2 * x[...]

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = pl.pallas_call(double, jax.typeof(x), interpret=True)(x)
            q, k = (nn.Dense(8, dtype=jnp.float32, name=name)(x) for name in "qk")
            return q.astype(jnp.float32) @ k.astype(jnp.float32).T

    variables = jax.eval_shape(Model().init, jax.random.key(0), X)
    report = mpjax.inspect(mean_square, mpjax.wrap(Model(), "bf16/f32"), variables, X)
    root, layer = report.modules[""], report.modules["q"]
    assert layer.narrow_reasons == {"it has a weight": layer.work["bf16"]}
    assert layer.overridden == {"a cast to f32": layer.work["bf16"]}
    assert root.wide_reasons == {"its author wrote it in f32": root.work["f32"]}
    assert root.honoured == {"a cast to f32": root.work["f32"]}
    assert root.kernels == ["pallas_call(f32)"]
    for words in ("besides opaque", "pallas_call(f32)", "Honoured", "Overridden", "has a weight"):
        assert words in " ".join(str(report).split())
