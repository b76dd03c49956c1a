import pytest

from benchmarks import convergence, digits

QUICK = ("linen", "f16/f16")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "setting"),
    [
        pytest.param(family, s, marks=[] if (family, str(s)) == QUICK else pytest.mark.slow)
        for family in digits.FAMILIES
        for s in convergence.DIGITS
        if s.limit
    ],
    ids=str,
)
def test_the_digits_reach_the_f32_loss(family, setting):
    assert digits.final_losses(family, None)[1e-3] < 0.1  # Chance is 2.3.
    for distance in convergence.digits_distances(family, setting):
        assert abs(distance) <= setting.limit


@pytest.mark.slow
def test_the_digits_show_the_updates_that_plain_rounding_loses():
    nearest = convergence.Setting("bf16/bf16", None, (("rounding", "nearest"),))
    assert min(convergence.digits_distances("linen", nearest)) > 0.1
