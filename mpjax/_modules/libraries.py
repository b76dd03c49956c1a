"""The libraries whose models `wrap` takes. An optional one that is not imported has made none."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from mpjax._modules.placement import Placement
from mpjax._modules.rules import Plan
from mpjax._policy.frozen_trees import is_part


class Split(NamedTuple):
    """A model and its arguments as one pytree.

    Attributes:
        join: Makes the model and its arguments of a tree like it.
        owner: For the key path of a parameter, the path of its module. For any other leaf, None.
    """

    tree: Any
    join: Callable[[Any], tuple[Any, tuple[Any, ...]]]
    owner: Callable[[Sequence[Any]], str | None]


class Adapter(Protocol):
    """What `module.py` in a library's folder provides.

    Attributes:
        FAMILY: The base class of the library's modules, whose subclasses a rule may name.
    """

    FAMILY: type

    def wrap(self, model: Any, plan: Plan, /) -> Any:
        """A copy of `model` that stores its parameters and runs each call as `plan` says."""

    def unwrap(self, model: Any, /) -> Any:
        """A copy of `model` that holds nothing of mpjax's."""

    def placement_of(self, model: Any, /) -> Placement | None:
        """Where `model` stands in a wrapped one, if it does."""

    def split(self, model: Any, args: tuple[Any, ...], /) -> Split:
        """Finds the parameters of a call `loss_fn(model, *args)`, for `inspect` and `tune`."""


# For each folder, the Python module with the classes of the library's models, and their names.
_MODELS = {
    "linen": ("flax.linen", "Module"),
    "nnx": ("flax.nnx", "Module"),
    "equinox": ("equinox", "Module"),
    "haiku": (
        "haiku",
        "Transformed TransformedWithState MultiTransformed MultiTransformedWithState",
    ),
}


def library_of(cls: type) -> str | None:
    """The folder of the library whose models are of the class `cls`, if there is one."""
    return next((name for name, own in _MODELS.items() if issubclass(cls, classes_in(*own))), None)


def adapter_for(model: Any) -> Adapter | None:
    library = library_of(model.__class__)
    return None if library is None else adapter_named(library)


def adapter_named(library: str) -> Any:
    return importlib.import_module(f"mpjax._modules.{library}.module")


def is_equinox(value: Any) -> bool:
    return library_of(value.__class__) == "equinox"


def classes_in(module: str, names: str) -> tuple[type, ...]:
    """The classes of these names in a Python module, or none if it is not imported."""
    found = sys.modules.get(module)
    return tuple(getattr(found, name) for name in names.split() if found)


def split_first(model: Any, args: tuple[Any, ...], owner: Callable[[Any], str | None]) -> Split:
    """For a model whose parameters are its first argument, within which `owner` takes its keys."""
    return Split(args, lambda args: (model, args), lambda k: None if k[0].idx else owner(k[1:]))


def owner_of(keys: Sequence[Any]) -> str:
    """The path of the module that holds a parameter, in nested dictionaries."""
    names = (key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
    return "/".join([str(name) for name in names if not is_part(name)][:-1])


def check_first_argument(args: tuple[Any, ...], library: str, name: str) -> None:
    if not args or not isinstance(args[0], Mapping):
        raise TypeError(
            f"For a {library} model, the argument after it must be its {name}, as `init` returns "
            f"them, and the loss function is loss_fn(model, {name}, ...). Got "
            f"{type(args[0]).__name__ if args else 'nothing'}."
        )
