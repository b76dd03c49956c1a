"""The runs behind fixtures/. `python -m tests.optimizer.stored` writes those that are missing.

A fixture is never rewritten: it stands for the checkpoints that users already have.
"""

from pathlib import Path

import numpy as np
import optax
from flax import serialization

import mpjax
from mpjax._optimizer.state import FORMAT_VERSION
from tests.optimizer.helpers import init, stepper

FIXTURES = Path(__file__).parent / "fixtures"
STEPS, OVERFLOW_AT, RATE = 6, 2, 1e-3
KINDS = {
    "f32_unscaled": ("bf16/f32", {}),
    "f32_static": ("f16/f32", {"loss_scale": 128}),
    "f16_compensated": ("f16/f16", {}),
    "bf16_compensated": ("bf16/bf16", {}),
    "f16_int8": ("f16/f16", {"state": "int8"}),
    "bf16_int8_stochastic": ("bf16/bf16", {"state": "int8", "rounding": "stochastic"}),
    "bf16_bf16": ("bf16/bf16", {"state": "bf16"}),
    "f16_frozen": ("f16/f16", {"trainable": {"kernel": False, "bias": True}}),
}


def start(dtype):
    """Values that every format holds exactly, with zeros among them."""
    kernel = (np.arange(2048).reshape(64, 32) % 37 - 18) / 64
    return {"kernel": kernel.astype(dtype), "bias": np.array([0, 1, -2], dtype)}


def gradient(step):
    return {
        name: np.sin(np.arange(leaf.size) + step / 3).reshape(leaf.shape).astype(np.float32)
        for name, leaf in start(np.float32).items()
    }


def template(kind):
    policy, options = KINDS[kind]
    tx = mpjax.optimizer(optax.adam(RATE), policy, **options)
    params = start(mpjax.get_policy(policy).param_dtype)
    return tx, {"params": params, "opt_state": init(tx, params)}


def path_of(kind, version=FORMAT_VERSION):
    return FIXTURES / f"v{version}_{kind}.msgpack"


def write(kind):
    tx, fresh = template(kind)
    step, params, state = stepper(tx), fresh["params"], fresh["opt_state"]
    for index in range(STEPS):
        if index == OVERFLOW_AT and state.scaling.skipped is not None:
            overflow = {**gradient(index), "bias": np.full(3, np.inf, np.float32)}
            params, state = step(params, state, overflow)
        params, state = step(params, state, gradient(index))
    path_of(kind).write_bytes(serialization.to_bytes({"params": params, "opt_state": state}))


if __name__ == "__main__":
    for kind in KINDS:
        if not path_of(kind).exists():
            write(kind)
