"""Terminal output in which users' names are only ever text."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from optgraph import OptgraphError

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")


def plain(text: str, lines: bool = False) -> str:
    """`text` with control characters spelled out. With `lines`, line breaks stay."""
    return "".join(
        c if c.isprintable() or (lines and c == "\n") else c.encode("unicode_escape").decode()
        for c in text
    )


def say(text: str) -> None:
    click.echo(plain(text))


def print_json(content: object) -> None:
    click.echo(json.dumps(content, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A heading that ends with `>` aligns its column to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        is_number = heading.endswith(">")
        table.add_column(
            heading.rstrip(">"),
            justify="right" if is_number else "left",
            no_wrap=is_number,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 120
    console.print()
    console.print(table)


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_output(output: Path, source: Path, force: bool) -> None:
    """Refuse to overwrite a file unasked, and make the folder that it goes in."""
    try:
        if output.exists() and source.exists() and output.samefile(source):
            raise OptgraphError(f"{output}: is the input itself; choose another name")
        if output.exists() and not force:
            raise OptgraphError(f"{output}: already exists; choose another name, or use --force")
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptgraphError(f"{output}: cannot write: {error.strerror}") from None
