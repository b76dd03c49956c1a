"""A policy in plain words, with the bytes that it takes for each value of a large matrix."""

from mpjax._formats.matrix_codes import FROZEN
from mpjax._formats.precision import ROWS, Precision
from mpjax._formats.tiles import BLOCK
from mpjax._policy.parts import Parts

_INT8_MOMENT = 1 + 1 / 32  # A code, and a share of its tile's exponent.
_OPTIONS = {
    "budget": "Of what could be computed again for the backward pass, a share of {} is saved.",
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
    words = {"wide": "the compute dtype"}
    options = (_OPTIONS[name].format(words.get(value, value)) for name, value in parts.options)
    return " ".join([text, *options, training])


def stored_bytes(store: Precision) -> float:
    """int8's scale for each output is too little to count."""
    return 0.5 + 4 / BLOCK if store is Precision.NF4 else store.jax_dtype.itemsize


def adam_bytes(parts: Parts) -> float:
    """A trained weight, its compensation and Adam's two moments."""
    options, weight = dict(parts.options), parts.unfrozen.jax_dtype.itemsize
    wide = 8 if Precision.FP64 in (parts.compute, parts.store) else 4
    moment = {"bf16": 2, "int8": _INT8_MOMENT}.get(options.get("state", ""), wide)
    is_compensated = weight == 2 and "rounding" not in options
    compensation = (1 if options.get("state") == "int8" else 2) if is_compensated else 0
    return weight + compensation + 2 * moment


def describe_training(parts: Parts) -> str:
    """Such as "12 bytes a parameter, or 4.1 with state=int8,rounding=stochastic"."""
    is_16_bit = parts.unfrozen.jax_dtype.itemsize == 2
    lean = parts.with_options(state="int8", rounding="stochastic" if is_16_bit else None)
    noun = "trained parameter" if parts.store in FROZEN else "parameter"
    text = f"{round(adam_bytes(parts), 1):g} bytes a {noun}"
    if adam_bytes(lean) >= adam_bytes(parts):
        return text
    added = ",".join("=".join(item) for item in lean.options[::-1] if item not in parts.options)
    return f"{text}, or {round(adam_bytes(lean), 1):g} with {added}"
