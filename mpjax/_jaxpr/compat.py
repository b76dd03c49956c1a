"""What differs between the JAX releases that mpjax supports."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

# Whether the CPU back end computes a bf16 dot with a bf16 result in f32, and leaves it unrounded.
CPU_WIDENS_NARROW_RESULTS = jax.__version_info__ < (0, 11)
# Whether its bf16 kernel takes a left operand whose contracting axis is first.
CPU_TAKES_TRANSPOSED_BF16 = jax.__version_info__ >= (0, 12)
# Whether XLA's Triton matmuls let a Hopper card sum fp8 in fewer bits than f32, at any precision.
TRITON_SUMS_FP8_NARROW = jax.__version_info__ < (0, 12)


def scan_layout(params: Mapping[str, Any], operands: Sequence[Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].update(list(operands)).unpack()
    return len(list(consts)), len(list(carry))


def split_consts(body: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants. Before JAX 0.12, only a `ClosedJaxpr` has any."""
    return (body.jaxpr, body.consts) if isinstance(body, core.ClosedJaxpr) else (body, ())


def same_kind(closed: core.ClosedJaxpr, original: Any) -> Any:
    """`closed` in the form, open or closed, in which a primitive held `original`."""
    return closed if isinstance(original, core.ClosedJaxpr) else closed.jaxpr


def warn_of_previews() -> None:
    """These options make JAX trace a checkpoint or a custom derivative as one opaque call."""
    for option in ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"):
        if getattr(jax.config, option, False):
            warnings.warn(
                f"With {option} on, mpjax cannot see into the calls that it affects, and their "
                f"matmuls stay in f32. Turn it off: jax.config.update('{option}', False).",
                stacklevel=2,
            )
