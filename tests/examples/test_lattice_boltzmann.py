import matplotlib.image
import pytest

from examples import lattice_boltzmann


def distances_from_f64(outcomes):
    f64 = outcomes["f64/f64"].velocities[-1]
    return {
        name: lattice_boltzmann.distance(outcome.velocities[-1], f64)
        for name, outcome in outcomes.items()
    }


@pytest.mark.thorough
def test_quick_mode_follows_the_analytic_decay_in_f16(tmp_path, quick_compiler):
    picture = tmp_path / "vortex.png"
    flags = ["--quick", "--precision", "f32/f16", "--picture", str(picture)]
    outcomes = lattice_boltzmann.main(flags)
    assert [outcome.bytes_a_cell for outcome in outcomes.values()] == [72, 18]
    for outcome in outcomes.values():
        assert outcome.errors.max() < 0.01  # The vortex loses a third of its speed meanwhile.
    assert 1e-5 < distances_from_f64(outcomes)["f32/f16"] < 2e-3
    assert matplotlib.image.imread(picture)[..., :3].std() > 0.1


def test_a_picture_with_no_folder_is_refused_before_the_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        lattice_boltzmann.main(["--picture", str(tmp_path / "absent" / "vortex.png")])
    assert "no folder" in capsys.readouterr().err


@pytest.mark.slow
def test_each_policy_is_as_near_to_f64_as_its_formats_allow(tmp_path):
    outcomes = lattice_boltzmann.main(["--picture", str(tmp_path / "vortex.png")])
    assert [outcome.bytes_a_cell for outcome in outcomes.values()] == [72, 36, 18, 36, 18]
    distances = distances_from_f64(outcomes)
    for name, limit in {"f64/f32": 3e-7, "f32/f32": 1e-4, "f64/f16": 4e-3, "f32/f16": 4e-3}.items():
        assert distances[name] < limit, name
        assert outcomes[name].errors.max() < 3e-3, name
