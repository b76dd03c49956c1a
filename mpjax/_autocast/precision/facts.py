"""What the passes know of a value: where it comes from, and what is asked of it."""

import enum


class Origin(enum.Flag):
    """What a value derives from."""

    CONSTANT = 0
    # These four last through every step.
    PARAMETER = enum.auto()
    STATE = enum.auto()
    INPUT = enum.auto()
    MATMUL = enum.auto()
    # These five say what it holds, up to the next matmul. A fixed table has none of them.
    DATA = enum.auto()  # What no layer has read. In a plain function, that may be a weight.
    FEATURES = enum.auto()  # A parameter, or a layer's result.
    SCORES = enum.auto()  # The products of two such, pair by pair.
    EXPONENTIAL = enum.auto()
    ATTENTION = enum.auto()  # A softmax of a matmul's result.
    # These three end at any arithmetic.
    FIELD = enum.auto()  # A field with a role.
    INTEGER = enum.auto()  # Whole numbers, of which 16 bits hold too few.
    OFFSET = enum.auto()  # A constant scalar, unless it is known to be zero.
    # These five end at any step that is not linear.
    SQUARE = enum.auto()
    SUM = enum.auto()
    MOMENT = enum.auto()  # A sum of squares, or a product of sums.
    UNIT = enum.auto()  # A value over a moment, or the product of two such, as a cosine is.
    STENCIL = enum.auto()  # A table that takes differences, or that has only a few bands.


LASTING = Origin.PARAMETER | Origin.STATE | Origin.INPUT | Origin.MATMUL
STATISTICS = Origin.SQUARE | Origin.SUM | Origin.MOMENT | Origin.UNIT | Origin.STENCIL
VECTORS = Origin.DATA | Origin.FEATURES
CONTENTS = VECTORS | Origin.SCORES | Origin.EXPONENTIAL | Origin.ATTENTION


class Demand(enum.Flag):
    """What a value reaches before the next matmul."""

    NONE = 0
    MATMUL = enum.auto()  # A narrow matmul, which rounds it anyway.
    WIDE_MATMUL = enum.auto()
    RESULT = enum.auto()  # A result, or what runs wide on purpose. A sum on the way ends this.
    LOGITS = enum.auto()  # A step that needs absolute precision, such as `exp` or a maximum.
    UNKNOWN = enum.auto()  # A step that is not in the table of primitives, such as a solver.
    # These six end at any smooth step that is not linear.
    SUMMED = enum.auto()
    SUBTRACTED = enum.auto()
    CANCELLED = enum.auto()  # A sum with a moment, or a cosine's with an offset.
    SHIFTED = enum.auto()  # A sum with an offset that is no mere bias, or a division by it.
    STEEP = enum.auto()  # A logarithm, a root or the like.
    SQUASHED = enum.auto()  # A sigmoid or a softmax, to which an offset is only a bias.
    # These three make a discrete choice.
    SAMPLED = enum.auto()  # An `argmax` that steers no later matmul, as in picking an action.
    LARGEST = enum.auto()
    NEAREST = enum.auto()
    MIXING = enum.auto()  # A matmul with no weight in it.
    ATTENTION = enum.auto()  # A softmax that reaches such a matmul.
    WEIGHTING = enum.auto()  # An `exp` that does, as in a softmax that no pattern knows.
    SCALED = enum.auto()  # A mask or a factor.
    COMPUTED = enum.auto()  # Anything but a matmul, a move, a mask or a factor.


CANCELLING = Demand.SUMMED | Demand.SUBTRACTED
DIRECT = CANCELLING | Demand.CANCELLED | Demand.SHIFTED | Demand.STEEP | Demand.SQUASHED
CHOOSING = Demand.SAMPLED | Demand.LARGEST | Demand.NEAREST
RETURNED = Demand.RESULT | Demand.COMPUTED
_NEEDS_DIGITS = Demand.RESULT | Demand.LOGITS | Demand.SUBTRACTED | Demand.SHIFTED


def may_be_rounded(demand: Demand) -> bool:
    """Whether a value is on its way to a narrow matmul, and all else that reads it bears that."""
    return Demand.MATMUL in demand and not demand & _NEEDS_DIGITS
