"""Every product of a forward and backward pass: whose it is, its work, and what it rounds."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.extend import core

from mpjax._autocast import scopes
from mpjax._autocast.matmul import Product, matmul_p
from mpjax._autocast.operations import PRODUCTS, bodies
from mpjax._autocast.origins import Origin, Origins, follow, of_body_inputs
from mpjax._formats import Format, get_format
from mpjax._policy.leaves import is_float_dtype

Address = tuple[int, ...]  # Equation, body, equation, ... from the outermost jaxpr inwards.
Kind = Literal["activations", "weights", "gradients"]

OUTSIDE = "(loss)"  # The path of what the loss function computes by itself.
RESULT = 2  # The slot after the two operands'.


class Probe(NamedTuple):
    """An operand or the result of a product, with the format that it is rounded to."""

    slot: int
    kind: Kind
    format: Format


@dataclasses.dataclass(frozen=True)
class Site:
    """One product.

    Attributes:
        path: The module that runs it.
        precision: What it multiplies in.
        reason: Why it does not follow the model's policy, or None if it does.
        flops: Its work, over all rounds of the scans around it.
        probes: Its values that no earlier product of the module has covered.
        loop: The outermost loop around it, or else its own address.
        calls_per_round: How often it runs in one round of that loop.
    """

    path: str
    precision: str
    reason: str | None
    flops: int
    probes: tuple[Probe, ...]
    loop: Address
    calls_per_round: int


@dataclasses.dataclass(frozen=True)
class _Place:
    """What an equation inherits from those around it."""

    address: Address = ()
    path: str = OUTSIDE
    reason: str | None = None
    is_recomputed: bool = False
    calls: int = 1
    loop: Address | None = None
    calls_per_round: int = 1

    def at(self, index: int, eqn: core.JaxprEqn) -> "_Place":
        path = scopes.read_mark(eqn, scopes.MODULE)
        is_recomputed = scopes.read_mark(eqn, "rematted_computation") is not None
        return dataclasses.replace(
            self,
            address=(*self.address, index),
            path=self.path if path is None else path,
            reason=scopes.read_mark(eqn, scopes.WIDE) or self.reason,
            is_recomputed=self.is_recomputed or is_recomputed,
        )

    def inside(self, index: int, eqn: core.JaxprEqn) -> "_Place":
        name, calls = eqn.primitive.name, _calls_of_body(eqn)
        starts_loop = self.loop is None and name in ("scan", "while")
        return dataclasses.replace(
            self,
            address=(*self.address, index),
            calls=self.calls * calls,
            loop=self.address if starts_loop else self.loop,
            calls_per_round=self.calls_per_round * (1 if starts_loop else calls),
        )


class Census:
    """The products and modules of a jaxpr from `Subject.trace`.

    Attributes:
        sites: The products, in the order of the program.
        paths: Every module that ran, in the order in which they first did.
    """

    def __init__(self, traced: core.ClosedJaxpr, parameter_count: int) -> None:
        self.sites: dict[Address, Site] = {}
        self.paths: dict[str, None] = {}
        count = len(traced.jaxpr.invars)
        data = tuple(
            Origin.INPUT if i >= parameter_count else Origin.PARAMETER for i in range(count)
        )
        # A gradient is what the loss scale moves. One that the loss itself takes is not.
        scaled = (*[Origin.CONSTANT] * (count - 1), Origin.INPUT)
        self._walk(traced.jaxpr, data, scaled, _Place())

    def check_model_ran(self) -> None:
        if self.paths.keys() <= {OUTSIDE}:
            raise ValueError(
                "The loss function did not call the model that it was handed. It must use its "
                "first argument, and not a model from outside."
            )

    def _walk(self, jaxpr: core.Jaxpr, data: Origins, scaled: Origins, around: _Place) -> None:
        of_data, of_scale = (
            follow(jaxpr.eqns, zip(jaxpr.invars, origins, strict=True))
            for origins in (data, scaled)
        )
        covered: set[tuple[str, core.Var]] = set()
        for index, eqn in enumerate(jaxpr.eqns):
            place = around.at(index, eqn)
            self.paths.setdefault(place.path)
            operands = of_data.of(eqn.invars), of_scale.of(eqn.invars)
            if eqn.primitive is matmul_p or eqn.primitive.name in PRODUCTS:
                probes = []
                for probe in _probes(eqn, place, *operands):
                    atom = (*eqn.invars[:2], *eqn.outvars)[probe.slot]
                    if isinstance(atom, core.Var) and (place.path, atom) not in covered:
                        covered.add((place.path, atom))
                        probes.append(probe)
                self.sites[place.address] = _site(eqn, place, tuple(probes))
            elif inner := bodies(eqn):
                inputs = (of_body_inputs(eqn, origins) for origins in operands)
                for number, (body, *origins) in enumerate(zip(inner, *inputs, strict=True)):
                    self._walk(body, origins[0], origins[1], place.inside(number, eqn))


def _site(eqn: Any, place: _Place, probes: tuple[Probe, ...]) -> Site:
    product: Product | None = eqn.params.get("product")
    if product is None:
        dtype = max((atom.aval.dtype for atom in eqn.invars[:2]), key=lambda d: d.itemsize)
        precision = str(get_format(dtype)) if _has_format(dtype) else dtype.name
        flops = _flops(eqn, eqn.primitive.name, eqn.params)
        reason: str | None = place.reason or "it is outside the wrapped model"
    else:
        precision, reason = str(product.precision), None
        flops = _flops(eqn, product.stock.name, product.params)
    loop = place.loop or place.address
    return Site(
        place.path, precision, reason, flops * place.calls, probes, loop, place.calls_per_round
    )


def _probes(eqn: Any, place: _Place, data: Origins, scaled: Origins) -> Iterator[Probe]:
    dtypes = [atom.aval.dtype for atom in (*eqn.invars[:2], *eqn.outvars)]
    if product := eqn.params.get("product"):
        dtypes[:2] = [product.operand_dtype] * 2
    kinds: list[Kind | None]
    is_gradient = [Origin.INPUT in origin for origin in scaled[:2]]
    if any(is_gradient):
        # Its other operand is the forward pass's, and a wide result is a weight's gradient.
        kinds = ["gradients" if yes else None for yes in (*is_gradient, dtypes[2].itemsize < 4)]
    elif place.is_recomputed:
        return
    else:
        kinds = ["weights" if o == Origin.PARAMETER else "activations" for o in data[:2]]
        kinds.append("activations")
    for slot, (kind, dtype) in enumerate(zip(kinds, dtypes, strict=True)):
        if kind is not None and _has_format(dtype):
            yield Probe(slot, kind, get_format(dtype))


def _has_format(dtype: np.dtype) -> bool:
    return is_float_dtype(dtype) and dtype.itemsize >= 2


def _flops(eqn: Any, name: str, params: dict[str, Any]) -> int:
    lhs, rhs = (atom.aval.shape for atom in eqn.invars[:2])
    if name == "conv_general_dilated":
        features = params["dimension_numbers"].rhs_spec[0]
        terms = math.prod(size for axis, size in enumerate(rhs) if axis != features)
        return 2 * eqn.outvars[0].aval.size * terms // math.prod(params["lhs_dilation"])
    if name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        ((_, summed), (_, batch)), groups = (
            numbers.dot_dimension_numbers,
            numbers.rhs_group_dimensions,
        )
    else:
        ((_, summed), (_, batch)), groups = params["dimension_numbers"], ()
    free = [size for axis, size in enumerate(rhs) if axis not in (*summed, *batch, *groups)]
    return 2 * math.prod(lhs) * math.prod(free)


def _calls_of_body(eqn: core.JaxprEqn) -> int:
    """A while loop and each branch of a cond count once, since nothing is known of them."""
    if eqn.primitive.name == "shard_map":
        return math.prod(eqn.params["mesh"].shape[axis] for axis in eqn.params["newly_manual_axes"])
    return eqn.params["length"] if eqn.primitive.name == "scan" else 1
