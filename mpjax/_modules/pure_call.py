"""One call of a model whose parameters and state are plain values, as Equinox's and Haiku's are."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from mpjax._autocast import BoundaryCast
from mpjax._autocast.rewrites.dequantization import placeholder
from mpjax._modules import values
from mpjax._modules.containers import Arguments, call_keeping_containers
from mpjax._modules.rules import Plan
from mpjax._policy.frozen_trees import thaw_all

Finish = Callable[[Any], Any]


class PureCall:
    """An adapter says how to run its model, and what becomes of its own objects in a result.

    Attributes:
        objects: The classes of those objects.
        variants: The ways to run it, of which the first that traces is taken.
    """

    objects: tuple[type, ...] = ()
    variants: tuple[Any, ...] = (None,)

    def traced(
        self,
        variant: Any,
        boundary: BoundaryCast | None,
        parameters: Any,
        state: Any,
        arguments: Arguments,
    ) -> Any:
        """Runs the model, on wide parameters of which none is frozen."""
        raise NotImplementedError

    def leaving(self, node: Any, parameters: Any) -> Any:
        """One of `objects`, made fit to leave the trace in which `parameters` live."""
        return node

    def settled(self, node: Any, finish: Finish) -> Any:
        """One of `objects` as the caller gets it. `finish` treats a tree as any other result."""
        raise NotImplementedError

    def run(self, plan: Plan, parameters: Any, state: Any, arguments: Arguments) -> Any:
        call = functools.partial(self._call, plan, parameters, state)
        return call_keeping_containers(call, self._method, arguments, self.objects)

    def _method(self, inputs: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
        return self.traced(*inputs, (args, kwargs))  # type: ignore[call-arg]

    def _call(self, plan: Plan, parameters: Any, state: Any, method: Callable, tree: Any) -> Any:
        def on_inputs(
            variant: Any, boundary: BoundaryCast | None, parameters: Any, state: Any, tree: Any
        ) -> Any:
            wide = thaw_all(parameters, placeholder)
            result = method((variant, boundary, wide, state), tree)
            return self._map(lambda node: self.leaving(node, wide), lambda leaf: leaf, result)

        def finish(tree: Any) -> Any:
            return self._map(
                lambda node: self.settled(node, finish),
                lambda leaf: values.finish_result(leaf, plan.policy, returned),
                tree,
            )

        variants = [functools.partial(on_inputs, variant) for variant in self.variants]
        returned = plan.run(variants, parameters, state, tree)
        return finish(returned.result)

    def _map(self, on_object: Finish, on_leaf: Finish, tree: Any) -> Any:
        return jax.tree.map(
            lambda node: (on_object if isinstance(node, self.objects) else on_leaf)(node),
            tree,
            is_leaf=lambda node: isinstance(node, self.objects),
        )
