"""Takes the README's table `headline` from the other measured tables."""

# The label of each row, its peer, the table that it comes from, and the first cells of the rows
# there that it covers. Those rows end with the speed-ups of the step and of the whole iteration.
ROWS = [
    (
        "MiniLM, ResNet-50 and GPT-2, with a clip and an EMA",
        "fused AdamW",
        "loop",
        [[workload, "Full"] for workload in ("minilm", "resnet50", "gpt2")],
    ),
    ("LoRA adapters, with a clip and an EMA", "fused AdamW", "loop", [["lora", "Full"]]),
    ("A recommender with sparse tables", "SparseAdam", "sparse", [["Matrix factorisation"]]),
]


def rows(tables):
    """Yields the headline's rows. One whose figures have not been measured is left out."""
    for label, peer, table, starts in ROWS:
        covered = [row for row in tables[table] for x in starts if row[: len(x)] == x]
        if covered:
            steps, iterations = ([row[column] for row in covered] for column in (-2, -1))
            yield "headline", label, peer, _span(steps), _span(iterations)


def _span(cells):
    """The lowest and the highest of some speed-ups, as in "1.20x to 1.45x"."""
    ordered = sorted(cells, key=lambda cell: float(cell.removesuffix("x")))
    return ordered[0] if ordered[0] == ordered[-1] else f"{ordered[0]} to {ordered[-1]}"
