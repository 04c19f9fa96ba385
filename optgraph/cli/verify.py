"""`optgraph verify`: check one step, or compare two."""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from optgraph import OptgraphError
from optgraph.cli import output
from optgraph.cli.junit import Outcome, is_our_report, write_report
from optgraph.cli.options import PATH, NumberRange
from optgraph.cli.output import check_output, plain, print_json, print_table, say

if TYPE_CHECKING:
    from optgraph.verify.comparison import Comparison
    from optgraph.verify.running.backends import Check

_CONCLUSIONS = {
    "agrees": "All back ends agree on these steps.",
    "undecided": "Found no difference, but could not show that there is none.",
    "differs": "Found a difference.",
}


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH, required=False)
@click.option("--full", is_flag=True, help="With one step: run every tensor at its real size.")
@click.option("--require-proof", is_flag=True, help="With two steps: fail if they only agree.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="Other test inputs.")
@click.option("--proof-seconds", type=NumberRange(0, 86400), default=15, show_default=True)
@click.option("--junit", type=PATH, metavar="FILE", help="Also write a JUnit XML report.")
@click.option("--force", is_flag=True, help="Overwrite a FILE that is not such a report.")
@output.as_json
def verify(
    a: Path,
    b: Path | None,
    full: bool,
    require_proof: bool,
    seed: int,
    proof_seconds: float,
    junit: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Check one step on all back ends, or whether two steps mean the same.

    Each is a manifest or a compiled folder. Of two, each may also be an .onnx file.
    Exits with 1 if a difference is found, and with 2 if the check could not be made or completed.
    """
    from optgraph.verify.steps import check_step, compare_steps

    _show_progress()
    sources = [a] if b is None else [a, b]
    if junit:
        for source in sources:
            check_output(junit, source, force or is_our_report(junit))
    subject = " and ".join(map(str, sources))
    try:
        if b is None and require_proof:
            raise OptgraphError("--require-proof needs two steps")
        if b is not None and full:
            raise OptgraphError("--full goes with one step; two are compared at their real sizes")
        if b is None:
            check = check_step(a, full, seed, proof_seconds)
            outcomes, content = _outcomes(check), check.as_json()
        else:
            result = compare_steps(a, b, seed, proof_seconds)
            outcomes, content = [_outcome("equivalence", result, require_proof)], result.as_json()
    except Exception as error:  # status 1 would claim a difference
        message = str(error) if isinstance(error, OptgraphError) else f"could not check: {error!r}"
        # Without a new report, an earlier run's success would stay in the file.
        if junit:
            write_report(junit, subject, [Outcome("verify", "error", message)])
        if as_json:
            print_json({"verdict": "error", "reasons": [message]})
        raise OptgraphError(message) from error
    if junit:
        write_report(junit, subject, outcomes)
    if as_json:
        print_json(content)
    elif b is None:
        _print_check(check)
    else:
        click.echo(plain(str(result), lines=True))
    if kinds := {outcome.kind for outcome in outcomes} - {"passed"}:
        raise SystemExit(1 if "failure" in kinds else 2)


class _Progress(logging.Handler):
    def emit(self, entry: logging.LogRecord, /) -> None:
        click.echo(f"{plain(entry.getMessage())} ...", err=True)


@functools.cache
def _show_progress() -> None:
    """Send the progress of long checks to the standard error, from now on."""
    from optgraph.verify.progress import LOGGER

    LOGGER.addHandler(_Progress())
    LOGGER.setLevel(logging.INFO)


def _outcome(name: str, result: "Comparison", require_proof: bool = False) -> Outcome:
    if result.verdict == "undecided":
        return Outcome(name, "error", str(result))
    passed = result.verdict == "proved" or (result.verdict == "agrees" and not require_proof)
    return Outcome(name, "passed" if passed else "failure", str(result))


def _outcomes(check: "Check") -> list[Outcome]:
    return [_outcome("passes", check.passes)] + [
        Outcome(f"{x.backend}: {x.slot} {x.dtype}", "passed" if x.passed else "failure", str(x))
        for x in check.errors
    ]


def _print_check(check: "Check") -> None:
    for note in check.notes:
        say(note)
    rows: dict[tuple[str, str, float], dict[str, str]] = {}
    for x in check.errors:
        cell = f"{x.error:.1e}" if x.error else "0"
        if not x.passed:
            cell += "!"
        rows.setdefault((x.slot, x.dtype, x.tolerance), {})[x.backend] = cell
    if rows:
        say(f"Largest relative error against the float64 reference, over {check.steps} steps:")
        backends = list(dict.fromkeys(x.backend for x in check.errors))
        print_table(
            ["Slot", "Dtype", "Tolerance>", *(f"{name}>" for name in backends)],
            (
                [
                    slot,
                    dtype,
                    f"{bound:.0e}" if bound else "0",
                    *(cells.get(x, "") for x in backends),
                ]
                for (slot, dtype, bound), cells in rows.items()
            ),
        )
    click.echo(f"\nThe graph before and after the passes\n{plain(str(check.passes), True)}\n")
    for failure in (x for x in check.errors if not x.passed):
        say(str(failure))
    say(_CONCLUSIONS[check.verdict])
