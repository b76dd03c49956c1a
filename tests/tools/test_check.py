"""`mpjax check` passes here, and sees each kind of wrong back end."""

import re

import jax
import jax.numpy as jnp
import pytest

from mpjax._ops.attention import blocks
from mpjax._ops.matmul import f16, lowering, split
from mpjax._tools import cli
from mpjax._tools.check import command

pytestmark = pytest.mark.cpu


@pytest.fixture
def run_only(monkeypatch, capsys):
    def run(name):
        chosen = [(name, dict(checks())[name])]
        monkeypatch.setattr(command, "checks", lambda: chosen)
        jax.clear_caches()
        status = cli.main(["check", "--no-timing"])
        jax.clear_caches()
        return status, capsys.readouterr().out

    checks = command.checks
    return run


def unrounded(spec, *operands):
    return spec.reference(*operands).astype(spec.out_dtype)


def summed_in_16_bits(*arguments, **cpu_facts):
    spec, multiply = arguments[0], REAL_MULTIPLY
    return jax.lax.reduce_precision(multiply(*arguments, **cpu_facts), 8, 7).astype(spec.out_dtype)


def not_a_number(*arguments, **cpu_facts):
    return REAL_MULTIPLY(*arguments, **cpu_facts) * jnp.nan


def unscaled(bound, *_):
    return jnp.ones_like(bound)


def refusing(*_, **__):
    raise NotImplementedError("no such kernel")


def unnormalized(logits):
    return [jnp.exp(logits - logits.max(-1, keepdims=True))]


REAL_MULTIPLY = lowering._on_a_cpu


@pytest.mark.parametrize(
    ("name", "module", "attribute", "planted", "verdict"),
    [
        ("tf32 matmul", lowering, "_emulated", unrounded, "NOT ROUNDED"),
        ("bf16 long sum", lowering, "_on_a_cpu", summed_in_16_bits, "WRONG"),
        ("f16 matmul", lowering, "_on_a_cpu", not_a_number, "WRONG"),
        ("f16 matmul", lowering, "_on_a_cpu", refusing, "NotImplementedError: no such kernel"),
        ("f16 matmul, beyond its range", f16, "scale_for", unscaled, "WRONG"),
        ("bf16 attention, causal", blocks, "_softmax", unnormalized, "WRONG"),
    ],
)
def test_a_planted_fault_fails(run_only, monkeypatch, name, module, attribute, planted, verdict):
    monkeypatch.setattr(module, attribute, planted)
    status, output = run_only(name)
    assert status == 1
    assert f"- {name}: {verdict}" in output


@pytest.mark.parametrize("name", ["bf16 matmul", "f16 matmul, beyond its range", "f16 overflow"])
def test_a_sound_back_end_passes(run_only, name):
    status, output = run_only(name)
    assert status == 0
    assert f"jax {jax.__version__}" in output and "All checks passed" in output


@pytest.mark.thorough
def test_a_split_layer_is_measured_against_f64(run_only, gpu_matmuls, monkeypatch):
    status, output = run_only("f32/f16 layer")
    assert status == 0 and float(re.search(r"\| f16, (.*)x f32's error", output)[1]) < 2
    monkeypatch.setattr(split, "_remainder", lambda x, _: jnp.zeros_like(x))
    assert "- f32/f16 layer: WRONG" in run_only("f32/f16 layer")[1]


@pytest.mark.slow
def test_the_whole_command_passes(capsys):
    assert cli.main(["check"]) == 0
    output = capsys.readouterr().out
    assert "blocks in plain JAX" in output and "4 chunks" in output and "hand-tuned" in output
