"""The report's figures for each module, and how figures and paths are spelt."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import get_args

from mpjax._formats.devices import local_platform
from mpjax._jaxpr.graph import Graph
from mpjax._jaxpr.record import Finding, Reason, Rewrite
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
    for path, array in zip(subject.owners, subject.weights, strict=True):
        _add(rows[path].storage, dtype_name(array.dtype), array.size * array.dtype.itemsize)
    for site in index.sites.values():
        row, decision = rows[site.path], site.decision
        _add(row.work, site.precision, site.flops)
        reasons = row.narrow_reasons if site.is_narrow else row.wide_reasons
        _add(reasons, (decision.reason if decision else Reason.OUTSIDE).value, site.flops)
        if decision and decision.request:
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
    in_one_chunk: set[Finding] = set()
    for node, _ in step.walk():
        if node.name == "chunked" and node.op.is_whole_on(local_platform()):
            in_one_chunk.update(node.record.findings or ())
        if node.op is attention_p:  # Its back end is chosen only when the platform is known.
            avals = [atom.aval for atom in node.inputs]
            back_end = describe_back_end(node.params["spec"], avals, local_platform())
            yield path_of(node.record), Rewrite.ATTENTION, f"fused, by {back_end}"
    for finding in step.findings():
        if finding.refusal:
            missed = "not fused" if finding.rewrite is Rewrite.ATTENTION else "not chunked"
            yield path_of(finding), finding.rewrite, f"{missed}, as {finding.refusal}"
        elif finding in in_one_chunk:
            yield path_of(finding), finding.rewrite, "not chunked, as it fits one chunk here"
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
    for position, path in enumerate(subject.owners[: len(subject.parameters)]):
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


def label(path: str) -> str:
    return path or "(model)"


def listed(paths: Collection[str]) -> str:
    names = [repr(path) if path else "the model itself" for path in sorted(paths)]
    if len(names) > 3:
        names[2:] = [f"{len(names) - 2} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def percent(share: float) -> str:
    """In at most five characters. It says 0% and 100% only of none and all."""
    if not math.isfinite(share):
        return "inf"
    if share >= 10:
        return ">999%"
    if 0.995 <= share < 1:
        return ">99%"
    if 0 < share < 0.0095:
        return "<.01%" if share < 0.0001 else f"{100 * share:.2f}%"
    return f"{100 * share:.1f}%" if 0 < share < 0.0995 else f"{100 * share:.0f}%"


def power(value: float) -> str:
    """As Python would take it, with a power of two as one."""
    fraction, exponent = math.frexp(value)
    return f"2**{exponent - 1}" if fraction == 0.5 and value != 1 else f"{value:g}"


def amount(count: float, unit: str) -> str:
    """Such as `1.2MB`, in powers of 1000."""
    prefixes = ["", *"kMGTPE"]
    while count >= 999.5 and len(prefixes) > 1:
        count, prefixes = count / 1000, prefixes[1:]
    digits = 1 if prefixes[0] and count < 9.95 else 0
    return f"{count:.{digits}f}{prefixes[0]}{unit}"
