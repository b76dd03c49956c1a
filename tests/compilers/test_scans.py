"""What the H100's compiler makes of scanned layers, in a quantized format or 16-bit storage."""

import re

import pytest

from benchmarks import at_scale, hlo
from benchmarks.models import MLP, ScannedDecoder, Workload

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning"),
    pytest.mark.usefixtures("h100"),
]

DEPTH, WIDTH = 3, 256
DECODER = Workload(ScannedDecoder(WIDTH, 2, DEPTH, 128), (4, 128))


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_no_stack_of_weights_is_transposed(kind):
    text = at_scale.compile_step(DECODER, f"{kind}/f32", cards=1).as_text()
    assert f"f32[{DEPTH},{WIDTH},{WIDTH}]" in text
    assert not re.search(rf"f32\[\d{{3}},{DEPTH},\d{{3}}\]", text)


def test_fp8_gathers_each_weight_once_in_each_pass():
    text = at_scale.compile_step(DECODER, "fp8/f32", cards=4).as_text()
    weights = DEPTH * (4 + 3 * 3) * WIDTH**2
    assert 2 * weights <= hlo.collectives(text)["gathers"] < 2.4 * weights


def test_widened_weights_are_not_held_until_the_update():
    workload = Workload(MLP(1024, 16, 1024), (8, 1024), clips=True)
    wide, narrow = (
        at_scale.compile_step(workload, policy, cards=1).memory_analysis().temp_size_in_bytes
        for policy in ("f32/f32", "f32/f16")
    )
    assert narrow < 1.25 * wide
