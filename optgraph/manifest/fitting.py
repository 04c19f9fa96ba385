"""Fit a manifest's tensors to a model that a framework has loaded and perhaps wrapped.

A model file only suggests the tensors: loading it drops some, renames others and may cast all.
What the manifest lists by hand must fit as it is, wrappers' names aside.
"""

from dataclasses import replace

from optgraph.base import dtypes
from optgraph.format.spec import Running, Tensor
from optgraph.manifest.host import HostTensors
from optgraph.manifest.tensors import Tensors
from optgraph.manifest.torch_names import match_names, unwrapped


def fit_to_model(tensors: Tensors, host: HostTensors) -> Tensors:
    """The manifest's tensors under the model's names. Their own names remain, as ties."""
    live = host.trainable | host.idle | host.frozen
    names = [*tensors.parameters, *tensors.ties, *tensors.running, *tensors.excluded]
    pairs = match_names(names, [*live, *host.ties])
    # Of several adapters, a file is the one that is being trained.
    free = host.trainable.keys() - set(pairs.values())
    pairs |= match_names([name for name in names if name not in pairs], free)
    is_covered = host.trainable.keys() <= {host.ties.get(name, name) for name in pairs.values()}

    parameters: dict[str, Tensor] = {}
    # For each name, the parameter that it stands for.
    owners: dict[str, str] = {}
    # For each tensor of the model, the first of its names that the manifest has.
    first_names: dict[str, str] = {}
    frozen = list(tensors.frozen)
    for name, tensor in tensors.parameters.items():
        new = pairs.get(name, name)
        identity = host.ties.get(new, new)
        owners[name] = first_names.setdefault(identity, new)
        if name in tensors.from_file:
            tensor = live.get(identity, tensor)
            if identity in host.frozen or (is_covered and identity not in live):
                frozen.append(new)
        parameters.setdefault(owners[name], replace(tensor, name=owners[name]))

    owners |= {name: owners[owner] for name, owner in tensors.ties.items()}
    owners |= {pairs[name]: owner for name, owner in owners.items() if name in pairs}
    plain = dict(zip(owners, unwrapped(owners), strict=True))
    ties = {plain[name]: owner for name, owner in owners.items()} | owners

    def statistic(running: Running) -> Running:
        found = live.get(pairs.get(running.name, ""))
        if found is None or running.name not in tensors.from_file:
            return running
        return replace(running, dtype=found.dtype, has_master=dtypes.is_narrow(found.dtype))

    return Tensors(
        parameters,
        {name: owner for name, owner in ties.items() if name not in parameters},
        {name: statistic(running) for name, running in tensors.running.items()},
        tuple(pairs.get(name, name) for name in tensors.excluded),
        tuple(frozen),
        sparse={owners[name]: location for name, location in tensors.sparse.items()},
    )
