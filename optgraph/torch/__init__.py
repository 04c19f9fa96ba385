"""optgraph as a PyTorch optimizer: `Optimizer`, and a class for each kind, such as `AdamW`.

`optimizer_class` makes such a class of a rule of your own, and `matrix_groups` splits a model for a
rule such as Muon.

Each class takes the arguments of the class that it follows, and these:

    max_grad_norm: Clip to this global norm, without writing to the gradients.
    ema_decay: Keep an average of the weights, as `.ema`.
    skip_nonfinite: Skip a step whose gradients are not finite. By default only with a clip.
        With "tensor", skip just the tensors whose gradients are not.
    in_backward: Step each tensor during backward and free its gradient. `step` ends that step.
    norm_group: A process group whose ranks hold other parts of the model, as a pipeline's stages
        do. The norm and the skip span them all.
    precision: As in a manifest, such as `{"moments": "8bit"}`. A group may have its own.
    norms: Have `report.norms[name]` give each tensor's `grad`, `update` and `param` norms.
    clip: As in a manifest, such as "zclip", "adagc" or `{"kind": "value", "value": 0.5}`.
    skip_spikes: As in a manifest. Skip a step whose norm is far above those of the last steps.
    ema: As in a manifest. A list keeps several averages, as `.emas`.
"""

# ruff: noqa: E402

import sys as _sys

import torch as _torch  # noqa: F401

from optgraph.torch import versions as _versions

# Before the imports that an older torch would fail in.
_versions.require("torch")

from optgraph.api import earlier_releases as _earlier_releases
from optgraph.torch.classes.adadelta import Adadelta
from optgraph.torch.classes.adafactor import Adafactor
from optgraph.torch.classes.adagrad import Adagrad
from optgraph.torch.classes.adam import Adam, AdamW
from optgraph.torch.classes.adamax import Adamax
from optgraph.torch.classes.ademamix import AdEMAMix
from optgraph.torch.classes.adopt import Adopt
from optgraph.torch.classes.came import CAME
from optgraph.torch.classes.lamb import Lamb
from optgraph.torch.classes.lion import Lion
from optgraph.torch.classes.muon import Muon
from optgraph.torch.classes.nadam import NAdam
from optgraph.torch.classes.normuon import NorMuon
from optgraph.torch.classes.prodigy import Prodigy
from optgraph.torch.classes.radam import RAdam
from optgraph.torch.classes.rmsprop import RMSprop
from optgraph.torch.classes.schedule_free import AdamWScheduleFree
from optgraph.torch.classes.sgd import SGD
from optgraph.torch.classes.soap import SOAP
from optgraph.torch.classes.sparse_adam import SparseAdam
from optgraph.torch.classes.stable_adamw import StableAdamW
from optgraph.torch.from_manifest import Optimizer
from optgraph.torch.groups.layers import matrix_groups
from optgraph.torch.rule_classes import optimizer_class

__all__ = [
    "CAME",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adopt",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "SparseAdam",
    "StableAdamW",
    "matrix_groups",
    "optimizer_class",
]

_earlier_releases.register_pickled_modules(_sys.modules[__name__])
