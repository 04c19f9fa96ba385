"""`optgraph export`: write a step as a C library."""

from pathlib import Path

import click

from optgraph.cli.options import PATH, open_program, target_options
from optgraph.cli.output import say


@click.command()
@click.argument("step", metavar="MANIFEST|DIR", type=PATH)
@click.option("-o", "--output", type=PATH, required=True)
@target_options
@click.option("--prefix", default="optgraph", show_default=True, help="Of its files and symbols.")
@click.option("--force", is_flag=True, help="Overwrite files that optgraph did not make.")
def export(
    step: Path, output: Path, triple: str | None, cpu: str | None, prefix: str, force: bool
) -> None:
    """Write the step as a C library, for programs without Python."""
    from optgraph.api.program import compiled_step
    from optgraph.export import library, targets

    target = targets.find_target(triple, cpu)
    names = library.export(compiled_step(open_program(step)), output, target, prefix, force)
    say(f"Wrote {output} for {target}: {', '.join(names)}")
