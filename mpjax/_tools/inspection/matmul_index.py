"""Every matmul of a forward and backward pass: whose it is, its work, and what it rounds."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from mpjax._formats import Format, get_format
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import runs_of_body
from mpjax._jaxpr.graph import Graph, Node, Var, dtype_of, is_float
from mpjax._jaxpr.record import Decision, Finding, Reason, Record
from mpjax._ops.matmul import flops
from mpjax._policy.leaves import is_float_dtype

Kind = Literal["activations", "weights", "gradients"]

OUTSIDE = "(loss)"  # The path of what the loss function computes by itself.
RESULT = 2  # The slot after the two operands'.


class _Source(enum.Flag):
    PARAMETER = enum.auto()
    ACTIVATION = enum.auto()
    SCALE = enum.auto()  # A gradient is what it moves. One that the loss itself takes is not.


class Probe(NamedTuple):
    """An operand or the result of a matmul, with the format that it is rounded to."""

    slot: int
    kind: Kind
    format: Format


@dataclasses.dataclass(frozen=True)
class Site:
    """One matmul.

    Attributes:
        path: The module that runs it.
        precision: What it multiplies in.
        decision: What was chosen for it and why, unless it is outside the wrapped model.
        is_narrow: Whether it follows a narrow policy.
        flops: Its work, over all rounds of the scans around it.
        probes: Its values that no earlier matmul of the module has covered.
        position: Its place in the program.
        loop: That of the outermost loop around it, or else its own.
        calls_per_round: How often it runs in one round of that loop.
    """

    path: str
    precision: str
    decision: Decision | None
    is_narrow: bool
    flops: int
    probes: tuple[Probe, ...]
    position: int
    loop: int
    calls_per_round: int

    @property
    def reason(self) -> Reason:
        return self.decision.reason if self.decision else Reason.OUTSIDE


class MatmulIndex:
    """The matmuls, kernels and modules of a graph from `Subject.trace`, as their records say.

    Attributes:
        sites: The matmuls, in the order of the program.
        paths: Every module that ran, in the order in which they first did.
        kernels: The path and a description of each opaque kernel.
        has_unread_requests: Whether casts to f32 could not be looked for.
    """

    def __init__(self, graph: Graph, parameter_count: int) -> None:
        self.sites: dict[Node, Site] = {}
        self.paths: dict[str, None] = {}
        self.kernels: dict[tuple[str, str], None] = {}
        self.has_unread_requests = False
        inputs = [_Source.ACTIVATION] * (len(graph.inputs) - parameter_count - 1)
        seeds = [*[_Source.PARAMETER] * parameter_count, *inputs, _Source.SCALE]
        self._sources = flow.forward(graph, seeds, _Source(0), _source_of_result)
        self._covered: set[tuple[str, Var]] = set()
        self._positions = {node: position for position, (node, _) in enumerate(graph.walk())}
        for node, around in graph.walk():
            path = path_of(node.record)
            self.paths.setdefault(path)
            if node.name in kinds.MATMULS:
                self.sites[node] = self._site(node, around, path)
                decision = node.record.decision
                self.has_unread_requests |= bool(decision and decision.are_requests_unread)
            elif kinds.is_kernel(node):
                dtypes = ", ".join(dtype_name(dtype_of(a)) for a in node.inputs if is_float(a))
                self.kernels.setdefault((path, f"{node.name}({dtypes})"))

    def check_model_ran(self) -> None:
        if self.paths.keys() <= {OUTSIDE}:
            raise ValueError(
                "The loss function did not call the model that it was handed. It must use its "
                "first argument, and not a model from outside."
            )

    def _site(self, node: Node, around: tuple[Node, ...], path: str) -> Site:
        spec = kinds.matmul_spec(node)
        is_narrow = spec is not None and not spec.is_wide
        widest = max(map(dtype_of, node.inputs[:2]), key=lambda dtype: dtype.itemsize)
        first = next((i for i, n in enumerate(around) if n.name in ("scan", "while")), len(around))
        return Site(
            path,
            str(spec.precision) if is_narrow else dtype_name(widest),
            node.record.decision,
            is_narrow=is_narrow,
            flops=flops(node) * math.prod(map(runs_of_body, around)),
            probes=tuple(self._new_probes(node, path)),
            position=self._positions[node],
            loop=self._positions[(*around, node)[first]],
            calls_per_round=math.prod(map(runs_of_body, around[first + 1 :])),
        )

    def _new_probes(self, node: Node, path: str) -> Iterator[Probe]:
        for probe in _probes(node, self._sources.of(node.inputs[:2])):
            atom = (*node.inputs[:2], node.result)[probe.slot]
            if isinstance(atom, Var) and (path, atom) not in self._covered:
                self._covered.add((path, atom))
                yield probe


def path_of(record: Record | Finding) -> str:
    return OUTSIDE if record.module is None else record.module


def dtype_name(dtype: Any) -> str:
    try:
        return str(get_format(dtype))
    except ValueError:
        return str(dtype)


def _source_of_result(node: Node, sources: flow.Facts[_Source]) -> _Source:
    return sources.union(node.inputs) | (
        _Source.ACTIVATION if node.name in kinds.MATMULS else _Source(0)
    )


def _probes(node: Node, sources: tuple[_Source, ...]) -> Iterator[Probe]:
    dtypes = list(map(dtype_of, (*node.inputs[:2], node.result)))
    if spec := kinds.matmul_spec(node):
        dtypes[:2] = [spec.operand_dtype] * 2
    found: list[Kind | None]
    is_gradient = [_Source.SCALE in source for source in sources]
    if any(is_gradient):
        # Its other operand is the forward pass's, and a wide result is a weight's gradient.
        found = ["gradients" if yes else None for yes in (*is_gradient, dtypes[2].itemsize < 4)]
    elif node.record.is_recomputed:
        return
    else:
        found = ["weights" if source == _Source.PARAMETER else "activations" for source in sources]
        found.append("activations")
    for slot, (kind, dtype) in enumerate(zip(found, dtypes, strict=True)):
        if kind is not None and _has_format(dtype):
            yield Probe(slot, kind, get_format(dtype))


def _has_format(dtype: np.dtype) -> bool:
    return is_float_dtype(dtype) and dtype.itemsize >= 2
