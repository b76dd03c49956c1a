"""Draws the README's table as `images/headline.png`: run `python docs/draw_headline.py`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

MANUAL = Path(__file__).parent

table = re.search(r"^\|.*?(?=\n\n)", (MANUAL.parent / "README.md").read_text(), re.M | re.S)
header, _, *rows = (
    [cell.strip() for cell in line[1:-1].split("|")] for line in table[0].split("\n")
)
names = [row[0].replace("`", "").replace('"', "") for row in rows]
colours = ["#2a6fbb" if "mpjax" in name else "#b4b4b4" for name in names]

figure = Figure(figsize=(11, 2.1), layout="constrained")
for column, axes in enumerate(figure.subplots(1, len(header) - 1, sharey=True), 1):
    bars = axes.barh(names, [float(row[column]) for row in rows], color=colours)
    axes.bar_label(bars, padding=3, fontsize=9)
    axes.set_title(header[column], fontsize=10, loc="left")
    axes.set(xticks=[], xmargin=0.25)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0)
axes.invert_yaxis()
figure.savefig(MANUAL / "images" / "headline.png", dpi=110)
