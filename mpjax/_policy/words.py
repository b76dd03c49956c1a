"""A policy in plain words."""

from mpjax._formats.matrix_codes import FROZEN
from mpjax._formats.precision import ROWS, Precision
from mpjax._policy.footprint import describe_training, stored_bytes
from mpjax._policy.parts import Parts

_OPTIONS = {
    "fuse": "Nothing is fused.",
    "grads": "Large gradients are held in {}.",
    "rounding": "16-bit weights take their updates with {} rounding.",
    "saved": "Large activations are saved in {}.",
    "state": "The optimizer's large moments are stored in {}.",
    "stream": "What passes from layer to layer is held in {}.",
}


def describe(parts: Parts) -> str:
    """Says what is computed, stored and returned in what, and at what cost."""
    training = f"With Adam it trains in {describe_training(parts)}."
    if parts.is_off:
        text = f"{parts}: computes and stores parameters in f32, at JAX's own matmul precision."
        return f"{text} {training}"
    compute = ROWS[parts.compute].words
    if parts.compute.is_scaled:
        compute += " (weight matmuls; the other matmuls in bf16)"
    if parts.compute is Precision.FP16:
        compute += " (under scales, with f32's range)"
    text = f"{parts}: computes in {compute} and stores parameters in {parts.store}."
    if parts.store in FROZEN:
        text += (
            f" Matrices are frozen, in {stored_bytes(parts.store):.2f} bytes a value. Vectors and "
            "small matrices are stored in bf16."
        )
    if parts.output is not None:
        text += f" Results are {parts.output}."
    if Precision.FP16 in parts.precisions:
        text += (
            " mpjax.optimizer turns on loss scaling, for gradients that pass through f16 arrays."
        )
    options = (_OPTIONS[name].format(value) for name, value in parts.options)
    return " ".join([text, *options, training])
