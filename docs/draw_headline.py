"""Draws the benchmarks' budgets as `images/headline.png`: run `python docs/draw_headline.py`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

MANUAL = Path(__file__).parent
EXPERT = "expert"
CELL = re.compile(r"(\d+), (\d+)")

text = (MANUAL / "benchmarks.md").read_text()
figure = Figure(figsize=(8, 4.2), layout="constrained")
axes = figure.subplots()
for name, cells in re.findall(
    r"^\| `(.+?)` ((?:\| \d+, \d+ )+)\|$", text.split("| Budget")[1], re.M
):
    times, peaks = zip(*(map(int, cell) for cell in CELL.findall(cells)), strict=True)
    axes.plot([peak / 1024 for peak in peaks], times, "o-", label=f"mpjax {name}")
experts = re.findall(rf"^\| {EXPERT}, (.+?) \| (\d+) \| \d+ \| (\d+) \|$", text, re.M)
for number, (name, time, peak) in enumerate(experts):
    place = int(peak) / 1024, int(time)
    axes.plot(*place, "ks", label=None if number else "expert, by hand")
    axes.annotate(name, place, (0, -14), textcoords="offset points", ha="center", fontsize=8)
axes.set(xlabel="peak memory, GiB", ylabel="estimated step time, ms", xmargin=0.12)
axes.set_title("One unedited decoder on an H100's compiler, from budget=0 to budget=1", loc="left")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, fontsize=9)
figure.savefig(MANUAL / "images" / "headline.png", dpi=110)
