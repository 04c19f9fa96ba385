"""Collect a manifest's tensors from its model file and its own entries."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, suggestion
from optgraph.format import limits, values
from optgraph.format.spec import Running, Tensor
from optgraph.manifest import model_files, patterns, schema
from optgraph.manifest.document import Document, Location
from optgraph.manifest.host import HostTensors
from optgraph.manifest.model_files import StoredTensor
from optgraph.manifest.torch_names import match_names

Entry = TypeVar("Entry", schema.Parameter, schema.Running)


@dataclass(frozen=True)
class Tensors:
    """A manifest's tensors, before any is placed in a group."""

    parameters: dict[str, Tensor]
    ties: dict[str, str]
    running: dict[str, Running]
    excluded: tuple[str, ...] = ()
    # Those that the host has frozen, whatever the groups say.
    frozen: tuple[str, ...] = ()
    # Those that only a model file gives.
    from_file: frozenset[str] = frozenset()
    # Those whose gradients name rows, each with the place where the manifest says so.
    sparse: Mapping[str, Location] = field(default_factory=dict)


def collect(document: Document, manifest: schema.Manifest, host: HostTensors | None) -> Tensors:
    """The tensors of a manifest. The host's serve if it has neither `model` nor `parameters`."""
    stored, excluded = _from_model(document, manifest.model) if manifest.model else ({}, set())
    host = None if manifest.model or manifest.parameters else host
    if host:
        both = (host.trainable | host.idle | host.frozen).items()
        stored = {name: StoredTensor(x.shape, x.dtype) for name, x in both}
    # Where the manifest itself names each tensor.
    written: dict[str, Location] = {}
    own_parameters = list(_expand(document, "parameters", manifest.parameters or {}, written))
    own_running = list(_expand(document, "running_state", manifest.running_state or {}, written))
    if host and host.is_loaded:
        # A wrapper's name for a buffer gives way to the one that the manifest has for it.
        own = {live: name for name, live in match_names(written, stored).items()}
        stored = {own.get(name, name): tensor for name, tensor in stored.items()}
    if len(stored.keys() | written.keys()) > limits.MAX_TENSORS:
        document.fail([], limits.TOO_MANY_TENSORS)

    def tensor(name: str, entry: schema.Parameter | schema.Running) -> Tensor:
        base = stored.get(name)
        shape = base.shape if base and entry.shape is None else entry.shape
        if shape is None:
            document.fail(written[name], f"needs a shape{suggestion(name, stored)}")
        dtype = entry.dtype or (base.dtype if base else "float32")
        if dtype not in dtypes.FLOATS:
            document.fail(
                written.get(name, ["model"]),
                f"{name!r} is {dtype}, which cannot be trained; list it under `exclude`",
            )
        return Tensor(name, shape, dtype)

    def statistic(name: str, entry: schema.Running) -> Running:
        base = stored.get(name) or StoredTensor((), "")
        choices = (entry.momentum, base.momentum, model_files.DEFAULT_MOMENTUM)
        momentum = next(choice for choice in choices if choice is not None)
        is_variance = base.is_variance or name.endswith(model_files.VARIANCE_NAMES)
        plain = tensor(name, entry)
        return Running(
            **vars(plain),
            has_master=dtypes.is_narrow(plain.dtype),
            momentum=None if isinstance(momentum, str) else momentum,
            initial=float(is_variance) if entry.initial is None else entry.initial,
        )

    # An overriding entry keeps the place that the file gave it.
    parameters = {n: schema.Parameter() for n, t in stored.items() if t.momentum is None}
    running = {n: schema.Running() for n, t in stored.items() if t.momentum is not None}
    for name, parameter_entry in own_parameters:
        parameters[name] = parameter_entry
        running.pop(name, None)
    for name, running_entry in own_running:
        running[name] = running_entry
        parameters.pop(name, None)

    owners = {name: tensor(name, entry) for name, entry in parameters.items() if not entry.tied_to}
    ties = _follow_ties(document, parameters, written)
    for name, owner in ties.items():
        entry, shared = parameters[name], owners[owner]
        shape = stored[name].shape if entry.shape is None and name in stored else entry.shape
        if shape not in (None, shared.shape) or entry.dtype not in (None, shared.dtype):
            document.fail(
                written[name],
                f"differs in shape or dtype from {owner!r}, which is {shared.dtype} "
                f"{list(shared.shape)}; tied names are one tensor",
            )
    statistics = {name: statistic(name, entry) for name, entry in running.items()}
    if host:
        return Tensors(owners, dict(host.ties), statistics, frozen=tuple(host.frozen))
    left_out, from_file = sorted(excluded - written.keys()), stored.keys() - written.keys()
    sparse = {ties.get(n, n): [*written[n], "sparse"] for n, x in parameters.items() if x.sparse}
    return Tensors(
        owners, ties, statistics, tuple(left_out), from_file=frozenset(from_file), sparse=sparse
    )


def _from_model(
    document: Document, model: schema.ModelFile
) -> tuple[dict[str, StoredTensor], set[str]]:
    """The tensors that are kept, and the names of those that are excluded."""
    prefix = model.prefix or ""
    try:
        stored = model_files.read_tensors(document.folder / model.path)
    except OptgraphError as error:
        document.fail(["model"], str(error))
    prefixed = {prefix + name: tensor for name, tensor in stored.items()}
    excluded: set[str] = set()
    with_prefix, without_prefix = patterns.Names(prefixed), patterns.Names(stored)
    for index, pattern in enumerate(model.exclude or ()):
        found = with_prefix.matching(pattern)
        found |= {prefix + name for name in without_prefix.matching(pattern)}
        if not found:
            problem = f"{pattern!r} matches no floating-point tensor of the model"
            document.fail(["model", "exclude", index], problem + suggestion(pattern, stored))
        excluded |= found
    try:
        return {
            values.name(name): replace(tensor, shape=values.shape(tensor.shape))
            for name, tensor in prefixed.items()
            if name not in excluded
        }, excluded
    except ValueError as error:
        document.fail(["model"], str(error))


def _expand(
    document: Document, section: str, entries: Mapping[str, Entry], written: dict[str, Location]
) -> Iterator[tuple[str, Entry]]:
    """Each name that the entries stand for. Notes in `written` where it was given."""
    for key, entry in entries.items():
        location = [section, key]
        try:
            names = patterns.expand(values.name(key), limits.MAX_TENSORS - len(written))
        except ValueError as error:
            document.fail(location, str(error))
        for name in names:
            if name in written:
                earlier = f"{written[name][1]!r} under {written[name][0]}"
                document.fail(location, f"{name!r} is already given by {earlier}; remove one")
            written[name] = location
            yield name, entry


def _follow_ties(
    document: Document, entries: Mapping[str, schema.Parameter], written: Mapping[str, Location]
) -> dict[str, str]:
    """For each tied name, the parameter at the end of its chain of `tied_to`."""
    ties: dict[str, str] = {}
    for name in entries:
        chain: set[str] = set()
        current = name
        while current not in ties and (target := entries[current].tied_to):
            location = [*written[current], "tied_to"]
            if target not in entries:
                hint = suggestion(target, entries)
                document.fail(location, f"there is no parameter {target!r}{hint}")
            if current in chain:
                document.fail(location, "the ties form a circle; give one of them a shape")
            chain.add(current)
            current = target
        ties |= dict.fromkeys(sorted(chain), ties.get(current, current))
    return ties
