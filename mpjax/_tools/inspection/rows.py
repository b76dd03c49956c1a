"""The report's figures for each module."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import get_args

import jax

from mpjax._jaxpr.graph import Graph
from mpjax._jaxpr.record import Rewrite
from mpjax._ops.attention import attention_p, describe_back_end
from mpjax._tools.inspection.matmul_index import OUTSIDE, Kind, MatmulIndex, dtype_name, path_of
from mpjax._tools.inspection.ranges import Histogram, Range, combine
from mpjax._tools.inspection.reference import Outcome
from mpjax._tools.inspection.subject import Subject

KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclasses.dataclass(frozen=True)
class ModuleReport:
    """One module's own parameters, matmuls and casts to f16, without those of its submodules.

    Attributes:
        storage: The bytes of its parameters, by dtype.
        work: The floating-point operations of its matmuls and convolutions in both passes, by
            the precision that they run in.
        wide_reasons: The part of that work which is not narrowed, by the reason.
        activations: What those take and give in the forward pass, other than weights.
        weights: The parameters that they take, and any that are stored in f16.
        gradients: The activations' gradients, under the report's loss scale.
        gradient_error: The relative L2 error of its parameters' gradient against f32's.
        narrow_reasons: The rest of the work, by the reason why it follows the policy.
        honoured: The work that its author asked f32 for and that gets it, by what they wrote.
        overridden: The same, where f32 covers most of the model and so counts as a default.
        kernels: The calls that no policy reaches, such as Pallas's, with their operands' dtypes.
        attention: How its attention runs: the back end, or why it is not fused.
        head: If it is a large head, whether it runs in chunks, or why not.
    """

    storage: dict[str, int]
    work: dict[str, int]
    wide_reasons: dict[str, int]
    activations: Range | None = None
    weights: Range | None = None
    gradients: Range | None = None
    gradient_error: float | None = None
    narrow_reasons: dict[str, int] = dataclasses.field(default_factory=dict)
    honoured: dict[str, int] = dataclasses.field(default_factory=dict)
    overridden: dict[str, int] = dataclasses.field(default_factory=dict)
    kernels: list[str] = dataclasses.field(default_factory=list)
    attention: list[str] = dataclasses.field(default_factory=list)
    head: list[str] = dataclasses.field(default_factory=list)

    @property
    def overflows(self) -> bool:
        """Whether any of its values are beyond their format's range."""
        return any(found and found.overflow for found in (getattr(self, kind) for kind in KINDS))


def static_rows(subject: Subject, index: MatmulIndex, step: Graph) -> dict[str, ModuleReport]:
    """What is known without a run, in the order in which the modules are called."""
    rows: dict[str, ModuleReport] = collections.defaultdict(lambda: ModuleReport({}, {}, {}))
    for path, array in [*zip(subject.owners, subject.parameters, strict=True), *subject.frozen]:
        _add(rows[path].storage, dtype_name(array.dtype), array.size * array.dtype.itemsize)
    for site in index.sites.values():
        row = rows[site.path]
        _add(row.work, site.precision, site.flops)
        reasons = row.narrow_reasons if site.is_narrow else row.wide_reasons
        _add(reasons, site.reason.value, site.flops)
        if (decision := site.decision) and decision.request:
            requests = row.overridden if decision.is_overridden else row.honoured
            _add(requests, decision.request.value, site.flops)
    for probe in itertools.chain(*index.probes.values()):
        rows.setdefault(probe.path, ModuleReport({}, {}, {}))
    for path, kernel in index.kernels:
        rows[path].kernels.append(kernel)
    for path, rewrite, words in dict.fromkeys(_rewrites(step)):
        row = rows[path]
        (row.attention if rewrite is Rewrite.ATTENTION else row.head).append(words)
    order = sorted((*index.paths, *rows), key=lambda path: path == OUTSIDE)
    return {path: rows[path] for path in order if path in rows}


def _rewrites(step: Graph) -> Iterator[tuple[str, Rewrite, str]]:
    """The path of each attention and large head of a rewritten step, and how it runs."""
    client = jax.local_devices()[0].client
    platform = "cuda" if "cuda" in client.platform_version else client.platform
    for node, _ in step.walk():
        if node.op is attention_p:  # Its back end is chosen only when the platform is known.
            avals = [atom.aval for atom in node.inputs]
            back_end = describe_back_end(node.params["spec"], avals, platform)
            yield path_of(node.record), Rewrite.ATTENTION, f"fused, by {back_end}"
    for finding in step.findings():
        if finding.refusal:
            missed = "not fused" if finding.rewrite is Rewrite.ATTENTION else "not chunked"
            yield path_of(finding), finding.rewrite, f"{missed}, as {finding.refusal}"
        elif finding.rewrite is Rewrite.HEAD:
            yield path_of(finding), finding.rewrite, "run with its loss in chunks"


def measured_rows(
    rows: dict[str, ModuleReport],
    subject: Subject,
    histograms: Sequence[Histogram],
    outcome: Outcome,
) -> dict[str, ModuleReport]:
    """`rows` with their ranges and errors."""
    groups, owned = collections.defaultdict(list), collections.defaultdict(list)
    for histogram in histograms:
        groups[histogram.probe.path, histogram.probe.kind].append(histogram)
    for position, path in enumerate(subject.owners):
        owned[path].append(position)
    return {
        path: dataclasses.replace(
            row,
            activations=combine(groups[path, "activations"], outcome.shift),
            weights=combine(groups[path, "weights"], outcome.shift),
            gradients=combine(groups[path, "gradients"], outcome.shift),
            gradient_error=outcome.error(owned[path]) if owned[path] else None,
        )
        for path, row in rows.items()
    }


def _add(totals: dict[str, int], key: str, amount: int) -> None:
    totals[key] = totals.get(key, 0) + amount
