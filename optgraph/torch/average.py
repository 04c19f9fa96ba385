"""`optimizer.ema`."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.signals import uninterrupted
from optgraph.format import values
from optgraph.format.contract import Count, Role, tensor_name
from optgraph.manifest.torch_names import match_names
from optgraph.runtime.arrays.views import as_array, float_views, is_integer, mark_written
from optgraph.runtime.averages import ema_files
from optgraph.runtime.averages.swap import assign
from optgraph.torch.checkpoint import model_export as _export
from optgraph.torch.distributed import deepspeed as _deepspeed
from optgraph.torch.distributed.fsdp import reshard
from optgraph.torch.grouped import Grouped, Internals, internals_of
from optgraph.torch.groups import hyperparameters as _numbers
from optgraph.torch.memory.tensors import is_sharded, local, require_memory


class Average:
    """The average of an optimizer's weights. Until the first step it reads as the weights.

    Parameters go by their names if the optimizer was given those, and else by "0", "1" and so on.
    """

    __slots__ = ("_optimizer",)

    def __init__(self, optimizer: Grouped) -> None:
        self._optimizer = optimizer

    @property
    def decay(self) -> float:
        return float(self._own.shared.get("ema_decay", self._own.spec.hyper["ema_decay"]))

    @decay.setter
    def decay(self, value: float) -> None:
        spec, decay = self._own.spec, _numbers.checked("ema_decay", value, values.FRACTION)
        if problem := values.conflict(spec.hyper | {"ema_decay": decay}, spec.ema):
            raise OptgraphError(problem)
        self._own.shared["ema_decay"] = decay

    def include_buffers(self, model: torch.nn.Module) -> None:
        """Average the floating-point buffers of its `state_dict` too."""
        _export.require_module(model)
        own, persistent = self._own, model.state_dict(keep_vars=True)
        own.swap.refuse("include buffers")
        kept, known = set(map(id, persistent.values())), own.buffers
        for name, buffer in model.named_buffers():
            path, _, key = name.rpartition(".")
            home = model.get_submodule(path), key
            if buffer.is_floating_point() and id(buffer) in kept and home not in known.values():
                # Two models' buffers may have one name.
                known[f"{name} ({len(known)})" if name in known else name] = home
        if set(map(id, own.parameters())) <= set(map(id, model.parameters())):
            own.settings.setdefault("model", _export.unwrap(model))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block the model holds the average. Afterwards it is exactly as it was."""
        own, names = self._own, dict[int, str]()

        def averaged() -> dict[str, Any]:
            current = CurrentAverages(self._optimizer)
            names.update({id(tensor): name for name, tensor in current.tensors.items()})
            return current.values()

        def model() -> dict[str, Any]:
            # A parameter keeps its identity, and a buffer its place.
            whole = own.settings.get("model", torch.nn.Module())
            buffers = own.averaged_buffers()
            included = set(map(id, buffers.values()))
            found = {
                f"{n} of the model": x for n, x in whole.named_buffers() if id(x) not in included
            }
            for parameter in (*own.parameters(), *whole.parameters()):
                found[names.get(id(parameter)) or f"at {id(parameter)}"] = parameter
            return {name: x for name, x in buffers.items() if x is not None} | found

        parameters = own.parameters()
        reshard(parameters)
        with _deepspeed.model_following(own.wrapper, own.swap.applied(own.lock, averaged, model)):
            try:
                yield
            finally:
                reshard(parameters)

    def get_params(self) -> dict[str, Any]:
        """Copies of the averages, sharded as their parameters are."""
        with self._whole().lock:
            found = CurrentAverages(self._optimizer).values()
            return {name: average.detach().clone() for name, average in found.items()}

    def copy_to(self, params: Mapping[str, Any]) -> None:
        """Write the average into these tensors, such as another model's `named_parameters`."""
        params = dict(params)
        with self._whole().lock:
            self._own.swap.refuse("copy the average")
            targets, sources = CurrentAverages(self._optimizer).paired(params, writable=True)
            assign(targets, sources)
            mark_written(params.values())
        reshard(params.values())

    def copy_from(self, params: Mapping[str, Any]) -> None:
        """Set the average. This counts as its first update if there has been none."""
        with self._whole().lock:
            self._own.swap.refuse("set the average")
            current, shared = CurrentAverages(self._optimizer), self._own.shared
            sources = current.paired(dict(params), writable=False)[0]
            slots = {n: as_array(local(x), repr(n)) for n, x in current.slots().items()}
            with uninterrupted():
                assign(slots, sources)
                shared[Count.EMA].clamp_(min=1)

    def export(
        self,
        path: str | os.PathLike[str],
        dtype: Any = None,
        *,
        model: torch.nn.Module | None = None,
    ) -> None:
        """Write the averaged model as a `.safetensors` file, under the plain model's names.

        With `model`, the file is that model's whole `state_dict`, or a PEFT model's adapter.
        Without, it has the parameters that the optimizer knows by name, and their model's buffers.
        """
        with self._whole().lock:
            own = self._own
            if any(map(is_sharded, parameters := own.parameters())):
                raise OptgraphError(
                    "the model is sharded; save its state inside ema.applied() instead"
                )
            current = CurrentAverages(self._optimizer)
            by_id = {id(current.tensors[name]): x for name, x in current.values().items()}
            if model is None:
                has_names = all(x.get("param_names") for x in own.groups if x["params"])
                pairs = zip(own.parameter_names(), parameters, strict=True)
                named = dict(pairs) if has_names else {}
                known = current.tensors | current.running()
                weights = _export.of_optimizer(known, named, by_id, own.settings.get("model"))
            else:
                weights = _export.of_model(model, by_id, self.applied)
            ema_files.export_weights(path, _export.as_arrays(weights), dtype)

    def _whole(self) -> Internals:
        if (own := self._own).wrapper is not None:
            raise OptgraphError(
                "DeepSpeed has replaced the optimizer's parameters; read or save the model "
                "inside ema.applied() instead"
            )
        return own

    @property
    def _own(self) -> Internals:
        return internals_of(self._optimizer)


