"""`optgraph convert`: move optimizer state between libraries."""

from pathlib import Path

import click

from optgraph import OptgraphError
from optgraph.cli.options import PATH
from optgraph.cli.output import check_output, say


@click.command()
@click.argument("source", metavar="FILE", type=PATH)
@click.option(
    "--to", "form", type=click.Choice(["optgraph", "torch", "onnxruntime"]), required=True
)
@click.option("-o", "--output", type=PATH, required=True)
@click.option("--manifest", type=PATH, help="Checks names and shapes, and names a file with none.")
@click.option("--model", type=PATH, help="burn's model file, which has the names for NamedMpk.")
@click.option(
    "--transpose",
    metavar="PATTERN",
    multiple=True,
    help="Matrices to transpose, such as burn's [in, out] linear weights. May be repeated.",
)
@click.option("--checkpoint", type=PATH, help="With --to onnxruntime: the checkpoint to fill in.")
@click.option("--force", is_flag=True, help="Overwrite an existing file.")
def convert(
    source: Path,
    form: str,
    output: Path,
    manifest: Path | None,
    model: Path | None,
    transpose: tuple[str, ...],
    checkpoint: Path | None,
    force: bool,
) -> None:
    """Move Adam's state between records, PyTorch, onnxruntime-training and burn.

    FILE is a record, a state_dict of torch's Adam or AdamW, a checkpoint of
    onnxruntime-training, or an optimizer file of burn. A record that goes --to optgraph takes
    the precision of --manifest.
    """
    from optgraph.convert.files import to_onnxruntime, to_record, to_torch
    from optgraph.manifest.resolve import read_manifest

    check_output(output, source, force)
    if checkpoint and form != "onnxruntime":
        raise OptgraphError("--checkpoint goes with --to onnxruntime")
    if manifest and form == "onnxruntime":
        raise OptgraphError("--manifest goes with --to optgraph or --to torch")
    spec = read_manifest(manifest) if manifest else None
    if form == "optgraph":
        to_record(source, output, spec, model, transpose)
    elif model or transpose:
        raise OptgraphError("--model and --transpose go with --to optgraph")
    elif form == "onnxruntime":
        to_onnxruntime(source, output, checkpoint)
    else:
        to_torch(source, output, spec)
    advice = ". torch loads by position: order the parameters as its param_names do."
    say(f"Wrote {output}{advice if form == 'torch' else ''}")
