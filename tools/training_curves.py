"""Draw the training losses of `compare_precision.py`."""

import matplotlib.pyplot as plt
import numpy as np

WINDOW, EVERY = 20, 5
# Runs that agree lie on each other, so each is thinner than the one beneath it.
STYLES = [
    {"color": "0.78", "linewidth": 3.6},
    {"color": "C0", "linewidth": 1.5},
    {"color": "C1", "linewidth": 0.9, "linestyle": (0, (3, 2))},
]


def draw(curves, path):
    """`curves` has the loss of each batch, by task, run and seed."""
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    plt.rcParams["font.family"] = "DejaVu Sans"
    figure, panels = plt.subplots(
        1, len(curves), figsize=(8, 3.2), layout="constrained", squeeze=False
    )
    for axes, (task, runs) in zip(panels[0], curves.items(), strict=True):
        for (run, seeds), style in zip(runs.items(), STYLES, strict=False):
            for losses in seeds:
                window = min(WINDOW, len(losses))
                means = np.convolve(losses, np.ones(window) / window, "valid")
                steps = np.arange(window, len(losses) + 1)
                (line,) = axes.plot(steps[::EVERY], means[::EVERY], **style)
            line.set_label(run.replace("`", ""))
        axes.set(title=task, xlabel="Step")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel(f"Training loss, mean of {WINDOW} batches")
    panels[0, -1].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})
