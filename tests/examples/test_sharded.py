import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from examples import sharded


@pytest.mark.slow
def test_quick_mode_resumes_bit_for_bit_and_stays_sharded(capsys, quick_compiler):
    state, curve = sharded.main(["--quick"])
    output = capsys.readouterr().out
    assert "Resuming from step 6" in output
    assert "bit for bit" in output
    assert len(curve) == 6
    assert curve[-1] < 4  # Chance is 4.85.

    assert {leaf.dtype for leaf in jax.tree.leaves(state["model"])} == {jnp.dtype(jnp.float16)}
    matrices = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim > 1 and len(leaf) % 4 == 0]
    assert {str(leaf.dtype) for leaf in matrices} == {"float16", "int16", "float32"}
    for leaf in matrices:
        assert leaf.addressable_shards[0].data.size == leaf.size // 4


@pytest.mark.slow
def test_a_new_process_resumes_with_int8_state(tmp_path):
    def run(folder, steps):
        flags = ["--quick", "--state", "int8", "--checkpoints", tmp_path / folder, "--steps", steps]
        command = [sys.executable, "-m", "examples.sharded", *flags]
        output = subprocess.check_output(command, text=True, cwd=Path(sharded.__file__).parents[1])
        return output.splitlines()

    run("broken", "3")
    resumed, unbroken = run("broken", "8"), run("unbroken", "8")
    assert resumed == ["Resuming from step 3.", *unbroken]
    assert "checksum" in unbroken[-1]
