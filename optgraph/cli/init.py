"""`optgraph init`: write a first manifest for a model."""

from pathlib import Path

import click

from optgraph.cli.options import PATH
from optgraph.cli.output import check_output, say


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, default="manifest.yaml", show_default=True)
@click.option(
    "--shapes", is_flag=True, help="List the tensors in the manifest, which then needs no MODEL."
)
@click.option(
    "--optimizer",
    default="adamw",
    show_default=True,
    metavar="KIND",
    help="A matrix rule such as muon gets the hidden layers, and AdamW the rest.",
)
@click.option("--force", is_flag=True, help="Overwrite an existing file.")
def init(model: Path, output: Path, shapes: bool, optimizer: str, force: bool) -> None:
    """Write a commented manifest for a model.

    MODEL is a .safetensors file, its index.json, an .onnx file, or a folder with one of these.
    No weights are read.
    """
    from optgraph.base.files import writing
    from optgraph.manifest.model_files import model_file
    from optgraph.manifest.template import write_template

    model = model_file(model)
    text = write_template(model, output.parent, shapes, optimizer)
    check_output(output, model, force)
    with writing(output) as file:
        file.write(text.encode())
    say(f"Wrote {output}. Edit it, then run: optgraph compile {output}")
