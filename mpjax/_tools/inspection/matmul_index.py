"""Every matmul and f16 cast of both passes: whose it is, its work, and what it rounds."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from mpjax._autocast.precision.facts import Origin
from mpjax._autocast.precision.origins import find_activations
from mpjax._formats import Format, get_format
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import runs_of_body
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_float, is_narrow
from mpjax._jaxpr.record import Decision, Finding, Record
from mpjax._ops.matmul import RESULT, flops
from mpjax._policy.leaves import is_float_dtype

Kind = Literal["activations", "weights", "gradients"]

OUTSIDE = "(loss)"  # The path of what the loss function computes by itself.
STORED = 3  # The slot of a parameter in its storage, which comes before all nodes.


class Probe(NamedTuple):
    """A tensor whose values are counted.

    Attributes:
        slot: Its place among a node's operands and result.
        format: The one whose range it must fit. Under scales, that is its format before them.
        path: The module that rounds it.
        position: The node's place in the program.
        loop: That of the outermost loop around the node, or else its own.
        calls_per_round: How often it runs in one round of that loop.
    """

    slot: int
    kind: Kind
    format: Format
    path: str
    position: int
    loop: int = -1
    calls_per_round: int = 1


@dataclasses.dataclass(frozen=True)
class IndexedMatmul:
    """One matmul.

    Attributes:
        path: The module that runs it.
        precision: What it multiplies in.
        decision: What was chosen for it and why, unless it is outside the wrapped model.
        is_narrow: Whether it follows a narrow policy.
        flops: Its work, over all rounds of the scans around it.
    """

    path: str
    precision: str
    decision: Decision | None
    is_narrow: bool
    flops: int


class MatmulIndex:
    """The matmuls, kernels and modules of a traced step, as their records say.

    Attributes:
        graph: That graph.
        sites: The matmuls, in the order of the program.
        probes: For each matmul and cast to f16, its values that are new to its module.
        paths: Every module that ran, in the order in which they first did.
        kernels: The path and a description of each opaque kernel.
    """

    def __init__(self, graph: Graph, parameter_count: int) -> None:
        self.graph = graph
        self.sites: dict[Node, IndexedMatmul] = {}
        self.probes: dict[Node, list[Probe]] = {}
        self.paths: dict[str, None] = {}
        self.kernels: dict[tuple[str, str], None] = {}
        # An array that the loss closes over may be the batch.
        inputs = (*graph.inputs, *graph.consts)
        origins = [Origin.INPUT] * len(inputs)
        origins[:parameter_count] = [Origin.PARAMETER] * parameter_count
        self._is_activation = find_activations(graph.replace(inputs=inputs), origins)
        # A gradient is what the loss scale moves. One that the loss itself takes is not.
        self._is_gradient = flow.derived(graph, [var is graph.inputs[-1] for var in graph.inputs])
        self._covered: set[tuple[str, Var]] = set()
        self._positions = {node: position for position, (node, _) in enumerate(graph.walk())}
        # Saved codes are made under a scale, and then held as bits.
        codes = {node.inputs[0] for node in self._positions if is_bitcast_of_codes(node)}
        codes |= {n.inputs[0] for n in self._positions if n.name == "mpjax_materialize"}
        for node, around in graph.walk():
            path = path_of(node.record)
            self.paths.setdefault(path)
            if node.name in kinds.MATMULS:
                self.sites[node] = _site(node, around, path)
            if node in self.sites or (_casts_to_f16(node) and node.result not in codes):
                self.probes[node] = list(self._new_probes(node, around, path))
            elif kinds.is_kernel(node):
                dtypes = ", ".join(dtype_name(dtype_of(a)) for a in node.inputs if is_float(a))
                self.kernels.setdefault((path, f"{node.name}({dtypes})"))
        if self.paths.keys() <= {OUTSIDE}:
            raise ValueError(
                "The loss function did not call the model that it was handed. It must use its "
                "first argument, and not a model from outside."
            )

    def _kinds(self, node: Node) -> list[Any]:
        """Those of a matmul's two operands, or of a cast's one."""
        decision, found = node.record.decision, []
        is_forward = node.name in kinds.MATMULS and not node.record.is_backward
        weight = decision.weight if decision and is_forward else None
        for slot, atom in enumerate(node.inputs[:2]):
            is_weight = slot == weight if weight is not None else not self._is_activation[atom]
            forward = "weights" if is_weight else "activations"
            found.append("gradients" if self._is_gradient[atom] else forward)
        return found

    def _new_probes(self, node: Node, around: tuple[Node, ...], path: str) -> Iterator[Probe]:
        first = next((i for i, n in enumerate(around) if n.name in ("scan", "while")), len(around))
        position, loop = self._positions[node], self._positions[(*around, node)[first]]
        calls = math.prod(map(runs_of_body, around[first + 1 :]))
        for slot, atom, kind, dtype in _rounded(node, self._kinds(node)):
            if isinstance(atom, Var) and _has_format(dtype) and (path, atom) not in self._covered:
                self._covered.add((path, atom))
                yield Probe(slot, kind, get_format(dtype), path, position, loop, calls)


def is_bitcast_of_codes(node: Node) -> bool:
    """Whether `node` moves saved f16 codes into the bf16 array that holds them, or out of it."""
    atoms = (*node.inputs, *node.outputs)
    return node.name == "bitcast_convert_type" and all(is_float(a) and is_narrow(a) for a in atoms)


def path_of(record: Record | Finding) -> str:
    return OUTSIDE if record.module is None else record.module


def dtype_name(dtype: Any) -> str:
    try:
        return str(get_format(dtype))
    except ValueError:
        return str(dtype)


def _site(node: Node, around: tuple[Node, ...], path: str) -> IndexedMatmul:
    spec = kinds.matmul_spec(node)
    follows_policy = spec is not None and not spec.is_wide
    widest = max(map(dtype_of, node.inputs[:2]), key=lambda dtype: dtype.itemsize)
    precision = str(spec.precision) if follows_policy else dtype_name(widest)
    work = flops(node) * math.prod(map(runs_of_body, around))
    return IndexedMatmul(path, precision, node.record.decision, follows_policy, work)


def _casts_to_f16(node: Node) -> bool:
    is_cast = node.name == "convert_element_type" and isinstance(node.inputs[0], Var)
    return is_cast and dtype_of(node.result) == np.float16 != dtype_of(node.inputs[0])


def _rounded(node: Node, found: list[Kind]) -> Iterator[tuple[int, Atom, Kind, Any]]:
    """The values of a matmul or a cast, each with its slot and the dtype whose range it has."""
    is_backward = "gradients" in found
    if node.record.is_recomputed and not is_backward:
        return
    if node.name not in kinds.MATMULS:
        yield RESULT, node.result, found[0], dtype_of(node.result)
        return
    spec, is_f16 = kinds.matmul_spec(node), kinds.scales_to_f16(node)
    for slot, (atom, kind) in enumerate(zip(node.inputs, found, strict=False)):
        if kind == "gradients" or not is_backward:  # The forward pass has shown the other.
            yield slot, atom, kind, spec.operand_dtype if spec and not is_f16 else dtype_of(atom)
    # In the backward pass, a wide result is a weight's gradient.
    if is_narrow(node.result) or (spec.rounded[RESULT] if is_f16 else not is_backward):
        kind = "gradients" if is_backward else "activations"
        yield RESULT, node.result, kind, dtype_of(node.result)


def _has_format(dtype: np.dtype) -> bool:
    return is_float_dtype(dtype) and dtype.itemsize >= 2
