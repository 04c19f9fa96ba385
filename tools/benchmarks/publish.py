"""Puts the benchmarks' rows into the docs. A table follows a line `<!-- measured: NAME -->`."""

import re
import shutil

from tools.benchmarks.cells import table_row

_TABLE = re.compile(
    r"(?P<head><!-- measured: (?P<name>[\w-]+) -->\n(?P<titles>\|.*)\n\|.*\n)(?P<body>(\|.*\n)*)"
)


def fill_tables(root, rows):
    """Replaces the body of each table that has rows here, and returns what went wrong.

    A table whose rows do not fit its heading stays as it is.
    """
    new, filled, problems = {}, set(), []
    for table, *cells in rows:
        new.setdefault(table, []).append(cells)

    def refill(match):
        name, width = match["name"], len(_cells_of(match["titles"]))
        if name not in new:
            return match[0]
        filled.add(name)
        if any(len(cells) != width for cells in new[name]):
            problems.append(f"the table {name} has {width} columns, and its new rows do not")
            return match[0]
        return match["head"] + "".join(f"{table_row(*cells)}\n" for cells in new[name])

    for page in _pages(root):
        text = page.read_text("utf-8")
        if (refilled := _TABLE.sub(refill, text)) != text:
            page.write_text(refilled, "utf-8")
    return problems + [f"no page has the table {name}" for name in new if name not in filled]


def read_tables(root):
    """The cells of each row of each measured table, by the table's name."""
    return {
        match["name"]: [_cells_of(line) for line in match["body"].splitlines()]
        for page in _pages(root)
        for match in _TABLE.finditer(page.read_text("utf-8"))
    }


def copy_charts(root, charts):
    """Puts each chart in the place of the docs' file of the same name."""
    for chart in charts:
        (place,) = (root / "docs").rglob(chart.name)
        shutil.copyfile(chart, place)


def _pages(root):
    return [root / "README.md", *(root / "docs").rglob("*.md")]


def _cells_of(line):
    return [cell.strip() for cell in line.removeprefix("|").removesuffix("|").split("|")]
