"""Noticing `Original.method(wrapped, x)`, which passes by a wrapped NNX module's own methods.

Python gives no hook for such a call. It shows only when the method reads an attribute. Its
submodules are wrapped by themselves, so only a method with matmuls of its own is at fault.
"""

import dis
import inspect
import re
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from flax import nnx

_MULTIPLYING = re.compile("dot|matmul|einsum|conv|attention")


def watching(cls: Any, is_watched: Callable[[Any], bool], route: Callable) -> Callable:
    """A `__getattribute__` for a subclass of `cls`, whose methods should be called by `route`."""
    read = cls.__getattribute__

    def __getattribute__(module: Any, name: str) -> Any:
        value = read(module, name)
        if isinstance(value, nnx.Param | nnx.Module) and is_watched(module):
            frame: Any = inspect.currentframe()
            _check(frame.f_back, isinstance(value, nnx.Param), is_watched, route)
        return value

    return __getattribute__


def _check(frame: Any, reads_parameter: bool, is_watched: Callable, route: Callable) -> None:
    code = frame.f_code
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    is_routed = is_watched(owner) and code.co_name in vars(type(owner))
    if not is_routed or not (reads_parameter or _multiplies(code, owner)):
        return
    if all(caller.f_code is not route.__code__ for caller, _ in traceback.walk_stack(frame)):
        warnings.warn(
            f"{code.co_qualname}(model, ...) passes by the wrapped model's own method, so its "
            f"matmuls stay in f32, outside the policy. Write model.{code.co_name}(...) instead.",
            stacklevel=3,
        )


def _multiplies(code: Any, owner: Any) -> bool:
    names = (name for name in code.co_names if not isinstance(vars(owner).get(name), nnx.Module))
    has_operator = any(step.argrepr in ("@", "@=") for step in dis.get_instructions(code))
    return has_operator or any(map(_MULTIPLYING.search, names))
