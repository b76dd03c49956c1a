"""The primitives that run other jaxprs, how values pass through each, and reading a jaxpr."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import primitives

from mpjax._jaxpr.compat import in_classic_form, scan_layout, split_consts
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, is_ref, renamed, variables
from mpjax._jaxpr.name_stacks import read_record
from mpjax._jaxpr.record import BLANK, Record
from mpjax._jaxpr.shortcut import shortcut_p

Link = tuple[Atom, Var]  # A value, and a variable that it is passed on to.


class Links(NamedTuple):
    """How values enter a node's bodies, leave them, and go round again."""

    entering: list[Link]
    leaving: list[Link]
    repeating: list[Link]


class Control(NamedTuple):
    """One primitive.

    Attributes:
        params: Those of its parameters that may hold its bodies.
        links: How values pass through one of its nodes.
        has_rule: Whether a transformation runs a rule of its author's in place of the body.
    """

    params: tuple[str, ...]
    links: Callable[[Node], Links]
    has_rule: bool = False


def _pairs(sources: Iterable[Atom], targets: Iterable[Var]) -> list[Link]:
    return list(zip(sources, targets, strict=True))


def _call(node: Node) -> Links:
    """Also for a branch, whose index comes before the operands."""
    entering, leaving = [], []
    for body in node.bodies:
        entering += _pairs(node.inputs[len(node.inputs) - len(body.inputs) :], body.inputs)
        leaving += _pairs(body.outputs, node.outputs)
    return Links(entering, leaving, [])


def _scan(node: Node) -> Links:
    (body,), (start, count) = node.bodies, scan_layout(node.params, node.inputs)
    return _call(node)._replace(
        repeating=_pairs(body.outputs[:count], body.inputs[start : start + count])
    )


def _while(node: Node) -> Links:
    (test, body), middle = node.bodies, node.params["cond_nconsts"]
    start = node.params["body_nconsts"]
    carry = body.inputs[start:]
    return Links(
        _pairs(node.inputs[middle:], body.inputs)
        + _pairs((*node.inputs[:middle], *carry), test.inputs),
        _pairs(body.outputs, node.outputs) + _pairs(node.inputs[middle + start :], node.outputs),
        _pairs(body.outputs, carry),
    )


def _solve(node: Node) -> Links:
    """A solver calls its bodies as it likes, so anything may reach anything."""
    inputs = [var for body in node.bodies for var in body.inputs]
    outputs = [atom for body in node.bodies for atom in body.outputs]
    return Links(
        list(itertools.product(node.inputs, inputs)),
        list(itertools.product(outputs, node.outputs)),
        [],
    )


CONTROL: Mapping[str, Control] = {
    "jit": Control(("jaxpr",), _call),
    "closed_call": Control(("call_jaxpr",), _call),
    "eval_jaxpr": Control(("call_jaxpr",), _call),
    "composite": Control(("jaxpr", "call_jaxpr"), _call),  # JAX 0.10 has the first name.
    "remat2": Control(("jaxpr",), _call),
    "chunks": Control((), _call),  # Ours, and never in a jaxpr.
    "remat_opt": Control(("fwd_jaxpr",), _call),
    "shard_map": Control(("jaxpr",), _call),
    "cond": Control(("branches",), _call),
    "scan": Control(("jaxpr",), _scan),
    "while": Control(("cond_jaxpr", "body_jaxpr"), _while),
    "custom_linear_solve": Control(("jaxprs",), _solve),
    "custom_jvp_call": Control(("call_jaxpr",), _call, has_rule=True),
    "custom_vjp_call": Control(("call_jaxpr",), _call, has_rule=True),
    "custom_vmap_call": Control(("call",), _call, has_rule=True),
}


def ref_links(node: Node) -> list[Link]:
    """How values pass into refs: by a write, and from a body's ref to the one that it was given."""
    if node.name in ("swap", "addupdate"):
        return _pairs(node.inputs[1:2], variables(node.inputs[:1]))
    entering = CONTROL[node.name].links(node).entering if node.bodies else []
    return [(inner, ref) for ref, inner in entering if isinstance(ref, Var) and is_ref(ref)]


def has_rule(node: Node) -> bool:
    return bool(node.bodies) and node.name in CONTROL and CONTROL[node.name].has_rule


def body_params(name: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that hold jaxprs, alone or in a tuple. An unknown primitive has none."""
    names = CONTROL[name].params if name in CONTROL else ()
    return {key: params[key] for key in names if key in params}


def runs_of_body(node: Node) -> int:
    """How often it runs its body. One of unknown count, as in a while loop, counts once."""
    if node.name == "shard_map":
        shape = node.params["mesh"].shape
        return math.prod(shape[axis] for axis in node.params["newly_manual_axes"])
    length = node.params["length"] if node.name == "scan" else 1
    return 1 if jax.export.is_symbolic_dim(length) else length


def read(body: Any, outer: Record = BLANK, *, is_shallow: bool = False) -> Graph:
    """Returns the graph of a jaxpr, open or closed, over variables of its own.

    A shallow one has no bodies, and its nodes can only be bound as they are.
    """
    jaxpr, consts = split_consts(body)
    names: dict[Var, Var] = {}

    def fresh(old: Iterable[Var]) -> tuple[Var, ...]:
        new = [(var, Var(var.aval)) for var in old]
        names.update(new)
        return tuple(var for _, var in new)

    closed_over = dict(zip(fresh(jaxpr.constvars), consts, strict=True))
    inputs, nodes = fresh(jaxpr.invars), []
    for eqn in jaxpr.eqns:
        primitive, params = in_classic_form(eqn)
        if primitive is shortcut_p:
            primitive, params = primitives.closed_call_p, {"call_jaxpr": params["whole"]}
        held = () if is_shallow else body_params(primitive.name, params).values()
        inner = [each for one in held for each in (one if isinstance(one, tuple) else [one])]
        record, lift = read_record(eqn.source_info, outer), getattr(primitive, "lift", None)
        nodes.append(
            Node(
                lift(**params) if lift else primitive,
                renamed(eqn.invars, names),
                fresh(eqn.outvars),
                {} if lift else params,
                record,
                eqn.source_info.traceback,
                eqn.ctx,
                tuple(read(each, record) for each in inner if each is not None),
                bool(eqn.effects),
            )
        )
    outputs = renamed(jaxpr.outvars, names)
    return Graph(inputs, tuple(nodes), outputs, closed_over, weakref.ref(body))
