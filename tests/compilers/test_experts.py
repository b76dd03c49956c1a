import pytest

from benchmarks import experts
from benchmarks.experts import Case

CASES = {
    "decoding": ("bf16/bf16", Case(64, 8, 4096, 14336, False)),
    "decoding with many": ("bf16/bf16", Case(256, 128, 2048, 768, False)),
    "training": ("bf16/bf16", Case(4096, 8, 4096, 14336, True)),
    "wide weights": ("bf16/f32", Case(4096, 8, 4096, 14336, False)),
}


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("name", CASES)
def test_a_ragged_dot_costs_no_more_than_unwrapped(name):
    policy, case = CASES[name]
    ours, plain = experts.compare(case, policy)
    assert experts.is_met(ours, plain), f"{ours} against {plain}"
    assert case.rows < 4096 or ours.seconds < 0.7 * plain.seconds
