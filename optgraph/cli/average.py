"""`optgraph average`: build an average of any width from a run's snapshots."""

from pathlib import Path

import click

from optgraph.base.errors import checked, warn
from optgraph.cli.options import PATH
from optgraph.cli.output import check_output, counted, say

# A fit that misses more of the wanted profile than this is hardly of the wanted width.
_POOR_FIT = 0.25


@click.command()
@click.argument("snapshots", metavar="FILE...", type=PATH, nargs=-1, required=True)
@click.option("--sigma-rel", required=True, metavar="X", help="The width, as a share of the run.")
@click.option("-o", "--output", type=PATH, required=True, help="The model's .safetensors file.")
@click.option("--dtype", help="Of its floating-point tensors. [default: float32 for averages]")
@click.option("--same-run", is_flag=True, help="Skip the check that one run wrote all the files.")
@click.option("--force", is_flag=True, help="Overwrite the output.")
def average(
    snapshots: tuple[Path, ...],
    sigma_rel: str,
    output: Path,
    dtype: str | None,
    same_run: bool,
    force: bool,
) -> None:
    """Build an EMA of any width from a run's snapshots.

    Each FILE is from emas.snapshot(). The result is the average at the time of the last one.
    """
    from rich.console import Console
    from rich.progress import Progress

    from optgraph.format import values
    from optgraph.runtime.averages.ema_files import checked_dtype
    from optgraph.runtime.averages.post_hoc import rebuilding

    width, dtype = checked("--sigma-rel", sigma_rel, values.SIGMA_REL), checked_dtype(dtype)
    for path in snapshots:
        check_output(output, path, force)
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with rebuilding(snapshots, width) as job, progress:
        if not same_run:
            job.require_one_lineage()
        task = progress.add_task("Averaging", total=job.work)
        job.write(output, dtype, lambda done: progress.advance(task, done))
    if job.fit.error > _POOR_FIT:
        warn("the snapshots fit this width poorly; take them more often, or track a nearer width")
    say(
        f"Wrote {output}: sigma_rel {width:g} at step {job.steps:,}, from "
        f"{counted(len(snapshots), 'snapshot')}. Its profile is off by {job.fit.error:.1%}."
    )
