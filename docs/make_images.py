"""Draws the manual's pictures: python docs/make_images.py [folder]"""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent
# Where each batch of one optimizer step has labels.
BATCHES = {
    "rank 0, batch 1": "11101111",
    "rank 0, batch 2": "00001000",
    "rank 1, batch 1": "01000110",
    "rank 1, batch 2": "10110101",
}


def draw_step():
    counts = [labels.count("1") for labels in BATCHES.values()]
    divisors = {
        "Lightning: the mean of the batches' means": [len(counts) * count for count in counts],
        "Here: the step's sum over the step's count": [sum(counts)] * len(counts),
    }
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.1), sharey=True, layout="constrained")
    for axes, colour, (title, by_batch) in zip(panels, ("C3", "C0"), divisors.items()):
        for row, (labels, divisor) in enumerate(zip(BATCHES.values(), by_batch)):
            axes.axhspan(row - 0.44, row + 0.44, color="0.94", zorder=0)
            for position, is_labelled in enumerate(map(int, labels)):
                if is_labelled:
                    axes.scatter(position, row, s=3000 / divisor, color=colour)
                else:
                    axes.scatter(position, row, s=14, color="0.6", marker="x", linewidths=1)
            axes.text(8, row, f"1/{divisor} each", va="center")
        axes.set(xlim=(-0.7, 10), ylim=(len(counts) - 0.5, -0.5), xticks=[], frame_on=False)
        axes.set_yticks(range(len(counts)), list(BATCHES))
        axes.tick_params(length=0)
        axes.set_title(title, fontsize=11)
    legend = "A dot is a label, and its area is its weight in the gradient. A cross is a hole."
    figure.supxlabel(legend, fontsize=10)
    return figure


def figure_of(page):
    """The one that the page's own code makes."""
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)
    names = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)  # Lightning writes its logs to the working directory
        exec("\n".join(blocks), names)
    return names["figure"]


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else DOCS / "images"
    folder.mkdir(exist_ok=True)
    for name, figure in {"step": draw_step(), "scores": figure_of("scores.md")}.items():
        figure.savefig(folder / f"{name}.png", dpi=110)
