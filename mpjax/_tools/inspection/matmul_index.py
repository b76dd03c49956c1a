"""Every matmul of a forward and backward pass: whose it is, its work, and what it rounds."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from mpjax._formats import Format, get_format
from mpjax._jaxpr import flow, kinds, marks
from mpjax._jaxpr.control import runs_of_body
from mpjax._jaxpr.graph import Graph, Node, Var, dtype_of, is_float
from mpjax._ops.matmul import flops, matmul_p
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
        reason: Why it does not follow the model's policy, or None if it does.
        narrow_reason: Why it does.
        honoured: What its author wrote to ask for f32, if it got that.
        overridden: The same, if it did not.
        flops: Its work, over all rounds of the scans around it.
        probes: Its values that no earlier matmul of the module has covered.
        position: Its place in the program.
        loop: That of the outermost loop around it, or else its own.
        calls_per_round: How often it runs in one round of that loop.
    """

    path: str
    precision: str
    reason: str | None
    narrow_reason: str | None
    honoured: str | None
    overridden: str | None
    flops: int
    probes: tuple[Probe, ...]
    position: int
    loop: int
    calls_per_round: int


class MatmulIndex:
    """The matmuls, kernels and modules of a graph from `Subject.trace`, as autocast marked them.

    Attributes:
        sites: The matmuls, in the order of the program.
        paths: Every module that ran, in the order in which they first did.
        kernels: The path and a description of each opaque kernel.
        attentions: The path of each attention, and how it runs.
        has_unread_requests: Whether casts to f32 could not be looked for.
    """

    def __init__(self, graph: Graph, parameter_count: int) -> None:
        self.sites: dict[Node, Site] = {}
        self.paths: dict[str, None] = {}
        self.kernels: dict[tuple[str, str], None] = {}
        self.attentions: dict[tuple[str, str], None] = {}
        self.has_unread_requests = False
        inputs = [_Source.ACTIVATION] * (len(graph.inputs) - parameter_count - 1)
        seeds = [*[_Source.PARAMETER] * parameter_count, *inputs, _Source.SCALE]
        self._sources = flow.forward(graph, seeds, _Source(0), _source_of_result)
        self._covered: set[tuple[str, Var]] = set()
        self._positions = {node: position for position, (node, _) in enumerate(graph.walk())}
        for node, around in graph.walk():
            path = marks.read(marks.MODULE, node, around)
            path = OUTSIDE if path is None else path
            self.paths.setdefault(path)
            if is_matmul(node):
                self.sites[node] = self._site(node, around, path)
                self.has_unread_requests |= marks.read(marks.UNREAD, node) is not None
                if (back_end := marks.read(marks.FUSED, node)) is not None:
                    self.attentions.setdefault((path, f"fused, by {back_end}"))
                elif (reason := marks.read(marks.UNFUSED, node)) is not None:
                    self.attentions.setdefault((path, f"not fused, as {reason}"))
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
        if (spec := node.params.get("spec")) and not spec.is_wide:
            precision, reason = str(spec.precision), None
        else:
            precision = dtype_name(max(map(dtype_of, node.inputs[:2]), key=lambda d: d.itemsize))
            reason = marks.read(marks.WIDE, node, around) or "it is outside the wrapped model"
        first = next((i for i, n in enumerate(around) if n.name in ("scan", "while")), len(around))
        return Site(
            path,
            precision,
            reason,
            narrow_reason=marks.read(marks.NARROW, node),
            honoured=marks.read(marks.HONOURED, node),
            overridden=marks.read(marks.OVERRIDDEN, node),
            flops=flops(node) * math.prod(map(runs_of_body, around)),
            probes=tuple(self._new_probes(node, around, path)),
            position=self._positions[node],
            loop=self._positions[(*around, node)[first]],
            calls_per_round=math.prod(map(runs_of_body, around[first + 1 :])),
        )

    def _new_probes(self, node: Node, around: tuple[Node, ...], path: str) -> Iterator[Probe]:
        is_recomputed = marks.read(marks.RECOMPUTED, node, around) is not None
        for probe in _probes(node, self._sources.of(node.inputs[:2]), is_recomputed):
            atom = (*node.inputs[:2], node.result)[probe.slot]
            if isinstance(atom, Var) and (path, atom) not in self._covered:
                self._covered.add((path, atom))
                yield probe


def is_matmul(node: Node) -> bool:
    return node.op is matmul_p or node.name in kinds.MATMULS


def dtype_name(dtype: Any) -> str:
    try:
        return str(get_format(dtype))
    except ValueError:
        return str(dtype)


def _source_of_result(node: Node, sources: flow.Facts[_Source]) -> _Source:
    return sources.union(node.inputs) | (_Source.ACTIVATION if is_matmul(node) else _Source(0))


def _probes(node: Node, sources: tuple[_Source, ...], is_recomputed: bool) -> Iterator[Probe]:
    dtypes = list(map(dtype_of, (*node.inputs[:2], node.result)))
    if spec := node.params.get("spec"):
        dtypes[:2] = [spec.operand_dtype] * 2
    found: list[Kind | None]
    is_gradient = [_Source.SCALE in source for source in sources]
    if any(is_gradient):
        # Its other operand is the forward pass's, and a wide result is a weight's gradient.
        found = ["gradients" if yes else None for yes in (*is_gradient, dtypes[2].itemsize < 4)]
    elif is_recomputed:
        return
    else:
        found = ["weights" if source == _Source.PARAMETER else "activations" for source in sources]
        found.append("activations")
    for slot, (kind, dtype) in enumerate(zip(found, dtypes, strict=True)):
        if kind is not None and _has_format(dtype):
            yield Probe(slot, kind, get_format(dtype))


def _has_format(dtype: np.dtype) -> bool:
    return is_float_dtype(dtype) and dtype.itemsize >= 2
