import subprocess
import sys

import pytest

from mpjax import Format
from mpjax._tools import explain
from mpjax._tools.cli import main


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(*argv):
        assert main(argv) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("policy", "phrases"),
    [
        (
            "f32/f16",
            [
                "computes in true f32 and stores parameters in f16",
                "f16, 2 bytes a parameter",
                "Results f32 from a wrapped model, f16 from autocast",
                "Loss scaling dynamic",
                "cpu runs f32 natively",
            ],
        ),
        ("mixed_bfloat16", ["bf16 operands, summed in f32", "With Adam 12 bytes", "not needed"]),
        ("mxfp4/bf16/f16", ["Results f16 Loss", "does not run mxfp4 natively"]),
        ("f64", ["8 bytes a parameter", "With Adam 24 bytes", "JAX_ENABLE_X64=1"]),
        ("off", ["JAX's default"]),
        ("f32/f16,state=int8", ["5.1 bytes a parameter, or 4.1 with rounding=stochastic"]),
        ("bf16/nf4", ["frozen matrices in nf4, 0.56 bytes a value", "a trained parameter"]),
    ],
)
def test_explain(run, policy, phrases):
    text = " ".join(run("explain", policy).split())
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_explain_asks_the_device(run, monkeypatch):
    monkeypatch.setattr(explain, "runs_natively", lambda precision, device: True)
    assert "runs fp8 natively" in run("explain", "fp8/f32")


def test_formats_has_one_line_for_each_format_in_80_columns(run):
    rows = [line.split() for line in run("formats").splitlines()[2:]]
    assert [row[0] for row in rows] == [str(format) for format in Format]
    assert ["f16", "16", "5", "10", "65504", "6.1e-05", "0.000977", "float16"] in rows
    assert ["i8", "8", "127", "int8"] in rows


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: COMMAND"),
        (["explain", "bf16"], "'bf16/bf16'"),
        (["convert", "a", "b"], "required: --precision"),
        (["convert", "a", "b", "--precision", "f32/fp8"], "storage is f64, f32, bf16"),
    ],
)
def test_bad_arguments_exit_with_the_cause(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_python_dash_m_passes_on_the_exit_status(tmp_path):
    missing = tmp_path / "missing.safetensors"
    argv = ["convert", missing, tmp_path / "out", "--precision=bf16"]
    done = subprocess.run([sys.executable, "-m", "mpjax", *argv], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, f"mpjax: {missing}: No such file or directory\n")
