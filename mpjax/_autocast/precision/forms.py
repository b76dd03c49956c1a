"""Whether a matmul has the form of a layer or of attention, by what its operands hold."""

import enum
from collections.abc import Sequence

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import CONTENTS, VECTORS, Origin


class Form(enum.Enum):
    """What a matmul multiplies."""

    LAYER = enum.auto()  # A weight, and anything else.
    SIMILARITY = enum.auto()  # Two sets of vectors, as queries and keys are.
    MIXING = enum.auto()  # Vectors, and the scores or exponentials that weigh them.
    OTHER = enum.auto()


def form_of(operands: Sequence[Origin], context: Context, is_of_one_array: bool) -> Form:
    """Returns the form of a matmul whose operands have these origins.

    `is_of_one_array` says that both derive from the same arguments of a plain function, so that
    neither is a weight, as in `x.T @ x`.
    """
    has_table = not all(origin & CONTENTS for origin in operands)
    # Only a known parameter shows that its product with a table is a layer, and no transform.
    may_be_layer = context.knows_parameters or not (has_table or is_of_one_array)
    if may_be_layer and any(map(context.is_weight, operands)):
        return Form.LAYER
    if has_table:
        return Form.OTHER
    vectors = sum(map(holds_vectors, operands))
    if vectors:
        return Form.SIMILARITY if vectors == 2 else Form.MIXING
    # The state of a linear attention is a sum of scores, which exponentials decay.
    is_decay = {origin & (Origin.SCORES | Origin.EXPONENTIAL) for origin in operands}
    return Form.MIXING if is_decay == {Origin.SCORES, Origin.EXPONENTIAL} else Form.OTHER


def holds_vectors(origin: Origin) -> bool:
    """Whether it holds data or features, and not the weights that attention gives them."""
    if origin & (Origin.SCORES | Origin.ATTENTION):
        return False
    return bool(origin & (Origin.FEATURES if Origin.EXPONENTIAL in origin else VECTORS))


def contents_of_product(form: Form, operands: Sequence[Origin]) -> Origin:
    """Returns what the result holds. A table or a weighting only recombines the other operand."""
    if form is Form.LAYER:
        return Origin.FEATURES
    if form is Form.SIMILARITY:
        return Origin.SCORES
    vectors = [origin & VECTORS for origin in operands if holds_vectors(origin)]
    lhs, rhs = operands
    return vectors[0] if vectors else (lhs | rhs) & Origin.SCORES | lhs & rhs & Origin.EXPONENTIAL
