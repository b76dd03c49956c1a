"""The derivative of a softmax, from its rounded result."""

import jax


def softmax_derivative(result: jax.Array, tangent: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The wide tangent of the result, given the operand's. The map is its own transpose."""
    weights = result.astype(tangent.dtype)
    # Rounded weights do not sum to one, and for a peaked row that error exceeds the derivative.
    # Centring a second time leaves only its square.
    for _ in range(2):
        weighted = weights * tangent
        # tangent - sum(weighted), spelt so that its transpose holds `x - sum(x)`. XLA's GPU
        # compiler makes one kernel of that shape, and two of the plain one.
        tangent = (tangent - weighted) + (weighted - weighted.sum(axes, keepdims=True))
    return weights * tangent
