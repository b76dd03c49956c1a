"""Keeping the loss scale out of the answer where a backward pass is not linear.

JAX's own backward passes are linear in their cotangents, so a scaled loss gives scaled gradients.
A `custom_vjp` rule may clip its cotangent, or add a term of its own. So each value of the step is
either *scaled*, which is its true value times the loss scale, or true. A step that is not known
to commute with the scale is handed true values, and a true term is scaled where it joins the rest.
A ref holds scaled values only if the step makes it and sees all its uses.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpjax._jaxpr import compat, flow, kinds
from mpjax._jaxpr.control import CONTROL, ref_links
from mpjax._jaxpr.graph import Atom, Graph, Node, dtype_of, is_inexact, is_ref
from mpjax._jaxpr.reentry import can_reenter, reenter
from mpjax._jaxpr.replay import bind, replay
from mpjax._jaxpr.tracing import trace

# Scaling all their floating operands scales their floating results, and changes no other.
_HOMOGENEOUS = (kinds.COPIES | kinds.LINEAR) - {"iota", "optimization_barrier"} | kinds.names(
    "select_n scatter-add scatter-sub psum psum_invariant reduce_scatter real imag complex conj "
    "fft with_gradient_of max min abs clamp reduce_max reduce_min lt le gt ge eq ne is_finite "
    "vary_unreduced_cast reduced_vary_cast unreduced_psum unreduced_reduce_scatter "
    "mpjax_materialize"
)
_LINEAR = kinds.names(
    "triangular_solve mpjax_attention_gradient mpjax_attention_tangent mpjax_frozen_linear"
)
_POSITIONAL = kinds.names("optimization_barrier wait")  # Each result is one operand.
_OF_REFS = kinds.names("new_ref empty_ref get swap addupdate freeze free_ref")


def with_true_cotangents(step: Graph, gradients: int) -> Graph:
    """`step`, whose one input is the loss scale, and whose first so many outputs are gradients."""
    scaling = _Scaling(step, gradients)
    if not scaling.has_work:
        return step
    return trace(scaling.run, [step.inputs[0].aval], keeps_ambient_precision=True)[0].pruned()


class _Scaling:
    """Which values of a step are scaled."""

    def __init__(self, step: Graph, gradients: int) -> None:
        self._step, self._gradients = step, gradients
        self._own_refs = _own_refs(step)
        self._is_scaled = flow.forward(step, [True], False, self._of_results)
        self._is_nonzero = flow.forward(step, [True], False, _may_be_nonzero, _is_nonzero_constant)
        self._needs_work = functools.cache(self._find_work)

    @property
    def has_work(self) -> bool:
        is_lacking = any(self._differs(x, True) for x in self._step.outputs[: self._gradients])
        return is_lacking or any(map(self._needs_work, self._step.nodes))

    def run(self, scale: Any) -> list[Any]:
        def converted(x: Any, atom: Atom, has: bool, wants: bool) -> Any:
            if has == wants or not (is_inexact(atom) and self._is_nonzero[atom]):
                return x
            dtype = dtype_of(atom)
            wide = jnp.promote_types(dtype, np.float32)
            factor = (scale if wants else 1 / scale).astype(wide)
            return compat.times(jnp.asarray(x).astype(wide), factor).astype(dtype)

        def run_body(node: Node, body: Graph, *args: Any) -> list[Any]:
            results = replay(body, args, apply)
            has, wants = self._is_scaled.of(body.outputs), self._leaving(node, body)
            return list(map(converted, results, body.outputs, has, wants))

        def apply(node: Node, operands: list[Any]) -> Sequence[Any]:
            if not self._needs_work(node):
                return bind(node, operands)
            taken, given = self._plan(node)
            has = self._is_scaled.of(node.inputs)
            operands = list(map(converted, operands, node.inputs, has, taken))
            if can_reenter(node):
                results = reenter(node, operands, functools.partial(run_body, node))
            else:
                _warn_if_f16_is_unscaled(node)
                results = bind(node, operands)
            wants = self._is_scaled.of(node.outputs)
            return list(map(converted, results, node.outputs, given, wants))

        outputs = self._step.outputs
        wanted = [position < self._gradients for position in range(len(outputs))]
        results = replay(self._step, [scale], apply)
        return list(map(converted, results, outputs, self._is_scaled.of(outputs), wanted))

    def _of_results(self, node: Node, is_scaled: flow.Facts[bool]) -> Any:
        operands = tuple(is_scaled[x] and self._may_be_scaled(x) for x in node.inputs)
        if node.name in _POSITIONAL or (len(node.outputs) > 1 and _passes_operands_on(node)):
            # Scaled beside a cotangent, an activation could overflow.
            found = operands[: len(node.outputs)]
        else:
            found = (any(operands),) * len(node.outputs)
        pairs = zip(node.outputs, found, strict=True)
        return [yes and self._may_be_scaled(var) for var, yes in pairs]

    def _may_be_scaled(self, atom: Atom) -> bool:
        return is_inexact(atom) or (is_ref(atom) and atom in self._own_refs)

    def _differs(self, atom: Atom, is_scaled: bool) -> bool:
        return is_inexact(atom) and self._is_scaled[atom] != is_scaled and self._is_nonzero[atom]

    def _find_work(self, node: Node) -> bool:
        if node.name == "custom_linear_solve":  # Its steps are not linear, but its result is.
            return False
        if node.bodies:
            links = (link for kind in CONTROL[node.name].links(node) for link in kind)
            return any(self._differs(x, self._is_scaled[target]) for x, target in links) or any(
                self._needs_work(inner) for body in node.bodies for inner in body.nodes
            )
        atoms = (*node.inputs, *node.outputs)
        if not self._is_scaled.union(atoms):
            return False
        taken, given = self._plan(node)
        return any(map(self._differs, atoms, (*taken, *given)))

    def _plan(self, node: Node) -> tuple[Sequence[bool], Sequence[bool]]:
        """Which operands `node` is to be handed scaled, and which of its results then are."""
        has, count = self._is_scaled.of(node.inputs), len(node.outputs)
        if can_reenter(node):
            entering = CONTROL[node.name].links(node).entering
            # Each operand has one variable in the last body, but for an index or a loop's test.
            inside = self._is_scaled.of(node.bodies[-1].inputs) if entering else ()
            return (*has[: len(has) - len(inside)], *inside), self._leaving(node, node.bodies[-1])
        if node.name in _POSITIONAL:
            return has, has[:count]
        if node.name in _OF_REFS:
            (ref,) = filter(is_ref, (*node.inputs, *node.outputs))
            is_scaled = self._is_scaled[ref] and ref in self._own_refs
            return [is_scaled] * len(has), [is_scaled] * count
        if not any(has) or node.bodies:
            taken = [False] * len(has)
        elif _is_homogeneous(node):
            taken = [True] * len(has)
        elif node.name in ("mul", *kinds.MATMULS):
            taken = [position == has.index(True) for position in range(len(has))]
        elif node.name in ("div", "select_and_scatter_add"):
            taken = [has[0], False]
        elif _is_linear(node) and not (node.name == "triangular_solve" and has[0]):
            taken = list(has)
        else:
            taken = [False] * len(has)
        return taken, [any(taken)] * count

    def _leaving(self, node: Node, body: Graph) -> list[bool]:
        """Which outputs of one of its bodies are to be scaled. A loop's test gives a boolean."""
        scaled = list(self._is_scaled.of(node.outputs))
        for position, (_, carried) in enumerate(CONTROL[node.name].links(node).repeating):
            scaled[position] = self._is_scaled[carried]
        return scaled if body is node.bodies[-1] or node.name != "while" else [False]


