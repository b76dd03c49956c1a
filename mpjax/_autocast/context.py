"""The settings under which a jaxpr is evaluated."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from mpjax._autocast.origins import Origins
from mpjax._autocast.scopes import marked_policy
from mpjax._policy import PrecisionPolicy


@dataclasses.dataclass(frozen=True)
class Context:
    policy: PrecisionPolicy
    knows_parameters: bool  # True under `wrap`. A plain function's weights could be anywhere.
    ambient_precision: Any  # What JAX would give a matmul here, which `off` restores.
    wide_reason: str | None = None  # Set in a region where all products stay wide.

    def at(self, eqn: core.JaxprEqn) -> "Context":
        """The context of `eqn`, which a rule may have put under another policy."""
        policy = marked_policy(eqn)
        return self if policy is None else dataclasses.replace(self, policy=policy)

    @property
    def is_narrow(self) -> bool:
        return self.policy.compute_dtype.itemsize < 4


# The interpreter, as the rules for nested jaxprs are handed it: (jaxpr, args, origins, context).
Evaluate = Callable[[Any, Sequence[Any], Origins, Context], list[Any]]
