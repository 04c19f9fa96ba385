"""`optimizer.ema` and `.emas`. The runtime's `Average` and `Swap` do their work."""

import contextlib
import operator
import os
from collections.abc import Iterable, Iterator, Mapping

import torch

from optgraph.api.torch_models import as_arrays, require_module
from optgraph.base.errors import OptgraphError, listing
from optgraph.format import values
from optgraph.format.averages import Ema
from optgraph.format.contract import Role
from optgraph.manifest.torch_names import match_names
from optgraph.runtime.arrays.views import is_integer, mark_written
from optgraph.runtime.averages import ema_files, snapshots
from optgraph.runtime.averages.average import Average
from optgraph.runtime.averages.several import Emas
from optgraph.runtime.averages.swap import SwapRequest
from optgraph.torch.checkpoint import model_export
from optgraph.torch.core import Core
from optgraph.torch.distributed import deepspeed
from optgraph.torch.distributed.fsdp import reshard
from optgraph.torch.groups import members
from optgraph.torch.groups.hyperparameters import checked_number
from optgraph.torch.memory.library import TORCH_TENSORS
from optgraph.torch.memory.tensors import has_values, is_sharded, local, require_memory
from optgraph.torch.state.slots import store_of

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

_EVALUATION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class OptimizerEma:
    """The average of an optimizer's weights. Until the first step it reads as the weights.

    Parameters go by their names if the optimizer was given those, and else by "0", "1" and so on.
    """

    __slots__ = ("_core", "_ema", "_optimizer")

    def __init__(self, core: Core, ema: Ema) -> None:
        # The core does not keep its optimizer alive, so this does.
        self._core, self._optimizer, self._ema = core, core.optimizer, ema

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (OptimizerEmas(self._core), self._core.spec.emas.index(self._ema))

    @property
    def decay(self) -> float:
        """How much of the old average a step keeps, at most. It can be assigned to."""
        return self._core.present_numbers()[self._ema.key("ema_decay")]

    @decay.setter
    def decay(self, value: float) -> None:
        key = self._ema.key("ema_decay")
        decay = checked_number(key, value, values.FRACTION)
        if problem := values.conflict(self._core.spec.hyper | {key: decay}, [self._ema]):
            raise OptgraphError(problem)
        self._core.shared[key] = decay

    def include_buffers(self, model: torch.nn.Module) -> None:
        """Average the floating-point buffers of the model's `state_dict` too, in all averages."""
        require_module(model)
        core = self._core
        core.swap.refuse("include buffers")
        persistent = set(map(id, model.state_dict(keep_vars=True).values()))
        for name, buffer in model.named_buffers():
            place = members.place_of_buffer(model, name)
            is_new = place not in core.buffers.values()
            if is_new and buffer.is_floating_point() and id(buffer) in persistent:
                # Two models' buffers may have one name.
                unique = f"{name} ({len(core.buffers)})" if name in core.buffers else name
                core.buffers[unique] = place
        has_all_parameters = set(map(id, core.parameters())) <= set(map(id, model.parameters()))
        if core.model is None and has_all_parameters:
            core.model = model_export.unwrap(model)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block the model holds the average. Afterwards it is exactly as it was."""
        core, slot = self._core, self._ema.slot
        parameters = core.parameters()
        reshard(parameters)
        block = core.swap.applied(core.lock, slot, lambda: _swap_request(core, slot))
        with deepspeed.model_following(core.wrapper, block):
            try:
                yield
            finally:
                reshard(parameters)

    def get_params(self) -> dict[str, torch.Tensor]:
        """Copies of the averages, sharded as their parameters are."""
        _refuse_under_deepspeed(self._core)
        with self._core.lock:
            averages = CurrentAverages(self._core, self._ema.slot).values()
            return {name: average.detach().clone() for name, average in averages.items()}

    def copy_to(self, params: NamedTensors) -> None:
        """Write the average into these tensors, such as another model's `named_parameters`."""
        targets = dict(params)
        _refuse_under_deepspeed(self._core)
        with self._core.lock:
            self._core.swap.refuse("copy the average")
            current = CurrentAverages(self._core, self._ema.slot)
            current.average.copy_to(current.under_our_names(targets))
            # A sharded tensor counts its changes apart from its local part.
            mark_written(filter(is_sharded, targets.values()))
        reshard(targets.values())

    def copy_from(self, params: NamedTensors) -> None:
        """Set the average. This counts as its first update if there has been none."""
        _refuse_under_deepspeed(self._core)
        with self._core.lock:
            self._core.swap.refuse("set the average")
            current = CurrentAverages(self._core, self._ema.slot)
            current.average.copy_from(current.under_our_names(dict(params)))

    def export(
        self,
        path: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        *,
        model: torch.nn.Module | None = None,
    ) -> None:
        """Write the averaged model as a `.safetensors` file, under the plain model's names.

        Args:
            path: The file to write.
            dtype: The type of its floating-point tensors. By default each keeps its average's.
            model: Write this model's whole `state_dict`, or a PEFT model's adapter. Without it,
                the file has the parameters that the optimizer knows by name, and their buffers.
        """
        with self._core.lock:
            weights, _ = _exported(self._core, self._ema, model)
            ema_files.export_weights(path, as_arrays(weights), dtype)


