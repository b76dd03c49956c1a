"""The report's figures for each module."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import get_args

from mpjax._formats import get_format
from mpjax._tools.inspection.census import OUTSIDE, Census, Kind
from mpjax._tools.inspection.ranges import Range, Tally, combine
from mpjax._tools.inspection.reference import Outcome
from mpjax._tools.inspection.subject import Subject

KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclasses.dataclass(frozen=True)
class ModuleReport:
    """One module's own parameters and matmuls, without those of its submodules.

    Attributes:
        storage: The bytes of its parameters, by dtype.
        work: The floating-point operations of its matmuls and convolutions in both passes, by
            the precision that they run in.
        wide_reasons: The part of that work which is not narrowed, by the reason.
        activations: What its matmuls take and give in the forward pass, other than weights.
        weights: The parameters that they take.
        gradients: The activations' gradients, under the report's loss scale.
        gradient_error: The relative L2 error of its parameters' gradient against f32's.
    """

    storage: dict[str, int]
    work: dict[str, int]
    wide_reasons: dict[str, int]
    activations: Range | None = None
    weights: Range | None = None
    gradients: Range | None = None
    gradient_error: float | None = None

    @property
    def overflows(self) -> bool:
        """Whether any of its values are beyond their format's range."""
        return any(found and found.overflow for found in (getattr(self, kind) for kind in KINDS))


def static_rows(subject: Subject, census: Census) -> dict[str, ModuleReport]:
    """What is known without a run, in the order in which the modules are called."""
    rows: dict[str, ModuleReport] = collections.defaultdict(lambda: ModuleReport({}, {}, {}))
    for path, array in [*zip(subject.owners, subject.parameters, strict=True), *subject.frozen]:
        _add(rows[path].storage, _name(array.dtype), array.size * array.dtype.itemsize)
    for site in census.sites.values():
        _add(rows[site.path].work, site.precision, site.flops)
        if site.reason is not None:
            _add(rows[site.path].wide_reasons, site.reason, site.flops)
    order = sorted((*census.paths, *rows), key=lambda path: path == OUTSIDE)
    return {path: rows[path] for path in order if path in rows}


def measured_rows(
    rows: dict[str, ModuleReport], subject: Subject, tallies: Sequence[Tally], outcome: Outcome
) -> dict[str, ModuleReport]:
    """`rows` with their ranges and errors."""
    groups, owned = collections.defaultdict(list), collections.defaultdict(list)
    for tally in tallies:
        groups[tally.site.path, tally.probe.kind].append(tally)
    for index, path in enumerate(subject.owners):
        owned[path].append(index)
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


def _name(dtype: object) -> str:
    try:
        return str(get_format(dtype))
    except ValueError:
        return str(dtype)
