import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks.chunked_loss import chunked_loss
from benchmarks.finetuning import HandTunedGPT2
from benchmarks.models import WORKLOADS
from benchmarks.variants import PEERS, build
from examples.gpt2 import GPT2
from tests.architectures.work import matmul_work
from tests.autocast.checks import error, normal

TINY = WORKLOADS["tiny"]


@pytest.mark.parametrize("model", sorted(TINY.keys() - {"experts"}))  # A router stays f32.
def test_hand_tuned_models_leave_no_matmul_in_f32(model):
    training = build(TINY[model], "hand-bf16")
    assert set(matmul_work(training.step.trace(*training.abstract_arguments()))) == {"bf16"}


def test_the_experts_chunked_loss_is_the_plain_one():
    x, labels = normal(2, 16, 8), np.arange(32).reshape(2, 16)
    head = {"kernel": normal(8, 40, seed=1), "bias": normal(40, seed=2)}

    def plain(x, head, labels):
        logits = x @ head["kernel"] + head["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    ours, exact = (jax.jit(jax.value_and_grad(f, (0, 1))) for f in (chunked_loss, plain))
    for found, wanted in zip(
        *(jax.tree.leaves(f(x, head, labels)) for f in (ours, exact)), strict=True
    ):
        assert error(found, wanted) < 1e-5


@pytest.mark.thorough
def test_the_hand_tuned_gpt2_is_the_examples_in_bf16():
    sizes, tokens = (50, 32, 32, 2, 2, 1e-5), np.arange(64).reshape(2, 32) % 50
    plain, tuned = GPT2(*sizes), HandTunedGPT2(*sizes)
    variables = jax.jit(plain.init)(jax.random.key(0), tokens)
    assert set(matmul_work(jax.jit(tuned.apply).trace(variables, tokens))) == {"bf16"}
    assert error(*(jax.jit(model.apply)(variables, tokens) for model in (tuned, plain))) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "variant"),
    [*(("mlp", peer) for peer in PEERS), ("resnet", "f16/f16"), ("transformer", "flax-fp8")],
)
def test_every_variant_learns_its_batch(model, variant):
    training = build(TINY[model], variant)
    state, batch = training.arguments()
    losses = []
    for _ in range(20):
        state, loss = training.step(state, batch)
        losses.append(loss)
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.slow
def test_the_hand_tuned_f16_peer_skips_an_overflow():
    training = build(TINY["mlp"], "hand-f16")
    state, (inputs, labels) = training.arguments()
    before = jax.tree.map(np.array, (state.params, state.opt_state))
    state, _ = training.step(state, (jnp.full_like(inputs, 1e6), labels))
    jax.tree.map(np.testing.assert_array_equal, (state.params, state.opt_state), before)
    assert state.scale.scale == 2**14
