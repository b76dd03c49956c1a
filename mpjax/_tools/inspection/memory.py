"""Where a step's memory goes, and what each option and a few budgets would change."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import CONTROL, runs_of_body
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, size, variables
from mpjax._jaxpr.inlining import inline, is_plain_call
from mpjax._ops.attention import unfused
from mpjax._ops.matmul import flops
from mpjax._optimizer import optimizer
from mpjax._policy.policy import PrecisionPolicy, variant_of
from mpjax._tools.inspection.matmul_index import path_of
from mpjax._tools.inspection.subject import Subject
from mpjax._training import gradient_dtype, rewrite_step

_LEANER = (
    *("fuse=on", "saved=int8", "grads=bf16", "state=int8", "rounding=stochastic"),
    *("budget=0", "budget=0.5", "budget=1"),
)
_OF_THE_MODEL = ("budget", "fuse", "saved")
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
        saved_by_bits: The same bytes, by the width of their values, widest first.
        recomputed: For each module whose matmuls or attention run again in the backward pass, the
            share of the step's work that that is.
        savings: For each option that would lower the total, such as `"saved=int8"`, by how much.
        budgets: For a few, such as `"budget=0"`, the bytes that it would save and the share of the
            work that it would add. Either may be negative.
    """

    weights: int
    state: int
    gradients: int
    saved_by_module: dict[str, int]
    saved_by_bits: dict[int, int]
    recomputed: dict[str, float]
    savings: dict[str, int] = dataclasses.field(default_factory=dict)
    budgets: dict[str, tuple[int, float]] = dataclasses.field(default_factory=dict)

    @property
    def saved(self) -> int:
        """All the saved activations."""
        return sum(self.saved_by_module.values())

    @property
    def total(self) -> int:
        """The sum of the four parts."""
        return self.weights + self.state + self.gradients + self.saved


class _Plan(NamedTuple):
    """What a step saves and recomputes, and all its work."""

    saved_by_module: dict[str, int]
    saved_by_bits: dict[int, int]
    recomputed: dict[str, float]
    work: float


def _read_plan(traced: Graph, step: Graph) -> _Plan:
    """`step` is what `rewrite_step` makes of `traced`."""
    graph = inline(step, lambda node: node.bodies[0] if is_plain_call(node) else None)
    by_module: collections.Counter[str] = collections.Counter()
    by_bits: collections.Counter[int] = collections.Counter()
    for var in _saved_values(graph):
        width = dtype_of(var).itemsize
        by_module[_owner(graph, var)] += int(size(var)) * width
        by_bits[8 * width] += int(size(var)) * width
    work: collections.Counter[str | None] = collections.Counter()
    for node, around in traced.walk():
        steps = (unfused(node) or Graph((), (node,), ())).walk()
        own = sum(
            flops(each) for each, _ in steps if each.name in kinds.MATMULS and not node.bodies
        )
        path = path_of(node.record) if node.record.is_recomputed else None
        work[path] += own * math.prod(map(runs_of_body, around))
    total = work.total() or 1
    again = {path: n / total for path, n in work.most_common() if path is not None and n}
    return _Plan(dict(by_module.most_common()), dict(sorted(by_bits.items())[::-1]), again, total)


def count_memory(
    subject: Subject,
    policy: PrecisionPolicy,
    traced: Graph,
    step: Graph,
    trace_under: Callable[..., Graph],
) -> Memory:
    """An option of the model's is judged by a trace of the model with it."""
    plan = _read_plan(traced, step)
    memory = _count(subject, policy, plan)
    for option in _LEANER:
        name, value = option.split("=")
        if policy.is_off or (other := variant_of(policy, **{name: value})) == policy:
            continue
        own = plan
        if name in _OF_THE_MODEL:
            try:
                own = _read_plan(graph := trace_under(other), rewrite_step(graph))
            except NotImplementedError:  # saved=int8, of a loss that holds a gradient.
                continue
        saving = memory.total - _count(subject, other, own).total
        if name == "budget":
            memory.budgets[option] = saving, own.work / plan.work - 1
        elif saving > 0:
            memory.savings[option] = saving
    return memory


def _count(subject: Subject, policy: PrecisionPolicy, plan: _Plan) -> Memory:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in subject.parameters]
    state = jax.eval_shape(optimizer(optax.adam(1e-3), policy).init, shapes)
    gradients = [x.update(dtype=gradient_dtype(x, state.scaling.wide.dtype)) for x in shapes]
    return Memory(_bytes(subject.weights), _bytes(state), _bytes(gradients), *plan[:3])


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
