"""What `inspect` says of memory, attention and heads."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import mpjax
from benchmarks.models import ScannedDecoder, Transformer
from tests.zoo.layouts import KEY, MODELS, X, saved_bytes

TOKENS = jax.ShapeDtypeStruct((8, 512), jnp.int32)


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def mean_square(model, variables, x):
    return (model.apply(variables, x) ** 2).mean()


def cross_entropy(model, variables, x):
    return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, x), x).mean()


def report_of(model, policy, loss_fn=mean_square, x=X):
    model = mpjax.wrap(model, policy)
    variables = jax.eval_shape(model.init, KEY, x)
    return mpjax.inspect(loss_fn, model, variables, x), variables


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gelu", "scanned", "checkpointed"])
@pytest.mark.parametrize("policy", ["bf16/bf16", "f16/f16"])
def test_the_parts_are_what_a_step_holds(name, policy):
    report, variables = report_of(MODELS[name], policy)
    memory, weights = report.memory, size(variables)
    assert (memory.weights, memory.gradients) == (weights, 2 * weights)
    assert memory.state == pytest.approx(5 * weights, abs=64)
    assert memory.saved == pytest.approx(saved_bytes(MODELS[name], policy, variables), 0.1)
    assert memory.total == memory.weights + memory.state + memory.gradients + memory.saved


@pytest.mark.thorough
def test_each_option_saves_what_the_report_says():
    memory = report_of(MODELS["gelu"], "bf16/bf16")[0].memory
    assert set(memory.savings) == {"saved=int8", "grads=bf16", "state=int8", "rounding=stochastic"}
    for option, saving in memory.savings.items():
        leaner = report_of(MODELS["gelu"], f"bf16/bf16,{option}")[0].memory
        assert leaner.total == memory.total - saving and option not in leaner.savings


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gelu", "scanned"])
@pytest.mark.parametrize("policy", ["bf16/f32", "f16/f32"])
def test_saved_activations_go_to_the_module_that_makes_them(name, policy):
    saved = report_of(MODELS[name], policy)[0].memory.saved_by_module
    hidden = 8 * 128 * 128 * 2 * (3 if name == "scanned" else 1)
    block = "ScanBlock_0" if name == "scanned" else "Block_1"
    assert hidden <= saved[f"{block}/Dense_0"] < 2 * hidden
    assert saved["(loss)"] == pytest.approx(8 * 128 * 16 * 4, abs=16)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gelu", "scanned and checkpointed"])
def test_each_budget_saves_and_costs_what_the_report_says(name):
    def work(report):
        return sum(sum(module.work.values()) for module in report.modules.values())

    report = report_of(MODELS[name], "bf16/f32")[0]
    assert bool(report.memory.recomputed) == (name != "gelu")
    assert sum(report.memory.saved_by_bits.values()) == report.memory.saved
    with mock.patch("mpjax._tools.inspection.memory._LEANER", ()):
        for option, (saving, added) in report.memory.budgets.items():
            other = report_of(MODELS[name], f"bf16/f32,{option}")[0]
            assert other.memory.total == report.memory.total - saving
            assert work(other) / work(report) - 1 == pytest.approx(added)
            assert bool(other.memory.recomputed) == (option != "budget=1")
    assert len(report.memory.budgets) == 3
    # A budget that changes nothing gets no line.
    assert ("budget=0 would save" in str(report)) == (name == "gelu")
    assert ("budget=1 would add" in str(report)) == (name != "gelu")


@pytest.mark.thorough
def test_an_nnx_model_is_counted_too():
    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(64, 256, rngs=rngs), nnx.gelu, nnx.Linear(256, 16, rngs=rngs)
        return mpjax.wrap(nnx.Sequential(*layers), "bf16/f32")

    memory = mpjax.inspect(lambda model, x: model(x).sum(), nnx.eval_shape(build), X).memory
    assert memory.savings["saved=int8"] > memory.saved / 2 > 8 * 128 * 256


@pytest.mark.thorough
def test_it_says_whether_a_head_is_chunked_and_what_that_saves():
    model, logits = Transformer(64, 2, 1, 4096), 8 * 512 * 4096
    fused, plain = (
        report_of(model, policy, cross_entropy, TOKENS)[0]
        for policy in ("bf16/f32", "bf16/f32,fuse=off")
    )
    assert fused.modules["Dense_2"].head == ["run with its loss in chunks"]
    assert plain.modules["Dense_2"].head == ["not chunked, as the policy has fuse=off"]
    assert fused.memory.saved < logits < plain.memory.savings["fuse=on"]
    assert "A large head is run with its loss in chunks, in 'Dense_2'." in str(fused)
    assert fused.to_dict()["memory/saved"] == fused.memory.saved


@pytest.mark.thorough
def test_it_finds_attention_inside_a_checkpointed_scan():
    report, _ = report_of(ScannedDecoder(64, 2, 2, 64), "bf16/f32", cross_entropy, TOKENS)
    (attention,) = [row.attention for row in report.modules.values() if row.attention]
    assert len(attention) == 1 and attention[0].startswith("fused, by ")


def test_a_loss_that_holds_a_gradient_is_not_offered_8_bits():
    def penalty(model, variables, x):
        return (jax.grad(lambda x: model.apply(variables, x).sum())(x) ** 2).mean()

    model = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(16)])
    assert "saved=int8" not in report_of(model, "bf16/f32", penalty)[0].memory.savings


@pytest.mark.thorough
def test_a_large_head_saves_its_weight_once_and_no_logits():
    layers = [nn.Embed(32768, 256), nn.Dense(1024), nn.gelu, nn.Dense(256), nn.Dense(32768)]
    model, tokens = mpjax.wrap(nn.Sequential(layers), "bf16/f32"), jnp.zeros((8, 512), jnp.int32)

    def loss_fn(model, params):
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    memory = mpjax.inspect(loss_fn, model, params).memory
    assert memory.saved_by_module["layers_4"] == 2 * 256 * (32768 + tokens.size)
    assert memory.savings["saved=int8"] > tokens.size * 1024
