"""Running a model with some of its modules wide: as a quick estimate, or as `wrap` would."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats import Precision, get_format
from mpjax._jaxpr.graph import Node
from mpjax._jaxpr.replay import as_function, bind
from mpjax._optimizer.scale import Scaling
from mpjax._policy.leaves import is_float_dtype
from mpjax._policy.policy import PrecisionPolicy, get_policy, variant_of
from mpjax._tools.inspection import unrounded
from mpjax._tools.inspection.matmul_index import OUTSIDE, MatmulIndex
from mpjax._tools.inspection.reference import Outcome, Reference
from mpjax._tools.inspection.rows import percent
from mpjax._tools.inspection.rule_writing import line_to_paste, write_rules
from mpjax._tools.inspection.subject import Subject, is_function, line_template, under

# Beside its share of the work, widening a module costs this much for all of the parameters, and
# as much for all of the modules. The last keeps them few.
_MINOR_COST = 0.1


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `tune` found. Its figures come from a run of the model under its rules.

    Attributes:
        policy: The policy that the rules go with.
        rules: For `wrap` or `autocast`, as plain strings.
        error: The gradient's relative L2 error against f32's.
        tolerance: The error that was asked for.
        narrow_share: The share of the matmul work that runs in the policy's narrow precision.
        loss_scale: The loss scale of that run.
    """

    policy: PrecisionPolicy
    rules: dict[str, str]
    error: float
    tolerance: float
    narrow_share: float
    loss_scale: float
    _template: str = dataclasses.field(default="mpjax.wrap(model, {})", repr=False, compare=False)

    @property
    def met(self) -> bool:
        """Whether the error is within the tolerance."""
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return (
            f"The gradient's error is {self.error:.2g}, {'within' if self.met else 'NOT within'} "
            f"{self.tolerance:g}, with {percent(self.narrow_share)} of the work narrow:\n"
            f"{line_to_paste(self._template, self.policy, self.rules)}"
        )


class Trials:
    """Measures choices of wide modules against f32.

    Attributes:
        costs: The modules that the policy rounds anything in, and what widening each loses.
        reference: The f32 run.
    """

    def __init__(self, subject: Subject, policy: PrecisionPolicy, scaling: Scaling) -> None:
        self._subject, self._policy = subject, policy
        self._stores = not is_function(subject.model)  # `autocast` leaves parameters as they are.
        self._rounds_parameters = self._stores and policy.param_dtype.itemsize < 4
        # The reference cannot undo 8-bit codes, so only `verify` runs with them.
        self._index = self._trace(variant_of(policy, saved=None), {})
        self._owners = list(map(self._module_around, subject.owners[: len(subject.parameters)]))
        self.costs = self._costs()
        self._positions = {path: position for position, path in enumerate(self.costs)}
        # Across processes, counting ranges would add collectives and callbacks for every matmul.
        arrays = (*subject.parameters, *subject.inputs)
        is_local = all(getattr(x, "is_fully_addressable", True) for x in arrays)
        self.reference = Reference.run(subject, self._index, scaling, counts=is_local)
        self._switchable = jax.jit(self._run_switched)
        self._store = jax.jit(self._stored)

    def estimate(self, wide: frozenset[str]) -> float:
        """The error, from one program in which each module's rounding has a switch."""
        return self._measure(functools.partial(self._switchable, self._flags(wide)), wide).error()

    def verify(self, wide: frozenset[str], tolerance: float) -> Tuning:
        """Writes the rules, and compiles and runs the model that `wrap` makes with them."""
        states = {path: path in wide for path in self.costs}
        rules = write_rules(states, {"", *self._index.paths}, self._policy) if wide else {}
        is_new = rules or self._policy.options.get("saved") == "int8"
        index = self._trace(self._policy, rules) if is_new else self._index
        outcome = self._measure(jax.jit(as_function(index.graph, bind)), wide)
        narrow = sum(site.flops for site in index.sites.values() if site.is_narrow)
        share = narrow / (sum(site.flops for site in index.sites.values()) or 1)
        scale, template = self.reference.scale(outcome.shift), line_template(self._subject.model)
        return Tuning(self._policy, rules, outcome.error(), tolerance, share, scale, template)

    def _trace(self, policy: PrecisionPolicy, rules: Mapping[str, str]) -> MatmulIndex:
        computed = {key: get_policy(value) for key, value in rules.items()}
        if self._stores:
            policy = _stored_wide(policy)
            computed = {key: _stored_wide(value) for key, value in computed.items()}
        traced = self._subject.trace(policy, lambda model: under(model, policy, computed))
        return self._subject.index(traced)

    def _measure(self, program: Callable[..., Any], wide: frozenset[str]) -> Outcome:
        parameters, inputs = self._subject.parameters, self._subject.inputs
        if self._rounds_parameters:
            parameters = self._store(self._flags(wide), parameters)
        return self.reference.measure(lambda scale: program(*parameters, *inputs, scale))

    def _flags(self, wide: frozenset[str]) -> np.ndarray:
        return np.array([path in wide for path in self.costs], bool)

    def _stored(self, is_wide: jax.Array, parameters: list[jax.Array]) -> list[jax.Array]:
        """The values that storage would keep, in the dtypes that they came in."""
        storage = get_format(self._policy.param_dtype)
        return [
            jnp.where(is_wide[self._positions[path]], x, storage.round(x).astype(x.dtype))
            if is_float_dtype(x.dtype)
            else x
            for path, x in zip(self._owners, parameters, strict=True)
        ]

    def _run_switched(self, is_wide: jax.Array, *args: Any) -> list[Any]:
        flags = list(is_wide)

        def multiply(node: Node, operands: list[Any]) -> jax.Array:
            site = self._index.sites[node]
            exact = functools.partial(unrounded.exact, node)
            rounded = functools.partial(unrounded.rounded_matmul, node)
            if not site.is_narrow or site.path == OUTSIDE:
                return rounded(operands)
            return lax.cond(flags[self._positions[site.path]], exact, rounded, operands)

        return unrounded.run(self._index.graph, args, multiply, self._index.sites)

    def _module_around(self, path: str) -> str:
        while path and path not in self._index.paths:
            path = path.rpartition("/")[0]
        return path

    def _costs(self) -> dict[str, float]:
        work: collections.Counter[str] = collections.Counter()
        sizes: collections.Counter[str] = collections.Counter()
        for site in self._index.sites.values():
            if site.is_narrow and site.path != OUTSIDE:
                work[site.path] += site.flops
        if self._rounds_parameters:
            for path, parameter in zip(self._owners, self._subject.parameters, strict=True):
                sizes[path] += parameter.size
        paths = [p for p in dict.fromkeys(["", *self._index.paths]) if p in work or p in sizes]
        all_work, all_sizes = work.total() or 1, sizes.total() or 1
        return {
            path: work[path] / all_work + _MINOR_COST * (sizes[path] / all_sizes + 1 / len(paths))
            for path in paths
        }


def _stored_wide(policy: PrecisionPolicy) -> PrecisionPolicy:
    """`wrap` would narrow an NNX model's gradients with its parameters. `_stored` rounds those."""
    return variant_of(policy, Precision.FP32) if policy.param_dtype.itemsize < 4 else policy
