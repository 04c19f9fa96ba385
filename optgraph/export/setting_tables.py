"""The tables of `step.h` by which a C host names settings, and the protocol checks them."""

from collections.abc import Iterator, Mapping

from optgraph.export.c_text import array, defines, string, table
from optgraph.format import contract, values
from optgraph.format.contract import Role
from optgraph.format.spec import Spec
from optgraph.runtime.records import library_buffers
from optgraph.runtime.state import settings
from optgraph.runtime.state.bound import GRAD_SCALE
from optgraph.runtime.state.settings import Setting

# The host's "grad_scale" has a place of its own, since the graph's input of that name is multiplied
# by the count of micro-batches.
LOSS_SCALE = "loss scale"
# These describe the host's backward pass, and so are no part of a saved run.
_NOT_SAVED = ("loss", "grad_scale")


def setting_tables(spec: Spec, places: Mapping[str, int]) -> str:
    """The C for all settings. `places` has the offset of each array in the state's memory."""

    def place_of(key: str, entry: int | None) -> int:
        name = LOSS_SCALE if key == "grad_scale" else Role.HYPER.of(key)
        return places[name] + 8 * (entry or 0)

    named = list(_named_settings(spec))
    orders, agreements = settings.orders(spec, place_of), settings.agreements(spec, place_of)
    counts = {"SETTINGS": len(named), "ORDERS": len(orders), "AGREEMENTS": len(agreements)}
    return "\n".join(
        [
            defines(counts),
            table("Setting settings", (setting.row(place_of) for _, setting in named)),
            table("SettingName setting_names", (_name_row(*pair) for pair in named)),
            table("Order orders", ((x.first, x.second, x.limit, x.gap) for x in orders)),
            table("Agreement agreements", ((x.first, x.second) for x in agreements)),
            _problems("order_problems", [x.problem for x in orders]),
            _problems("agreement_problems", [x.problem for x in agreements]),
        ]
    )


def _named_settings(spec: Spec) -> Iterator[tuple[str | None, Setting]]:
    """Each setting that a host may change, with the name of its group."""
    for setting in settings.of_manifest(spec):
        yield None if setting.group is None else spec.groups[setting.group].name, setting
    # Python takes these three as arguments of each step.
    if spec.optimizer:
        may_scale = spec.skip_nonfinite or spec.skips_tensors or spec.skip_declined
        yield None, Setting("grad_scale", None, 1, GRAD_SCALE if may_scale else values.Range(1, 1))
        by_schedule = contract.FOLLOW_SCHEDULE
        yield None, Setting("lr_factor", None, by_schedule, values.Range(by_schedule))
    if spec.reads_loss:
        yield None, Setting("loss", None, 0, values.ANY)
    for index, running in enumerate(spec.running):
        if running.momentum is not None:
            yield (
                running.name,
                Setting("running_momentum", index, running.momentum, values.FRACTION),
            )


def _name_row(group: str | None, setting: Setting) -> tuple[str, str, str, int]:
    allowed = setting.allowed
    if allowed == values.ANY:
        in_words = "finite"
    elif allowed.low == allowed.high:
        in_words = "1, unless the manifest gives `skip_nonfinite`"
    else:
        in_words = str(allowed)
    saved_as = 0 if setting.key in _NOT_SAVED else library_buffers.id_of(setting.key, group)
    return string(setting.key), string(group), string(in_words), saved_as


def _problems(name: str, problems: list[str]) -> str:
    return array(f"const char *const {name}[]", map(string, [*problems, ""]))
