"""The nearest thing to a manifest's step in stock PyTorch, for `optgraph bench` to time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from optgraph import optimizers
from optgraph.base.dtypes import Array
from optgraph.format import torch_optim
from optgraph.format.spec import Group, Rule, Spec


def torch_step(
    spec: Spec,
    params: Mapping[str, Array],
    grads: Mapping[str, Array],
    fused: bool,
    device: str = "cpu",
    threads: int | None = None,
) -> Callable[[], None]:
    """A function that takes the step with torch's own clip, optimizers and average.

    With `fused` it is torch's fastest: the fused optimizer, and foreach for the clip and the EMA.
    torch has no guards, so a clip by the same norm stands for one.
    """
    if threads:
        torch.set_num_threads(threads)
    weights = [tensor_on(device, array) for array in params.values()]
    for weight, grad in zip(weights, grads.values(), strict=False):
        weight.grad = tensor_on(device, grad).to(weight.dtype)
    groups: dict[str, list[dict[str, Any]]] = {}
    for index, group in enumerate(spec.groups):
        members = [weights[n] for n, p in enumerate(spec.parameters) if p.group == index]
        if members and group.rule:
            name = torch_optim.NAMES[group.rule.kind].ours
            groups.setdefault(name, []).append({"params": members, **_settings(group, group.rule)})
    options = {"fused": True} if fused else {}
    steps = [getattr(torch.optim, name)(own, **options).step for name, own in groups.items()]
    averages = {ema.key("ema_decay"): [x.clone() for x in weights] for ema in spec.emas}
    foreach = fused or None

    def step() -> None:
        if spec.clip == "value":
            torch.nn.utils.clip_grad_value_(weights, spec.hyper["clip_value"], foreach=foreach)
        elif spec.clip:
            for scope in weights if spec.clips_each else [weights]:
                torch.nn.utils.clip_grad_norm_(scope, spec.hyper["clip_norm"], foreach=foreach)
        for take_step in steps:
            take_step()
        for decay, average in averages.items():
            # At a rate of 0, as an uncapped schedule's decay gives, it does the same work.
            torch._foreach_lerp_(average, weights, 1 - spec.hyper[decay])

    return step


def has_cuda() -> bool:
    return bool(torch.cuda.is_available())


def tensor_on(device: str, array: Array) -> torch.Tensor:
    """A copy of an array in torch's own memory, where a model's tensors would be."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16).to(device, copy=True)
    return torch.from_numpy(array).to(device, copy=True)


def _settings(group: Group, rule: Rule) -> dict[str, Any]:
    """A group's settings, as the keys of a parameter group of torch."""
    settings: dict[str, Any] = dict(group.hyper)
    for key, parts in optimizers.of_group(group).tuples(group.hyper).items():
        settings[key] = tuple(settings.pop(part, None) for part in parts)
    return settings | torch_optim.group_switches(rule, optimizers.of_group(group).settings)
