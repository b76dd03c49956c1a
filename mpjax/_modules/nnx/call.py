"""One traced call on NNX objects, and one call of a wrapped NNX module.

NNX's own transforms write every object back, which would leave tracers in a model that a jitted
function merely closes over. So only what changed is written.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from mpjax._autocast import BoundaryCast, PolicyResult
from mpjax._autocast.rewrites.dequantization import placeholder
from mpjax._modules import values
from mpjax._modules.containers import Arguments
from mpjax._modules.nnx.frozen import FrozenParam, is_node, parts_of, replace_in
from mpjax._modules.rules import Plan
from mpjax._policy.frozen_trees import dequantize


class Flattened:
    """Some trees that hold NNX objects, taken apart so that a trace can work on copies.

    Attributes:
        keeps_dtypes: Whether a variable takes its new value as a model's state does.
        leaves: The variables and arrays of all the trees.
        raw: The same, with each variable's value in its place.
        ends: Where the leaves of each tree end.
        counts: How many objects there are in each tree and those before it.
        objects: All the objects, by index. `write_back` adds those that the trace created.
    """

    def __init__(self, *trees: Any, keeps_dtypes: bool = True) -> None:
        self.keeps_dtypes = keeps_dtypes
        indices: Any = nnx.graphlib.RefMap()
        self._graphs: list[Any] = []
        self.leaves: list[Any] = []
        self.ends: list[int] = []
        self.counts: list[int] = []
        for tree in trees:
            graph, state = nnx.flatten(tree, ref_index=indices, graph=True)
            self._graphs.append(graph)
            self.leaves += state.leaves
            self.ends.append(len(self.leaves))
            self.counts.append(len(indices))
        self.raw = [x.get_raw_value() if isinstance(x, nnx.Variable) else x for x in self.leaves]
        self.objects: Any = {index: node for node, index in indices.items()}

    def call(
        self,
        fn: Callable[..., Any],
        replaced: Mapping[int, Any],
        prepare: Callable[[Sequence[Any], Mapping[int, Any]], None] = lambda trees, copies: None,
    ) -> Any:
        """`fn` on copies of the trees, with some leaves `replaced`. It gives a plain pytree."""
        leaves = [replaced.get(position, leaf) for position, leaf in enumerate(self.raw)]
        copies: Any = {}
        trees = [
            nnx.unflatten(graph, leaves[start:end], index_ref=copies)
            for graph, start, end in zip(self._graphs, [0, *self.ends], self.ends, strict=False)
        ]
        prepare(trees, copies)
        before = {key: _copy_containers(value) for key, value in _contents(copies).items()}
        result = fn(*trees)
        # Known objects go out as references, and so come back as the caller's own.
        known: Any = nnx.graphlib.RefMap((node, index) for index, node in copies.items())
        after = _contents(copies)
        written = {
            key: self._rounded(key, value)
            for key, value in after.items()
            if key not in before or values.has_changed(value, before[key], is_node)
        }
        both = (result, (written, [*before.keys() - after.keys()]))
        graph, outputs = nnx.flatten(both, with_paths=False, ref_index=known, graph=True)
        return (lambda: graph), outputs  # A graph is a pytree with static data, so it is boxed.

    def write_back(self, packed: Any) -> Any:
        """Does to the objects what `call` did to their copies, and returns the result of `fn`."""
        get_graph, outputs = packed
        result, (written, deleted) = nnx.unflatten(get_graph(), outputs, index_ref=self.objects)
        # NNX's record of which attributes are data goes first, so that it accepts the others.
        for index, name in sorted(written, key=lambda key: not key[1].startswith("_pytree")):
            node, new = self.objects[index], written[index, name]
            if not isinstance(node, nnx.Variable):
                setattr(node, name, new)
            elif name == "metadata":
                node.set_metadata(new)
            elif self.keeps_dtypes:
                old, is_statistic = node.get_raw_value(), isinstance(node, nnx.BatchStat)
                node.set_raw_value(values.next_state(new, old, is_statistic=is_statistic))
            else:
                node.set_raw_value(new)
        for index, name in deleted:
            delattr(self.objects[index], name)
        return result

    def _rounded(self, key: tuple[int, str], new: Any) -> Any:
        node = self.objects.get(key[0])
        is_cache = self.keeps_dtypes and isinstance(node, nnx.Cache) and key[1] == "array"
        return values.rounded_like(new, node.get_raw_value()) if is_cache else new


def _contents(objects: Mapping[int, Any]) -> dict[tuple[int, str], Any]:
    """All that a call may change, by each object's index and a name."""
    contents = {}
    for index, node in objects.items():
        if isinstance(node, nnx.Variable):
            contents[index, "array"] = node.get_raw_value()
            contents[index, "metadata"] = node.get_metadata()
        elif isinstance(node, nnx.Pytree):
            contents.update(((index, name), value) for name, value in vars(node).items())
    return contents


