"""Whether one matmul goes narrow, and why. `_CONDITIONS` is the rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._autocast.context import Context, changes_no_bit
from mpjax._autocast.precision.facts import CHOOSING, Demand, Origin
from mpjax._autocast.precision.forms import Form, holds_vectors
from mpjax._autocast.precision.origins import is_long
from mpjax._autocast.precision.precedents import repeats_a_layer, wide_reason_by_precedent
from mpjax._formats import Precision
from mpjax._jaxpr.graph import Node, dtype_of, is_float, is_inexact, is_narrow, shape_of
from mpjax._jaxpr.record import Reason
from mpjax._ops.dot_axes import Side, sides_of, size_of
from mpjax._ops.matmul import HIGHEST
from mpjax._ops.quantized.support import is_wide_enough
from mpjax._policy import PrecisionPolicy

FEWEST_TERMS = 16  # In each sum. No 16-bit matrix unit takes fewer at a time.
ALIGNMENT = 8  # A short sum of another length, as over 19 or 27 lattice directions, is thin too.
FEWEST_CHANNELS = 8  # That a convolution writes from each group, or that attention averages.
MOST_CHOICES = 1024  # Of a router. A language model's head has more.
MOST_CODES = 16384  # Of a codebook.

_WIDE = (Precision.FP32, Precision.FP64)
_CANCELLED_OR_SHIFTED = Demand.CANCELLED | Demand.SHIFTED

DEFAULTS = (None, (lax.Precision.DEFAULT,) * 2, lax.DotAlgorithmPreset.DEFAULT)
# What a narrow matmul does anyway. JAX's attention asks for these.
_ALGORITHMS = {
    "bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32,
    "float16": lax.DotAlgorithmPreset.F16_F16_F32,
}


@dataclasses.dataclass(frozen=True)
class Kept:
    """A matmul that stays JAX's own.

    Attributes:
        precision: Its `precision` parameter.
        dtype: If set, the operands are cast to it, and the result is cast back.
    """

    reason: Reason
    precision: Any
    dtype: Any = None


@dataclasses.dataclass(frozen=True)
class Narrowed:
    reason: Reason
    precision: Precision


@dataclasses.dataclass(frozen=True)
class Site:
    """A matmul, with all that its precision depends on. The batch size is no part of that.

    Attributes:
        context: The program's, with the policy that holds here.
        origins: What each of its two operands derives from.
        demand: That on its result.
    """

    node: Node
    context: Context
    origins: tuple[Origin, ...]
    demand: Demand
    form: Form

    @property
    def policy(self) -> PrecisionPolicy:
        return self.context.policy

    @property
    def weight(self) -> int | None:
        """Which operand is the weight. Of two that may be, it is the right one."""
        if self.form is not Form.LAYER or self.is_attention:
            return None
        return next((i for i in (1, 0) if self.context.is_weight(self.origins[i])), None)

    @property
    def has_parameter(self) -> bool:
        """Whether an operand is known to be a weight."""
        return any(map(self.context.is_parameter, self.origins))

    @property
    def is_attention(self) -> bool:
        if self.has_parameter or repeats_a_layer(self.node, self.context.precedents):
            return False
        return Demand.ATTENTION in self.demand or self._mixes_values

    @property
    def is_layer(self) -> bool:
        """Whether it has a weight that maps features to others. Labels are no such weight."""
        if self.weight is None:
            return False
        return self.context.knows_parameters or bool(self._sides[self.weight].free)

    @property
    def is_router(self) -> bool:
        """Whether it is small, and makes a discrete choice.

        A network's head does not count for being sampled from, since it must give the same logits
        in a method that does not sample.
        """
        follows_a_layer = Origin.MATMUL in self.origins[0] | self.origins[1]
        if self.demand & CHOOSING == Demand.SAMPLED and follows_a_layer:
            return False
        most = MOST_CODES if Demand.NEAREST in self.demand else MOST_CHOICES
        return bool(self.demand & CHOOSING) and _is_below(self._outputs, most + 1)

    @property
    def could_go_narrow(self) -> bool:
        return all(holds(self) for holds, _ in _CONDITIONS)

    @property
    def may_be_fused_wide(self) -> bool:
        """Whether it is attention under f32 or f64 that a 16-bit policy would narrow."""
        is_wide = self.policy.compute_precision in _WIDE and not changes_no_bit(self.policy)
        return is_wide and self.is_attention and self.could_go_narrow

    @property
    def may_be_split(self) -> bool:
        """Whether it is a layer that tensor cores take. cuDNN sums no 16-bit products into f32."""
        is_dot = self.node.op is not lax.conv_general_dilated_p
        return is_dot and self.is_layer and not (self._is_thin or self.is_router)

    @property
    def widths(self) -> tuple[int, ...]:
        """The inputs and outputs of a dot's weight, or of one expert's. Empty if it has none."""
        if self.weight is None or self.node.op is lax.conv_general_dilated_p:
            return ()
        widths = self._terms, self._columns(self.weight)
        # Symbolic sizes, under `jax.export`, belong to data and not to weights.
        return widths if all(isinstance(width, int) for width in widths) else ()

    @property
    def is_cast(self) -> bool:
        """Whether its author narrowed its operands."""
        floats = list(filter(is_float, self.node.inputs[:2]))
        return bool(floats) and all(map(is_narrow, floats))

    def choose(self, is_requested_wide: bool = False) -> Kept | Narrowed:
        node, policy, asked = self.node, self.policy, self.node.params["precision"]
        operands = node.inputs[:2]
        is_moot = asked == HIGHEST and self.may_be_fused_wide and self._is_in_compute_dtype
        if asked not in (*DEFAULTS, _ALGORITHMS.get(policy.compute_dtype.name)) and not is_moot:
            return Kept(Reason.ASKED_PRECISION, asked)
        if node.params.get("reduction_order") is not None:
            return Kept(Reason.ASKED_ORDER, HIGHEST)
        if policy.is_off:
            return Kept(Reason.POLICY_OFF, asked or self.context.ambient_precision)
        if not any(map(is_inexact, operands)):
            return Kept(Reason.INTEGERS, asked)
        floats = {dtype_of(atom) for atom in operands if is_float(atom)}
        if self.is_cast and floats != {policy.compute_dtype}:
            return Kept(Reason.AUTHOR_CAST, asked)
        if reason := self._reason_to_stay_wide():
            return Kept(reason, asked if self.is_cast else HIGHEST)

        precision = policy.compute_precision
        if precision in _WIDE:
            dtype = None if self._is_in_compute_dtype else policy.compute_dtype
            return Kept(Reason.POLICY_WIDE, HIGHEST, dtype)
        if is_requested_wide and not self.is_cast:
            return Kept(Reason.WRITTEN_IN_F32, HIGHEST)
        if reason := next((reason for holds, reason in _CONDITIONS if not holds(self)), None):
            return Kept(reason, asked if self.is_cast else HIGHEST)
        if precision.is_scaled and not self._can_be_quantized():
            precision = Precision.BF16
        if self.is_attention:
            return Narrowed(Reason.ATTENTION, precision)
        reason = Reason.ACTIVATIONS if self.weight is None else Reason.WEIGHT
        return Narrowed(reason, precision)

    def _reason_to_stay_wide(self) -> Reason | None:
        joined = self.origins[0] | self.origins[1]
        if reason := self.node.record.wide_reason or self.context.wide_reason:
            return reason
        if reason := wide_reason_by_precedent(self.node, self.context.precedents):
            return reason
        if not is_float(self.node.result):
            return Reason.COMPLEX
        if self.node.op is lax.dot_general_p and self._terms == 1:
            return Reason.OUTER_PRODUCT
        if Origin.FIELD in joined:
            return Reason.FIELD
        if Origin.INTEGER in joined or any(map(is_long, self.node.inputs[:2])):
            return Reason.IDS
        return None

    def is_part_of_a_network(self) -> bool:
        """Whether it is a layer or attention. A derivative rule's matmuls follow its function's."""
        if self.context.precedents:
            return True
        if self.form is Form.OTHER or self._averages_coordinates:
            return False
        if self.form is Form.LAYER or (self.form is Form.SIMILARITY and self.is_attention):
            return True
        if any(Origin.SCORES | Origin.ATTENTION in origin for origin in self.origins):
            return True
        # A plain function's argument may be a layer's result, unless its products are iterated.
        is_last = not self.demand & (Demand.MATMUL | Demand.WIDE_MATMUL)
        if self.form is Form.SIMILARITY and is_last and not self.context.knows_parameters:
            return True
        # With no softmax to show it for attention, both operands must come from layers.
        is_fed = self._is_fed or not self.context.knows_parameters
        return is_fed and all(Origin.FEATURES in origin for origin in self._vectors)

    def is_large_enough(self) -> bool:
        """Whether 16 bits gain. Between layers, a thin one gains by its traffic or by a fusion."""
        if self.is_attention and self._mixes_values:
            return True
        if self.weight is None:
            is_inner = self.node.record.is_foreign or self._is_fed
        else:
            is_inner = self.node.op is lax.conv_general_dilated_p and self._is_on_features
        return (self.context.knows_parameters and is_inner) or not self._is_thin

    def cancels_nowhere(self) -> bool:
        """Whether no moment is added to its result, nor an offset that may leave only its error."""
        bears_offset = self.has_parameter or self.is_attention or self.form is Form.MIXING
        bears_offset |= self._is_on_features and Demand.MATMUL in self.demand
        return not self.demand & (Demand.CANCELLED if bears_offset else _CANCELLED_OR_SHIFTED)

    @property
    def _is_in_compute_dtype(self) -> bool:
        atoms = (*self.node.inputs[:2], self.node.result)
        return set(map(dtype_of, atoms)) == {self.policy.compute_dtype}

    @property
    def _is_fed(self) -> bool:
        return all(Origin.PARAMETER in origin for origin in self.origins)

    @property
    def _vectors(self) -> list[Origin]:
        return list(filter(holds_vectors, self.origins))

    @property
    def _averages_coordinates(self) -> bool:
        """Whether it weighs a few columns that are no layer's result, such as positions."""
        if self.node.op is not lax.dot_general_p or len(self._vectors) != 1:
            return False
        side = self.origins.index(values := self._vectors[0])
        is_average = not self.is_layer or Origin.EXPONENTIAL in self.origins[1 - side]
        is_given = Origin.DATA in values or Origin.MATMUL not in values
        return is_average and is_given and _is_below(self._columns(side), FEWEST_CHANNELS)

    @property
    def _mixes_values(self) -> bool:
        return any(Origin.ATTENTION in origin for origin in self.origins)

    @property
    def _is_on_features(self) -> bool:
        """Whether it is a layer that reads another's result."""
        return self.weight is not None and Origin.MATMUL in self.origins[1 - self.weight]

    @property
    def _is_thin(self) -> bool:
        """True if it is too small for tensor cores. Ignores free axes, which may be the batch."""
        node = self.node
        if _is_below(self._terms, FEWEST_TERMS):
            return True
        if node.op is lax.conv_general_dilated_p:
            return _is_below(self._outputs // node.params["feature_group_count"], FEWEST_CHANNELS)
        if node.op is not lax.dot_general_p:
            return False
        if _is_below(self._terms, 2 * FEWEST_TERMS) and self._terms % ALIGNMENT:
            return True
        return not any(side.free for side in self._sides)

    @functools.cached_property
    def _sides(self) -> tuple[Side, Side]:
        lhs, rhs = map(shape_of, self.node.inputs[:2])
        return sides_of(self.node.params, len(lhs), len(rhs))

    def _columns(self, operand: int) -> Any:
        """Returns the size of the axes that only this operand gives to the result."""
        return size_of(shape_of(self.node.inputs[operand]), self._sides[operand].free)

    @property
    def _terms(self) -> Any:
        """How many products each element of the result sums."""
        operand = int(self._sides[0].is_convolved)
        return size_of(shape_of(self.node.inputs[operand]), self._sides[operand].summed)

    @property
    def _outputs(self) -> Any:
        """How many values it gives for each example."""
        side = 1 if self.weight is None or self._sides[0].is_convolved else self.weight
        is_vector = not (self._sides[side].free or self.context.knows_parameters)
        return self._columns(1 - side if is_vector else side)

    def _can_be_quantized(self) -> bool:
        """Whether it is a weight matmul of a size that hardware takes."""
        if ragged := self.node.params.get("ragged_dot_dimension_numbers"):
            is_of_experts = self.weight == 1 and bool(ragged.rhs_group_dimensions)
            is_plain = is_of_experts and len(self._sides[0].free) == 1 and bool(self.widths)
            return is_plain and is_wide_enough(*self.widths)
        if self.node.op is not lax.dot_general_p or self.weight is None:
            return False
        _, batch = self.node.params["dimension_numbers"]
        is_stack = len(batch[0]) == 1 and len(shape_of(self.node.inputs[self.weight])) == 3
        if batch[0] and not (self.context.knows_parameters or is_stack):  # As of experts.
            return False
        side = self.weight if self._sides[self.weight].free else 1 - self.weight  # No vector.
        return is_wide_enough(self._terms, self._columns(side))


# A matmul goes narrow only if all of these hold. The first that fails gives its reason.
_CONDITIONS: tuple[tuple[Callable[[Site], bool], Reason], ...] = (
    (lambda site: not site.is_router, Reason.CHOICE),
    (Site.is_large_enough, Reason.THIN),
    (Site.is_part_of_a_network, Reason.NO_LAYER),
    (Site.cancels_nowhere, Reason.CANCELS),
    (lambda site: not site.demand & (Demand.STEEP | Demand.UNKNOWN), Reason.DELICATE_STEP),
)


def _is_below(count: Any, limit: int) -> bool:
    """A symbolic size, under `jax.export`, has no bound."""
    return isinstance(count, int) and count < limit


def ambient_precision() -> Any:
    """The precision that JAX gives a matmul here, as its primitives spell it."""
    if jax.config.jax_default_matmul_precision is None:
        return None
    traced = jax.make_jaxpr(lambda x: lax.dot(x, x))(jax.ShapeDtypeStruct((1,), jnp.float32))
    return traced.eqns[0].params["precision"]
