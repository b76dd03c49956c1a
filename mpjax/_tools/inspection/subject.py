"""A loss function, its model and its arguments, as a pure function of arrays.

A model is one that `wrap` takes, or a plain function.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast import OwnDtypeWarning, PerformanceWarning
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Graph, Node, is_ref
from mpjax._jaxpr.inlining import inline
from mpjax._jaxpr.replay import bind, replay
from mpjax._jaxpr.tracing import is_traced, trace
from mpjax._jaxpr.warning_filters import filter_warnings
from mpjax._modules.functions import Settings, taken_apart
from mpjax._modules.libraries import Split, adapter_for, is_equinox, split_first
from mpjax._modules.rules import Plan, make_plan
from mpjax._modules.values import widen
from mpjax._modules.wrapping import plan_of, wrap
from mpjax._ops.attention import attention_p, unfused
from mpjax._policy.frozen_trees import is_in_frozen
from mpjax._policy.policy import PrecisionPolicy
from mpjax._policy.roles import Fields
from mpjax._tools.inspection.matmul_index import OUTSIDE, MatmulIndex
from mpjax._training import has_heads_to_prepare, with_prepared_heads


class Subject:
    """A call taken apart. Whatever is no array is passed on as it is.

    The caller's objects are never handed to the loss function, so they stay as they were.

    Attributes:
        parameters: What is differentiated, as it is stored.
        inputs: Every other array, starting with the parameters that have no gradient.
        weights: The parameters, and then those that have no gradient, such as integers.
        owners: The path of each weight's module.
        is_abstract: Whether any array is only a shape.
    """

    def __init__(self, loss_fn: Callable[..., Any], model: Any, args: tuple[Any, ...]) -> None:
        tree, join, owner = _split(model, args)
        structure: Any
        leaves, structure = jax.tree.flatten_with_path(tree)
        values = [leaf for _, leaf in leaves]
        shapes = {i for i, x in enumerate(values) if isinstance(x, jax.ShapeDtypeStruct)}
        arrays = [i for i, x in enumerate(values) if is_traced(x) or i in shapes]
        if any(isinstance(values[i], jax.core.Tracer) for i in arrays):
            raise TypeError(
                "inspect and tune read values, so they cannot run under jax.jit or another "
                "transform. Call them outside it: they compile what they need."
            )
        owners = {i: path for i in arrays if (path := owner(leaves[i][0])) is not None}
        floating = (i for i in owners if jnp.issubdtype(values[i].dtype, jnp.inexact))
        trained = [i for i in floating if not is_in_frozen(leaves[i][0])]
        others = sorted(set(arrays) - set(trained), key=lambda i: (i not in owners, i))
        if not trained:
            raise ValueError(
                "The model has no floating parameters, so it has no gradient to measure."
            )

        def call(prepare: Callable[[Any], Any], *arrays: Any) -> jax.Array:
            given = dict(zip([*trained, *others], arrays, strict=True))
            model, args = join(structure.unflatten(given.get(i, x) for i, x in enumerate(values)))
            return _checked(loss_fn(prepare(model), *args))

        self.model, self._call, self.is_abstract = model, call, bool(shapes)
        self.parameters, self.inputs = [values[i] for i in trained], [values[i] for i in others]
        self.weights = [*self.parameters, *self.inputs][: len(owners)]
        self.owners = [owners[i] for i in (*trained, *others) if i in owners]

    def assign_owners_by_use(self, traced: Graph) -> None:
        """Gives each weight of a plain function the path at which it first meets the data."""
        data, count = frozenset({-1}), len(self.weights)
        seeds = [frozenset({i}) if i < count else data for i in range(len(traced.inputs))]

        def sources_of(node: Node, facts: flow.Facts[frozenset[int]]) -> frozenset[int]:
            joined = facts.union(node.inputs)
            return data if data <= joined or node.name in kinds.MATMULS else joined

        sources = flow.forward(traced, seeds, frozenset[int](), sources_of)
        owners: dict[int, str] = {}
        for node, _ in traced.walk():
            path = node.record.module
            if path is not None and not node.bodies and sources_of(node, sources) == data:
                owners = dict.fromkeys(sources.union(node.inputs), path) | owners
        self.owners = [owners.get(position, OUTSIDE) for position in range(count)]

    def index(self, fused: Graph) -> MatmulIndex:
        """Indexes a trace, with each attention opened into its matmuls."""
        return MatmulIndex(inline(fused, _opened), len(self.weights))

    def trace(
        self, policy: PrecisionPolicy, prepare: Callable[[Any], Any] = lambda model: model
    ) -> Graph:
        """Traces `(*parameters, *inputs, scale) -> (loss, *gradients)`, as `value_and_grad` would.

        Args:
            policy: Says how wide the gradients are.
            prepare: Turns the model into the one that the loss function gets.
        """

        def loss_of(parameters: Any, inputs: Any) -> jax.Array:
            return widen(self._call(prepare, *parameters, *inputs), policy)

        def both_passes(fn: Any, parameters: Any, inputs: Any, scale: jax.Array) -> Any:
            def scaled(wide: Any) -> tuple[jax.Array, jax.Array]:
                loss = fn(wide, inputs)
                return loss * scale.astype(loss.dtype), loss

            gradients, loss = jax.grad(scaled, has_aux=True)(widen(parameters, policy))
            return loss, [gradient / scale.astype(gradient.dtype) for gradient in gradients]

        def trace_with(fn: Any) -> Graph:
            args = self.parameters, self.inputs, jax.ShapeDtypeStruct((), jnp.float32)
            return read(jax.make_jaxpr(both_passes, static_argnums=0)(fn, *args))

        with filter_warnings("ignore", OwnDtypeWarning, PerformanceWarning):  # The report has them.
            if has_heads_to_prepare(step := trace_with(loss_of)):
                step = trace_with(with_prepared_heads(loss_of, has_nnx=False))
        return _on_copies_of_refs(step) if step.uses_refs() else step


def _on_copies_of_refs(step: Graph) -> Graph:
    """`step` with copies of the refs that it closes over, so that each run starts from the same."""

    def on_copies(*args: Any) -> list[Any]:
        consts = {v: jax.new_ref(x[...]) if is_ref(v) else x for v, x in step.consts.items()}
        return replay(step.replace(consts=consts), args, bind)

    return trace(on_copies, [var.aval for var in step.inputs], keeps_ambient_precision=True)[0]


def _checked(loss: Any) -> jax.Array:
    is_array = isinstance(loss, jax.Array)
    if is_array and loss.ndim == 0 and jnp.issubdtype(loss.dtype, jnp.floating):
        return loss
    found = jax.typeof(loss).str_short() if is_array else type(loss).__name__
    hint = " Drop all but the loss." if isinstance(loss, tuple) else ""
    raise TypeError(f"The loss function must return a floating scalar, not {found}.{hint}")


def _opened(node: Node) -> Graph | None:
    """Each attention as one block. Calls keep their own, fused, jaxprs."""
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


def check_order(name: str, loss_fn: Any, model: Any) -> None:
    is_model = not is_function(model) or (callable(model) and not isinstance(model, type))
    if not callable(loss_fn) or not is_model or _is_swapped(loss_fn, model):
        raise TypeError(
            f"Write mpjax.{name}(loss_fn, model, *args), with a function and then a module, a "
            "transformed Haiku function or a plain one. Got "
            f"{type(loss_fn).__name__} and {type(model).__name__}."
        )


def _is_swapped(loss_fn: Any, model: Any) -> bool:
    """A loss may be a module too, but then it is not the one under a policy."""
    if is_equinox(loss_fn):  # As is what `eqx.filter_jit` returns.
        return plan_of(loss_fn) is not None and read_plan(model) is None
    return is_function(model) and (not is_function(loss_fn) or read_plan(loss_fn) is not None)


def is_function(model: Any) -> bool:
    return adapter_for(model) is None


def read_plan(model: Any) -> Plan | None:
    """The policy and the rules that `wrap` or `autocast` was given."""
    found = is_function(model) and taken_apart(model)
    return found[0].plan if found else plan_of(model)


def under(model: Any, policy: PrecisionPolicy, rules: Mapping[Any, Any]) -> Any:
    """`model` under `policy` in place of any that it had, with its paths marked in a trace."""
    if not is_function(model):
        return wrap(model, policy, rules)
    plan = make_plan(policy, rules, None)
    settings, fn = taken_apart(model) or (Settings(plan, Fields()), model)
    return dataclasses.replace(settings, plan=plan, marks_paths=True).around(fn)


def line_template(model: Any) -> str:
    """The call that puts `model` under a policy, for `line_to_paste`."""
    if not is_function(model):
        return "mpjax.wrap(model, {})"
    found = taken_apart(model)
    fields = ", fields=fields" if found and found[0].roles != Fields() else ""
    return f"mpjax.autocast(fn, {{}}{fields})"
