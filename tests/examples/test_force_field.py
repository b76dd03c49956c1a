import jax
import numpy as np
import pytest

from examples import clusters, force_field

FORCES = 1200  # Their root mean square in meV/Å, and so the error of predicting none.


def test_the_labels_are_the_potential_and_its_slope(x64, quick_compiler):
    (batch,) = clusters.sample(np.random.default_rng(0), 1, size=2)
    second = slice(clusters.ATOMS, None)
    positions, numbers = batch["Ra"][second].astype(float), batch["Za"][second]
    nudge = np.random.default_rng(1).normal(0, 1e-5, positions.shape)
    lower, upper = (jax.jit(clusters.potential)(positions + s * nudge, numbers) for s in (-1, 1))
    assert batch["E"][1] == pytest.approx((float(lower) + float(upper)) / 2, rel=1e-5)
    work = np.vdot(batch["Fa"][second], nudge)
    assert work == pytest.approx((float(lower) - float(upper)) / 2, rel=1e-3)
    assert np.array_equal(batch["idx_i"] // clusters.ATOMS, batch["idx_j"] // clusters.ATOMS)


@pytest.mark.slow
def test_quick_mode_learns_forces_and_rounds_them_less_than_a_cast(quick_compiler):
    f32, ours, cast = force_field.main(["--quick", "--precision", "bf16/f32"]).values()
    assert f32.force_error < FORCES / 4
    assert ours.force_error < 1.2 * f32.force_error
    assert 0 < ours.arithmetic_error < cast.arithmetic_error / 4


@pytest.mark.slow
def test_16_bit_compute_learns_the_forces_as_f32_does():
    outcomes = force_field.main([])
    f32 = outcomes["f32/f32"]
    assert f32.force_error < FORCES / 20
    for precision in ("bf16/f32", "f16/f32"):
        ours, cast = outcomes[precision], outcomes[f"{precision}, whole-tree cast"]
        assert ours.force_error < 1.2 * f32.force_error
        assert ours.arithmetic_error < cast.arithmetic_error / 4
