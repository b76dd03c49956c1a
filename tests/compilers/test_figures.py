import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks import at_scale, compilers

ROOT = Path(__file__).parents[2]
ALLOWED_GROWTH = 1.03
# For each study of the large decoder, its row in the README's table.
README_ROWS = {
    "bf16": "mpjax `bf16/f32,H`",
    "fp8": "mpjax `fp8/f32,H`",
    "leanest": "mpjax's leanest fp8 string, no remat",
}
MATRIX = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)


def promised(study):
    """The README's estimated time in ms, and its temporary and peak memory in MiB."""
    row = rf"^\| {re.escape(README_ROWS[study])} \| (\d+) \| (\d+) \| (\d+) \|$"
    figures = re.search(row, (ROOT / "README.md").read_text(encoding="utf-8"), re.M).groups()
    return dict(zip(("time", "temporary", "peak"), map(int, figures), strict=True))


@pytest.mark.parametrize("study", README_ROWS)
def test_the_manual_has_the_readmes_figures(study):
    cells = "| {time} | {temporary} | {peak} |".format(**promised(study))
    assert cells in (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("study", README_ROWS)
def test_the_large_decoder_costs_what_the_readme_says(study):
    cost = at_scale.measure(at_scale.STUDIES[study].ours)
    found = {
        "time": 1e3 * cost.time,
        "temporary": cost.temporary / 2**20,
        "peak": cost.peak / 2**20,
    }
    for name, figure in promised(study).items():
        assert found[name] < ALLOWED_GROWTH * figure, f"{found} against {promised(study)}"


def test_h100_traffic_is_a_matmuls_operands_and_result(h100):
    figures = compilers.figures("h100", h100(jnp.matmul, MATRIX, MATRIX))
    assert figures.cost == 3 * 2 * MATRIX.size
    assert figures.matmuls == {"bf16": 1}


def test_v5e_cycles_grow_with_the_work(v5e):
    tall = jax.ShapeDtypeStruct((8 * 1024, 1024), jnp.bfloat16)
    one, eight = (compilers.figures("v5e", v5e(jnp.matmul, x, MATRIX)) for x in (MATRIX, tall))
    assert eight.cost / one.cost == pytest.approx(8, rel=0.5)
    assert one.matmuls == {"bf16": 1}
