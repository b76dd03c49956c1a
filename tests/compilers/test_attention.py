"""What the H100's compiler is given for attention and for a head."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import mpjax
from benchmarks import attention, compilers, hlo, sharded, variants
from benchmarks.models import SHARDED, WORKLOADS, Transformer, Workload
from mpjax._ops.attention import cudnn
from tests.attention.forms import FORMS, mix, operands, scores, with_gradients
from tests.attention.test_fusion import NOT_FOR_CUDNN
from tests.marks import slow_but

FUSED = {"cuDNN forward": 1, "cuDNN backward": 1}


def kernels(compiled):
    counts = hlo.matmul_dtypes(compiled.as_text())
    return {name: count for name, count in counts.items() if name.startswith("cuDNN")}


QUICK = ("vit", "gemma", "hugging face", "t5", "a sink as a column", "lengths", "packed window")


@pytest.mark.parametrize("name", slow_but(QUICK, sorted(FORMS.keys() - {"in a scan"})))
def test_each_form_gets_cudnn_unless_it_cannot(h100, name):
    step = with_gradients(mpjax.autocast(FORMS[name][0], "bf16/f32"))
    assert kernels(h100(step, *operands(47))) == ({} if name in NOT_FOR_CUDNN else FUSED)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("f16/f32", FUSED), ("bf16/f32,saved=int8", FUSED), ("bf16/f32,fuse=off", {})],
)
def test_a_train_step_has_one_kernel_for_each_pass(h100, policy, expected):
    training = variants.build(WORKLOADS["tiny"]["long"], policy)
    assert kernels(h100(training.step, *training.abstract_arguments())) == expected


@pytest.mark.parametrize("policy", ["bf16/f32", "bf16/bf16", "f16/f32"])
def test_a_model_that_calls_cudnn_itself_runs_wrapped(h100, policy):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.LayerNorm(param_dtype=jnp.bfloat16)(x)
            q, k, v = (nn.DenseGeneral((2, 32), param_dtype=jnp.bfloat16)(x) for _ in "qkv")
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
            return nn.Dense(64)(mixed.reshape(x.shape))

    model, x = mpjax.wrap(Model(), policy), jax.ShapeDtypeStruct((2, 64, 64), jnp.bfloat16)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    step = jax.value_and_grad(lambda variables, x: model.apply(variables, x).sum())
    compiled = h100(step, variables, x)
    assert kernels(compiled) == FUSED
    assert "f32" not in hlo.matmul_dtypes(compiled.as_text())


@pytest.mark.parametrize(
    ("moving", "expected"), [((0, 1, 2), FUSED), ((0, 1, 2, 3), {"cuDNN forward": 1})]
)
def test_an_additive_mask_compiles_for_a_deterministic_b200(cards, moving, expected):
    def attend(q, k, v, padding):
        return mix(scores(q, k) + padding[:, None, None], v)

    card = jax.NamedSharding(jax.sharding.Mesh(cards("10.0")[:1], "x"), jax.P())
    shapes = [*[(2, 128, 2, 64)] * 3, (2, 128)]
    args = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=card) for shape in shapes]
    step = jax.value_and_grad(lambda *xs: mpjax.autocast(attend, "bf16/f32")(*xs).sum(), moving)
    options = compilers.H100_OPTIONS | {"xla_gpu_deterministic_ops": True}
    assert kernels(jax.jit(step).lower(*args).compile(options)) == expected


def test_the_release_of_cudnn_is_read_from_the_library(h100):
    assert cudnn.is_installed()
    assert cudnn.version() == fused_attention_stablehlo.check_cudnn_version()


@pytest.mark.slow
@pytest.mark.parametrize(("form", "baseline"), attention.BASELINES.items())
def test_a_long_decoder_moves_about_as_much_as_with_plain_attention(h100, form, baseline):
    ours, plain = (attention.compile_step(each).figures for each in (form, baseline))
    assert ours.cost <= attention.TRAFFIC_LIMIT * plain.cost


def test_the_logits_of_a_large_head_never_exist_whole(h100):
    training = variants.build(Workload(Transformer(64, 2, 1, 2**15), (8, 1024)), "bf16/f32")
    compiled = h100(training.step, *training.abstract_arguments())
    assert compilers.figures("h100", compiled).memory < 8 * 1024 * 2**15 * 2


def test_sharded_weights_are_gathered_in_16_bits(h100):
    workload = dataclasses.replace(SHARDED, model=SHARDED.model.clone(depth=1))
    results = {
        variant: hlo.collectives(sharded.compile_sharded(workload, variant).as_text())
        for variant in sharded.VARIANTS
    }
    hand, wide, narrow = results.values()
    assert wide["gathers"] <= 1.05 * hand["gathers"]
    assert sum(narrow.values()) < 0.9 * sum(wide.values())
