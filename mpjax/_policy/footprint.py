"""The bytes that a policy takes for each value of a large matrix. Tests count them again."""

from mpjax._formats.matrix_codes import FROZEN
from mpjax._formats.precision import Precision
from mpjax._formats.tiles import BLOCK
from mpjax._policy.options import OF_THE_OPTIMIZER
from mpjax._policy.parts import Parts

_INT8_MOMENT = 1 + 1 / 32  # A code, and a share of its tile's exponent.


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


def leanest(parts: Parts) -> Parts:
    """The same policy, with the options under which it trains in the least memory."""
    options = {name: value for name, value in parts.options if name not in OF_THE_OPTIMIZER}
    options["state"] = "int8"
    if parts.unfrozen.jax_dtype.itemsize == 2:
        options["rounding"] = "stochastic"
    return parts._replace(options=tuple(sorted(options.items())))


def describe_training(parts: Parts) -> str:
    """Such as "12 bytes a parameter, or 4.1 with state=int8,rounding=stochastic"."""
    lean, noun = leanest(parts), "trained parameter" if parts.store in FROZEN else "parameter"
    text = f"{round(adam_bytes(parts), 1):g} bytes a {noun}"
    if adam_bytes(lean) >= adam_bytes(parts):
        return text
    added = ",".join("=".join(item) for item in lean.options[::-1] if item not in parts.options)
    return f"{text}, or {round(adam_bytes(lean), 1):g} with {added}"
