"""For `pytest --cuda-lowering`: the CPU runs the programs that our operations give a GPU."""

import contextlib
import functools

from jax.interpreters import mlir

from mpjax._ops import xla_workarounds
from mpjax._ops.attention import primitive as attention
from mpjax._ops.chunked import primitive as chunked
from mpjax._ops.matmul import lowering
from mpjax._ops.matmul.primitive import matmul_p

_platforms = ["cpu"]


def _lower_matmuls():
    rule = functools.partial(lowering.lower, platform=_platforms[-1])
    mlir.register_lowering(matmul_p, rule, platform="cpu")


@contextlib.contextmanager
def gpu_matmuls():
    """The same for the matmuls alone, and for a while."""
    _platforms.append("cuda")
    _lower_matmuls()
    try:
        yield
    finally:
        _platforms.pop()
        _lower_matmuls()


def use_on_the_cpu():
    _platforms.append("cuda")
    _lower_matmuls()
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
