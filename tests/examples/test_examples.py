import re

import numpy as np
import pytest

import mpjax.config
from examples import digits, language_model

SMALL_MODEL = "model: {width: 16, heads: 2, depth: 1, length: 8}\n"


def row(output, name):
    """The chosen policy's figure, and f32's."""
    line = next(line for line in output.splitlines() if re.match(rf"\W*{name}\W+\d", line))
    return [float(number) for number in re.findall(r"\d[\d.]*", line.replace(",", ""))[:2]]


def test_the_digits_train_beside_f32(capsys):
    digits.main(["--quick", "--precision", "f32/f16", "--rounding", "stochastic"])
    output = capsys.readouterr().out
    ours, f32 = row(output, "training loss")
    assert f32 < 1.5
    assert ours == pytest.approx(f32, rel=0.02)
    assert row(output, "bytes a parameter") == [10, 12]


def test_the_language_model_takes_its_precision_from_yaml(tmp_path, capsys):
    config = tmp_path / "experiment.yaml"
    config.write_text("precision: f16/f16\n" + SMALL_MODEL)
    language_model.main(["--quick", "--config", str(config)])
    output = capsys.readouterr().out
    assert "f16/f16" in output
    ours, f32 = row(output, "validation loss")
    assert f32 < np.log(language_model.VOCABULARY) - 0.5
    assert ours == pytest.approx(f32, rel=0.02)


@pytest.mark.slow
def test_the_language_model_beats_a_table_of_letter_pairs():
    config = mpjax.config.load(language_model.CONFIG)
    training, validation = language_model.load(config["model"]["length"])
    pairs = np.full((language_model.VOCABULARY,) * 2, 0.01)
    np.add.at(pairs, (training[:, :-1], training[:, 1:]), 1)
    log_likelihoods = np.log(pairs / pairs.sum(axis=1, keepdims=True))
    table_loss = -log_likelihoods[validation[:, :-1], validation[:, 1:]].mean()
    assert language_model.train(config["precision"], config=config).loss < 0.8 * table_loss


@pytest.mark.parametrize("example", [digits, language_model])
def test_an_ambiguous_precision_is_refused_with_both_readings(example, capsys):
    with pytest.raises(SystemExit):
        example.main(["--precision", "bf16"])
    message = capsys.readouterr().err
    assert "bf16/f32" in message
    assert "bf16/bf16" in message


def test_a_missing_config_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        language_model.main(["--config", str(tmp_path / "absent.yaml")])
    assert "absent.yaml" in capsys.readouterr().err
