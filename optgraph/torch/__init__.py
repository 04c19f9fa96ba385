"""optgraph as a PyTorch optimizer: `Optimizer`, and a class for each kind, such as `AdamW`."""

# ruff: noqa: E402

import sys as _sys

import torch as _torch  # noqa: F401

from optgraph.torch import versions as _versions

# Before the imports that an older torch would fail in.
_versions.require("torch")

from optgraph import optimizers as _optimizers
from optgraph.runtime import earlier_releases as _earlier_releases
from optgraph.torch.drop_in import class_named as __getattr__
from optgraph.torch.from_manifest import Optimizer

__all__ = ["Optimizer"]
__all__ += [x.torch_name for x in _optimizers.OPTIMIZERS.values() if x.torch_name]
# So that `dir` shows them. `__getattr__` serves those that are registered later.
globals().update({name: __getattr__(name) for name in __all__[1:]})
_earlier_releases.register_pickled_modules(_sys.modules[__name__])
