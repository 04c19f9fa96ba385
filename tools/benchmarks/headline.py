"""Takes the README's table `headline` from the other measured tables."""

from typing import NamedTuple


class Cells(NamedTuple):
    """One column of a table, in the rows that begin with any of `starts`."""

    table: str
    starts: list[list[str]]
    column: int = -1

    def among(self, tables):
        rows = tables[self.table]
        return [row[self.column] for row in rows for x in self.starts if row[: len(x)] == x]


def _last_two(table, *starts):
    return Cells(table, list(starts), -2), Cells(table, list(starts), -1)


# Each row's label, its peer, and the speed-ups of its step and of its whole iteration.
ROWS = [
    (
        "MiniLM, ResNet-50 and GPT-2, with a clip and an EMA",
        "fused AdamW",
        *_last_two("loop", ["minilm", "Full"], ["resnet50", "Full"], ["gpt2", "Full"]),
    ),
    ("LoRA adapters, with a clip and an EMA", "fused AdamW", *_last_two("loop", ["lora", "Full"])),
    (
        "A small PPO agent, with a clip",
        "fused Adam",
        Cells("ppo", [["Clip + Adam"]]),
        Cells("ppo", [["The whole iteration"]]),
    ),
    (
        "A recommender with sparse tables",
        "SparseAdam",
        *_last_two("sparse", ["Matrix factorisation"]),
    ),
]


def rows(tables):
    """Yields the headline's rows. One whose figures have not been measured is left out."""
    for label, peer, *sources in ROWS:
        speed_ups = [cells.among(tables) for cells in sources]
        if all(speed_ups):
            yield "headline", label, peer, *map(_span, speed_ups)


def _span(cells):
    """The lowest and the highest of some speed-ups, as in "1.20x to 1.45x"."""
    ordered = sorted(cells, key=lambda cell: float(cell.removesuffix("x")))
    return ordered[0] if ordered[0] == ordered[-1] else f"{ordered[0]} to {ordered[-1]}"