class CurrentAverages:
    """An optimizer's averages beside its tensors, as they are now. Never kept."""

    def __init__(self, optimizer: Grouped) -> None:
        self._own = internals_of(optimizer)
        description = self._own.completed()
        if description is None:
            raise OptgraphError("the optimizer has no parameter with values yet")
        self._description = description
        self.spec, self.tensors = description.spec, description.tensors

    def slots(self) -> dict[str, Any]:
        states, shared, tensors = self._own.states, self._own.shared, self.tensors
        trained, buffers = self._description.trained, self._description.buffers
        slots = {p.name: states.get(tensors[p.name], {}).get("ema") for p in trained}
        slots |= {name: shared.get(tensor_name("ema", name)) for name in buffers}
        # One that joined inside `applied()` has none yet.
        return {
            name: tensors[name] if slots[name] is None else slots[name]
            for name in (p.name for p in self.spec.parameters)
        }

    def values(self) -> dict[str, Any]:
        """The slots, or the weights until the first update."""
        if not self._own.shared.get(Count.EMA):
            return {p.name: self.tensors[p.name] for p in self.spec.parameters}
        slots = self.slots()
        for name, average in slots.items():
            require_memory(average, f"the average of {name!r}")
        return slots

    def running(self) -> dict[str, Any]:
        """The running states that only the optimizer keeps."""
        names = (r.name for r in self.spec.running if r.name not in self.tensors)
        return {name: self._own.shared[Role.RUNNING.of(name)] for name in names}

    def beside_weights(self) -> dict[int, tuple[Any, Any]]:
        """By each tensor's `id`: its own values, even inside `applied()`, and its average."""
        tensors, originals = self.tensors, self._own.swap.originals
        return {
            id(tensors[name]): (originals.get(name, tensors[name]).detach(), average.detach())
            for name, average in self.values().items()
        }

    def paired(
        self, params: dict[str, Any], writable: bool
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Checked views of a user's tensors and of ours, both by our names."""
        spec, ours = self.spec, self.spec.with_ties(self.tensors | self.running() | self.values())
        given = {
            n: local(x) for n, x in params.items() if not is_integer(x) and n not in spec.excluded
        }
        names = match_names(map(str, given), ours)
        if unknown := [name for name in given if name not in names]:
            hint = "; make the optimizer from model.named_parameters()" * ("0" in ours)
            raise OptgraphError(f"the average has no tensor {listing(unknown)}{hint}")
        like = {name: as_array(local(ours[name]), repr(name)) for name in names.values()}
        covered = {spec.ties.get(name, name) for name in like}
        required = [p.name for p in spec.parameters if p.name not in covered]
        views = float_views({names[n]: x for n, x in given.items()}, like, required, writable)
        if not writable:
            views = {spec.ties.get(name, name): view for name, view in views.items()}
        return views, like
