"""`optgraph bench`: time a step."""

from dataclasses import asdict
from pathlib import Path

import click

from optgraph.base.cores import available_cores
from optgraph.base.errors import OptgraphError
from optgraph.cli import output
from optgraph.cli.options import PATH, NumberRange, open_program
from optgraph.cli.output import print_json, print_table, say


@click.command()
@click.argument("source", type=PATH)
@click.option("--device", default="cpu", show_default=True, help="Or cuda, cuda:1.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice(["torch-fused", "torch-default", "onnxruntime", "none"]),
    help="May be repeated. [default: all that can run]",
)
@click.option("--threads", type=click.IntRange(1, 4096), help="[default: all cores]")
@click.option("--seconds", type=NumberRange(0, 3600), default=5, show_default=True)
@output.as_json
def bench(
    source: Path,
    device: str,
    peers: tuple[str, ...],
    threads: int | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Time the step beside its memory floor and its peers.

    SOURCE is a manifest or a compiled folder. Each contender holds its own copy of the state.
    On a GPU the times include the host's, and a copy of as many bytes stands for the floor.
    """
    from optgraph.api.command_device import device_for_command
    from optgraph.api.program import compiled_step
    from optgraph.api.summary import summarize
    from optgraph.bench.measure import OURS, benchmark, fitting_peers
    from optgraph.bench.on_gpu import benchmark_on_gpu, fitting_gpu_peers
    from optgraph.runtime.arrays.cuda import CudaDevice

    program = open_program(source)
    place = device_for_command(device, compiled_step(program))
    named = [peer for peer in peers if peer != "none"]
    if isinstance(place, CudaDevice):
        if threads:
            raise OptgraphError(f"--threads is for the CPU, and has no effect on {place.name}")
        chosen = named if peers else fitting_gpu_peers(program)
        timings = benchmark_on_gpu(program, chosen, place, seconds)
        where, ms_format = place.name, ".3f"
    else:
        threads = threads or available_cores()
        timings = benchmark(program, named if peers else fitting_peers(program), threads, seconds)
        where, ms_format = f"{threads} threads", ".2f"
    ours, moved = timings[OURS], summarize(program)["bytes_moved"]
    ratios = {name: timing.median_ms / ours.median_ms for name, timing in timings.items()}
    if as_json:
        results = {name: asdict(t) | {"ratio": ratios[name]} for name, t in timings.items()}
        print_json(
            {"device": place.name, "threads": threads, "bytes_moved": moved, "results": results}
        )
        return
    speed = moved / ours.median_ms / 1e6
    say(f"{ours.rounds} interleaved rounds on {where}; optgraph moves {speed:.1f} GB/s")
    print_table(
        ["Step", "Median ms>", "Quartiles>", "Time / optgraph's>"],
        (
            [
                name,
                f"{t.median_ms:{ms_format}}",
                f"{t.low_ms:{ms_format}} - {t.high_ms:{ms_format}}",
                f"{ratios[name]:.2f}",
            ]
            for name, t in timings.items()
        ),
    )
