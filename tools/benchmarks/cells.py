"""How figures are written in the cells of a table."""


def table_row(*cells):
    return f"| {' | '.join(cells)} |"


def compared(ours, peer):
    """Three cells of a row: our milliseconds, the peer's, and our speed-up."""
    return [ms(ours), ms(peer), times(peer / ours)]


def ms(value):
    return f"{value:.3g}" if value < 999 else f"{value:,.0f}"


def times(ratio):
    return f"{ratio:.2f}x"


def above(ours, floor):
    """How far our time is above the floor's, as a percentage. Empty if there is no floor."""
    return f"{ours / floor - 1:+z.0%}" if floor else ""
