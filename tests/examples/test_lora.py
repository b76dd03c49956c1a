import jax
import numpy as np
import optax
import pytest

from examples import gpt2, lora
from tests.frozen.reference import size


@pytest.mark.slow
def test_adapters_learn_on_a_frozen_base(quick_compiler):
    model = gpt2.GPT2(64, 8, 64, 2, 1, 1e-5)
    batches = np.random.default_rng(0).integers(64, size=(1, 2, 9), dtype=np.int32)
    tokens, labels = batches[0, :, :-1], batches[0, :, 1:]
    pretrained = jax.device_get(jax.jit(model.init)(jax.random.key(0), tokens)["params"])
    outcome = lora.adapt(model, pretrained, np.repeat(batches, 20, 0), batches, "bf16/int8")

    logits = jax.jit(model.apply)({"params": pretrained}, tokens)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    assert outcome.before == pytest.approx(np.exp(loss), rel=0.02)
    assert outcome.after < 0.5 * outcome.before
    assert outcome.base_bytes < 0.32 * size(pretrained)


@pytest.mark.slow
def test_distilgpt2_fine_tunes_as_well_on_a_frozen_base():
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    bf16, int8, nf4 = (outcomes := lora.main([])).values()
    assert all(outcome.after < 0.9 * outcome.before for outcome in outcomes.values())
    assert int8.after == pytest.approx(bf16.after, rel=0.005)
    assert nf4.after == pytest.approx(bf16.after, rel=0.05)
    assert nf4.peak_bytes < int8.peak_bytes < bf16.peak_bytes
