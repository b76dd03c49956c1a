import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.models import WORKLOADS
from benchmarks.variants import PEERS, build
from tests.architectures.work import matmul_work

TINY = WORKLOADS["tiny"]


@pytest.mark.parametrize("model", TINY)
def test_hand_tuned_models_leave_no_matmul_in_f32(model):
    training = build(TINY[model], "hand-bf16")
    assert set(matmul_work(training.step.trace(*training.abstract_arguments()))) == {"bf16"}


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
