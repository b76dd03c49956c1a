"""What our primitives share: a kernel is chosen at lowering, when the platform is known."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir


def lower_by_platform(primitive: core.Primitive, lower: Callable[..., Any]) -> None:
    """Registers `lower`, which is also given `platform=`. An eager call is compiled with it."""

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: Any, *operands: Any) -> Any:
        return primitive.bind(*operands, **dict(params))

    def impl(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *operands)

    primitive.def_impl(impl)
    for platform in ("cpu", "cuda", "rocm", "tpu", None):
        mlir.register_lowering(primitive, functools.partial(lower, platform=platform), platform)
