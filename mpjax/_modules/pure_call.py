"""One call of a model whose parameters and state are plain values, as Equinox's and Haiku's are."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpjax._autocast.rewrites.dequantization import placeholder
from mpjax._modules import values
from mpjax._modules.containers import Arguments, call_keeping_containers
from mpjax._modules.rules import Plan
from mpjax._policy.frozen_trees import dequantize_all

Finish = Callable[[Any], Any]


def call_pure(
    plan: Plan,
    variants: Sequence[Callable[..., Any]],
    inputs: tuple[Any, Any, Arguments],
    objects: tuple[type, ...],
    leaving: Callable[[Any, Any], Any],
    settled: Callable[[Any, Finish], Any],
) -> Any:
    """Runs a model under `plan`, and hands the library's own objects in the result to its adapter.

    Args:
        plan: The model's.
        variants: Ways to run it, as `run(boundary, parameters, state, *args, **kwargs)`, on wide
            parameters of which none is frozen. The first that traces is taken.
        inputs: The parameters, the state and the arguments.
        objects: The classes of those objects.
        leaving: Given one and the traced parameters, makes it fit to leave the trace.
        settled: Given one and the treatment of any other result, makes it what the caller gets.
    """

    def mapped(on_object: Finish, on_leaf: Finish, tree: Any) -> Any:
        nodes, structure = jax.tree.flatten(tree, lambda node: isinstance(node, objects))
        new = ((on_object if isinstance(node, objects) else on_leaf)(node) for node in nodes)
        return jax.tree.unflatten(structure, new)

    def call(method: Callable[..., Any], tree: Any) -> Any:
        def on_inputs(run: Any, boundary: Any, parameters: Any, state: Any, tree: Any) -> Any:
            wide = dequantize_all(parameters, placeholder)
            result = method(functools.partial(run, boundary, wide, state), tree)
            return mapped(lambda node: leaving(node, wide), lambda leaf: leaf, result)

        def finish(tree: Any) -> Any:
            on_leaf = functools.partial(values.finish_result, policy=plan.policy, returned=returned)
            return mapped(lambda node: settled(node, finish), on_leaf, tree)

        ways = [functools.partial(on_inputs, run) for run in variants]
        returned = plan.run(ways, *inputs[:2], tree)
        return finish(returned.result)

    return call_keeping_containers(call, operator.call, inputs[2], objects)
