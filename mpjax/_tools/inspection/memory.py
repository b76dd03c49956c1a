"""Where a step's memory goes, and what each option would save."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, size, variables
from mpjax._jaxpr.inlining import inline, is_plain_call
from mpjax._optimizer import optimizer
from mpjax._policy.policy import PrecisionPolicy, variant_of
from mpjax._tools.inspection.matmul_index import path_of
from mpjax._tools.inspection.subject import Subject
from mpjax._training import gradient_dtype, rewrite_step

_LEANER = ("fuse=on", "saved=int8", "grads=bf16", "state=int8", "rounding=stochastic")
_OF_THE_MODEL = ("fuse", "saved")
# A compiler keeps the operand of these, and not their result too.
_VIEWS = kinds.ANNOTATIONS | kinds.names(
    "reshape transpose squeeze broadcast_in_dim mpjax_materialize with_gradient_of"
)


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes that a train step holds, counted in its trace, before a compiler has seen it.

    Attributes:
        weights: The parameters, as they are stored.
        state: What `optimizer` keeps for Adam under the policy.
        gradients: What `value_and_grad` returns.
        saved_by_module: The activations that wait for the backward pass, by the path of the module
            that makes them, largest first.
        savings: For each option that would lower the total, such as `"saved=int8"`, by how much.
    """

    weights: int
    state: int
    gradients: int
    saved_by_module: dict[str, int]
    savings: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def saved(self) -> int:
        """All the saved activations."""
        return sum(self.saved_by_module.values())

    @property
    def total(self) -> int:
        """The sum of the four parts."""
        return self.weights + self.state + self.gradients + self.saved


def _saved_by_module(step: Graph) -> dict[str, int]:
    """The bytes that each module saves, in a step as `rewrite_step` gives it."""
    graph = inline(step, lambda node: node.bodies[0] if is_plain_call(node) else None)
    totals: collections.Counter[str] = collections.Counter()
    for var in _saved_values(graph):
        totals[_owner(graph, var)] += int(size(var)) * dtype_of(var).itemsize
    return dict(totals.most_common())


def count_memory(
    subject: Subject, policy: PrecisionPolicy, step: Graph, trace_under: Callable[..., Graph]
) -> Memory:
    """An option of the model's is judged by a trace of the model with it."""
    memory = _count(subject, policy, _saved_by_module(step))
    for option in _LEANER:
        name, value = option.split("=")
        if policy.is_off or (leaner := variant_of(policy, **{name: value})) == policy:
            continue
        held = memory.saved_by_module
        if name in _OF_THE_MODEL and policy.compute_dtype.itemsize < 4:
            try:
                held = _saved_by_module(rewrite_step(trace_under(leaner)))
            except NotImplementedError:  # saved=int8, of a loss that holds a gradient.
                continue
        if (saving := memory.total - _count(subject, leaner, held).total) > 0:
            memory.savings[option] = saving
    return memory


def _count(subject: Subject, policy: PrecisionPolicy, saved: dict[str, int]) -> Memory:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in subject.parameters]
    state = jax.eval_shape(optimizer(optax.adam(1e-3), policy).init, shapes)
    gradients = [x.update(dtype=gradient_dtype(x, state.scaling.wide.dtype)) for x in shapes]
    return Memory(_bytes(subject.weights), _bytes(state), _bytes(gradients), saved)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _saved_values(graph: Graph) -> list[Var]:
    """What the forward pass makes and the backward pass reads."""
    is_scaled = flow.derived(graph, [var is graph.inputs[-1] for var in graph.inputs])

    @functools.cache
    def is_late(node: Node) -> bool:
        return bool(node.record.is_backward) or is_scaled.union(node.inputs)

    read = (var for node in filter(is_late, graph.nodes) for var in variables(node.inputs))
    made = {var: graph.producer(var) for var in variables(_viewed(graph, var) for var in read)}
    saved = {var: n for var, n in made.items() if n and not is_late(n) and dtype_of(var)}
    return list({_identity(var, node): var for var, node in saved.items()}.values())


def _identity(var: Var, producer: Node) -> Any:
    """A compiler merges the casts of one value to one dtype."""
    is_cast = producer.name == "convert_element_type" and isinstance(producer.inputs[0], Var)
    return (producer.inputs[0], dtype_of(var)) if is_cast else var


def _viewed(graph: Graph, atom: Atom) -> Any:
    while (node := graph.producer(atom)) and (node.name in _VIEWS or kinds.is_widening(node)):
        atom = node.inputs[0]
    return atom


def _owner(graph: Graph, atom: Atom, outer: str = "") -> str:
    """The module that makes `atom`, which may lie inside a loop."""
    copy = graph.producer(atom, "with_gradient_of")
    if copy and copy.record.module == outer:  # It has only the loop's module.
        return _owner(graph, copy.inputs[1], outer)
    node = graph.producer(_viewed(graph, atom))
    if node is None:
        return outer
    links = CONTROL[node.name].links(node).leaving if node.bodies else ()
    for inner in (inner for inner, result in links if result is _viewed(graph, atom)):
        return _owner(node.bodies[-1], inner, path_of(node.record))
    # A copy that autocast has added belongs to the module whose value it is.
    if node.record.written_under and node.record.module is None and node.inputs:
        return _owner(graph, max(node.inputs, key=size), outer)
    return path_of(node.record)
