import re

import jax
import numpy as np
import pytest
from flax import nnx

import mpjax.config
from examples import demo, digits, language_model
from tests.architectures.work import matmul_work


def row(output, name):
    """The chosen policy's figure, and f32's."""
    line = next(line for line in output.splitlines() if re.match(rf"\W*{name}\W+\d", line))
    return [float(number) for number in re.findall(r"\d[\d.]*", line.replace(",", ""))[:2]]


@pytest.mark.thorough
def test_the_digits_train_beside_f32(capsys):
    digits.main(["--quick", "--precision", "f32/f16", "--rounding", "stochastic"])
    output = capsys.readouterr().out
    ours, f32 = row(output, "training loss")
    assert f32 < 1.5
    assert ours == pytest.approx(f32, rel=0.02)
    assert row(output, "bytes a parameter") == [10, 12]


@pytest.mark.thorough
@pytest.mark.parametrize("depth", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_language_model_takes_its_precision_from_yaml(depth, tmp_path, capsys):
    config = tmp_path / "experiment.yaml"
    model = {"width": 32, "heads": 2, "depth": depth, "length": 8}
    config.write_text(f"precision: f16/f16\nmodel: {model}\n")
    language_model.main(["--quick", "--config", str(config)])
    output = capsys.readouterr().out
    assert "f16/f16" in output
    ours, f32 = row(output, "validation loss")
    assert f32 < np.log(language_model.VOCABULARY) - 0.5
    assert ours == pytest.approx(f32, rel=0.02)


def test_the_language_model_is_large_enough_for_the_8_bit_kinds():
    config = mpjax.config.load(language_model.CONFIG)
    model = nnx.eval_shape(
        lambda: language_model.LanguageModel(**config["model"], rngs=nnx.Rngs(0))
    )
    passages = np.zeros((config["batch"], config["model"]["length"] + 1), np.int32)
    loss = jax.jit(lambda model: language_model.loss_fn(mpjax.wrap(model, "fp8/f32"), passages))
    work = matmul_work(loss.trace(model))
    head = passages[:, 1:].size * config["model"]["width"] * language_model.VOCABULARY
    assert work["bf16"] > head
    assert work["f8E4M3FN"] > 0.9 * (work.total() - head)  # The rest is attention's own matmuls.


@pytest.mark.slow
def test_the_language_model_beats_a_table_of_letter_pairs():
    config = mpjax.config.load(language_model.CONFIG)
    training, validation = language_model.load(config["model"]["length"])
    pairs = np.full((language_model.VOCABULARY,) * 2, 0.01)
    np.add.at(pairs, (training[:, :-1], training[:, 1:]), 1)
    log_likelihoods = np.log(pairs / pairs.sum(axis=1, keepdims=True))
    table_loss = -log_likelihoods[validation[:, :-1], validation[:, 1:]].mean()
    assert language_model.train(config["precision"], config=config).loss < 0.85 * table_loss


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


@pytest.mark.slow
def test_the_demo_learns_alike_under_each_string_and_the_leanest_saves(capsys):
    outcomes = demo.main([])
    f32 = outcomes["f32/f32"]
    assert f32.loss < np.log(language_model.VOCABULARY) - 1.5
    for name, outcome in outcomes.items():
        assert outcome.loss == pytest.approx(f32.loss, rel=0.01), name
    assert outcomes["f32/f16"].saved_bytes < 0.5 * f32.saved_bytes
    leanest = outcomes[re.search(r"Leanest here: (\S+)", capsys.readouterr().out)[1]]
    assert leanest.bytes_a_parameter <= 4.2
    assert leanest.peak_bytes < 0.8 * f32.peak_bytes


def test_the_demo_refuses_a_width_that_is_no_whole_number_of_heads(capsys):
    with pytest.raises(SystemExit):
        demo.main(["--width", "100"])
    assert "multiple of 64" in capsys.readouterr().err