def _copy_containers(value: Any) -> Any:
    is_mutable = isinstance(value, (list, dict))
    return jax.tree.map(lambda leaf: leaf, value, is_leaf=is_node) if is_mutable else value


def call_under_policy(
    module: nnx.Module,
    plan: Plan,
    enters: Sequence[Callable[[nnx.Module, list[Any], BoundaryCast | None], None]],
    leave: Callable[[list[Any]], None],
    method: Callable[[nnx.Module, Any], Any],
    arguments: Any,
) -> Any:
    """Runs `method` on copies of `module` and of the NNX objects in `arguments`.

    Args:
        module: The wrapped module.
        plan: Its model's.
        enters: Ways to prepare the copy of the module, given it and all the objects inside it.
        leave: Is given the NNX objects that the call created.
        method: A function of the module and `arguments`.
        arguments: Any pytree.
    """
    flat = Flattened(module, arguments)
    parameters, state, inputs = {}, {}, {}
    for position, leaf in enumerate(flat.leaves):
        if isinstance(leaf, nnx.Param):
            parameters[position] = flat.raw[position]
        elif isinstance(leaf, nnx.Variable):
            state[position] = flat.raw[position]
        elif position >= flat.ends[0]:  # A module's plain arrays stay constants, as NumPy needs.
            inputs[position] = leaf

    def on_inputs(
        enter: Any, boundary: BoundaryCast | None, parameters: Any, state: Any, inputs: Any
    ) -> Any:
        def prepare(trees: Sequence[Any], copies: Mapping[int, Any]) -> None:
            frozen = (node for node in copies.values() if isinstance(node, FrozenParam))
            plain = {id(node): dequantize(parts_of(node), placeholder) for node in frozen}
            replace_in(copies.values(), plain)
            enter(trees[0], [copies[index] for index in range(flat.counts[0])], boundary)

        return flat.call(method, parameters | state | inputs, prepare)

    variants = [functools.partial(on_inputs, enter) for enter in enters]
    returned = plan.run(variants, parameters, state, inputs)
    result = flat.write_back(returned.result)
    leave([node for index, node in flat.objects.items() if index >= flat.counts[-1]])
    return jax.tree.map(
        lambda leaf: values.finish_result(leaf, plan.policy, returned), result, is_leaf=is_node
    )


def is_object(value: Any) -> bool:
    """Whether it is a module or the like. A `State` is a plain value, though it holds variables."""
    return isinstance(value, nnx.Pytree)


def call_on_objects(
    run: Callable[..., PolicyResult], fn: Callable[..., Any], arguments: Arguments
) -> PolicyResult:
    """`run(fn, args, kwargs)`, which keeps what `fn` does to the NNX objects among the arguments.

    As pytrees they would be copied, and a dropout would draw the same mask at every call.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(arguments, is_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_object(leaf)}
    if not objects:
        return run(fn, *arguments)
    flat = Flattened(objects)

    def on_arrays(held: dict[int, Any], others: Arguments) -> Any:
        def on_copies(copies: dict[int, Any]) -> Any:
            given = enumerate(structure.flatten_up_to(others))
            args, kwargs = structure.unflatten(copies.get(i, leaf) for i, leaf in given)
            return fn(*args, **kwargs)

        return flat.call(on_copies, held)

    others = structure.unflatten(None if is_object(leaf) else leaf for leaf in leaves)
    returned = run(on_arrays, (dict(enumerate(flat.raw)), others), {})
    return dataclasses.replace(returned, result=flat.write_back(returned.result))
