"""Keeping Python's containers as they behave in an untraced call.

A trace rebuilds its arguments and results as pytrees. That sorts each dict, drops what the callee
did to a list or dict, and leaves dead tracers in a result that is a plain object. A module that was
never traced by itself may rely on all three.
"""

import collections
import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx
from flax.core.scope import Variable

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_FLAX_OBJECTS = (linen.Module, Variable, nnx.Pytree, nnx.Variable)


@dataclasses.dataclass(frozen=True)
class _Shell:
    """A container and its keys in order, or a pytree's structure and None. To JAX it is a leaf."""

    container: Any
    keys: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Box:
    shell: _Shell
    items: tuple[Any, ...]


def call_keeping_containers(
    call: Callable[[Callable[..., Any], Any], Any],
    method: Callable[..., Any],
    arguments: Arguments,
    objects: tuple[type, ...] = (),
) -> Any:
    """Has `call(fn, tree)` run `method(module, *args, **kwargs)`, as `fn(module, tree)`.

    Flax's objects, and those of the classes `objects`, are whole in `tree` and in `fn`'s result.
    """
    whole = (*_FLAX_OBJECTS, *objects)

    def boxed_method(module: Any, boxed_arguments: Any) -> Any:
        copies: list[tuple[_Shell, Any]] = []
        args, kwargs = _unbox(boxed_arguments, copies)
        before = [_entries(container) for _, container in copies]
        result = method(module, *args, **kwargs)
        edits = tuple(
            edit
            for (shell, container), entries in zip(copies, before, strict=True)
            if (edit := _edit(shell.container, entries, _entries(container)))
        )
        return _box((result, edits), whole, opens_objects=True)

    result, edits = _unbox(call(boxed_method, _box(arguments, whole, opens_objects=False)), [])
    for shell, written in edits:
        old = _entries(shell.container)
        _fill(shell.container, {k: written[k] if k in written else old[k] for k in shell.keys})
    return result


def _edit(original: Any, before: dict[Any, Any], after: dict[Any, Any]) -> Any:
    written = {k: value for k, value in after.items() if k not in before or value is not before[k]}
    if written or list(after) != list(before):
        return _Shell(original, tuple(after)), written
    return None


def _box(tree: Any, whole: tuple[type, ...], *, opens_objects: bool) -> _Box:
    """The tree is kept flat, since a class of the user's may read the children that it is given."""

    def box(value: Any) -> Any:
        is_opened = opens_objects and not isinstance(value, whole) and _hides_tracers(value, set())
        if not (_is_container(value) or is_opened):
            return value
        entries = _entries(value)
        items = _box(tuple(entries.values()), whole, opens_objects=opens_objects)
        if opens_objects:  # The shell of a result outlives the trace, and must hold no tracer.
            _fill(value := copy.copy(value), {})
        return _Box(_Shell(value, tuple(entries)), (items,))

    leaves, structure = jax.tree.flatten(tree, lambda v: _is_container(v) or isinstance(v, whole))
    return _Box(_Shell(structure, None), tuple(map(box, leaves)))


def _unbox(value: Any, copies: list[tuple[_Shell, Any]]) -> Any:
    if not isinstance(value, _Box):
        return value
    shell, items = value.shell, [_unbox(item, copies) for item in value.items]
    if shell.keys is None:
        return shell.container.unflatten(items)
    container = copy.copy(shell.container)
    _fill(container, dict(zip(shell.keys, items[0], strict=True)))
    copies.append((shell, container))
    return container


def _entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, list):
        return dict(enumerate(container))
    return dict(container if isinstance(container, dict) else vars(container))


def _fill(container: Any, entries: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = entries.values()
    else:
        mapping = container if isinstance(container, dict) else vars(container)
        mapping.clear()
        mapping.update(entries)


def _is_container(value: Any) -> bool:
    return type(value) in (list, dict, collections.OrderedDict, collections.defaultdict)


def _hides_tracers(value: Any, seen: set[int]) -> bool:
    """Whether `value` is a plain object, such as a dataclass, that holds a traced array."""
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_code or isinstance(value, (jax.Array, _Shell, *_FLAX_OBJECTS)) or id(value) in seen:
        return False
    seen.add(id(value))
    attributes = list(getattr(value, "__dict__", {}).values())
    return any(
        isinstance(leaf, jax.core.Tracer) or _hides_tracers(leaf, seen)
        for leaf in jax.tree.leaves(attributes, lambda node: isinstance(node, _FLAX_OBJECTS))
    )
