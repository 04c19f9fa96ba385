"""`optgraph compile`: write a compiled folder."""

from pathlib import Path

import click

import optgraph
from optgraph.cli.options import PATH
from optgraph.cli.output import counted, say


@click.command("compile")
@click.argument("manifest", type=PATH)
@click.option("-o", "--output", type=PATH, help="[default: build/<stem>]")
@click.option(
    "--target",
    type=click.Choice(["cpu", "cuda", "onnx"]),
    default="cpu",
    show_default=True,
    help="onnx stops after the graph.",
)
@click.option("--arch", help="With --target cuda, the GPUs to build for. [default: sm_80,sm_90]")
@click.option("--force", is_flag=True, help="Overwrite files that optgraph did not make.")
def compile_manifest(
    manifest: Path, output: Path | None, target: str, arch: str | None, force: bool
) -> None:
    """Compile a manifest to step.onnx and native kernels."""
    program = optgraph.compile(manifest, target=target, arch=arch)
    output = output or Path("build") / manifest.stem
    program.save(output, force=force)
    from optgraph.api.program import compiled_step
    from optgraph.api.summary import count_kernels

    step = compiled_step(program)
    spec, kernels, cuda = step.spec, step.artifact.kernels, step.artifact.cuda
    machines = made = ""
    if cuda:
        machines = ", ".join(cuda.images)
    elif kernels:
        machines = kernels.cpu.name
    if machines:
        made = f" and {counted(count_kernels(step.plan()), 'kernel')} ({machines})"
    tensors = counted(len(spec.parameters) + len(spec.running), "tensor")
    say(f"Wrote {output}: step.onnx for {tensors}{made}")
