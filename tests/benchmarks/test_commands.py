"""The commands run and judge rightly. How fast anything is, is no test's business."""

import os
import subprocess
import sys

import jax
import pytest

from benchmarks import (
    accelerators,
    compile_time,
    convergence,
    conversion,
    digits,
    flags,
    gpu,
    steps,
    timing,
)
from benchmarks.compilers import Figures

TINY_MLP = ["--size", "tiny", "--models", "mlp", "--rounds", "2"]


def met(verdicts):
    return [verdict.startswith("met") for verdict in verdicts]


def test_calls_take_turns_and_the_warm_up_is_dropped():
    order = []
    calls = {name: lambda name=name: order.append(name) for name in "abc"}
    seconds = timing.interleave(calls, rounds=2)
    assert "".join(order) == "abc" + "bca" + "cab"
    assert [len(times) for times in seconds.values()] == [2, 2, 2]


def test_speed_targets_follow_the_release_of_jax():
    best = {"f32": 140, "hand-bf16": 120, "bf16/f32": 100, "f32/f32": 145}
    assert met(steps.targets("transformer", best, "0.10.2")) == [True, False, False, False]
    assert met(steps.targets("transformer", best, "0.12.1")) == [True, False, True, True]
    assert met(steps.targets("cnn", {"hand-bf16": 100, "bf16/f32": 106}, "0.12.1")) == [False]


def test_compile_time_has_to_grow_in_line_with_depth():
    assert met(compile_time.targets({4: 5, 40: 45}, {4: 4, 40: 40})) == [True, True]
    assert met(compile_time.targets({4: 4, 40: 80}, {4: 4, 40: 40})) == [False, False]


@pytest.mark.parametrize(
    ("ours", "status"), [((2.0, 12.0), 0), ((2.2, 12.0), 1), ((2.0, 14.0), 1)], ids=str
)
def test_slow_tracing_or_compiling_sets_the_exit_status(ours, status, monkeypatch):
    monkeypatch.setattr(compile_time, "measure", lambda *_: [(1.0, 10.0), ours])
    assert compile_time.main(["--depths", "40"]) == status


@pytest.mark.parametrize(("seconds", "status"), [((1.0, 1.0), 0), ((1.1, 1.0), 1), ((1.0, 1.1), 1)])
def test_a_miss_on_any_model_sets_the_exit_status(seconds, status, monkeypatch):
    peer = steps.Measurement(1.0, 1.0, 1, 1.0)
    runs = ({"hand-bf16": peer, "bf16/f32": peer._replace(best=best)} for best in seconds)
    monkeypatch.setattr(steps, "measure", lambda *_: next(runs))
    assert steps.main(["--models", "mlp,cnn"]) == status


@pytest.mark.parametrize(("distance", "status"), [(0.0, 0), (0.5, 1), (float("nan"), 1)])
def test_a_miss_in_a_table_sets_the_exit_status(distance, status, monkeypatch):
    losses = dict.fromkeys(digits.LEARNING_RATES, 1.0)
    monkeypatch.setattr(digits, "final_losses", lambda *_: losses)
    monkeypatch.setattr(convergence, "digits_distances", lambda *_: [distance] * len(losses))
    assert convergence.main(["--studies", "digits"]) == status


def test_every_command_exits_with_its_status():
    sources = {path.name: path.read_text() for path in (gpu.ROOT / "benchmarks").glob("*.py")}
    commands = {name: text for name, text in sources.items() if "def main(" in text}
    assert "compile_time.py" in commands
    assert not [name for name, text in commands.items() if "sys.exit(main())" not in text]


def test_compiler_figures_are_judged_against_the_peer_of_the_same_dtype():
    results = {
        "hand-bf16": Figures(50, 50, {}),
        "hand-f16": Figures(100, 100, {}),
        "f16/f32": Figures(104, 106, {}),
    }
    assert met(accelerators.targets("h100", results)) == [True, False]


