"""Each pass by itself: what it writes, and that the graph still computes the same."""

import jax
import jax.numpy as jnp
import pytest

import mpjax
from mpjax._autocast.context import Context
from mpjax._autocast.passes import PASSES, run_passes
from mpjax._autocast.precision.facts import RETURNED, Origin
from mpjax._jaxpr.replay import replay
from mpjax._jaxpr.tracing import trace
from tests.autocast.checks import W, X, error
from tests.autocast.test_precision_rules import NEAR_MISSES, SOFTMAXES, centred, inverse_deviation

CONTEXT = Context(mpjax.get_policy("bf16/f32"), (Origin.INPUT,) * 2, (RETURNED,), run_passes)


def stages(fn):
    """The graph after each pass, by the pass's name."""
    graph, _ = trace(fn, [X[:32], W])
    return {rewrite.__name__: (graph := rewrite(graph, CONTEXT)) for rewrite in PASSES}


def names(graph):
    return [node.name for node, _ in graph.walk()]


def test_only_the_precision_pass_changes_a_value():
    def fn(x, w):
        h = centred(x) * inverse_deviation(x) @ w
        return jax.nn.softmax(jax.nn.gelu(h) @ w) @ jax.nn.relu(h.T)

    results = {name: replay(graph, [X[:32], W])[0] for name, graph in stages(fn).items()}
    exact, rounded = fn(X[:32], W), results["assign_precision"]
    assert 1e-4 < error(rounded, exact) < 1e-2
    for name, result in results.items():
        assert error(result, exact if name in ("normalize", "recognize") else rounded) < 1e-6


@pytest.mark.parametrize("power", [lambda x: x * x, lambda x: x**2, jax.jit(lambda x: x**2.0)])
def test_a_square_has_one_spelling(power):
    assert names(stages(lambda x, w: power(x))["normalize"]) == ["square"]


@pytest.mark.parametrize("form", ["JAX's", "written", "reciprocal"])
def test_a_softmax_is_one_node(form):
    assert names(stages(lambda x, w: SOFTMAXES[form](x))["recognize"]) == ["softmax"]


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: centred(x) * inverse_deviation(x),
        lambda x: x / jnp.sqrt((x**2).mean(0) + 1e-6),
        lambda x: (x * x).sum(-1)[:, None] ** -0.5 * x,
        lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    ],
)
def test_a_norm_is_recognized(norm):
    assert names(stages(lambda x, w: norm(x))["recognize"])[-1] == "norm"


@pytest.mark.parametrize("name", [name for name in NEAR_MISSES if "shift" not in name])
def test_a_near_miss_is_left_alone(name):
    found = names(stages(lambda x, w: NEAR_MISSES[name](x))["recognize"])
    assert not {"softmax", "norm"} & set(found)


def test_a_value_that_three_matmuls_read_is_rounded_once():
    def fn(x, w):
        h = jnp.tanh(x @ w)
        return h @ w + h @ w.T + h @ -w

    before, after = (names(stages(fn)[name]) for name in ("assign_precision", "share_casts"))
    assert (before.count("convert_element_type"), after.count("convert_element_type")) == (4, 2)
