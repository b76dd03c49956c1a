"""How a narrow product reaches each platform's fastest kernel.

The choice is made at lowering, because the default back end says nothing of the device that a
program is being compiled for.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from mpjax._autocast import cpu
from mpjax._autocast.matmul import Product, matmul_p
from mpjax._autocast.scaled import scaled_dot, warn_if_emulated
from mpjax._formats import Format, Precision, devices


def register() -> None:
    for platform in ("cpu", "cuda", "rocm", "tpu", None):
        mlir.register_lowering(
            matmul_p, functools.partial(_lower, platform=platform), platform=platform
        )


def _lower(context: Any, *operands: Any, product: Product, platform: str | None) -> Any:
    compute = functools.partial(_sixteen_bit, product, platform)
    if product.precision is Precision.TF32:
        compute = functools.partial(_tf32, product, platform)
    elif product.precision.is_scaled:
        warn_if_emulated(product.precision, platform)
        compute = functools.partial(_scaled, product, platform)
        sharding = context.avals_out[0].sharding
        if axes := sharding.mesh.explicit_axes:  # Its reshapes have no sharding rules.
            compute = jax.sharding.auto_axes(compute, axes=axes, out_sharding=sharding)
    elif platform == "cpu":
        # An exported program may run on another CPU, and gains more there than it loses here.
        is_export = context.module_context.lowering_parameters.for_export
        has_bf16 = is_export or devices.runs_natively(Precision.BF16, devices.first_device("cpu"))
        compute = functools.partial(cpu.multiply, product, has_bf16)
    return mlir.lower_fun(compute, multiple_results=False)(context, *operands)


def _sixteen_bit(product: Product, platform: str | None, lhs: Any, rhs: Any, *rest: Any) -> Any:
    lhs, rhs = lhs.astype(product.operand_dtype), rhs.astype(product.operand_dtype)
    # Every kernel accumulates in f32, whatever it is asked to write.
    written = product.out_dtype if product.out_dtype.itemsize <= 4 else np.dtype(np.float32)
    if platform != "tpu" and product.stock is lax.conv_general_dilated_p:
        written = product.operand_dtype  # For any other, XLA widens cuDNN's operands.
    result = product.bind_stock(lhs, rhs, *rest, preferred_element_type=written)
    return result.astype(product.out_dtype)


def _tf32(product: Product, platform: str | None, lhs: Any, rhs: Any, *rest: Any) -> Any:
    lhs, rhs = lhs.astype(np.float32), rhs.astype(np.float32)
    precision = lax.Precision.HIGH  # tf32 on a GPU that has it, three bf16 passes on a TPU.
    if platform in ("cpu", None):
        lhs, rhs, precision = Format.TF32.round(lhs), Format.TF32.round(rhs), lax.Precision.HIGHEST
    result = product.bind_stock(lhs, rhs, *rest, precision=(precision, precision))
    return result.astype(product.out_dtype)


def _scaled(product: Product, platform: str | None, lhs: Any, rhs: Any) -> Any:
    return scaled_dot(
        lhs,
        rhs,
        product.params["dimension_numbers"],
        precision=product.precision,
        gradient_operand=product.gradient_operand,
        out_dtype=product.out_dtype,
        platform=platform,
    )
