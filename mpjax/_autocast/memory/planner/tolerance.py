"""Whether a backward pass can start from a rounded copy of a value.

It can if each step that the copy reaches is known to be smooth, or to read only a sign that the
copy keeps. Any other, such as a comparison, a cast to an integer or a sine, must see what the
forward pass saw. So must all that reads a wide value with an offset taken from it.
"""

import enum
from collections.abc import Collection
from typing import Any

import numpy as np

from mpjax._autocast.memory.planner.offers import Offer
from mpjax._autocast.precision.facts import Demand
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import Graph, Node, Var, dtype_of, is_float
from mpjax._jaxpr.matching import constant
from mpjax._ops.copies import F16, INT8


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


def tolerates(
    graph: Graph, var: Var, offer: Offer, exact: Collection[Var], needs_exact: Collection[Var]
) -> bool:
    """Whether all that `graph` computes from `var` bears this way to save it.

    The `exact` values are not computed from the copy, and those that are `needs_exact` must not be.
    """
    if offer.copy is None or offer.is_exact:
        return True
    first = _Error.ABSOLUTE if offer.copy.is_centred else _Error.RELATIVE

    def step(node: Node, errors: flow.Facts[_Error]) -> list[_Error]:
        error = _error_of_result(offer, node, errors)
        return [first if x is var else _Error.NONE if x in exact else error for x in node.outputs]

    seeds = [first if each is var else _Error.NONE for each in graph.inputs]
    errors = flow.forward(graph, seeds, _Error.NONE, step)
    return not errors.union(needs_exact) and _bears(graph, errors, offer)


def _bears(graph: Graph, errors: flow.Facts[_Error], offer: Offer) -> bool:
    for node in graph.nodes:
        error = errors.union(node.inputs)
        if has_rule(node):  # JAX's own are activations. An author's rule may do anything.
            is_safe = not error or (error == _Error.MIXED and bool(kinds.jax_rule(node)))
        elif node.name == "while":
            is_safe = not error
        elif node.bodies:  # The copy may be of a value that is made in one.
            is_safe = all(_bears(body, errors, offer) for body in node.bodies)
        else:
            is_safe = not error or _is_safe(graph, node, errors, offer)
        if not is_safe:
            return False
    return True


def _error_of_result(offer: Offer, node: Node, errors: flow.Facts[_Error]) -> _Error:
    error = _Error.NONE if node.name == "amax" else errors.union(node.inputs)  # It is saved.
    if not error or _Error.CANCELLED in error:
        return error
    # A layer's result that cancels the value has an error of the copy's size already.
    has_layer = _Error.MIXED in errors.of(node.inputs)
    if not offer.is_rounded and node.name in _CANCELLING and not has_layer:
        return _Error.CANCELLED
    # Under wide compute it has not, and a loss may take a small difference from a target.
    if (
        offer.demands
        and node.name in kinds.ADDITIONS
        and Demand.MATMUL not in offer.demands[node.result]
    ):
        return _Error.CANCELLED
    if node.name in _MIXING:
        return _Error.MIXED
    if node.name in _SHIFTING or node.name == "log":
        return _Error.MIXED if has_layer else _Error.ABSOLUTE
    return error


def _is_safe(graph: Graph, node: Node, errors: flow.Facts[_Error], offer: Any) -> bool:
    name, error, is_int8 = node.name, errors.union(node.inputs), offer.copy.dtype == INT8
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
        has_scale = offer.copy.dtype in (INT8, F16)  # Under one, a row's small values lose digits.
        return near_zero in (_Error.MIXED if has_scale else _Error.MIXED | _Error.RELATIVE)
    if name in _SCALING or name in _SHIFTING or name in _MIXING:
        return True
    is_at_zero = len(node.inputs) == 1 or any(constant(graph, x) == 0 for x in node.inputs)
    if name in ("eq", "ne"):
        return is_at_zero and error == _Error.RELATIVE
    if name in _KINKED and is_at_zero:  # A wide forward pass has put no value on the wrong side.
        return error == _Error.RELATIVE if offer.demands else _Error.ABSOLUTE not in error
    is_extreme = name in kinds.EXTREMES or name in kinds.POOLS
    # Eight bits make many ties, and the gradient would go to another element than was chosen.
    bears_ties = not (is_int8 or offer.demands)
    return error == _Error.MIXED and (name in _CONTINUOUS or (is_extreme and bears_ties))
