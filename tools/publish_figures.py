"""Put the rows that the benchmarks printed into the docs' tables, and draw the charts.

A table follows a line `<!-- measured: NAME -->`. One that has no rows in ROWS stays as it is.

Usage: python tools/publish_figures.py ROWS
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
TABLE = re.compile(r"(<!-- measured: ([\w-]+) -->\n\|.*\n\|.*\n)((?:\|.*\n)*)")


def cells_of(row):
    return [cell.strip() for cell in row.strip("|\n").split("|")]


def fill(page, rows):
    """Put `rows` into a page's tables, and return the cells of all its tables by name."""

    def filled(match):
        heading, name, old = match.groups()
        width = len(cells_of(heading.splitlines()[1]))
        assert all(len(cells_of(row)) == width for row in rows.get(name, ())), name
        return heading + "".join(rows.pop(name, [old]))

    page.write_text(text := TABLE.sub(filled, page.read_text()))
    return {name: list(map(cells_of, x.splitlines())) for _, name, x in TABLE.findall(text)}


def draw_bars(path, labels, colours, panels, scale="linear"):
    """Draw bar charts side by side. `panels` has each one's values and their labels' format."""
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
        axes.set_xlim(0.5 * start, max(values) * (1.15 + 0.35 * start))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def draw_speed(tables):
    bars = {f"{x[1]}, over torch fused": x[4] for x in tables["step"] if x[0] == "minilm"}
    bars |= {f"8-bit AdamW, over {x[0]}": x[3] for x in tables["packed-peers"]}
    bars |= {f"{x[0]}, over {x[1]}": x[4] for x in tables["offload"] + tables["rules"]}
    bars |= {f"{x[0]}, over HeavyBall": x[6] for x in tables["rules"] if x[6]}
    bars |= {f"{x[0]}, over {x[2]}": x[5] for x in tables["matrices"] if x[1] == "minilm"}
    ratios = [float(x.rstrip("x")) for x in bars.values()]
    panel = {"Times as fast as the peer": (ratios, "{:.2f}")}
    draw_bars(DOCS / "reference/performance.svg", list(bars), "tab:blue", panel, "log")


def draw_memory(tables):
    labels, *columns = zip(*tables["memory"], strict=True)
    peaks, times = ([float(x.replace(",", "")) for x in column] for column in columns)
    panels = {
        "Peak memory, bytes a parameter": (peaks, "{:.1f}"),
        "Iteration, ms": (times, "{:.0f}"),
    }
    colours = ["gray" if "'" in label else "tab:blue" for label in labels]
    draw_bars(DOCS / "guides/memory.svg", labels, colours, panels)


def main():
    rows, tables = {}, {}
    for name, row in re.findall(r"^([\w-]+): (\|.*\n)", Path(sys.argv[1]).read_text(), re.M):
        rows.setdefault(name, []).append(row)
    for page in DOCS.rglob("*.md"):
        tables |= fill(page, rows)
    assert not rows, f"no page has the tables {list(rows)}"
    draw_speed(tables)
    draw_memory(tables)


if __name__ == "__main__":
    main()
