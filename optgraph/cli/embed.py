"""`optgraph embed`: put a step into onnxruntime's files."""

from pathlib import Path

import click

from optgraph.cli.options import PATH, target_options
from optgraph.cli.output import say


@click.command()
@click.argument("manifest", type=PATH)
@click.option("--artifacts", type=PATH, help="The folder that generate_artifacts wrote.")
@click.option("-o", "--output", type=PATH, required=True)
@click.option(
    "--kernel",
    type=click.Choice(["native", "portable", "stock"]),
    default="native",
    show_default=True,
    help="A custom operator, standard operators (slow), or a model for the stock optimizer.",
)
@target_options
@click.option("--force", is_flag=True, help="Overwrite existing files.")
def embed(
    manifest: Path,
    artifacts: Path | None,
    output: Path,
    kernel: str,
    triple: str | None,
    cpu: str | None,
    force: bool,
) -> None:
    """Put the step into onnxruntime-training's files.

    Without --artifacts, writes just the custom operator, for plain onnxruntime.
    """
    from optgraph.embed import embedding
    from optgraph.export.targets import find_target

    if (triple or cpu) and kernel != "native":
        raise click.UsageError("--triple and --cpu go with --kernel native")
    names = embedding.embed(manifest, artifacts, output, kernel, force, find_target(triple, cpu))
    say(f"Wrote {output}: {', '.join(names)}")
