"""Draws the charts of speed and memory from the docs' tables."""


def draw(root, tables):
    """Draws each chart whose tables have rows."""
    if speed_ups := speed_bars(tables):
        panel = {"Times as fast as the peer": (list(speed_ups.values()), "{:.2f}")}
        path = root / "docs/reference/performance.svg"
        _draw_bars(path, list(speed_ups), "tab:blue", panel, scale="log")

    if tables["memory"]:
        labels, peaks, times = memory_bars(tables)
        panels = {
            "Peak memory, bytes a parameter": (peaks, "{:.1f}"),
            "Iteration, ms": (times, "{:.0f}"),
        }
        # A peer's label starts with its package, as in "torch's".
        colours = ["gray" if "'" in label else "tab:blue" for label in labels]
        _draw_bars(root / "docs/guides/memory.svg", labels, colours, panels)


def speed_bars(tables):
    """Each step's speed-up over its peer, by a label that names both."""
    bars = {}
    for workload, step, _, _, speed_up, _ in tables["step"]:
        if workload == "minilm":
            bars[f"{step}, over torch fused"] = speed_up
    for peer, _, _, speed_up in tables["packed-peers"]:
        bars[f"8-bit AdamW, over {peer}"] = speed_up
    for step, peer, _, _, speed_up, *_ in tables["offload"] + tables["optimizers"]:
        bars[f"{step}, over {peer}"] = speed_up
    for optimizer, workload, peer, _, _, speed_up in tables["matrices"]:
        if workload.startswith("minilm") and not peer.startswith("our"):
            bars[f"{optimizer}, over {peer}"] = speed_up
    return {label: float(cell.removesuffix("x")) for label, cell in bars.items()}


def memory_bars(tables):
    """The label, the peak and the iteration's time of each way to train."""
    labels, *columns = zip(*tables["memory"], strict=True)
    peaks, times = ([float(cell.replace(",", "")) for cell in column] for column in columns)
    return [label.replace("`", "") for label in labels], peaks, times


def _draw_bars(path, labels, colours, panels, scale="linear"):
    """Draws bar charts side by side. `panels` has each one's values and their labels' format."""
    import matplotlib.pyplot as plt  # which only `make bench` installs

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    size = 8, 0.8 + 0.22 * len(labels)
    figure, grid = plt.subplots(
        1, len(panels), sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    for axes, (title, (values, form)) in zip(grid[0], panels.items(), strict=True):
        start = float(scale == "log")
        bars = axes.barh(labels, [x - start for x in values], left=start, color=colours)
        axes.bar_label(bars, [form.format(x) for x in values], padding=2)
        axes.set(xlabel=title, ylim=(len(labels) - 0.4, -0.6), xscale=scale)
        axes.set_xlim(0.8 * min(*values, 1) * start, max(values) * (1.15 + 0.35 * start))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
