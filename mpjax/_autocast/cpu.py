"""The form in which XLA's CPU back end gives a 16-bit product its fastest kernel."""

from typing import Any

import jax
import numpy as np

from mpjax._autocast.matmul import Product


def multiply(product: Product, lhs: jax.Array, rhs: jax.Array, *rest: Any) -> jax.Array:
    """The f32 result of `product` on 16-bit operands. The native bf16 kernel writes no other."""
    return product.bind_stock(lhs, rhs, *rest, preferred_element_type=np.dtype(np.float32))
