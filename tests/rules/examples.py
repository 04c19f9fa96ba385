"""Ordinary values of the built-in optimizers' settings, for the tests to try."""

from optgraph.language.declarations import Number
from optgraph.optimizers import OPTIMIZERS

_BY_KEY = {
    "lr": (0.1, 0.01),
    "betas": ((0.5, 0.6), (0, 0.9)),
    "eps": (1e-3, 0.1),
    "eps_root": (1e-3, 0.1),
    "weight_decay": (0.1,),
    "momentum": (0.9, 0.5),
}
_BY_KIND = {
    "sgd": {"dampening": (0.3,)},
    "rmsprop": {"alpha": (0.8, 0.95)},
    "adagrad": {"lr_decay": (0.3,), "initial_accumulator_value": (0.1,)},
    "adadelta": {"rho": (0.6, 0.95)},
    "nadam": {"momentum_decay": (0.5, 3)},
    "ademamix": {"betas": ((0.5, 0.6, 0.8), (0, 0.9, 0.7)), "alpha": (0.5, 8)},
    "schedule_free_adamw": {
        "betas": ((0.5, 0.6),),
        "warmup_steps": (4,),
        "r": (0.5,),
        "weight_lr_power": (1,),
    },
    "muon": {"weight_decay": (0.3, 0), "momentum": (0.5, 0), "ns_coefficients": ((2, -1.5, 0.5),)},
    "normuon": {"ns_coefficients": ((2, -1.5, 0.5),), "variance_eps": (0.05, 1e-3)},
    "adafactor": {
        "beta2_decay": (-0.5, -1),
        "eps": ((0.1, 2), (1e-3, 0.1)),
        "d": (1.1, 2),
        "clip_threshold": (0.5, 2),
        "decay_rate": (-0.5, -1),
        "beta1": (0.5,),
    },
    "adopt": {"max_lr_snapshot": (0.2,)},
    "came": {
        "eps": ((1e-3, 0.1), (0.1, 1e-3)),
        "clip_threshold": (0.5, 2),
        "betas": ((0.5, 0.6, 0.8), (0, 0.9, 0.7)),
    },
    "prodigy": {
        "lr": (0.5, 2),
        "beta3": (0.7,),
        "d0": (1e-2, 1e-3),
        "d_coef": (2, 0.5),
        "growth_rate": (1.1,),
    },
}
# The switches whose values cannot be listed.
_OPEN_SWITCHES = {"ns_steps": [5, 1], "max_precondition_dim": [5]}


def examples_of(kind, key):
    """Some values of a hyperparameter. One that is not listed here gets a value in its range."""
    setting = OPTIMIZERS[kind].settings[key]
    if not isinstance(setting, Number):
        return (setting.default,)
    listed = _BY_KIND.get(kind, {}).get(key) or _BY_KEY.get(key, ())
    fits = all(isinstance(x, tuple) == bool(setting.parts) for x in listed)
    if listed and fits and (not setting.parts or len(listed[0]) == len(setting.parts)):
        return listed
    return (setting.turned_on(),)


def choices_of(kind):
    """The settings that shape the graph, with a value for each form."""
    definition, choices = OPTIMIZERS[kind], {}
    for key, (usual, *others) in definition.choices().items():
        if isinstance(definition.settings[key], Number):
            others = [examples_of(kind, key)[0]]
        choices[key] = _OPEN_SWITCHES.get(key, [usual, *others])
    return choices
