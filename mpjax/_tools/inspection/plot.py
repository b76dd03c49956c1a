"""A report's exponent histograms as a picture."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpjax._policy.policy import PrecisionPolicy
from mpjax._tools.inspection.ranges import Range, limits
from mpjax._tools.inspection.rows import KINDS, ModuleReport, label, power

_FITS, _OVERFLOWS, _UNDERFLOWS = "#3b6ea5", "#d1242f", "#e08a00"
_WIDEST = 72  # Exponents. A format's limit that is further off is left out.


def draw(policy: PrecisionPolicy, rows: dict[str, ModuleReport], loss_scale: float | None) -> Any:
    try:
        from matplotlib import pyplot
        from matplotlib.patches import Patch
    except ImportError:
        raise ImportError("plot needs matplotlib: pip install 'mpjax[plot]'") from None
    if loss_scale is None:
        raise ValueError("Nothing was run, so there is nothing to plot. Give inspect real arrays.")
    modules = {path: row for path, row in rows.items() if row.activations or row.overflows}
    if not modules:
        raise ValueError("The model has no matmuls, so no value is rounded and none is plotted.")

    row_inches = 0.3 if len(modules) <= 32 else 0.16
    figure, panels = pyplot.subplots(
        ncols=3,
        sharey=True,
        figsize=(11, 1.7 + row_inches * len(modules)),
        width_ratios=[3, 2, 3],
        layout="constrained",
    )
    figure.get_layout_engine().set(wspace=0.05)  # type: ignore[union-attr, call-arg]
    for axes, kind in zip(panels, KINDS, strict=True):
        _draw_panel(axes, [getattr(row, kind) for row in modules.values()])
        scaled = f", at a loss scale of {power(loss_scale)}" * (kind == "gradients")
        axes.set_title(kind + scaled, fontsize=10)
    names = [f"{label(path)} ({'+'.join(row.work) or 'cast'})" for path, row in modules.items()]
    panels[0].set_yticks(-np.arange(len(names)), names, fontsize=8, parse_math=False)
    panels[0].set_ylim(0.5 - len(names), 0.5)
    for tick, row in zip(panels[0].get_yticklabels(), modules.values(), strict=True):
        if row.overflows:
            tick.set(color=_OVERFLOWS, fontweight="bold")
    keys = [
        Patch(color=_UNDERFLOWS, label="rounds to zero"),
        Patch(color=_UNDERFLOWS, alpha=0.15, label="subnormal: loses digits"),
        Patch(color=_FITS, label="fits"),
        Patch(color=_OVERFLOWS, label="overflows"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.suptitle(f"What each module rounds under {policy}", fontsize=12)
    return figure


def _draw_panel(axes: Any, ranges: Sequence[Range | None]) -> None:
    from matplotlib.ticker import MaxNLocator

    rows = {-index: found for index, found in enumerate(ranges) if found is not None}
    filled = [end for found in rows.values() for end in found.exponents or ()] or [0]
    edges = [edge for found in rows.values() for edge in limits(found.format)]
    near = [e for e in edges if max(e, *filled) - min(e, *filled) <= _WIDEST]
    left, right = min(filled + near) - 2, max(filled + near) + 2
    for y, found in rows.items():
        low, high = limits(found.format)
        normal = math.log2(found.format.smallest_normal)
        zones = [(left, low, _UNDERFLOWS, 0.25), (low, normal, _UNDERFLOWS, 0.1)]
        for start, end, color, alpha in [*zones, (high, right, _OVERFLOWS, 0.15)]:
            if start < end:
                axes.fill_between([start, end], y - 0.5, y + 0.5, color=color, alpha=alpha, lw=0)
        tallest = max(found.histogram.values(), default=1)
        exponents = np.arange(left, right)
        counts = np.array([found.histogram.get(int(e), 0) for e in exponents])
        # One value that overflows is enough, so no bar is too short to see.
        heights = np.where(counts > 0, 0.12 + 0.73 * counts / tallest, 0)
        for color, start, end in (
            (_UNDERFLOWS, left, low),
            (_FITS, low, high),
            (_OVERFLOWS, high, right),
        ):
            own = heights * ((start <= exponents) & (exponents < end))
            if own.any():
                bins = np.arange(left, right + 1)
                axes.stairs(y - 0.42 + own, bins, baseline=y - 0.42, fill=True, color=color, lw=0)
    axes.set_xlim(left, right)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 4, 8, 10], integer=True))
    axes.xaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:.0f}}}$")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
