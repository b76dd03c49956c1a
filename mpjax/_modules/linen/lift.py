"""Running a bound linen module's method on a copy that is bound to other variables.

All use of `flax.core.lift`, which Flax does not document, is in this file.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen
from flax.core import Scope, lift
from flax.core.scope import Variable
from flax.traverse_util import flatten_dict, unflatten_dict

from mpjax._modules.rules import Path
from mpjax._modules.values import has_changed

# Which outermost scope, which collection, and then the names down to one variable.
Address = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Lifted:
    """The variables and RNGs of all that is bound in a call, and a way to bind it to others.

    Attributes:
        parameters: The `params` collection of each outermost scope.
        state: Their other collections.
        rngs: Their RNG streams.
    """

    parameters: Any
    state: Any
    rngs: Any
    _scopes: list[Scope]
    _make_scopes: Callable[..., list[Scope]]
    _collect: Callable[..., Any]
    _first_counts: list[dict[Any, Any]]

    def run(
        self,
        body: Callable[[Any], Any],
        inputs: tuple[Any, ...],
        copy_module: Callable[[linen.Module, dict[str, Any], Scope], linen.Module],
    ) -> tuple[Any, dict[Address, Any]]:
        """Runs `body(call)` on `inputs`: parameters, state, RNGs and the call.

        Every run draws the random numbers that the first did.

        Returns:
            The result, and the variables that it wrote.
        """
        parameters, state, rngs, call = inputs
        scopes = self._make_scopes((parameters, state), rngs)
        inner_scopes = {id(old): new for old, new in zip(self._scopes, scopes, strict=True)}
        with self.keeping_rng_counts() as undo:
            _set_rng_counts(self._scopes, self._first_counts)
            result = body(_rebind(call, inner_scopes, copy_module))
            undo.pop_all()  # Only a run that fails leaves the streams where they were.
        (after,) = self._collect(scopes)
        before = by_address(parameters) | by_address(state)
        return result, {
            address: value
            for address, value in by_address(after).items()
            if address not in before or has_changed(value, before[address])
        }

    def after(self, written: dict[Address, Any]) -> tuple[Any, Any]:
        """The parameters and the state, once `written` is put in."""
        nested = unflatten_dict(by_address(self.parameters) | by_address(self.state) | written)
        scopes = [nested.get(index, {}) for index in range(len(self.state))]
        return (
            tuple({name: v for name, v in own.items() if name == "params"} for own in scopes),
            tuple({name: v for name, v in own.items() if name != "params"} for own in scopes),
        )

    def keeping_rng_counts(self) -> contextlib.ExitStack:
        """Around a run that is only looked at, and must not move the random streams on."""
        undo = contextlib.ExitStack()
        undo.callback(_set_rng_counts, self._scopes, _rng_counts(self._scopes))
        return undo

    def path_of(self, address: Address) -> Path:
        """The full path of a variable, its own name included."""
        return self._outermost_paths[address[0]] + address[2:]

    @functools.cached_property
    def _outermost_paths(self) -> list[Path]:
        # Copies of the outermost scopes have no parent, and come in the order of the variables.
        scopes = self._make_scopes((({},) * len(self.state),), self.rngs)
        return [scope.path for scope in dict.fromkeys(scopes) if scope.parent is None]


def lifted_call(call: Any, run: Callable[[Lifted], tuple[Any, dict[Address, Any]]]) -> Any:
    """Hands `run` the variables of all that is bound in the pytree `call`, and keeps its writes."""
    scopes = list({id(bound.scope): bound.scope for bound in _bound_in(call, set())}.values())

    def packed(make_scopes: Any, collect: Any, variables: Any, rngs: Any) -> tuple[Any, Any]:
        parameters, state = variables
        counts = _rng_counts(scopes)
        result, written = run(Lifted(parameters, state, rngs, scopes, make_scopes, collect, counts))
        nested = unflatten_dict(written)
        return result, (tuple(nested.get(index, {}) for index in range(len(state))),)

    return lift.pack(packed, ("params", True), (True,), (True,))(scopes)


def _rng_counts(scopes: list[Scope]) -> list[dict[Any, Any]]:
    return [flatten_dict(scope.rng_counters) for scope in scopes]


def _set_rng_counts(scopes: list[Scope], counts: list[dict[Any, Any]]) -> None:
    """In place, since a scope shares its counters with its parent and its copies."""
    for scope, own in zip(scopes, counts, strict=True):
        for path in flatten_dict(scope.rng_counters):
            counters: Any = scope.rng_counters
            for name in path[:-1]:
                counters = counters[name]
            counters[path[-1]] = own.get(path, 0)


def by_address(collections_by_scope: Any) -> dict[Address, Any]:
    return flatten_dict(dict(enumerate(collections_by_scope)))


def is_bound(leaf: Any) -> bool:
    return isinstance(leaf, (linen.Module, Variable)) and leaf.scope is not None


def constructor_fields(module: linen.Module) -> dict[str, Any]:
    fields = dataclasses.fields(module)
    return {f.name: getattr(module, f.name) for f in fields if f.init and f.name != "parent"}


def _bound_in(tree: Any, seen: set[int]) -> list[Any]:
    found = []
    for leaf in jax.tree.leaves(tree):
        if is_bound(leaf) and id(leaf) not in seen:
            seen.add(id(leaf))
            found.append(leaf)
            if isinstance(leaf, linen.Module):
                found += _bound_in(constructor_fields(leaf), seen)
    return found


def _rebind(tree: Any, scopes: dict[int, Scope], copy_module: Callable[..., linen.Module]) -> Any:
    copies: dict[int, Any] = {}

    def copy(leaf: Any) -> Any:
        if not is_bound(leaf):
            return leaf
        if id(leaf) not in copies:
            # Rewinding frees the names that the copy's `setup` is about to take.
            scope = scopes[id(leaf.scope)].rewound()
            if isinstance(leaf, Variable):
                copies[id(leaf)] = Variable(scope, leaf.collection, leaf.name, leaf.unbox)
            else:
                fields = {name: copy_all(value) for name, value in constructor_fields(leaf).items()}
                copies[id(leaf)] = copy_module(leaf, fields, scope)
        return copies[id(leaf)]

    def copy_all(value: Any) -> Any:
        return jax.tree.map(copy, value) if any(map(is_bound, jax.tree.leaves(value))) else value

    return copy_all(tree)
