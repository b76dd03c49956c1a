"""What is known of a node: whose it is, under which policy, and what the passes made of it.

A pass that finds a fact puts it here, and all that come later read it. `name_stacks.py` carries a
record through JAX's transformations, so a gradient's nodes have that of their forward node.
"""

import enum
from typing import Any, NamedTuple


class Role(enum.Enum):
    """What a matmul is in its network."""

    LAYER = enum.auto()
    ATTENTION = enum.auto()
    HEAD = enum.auto()  # A layer that leads to no other, and is not part of a residual block.
    ROUTER = enum.auto()  # A small layer that makes a discrete choice, a codebook included.
    ADAPTER = enum.auto()  # A factor of a low-rank update.
    ARITHMETIC = enum.auto()


class Reason(enum.Enum):
    """Why a matmul has its precision, in a report's words."""

    WEIGHT = "it has a weight"
    ACTIVATIONS = "it multiplies activations"
    ATTENTION = "it is part of attention"
    HEAD = "it is a head, which stays bf16"
    ADAPTER = "it is a low-rank adapter, which stays bf16"

    ASKED_PRECISION = "its author asked for a precision"
    ASKED_ORDER = "its author asked for an order of summation"
    WRITTEN_IN_F32 = "its author wrote it in f32"
    AUTHOR_CAST = "its author cast it"
    POLICY_OFF = "the policy is off"
    POLICY_WIDE = "its policy is wide"
    INTEGERS = "its operands are integers"
    COMPLEX = "its operands are complex"
    OUTER_PRODUCT = "it is an outer product"
    FIELD = "an operand is a field with a role"
    IDS = "an operand holds integers"
    LINEAR_ALGEBRA = "it is part of linear algebra"
    CHOICE = "it makes a discrete choice"
    THIN = "it is too thin to gain from 16 bits"
    NO_LAYER = "it is neither a layer nor attention"
    CANCELS = "its result may cancel, as in a distance"
    DELICATE_STEP = "its result reaches a step that is not known to bear rounding"
    OUTSIDE = "it is outside the wrapped model"

    @property
    def cure(self) -> str | None:
        """What its author can change to narrow it, where they are the cause."""
        return {
            Reason.ASKED_PRECISION: "Remove `precision=` there to narrow it.",
            Reason.WRITTEN_IN_F32: "Remove the cast to f32 or `dtype=` there to narrow it.",
            Reason.AUTHOR_CAST: "Remove the cast or `dtype=` there.",
            Reason.OUTSIDE: "Move it into the model, or under mpjax.autocast.",
        }.get(self)


class Request(enum.Enum):
    """What an author wrote to ask for f32."""

    OPERANDS = "a cast to f32"
    RESULT = "preferred_element_type"
    PRECISION = "precision"


class Decision(NamedTuple):
    """What became of a matmul.

    Attributes:
        weight: Which operand of the forward matmul is the weight, if one is.
        request: What its author asked for.
        is_overridden: Whether that was taken for the whole model's default.
        are_requests_unread: Whether the code takes no 16-bit arrays, which hides its casts.
        could_go_narrow: Whether it is narrow, or a 16-bit policy would make it so.
    """

    role: Role
    weight: int | None
    reason: Reason
    request: Request | None = None
    is_overridden: bool = False
    are_requests_unread: bool = False
    could_go_narrow: bool = False


class Rewrite(enum.Enum):
    """The rewrites whose gain is large enough to tell the user of."""

    ATTENTION = enum.auto()
    HEAD = enum.auto()


class Finding(NamedTuple):
    """A place where a rewrite fired, or nearly did.

    Attributes:
        module: The path of the module there, if there is one.
        elements: The scores or logits that the rewrite keeps out of memory.
        refusal: Why it did not fire, or None if it did.
        is_turned_off: Whether the user's own option is the cause of that.
    """

    rewrite: Rewrite
    module: str | None
    elements: float
    refusal: str | None = None
    is_turned_off: bool = False


class Boundary(enum.Enum):
    """The side of a module's call at which the search for requests has put a cast."""

    ENTERING = enum.auto()
    LEAVING = enum.auto()


class Record(NamedTuple):
    """What is None here is taken from the call or loop around the node, when a graph is read.

    Attributes:
        module: The path of the innermost module that runs it.
        rule: The policy that the innermost rule gives it.
        ruled_from: The module from which that rule holds.
        written_under: The policy of the autocast that wrote it, which one around that leaves alone.
        is_foreign: Whether it is in a layer of another model, whose weights are closed over.
        wide_reason: Why all matmuls in it stay wide.
        is_backward: Whether it runs in a backward pass.
        is_recomputed: Whether it is a forward step that a checkpoint runs again there.
        names: The scopes and transformations that a profile shows, from its own graph in.
    """

    module: str | None = None
    rule: Any = None
    ruled_from: str | None = None
    written_under: Any = None
    is_foreign: bool | None = None
    boundary: Boundary | None = None
    wide_reason: Reason | None = None
    decision: Decision | None = None
    findings: tuple[Finding, ...] | None = None
    is_backward: bool | None = None
    is_recomputed: bool | None = None
    names: tuple[Any, ...] = ()

    @property
    def policy(self) -> Any:
        """That of a node which an autocast wrote."""
        return self.written_under and (self.rule or self.written_under)

    @property
    def is_head(self) -> bool:
        return self.decision is not None and self.decision.role is Role.HEAD

    @property
    def is_gradient(self) -> bool:
        return bool(self.is_backward and not self.is_recomputed)

    def within(self, outer: "Record") -> "Record":
        """With the facts of `outer` where it has none of its own."""
        merged = Record._make(a if a is not None else b for a, b in zip(self, outer, strict=True))
        is_same_rule = self.rule is not None and self.rule == outer.rule
        return merged._replace(ruled_from=outer.ruled_from) if is_same_rule else merged

    def beyond(self, outer: "Record") -> "Record":
        """Without the facts that `outer` gives it."""
        facts = (None if a == b else a for a, b in zip(self[:-1], outer, strict=False))
        return Record._make((*facts, self.names))


BLANK = Record()
