"""What the forward pass leaves for the derivatives, and how they read it.

They take the queries, keys, values and extras, and then the result and the statistics. Under f16
the first three and the result are codes, and their four scales follow.

Codes are held in arrays of type bf16, as in `copies.py`. A second derivative passes through them
in that type, which has f32's range.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._ops.attention.coded import Coded
from mpjax._ops.attention.spec import AttentionSpec
from mpjax._ops.copies import released
from mpjax._ops.identities import with_gradient_of
from mpjax._ops.xla_workarounds import materialize


def count(spec: AttentionSpec) -> int:
    """How many arrays follow the extras."""
    return 6 if spec.is_scaled else 2


def held(*coded: Coded) -> list[jax.Array]:
    """The forward pass's further results, from the queries, keys, values and result under f16."""
    codes = (lax.bitcast_convert_type(materialize(x.codes), jnp.bfloat16) for x in coded)
    return [*codes, *(x.scale for x in coded)]


def types(*avals: Any) -> list[Any]:
    """Those of what `held` gives for arrays of these types."""
    scales = (
        x.update(shape=(*x.shape[:-1], 1), sharding=x.sharding.update(spec=jax.P())) for x in avals
    )
    return [*(x.update(dtype=np.dtype(jnp.bfloat16)) for x in avals), *scales]


def for_derivatives(
    spec: AttentionSpec, arrays: Sequence[jax.Array], results: Sequence[jax.Array]
) -> list[jax.Array]:
    """The derivatives' first operands, from the forward pass's operands and results."""
    result, statistics, *codes = results
    if not spec.is_scaled:
        return [*arrays, result.astype(spec.dtype), statistics]
    operands = (with_gradient_of(codes[i], arrays[i], is_opaque=True) for i in range(3))
    return [*operands, *arrays[3:], codes[3], statistics, *codes[4:]]


def read(
    spec: AttentionSpec, operands: Sequence[jax.Array], *, is_decoded: bool
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The arrays, and the result and the statistics, from what `for_derivatives` gave."""
    arrays, (result, statistics, *scales) = operands[: -count(spec)], operands[-count(spec) :]
    if not spec.is_scaled:
        return arrays, (result, statistics)

    def of_codes(held: jax.Array, scale: jax.Array) -> Any:
        if is_decoded:
            return released(held, scale, np.float32)
        return Coded(lax.bitcast_convert_type(held, np.float16), scale)

    *own, result = map(of_codes, (*arrays[:3], result), scales)
    return (*own, *arrays[3:]), (result, statistics)
