"""One call of a wrapped NNX module."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from mpjax._autocast.transform import run_under
from mpjax._modules import values
from mpjax._modules.nnx_changes import Snapshot, apply_changes
from mpjax._modules.nnx_paths import is_node
from mpjax._policy.policy import PrecisionPolicy


def call_under_policy(
    module: nnx.Module,
    policy: PrecisionPolicy,
    enter: Callable[[nnx.Module, list[Any]], None],
    leave: Callable[[list[Any]], None],
    method: Callable[[nnx.Module, Any], Any],
    arguments: Any,
) -> Any:
    """Runs `method` on copies of `module` and of the NNX objects in `arguments`.

    Args:
        module: The wrapped module.
        policy: Its model's policy.
        enter: Prepares the copy of the module, given it and all the objects inside it.
        leave: Is given the NNX objects that the call created.
        method: A function of the module and `arguments`.
        arguments: Any pytree.
    """
    indices: Any = nnx.graphlib.RefMap()
    module_graph, module_state = nnx.flatten(module, ref_index=indices, graph=True)
    inside_module = range(len(indices))
    arguments_graph, arguments_state = nnx.flatten(arguments, ref_index=indices, graph=True)
    leaves = [*module_state.leaves, *arguments_state.leaves]
    boundary = len(module_state)

    parameters, state, inputs = {}, {}, {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, nnx.Param):
            parameters[position] = leaf.get_raw_value()
        elif isinstance(leaf, nnx.Variable):
            state[position] = leaf.get_raw_value()
        elif position >= boundary:  # A module's plain arrays stay constants, as NumPy needs.
            inputs[position] = leaf

    def on_wide_inputs(parameters: Any, wide_state: Any, inputs: Any) -> Any:
        traced = parameters | values.as_authored(wide_state, state) | inputs
        copied = [traced.get(position, leaf) for position, leaf in enumerate(leaves)]
        copies: Any = {}
        copy = nnx.unflatten(module_graph, copied[:boundary], index_ref=copies)
        copied_arguments = nnx.unflatten(arguments_graph, copied[boundary:], index_ref=copies)
        enter(copy, [copies[index] for index in inside_module])
        snapshot = Snapshot(copies)
        result = method(copy, copied_arguments)
        # Known objects go out as references, and so come back as the caller's own.
        known: Any = nnx.graphlib.RefMap((node, index) for index, node in copies.items())
        outcome = (result, snapshot.changes())
        graph, outputs = nnx.flatten(outcome, with_paths=False, ref_index=known, graph=True)
        return (lambda: graph), outputs  # A graph is a pytree with static data, so it is boxed.

    get_graph, outputs = run_under(policy, on_wide_inputs, parameters, state, inputs)
    objects: Any = {index: node for node, index in indices.items()}
    result, changes = nnx.unflatten(get_graph(), outputs, index_ref=objects)
    apply_changes(changes, objects)
    leave([node for index, node in objects.items() if index >= len(indices)])
    return jax.tree.map(lambda x: values.finish_result(x, policy), result, is_leaf=is_node)
