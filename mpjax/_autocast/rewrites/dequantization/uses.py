"""Which layers of a model read each of its parameters, which decides whether it may be frozen."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from mpjax._autocast.context import Context
from mpjax._autocast.normalize import normalize
from mpjax._autocast.precision.assignment import matmul_roles
from mpjax._autocast.precision.facts import RETURNED, Origin
from mpjax._autocast.precision.patterns import recognize
from mpjax._formats.tiles import Axes
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.axes import regrouping, same_axes
from mpjax._jaxpr.graph import Atom, Graph, Node, is_float, shape_of, size
from mpjax._jaxpr.record import Role
from mpjax._jaxpr.tracing import is_traced, trace
from mpjax._ops.dot_axes import sides_of
from mpjax._policy import get_policy

Key = TypeVar("Key")

# A weight that is moved, cast, scaled, masked or added to is still that weight.
_KEEPS_A_WEIGHT = kinds.COPIES | kinds.CASTS | kinds.FACTORS | kinds.ADDITIONS | {"select_n"}
_ORIGINS = (Origin.PARAMETER, Origin.STATE, Origin.INPUT)


@dataclasses.dataclass
class Use:
    """The layers that read a parameter as their weight. A lookup has axes, but no role."""

    roles: set[Role] = dataclasses.field(default_factory=set)
    axes: list[Axes] = dataclasses.field(default_factory=list)


class _Place(NamedTuple):
    """Where a value has an axis of a parameter. Counted from the end, it survives a scan."""

    key: Any
    axis: int
    place: int


_Places = frozenset[_Place]


def find_weight_uses(
    model: Callable[..., Any], parameters: Mapping[Key, Any], state: Any, *inputs: Any
) -> dict[Key, Use]:
    """Traces `model(parameters, state, *inputs)`, and returns the use of each matrix that it shows.

    It shows nothing of one that the model leaves unread, or hands to code that cannot be entered.
    """
    entries, structure = jax.tree.flatten_with_path((list(parameters.values()), state, inputs))
    arrays = [(path, leaf) for path, leaf in entries if _is_array(leaf)]

    def on_arrays(*traced: Any) -> Any:
        remaining = iter(traced)
        leaves = (next(remaining) if _is_array(leaf) else leaf for _, leaf in entries)
        values, state, inputs = jax.tree.unflatten(structure, leaves)
        return model(dict(zip(parameters, values, strict=True)), state, *inputs)

    graph, _ = trace(on_arrays, [leaf for _, leaf in arrays])
    context = Context(
        get_policy("bf16/f32"),
        origins=tuple(_ORIGINS[path[0].idx] for path, _ in arrays),
        demands=(RETURNED,) * len(graph.outputs),
        passes=lambda graph, _: graph,
        knows_parameters=True,
    )
    keys = list(parameters)
    seeds = [
        frozenset(_Place(keys[path[1].idx], axis, axis) for axis in range(-leaf.ndim, 0))
        if path[0].idx == 0 and leaf.ndim > 1
        else frozenset()
        for path, leaf in arrays
    ]
    return _Reading(normalize(graph, context), context, seeds).uses()


def _is_array(leaf: Any) -> bool:
    return is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class _Reading:
    """Follows the axes of the parameters up to the first step that does more than pass them on."""

    def __init__(self, graph: Graph, context: Context, seeds: Sequence[_Places]) -> None:
        self._graph = graph
        self._roles = matmul_roles(recognize(graph, context), context)
        self._is_batch, self._is_learned = (
            flow.derived(graph, [origin is wanted for origin in context.origins])
            for wanted in (Origin.INPUT, Origin.PARAMETER)
        )
        self._places = flow.forward(graph, seeds, frozenset(), self._step)

    def uses(self) -> dict[Any, Use]:
        found: dict[Any, Use] = {}
        hidden = set()
        for node, _ in self._graph.walk():
            keys = {each.key for each in self._places.union(node.inputs)}
            if not keys or node.bodies or self._passes_on(node):
                continue
            if node.name == "finished" or kinds.is_kernel(node) or not kinds.is_known(node):
                hidden |= keys
            for key in keys:
                found.setdefault(key, Use())
            if node.name in kinds.MATMULS:
                self._add_matmul(node, found)
            elif row := self._row_looked_up(node):
                others = [axis for axis in range(-len(shape_of(node.inputs[0])), 0) if axis != row]
                for key, axes in self._axes(node.inputs[0], [row], others).items():
                    found[key].axes.append(axes)
        return {key: use for key, use in found.items() if use.axes or key not in hidden}

    def _step(self, node: Node, places: flow.Facts[_Places]) -> list[_Places]:
        if not (places.union(node.inputs) and self._passes_on(node)):
            return [frozenset()] * len(node.outputs)
        return [
            frozenset(
                each._replace(place=place)
                for position, atom in enumerate(node.inputs)
                for each in places[atom]
                if -each.place <= len(shape_of(atom))
                for place in _moved(node, position, output, each.place)
            )
            for output in range(len(node.outputs))
        ]

    def _passes_on(self, node: Node) -> bool:
        meets_batch = any(self._is_batch[atom] for atom in filter(is_float, node.inputs))
        if node.name in kinds.LOOKUPS:  # The batch may choose an expert, which is still a weight.
            return not self._row_looked_up(node)
        is_move = node.name in kinds.MOVES | kinds.CASTS | kinds.ANNOTATIONS | kinds.BROADCASTS
        return is_move or (node.name in _KEEPS_A_WEIGHT and not meets_batch)

    def _row_looked_up(self, node: Node) -> int | None:
        """The axis of a table's rows, if `node` looks some up. A loop's counter picks no row."""
        if node.name not in kinds.LOOKUPS:
            return None
        shape, sizes = shape_of(node.inputs[0]), node.params["slice_sizes"]
        kept = [axis for axis in range(-len(shape), 0) if sizes[axis] != 1]
        if len(kept) != 1 or sizes[kept[0]] != shape[kept[0]]:
            return None
        is_chosen = self._is_batch.union(node.inputs[1:]) or size(node.result) > sizes[kept[0]]
        return kept[0] if is_chosen else None

    def _add_matmul(self, node: Node, found: Mapping[Any, Use]) -> None:
        operands = node.inputs[:2]
        role = self._roles[node][0] if node in self._roles else Role.LAYER
        sides = [side for side in (1, 0) if self._places[operands[side]]]
        if not sides or (len(sides) == 2 and role is Role.ADAPTER):
            return
        side = max(sides, key=lambda side: size(operands[side]))  # The other holds learned tokens.
        # A layer that follows no other parameter is no network's head.
        is_head = role is Role.HEAD and self._is_learned[operands[1 - side]]
        ranks = [len(shape_of(atom)) for atom in operands]
        own = sides_of(node.params, *ranks)[side]
        inputs = [axis for axis in own.summed if axis not in own.window]
        groups = inputs, own.free, own.window if own.is_convolved else ()
        places = ([axis - ranks[side] for axis in group] for group in groups)
        for key, axes in self._axes(operands[side], *places).items():
            found[key].roles.add(role if is_head or role is Role.ROUTER else Role.LAYER)
            found[key].axes.append(axes)

    def _axes(self, weight: Atom, *groups: Sequence[int]) -> dict[Any, Axes]:
        """For each parameter in `weight`, its axes that lie wholly in each group of places."""
        places: dict[Any, dict[int, set[int]]] = {}
        for key, axis, place in self._places[weight]:
            places.setdefault(key, {}).setdefault(axis, set()).add(place)
        found = {
            key: Axes(
                *(
                    tuple(axis for axis in sorted(own, reverse=True) if own[axis] <= set(group))
                    for group in groups
                )
            )
            for key, own in places.items()
        }
        return {key: axes for key, axes in found.items() if axes.inputs and axes.outputs}


def _moved(node: Node, position: int, output: int, place: int) -> list[int]:
    """The places that an axis of one operand has in one result, all counted from the end."""
    old, new = shape_of(node.inputs[position]), shape_of(node.outputs[output])
    axis = len(old) + place
    if node.name == "reshape" and node.params["dimensions"] is None:
        moved: Any = next((after for before, after in regrouping(old, new) if axis in before), [])
    elif node.name == "stack":
        moved = [axis + (axis >= node.params["axis"])]
    elif len(old) == len(new) and node.name not in ("transpose", "reshape", "gather"):
        moved = [axis] if 1 not in (old[axis], new[axis]) else []  # It may be cut or joined.
    else:
        places = same_axes(node, position)
        moved = [places[len(node.inputs) + output][axis]] if places else []
    return [each - len(new) for each in moved if each is not None]