def test_a_model_with_targets_of_its_own_is_judged_by_them():
    results = {"hand-bf16": Figures(100, 100, {}), accelerators.LEAN: Figures(30, 49, {})}
    assert met(accelerators.targets("h100", results, "long")) == [False, True]
    assert met(accelerators.targets("h100", results, "resnet")) == [True]


def test_an_option_stays_with_its_variant():
    variants = flags.variant_list("f32, bf16/f32,saved=int8,grads=bf16,f16/f32")
    assert variants == ["f32", "bf16/f32,grads=bf16,saved=int8", "f16/f32"]


@pytest.mark.parametrize(
    ("flag", "value", "hint"),
    [
        ("--models", "gpt", "transformer"),
        ("--variants", "bf16", "hand-bf16"),
        ("--rounds", "0", "positive"),
    ],
)
def test_a_bad_flag_says_what_to_write(flag, value, hint, capsys):
    with pytest.raises(SystemExit):
        steps.main([flag, value])
    assert hint in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.thorough
def test_steps_prints_the_machine_ratios_and_targets(capsys):
    steps.main([*TINY_MLP, "--variants", "hand-bf16,bf16/f32"])
    output = capsys.readouterr().out
    assert f"jax {jax.__version__}" in output
    assert output.count("x) ") == 8
    assert "bf16/f32 time over hand-bf16" in output


@pytest.mark.slow
def test_compile_time_prints_each_depth(capsys):
    compile_time.main(["--size", "tiny", "--model", "mlp", "--depths", "1,3"])
    assert "at depth 3 over depth 1" in capsys.readouterr().out


@pytest.mark.slow
def test_convergence_prints_and_plots(tmp_path, capsys):
    picture = tmp_path / "curves.png"
    convergence.main(["--studies", "lean", "--seeds", "1", "--steps", "20", "--plot", str(picture)])
    assert "rounding=stochastic" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_part_replaces_only_its_own_results(tmp_path):
    results = tmp_path / "results.md"
    for section in [("long", False, "old"), ("longer", True, "kept"), ("long", True, "new")]:
        gpu.record(results, "a card", *section)
    assert results.read_text() == "## longer\n\na card\n\nkept\n\n## long\n\na card\n\nnew\n\n"


def test_a_part_that_runs_out_of_time_fails(monkeypatch):
    monkeypatch.setattr(gpu, "PART_SECONDS", 0.01)
    ((sound, text),) = gpu.run_module("mpjax", "check")
    assert not sound and "ran out of time" in text


@pytest.mark.thorough
def test_importing_the_compilers_leaves_the_platform_alone():
    script = "import benchmarks.compilers, jax; print(jax.config.jax_platforms)"
    environment = {**os.environ, "JAX_PLATFORMS": "cuda"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=gpu.ROOT)
    assert output.split() == [b"cuda"]


@pytest.mark.slow
def test_the_gpu_command_records_failed_tests_and_still_times(tmp_path):
    failing, results = tmp_path / "test_failing.py", tmp_path / "results.md"
    failing.write_text("def test_it():\n    raise ValueError\n")
    options = ["--allow-cpu", "yes", "--tests", str(failing), "--output", str(results)]
    options += [*TINY_MLP, "--variants", "flax-fp8,bf16/f32"]
    assert gpu.main([*options, "--parts", "test_failing,mlp"]) == 1
    text = results.read_text()
    assert "## test_failing: FAILED" in text
    assert "## mlp\n" in text
    assert "| flax-fp8 " in text
    assert "| bf16/f32 " in text


@pytest.mark.slow
def test_the_gpu_command_refuses_a_cpu(monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "no GPU" in capsys.readouterr().err


def test_the_conversion_benchmark_runs_and_judges_each_way(capsys):
    conversion.main(["--tensors", "2", "--width", "4", "--rounds", "1"])
    assert capsys.readouterr().out.count("target at most 2x") == 2
