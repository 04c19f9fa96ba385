from dataclasses import asdict
from pathlib import Path

import click

from optgraph.base.cores import available_cores
from optgraph.cli import output
from optgraph.cli.options import PATH, NumberRange, open_program
from optgraph.cli.output import print_json, print_table, say


@click.command()
@click.argument("source", type=PATH)
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice(["torch-fused", "torch-default", "onnxruntime", "none"]),
    help="May be repeated. [default: all that are installed]",
)
@click.option("--threads", type=click.IntRange(1, 4096), help="[default: all cores]")
@click.option("--seconds", type=NumberRange(0, 3600), default=5, show_default=True)
@output.as_json
def bench(
    source: Path, peers: tuple[str, ...], threads: int | None, seconds: float, as_json: bool
) -> None:
    """Time the step beside its memory floor and its peers.

    SOURCE is a manifest or a compiled folder. Each contender holds its own copy of the state.
    """
    from optgraph.api.summary import summarize
    from optgraph.bench.measure import OURS, benchmark, fitting_peers

    program = open_program(source)
    threads = threads or available_cores()
    chosen = [peer for peer in peers if peer != "none"] if peers else fitting_peers(program)
    timings = benchmark(program, chosen, threads, seconds)
    ours, moved = timings[OURS], summarize(program)["bytes_moved"]
    ratios = {name: timing.median_ms / ours.median_ms for name, timing in timings.items()}
    if as_json:
        results = {name: asdict(t) | {"ratio": ratios[name]} for name, t in timings.items()}
        print_json({"threads": threads, "bytes_moved": moved, "results": results})
        return
    speed = moved / ours.median_ms / 1e6
    say(f"{ours.rounds} interleaved rounds on {threads} threads; optgraph moves {speed:.1f} GB/s")
    print_table(
        ["Step", "Median ms>", "Quartiles>", "Time / optgraph's>"],
        (
            [name, f"{t.median_ms:.2f}", f"{t.low_ms:.2f} - {t.high_ms:.2f}", f"{ratios[name]:.2f}"]
            for name, t in timings.items()
        ),
    )
