"""How a narrow product reaches each platform's fastest kernel.

The choice is made at lowering, because the default back end says nothing of the device that a
program is being compiled for.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from mpjax._autocast.matmul import Product, matmul_p
from mpjax._formats.precision import Precision


def _compute(lhs: Any, rhs: Any, *rest: Any, product: Product, platform: str | None) -> jax.Array:
    if product.precision is Precision.TF32:
        high = (lax.Precision.HIGH, lax.Precision.HIGH)
        return product.bind_stock(lhs, rhs, *rest, precision=high)
    lhs, rhs = lhs.astype(product.operand_dtype), rhs.astype(product.operand_dtype)
    result = product.bind_stock(lhs, rhs, *rest, preferred_element_type=_result(product, platform))
    return result.astype(product.out_dtype)


def _result(product: Product, platform: str | None) -> Any:
    """The dtype to ask the kernel for. Every one of them accumulates in f32."""
    if platform == "cpu":
        return jnp.dtype(jnp.float32)  # The native bf16 kernel has no other.
    if platform != "tpu" and product.stock is lax.conv_general_dilated_p:
        return product.operand_dtype  # For any other, XLA widens cuDNN's operands.
    return product.out_dtype if product.out_dtype.itemsize <= 4 else jnp.dtype(jnp.float32)


def register() -> None:
    for platform in ("cpu", "cuda", "rocm", "tpu", None):
        rule = mlir.lower_fun(
            functools.partial(_compute, platform=platform), multiple_results=False
        )
        mlir.register_lowering(matmul_p, rule, platform=platform)
