"""Each model's matmuls keep their precision, and its saved activations do not grow.

Nothing is compiled. After a change that is meant, record `pins.yaml` again and read its diff:

    python -m tests.architectures.test_pins [part of a model's name ...]
"""

import functools
import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import pytest
import yaml

import mpjax
from tests.zoo.catalog import CATALOG

PATH = Path(__file__).with_name("pins.yaml")
HEADER = """\
# For each model and policy: the bytes saved for the backward pass, and the floating-point
# operations of each module's matmuls in both passes, by precision.
# Written by `python -m tests.architectures.test_pins`.
"""
ALLOWED_GROWTH = 1.03
UNDER_EVERY_POLICY = (
    "architectures/MixtureOfExperts",
    "architectures/RotaryDecoder",
    "architectures/UNet",
    "benchmarks/decoder",
    "benchmarks/experts",
    "benchmarks/long",
    "benchmarks/mlp",
    "benchmarks/resnet",
    "examples/smollm",
    "mixers/CausalLinearAttention",
    "mixers/Mamba2",
)
CASES = [
    (name, policy)
    for name in CATALOG
    for policy in ("bf16/f32", "f16/f32", "fp8/f32")
    if policy == "bf16/f32" or name in UNDER_EVERY_POLICY
]

# The pins are recorded on the newest JAX. These models save more on the oldest.
SAVED_BY_OLDER_JAX = {"libraries/equinox": 103_424} if jax.__version_info__ < (0, 12) else {}

pytestmark = pytest.mark.cpu


def inspect(name, policy):
    # A report would trace the model again for each option that might save memory.
    with mock.patch("mpjax._tools.inspection.memory._LEANER", ()), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return mpjax.inspect(*CATALOG[name](policy))


def modules(report):
    return {path or "(model)": module for path, module in report.modules.items()}


def figures(report):
    work = {path: dict(sorted(m.work.items())) for path, m in modules(report).items() if m.work}
    return {"saved": report.memory.saved, "work": work}


@functools.cache
def pins():
    return yaml.safe_load(PATH.read_text())


def differences(report, pinned):
    """A line for each module whose precisions have changed, and one if too much is saved."""
    found = figures(report)
    for path in found["work"] | pinned["work"]:
        was, now = pinned["work"].get(path), found["work"].get(path)
        if was != now:
            module = modules(report).get(path)
            reasons = module and {"wide": module.wide_reasons, "narrow": module.narrow_reasons}
            yield f"{path}: {was} became {now}. {reasons}"
    if found["saved"] >= ALLOWED_GROWTH * pinned["saved"]:
        by_module = report.memory.saved_by_module
        yield f"{pinned['saved']:,} saved bytes became {found['saved']:,}: {by_module}"


@pytest.mark.parametrize(("name", "policy"), CASES)
def test_precisions_and_saved_bytes_are_as_pinned(name, policy):
    pinned = pins()[name][policy]
    pinned = pinned | {"saved": SAVED_BY_OLDER_JAX.get(name, pinned["saved"])}
    if lines := list(differences(inspect(name, policy), pinned)):
        pytest.fail("\n".join(lines), pytrace=False)


def test_every_pin_has_its_model():
    assert {(name, policy) for name in pins() for policy in pins()[name]} == set(CASES)


def test_a_wide_layer_and_more_saved_bytes_are_noticed():
    loss_fn, model, *args = CATALOG["examples/digits"]("bf16/f32")
    pinned = pins()["examples/digits"]["bf16/f32"]
    ruled = mpjax.wrap(model, "bf16/f32", {"Dense_1": "f32/f32"})
    (changed,) = differences(mpjax.inspect(loss_fn, ruled, *args), pinned | {"saved": math.inf})
    assert changed.startswith("Dense_1: ")
    assert "its policy is wide" in changed

    report = mpjax.inspect(loss_fn, model, *args)
    assert not list(differences(report, pinned | {"saved": report.memory.saved / 1.02}))
    (grown,) = differences(report, pinned | {"saved": report.memory.saved / 1.04})
    assert "saved bytes became" in grown


def record(parts):
    recorded = {}
    for name, policy in CASES:
        is_chosen = not parts or any(part in name for part in parts)
        pin = figures(inspect(name, policy)) if is_chosen else pins()[name][policy]
        recorded.setdefault(name, {})[policy] = pin
    PATH.write_text(HEADER + yaml.safe_dump(recorded, default_flow_style=None, sort_keys=False))


if __name__ == "__main__":
    record(sys.argv[1:])
