"""`optgraph inspect`: show what a step or a record holds."""

from pathlib import Path
from typing import Any

import click

from optgraph.cli import output
from optgraph.cli.options import PATH, open_program
from optgraph.cli.output import byte_size, counted, print_json, print_table, say


@click.command()
@click.argument("source", type=PATH)
@output.as_json
def inspect(source: Path, as_json: bool) -> None:
    """Show groups, kernels, memory and bytes moved a step.

    SOURCE is a manifest or a compiled folder. For a record, checks it and shows what it holds.
    """
    from optgraph.runtime.records.summary import is_model, looks_like_record, summarize_record

    if source.is_file() and is_model(source):
        from optgraph.manifest.model_files import not_a_manifest

        raise not_a_manifest(source)
    if looks_like_record(source):
        summary, print_tables = summarize_record(source), _print_record
    else:
        from optgraph.api.summary import summarize

        summary, print_tables = summarize(open_program(source)), _print_program
    if as_json:
        print_json(summary)
    else:
        print_tables(summary)


def _print_record(summary: dict[str, Any]) -> None:
    say("Record of format {format} ({kind}), saved {time} by optgraph {optgraph}".format(**summary))
    say("All checksums match.")
    keys = ("name", "optimizer", "schedule", "clip", "ema", "loss", "lr")
    rows = {key: summary[key] for key in keys if summary[key] is not None}
    rows |= {ema["slot"]: ema["schedule"] for ema in summary["emas"][1:]}
    for profile in summary["profiles"]:
        rows[profile["slot"]] = "gamma {gamma:g}, over {length:,} steps from {start:,}".format(
            **profile
        )
    rows |= {key: len(summary[key]) for key in ("tensors", "running") if summary[key]}
    rows |= summary["counters"]
    if summary["is_evaluating"]:
        rows["mode"] = "eval"
    if summary["micro_batches"]:
        rows["micro-batches summed"] = summary["micro_batches"]
    for change in summary["changes"]:
        owner = f" of {change['group']}" if change["group"] else ""
        rows[f"changed {change['key']}{owner}"] = change["value"]
    rows |= {f"metadata {key}": value for key, value in summary["metadata"].items()}
    if rows:
        print_table(["Field", "Value"], rows.items())
    print_table(["Slot", "Size>"], ([slot, byte_size(n)] for slot, n in summary["bytes"].items()))


def _print_program(summary: dict[str, Any]) -> None:
    counts = [counted(summary["tensors"], "tensor"), counted(summary["elements"], "element")]
    counts += [
        f"{len(summary[key])} {key}"
        for key in ("sparse", "frozen", "tied", "running")
        if summary[key]
    ]
    parts = [
        f"{key} {summary[key]}" for key in ("optimizer", "schedule", "clip", "ema") if summary[key]
    ]
    parts += [f"{ema['slot']} {ema['schedule']}" for ema in summary["emas"][1:]]
    say(", ".join(counts))
    if summary["skip_nonfinite"]:
        skipped = "tensors" if summary["skip_nonfinite"] == "tensor" else "steps"
        parts.append(f"skips non-finite {skipped}")
    if summary["spike_window"]:
        watched = "norm and the loss" if summary["skips_loss_spikes"] else "norm"
        parts.append(f"skips spikes of the {watched} over {summary['spike_window']} steps")
    if summary["norms"]:
        parts.append("reports each tensor's norms")
    say(", ".join(parts))
    if summary["hyper"]:
        say(_settings(summary["hyper"]))
    is_mixed = len({x["rule"]["kind"] for x in summary["groups"] if x["rule"]}) > 1
    print_table(
        ["Group", "Tensors>", "Elements>", "Settings"],
        (
            [
                group["name"],
                len(group["tensors"]),
                f"{group['elements']:,}",
                _group_settings(group, is_mixed),
            ]
            for group in summary["groups"]
        ),
    )
    print_table(
        ["Kernel", "Tensors>", "Moved a step>", "Operands"],
        (
            [
                kernel["name"],
                kernel["tensors"],
                byte_size(kernel["bytes_moved"]),
                ", ".join(f"{slot} {dtype}" for slot, dtype in kernel["operands"].items()),
            ]
            for kernel in summary["kernels"]
        ),
    )
    if summary["library_stages"]:
        print_table(
            ["Library routine", "Tensors>", "Stages>"],
            ([x["name"], x["tensors"], x["stages"]] for x in summary["library_stages"]),
        )
    memory = summary["memory"] | {"total": sum(summary["memory"].values())}
    elements, each = summary["elements"], summary["bytes_per_parameter"]
    print_table(
        ["Memory", "Size>", "Bytes a parameter>"],
        (
            [slot, byte_size(size), f"{size / elements if elements else 0:.3g}"]
            for slot, size in memory.items()
        ),
    )
    moved = byte_size(summary["bytes_moved"])
    click.echo(f"\nA step moves {moved}, {each['moved']:.3g} bytes a parameter.")
    if summary["sparse"]:
        say(f"That is if every row of {', '.join(summary['sparse'])} is named.")
    if rounded := summary["rounded_stochastically"]:
        say(f"Rounded stochastically: {', '.join(rounded)}")


def _settings(hyper: dict[str, float]) -> str:
    return ", ".join(
        f"{key} {value:.10g}" if key == "seed" else f"{key} {value:g}"
        for key, value in hyper.items()
    )


def _group_settings(group: dict[str, Any], with_kind: bool) -> str:
    rule = group["rule"]
    if rule is None:
        return ""
    kind = [rule["kind"]] if with_kind else []
    return ", ".join([*kind, _settings(group["hyper"]), *group["switches"]])
