import dataclasses

import pytest

from mpjax._ops import thresholds
from mpjax._ops.attention.checked import Checked
from mpjax._ops.attention.spec import Scale
from tests.attention import kernel


@pytest.fixture
def in_blocks(monkeypatch):
    """Real blocks need long sequences, and those take long. Of these four, two share a loop."""
    monkeypatch.setattr(thresholds, "BLOCKING", {})
    monkeypatch.setattr(thresholds, "CPU_BLOCKING", thresholds.Blocking(1, 1, 4, 2))


@pytest.fixture
def like_cudnn():
    with kernel.on_the_cpu() as calls:
        yield calls


@pytest.fixture
def only_cudnn(like_cudnn, monkeypatch):
    """The second computation gives NaN, so a right answer is the kernel's own."""
    exact = Checked._exact

    def spoilt(self, arrays):
        blocks = exact(self, arrays)
        spec = dataclasses.replace(blocks.spec, after=(Scale(float("nan")),))
        return dataclasses.replace(blocks, spec=spec)

    monkeypatch.setattr(Checked, "_exact", spoilt)
    return like_cudnn
