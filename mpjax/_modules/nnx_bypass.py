"""Noticing `Original.method(wrapped, x)`, which passes by a wrapped NNX module's own methods.

Python gives no hook for such a call. It shows only when the method reads an attribute.
"""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Collection
from typing import Any

from flax import nnx


def watching(
    cls: type, methods: Collection[str], is_watched: Callable[[Any], bool], route: Callable
) -> Callable[[Any, str], Any]:
    """A `__getattribute__` that warns if one of `methods` of `cls` was not called by `route`."""
    functions = (vars(base).get(name) for base in cls.__mro__ for name in methods)
    codes = {inspect.unwrap(fn).__code__ for fn in functions if _has_code(fn)}
    read: Any = cls.__getattribute__

    def __getattribute__(module: Any, name: str) -> Any:
        value = read(module, name)
        if isinstance(value, nnx.Param | nnx.Module):
            frame = sys._getframe(1)
            if frame.f_code in codes and is_watched(module) and _is_own_method(frame, module):
                callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
                if route.__code__ not in callers:
                    _warn(frame.f_code)
        return value

    return __getattribute__


def _has_code(fn: Any) -> bool:
    return callable(fn) and inspect.isfunction(inspect.unwrap(fn))


def _is_own_method(frame: Any, module: Any) -> bool:
    code = frame.f_code
    return code.co_argcount > 0 and frame.f_locals.get(code.co_varnames[0]) is module


def _warn(code: Any) -> None:
    warnings.warn(
        f"{code.co_qualname}(model, ...) passes by the wrapped model's own method, so its "
        f"matmuls stay in f32, outside the policy. Write model.{code.co_name}(...) instead.",
        stacklevel=3,
    )
