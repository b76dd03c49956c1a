"""A loss function, its model and its arguments, as a pure function of arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast import OwnDtypeWarning, PerformanceWarning
from mpjax._autocast.rewrites.heads import saves_logits
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Graph, Node, is_ref
from mpjax._jaxpr.inlining import inline
from mpjax._jaxpr.replay import bind, replay
from mpjax._jaxpr.tracing import is_traced, trace
from mpjax._jaxpr.warning_filters import filter_warnings
from mpjax._modules.libraries import Split, adapter_for, split_first
from mpjax._modules.values import widen
from mpjax._ops.attention import attention_p, unfused
from mpjax._policy.frozen_trees import is_in_frozen
from mpjax._policy.policy import PrecisionPolicy
from mpjax._tools.inspection.matmul_index import OUTSIDE
from mpjax._training import with_checkpointed_tails


@dataclasses.dataclass(frozen=True)
class Subject:
    """The caller's objects are never handed to the loss function, so they stay as they were.

    Attributes:
        parameters: What is differentiated, as it is stored.
        owners: The path of each parameter's module.
        frozen: The parameters that have no gradient, such as integers, with their owners.
        inputs: Every other array, starting with the frozen parameters.
    """

    parameters: list[Any]
    owners: list[str]
    frozen: list[tuple[str, Any]]
    inputs: list[Any]
    _loss_fn: Callable[..., Any]
    _rebuild: Callable[[Sequence[Any], Sequence[Any]], tuple[Any, tuple[Any, ...]]]

    @property
    def is_abstract(self) -> bool:
        return any(isinstance(x, jax.ShapeDtypeStruct) for x in (*self.parameters, *self.inputs))

    @property
    def weight_count(self) -> int:
        """How many of a trace's first inputs are parameters, frozen or not."""
        return len(self.parameters) + len(self.frozen)

    def owned_by_use(self, traced: Graph) -> "Subject":
        """For a plain function, whose paths say nothing of where its parameters are held."""
        owners, count = _owners_by_use(traced, self.weight_count), len(self.parameters)
        frozen = list(zip(owners[count:], self.inputs, strict=False))
        return dataclasses.replace(self, owners=owners[:count], frozen=frozen)

    def trace(
        self, policy: PrecisionPolicy, prepare: Callable[[Any], Any] = lambda model: model
    ) -> Graph:
        """`trace_fused`, with each attention opened into its matmuls."""
        return open_attention(self.trace_fused(policy, prepare))

    def trace_fused(
        self, policy: PrecisionPolicy, prepare: Callable[[Any], Any] = lambda model: model
    ) -> Graph:
        """Traces `(*parameters, *inputs, scale) -> (loss, *gradients)`, as `value_and_grad` would.

        Args:
            policy: Says how wide the gradients are.
            prepare: Turns the model into the one that the loss function gets.
        """

        def loss_of(parameters: Any, inputs: Any) -> jax.Array:
            model, args = self._rebuild(parameters, inputs)
            return widen(_checked(self._loss_fn(prepare(model), *args)), policy)

        def scaled(loss: jax.Array, scale: jax.Array) -> tuple[Any, Any]:
            return loss * scale.astype(loss.dtype), loss

        def both_passes(fn: Any, parameters: Any, inputs: Any, scale: jax.Array) -> Any:
            wide = widen(parameters, policy)
            gradients, loss = jax.grad(lambda w: scaled(fn(w, inputs), scale), has_aux=True)(wide)
            return loss, [gradient / scale.astype(gradient.dtype) for gradient in gradients]

        def trace_with(fn: Any) -> Graph:
            args = self.parameters, self.inputs, jax.ShapeDtypeStruct((), jnp.float32)
            return read(jax.make_jaxpr(both_passes, static_argnums=0)(fn, *args))

        with filter_warnings("ignore", OwnDtypeWarning, PerformanceWarning):  # The report has them.
            if saves_logits(step := trace_with(loss_of)):
                step = trace_with(with_checkpointed_tails(loss_of, has_nnx=False))
        return _on_copies_of_refs(step) if step.uses_refs() else step


