"""What the passes know of a value: where it comes from, and what is asked of it."""

import enum


class Origin(enum.Flag):
    """What a value derives from."""

    CONSTANT = 0
    PARAMETER = enum.auto()
    STATE = enum.auto()
    INPUT = enum.auto()
    MATMUL = enum.auto()
    CLOSED_OVER = enum.auto()  # An array that a plain function closes over, perhaps a weight.
    TABLE = enum.auto()  # Positions, or an array with too much structure to be learned.
    # These two end at the next matmul.
    SCORES = enum.auto()  # A matmul with no weight in it.
    ATTENTION = enum.auto()  # A softmax of scores.
    # These two end at any arithmetic.
    FIELD = enum.auto()  # A field with a role.
    INTEGER = enum.auto()  # Whole numbers, of which 16 bits hold too few.
    # These two end at any step that a distance does not take.
    SQUARE = enum.auto()
    SUM_OF_SQUARES = enum.auto()


class Demand(enum.Flag):
    """What a value reaches before the next matmul."""

    NONE = 0
    MATMUL = enum.auto()  # A narrow matmul, which rounds it anyway.
    RESULT = enum.auto()  # A result, or what runs wide on purpose. A sum on the way ends this.
    LOGITS = enum.auto()  # A step that needs absolute precision, such as `exp` or a maximum.
    # These four are reached by linear steps, and can cancel.
    SUMMED = enum.auto()
    SUBTRACTED = enum.auto()
    DISTANCE = enum.auto()  # A sum or difference with a sum of squares.
    ANGLE = enum.auto()  # An arc cosine, or a difference from a scalar, as in `1 - cosine`.
    FACTORIZED = enum.auto()  # A factorization or a solver, whose matrix must stay definite.
    # These three make a discrete choice.
    SAMPLED = enum.auto()  # An `argmax` that steers no later matmul, as in picking an action.
    LARGEST = enum.auto()
    NEAREST = enum.auto()
    MIXING = enum.auto()  # A matmul with no weight in it.
    ATTENTION = enum.auto()  # A softmax that reaches such a matmul.
    WEIGHTING = enum.auto()  # An `exp` that does, as in a softmax that no pattern knows.
    SCALED = enum.auto()  # A mask or a factor.
    COMPUTED = enum.auto()  # Anything but a matmul, a move, a mask or a factor.


CANCELLING = Demand.SUMMED | Demand.SUBTRACTED | Demand.DISTANCE | Demand.ANGLE
CHOOSING = Demand.SAMPLED | Demand.LARGEST | Demand.NEAREST
RETURNED = Demand.RESULT | Demand.COMPUTED