class OptimizerEmas(Emas[OptimizerEma]):
    """All of an optimizer's averages, by their places and names."""

    def __init__(self, core: Core) -> None:
        emas = core.recipe.spec.emas
        super().__init__(emas, [OptimizerEma(core, ema) for ema in emas])
        self._core = core

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._core.optimizer, "emas")

    def snapshot(
        self,
        path: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        *,
        model: torch.nn.Module | None = None,
    ) -> None:
        """Write the power averages, for `optgraph average` to build one of any width from.

        The arguments are those of `ema.export`, and the file that is built is like an export.
        """
        core = self._core
        with core.lock:
            _refuse_under_deepspeed(core)
            store = CurrentAverages(core).average.store
            by_slot = {ema.slot: ema for ema in self._emas}
            models, averaged = {}, set[str]()
            for profile in snapshots.profiles_of(store, core.present_numbers()):
                weights, averaged = _exported(core, by_slot[profile.slot], model)
                models[profile] = as_arrays(weights)
            snapshots.write_snapshot(path, models, averaged, core.lineage_to_save(), dtype)


def _exported(
    core: Core, ema: Ema, model: torch.nn.Module | None
) -> tuple[dict[str, torch.Tensor], set[str]]:
    """The averaged model as its file has it, and the names of the averages in it."""
    _refuse_under_deepspeed(core)
    parameters = core.parameters()
    if any(map(is_sharded, parameters)):
        raise OptgraphError("the model is sharded; save its state inside ema.applied() instead")
    current = CurrentAverages(core, ema.slot)
    by_id = {id(current.tensors[name]): x for name, x in current.values().items()}
    if model is None:
        has_names = all(x.get("param_names") for x in core.groups if x["params"])
        names = members.parameter_names(core.groups)
        named = dict(zip(names, parameters, strict=True)) if has_names else {}
        known = {**current.tensors, **current.average.unaveraged}
        weights = model_export.of_optimizer(known, named, by_id, core.model)
    else:
        weights = model_export.of_model(model, by_id, OptimizerEma(core, ema).applied)
    average_ids = set(map(id, by_id.values()))
    return weights, {name for name, tensor in weights.items() if id(tensor) in average_ids}


def _refuse_under_deepspeed(core: Core) -> None:
    if core.wrapper is not None:
        raise OptgraphError(
            "DeepSpeed has replaced the optimizer's parameters; read or save the model "
            "inside ema.applied() instead"
        )


