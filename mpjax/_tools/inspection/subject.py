"""A loss function, its model and its arguments, as a pure function of arrays."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Graph
from mpjax._jaxpr.tracing import is_traced
from mpjax._modules.rules import OwnDtypeWarning
from mpjax._policy.policy import PrecisionPolicy
from mpjax._tools.inspection.opening import open_attention


@dataclasses.dataclass(frozen=True)
class Subject:
    """The caller's objects are never handed to the loss function, so they stay as they were.

    Attributes:
        parameters: What is differentiated, as it is stored.
        owners: The path of each parameter's module.
        frozen: The parameters that have no gradient, such as integers, with their owners.
        inputs: Every other array.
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

        def scaled_loss(parameters: Any, inputs: Any, scale: jax.Array) -> tuple[Any, Any]:
            model, args = self._rebuild(parameters, inputs)
            loss = widen(_checked(self._loss_fn(prepare(model), *args)))
            return loss * scale.astype(loss.dtype), loss

        def widen(x: jax.Array) -> jax.Array:
            return x.astype(policy.wide_dtype(x.dtype)) if jnp.isrealobj(x) else x

        def both_passes(parameters: Any, inputs: Any, scale: jax.Array) -> Any:
            wide = [widen(parameter) for parameter in parameters]
            gradients, loss = jax.grad(scaled_loss, has_aux=True)(wide, inputs, scale)
            return loss, [gradient / scale.astype(gradient.dtype) for gradient in gradients]

        scale = jax.ShapeDtypeStruct((), jnp.float32)
        with warnings.catch_warnings(action="ignore", category=OwnDtypeWarning):  # The report says.
            traced = jax.make_jaxpr(both_passes)(self.parameters, self.inputs, scale)
        return read(traced)


def read_subject(loss_fn: Any, model: Any, args: tuple[Any, ...]) -> Subject:
    """Takes a call apart. Whatever is no array is passed on as it is."""
    if isinstance(model, nnx.Module):
        graph, trained, *state = nnx.split(model, nnx.Param, ..., graph=True)
        others: Any = (state, args)

        def join(trained: Any, others: Any) -> tuple[Any, tuple[Any, ...]]:
            return nnx.merge(graph, trained, *others[0]), others[1]

    else:
        trained, others, join = _split_linen(model, args)

    structure: Any
    leaves, structure = jax.tree.flatten_with_path((trained, others))
    values = [leaf for _, leaf in leaves]
    arrays = [
        i for i, x in enumerate(values) if is_traced(x) or isinstance(x, jax.ShapeDtypeStruct)
    ]
    if any(isinstance(values[i], jax.core.Tracer) for i in arrays):
        raise TypeError(
            "inspect and tune read values, so they cannot run under jax.jit or another transform. "
            "Call them outside it: they compile what they need."
        )
    owners = {i: _owner(leaves[i][0][1:]) for i in arrays if leaves[i][0][0].idx == 0}
    moving = [i for i in owners if jnp.issubdtype(values[i].dtype, jnp.inexact)]
    still = sorted(set(arrays) - set(moving))
    if not moving:
        raise ValueError("The model has no floating parameters, so it has no gradient to measure.")

    def rebuild(parameters: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        given = dict(zip([*moving, *still], [*parameters, *inputs], strict=True))
        return join(*structure.unflatten(given.get(i, value) for i, value in enumerate(values)))

    return Subject(
        [values[i] for i in moving],
        [owners[i] for i in moving],
        [(owners[i], values[i]) for i in still if i in owners],
        [values[i] for i in still],
        loss_fn,
        rebuild,
    )


def _split_linen(model: Any, args: tuple[Any, ...]) -> tuple[Any, Any, Callable[..., Any]]:
    if not args or not isinstance(args[0], Mapping):
        found = type(args[0]).__name__ if args else "nothing"
        raise TypeError(
            "For a linen model, the argument after it must be its variables, as `init` returns "
            f"them, and the loss function is loss_fn(model, variables, ...). Got {found}."
        )
    variables: Any = args[0]
    if "params" not in variables:  # The parameters alone.
        return variables, args[1:], lambda trained, rest: (model, (trained, *rest))

    def join(trained: Any, others: Any) -> tuple[Any, tuple[Any, ...]]:
        return model, (type(variables)({**others[0], "params": trained}), *others[1])

    state = {name: value for name, value in variables.items() if name != "params"}
    return variables["params"], (state, args[1:]), join


def _owner(path: Sequence[Any]) -> str:
    names = [str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey)]
    return "/".join(names[:-1])


def _checked(loss: Any) -> jax.Array:
    is_array = isinstance(loss, jax.Array)
    if is_array and loss.ndim == 0 and jnp.issubdtype(loss.dtype, jnp.floating):
        return loss
    found = jax.typeof(loss).str_short() if is_array else type(loss).__name__
    hint = " Drop all but the loss." if isinstance(loss, tuple) else ""
    raise TypeError(f"The loss function must return a floating scalar, not {found}.{hint}")
