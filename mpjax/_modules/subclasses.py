"""Same-named subclasses whose methods are routed through one function.

Keeping the name keeps linen's automatic names, and so the variables' paths. Being a subclass keeps
`isinstance`, fields and class attributes.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

Route = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def routed_methods(cls: type, route: Route, skipped: Collection[str]) -> dict[str, Any]:
    """Overrides of the methods of `cls`, which call `route(self, method, args, kwargs)`."""
    attributes = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
    return {
        name: _routed(cls, name, value, route)
        for name, value in attributes.items()
        if name == "__call__" or not (name in skipped or name.startswith("__"))
        if _is_method(value)
    }


def _is_method(value: Any) -> bool:
    if isinstance(value, (functools.partialmethod, functools.singledispatchmethod)):
        return True
    binds = hasattr(type(value), "__get__") and not isinstance(value, staticmethod)
    return binds and callable(value)


def _routed(cls: type, name: str, template: Any, route: Route) -> Callable[..., Any]:
    def original(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up at each call, since Flax's tools and users' tests replace methods.
        return inspect.getattr_static(cls, name).__get__(module, type(module))(*args, **kwargs)

    @functools.wraps(template, updated=("__dict__",) if inspect.isfunction(template) else ())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return route(self, original, args, kwargs)

    method.__name__ = name
    method.nowrap = True  # type: ignore[attr-defined]  # linen does its part in `original`
    return method


def same_named_subclass(
    cls: type,
    members: dict[str, Any],
    recipe: tuple[Callable[..., type], tuple[Any, ...]],
    **class_options: Any,
) -> type:
    """Subclasses `cls`. No import finds the result, so pickle stores `recipe`, a call to it."""
    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__reduce_ex__": _reduce_instance,
        "_mpjax_recipe": recipe,
        **members,
    }
    return _picklable_metaclass(type(cls))(cls.__name__, (cls,), namespace, **class_options)


def original_class(cls: type) -> type:
    """The class that `same_named_subclass` made `cls` from, or else `cls`."""
    return cls.__base__ if "_mpjax_recipe" in vars(cls) else cls  # type: ignore[return-value]


@functools.cache
def _picklable_metaclass(base: type) -> type:
    metaclass = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


def _reduce_class(cls: Any) -> Any:
    return vars(cls).get("_mpjax_recipe", cls.__qualname__)


def _reduce_instance(self: Any, protocol: int) -> Any:
    """Names the recipe outright, since cloudpickle would copy the class in place of calling it."""
    recipe = vars(type(self)).get("_mpjax_recipe")
    if recipe is None:
        return object.__reduce_ex__(self, protocol)
    return _blank_instance, recipe, self.__getstate__()


_reduce_instance.nowrap = True  # type: ignore[attr-defined]


def _blank_instance(make_class: Callable[..., type], arguments: tuple[Any, ...]) -> Any:
    return object.__new__(make_class(*arguments))
