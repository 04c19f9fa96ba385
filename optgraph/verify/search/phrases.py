"""What `verify` says of a step that has a built-in optimizer's switch at some value."""

from optgraph.format.spec import SwitchValue

_L2, _BEFORE = (
    "the weight decay is added to the gradient",
    "the weight decay comes before the update",
)
_PHRASES: dict[str, dict[SwitchValue, str]] = {
    "maximize": {False: "the loss is minimised", True: "the loss is maximised"},
    "decay": {
        "l2": _L2,
        "none": "there is no weight decay",
        "before": _BEFORE,
        "after": "the weight decay comes after the update",
    },
    "decoupled_weight_decay": {False: _L2, True: _BEFORE},
    "eps_mode": {
        "corrected": "eps is added after the bias correction",
        "raw": "eps is added before the bias correction",
    },
    "amsgrad": {
        "off": "amsgrad is off",
        "raw": "amsgrad keeps the maximum of v",
        "corrected": "amsgrad keeps the maximum of the corrected v",
    },
    "cautious": {False: "the weight decay is not cautious", True: "the weight decay is cautious"},
    "bias_correction": {True: "the bias is corrected", False: "the bias is not corrected"},
    "decay_scaled_by_lr": {
        True: "the weight decay is multiplied by the rate",
        False: "the weight decay is not multiplied by the rate",
    },
    "nesterov": {False: "the momentum is plain", True: "the momentum is Nesterov's"},
    "centered": {False: "v is a mean square", True: "v is centred on the mean"},
}


def phrase_for(switch: str, value: SwitchValue) -> str:
    """A clause such as "the loss is maximised". A switch that has no words here is named."""
    return _PHRASES.get(switch, {}).get(value, f"{switch} is {value}")
