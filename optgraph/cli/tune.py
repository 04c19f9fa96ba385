"""`optgraph tune`: find the fastest schedule of a step on this machine."""

from pathlib import Path

import click

from optgraph.cli import output
from optgraph.cli.options import PATH, NumberRange, open_program
from optgraph.cli.output import print_json, print_table, say


@click.command()
@click.argument("source", type=PATH)
@click.option("--device", default="cpu", show_default=True, help="Or cuda, cuda:1.")
@click.option(
    "--seconds", type=NumberRange(0, 3600), default=30, show_default=True, help="Of timing."
)
@click.option("--reset", is_flag=True, help="Forget the schedule that was kept.")
@output.as_json
def tune(source: Path, device: str, seconds: float, reset: bool, as_json: bool) -> None:
    """Find the fastest schedule for this machine, and keep it.

    SOURCE is a manifest or a compiled folder. Later compiles of a step with the same kernels and
    about the same size use the schedule. It never changes a result.
    """
    from rich.console import Console
    from rich.progress import Progress

    from optgraph.api.program import compiled_step
    from optgraph.bench.search import Outcome, search, space
    from optgraph.format.plan import Schedule
    from optgraph.runtime.arrays.devices import find_device

    program = open_program(source)
    tuning = compiled_step(program).tuning(find_device(device))
    outcome = Outcome(Schedule(), 1.0, {})
    if not reset:
        tuning.save(tuning.load())  # so that a cache that cannot be written to shows at once
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Building", total=len(space(device)) + 2)
            outcome = search(
                program,
                device,
                seconds,
                lambda x: bar.update(task, advance=1, description=f"Timing {x}"),
            )
    tuning.save(outcome.schedule)
    chosen = {key: getattr(outcome.schedule, key) for key in space(device)}
    trials = {
        key: {"auto" if x is None else str(x): ms for x, ms in times.items()}
        for key, times in outcome.trials.items()
    }
    if as_json:
        print_json({"schedule": chosen, "speed_up": outcome.speed_up, "median_ms": trials})
        return
    if trials:
        print_table(
            ["Setting", "Kept>", "Median ms of each value"],
            (
                [
                    key,
                    "auto" if chosen[key] is None else chosen[key],
                    ", ".join(f"{x}: {ms:.3g}" for x, ms in times.items()),
                ]
                for key, times in trials.items()
            ),
        )
        click.echo()
    if outcome.schedule == Schedule():
        say(
            "The default schedule applies."
            if reset
            else "Nothing clearly beat the default schedule, so it applies."
        )
    else:
        say(f"{outcome.speed_up:.2f} times as fast as the default. Kept in {tuning.path}")
        say("Compile a folder again for its kernels to follow.")
