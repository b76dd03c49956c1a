"""Which matmuls their author wrote in f32.

A cast to f32 leaves no mark in a trace that is f32 already. So the code is traced once more, with
16-bit arrays, and a matmul whose operands it then casts to f32 was asked for. One that an f32 table
merely promotes was not.
"""

import dataclasses
import difflib
import enum
import itertools
from collections.abc import Callable, Hashable, Iterator
from types import CodeType
from typing import Any

import flax
import jax
import jax.numpy as jnp

from mpjax._jaxpr import compat, flow, kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, is_float, is_narrow, shape_of
from mpjax._jaxpr.matching import reached
from mpjax._jaxpr.name_stacks import recording
from mpjax._jaxpr.record import Boundary, Record, Request


class _State(enum.IntFlag):
    """How a value of the narrow trace came by its dtype. Of several, the highest holds."""

    TABLE = 0  # No argument feeds it.
    NARROW = 1  # It has 16 bits, or an operation is promoting it.
    CAST = 2  # Its author cast it to f32.
    UPCAST_CONSUMED = 4  # f32 from an explicit cast that a reduction or matmul has already used.
    PROMOTED = 8  # A table made it f32.


@dataclasses.dataclass(frozen=True)
class BoundaryCast:
    """Narrows what enters and leaves each module, so that one f32 table hides no later cast.

    Attributes:
        preserves_carry_dtype: Whether a result takes back the dtype of an argument of its shape, as
            a loop around the module may need.
    """

    dtype: Any
    preserves_carry_dtype: bool

    def call(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        carried: dict[Any, Any] = {}

        def enter(x: jax.Array) -> jax.Array:
            carried.setdefault(x.shape, x.dtype)
            return x.astype(self.dtype)

        def leave(x: jax.Array) -> jax.Array:
            return x.astype(
                carried.get(x.shape, self.dtype) if self.preserves_carry_dtype else self.dtype
            )

        with recording(Record(boundary=Boundary.ENTERING)):
            args, values = _map_floats(enter, (tuple(args), tuple(kwargs.values())))
        result = method(*args, **dict(zip(kwargs, values, strict=True)))
        with recording(Record(boundary=Boundary.LEAVING)):
            return _map_floats(leave, result)


def _map_floats(change: Callable[[jax.Array], jax.Array], value: Any) -> Any:
    """Only tuples are opened. Any other container may be one that the module writes to."""
    if type(value) is tuple:
        return tuple(_map_floats(change, item) for item in value)
    is_float_array = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
    return change(value) if is_float_array and value.ndim else value


def find_requests(wide: Graph, narrow: Graph) -> tuple[dict[Node, Request], set[Node]]:
    """The requests among the matmuls of `wide`, from the same code's `narrow` trace.

    It also gives the matmuls in doubt: one operand is cast to f32, but perhaps only to match the
    other, which a table has promoted.
    """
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
    twins = dict(pairs)
    cast_back = set(_casts_back(narrow, states))
    requests = {
        node: asked
        for node, twin in twins.items()
        if twin not in cast_back and (asked := _request(twin, states))
    }
    doubtful = {_State.CAST, _State.PROMOTED}
    return requests, {
        node
        for node, twin in twins.items()
        if set(map(_highest, states.of(twin.inputs[:2]))) == doubtful
    }


def _matmuls(graph: Graph) -> Iterator[tuple[Node, Hashable]]:
    for node, _ in graph.walk():
        if node.name in kinds.MATMULS:
            shapes = tuple(map(shape_of, (*node.inputs, node.result)))
            yield node, (node.name, shapes, node.record.module)


def _request(matmul: Node, states: flow.Facts[_State]) -> Request | None:
    operands = [_highest(state) for state in states.of(matmul.inputs[:2])]
    is_cast = _State.CAST in operands or operands == [_State.UPCAST_CONSUMED] * 2
    if is_cast and _State.PROMOTED not in operands:
        return Request.OPERANDS
    is_widened = all(map(is_narrow, matmul.inputs[:2])) and not is_narrow(matmul.result)
    return Request.RESULT if is_widened else None


def _casts_back(graph: Graph, states: flow.Facts[_State]) -> Iterator[Node]:
    """The matmuls of attention's weights that are cast back to a dtype that a table gave.

    A table promoted the queries, their author narrowed them, and then wrote
    `weights.astype(queries.dtype) @ values`. The values are not cast, so no digit is gained.
    """

    def since_matmuls(atom: Atom) -> list[Node]:
        def before(node: Node) -> Iterator[Node | None]:
            return map(graph.producer, () if node.name in kinds.MATMULS else node.inputs)

        return list(reached([graph.producer(atom)], before))

    def narrows_promoted(node: Node) -> bool:
        return kinds.is_narrowing(node) and _highest(states[node.inputs[0]]) is _State.PROMOTED

    for node in graph.nodes:
        for body in node.bodies:
            yield from _casts_back(body, states)
        operands = node.inputs[:2] if node.name == "dot_general" else ()
        by_state = {_highest(states[atom]): atom for atom in operands}
        if by_state.keys() == {_State.CAST, _State.NARROW}:
            steps = since_matmuls(by_state[_State.CAST])
            scores = (x for step in steps if step.name == "dot_general" for x in step.inputs)
            is_softmax = any(step.name == "exp" for step in steps)
            if is_softmax and any(any(map(narrows_promoted, since_matmuls(x))) for x in scores):
                yield node


def _state_of_result(node: Node, states: flow.Facts[_State], is_promotion: bool) -> _State:
    operands = {_highest(state) for state in states.of(filter(is_float, node.inputs))}
    state = max(operands, default=_State.TABLE)
    if state is _State.TABLE or not any(map(is_float, node.outputs)):
        return _State.TABLE
    if node.name == "convert_element_type":
        return _state_of_cast(node, state, is_promotion)
    if node.name in kinds.MATMULS and _request(node, states):
        return _State.UPCAST_CONSUMED
    if node.name in (*kinds.MATMULS, "finished") or state is _State.NARROW:
        return _State.NARROW if all(map(is_narrow, node.outputs)) else _State.PROMOTED
    is_spent = node.name in kinds.REDUCTIONS or _State.NARROW in operands
    return _State.UPCAST_CONSUMED if state is _State.CAST and is_spent else state


def _state_of_cast(node: Node, state: _State, is_promotion: bool) -> _State:
    boundary = node.record.boundary
    if boundary is Boundary.ENTERING and state is _State.CAST:
        return state  # As in `Dense(8)(x.astype(float32))`.
    if is_narrow(node.result):
        return _State.NARROW
    if boundary is Boundary.LEAVING:
        return _State.PROMOTED
    if is_promotion or not is_narrow(node.inputs[0]):
        return state
    codes = [code for code, _ in _call_of(node)]
    in_flax = itertools.takewhile(lambda code: _is_in_flax(code.co_filename), codes)
    callers = [code.co_qualname.partition(".<locals>")[0] for code in in_flax]
    if callers[:1] != ["promote_dtype"]:
        return _State.CAST
    # Flax casts to a layer's `dtype`, but also to that of an f32 weight that is closed over. And
    # `nnx.Embed` sets its own `dtype` to f32 where it is given none.
    is_embed = "Embed.attend" in callers[:3] and "nnx" in codes[0].co_filename
    return _State.PROMOTED if is_embed else _State.UPCAST_CONSUMED


def _is_in_flax(filename: str) -> bool:
    return filename.startswith(flax.__file__.removesuffix("__init__.py"))


def _highest(state: _State) -> _State:
    return _State(1 << state.bit_length() >> 1)


def _promotions(graph: Graph) -> Iterator[Node]:
    """The widening casts that JAX made by itself, in the very call whose work reads them."""
    for node in graph.nodes:
        if kinds.is_widening(node):
            call = _call_of(node)
            if call and any(user and _call_of(user) == call for user in graph.users[node.result]):
                yield node
        for body in node.bodies:
            yield from _promotions(body)


def _call_of(node: Node) -> list[tuple[CodeType, int]]:
    """The place where code outside JAX called it, as far as the whole stack tells."""
    frames = compat.frames_of(node.traceback)
    return list(itertools.dropwhile(lambda frame: kinds.is_in_jax(frame[0].co_filename), frames))
