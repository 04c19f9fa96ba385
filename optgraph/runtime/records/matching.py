"""Compare a record with the state that is to take it. Changes nothing."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.format import contract
from optgraph.format.averages import Ema
from optgraph.format.contract import CUSTOM_SLOT, slot_of, tensor_name
from optgraph.format.matrices import ELEMENT
from optgraph.format.spec import Spec, Tensor
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.record import Record


class LoadReport(NamedTuple):
    """The names that a load with `strict=False` passed over."""

    #: In the state but not in the record.
    missing: list[str]
    #: In the record but not in the state.
    extra: list[str]


def kind_of(name: str) -> str:
    """The slot of a tensor, or the whole name of a counter."""
    return slot_of(name) if contract.is_tensor(name) else name


def mismatches(record: Record, wanted: Mapping[str, Tensor]) -> Iterator[str]:
    for name, tensor in wanted.items():
        stored = record.tensors.get(name, tensor)
        if (stored.dtype, stored.shape) != (tensor.dtype, tensor.shape):
            yield (
                f"{name!r} is {stored.dtype} {list(stored.shape)} in the record, "
                f"but {tensor.dtype} {list(tensor.shape)} here"
            )


def other_optimizers(then: Info, now: Info) -> list[str]:
    """Two rules may have slots of the same names, and mean other things by them."""
    if not (then.optimizer and now.optimizer):
        return []
    had, names = then.optimizers(), dict[tuple[str, str], list[str]]()
    for name, has in now.optimizers().items():
        if had.get(name, has).formula != has.formula:
            names.setdefault((had[name].kind, has.kind), []).append(name)
    return [
        f"the optimizer was {old}, and is {new}, for {listing(owners)}"
        for (old, new), owners in names.items()
    ]


def other_matrices(record: Record, spec: Spec, wanted: Container[str]) -> Iterator[str]:
    """A matrix rule's states may have no meaning under another split, or without each other."""
    for parameter in spec.parameters:
        place = record.info.tensors.get(parameter.name)
        then = None if place is None else record.info.groups[place].rule
        now = spec.groups[parameter.group].rule
        if not (then and now and then.kind == now.kind and "batch_axes" in now.switches):
            continue
        stored = [x for x in then.slots if tensor_name(x, parameter.name) in record.tensors]
        if not any(tensor_name(x, parameter.name) in wanted for x in stored):
            continue  # The load leaves out the moments.
        if dropped := [x.removeprefix(CUSTOM_SLOT) for x in stored if x not in parameter.slots]:
            yield f"the state of {parameter.name!r} needs its {listing(dropped)}, which is not kept"
        try:
            had, has = ([rows for rows, _ in x.pieces(parameter.shape)] for x in (then, now))
        except ValueError:
            continue  # The record's tensor has another shape, which `mismatches` reports.
        view = parameter.matrices
        if had != has and view and any(view.extent_of(x) != ELEMENT for x in stored):
            yield f"split_rows of {parameter.name!r} was {had or None}, and is {has or None}"


def require_adam(record: Record) -> None:
    info = record.info
    if not info.optimizer:
        raise OptgraphError(f"{record.label}: its optimizer is None, not Adam or AdamW")
    for kind in (x.kind for x in info.optimizers().values() if x.formula != "adam"):
        raise OptgraphError(f"{record.label}: its optimizer is {kind}, not Adam or AdamW")


def refuse_unless_fitting(
    record: Record, problems: list[str], report: LoadReport, strict: bool
) -> None:
    """One error that lists everything."""
    lines = list(problems)
    if strict and report.missing:
        lines.append(f"the record lacks {listing(report.missing, len(report.missing))}")
    if strict and report.extra:
        lines.append(f"there is no place for {listing(report.extra, len(report.extra))}")
    if lines:
        remedy = "" if problems else "; strict=False loads the rest"
        heading = f"{record.label}: does not fit, so nothing was loaded{remedy}"
        raise OptgraphError("\n  ".join([heading, *lines]))


def warn_of_differences(record: Record, differences: Iterable[str]) -> None:
    if differences := list(differences):
        heading = f"{record.label}: was saved with other settings, and the current ones apply"
        warn("\n  ".join([heading, *differences]))


def differing(then: Mapping[str, Any], now: Mapping[str, Any], owner: str = "") -> Iterator[str]:
    for key in now:
        if key in then and then[key] != now[key]:
            yield f"{key}{owner} was {then[key]}, and is {now[key]}"


def further_schedules(emas: Sequence[Ema]) -> dict[str, str]:
    """The schedules of all averages but the first, by the words in which a message names them."""
    return {f"the schedule of {ema.label}": ema.schedule for ema in emas[1:]}


def moved_averages(then: Sequence[Ema], now: Sequence[Ema]) -> Iterator[str]:
    """The first average's state is stored without its name, so another would get its values."""
    slots = {ema.name: ema.slot for ema in then if ema.name}
    for ema in now:
        if ema.name and slots.get(ema.name, ema.slot) != ema.slot:
            change = "was first, and no longer is" if ema.suffix else "is first, and was not"
            yield f"the average {ema.name!r} {change}; keep the saved first one first in `ema`"


def manifest_differences(then: Info, now: Info) -> Iterator[str]:
    """Leaves out what the record restores itself, and what its maker could not know."""
    restored = {(change.group, change.key) for change in then.changes}

    def unchanged(group: str | None, hyper: Mapping[str, float]) -> dict[str, float]:
        return {key: value for key, value in hyper.items() if (group, key) not in restored}

    def members(info: Info, group: str) -> set[str]:
        return {name for name, index in info.tensors.items() if info.groups[index].name == group}

    def momenta(info: Info) -> dict[str, float | None]:
        return {f"the momentum of {name!r}": momentum for name, momentum in info.running.items()}

    if "settings" not in then.omits:
        keys = ("schedule", "clip", "ema", "ema_name", "skip_nonfinite", "skips_tensors")
        yield from differing(vars(then), {key: getattr(now, key) for key in keys})
        yield from differing(further_schedules(then.emas), further_schedules(now.emas))
    yield from differing(unchanged(None, then.hyper), now.hyper)
    yield from differing(momenta(then), momenta(now))
    for group in dict.fromkeys(change.group for change in then.changes if change.group):
        had, has = members(then, group), members(now, group)
        if moved := sorted((had ^ has) & then.tensors.keys() & now.tensors.keys()):
            yield f"changes to the group {group!r} apply, but {listing(moved)} left or joined it"
    pairs = {(then.tensors[name], new) for name, new in now.tensors.items() if name in then.tensors}
    for old, new in ((then.groups[old], now.groups[new]) for old, new in sorted(pairs)):
        owner = f" of the group {new.name!r}"
        restored_here = old.name if old.name == new.name else ""
        yield from differing(unchanged(restored_here, old.hyper), new.hyper, owner)
        if old.rule and new.rule:
            if old.rule.graph != new.rule.graph:
                yield f"the rule's graph{owner} has changed"
            yield from differing(
                old.rule.as_json(), new.rule.as_json() | {"graph": old.rule.graph}, owner
            )
