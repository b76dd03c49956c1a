"""Which matmuls their author wrote in f32.

A cast to f32 leaves no mark in a trace that is f32 already. So the code is traced once more, with
16-bit arrays, and a matmul whose operands it then casts to f32 was asked for. One that an f32 table
merely promotes was not.
"""

import dataclasses
import difflib
import enum
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._jaxpr import flow, kinds, marks
from mpjax._jaxpr.graph import Graph, Node, is_float, is_narrow, shape_of

_ENTERING, _LEAVING = "mpjax.entering", "mpjax.leaving"


class Request(enum.Enum):
    OPERANDS = "a cast to f32"
    RESULT = "preferred_element_type"


class _State(enum.IntFlag):
    """How a value of the narrow trace came by its dtype. Of several, the highest holds."""

    TABLE = 0  # No argument feeds it.
    NARROW = 1  # It has 16 bits, or an operation is promoting it.
    CAST = 2  # Its author cast it to f32.
    CARRIED = 4  # A cast made it f32, and has served its end in a sum, a matmul or a mixture.
    PROMOTED = 8  # A table made it f32.


@dataclasses.dataclass(frozen=True)
class Edge:
    """Narrows what enters and leaves each module, so that one f32 table hides no later cast.

    Attributes:
        keeps_carries: Whether a result takes back the dtype of an argument of its shape, as a loop
            around the module may need.
    """

    dtype: Any
    keeps_carries: bool

    def call(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        carried: dict[Any, Any] = {}

        def enter(x: jax.Array) -> jax.Array:
            carried.setdefault(x.shape, x.dtype)
            return x.astype(self.dtype)

        def leave(x: jax.Array) -> jax.Array:
            return x.astype(carried.get(x.shape, self.dtype) if self.keeps_carries else self.dtype)

        with marks.scope(_ENTERING):
            args, values = _map_floats(enter, (tuple(args), tuple(kwargs.values())))
        result = method(*args, **dict(zip(kwargs, values, strict=True)))
        with marks.scope(_LEAVING):
            return _map_floats(leave, result)


def _map_floats(change: Callable[[jax.Array], jax.Array], value: Any) -> Any:
    """Only tuples are opened. Any other container may be one that the module writes to."""
    if type(value) is tuple:
        return tuple(_map_floats(change, item) for item in value)
    is_float_array = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
    return change(value) if is_float_array and value.ndim else value


def find_requests(wide: Graph, narrow: Graph) -> dict[Node, Request]:
    """The requests among the matmuls of `wide`, from the same code's `narrow` trace."""
    promotions = set(_promotions(narrow))

    def step(node: Node, states: flow.Facts[_State]) -> _State:
        return _state_of_result(node, states, node in promotions)

    seeds = [_State.NARROW if is_narrow(var) else _State.TABLE for var in narrow.inputs]
    states = flow.forward(narrow, seeds, _State.TABLE, step)
    ours, theirs = (dict(_matmuls(graph)) for graph in (wide, narrow))
    pairs = zip(ours, theirs, strict=False)
    if list(ours.values()) != list(theirs.values()):  # The code branches on a dtype.
        matcher = difflib.SequenceMatcher(None, [*ours.values()], [*theirs.values()], False)
        left, right = list(ours), list(theirs)
        blocks = matcher.get_matching_blocks()
        pairs = ((left[i + k], right[j + k]) for i, j, n in blocks for k in range(n))  # type: ignore
    return {node: request for node, twin in pairs if (request := _request(twin, states))}


def _matmuls(graph: Graph) -> Iterator[tuple[Node, Hashable]]:
    for node, around in graph.walk():
        if node.name in kinds.MATMULS:
            shapes = tuple(map(shape_of, (*node.inputs, node.result)))
            yield node, (node.name, shapes, marks.read(marks.MODULE, node, around))


def _request(matmul: Node, states: flow.Facts[_State]) -> Request | None:
    operands = [_highest(state) for state in states.of(matmul.inputs[:2])]
    is_cast = _State.CAST in operands or operands == [_State.CARRIED] * 2
    if is_cast and _State.PROMOTED not in operands:
        return Request.OPERANDS
    is_widened = all(map(is_narrow, matmul.inputs[:2])) and not is_narrow(matmul.result)
    return Request.RESULT if is_widened else None


def _state_of_result(node: Node, states: flow.Facts[_State], is_promotion: bool) -> _State:
    operands = {_highest(state) for state in states.of(filter(is_float, node.inputs))}
    state = max(operands, default=_State.TABLE)
    if state is _State.TABLE or not any(map(is_float, node.outputs)):
        return _State.TABLE
    if node.name == "convert_element_type":
        return _state_of_cast(node, state, is_promotion)
    if node.name in kinds.MATMULS and _request(node, states):
        return _State.CARRIED
    if node.name in (*kinds.MATMULS, "finished") or state is _State.NARROW:
        return _State.NARROW if all(map(is_narrow, node.outputs)) else _State.PROMOTED
    is_spent = node.name in kinds.REDUCTIONS or _State.NARROW in operands
    return _State.CARRIED if state is _State.CAST and is_spent else state


def _state_of_cast(node: Node, state: _State, is_promotion: bool) -> _State:
    stack = node.source.name_stack.stack
    edge = stack[-1].name if stack else None
    if edge == _ENTERING and state is _State.CAST:  # As in `Dense(8)(x.astype(float32))`.
        return state
    if is_narrow(node.result):
        return _State.NARROW
    if edge == _LEAVING:
        return _State.PROMOTED
    if is_promotion or not is_narrow(node.inputs[0]):
        return state
    callers = [code.co_qualname.partition(".<locals>")[0] for code in _call_of(node)[0]]
    if callers[:1] != ["promote_dtype"]:
        return _State.CAST
    # Flax casts to a layer's `dtype`, but also to that of an f32 weight that is closed over. And
    # `nnx.Embed` sets its own `dtype` to f32 where it is given none.
    is_embed = "Embed.attend" in callers[:3] and "nnx" in _call_of(node)[0][0].co_filename
    return _State.PROMOTED if is_embed else _State.CARRIED


def _highest(state: _State) -> _State:
    return _State(1 << state.bit_length() >> 1)


def _promotions(graph: Graph) -> Iterator[Node]:
    """The widening casts that JAX made by itself, in the very call whose work reads them."""
    for node in graph.nodes:
        if kinds.is_widening(node):
            call = _call_of(node)
            if any(user and _call_of(user) == call for user in graph.users[node.result]):
                yield node
        for body in node.bodies:
            yield from _promotions(body)


def _call_of(node: Node) -> tuple[list[Any], list[int]]:
    """The place where code outside JAX called it, as far as the whole stack tells."""
    if node.source.traceback is None:
        return [], [id(node)]
    codes, offsets = node.source.traceback.raw_frames()
    outside = next((i for i, code in enumerate(codes) if not kinds.is_in_jax(code.co_filename)), 0)
    return codes[outside:], offsets[outside:]
