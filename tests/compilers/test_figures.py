import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks import at_scale, budgets, compilers

ROOT = Path(__file__).parents[2]
ALLOWED_GROWTH = 1.03
MATRIX = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
README, MANUAL = ((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/benchmarks.md"))
# Each policy with its estimated time in ms, and its peak in MiB.
HEADLINES = re.findall(r"^\| mpjax `(\S+)` \| (\d+) \| (\d+) \|$", README, re.M)
# The temporary memory stands between the two.
UNBUDGETED = re.findall(r"^\| `(\S+)` \| (\d+) \| (\d+) \| (\d+) \|$", MANUAL, re.M)
PROMISED = {
    **{policy: {"time": time, "peak": peak} for policy, time, peak in HEADLINES},
    **{p: dict(zip(("time", "temporary", "peak"), row, strict=True)) for p, *row in UNBUDGETED},
}


def test_the_manual_has_the_readmes_figures():
    assert (len(HEADLINES), len(UNBUDGETED)) == (3, 2)
    for policy, time, peak in HEADLINES:
        unbudgeted, budget = policy.split(",budget=")
        row = re.search(rf"^\| `{re.escape(unbudgeted)}` \| (\d+, .*) \|$", MANUAL, re.M)[1]
        assert row.split(" | ")[budgets.BUDGETS.index(float(budget))] == f"{time}, {peak}"


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("policy", PROMISED)
def test_the_large_decoder_costs_what_the_manual_says(policy):
    cost = at_scale.measure(at_scale.Step(policy.replace("H", at_scale.LEAN)))
    found = {
        "time": 1e3 * cost.time,
        "temporary": cost.temporary / 2**20,
        "peak": cost.peak / 2**20,
    }
    for name, figure in PROMISED[policy].items():
        assert found[name] < ALLOWED_GROWTH * int(figure), f"{found} against {PROMISED[policy]}"


def test_h100_traffic_is_a_matmuls_operands_and_result(h100):
    figures = compilers.figures("h100", h100(jnp.matmul, MATRIX, MATRIX))
    assert figures.cost == 3 * 2 * MATRIX.size
    assert figures.matmuls == {"bf16": 1}


def test_v5e_cycles_grow_with_the_work(v5e):
    tall = jax.ShapeDtypeStruct((8 * 1024, 1024), jnp.bfloat16)
    one, eight = (compilers.figures("v5e", v5e(jnp.matmul, x, MATRIX)) for x in (MATRIX, tall))
    assert eight.cost / one.cost == pytest.approx(8, rel=0.5)
    assert one.matmuls == {"bf16": 1}
