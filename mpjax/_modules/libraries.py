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


def adapter_for(model: Any) -> Adapter | None:
    name = next((name for name, own in _MODELS.items() if is_instance(model, *own)), None)
    return None if name is None else importlib.import_module(f"mpjax._modules.{name}.module")


def is_model_class(value: Any) -> bool:
    return isinstance(value, type) and any(
        issubclass(value, _classes(*m)) for m in _MODELS.values()
    )


def is_equinox(value: Any) -> bool:
    return is_instance(value, *_MODELS["equinox"])


def is_haiku(value: Any) -> bool:
    """Whether `value` is a pair of `init` and `apply` from one of Haiku's transforms."""
    return is_instance(value, *_MODELS["haiku"])


def is_instance(value: Any, library: str, names: str) -> bool:
    return isinstance(value, _classes(library, names))


def is_in_use(library: str) -> bool:
    return sys.modules.get(library) is not None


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


def _classes(library: str, names: str) -> tuple[type, ...]:
    return tuple(getattr(sys.modules[library], n) for n in names.split() if is_in_use(library))
