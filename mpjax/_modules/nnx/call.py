"""One traced call on NNX objects, and one call of a wrapped NNX module."""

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
from mpjax._modules.nnx.changes import Changes, Snapshot, apply_changes
from mpjax._modules.nnx.frozen import dequantize_in, is_node
from mpjax._modules.rules import Plan


class Flattened:
    """Some trees that hold NNX objects, taken apart so that a trace can work on copies.

    Attributes:
        leaves: The variables and arrays of all the trees.
        ends: Where the leaves of each tree end.
        counts: How many objects there are in each tree and those before it.
        objects: All the objects, by index. `unpack` adds those that the trace created.
    """

    def __init__(self, *trees: Any) -> None:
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
        self.objects: Any = {index: node for node, index in indices.items()}

    def call(
        self,
        fn: Callable[..., Any],
        replaced: Mapping[int, Any],
        prepare: Callable[[Sequence[Any], Mapping[int, Any]], None] = lambda trees, copies: None,
        finish: Callable[[int, Any], Any] = lambda index, new: new,
    ) -> Any:
        """`fn` on copies of the trees, with some leaves `replaced`. It gives a plain pytree.

        Each variable's new value passes through `finish`.
        """
        raw = (x.get_raw_value() if isinstance(x, nnx.Variable) else x for x in self.leaves)
        leaves = [replaced.get(position, leaf) for position, leaf in enumerate(raw)]
        copies: Any = {}
        trees = [
            nnx.unflatten(graph, leaves[start:end], index_ref=copies)
            for graph, start, end in zip(self._graphs, [0, *self.ends], self.ends, strict=False)
        ]
        prepare(trees, copies)
        snapshot = Snapshot(copies)
        result = fn(*trees)
        # Known objects go out as references, and so come back as the caller's own.
        known: Any = nnx.graphlib.RefMap((node, index) for index, node in copies.items())
        changes = snapshot.changes()
        changes.values = {index: finish(index, new) for index, new in changes.values.items()}
        both = (result, changes)
        graph, outputs = nnx.flatten(both, with_paths=False, ref_index=known, graph=True)
        return (lambda: graph), outputs  # A graph is a pytree with static data, so it is boxed.

    def unpack(self, packed: Any) -> tuple[Any, Changes]:
        """The result in what `call` gave, and what is yet to be done to the objects."""
        get_graph, outputs = packed
        return nnx.unflatten(get_graph(), outputs, index_ref=self.objects)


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
            parameters[position] = leaf.get_raw_value()
        elif isinstance(leaf, nnx.Variable):
            state[position] = leaf.get_raw_value()
        elif position >= flat.ends[0]:  # A module's plain arrays stay constants, as NumPy needs.
            inputs[position] = leaf

    def on_inputs(
        enter: Any, boundary: BoundaryCast | None, parameters: Any, state: Any, inputs: Any
    ) -> Any:
        def prepare(trees: Sequence[Any], copies: Mapping[int, Any]) -> None:
            dequantize_in(copies.values(), placeholder)
            enter(trees[0], [copies[index] for index in range(flat.counts[0])], boundary)

        return flat.call(
            method, parameters | state | inputs, prepare, functools.partial(_rounded, flat)
        )

    variants = [functools.partial(on_inputs, enter) for enter in enters]
    returned = plan.run(variants, parameters, state, inputs)
    result = _written_back(flat, returned.result)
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

        return flat.call(on_copies, held, finish=functools.partial(_rounded, flat))

    held = (x.get_raw_value() if isinstance(x, nnx.Variable) else x for x in flat.leaves)
    others = structure.unflatten(None if is_object(leaf) else leaf for leaf in leaves)
    returned = run(on_arrays, (dict(enumerate(held)), others), {})
    return dataclasses.replace(returned, result=_written_back(flat, returned.result))


def _rounded(flat: Flattened, index: int, new: Any) -> Any:
    variable = flat.objects[index]
    is_cache = isinstance(variable, nnx.Cache)
    return values.rounded_like(new, variable.get_raw_value()) if is_cache else new


def _written_back(flat: Flattened, packed: Any) -> Any:
    """The result of a call, once its changes are made to the objects, in their own dtypes."""
    result, changes = flat.unpack(packed)
    for index, new in changes.values.items():
        variable = flat.objects[index]
        old, is_statistic = variable.get_raw_value(), isinstance(variable, nnx.BatchStat)
        changes.values[index] = values.next_state(new, old, is_statistic=is_statistic)
    apply_changes(changes, flat.objects)
    return result
