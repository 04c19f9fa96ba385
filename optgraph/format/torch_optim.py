"""PyTorch's names for our optimizers, their state and their switches.

The keys are a stored format. They are here, and not in `optgraph.torch`, for the parts that read
and write PyTorch's files without torch.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from optgraph.format.spec import Rule


class Names(NamedTuple):
    """What one kind of optimizer is called."""

    # Its class in `optgraph.torch`.
    ours: str
    # The class or function that it follows in its results, its settings and their defaults.
    followed: str

    @property
    def is_in_torch(self) -> bool:
        return self.followed.startswith("torch.optim.")


# By kind.
NAMES = {
    "adam": Names("Adam", "torch.optim.Adam"),
    "adamw": Names("AdamW", "torch.optim.AdamW"),
    "sparse_adam": Names("SparseAdam", "torch.optim.SparseAdam"),
    "sgd": Names("SGD", "torch.optim.SGD"),
    "rmsprop": Names("RMSprop", "torch.optim.RMSprop"),
    "adagrad": Names("Adagrad", "torch.optim.Adagrad"),
    "adadelta": Names("Adadelta", "torch.optim.Adadelta"),
    "adamax": Names("Adamax", "torch.optim.Adamax"),
    "nadam": Names("NAdam", "torch.optim.NAdam"),
    "radam": Names("RAdam", "torch.optim.RAdam"),
    "lion": Names("Lion", "lion_pytorch.Lion"),
    "ademamix": Names("AdEMAMix", "optax.contrib.ademamix"),
    "lamb": Names("Lamb", "optax.lamb"),
    "stable_adamw": Names("StableAdamW", "optimi.StableAdamW"),
    "schedule_free_adamw": Names("AdamWScheduleFree", "schedulefree.AdamWScheduleFree"),
    "muon": Names("Muon", "torch.optim.Muon"),
    "adafactor": Names("Adafactor", "torch.optim.Adafactor"),
    "prodigy": Names("Prodigy", "prodigyopt.Prodigy"),
    "adopt": Names("Adopt", "timm.optim.Adopt"),
    "came": Names("CAME", "came_pytorch.CAME"),
    "soap": Names("SOAP", "pytorch_optimizer.SOAP"),
    "normuon": Names("NorMuon", "emerging_optimizers.orthogonalized_optimizers.AdaptiveMuon"),
}

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
# By formula, the key of each slot in a parameter's state. Any other slot's key is its own name.
STATE_KEYS = {
    "adam": _MOMENTS | {"vmax": "max_exp_avg_sq"},
    "sgd": {"m": "momentum_buffer"},
    "rmsprop": {"v": "square_avg", "m": "grad_avg", "velocity": "momentum_buffer"},
    "adagrad": {"v": "sum"},
    "adadelta": {"v": "square_avg", "deltas": "acc_delta"},
    "adamax": {"m": "exp_avg", "peak": "exp_inf"},
    "nadam": _MOMENTS,
    "radam": _MOMENTS,
    "lion": {"m": "exp_avg"},
    "ademamix": _MOMENTS | {"slow": "exp_avg_slow"},
    "lamb": _MOMENTS,
    "stable_adamw": _MOMENTS,
    "schedule_free_adamw": {"v": "exp_avg_sq"},
    "muon": _MOMENTS | {"velocity": "momentum_buffer"},
    "adafactor": {"v": "variance", "m": "exp_avg"},
    "prodigy": _MOMENTS,
    "adopt": _MOMENTS,
    "came": _MOMENTS,
    "soap": _MOMENTS,
    "normuon": _MOMENTS | {"velocity": "momentum_buffer"},
}


def state_key(formula: str, slot: str) -> str:
    """The key under which a parameter's state holds a slot, such as "exp_avg" for Adam's "m"."""
    return STATE_KEYS.get(formula, {}).get(slot, slot)


def group_switches(rule: Rule, settings: Iterable[str] = ()) -> dict[str, object]:
    """A rule's switches, as the keys of a parameter group.

    `settings` are the names of its optimizer's settings. Adam needs none.
    """
    if rule.kind == "adam":
        return {
            "amsgrad": rule["amsgrad"] != "off",
            "decoupled_weight_decay": rule["decay"] != "l2",
            "maximize": rule["maximize"],
        }
    switches = {key: rule[key] for key in settings if key in rule.switches}
    # torch.distributed.checkpoint refuses a checkpoint that lacks a key, as older ones do this.
    if rule.kind in NAMES and not switches.get("cautious"):
        switches.pop("cautious", None)
    if rule.kind in NAMES and "ns_table" in rule.switches:
        switches["ns_coefficients"] = rule["ns_table"]
    return switches


def adam_switches(group: Mapping[str, object]) -> dict[str, object]:
    """The switches of one of Adam's or AdamW's parameter groups, as a manifest gives them."""
    return {
        "amsgrad": bool(group.get("amsgrad")),
        "maximize": bool(group.get("maximize")),
        "decay": "before" if group.get("decoupled_weight_decay") else "l2",
    }
