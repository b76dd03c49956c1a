"""A report's modules as a table that fits 80 columns, with its footnotes."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.text import Text

from mpjax._tools.inspection.advice import LARGE_ERROR, MUCH_UNDERFLOW
from mpjax._tools.inspection.ranges import Range
from mpjax._tools.inspection.rows import ModuleReport, amount, label, listed, percent
from mpjax._tools.inspection.rule_writing import any_number

MOST_ROWS = 32  # Beyond it, numbered modules that are alike share a row.

BAD, _DOUBTFUL, QUIET = "bold red", "yellow", "dim"
_RANGE_COLUMNS = ["log2", "over", "under"]
_SPACED_FIRST = (2, 5, 1, 8, 0, 3, 4, 6, 7, 2, 5)  # The columns that spare room goes before.


def render(modules: Mapping[str, ModuleReport], *, has_run: bool) -> Group:
    rows = modules.values()
    work, reasons = summed(row.work for row in rows), summed(row.wide_reasons for row in rows)
    marks = {reason: chr(ord("a") + index) for index, reason in enumerate(reasons)}
    total = sum(work.values()) or 1
    header = ["module", "stored", "matmuls"]
    if has_run:
        header += [*_RANGE_COLUMNS, *_RANGE_COLUMNS]
    # A NaN in the forward pass reaches every gradient, and a column of them tells nothing.
    if any(row.gradient_error not in (None, math.inf) for row in rows):
        header.append("error")
    cells = [_cells(name, group, total, marks)[: len(header)] for name, group in _grouped(modules)]
    notes = [
        Text(
            f"({marks[reason]}) {percent(n / total)} of the work is not narrowed: {reason}.", QUIET
        )
        for reason, n in reasons.items()
    ]
    return Group(_Grid(header, cells), *notes, *_notes(modules, total))


def _notes(modules: Mapping[str, ModuleReport], total: int) -> Iterator[Text]:
    """Why the rest is narrowed, the author's requests, attention, heads and the opaque kernels."""
    for reason, n in summed(row.narrow_reasons for row in modules.values()).items():
        yield Text(f"{percent(n / total)} of the work follows the policy: {reason}.", QUIET)
    for field, start, style in (
        ("honoured", "Honoured:", QUIET),
        ("overridden", "Overridden as a default:", QUIET),
        ("attention", "Attention is", QUIET),
        ("head", "A large head is", QUIET),
        ("kernels", "Opaque, and not counted:", _DOUBTFUL),
    ):
        for words in dict.fromkeys(w for row in modules.values() for w in getattr(row, field)):
            paths = [path for path, row in modules.items() if words in getattr(row, field)]
            yield Text(f"{start} {words}, in {listed(paths)}.", style)


def _grouped(modules: Mapping[str, ModuleReport]) -> Iterator[tuple[str, list[ModuleReport]]]:
    groups = collections.defaultdict(list)
    for path, row in modules.items():
        stands_alone = len(modules) <= MOST_ROWS or row.overflows
        pattern = path if stands_alone else any_number(path)
        groups[pattern, tuple(row.storage), tuple(row.work), tuple(row.wide_reasons)].append(path)
    for key, paths in groups.items():
        name = label(paths[0]) if len(paths) == 1 else f"{key[0]} x{len(paths)}"
        yield name, [modules[path] for path in paths]


def _cells(
    name: str, rows: Sequence[ModuleReport], total: int, marks: Mapping[str, str]
) -> list[Text]:
    """A row for several modules sums their bytes and work, and shows the worst of the rest."""
    storage, work = summed(row.storage for row in rows), summed(row.work for row in rows)
    notes = ",".join(marks[reason] for reason in rows[0].wide_reasons)
    errors = [row.gradient_error for row in rows if row.gradient_error is not None]
    overflows = any(row.overflows for row in rows)
    return [
        Text(f"{name} !", BAD) if overflows else Text(name),
        _with_dtype(storage, amount(sum(storage.values()), "B")),
        _with_dtype(work, percent(sum(work.values()) / total), f"({notes}) " if notes else ""),
        *_range_cells([row.activations for row in rows if row.activations]),
        *_range_cells([row.gradients for row in rows if row.gradients]),
        _share(max(errors), _DOUBTFUL, LARGE_ERROR) if errors else Text(),
    ]


def _with_dtype(amounts: Mapping[str, int], figure: str, note: str = "") -> Text:
    return Text.assemble((note, QUIET), f"{figure} {'+'.join(amounts)}" if amounts else "")


def _range_cells(ranges: Sequence[Range]) -> list[Text]:
    if not ranges:
        return [Text(), Text(), Text()]
    ends = [end for found in ranges for end in found.exponents or ()]
    return [
        Text(f"{min(ends)}..{max(ends)}" if ends else "zero"),
        _share(max(found.overflow for found in ranges), BAD, 0),
        _share(max(found.underflow for found in ranges), _DOUBTFUL, MUCH_UNDERFLOW),
    ]


def _share(share: float, style: str, limit: float) -> Text:
    return Text(percent(share), style if share > limit else "") if share else Text("-", QUIET)


def summed(amounts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for each in amounts:
        totals.update(each)
    return dict(totals.most_common())


class _Grid:
    """rich's own table has no heading over several columns, and breaks long paths."""

    def __init__(self, header: list[str], rows: list[list[Text]]) -> None:
        self._rows = [[Text(name, "bold") for name in header], *rows]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        names, *widths = (max(map(len, column)) for column in zip(*self._rows, strict=True))
        gaps = [1] * len(widths)
        for column in _SPACED_FIRST:
            if column < len(gaps) and names + sum(widths) + sum(gaps) < options.max_width:
                gaps[column] += 1
        widths = [width + gap for width, gap in zip(widths, gaps, strict=True)]
        names = max(min(names, options.max_width - sum(widths)), len("module"))
        if len(widths) > 2:
            titles = [
                " " * gaps[start]
                + f" {title} ".center(sum(widths[start : start + 3]) - gaps[start], "─")
                for title, start in (("activations", 2), ("gradients", 5))
            ]
            yield Text(" " * (names + sum(widths[:2])) + "".join(titles), "bold")
        for number, (name, *cells) in enumerate(self._rows):
            if len(name) > names:  # A path is for pasting, so it gets a line and stays whole.
                yield name
                name = Text()
            line = Text.assemble(name, " " * (names - len(name)), no_wrap=True)
            for cell, width in zip(cells, widths, strict=True):
                line.append(" " * (width - len(cell))).append(cell)
            yield line
            if number == 0:
                yield Text("─" * (names + sum(widths)), QUIET, no_wrap=True, overflow="crop")
