"""Whether a backward pass can start from a rounded copy of a value.

It can if each step that the copy reaches is known to be smooth, or to read only a sign that the
copy keeps. Any other, such as a comparison, a cast to an integer or a sine, must see what the
forward pass saw. So must all that reads a wide value with an offset taken from it.
"""

import enum
from collections.abc import Collection

import numpy as np

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import Graph, Node, Var, dtype_of, is_float
from mpjax._jaxpr.matching import constant
from mpjax._ops.copies import INT8, Copy


class _Error(enum.Flag):
    """How a value that is computed from the copy differs from the forward pass's."""

    NONE = 0
    RELATIVE = enum.auto()  # By a small factor, so signs and zeros are kept.
    ABSOLUTE = enum.auto()  # By a small term, which may be all of a small value.
    MIXED = enum.auto()  # As a matmul's or a norm's result does from rounding its operands.
    CANCELLED = enum.auto()  # By a term that may be far larger than the value.


# The rows of the table of primitives, by what they do to an error.
_SCALING = (kinds.COPIES | kinds.CASTS | kinds.FACTORS | kinds.POWERS - {"one_minus_square"}) | {
    *("select_n", "tanh", "erf", "and", "or", "not", "with_gradient_of", "round_cotangent"),
    *("kept_narrow", "amax"),
}
_LAYERS = kinds.MATMULS | {"norm", "attention"}
_MIXING = _LAYERS | kinds.SUMS | kinds.SCATTERED_SUMS
_SHIFTING = kinds.ADDITIONS | kinds.RUNNING_SUMS | {"logistic", "erfc"}
_CANCELLING = kinds.ADDITIONS | kinds.RUNNING_SUMS | _MIXING - _LAYERS | {"log"}
_KINKED = {"abs", "sign", "relu", "max", "min", "lt", "le", "gt", "ge"}  # At zero, or at a tie.
_CONTINUOUS = kinds.EXPONENTIALS | {"expm1", "log1p", "softmax", "clamp", "is_finite", "max", "min"}


def tolerates_copy(
    graph: Graph,
    var: Var,
    copy: Copy,
    is_rounded: bool,
    exact: Collection[Var] = (),
    needs_exact: Collection[Var] = (),
) -> bool:
    """Whether all that `graph` computes from `var` bears this copy of it.

    `is_rounded` says that `var` is worth only 16 bits' digits, whatever its dtype. The `exact`
    values are not computed from the copy, and those that are `needs_exact` must not be.
    """
    first, is_int8 = _Error.ABSOLUTE if copy.is_centred else _Error.RELATIVE, copy.dtype == INT8

    def step(node: Node, errors: flow.Facts[_Error]) -> list[_Error]:
        error = _error_of_result(not is_rounded, node, errors)
        return [first if x is var else _Error.NONE if x in exact else error for x in node.outputs]

    seeds = [first if each is var else _Error.NONE for each in graph.inputs]
    errors = flow.forward(graph, seeds, _Error.NONE, step)

    def bears(graph: Graph) -> bool:
        for node in graph.nodes:
            if not (error := errors.union(node.inputs)):
                continue
            if has_rule(node):  # JAX's own are activations. An author's rule may do anything.
                is_safe = error == _Error.MIXED and any(kinds.jax_function(node))
            elif node.bodies:
                is_safe = node.name != "while" and all(map(bears, node.bodies))
            else:
                is_safe = _is_safe(graph, node, errors, is_int8)
            if not is_safe:
                return False
        return True

    return not errors.union(needs_exact) and bears(graph)


def _error_of_result(is_of_wide: bool, node: Node, errors: flow.Facts[_Error]) -> _Error:
    error = _Error.NONE if node.name == "amax" else errors.union(node.inputs)  # It is saved.
    if not error or _Error.CANCELLED in error:
        return error
    # A layer's result that cancels the value has an error of the copy's size already.
    has_layer = _Error.MIXED in errors.of(node.inputs)
    if is_of_wide and node.name in _CANCELLING and not has_layer:
        return _Error.CANCELLED
    if node.name in _MIXING:
        return _Error.MIXED
    if node.name in _SHIFTING or node.name == "log":
        return _Error.MIXED if has_layer else _Error.ABSOLUTE
    return error


def _is_safe(graph: Graph, node: Node, errors: flow.Facts[_Error], is_int8: bool) -> bool:
    name, error = node.name, errors.union(node.inputs)
    if not all(is_float(var) or dtype_of(var) == np.bool_ for var in node.outputs):
        return False
    if name == "convert_element_type" and not is_float(node.result):
        return error == _Error.RELATIVE
    if _Error.CANCELLED in error:
        return name in kinds.LINEAR
    if name == "attention":  # It may compare a mask with zero, and its scores need 16 bits.
        return errors.union(node.inputs[0 if is_int8 else 3 :]) in _Error.MIXED
    divisors = node.inputs[1:] if name == "div" else node.inputs * (node.params.get("y", 0) < 0)
    if near_zero := error if name in kinds.STEEP_AT_ZERO else errors.union(divisors):
        return near_zero in (_Error.MIXED if is_int8 else _Error.MIXED | _Error.RELATIVE)
    if name in _SCALING or name in _SHIFTING or name in _MIXING:
        return True
    is_at_zero = len(node.inputs) == 1 or any(constant(graph, x) == 0 for x in node.inputs)
    if name in ("eq", "ne"):
        return is_at_zero and error == _Error.RELATIVE
    if name in _KINKED and is_at_zero:
        return _Error.ABSOLUTE not in error
    is_extreme = name in kinds.EXTREMES or name in kinds.POOLS
    # Eight bits make many ties, and the gradient would go to another element than was chosen.
    return error == _Error.MIXED and (name in _CONTINUOUS or (is_extreme and not is_int8))
