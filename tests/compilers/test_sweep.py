"""Whatever attention compiles unwrapped compiles wrapped, on each card and mesh."""

import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, Mesh, NamedSharding

import mpjax
from benchmarks.compilers import H100_OPTIONS
from tests.attention.forms import FORMS
from tests.attention.sweep import CARDS, CHOSEN, SHARES, Case

QUICK_SEEDS = 10
# Optimizing machine code takes most of the time, and refuses nothing.
OPTIONS = H100_OPTIONS | {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
REPLICATED = (P(),) * 5


def compiled(case, cards):
    with case.on(cards(case.card)) as lower:
        try:
            return lower(is_wrapped=True).compile(OPTIONS).as_text()
        except Exception:
            try:
                lower(is_wrapped=False).compile(OPTIONS)
            except Exception as error:
                if type(error) is RuntimeError:  # The set-up is at fault, not the program.
                    raise
                pytest.skip(f"JAX refuses it unwrapped: {type(error).__name__}")
            raise


def kernel_operands(text):
    """The shapes of the operands of each call of cuDNN, on one card."""
    shapes = dict(re.findall(r"%(\S+) = \w+\[([\d,]*)\]", text))
    calls = re.findall(r'custom-call\((.*?)\), custom_call_target="__cudnn\$fmha', text)
    names = (re.findall(r"%([\w.\-]+)", call) for call in calls)
    return [[tuple(map(int, shapes[name].split(","))) for name in call] for call in names]


@pytest.mark.parametrize(
    "seed",
    [
        seed if seed < QUICK_SEEDS else pytest.param(seed, marks=pytest.mark.slow)
        for seed in range(400)
    ],
)
def test_the_sweep(cards, seed):
    text = compiled(Case.draw(seed), cards)
    assert 'custom_call_target="Sharding"' not in text, "it would fail only as it runs"


@pytest.mark.parametrize("name", CHOSEN)
def test_each_card_gets_its_share_of_the_work(cards, name):
    case = CHOSEN[name]
    calls = kernel_operands(compiled(case, cards))
    assert len(calls) == (0 if name == "half manual" else 2)
    for queries, *_ in calls:
        assert SHARES[name] * np.prod(queries) == case.arrays()[0].size


def test_under_vmap_no_card_repeats_the_batch(cards):
    case = Case("causal", "vmap of grad", "auto", (2, 2), (*[P("x")] * 3, P(), P()))
    assert [queries[0] for queries, *_ in kernel_operands(compiled(case, cards))] == [4, 4]


@pytest.mark.parametrize(
    ("card", "depth"), [*((card, 160) for card in CARDS), ("9.0", 192), ("9.0", 256)]
)
def test_only_hopper_gets_wide_heads(cards, card, depth):
    case = Case("causal", "grad", "auto", (2, 2), REPLICATED, depth=depth, card=card)
    assert bool(kernel_operands(compiled(case, cards))) == (card == "9.0")


def test_a_program_may_have_several_meshes_or_an_abstract_one(cards):
    devices, attend = np.array(cards("9.0")), mpjax.autocast(FORMS["causal"][0], "bf16/f32")
    meshes = Mesh(devices, "x"), Mesh(devices.reshape(2, 2), ("x", "y")), AbstractMesh((4,), ("x",))
    q, k, abstract = (
        jax.ShapeDtypeStruct((4, 32, 2, 16), np.float32, sharding=NamedSharding(mesh, P("x")))
        for mesh in meshes
    )
    assert kernel_operands(jax.jit(attend).lower(q, k, k).compile(OPTIONS).as_text())
    jax.export.export(jax.jit(attend), platforms=["cuda"])(abstract, abstract, abstract)


@pytest.mark.parametrize("form", ["causal", "gemma"])
def test_with_a_sharded_sequence_no_card_holds_whole_scores(cards, form):
    along = NamedSharding(Mesh(cards("9.0"), "x"), P(None, "x"))
    q = jax.ShapeDtypeStruct((1, 8192, 4, 16), np.float32, sharding=along)
    attend = mpjax.autocast(lambda *qkv: FORMS[form][0](*qkv, None, None), "bf16/f32")
    step = jax.jit(jax.grad(lambda *qkv: (attend(*qkv) ** 2).sum(), (0, 1, 2)))
    memory = step.lower(q, q, q).compile(OPTIONS).memory_analysis().temp_size_in_bytes
    assert memory < 4 * 8192**2 * 2


def test_cudnn_gets_no_more_examples_than_it_can_launch(cards):
    one = NamedSharding(Mesh(cards("9.0")[:1], "x"), P())
    q = jax.ShapeDtypeStruct((2**16, 32, 2, 16), np.float32, sharding=one)
    attend = jax.jit(mpjax.autocast(jax.nn.dot_product_attention, "bf16/f32"))
    calls = kernel_operands(attend.lower(q, q, q).compile(OPTIONS).as_text())
    assert [queries[0] for queries, *_ in calls] == [2**15] * 2
