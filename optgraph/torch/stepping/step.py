"""What `optimizer.step()` does."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import cast

import torch

from optgraph.base.errors import OptgraphError, warn
from optgraph.runtime.averages.modes import IN_EVAL_MODE
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.open_step import OpenStep
from optgraph.torch.aliases import ParamGroup
from optgraph.torch.backward.early_step import CHANGED_LATE, EarlyStep
from optgraph.torch.checkpoint import other_packages, rests
from optgraph.torch.core import Core
from optgraph.torch.distributed import ranks
from optgraph.torch.groups.hyperparameters import Scalar
from optgraph.torch.groups.members import buffers_at
from optgraph.torch.memory.pages import release_free_pages
from optgraph.torch.state.first_step import count_filled_buffers
from optgraph.torch.stepping import cuda_graphs, loss_scale
from optgraph.torch.stepping.binding import Binding
from optgraph.torch.stepping.finder import Members
from optgraph.torch.stepping.hosts import REJECTED
from optgraph.torch.stepping.schedulers import refuse_scheduler

Statistics = Mapping[str, object] | None
# A binding that fits the tensors as they are now, and those tensors.
Bound = tuple[Binding, list[torch.Tensor]]

_NO_GRADIENTS = (
    "no parameter of this optimizer has a gradient, so the step trains nothing; if the model's "
    "parameters were replaced, as by fully_shard, make the optimizer after that"
)
_FROZEN_SINCE = (
    "all parameters of this optimizer were frozen after it was made and before any had stepped, so "
    "it trains nothing. If the model has got adapters since, as by get_peft_model or a trainer's "
    "peft_config, make the optimizer after that, or let `attach` make it for a Trainer. If "
    "they are frozen on purpose, freeze them first or leave out step()"
)


class StepRunner:
    """Takes one optimizer's steps. The caller holds the core's lock."""

    def __init__(self, core: Core) -> None:
        self._core = core
        # What the last step did. A replayed one's report is made only if it is asked for.
        self._report: StepReport | Callable[[], StepReport] | None = None
        #: Whether some parameter required a gradient when the optimizer was made.
        self.was_trainable = False
        self._has_warned_of_no_gradients = False
        # What the core's binding was made for, besides the tensors.
        self._bound_fingerprint: list[object] = []
        # The binding that a CUDA graph uses. It is held, since it owns memory of that graph.
        self._captured: Binding | None = None
        # The step that DeepSpeed is taking one group at a time.
        self._step_by_group: tuple[Binding, list[torch.Tensor], OpenStep] | None = None

    def report(self) -> StepReport | None:
        """What the last step did."""
        if callable(self._report):
            with self._core.lock:
                self._settle_report()
        return cast(StepReport | None, self._report)

    def step(self, stats: Statistics, loss: object, closure_result: object) -> None:
        core = self._core
        if core.scaler.answer is not None:
            core.scaler.begin_step(core.optimizer, core.scaler_conflict())
        may_be_under_zero = "deepspeed" in sys.modules and not core.early
        if core.early and core.early.open:
            self._report = self._finish_early_step(core.early, stats, loss)
        elif may_be_under_zero and (groups := core.deepspeed_watch.all_groups(core.groups)):
            self._step_one_group(groups)
        elif stats is not None or not self._replay(loss):
            self._report = self._take_whole_step(stats, loss, closure_result)
        core.was_state_seen = False
        if core.early:
            parameters = core.parameters()
            for parameter in parameters:
                parameter.grad = None
            core.early.hooks.follow(parameters)

    def prepare(self) -> Bound | None:
        """Check that a step may begin, bind it and send it the groups' numbers.

        Returns None while no parameter has values.
        """
        self._settle_report()
        if self._core.binding:
            self._core.binding.stepper.refuse_after_failure()
        self._check_groups()
        bound = self._bind()
        if bound:
            self._send_numbers(bound[0])
        return bound

    def _replay(self, loss: object) -> bool:
        """Take the last step again with the new gradients. False if it needs the general path.

        For a small model each call of a Python function here is 1% of the step.
        """
        core = self._core
        binding, optimizer = core.binding, core.optimizer
        if binding is None or (replay := binding.replay) is None:
            return False
        attributes = vars(optimizer)
        is_scaled = "found_inf" in attributes or "grad_scale" in attributes
        if is_scaled or core.swap.is_on or cuda_graphs.is_capturing():
            return False
        if loss is not None:
            binding.stepper.checked_loss(loss)
        groups, shared = optimizer.param_groups, core.progress.shared
        buffers = buffers_at(core.buffers).values() if core.buffers else ()
        states, launch = attributes["state"], replay.launch or replay.prepare_launch()
        has_stepped = replay.native.step(groups, False, buffers, states, shared, launch)
        if has_stepped is None:
            # Unless a switch has changed too, new numbers need no look at the tensors from here.
            self._check_groups()
            if self._fingerprint(core.members(), must_skip=False) == self._bound_fingerprint:
                self._send_numbers(binding)
                has_stepped = replay.native.step(groups, True, buffers, states, shared, launch)
            if has_stepped:
                binding.numbers.show_states(groups, shared)
        if has_stepped:
            self._report = replay.report
        return bool(has_stepped)

    def _settle_report(self) -> None:
        if callable(self._report):
            self._report = self._report()

    def _check_groups(self) -> None:
        """The first that a step does with the groups."""
        core = self._core
        if core.binding and core.binding.replay:
            core.binding.replay.settings.note(core.groups)
        core.recipe.before_step(core.groups)
        core.swap.refuse("step")
        if core.groups_in_other_mode(is_training=True):
            raise OptgraphError(IN_EVAL_MODE)

    def _send_numbers(self, binding: Binding) -> None:
        """The last that a step does with groups that it has checked."""
        core = self._core
        groups = core.groups
        binding.numbers.send(groups, core.shared)
        if binding.spec.schedule:
            refuse_scheduler(core.optimizer)
        # A state that a group shows may be set back to the very value that the watch has seen.
        if binding.replay and not binding.numbers.shows_states:
            binding.replay.settings.confirm(groups)

    def _take_whole_step(
        self, stats: Statistics, loss: object, closure_result: object
    ) -> StepReport:
        core = self._core
        if core.binding and cuda_graphs.is_capturing():
            devices, reads_loss = core.binding.devices, core.binding.spec.reads_loss
            cuda_graphs.refuse_host_work(core.optimizer, devices, reads_loss)
            self._captured = core.binding
        bound = self.prepare()
        if bound is None:
            if core.parameters():
                self._report_no_gradients()
            return REJECTED
        binding, tensors = bound
        spec, grads = binding.spec, binding.gradients(tensors)

        # A scale of NaN says that GradScaler has found an overflow. A step that can skip then does.
        optimizer = core.optimizer
        scale: Scalar
        if (
            spec.skip_nonfinite
            and binding.device.type == "cuda"
            and loss_scale.is_on_gpu(optimizer)
        ):
            scale = loss_scale.read_on_gpu(optimizer, grads.values(), binding.device)
        else:
            scale = loss_scale.read_on_host(optimizer, grads.values())
            if math.isnan(scale) and not spec.skip_nonfinite:
                return REJECTED

        stats = _statistics_of_all_ranks(binding, stats)
        if spec.reads_loss:
            loss = closure_result if loss is None else loss
            if loss is not None and ranks.is_distributed():
                loss = ranks.mean_loss(binding.stepper.checked_loss(loss), binding.device)
        if all(grad is None for grad in grads.values()):
            self._report_no_gradients()
        report = binding.step(tensors, grads, scale, stats, loss)
        binding.numbers.show_states(core.groups, core.shared)
        return report

    def _finish_early_step(self, early: EarlyStep, stats: Statistics, loss: object) -> StepReport:
        """End the step that backward has begun."""
        core = self._core
        binding, tensors = early.last_tensors(core.members(), core.states, core.shared)
        if not binding.numbers.are_as_sent(core.groups, core.shared):
            raise OptgraphError(CHANGED_LATE)
        return early.finish(tensors, _statistics_of_all_ranks(binding, stats), loss)

    def _step_one_group(self, groups: list[ParamGroup]) -> None:
        """Step the one of `groups` that DeepSpeed shows in `param_groups`. The last ends it all."""
        optimizer = self._core.optimizer
        shown = optimizer.param_groups
        optimizer.param_groups = groups
        try:
            if shown[0] is groups[0]:
                bound = self.prepare()
                self._step_by_group = bound and (*bound, bound[0].begin())
            assert self._step_by_group
            binding, tensors, begun = self._step_by_group
            places = binding.early_places(tensors)
            grads = {places[id(p)]: p.grad for group in shown for p in group["params"]}
            binding.apply(begun, tensors, grads)
            if shown[-1] is groups[-1]:
                self._step_by_group = None
                self._report = binding.step(tensors, {}, 1.0, None, None, begun)
        finally:
            optimizer.param_groups = shown

    def _bind(self) -> Bound | None:
        """Follow the tensors with the last step's binding, or make a new one if that cannot."""
        core = self._core
        members = core.members()
        must_skip = not core.recipe.spec.skip_nonfinite and loss_scale.is_on_gpu(core.optimizer)
        # The core has none until it has followed, so that an interruption leaves no half-moved one.
        binding, core.binding = core.binding, None
        if binding and self._fingerprint(members, must_skip) == self._bound_fingerprint:
            tensors = self._follow(binding, members)
            if tensors:
                core.binding = binding
                if binding.has_just_moved:
                    self._warn_if_captured()
                return binding, tensors
        if cuda_graphs.is_capturing():
            raise OptgraphError(cuda_graphs.NOT_READY)
        self._warn_if_captured()
        del binding  # Its copies are freed before the next one's are made.
        return self._bind_anew(must_skip)

    def _bind_anew(self, must_skip: bool) -> Bound | None:
        core = self._core
        description = core.describe()
        if description is None:
            return None
        members, states, progress = core.members(), core.states, core.progress
        # The state has no history, and stays usable even if this step is under inference_mode.
        with torch.inference_mode(False), torch.no_grad():
            # By now the model is sure to have been loaded, so what a load left open can be settled.
            count_filled_buffers(core.groups_with_first_step(), states, with_shards=False)
            rests.rejoin(progress.rests, states)
            other_packages.add_compensations(states)
            foreign = core.handed_out | progress.borrowed
            binding = Binding(description, members, states, core.shared, foreign, must_skip)
        core.handed_out.clear()
        if progress.borrowed:
            release_free_pages()
        progress.borrowed, progress.rests, progress.is_unmade = set(), {}, False
        self._bound_fingerprint = self._fingerprint(members, must_skip)
        core.binding = binding
        if binding.replay:
            self._follow(binding, members)
        return binding, binding.find(members, states, core.shared)

    def _follow(self, binding: Binding, members: Members) -> list[torch.Tensor] | None:
        """As `Binding.follow`, under a fingerprint that fits. The replay accepts what that does."""
        homes, replay = (members, self._core.states, self._core.shared), binding.replay
        if replay:
            replay.tensors.note(homes)
        tensors = binding.follow(*homes)
        if replay and tensors:
            replay.tensors.confirm(homes)
        return tensors

    def _fingerprint(self, members: Members, must_skip: bool) -> list[object]:
        """All that a binding depends on besides the tensors."""
        groups = self._core.groups
        summary: list[object] = [must_skip, self._core.recipe.fingerprint(groups)]
        parameter_count = 0
        for group in groups:
            parameter_count += len(group["params"])
            # The precision as text, since a dict may be changed in place.
            precision = repr(group["precision"]) if "precision" in group else None
            summary += parameter_count, bool(group.get("differentiable")), precision
        summary += [buffer is None for buffer in members[parameter_count:]]
        return summary

    def _report_no_gradients(self) -> None:
        """Warn once, or refuse if all parameters were frozen before any of them had stepped.

        A frozen stage of a pipeline still steps, and so may a model that has trained before.
        """
        core = self._core
        is_all_frozen = not any(parameter.requires_grad for parameter in core.parameters())
        if is_all_frozen and self.was_trainable and core.norm_group is None:
            states = (state for state in core.states.values() if isinstance(state, dict))
            if not any(state.get("step") for state in states):
                raise OptgraphError(_FROZEN_SINCE)
        if not self._has_warned_of_no_gradients:
            self._has_warned_of_no_gradients = True
            warn(_NO_GRADIENTS)

    def _warn_if_captured(self) -> None:
        if self._captured:
            self._captured = None
            warn(cuda_graphs.STALE)


def _statistics_of_all_ranks(binding: Binding, stats: Statistics) -> Statistics:
    """In a distributed run, the mean of each statistic over the ranks that have it."""
    if not (binding.spec.running and ranks.is_distributed()):
        return stats
    statistics = binding.stepper.statistics
    return ranks.mean_over_ranks(binding.spec, statistics, stats or {}, binding.device)
