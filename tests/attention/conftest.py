import pytest

from mpjax._ops import thresholds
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