def _own_refs(step: Graph) -> set[Atom]:
    """The refs that `step` makes and only reads and writes, by their variables in each body."""
    made_as: dict[Atom, Atom] = {}
    escaped: set[Atom | None] = set()
    for node, _ in step.walk():
        if node.name in _OF_REFS:
            made_as.update((ref, ref) for ref in filter(is_ref, node.outputs))
        elif can_reenter(node):
            made_as.update((new, made_as[ref]) for new, ref in ref_links(node) if ref in made_as)
        else:
            escaped.update(map(made_as.get, filter(is_ref, node.inputs)))
    return {ref for ref, first in made_as.items() if first not in escaped}


def _is_homogeneous(node: Node) -> bool:
    if node.name == "convert_element_type":
        return is_inexact(node.result)
    fill = node.params.get("fill_value")
    return node.name in _HOMOGENEOUS and (fill is None or not _is_nonzero_constant(fill))


def _is_linear(node: Node) -> bool:
    """An opaque kernel on f16 is taken for a backward pass, which needs the scale."""
    is_kernel = kinds.is_kernel(node) and node.name != "io_callback"  # That hands its values out.
    return node.name in _LINEAR or (is_kernel and _has_unscaled_f16(node))


def _has_unscaled_f16(node: Node) -> bool:
    """Whether it reads or writes the model's own f16, which has no scale but the loss's."""
    return any(dtype_of(atom) == np.float16 for atom in (*node.inputs, *node.outputs))


def _passes_operands_on(node: Node) -> bool:
    """Whether it looks as a barrier does. That only chooses a range, so a guess is safe."""
    types = [[(x.aval.str_short()) for x in each] for each in (node.inputs, node.outputs)]
    is_alike = types[0][: len(node.outputs)] == types[1]
    return node.name in _POSITIONAL or (is_alike and not _is_linear(node))


def _is_nonzero_constant(value: Any) -> bool:
    """Whether a scale could change it, as it does not zero, infinity or NaN."""
    if getattr(value, "ndim", 0) or not isinstance(value, float | int | np.generic | np.ndarray):
        return True
    return bool(value != 0 and np.isfinite(np.asarray(value)))


def _may_be_nonzero(node: Node, is_nonzero: flow.Facts[bool]) -> Any:
    if node.name in _POSITIONAL:
        return list(is_nonzero.of(node.inputs[: len(node.outputs)]))
    floats = list(filter(is_inexact, node.inputs))
    if node.name in ("mul", *kinds.MATMULS):
        return all(is_nonzero.of(node.inputs[:2]))
    return not (floats and _is_homogeneous(node)) or is_nonzero.union(floats)


def _warn_if_f16_is_unscaled(node: Node) -> None:
    inside = (inner for body in node.bodies for inner, _ in body.walk())
    if any(inner.name == "matmul" and _has_unscaled_f16(inner) for inner in inside):
        warnings.warn(
            f"A custom_vjp rule that is not linear in its cotangent runs inside a `{node.name}` at "
            f"{compat.source_line(node.traceback)}, where the loss scale cannot be passed in. All "
            "of that call runs unscaled, so small gradients may underflow in its own casts to "
            "f16. Remove those casts, or take the rule out of the call.",
            stacklevel=2,
        )
