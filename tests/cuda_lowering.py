"""For `pytest --cuda-lowering`: the CPU runs the programs that our operations give a GPU."""

import functools

from jax.interpreters import mlir

from mpjax._ops import xla_workarounds
from mpjax._ops.attention import primitive as attention
from mpjax._ops.chunked import primitive as chunked
from mpjax._ops.matmul import lowering
from mpjax._ops.matmul.primitive import matmul_p


def lower_matmuls_for(platform):
    mlir.register_lowering(matmul_p, functools.partial(lowering.lower, platform=platform), "cpu")


def use_on_the_cpu():
    lower_matmuls_for("cuda")
    rules = {
        chunked.chunked_p: functools.partial(chunked._lower, platform="cuda"),
        xla_workarounds._round_cotangent_p: mlir.lower_fun(
            xla_workarounds._rounded_if_cotangent, False
        ),
    }
    for each in (attention.attention_p, attention._tangent_p, attention._gradient_p):
        rules[each] = functools.partial(attention._lower, each, platform="cuda")
    for primitive, rule in rules.items():
        mlir.register_lowering(primitive, rule, platform="cpu")
