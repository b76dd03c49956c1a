"""The figures by which the quantized formats are judged on pretrained models."""

import numpy as np
import pytest
from scipy.special import log_softmax

pytest.importorskip("safetensors")

from benchmarks import quantized


def test_the_loss_and_the_divergence_are_each_passages_means():
    rng = np.random.default_rng(0)
    logits, exact = rng.normal(size=(2, 3, 5, 7)).astype(np.float32)
    labels = rng.integers(0, 7, (3, 5), np.int32)
    ours, theirs = log_softmax(logits, -1), log_softmax(exact, -1)
    loss, reference = (-(x * np.eye(7)[labels]).sum(-1).mean(-1) for x in (ours, theirs))
    divergence = (np.exp(theirs) * (theirs - ours)).sum(-1).mean(-1)
    found = quantized.compare_logits(logits, exact, labels).T
    np.testing.assert_allclose(found, [reference, loss - reference, divergence], atol=1e-5)