def _on_copies_of_refs(step: Graph) -> Graph:
    """`step` with copies of the refs that it closes over, so that each run starts from the same."""

    def on_copies(*args: Any) -> list[Any]:
        consts = {v: jax.new_ref(x[...]) if is_ref(v) else x for v, x in step.consts.items()}
        return replay(step.replace(consts=consts), args, bind)

    return trace(on_copies, [var.aval for var in step.inputs], keeps_ambient_precision=True)[0]


def read_subject(loss_fn: Any, model: Any, args: tuple[Any, ...]) -> Subject:
    """Takes a call apart. Whatever is no array is passed on as it is."""
    tree, join, owner = _split(model, args)
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(tree)
    values = [leaf for _, leaf in leaves]
    arrays = [
        i for i, x in enumerate(values) if is_traced(x) or isinstance(x, jax.ShapeDtypeStruct)
    ]
    if any(isinstance(values[i], jax.core.Tracer) for i in arrays):
        raise TypeError(
            "inspect and tune read values, so they cannot run under jax.jit or another transform. "
            "Call them outside it: they compile what they need."
        )
    owners = {i: path for i in arrays if (path := owner(leaves[i][0])) is not None}
    floating = (i for i in owners if jnp.issubdtype(values[i].dtype, jnp.inexact))
    moving = [i for i in floating if not is_in_frozen(leaves[i][0])]
    still = sorted(set(arrays) - set(moving), key=lambda i: (i not in owners, i))
    if not moving:
        raise ValueError("The model has no floating parameters, so it has no gradient to measure.")

    def rebuild(parameters: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        given = dict(zip([*moving, *still], [*parameters, *inputs], strict=True))
        return join(structure.unflatten(given.get(i, value) for i, value in enumerate(values)))

    return Subject(
        [values[i] for i in moving],
        [owners[i] for i in moving],
        [(owners[i], values[i]) for i in still if i in owners],
        [values[i] for i in still],
        loss_fn,
        rebuild,
    )


def _checked(loss: Any) -> jax.Array:
    is_array = isinstance(loss, jax.Array)
    if is_array and loss.ndim == 0 and jnp.issubdtype(loss.dtype, jnp.floating):
        return loss
    found = jax.typeof(loss).str_short() if is_array else type(loss).__name__
    hint = " Drop all but the loss." if isinstance(loss, tuple) else ""
    raise TypeError(f"The loss function must return a floating scalar, not {found}.{hint}")


def open_attention(graph: Graph) -> Graph:
    """`graph` with each attention as one block. Its calls keep their own, fused, jaxprs."""
    return inline(graph, _opened)


def _opened(node: Node) -> Graph | None:
    body = unfused(node)
    if body is None or node.op is attention_p:
        return body
    # A derivative computes the scores again, and they have been looked at already.
    return body.replace(nodes=tuple(inner.noting(is_recomputed=True) for inner in body.nodes))


def _split(model: Any, args: tuple[Any, ...]) -> Split:
    if adapter := adapter_for(model):
        return adapter.split(model, args)
    if not args:
        raise TypeError(
            "For a plain function, the argument after it is what is differentiated, such as "
            "its weights, and the loss function is loss_fn(fn, params, ...). Got nothing."
        )
    return split_first(model, args, lambda keys: "")


def _owners_by_use(graph: Graph, count: int) -> list[str]:
    """For a plain function's first `count` inputs, the path at which each first meets the data."""
    data = frozenset({-1})
    seeds = [frozenset({i}) if i < count else data for i in range(len(graph.inputs))]

    def sources_of(node: Node, facts: flow.Facts[frozenset[int]]) -> frozenset[int]:
        joined = facts.union(node.inputs)
        return data if data <= joined or node.name in kinds.MATMULS else joined

    sources = flow.forward(graph, seeds, frozenset[int](), sources_of)
    owners: dict[int, str] = {}
    for node, _ in graph.walk():
        path = node.record.module
        if path is not None and not node.bodies and sources_of(node, sources) == data:
            owners = dict.fromkeys(sources.union(node.inputs), path) | owners
    return [owners.get(position, OUTSIDE) for position in range(count)]