class CurrentAverages:
    """One average's tensors beside the model's tensors, as they are now. It is never kept."""

    def __init__(self, core: Core, slot: str = "ema") -> None:
        description = core.complete()
        if description is None:
            raise OptgraphError("the optimizer has no parameter with values yet")
        spec, store = description.spec, store_of(description, core.states, core.shared)
        #: The model's own tensors, by their names.
        self.tensors = description.tensors
        frozen = {x.name: self.tensors[x.name] for x in spec.frozen if x.name in self.tensors}
        running = {x.name: store.tensors[Role.RUNNING.of(x.name)] for x in spec.running}
        self.average = Average(store, slot, frozen | running)
        self._originals = core.swap.originals

    def values(self) -> dict[str, torch.Tensor]:
        """The tensors that hold the average, which are the weights until its first update."""
        averages = self.average.values()
        for name, average in averages.items():
            what = "parameter" if average is self.tensors[name] else "average of"
            require_memory(average, f"the {what} {name!r}")
        return averages

    def beside_weights(self) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """By each tensor's `id`: its own values, even inside `applied()`, and its average."""
        pairs = {}
        for name, average in self.values().items():
            own = self._originals.get(name, self.tensors[name])
            pairs[id(self.tensors[name])] = own.detach(), average.detach()
        return pairs

    def under_our_names(self, params: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """This rank's parts of a user's tensors, whose names may have a wrapper's prefix."""
        spec = self.average.store.spec
        ours = spec.with_ties(self.average.model())
        given = {n: x for n, x in params.items() if not is_integer(x) and n not in spec.excluded}
        names = match_names(map(str, given), ours)
        if unknown := [name for name in given if name not in names]:
            hint = "; make the optimizer from model.named_parameters()" if "0" in ours else ""
            raise OptgraphError(f"the average has no tensor {listing(unknown)}{hint}")
        return {names[name]: local(tensor) for name, tensor in given.items()}


def _swap_request(core: Core, slot: str) -> SwapRequest[torch.Tensor]:
    """What `applied()` swaps. Inside the block a user may cast the model there and back."""
    if core.swap.is_on:
        return SwapRequest({}, find_weights=dict)
    current = CurrentAverages(core, slot)
    averages = current.values()
    names = {id(tensor): name for name, tensor in current.tensors.items()}
    # Such a cast also rounds the tensors that have no average. It gives them new memory, so to
    # hold their old memory is enough to undo it.
    unaveraged = {
        name: local(tensor).detach()
        for name, tensor in _whole_model(core, names).items()
        if name not in averages and has_values(tensor)
    }

    def undo_casts() -> None:
        model = _whole_model(core, names)
        for name, old in unaveraged.items():
            if name in model and _is_rounded_copy(local(model[name]), old):
                TORCH_TENSORS.write(model[name], old)

    return SwapRequest(averages, lambda: _whole_model(core, names), undo_casts)


def _whole_model(core: Core, names: Mapping[int, str]) -> dict[str, torch.Tensor]:
    """All of the model's tensors that the optimizer can reach, under keys that outlast a cast.

    A parameter keeps its identity, so `names` goes by `id`. A buffer keeps only its place.
    """
    included = {n: x for n, x in members.buffers_at(core.buffers).items() if x is not None}
    tensors, parameters = dict(included), core.parameters()
    if core.model is not None:
        parameters += core.model.parameters()
        included_ids = set(map(id, included.values()))
        for name, buffer in core.model.named_buffers():
            if id(buffer) not in included_ids:
                tensors[f"{name} of the model"] = buffer
    for parameter in parameters:
        tensors[names.get(id(parameter)) or f"at {id(parameter)}"] = parameter
    return tensors


def _is_rounded_copy(now: torch.Tensor, old: torch.Tensor) -> bool:
    """Whether `now` is what a cast there and back makes of `old`. Any other change is meant."""
    have_memory = TORCH_TENSORS.can_hold(now, old) and TORCH_TENSORS.can_hold(old, now)
    if not (have_memory and old.is_floating_point() and now.dtype == old.dtype):
        return False
    casts = (old.to(dtype).to(now.device, now.dtype) for dtype in _EVALUATION_DTYPES)
    return now.data_ptr() != old.data_ptr() and any(torch.equal(now, cast) for cast in casts)
