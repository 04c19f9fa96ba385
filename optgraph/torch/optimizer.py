"""The class from which all the optimizers of `optgraph.torch` inherit their methods."""

import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import torch
from torch.optim.optimizer import ParamsT

from optgraph.api.loading import compile_spec
from optgraph.api.program import Program
from optgraph.base.errors import OptgraphError, checked
from optgraph.format import values
from optgraph.format.spec import Group
from optgraph.manifest.sparse import require_sparse_fits
from optgraph.runtime.report import StepReport
from optgraph.torch import private
from optgraph.torch.algorithm import algorithm_of
from optgraph.torch.aliases import ParamGroup, StateDict, States
from optgraph.torch.average import OptimizerEma, OptimizerEmas
from optgraph.torch.backward.early_step import ZEROED_LATE, EarlyStep, refuse_in_backward
from optgraph.torch.checkpoint import model_export, pickling, rests
from optgraph.torch.checkpoint.loading import load_state_dict
from optgraph.torch.checkpoint.saving import make_state_dict
from optgraph.torch.core import Core
from optgraph.torch.distributed import deepspeed, ranks
from optgraph.torch.groups import hyperparameters
from optgraph.torch.groups.recipe import Recipe
from optgraph.torch.state.checking import MissingAttributeError
from optgraph.torch.state.modes import switch_mode
from optgraph.torch.stepping import hosts
from optgraph.torch.stepping.binding import compile_for
from optgraph.torch.stepping.step import Statistics, StepRunner
from optgraph.torch.trainers.lightning_private import note_optimizer_subclass

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Result = TypeVar("Result")


class FusedOptimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` whose step is compiled. A subclass supplies the `Recipe`.

    All of its own state is behind `_core`. Lightning's wrappers inherit from an optimizer's class
    and forward its attributes, so through them too these methods act on the true optimizer.
    """

    def __init__(
        self,
        params: ParamsT,
        defaults: ParamGroup,
        recipe: Recipe,
        in_backward: bool,
        norm_group: "ProcessGroup | None",
        model: torch.nn.Module | None = None,
    ) -> None:
        self._set_core(Core(self, recipe, ranks.checked_norm_group(norm_group), model))
        super().__init__(params, defaults)
        core = self._core
        core.progress.is_unmade = True
        self._runner.was_trainable = any(p.requires_grad for p in core.parameters())
        self.in_backward = in_backward
        self._watch_for_model()
        if description := core.describe():
            compile_for(description)

    @overload
    def step(
        self, closure: None = None, *, stats: Statistics = None, loss: object = None
    ) -> None: ...

    @overload
    def step(
        self, closure: Callable[[], Result], *, stats: Statistics = None, loss: object = None
    ) -> Result: ...

    def step(
        self,
        closure: Callable[[], object] | None = None,
        *,
        stats: Statistics = None,
        loss: object = None,
    ) -> object:
        """Take one fused step, and return what `closure` returns.

        Args:
            closure: Computes the gradients and returns the loss, as for torch's optimizers.
            stats: For each running state of a manifest, a tensor or a list of replicas' tensors.
            loss: For a rule or a `skip_spikes` that reads it. By default, what `closure` returns.
        """
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        with self._core.lock:
            self._runner.step(stats, loss, result)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        early = self._core.early
        if early and early.open:
            raise OptgraphError(ZEROED_LATE)
        if set_to_none and not private.is_profiling():
            # torch's record for the profiler takes longer than all of this.
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            super().zero_grad(set_to_none)
        self._hook_parameters()

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group, which may have its own `kind` and `precision`. A refusal adds nothing."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        core = self._core
        core.swap.refuse("change the parameters")
        core.refuse_midway("change the parameters")
        unwanted = core.recipe.prepare_group(param_group, self.param_groups, self.defaults)
        try:
            super().add_param_group(param_group)
        finally:
            for key in unwanted:
                param_group.pop(key, None)
        try:
            core.settle_group(len(self.param_groups) - 1)
        except OptgraphError:
            self.param_groups.pop()
            raise
        core.deepspeed_watch.follow(self.param_groups)
        self._hook_parameters()

    @property  # type: ignore[override]
    def state(self) -> States:
        """Each parameter's state, which is made when it is first looked at.

        It cannot wait for the first step, since torch.distributed.checkpoint would take one if it
        found no state.
        """
        core = self._core
        if core.progress.is_unmade:
            core.complete()
        core.was_state_seen = True
        if core.progress.rests:
            rests.rejoin(core.progress.rests, core.states, is_glance=True)
        return core.states

    @state.setter
    def state(self, states: States) -> None:
        vars(self._core.optimizer)["state"] = states
        self._core.progress.is_unmade = False

    def state_dict(self) -> StateDict:
        """The state in torch's own form, which `torch.optim` loads too unless it is packed."""
        return make_state_dict(self._core, super(FusedOptimizer, self._unwrapped).state_dict)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, keep_settings: bool = False
    ) -> None:
        """Resume from our state, or from that of the class that this one follows.

        The saved numbers win, and a state of another step is refused. Then nothing changes.

        Args:
            state_dict: What `state_dict()` gave.
            keep_settings: Load just the state and the groups' numbers. The clip, the skip, the
                schedule, the EMA's settings and a manifest's switches stay as they are here.
        """
        core = self._core
        torch_load = super(FusedOptimizer, self._unwrapped).load_state_dict
        load_state_dict(core, torch_load, state_dict, keep_settings)
        if "param_groups" in vars(self):
            # A wrapper that has copied the optimizer's attributes needs the new groups too.
            self.param_groups = core.groups

    @property
    def report(self) -> StepReport | None:
        """What the last step did."""
        return hosts.REJECTED if self._core.scaler.has_withheld_step else self._runner.report()

    @property
    def ema(self) -> OptimizerEma:
        """The first average of the weights."""
        return self.emas[0]

    @property
    def emas(self) -> OptimizerEmas:
        """All the averages, by their places in `ema` and by their names."""
        if not self._core.recipe.spec.ema:
            raise MissingAttributeError(
                "this optimizer has no EMA; give it ema_decay or ema, or its manifest `ema`"
            )
        return OptimizerEmas(self._core)

    @property
    def in_backward(self) -> bool:
        """Whether each tensor steps during backward. It can be changed between steps."""
        return self._core.early is not None

    @in_backward.setter
    def in_backward(self, is_on: bool) -> None:
        core = self._core
        with core.lock:
            core.refuse_midway("change in_backward")
            if not checked("in_backward", is_on, values.flag):
                core.early = None
                return
            description = core.describe()
            refuse_in_backward(description.spec if description else core.recipe.spec)
            if not core.early:
                core.early = EarlyStep(core.lock, _weakly(self._runner.prepare))
            self._hook_parameters()

    def accumulating(self) -> AbstractContextManager[None]:
        """Inside this block, a backward leaves its gradients to be added to, and steps nothing."""
        early = self._core.early
        return early.accumulating() if early else nullcontext()

    def eval(self) -> None:
        """Give a schedule-free rule's parameters their average. Other rules have just one mode."""
        self._set_mode(is_training=False)

    def train(self) -> None:
        """Undo `eval`, so that the optimizer can step again."""
        self._set_mode(is_training=True)

    @property
    def program(self) -> Program:
        """The step as it is now set up, to verify or to save. It holds no weights or state."""
        core = self._core
        description = core.describe()
        if description is None:
            raise OptgraphError("the optimizer has no parameter with values yet")
        spec = description.spec
        if core.binding:  # Only gradients show which tensors are sparse, so the last step decides.
            names = core.binding.sparse_names()
            tables = {n for n, p in enumerate(spec.parameters) if p.name in names}
            spec = spec.with_sparse(spec.sparse | tables)
            require_sparse_fits(spec)
        groups = [
            group if place is None else _with_present_numbers(group, self.param_groups[place])
            for group, place in zip(spec.groups, description.groups, strict=True)
        ]
        hyper = {key: core.shared.get(key, value) for key, value in spec.hyper.items()}
        return compile_spec(replace(spec, groups=tuple(groups), hyper=hyper))

    def __getstate__(self) -> dict[str, Any]:
        return pickling.contents_of(self._core)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take a pickle's contents. torch's `load_state_dict` sets its groups through here too."""
        is_unpickled = pickling.is_pickle(state)
        if is_unpickled:
            recipe = self._unpickled_recipe(state[pickling.SETTINGS])
            self._set_core(pickling.restored_core(self, recipe, state))
        super().__setstate__(pickling.torchs_part(state))
        for group in self.param_groups:
            self._core.recipe.restore_group(group, is_unpickled)
        if is_unpickled:
            self._core.follow_kinds()
            self._watch_for_model()
            if state.get(pickling.IN_BACKWARD):
                self.in_backward = True

    @staticmethod
    def profile_hook_step(func: Callable[..., Result]) -> Callable[..., Result]:
        """Wrap `step` as torch does. Its wrapper is slow, so it runs only when it has work."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: FusedOptimizer, *arguments: object, **options: object) -> Result:
            try:
                return (wrapped if private.is_step_observed(self) else func)(
                    self, *arguments, **options
                )
            except BaseException:
                hosts.forget_scale(self)
                raise

        # To torch.compile it is one opaque call.
        opaque: Callable[..., Result] = torch.compiler.disable(step)
        return opaque

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        note_optimizer_subclass(cls)

    @property
    def _step_supports_amp_scaling(self) -> hosts.LazyAnswer | bool:
        """GradScaler's question: whether it may leave the unscaling and the skip to `step`."""
        core = self._core
        if self is not core.optimizer:
            return False  # A wrapper that passes for one of us would keep the scale to itself.
        return hosts.LazyAnswer(lambda: core.scaler.takes_scale(self, core.scaler_conflict()))

    def _unpickled_recipe(self, settings: dict[str, Any]) -> Recipe:
        """The recipe whose `pickled()` gave these settings."""
        raise NotImplementedError

    @property
    def _unwrapped(self) -> "FusedOptimizer":
        """The true optimizer, if `self` is a wrapper that inherits from its class."""
        return cast(FusedOptimizer, self._core.optimizer)

    def _set_core(self, core: Core) -> None:
        self._core, self._runner = core, StepRunner(core)

    def _watch_for_model(self) -> None:
        """Look out for the model of named parameters, whose buffers `ema.export` needs."""
        if self._core.recipe.spec.ema and self._core.model is None:
            model_export.watch_for_named_model(self)

    def _hook_parameters(self) -> None:
        """Give the step in backward its hooks on any parameters that have joined."""
        core = self._core
        if core.early:
            core.early.hooks.follow(core.parameters())

    def _set_mode(self, is_training: bool) -> None:
        core = self._core
        with core.lock:
            changing = core.groups_in_other_mode(is_training)
            if changing and not core.mode_hold.holders:
                core.swap.refuse("change the mode")
                gather = deepspeed.gatherer(core.wrapper)
                switch_mode(core.complete(), core.states, core.groups, changing, is_training)
                gather()


def core_of(optimizer: FusedOptimizer) -> Core:
    """The inside of an optimizer, for the rest of this package. A method would be public."""
    return optimizer._core  # noqa: SLF001


def _weakly(method: Callable[[], Result]) -> Callable[[], Result | None]:
    """Calls the method if its object is still alive. Autograd's hooks must not keep it so."""
    reference = weakref.WeakMethod(method)

    def call() -> Result | None:
        alive = reference()
        return alive() if alive else None

    return call


def _with_present_numbers(group: Group, live: ParamGroup) -> Group:
    """A group of the spec with the numbers that torch's group has now."""
    algorithm = algorithm_of(group)
    if algorithm.sampling(live) > 1:
        raise OptgraphError("slice_p exists only in PyTorch, so there is no program")
    # A scheduler's present rate is no setting.
    settings = live | {"lr": live.get("initial_lr", live["lr"])}
    tuples = algorithm.definition.tuples(group.hyper)
    numbers = hyperparameters.numbers_for_graph(settings, algorithm, group.hyper, tuples)
    return replace(group, hyper=hyperparameters.as_floats(numbers))
